"""Small native files, written with h5py alone."""

from itertools import pairwise

import h5py
import numpy as np


def write_model(path, layers, x=None, y=None, loss="mse", names=()):
    with h5py.File(path, "w") as file:
        file.attrs["hesscli_format"], file.attrs["loss"] = 1, loss
        for index, (kernel, bias, activation) in enumerate(layers):
            group = file.create_group(f"layers/{index}")
            group["kernel"], group.attrs["activation"] = kernel, activation
            if bias is not None:
                group["bias"] = bias
            if names:
                group.attrs["name"] = names[index]
        if x is not None:
            file["data/x"], file["data/y"] = x, y
    return path


def random_model(path, sizes=(3, 4, 2), rows=12, **settings):
    rng = np.random.default_rng(0)
    activations = ["tanh"] * (len(sizes) - 2) + ["linear"]
    layers = [
        (rng.normal(size=shape) / np.sqrt(shape[0]), rng.normal(size=shape[1]) / 3, activation)
        for shape, activation in zip(pairwise(sizes), activations, strict=True)
    ]
    data = [rng.normal(size=(rows, size)) for size in (sizes[0], sizes[-1])] if rows else []
    return write_model(path, layers, *data, **settings)
