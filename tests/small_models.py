"""Small models and rows for the tests of loading, with their loss worked out in plain NumPy."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from hesscli.api.load import load
from hesscli.engine.evaluation import evaluate
from hesscli.errors import InputError
from hesscli.network.records import Call, Input, Layer, LossSpec, Model, Output, Ref, dense_stack

CATEGORICAL = "categorical_crossentropy"
BINARY = "binary_crossentropy"


def stack(sizes=(4, 5, 3), final="softmax", loss=CATEGORICAL):
    rng = np.random.default_rng(0)
    activations = ["tanh"] * (len(sizes) - 2) + [final]
    layers = [
        (rng.normal(size=shape) / 2, rng.normal(size=shape[1]), activation)
        for shape, activation in zip(pairwise(sizes), activations, strict=True)
    ]
    return dense_stack(layers, loss and LossSpec(loss))


def preceded_by(model, shape, *layers):
    """The stack behind other layers, with an input of this shape."""
    sources = ["rows", *(layer.name for layer in layers)]
    calls = [Call(name, name, (Ref(source),)) for source, name in pairwise(sources)]
    calls += [replace(model.calls[0], arguments=(Ref(sources[-1]),)), *model.calls[1:]]
    return Model((Input("rows", shape),), (*layers, *model.layers), tuple(calls), model.outputs)


def image_model(shape):
    return preceded_by(stack((int(np.prod(shape)), 3)), shape, Layer("flatten", "Flatten"))


def token_model(vocabulary=7):
    table = np.random.default_rng(1).normal(size=(vocabulary, 4))
    embedding = Layer("embedding", "Embedding", weights={"embeddings": table})
    return preceded_by(stack(), (None,), embedding, Layer("pool", "GlobalAveragePooling1D"))


def two_heads():
    """Inputs left (2) and right (3); outputs kind (3 classes) and size (2 values)."""
    rng = np.random.default_rng(2)
    heads = {"kind": (2, 3, "softmax"), "size": (3, 2, "linear")}
    layers = tuple(
        Layer(name, "Dense", {"activation": final, "use_bias": False}, {"kernel": rng.normal(size=(n, m))})
        for name, (n, m, final) in heads.items()
    )
    return Model(
        (Input("left", (2,)), Input("right", (3,))),
        layers,
        (Call("kind", "kind", (Ref("left"),)), Call("size", "size", (Ref("right"),))),
        (
            Output("kind", Ref("kind"), LossSpec(CATEGORICAL)),
            Output("size", Ref("size"), LossSpec("mse", weight=0.5)),
        ),
    )


def labelled_rows(count=30, features=4, classes=3):
    rng = np.random.default_rng(3)
    return rng.uniform(0.1, 9, size=(count, features)).round(2), np.arange(count) % classes


def cross_entropy_of_stack(model, x, labels):
    for layer in model.layers:
        logits = x @ layer.weights["kernel"] + layer.weights["bias"]
        x = np.tanh(logits)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels])


def loss_of(model, **options):
    return evaluate(load(model, **options).objective()).loss


def refusal(model, **options):
    with pytest.raises(InputError) as caught:
        load(model, **options).objective()
    return str(caught.value)
