"""Small model files written with h5py and zipfile alone, to hold one quirk each."""

import io
import json
import zipfile

import h5py
import numpy as np

KERNEL, BIAS = np.arange(6.0).reshape(2, 3) / 10, np.array([0.1, -0.2, 0.3])


def native_file(path, *layers, data=None, **attributes):
    """Each layer is a dict, whose arrays become data sets and whose other values become attributes."""
    with h5py.File(path, "w") as file:
        file.attrs.update({"hesscli_format": 1, **attributes})
        for index, layer in enumerate(layers):
            group = file.create_group(f"layers/{index}")
            for key, value in layer.items():
                (group if isinstance(value, np.ndarray) else group.attrs)[key] = value
        for name, rows in (data or {}).items():
            file[f"data/{name}"] = rows
    return path


def entry(class_name, name, **config):
    return {"class_name": class_name, "config": {"name": name, "trainable": True, **config}}


def dense(name="dense", **config):
    return entry("Dense", name, **{"units": 3, "activation": "linear", "use_bias": True, **config})


def sequential(*layers, shape=(2,)):
    start = {"class_name": "InputLayer", "config": {"name": "x", "batch_input_shape": [None, *shape]}}
    return {"class_name": "Sequential", "config": {"name": "stack", "layers": [start, *layers]}}


def functional(*calls, outputs, shape=(2,)):
    """From (entry, its inbound_nodes)."""
    layers = [(sequential(shape=shape)["config"]["layers"][0], []), *calls]
    config = {
        "name": "graph",
        "layers": [
            layer | {"name": layer["config"]["name"], "inbound_nodes": nodes} for layer, nodes in layers
        ],
        "input_layers": [["x", 0, 0]],
        "output_layers": outputs,
    }
    return {"class_name": "Model", "config": config}


def keras_hdf5(path, config, weights=None, version="2.15.0", backend="tensorflow", **compiled):
    """`weights` maps layers to their named arrays. With no config, it is a file of weights alone."""
    weights = {"dense": {"kernel:0": KERNEL, "bias:0": BIAS}} if weights is None else weights
    with h5py.File(path, "w") as file:
        group = file if config is None else file.create_group("model_weights")
        if config is not None:
            file.attrs["model_config"] = json.dumps(config)
        if compiled:
            file.attrs["training_config"] = json.dumps(compiled)
        if version is not None:
            file.attrs.update(keras_version=version, backend=backend)
        group.attrs["layer_names"] = np.array(list(weights), "S")
        for layer, arrays in weights.items():
            group.create_group(layer).update(arrays)
            group[layer].attrs["weight_names"] = np.array(list(arrays), "S") if arrays else []
    return path


def walked_weights(arrays=None):
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.update(
            {"layers/dense/vars/0": KERNEL, "layers/dense/vars/1": BIAS} if arrays is None else arrays
        )
    return content.getvalue()


def keras_members(config, arrays=None, version="3.16.0"):
    return {
        "config.json": json.dumps(config).encode(),
        "metadata.json": json.dumps({"keras_version": version}).encode(),
        "model.weights.h5": walked_weights(arrays),
    }


def zip_file(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path
