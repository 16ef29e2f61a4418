"""Arrays that cuDNN or Theano laid out, turned into those that Keras loads on TensorFlow."""

from dataclasses import replace

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import UnsupportedError
from hesscli.loaders.keras.writer import Writer
from hesscli.network.records import Layer

_PLAIN_CONVOLUTIONS = ("Conv1D", "Conv2D", "Conv3D")


def in_tensorflow_layout(layer: Layer, writer: Writer) -> Layer:
    if writer.keras_3:
        return layer
    weights = dict(layer.weights)
    for name in layer.weights:
        if name.endswith("recurrent_kernel"):
            weights |= _from_cudnn(layer, name.removesuffix("recurrent_kernel"))
    if writer.backend == "theano":
        weights |= _from_theano(layer)
    return replace(layer, weights=weights)


def _from_cudnn(layer: Layer, prefix: str) -> dict[str, Array]:
    """cuDNN's mark is a flat bias of twice the length: one half for the input, one for the state."""
    names = [prefix + name for name in ("kernel", "recurrent_kernel", "bias")]
    if not all(name in layer.weights for name in names):
        return {}
    kernel, recurrent, bias = (layer.weights[name] for name in names)
    if recurrent.ndim != 2 or not recurrent.size or kernel.shape[1:] != recurrent.shape[1:]:
        return {}
    units, columns = recurrent.shape
    if columns not in (3 * units, 4 * units) or bias.shape != (2 * columns,):
        return {}
    is_lstm = columns == 4 * units
    if is_lstm and names[2] in layer.penalties:
        raise UnsupportedError(
            f"layer {layer.name!r} penalises cuDNN's two biases, which are read as their sum"
        )

    def relaid(matrix: Array) -> Array:
        """Each gate's (rows, units) block holds the values of a (units, rows) matrix, in C order."""
        gates = np.hsplit(matrix, columns // units)
        return np.hstack([gate.reshape(units, len(matrix)).T for gate in gates])

    halves = bias.reshape(2, columns)
    arrays = relaid(kernel), relaid(recurrent), halves.sum(0) if is_lstm else halves
    return dict(zip(names, arrays, strict=True))


def _from_theano(layer: Layer) -> dict[str, Array]:
    """Theano convolves where TensorFlow correlates, and centres `same` padding differently."""
    plain = layer.kind in _PLAIN_CONVOLUTIONS and "kernel" in layer.weights
    taps = layer.weights["kernel"].shape[:-2] if plain else ()
    centred = plain and all(size % 2 for size in taps) and layer.options.get("strides") == [1] * len(taps)
    if ("Conv" in layer.kind and not plain) or (layer.options.get("padding") == "same" and not centred):
        raise UnsupportedError(
            f"layer {layer.name!r} is a {layer.kind} from the Theano backend, whose arithmetic for it is not"
            " reproduced; load the model in Keras 2 on TensorFlow, check its accuracy, and save it again"
        )
    return {"kernel": np.flip(layer.weights["kernel"], tuple(range(len(taps))))} if plain else {}
