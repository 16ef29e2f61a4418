"""Models written as records, for what no Keras file would hold."""

from itertools import pairwise

import numpy as np

from hesscli.network.records import Call, Input, Layer, LossSpec, Model, Output, Ref


def chain(*layers, keywords=None, loss="mse"):
    """Each layer reads the one before. The keywords go to the last call."""
    names = ["input", *(layer.name for layer in layers)]
    calls = [Call(name, name, (Ref(source),)) for source, name in pairwise(names)]
    calls[-1] = Call(calls[-1].name, calls[-1].layer, calls[-1].arguments, keywords or {})
    return Model((Input("input", ()),), layers, tuple(calls), (Output("y", Ref(names[-1]), LossSpec(loss)),))


def layer(kind, name=None, trainable=True, shapes=None, **options):
    """With seeded positive arrays of the given shapes."""
    rng = np.random.default_rng(len(name or kind))
    weights = {array: rng.uniform(0.1, 1, shape) for array, shape in (shapes or {}).items()}
    return Layer(name or kind.lower(), kind, options, weights, trainable)


def dense(inputs, units, /, name="dense", **options):
    return layer("Dense", name, shapes={"kernel": (inputs, units), "bias": (units,)}, **options)


def lstm(inputs=2, units=3, **options):
    shapes = {"kernel": (inputs, 4 * units), "recurrent_kernel": (units, 4 * units), "bias": (4 * units,)}
    return layer("LSTM", shapes=shapes, **options)


def embedding(vocabulary, name="embedding", **options):
    return layer("Embedding", name, shapes={"embeddings": (vocabulary, 2)}, **options)


def batch_normalization(channels):
    arrays = ("gamma", "beta", "moving_mean", "moving_variance")
    return layer("BatchNormalization", shapes=dict.fromkeys(arrays, (channels,)))
