"""Dense layers, embeddings, and the layers that change nothing at inference."""

import re
from dataclasses import replace
from functools import partial
from math import prod
from string import ascii_letters

import numpy as np

from hesscli.errors import UnsupportedError
from hesscli.loaders.keras.layers.activation import activate
from hesscli.loaders.keras.layers.axes import in_dimensions, require_added_in_place
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind, with_bias
from hesscli.loaders.keras.options import REQUIRED, SIZE, activation, flag, number, text
from hesscli.network.builder import Builder
from hesscli.network.compositions import gather_last, only_along, scale_and_shift
from hesscli.network.tensor import ShapeError, Tensor

_NOISE = ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise", *in_dimensions("SpatialDropout{}D"))


@layer_kind(
    "Dense",
    weights=with_bias("kernel"),
    positionwise=True,
    options={"units": SIZE, "activation": activation(), "use_bias": flag(True)},
)
def dense(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    kernel = layer.weight("kernel", None, layer["units"])
    weights = builder.weights(kernel, bias=layer.bias(kernel.shape[1]))
    return activate(builder, layer, builder.affine(weights, x)).masked_by(x.mask)


@layer_kind(
    "EinsumDense",
    weights=lambda options: ["kernel", "bias"] if options["bias_axes"] else ["kernel"],
    ignored=("output_shape",),
    options={
        "equation": text(REQUIRED),
        "bias_axes": text(""),
        "activation": activation(),
        "adds_by_size": flag(False),
    },
)
def einsum_dense(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """Return the product. Each kernel axis is summed (rows), in input and output (groups), or new (units)."""
    given, own, result = _kernel_equation(layer["equation"], x)
    size = dict(zip(given, x.shape, strict=True))
    kernel = layer.weight("kernel", *(size.get(axis) for axis in own))
    size.update(zip(own, kernel.shape, strict=True))
    summed = [axis for axis in own if axis not in result]
    shared = [axis for axis in own if axis in result and axis in given]
    kept = [axis for axis in given if axis not in own]
    made = shared + [axis for axis in own if axis not in given]

    matrix = kernel.transpose([own.index(axis) for axis in summed + made])
    weights = builder.weights(
        matrix.reshape(prod(size[axis] for axis in summed), -1), groups=prod(size[axis] for axis in shared)
    )
    y = builder.affine(weights, gather_last(builder, x, [given.index(axis) for axis in summed + shared]))
    y = builder.reshape(y, tuple(size[axis] for axis in kept + made))
    y = builder.transpose(y, [(kept + made).index(axis) for axis in result])
    if "bias" in layer.positions:
        axes = [index for index, axis in enumerate(result) if axis in layer["bias_axes"]]
        if layer.positions["bias"].size != prod(y.shape[axis] for axis in axes):
            raise ShapeError(f"its bias does not suit the axes {layer['bias_axes']!r} of shape {y.shape}")
        if layer["adds_by_size"] and layer.since(3, 9):  # it used TensorFlow's own addition before
            require_added_in_place(only_along(y, axes), y)
        y = scale_and_shift(builder, y, axes, None, layer.positions["bias"])
    return activate(builder, layer, y)


@layer_kind(
    "Embedding",
    weights=lambda _: ["embeddings"],
    ignored=("input_length", "sparse"),
    positionwise=True,
    options={"input_dim": SIZE, "output_dim": SIZE, "mask_zero": flag(False)},
)
def embedding(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    table = layer.weight("embeddings", layer["input_dim"], layer["output_dim"])
    vectors = builder.lookup(builder.weights(table), x)
    if not layer["mask_zero"]:
        return vectors
    return vectors.masked_by(builder.fixed(partial(np.less_equal, 1), builder.reshape(x, (*x.shape, 1))))


def _kernel_equation(equation: str, x: Tensor) -> tuple[str, str, str]:
    given, own, result = einsum_terms(equation, [len(x.shape) + 1, None])
    if not given or given[0] in own or not result.startswith(given[0]):
        raise UnsupportedError(f"the equation {equation!r} does not keep the samples as its first axis")
    return given[1:], own, result[1:]


def einsum_terms(equation: str, ranks: list[int | None]) -> list[str]:
    """Return the letters of two operands and of their product, with any ellipsis spelled out.

    Only a plain product is read: every letter appears in at least two of the terms, once in each.
    """
    refusal = UnsupportedError(f"hesscli cannot apply the equation {equation!r} to these operands")
    if not (match := re.fullmatch(r"([a-zA-Z.]+),([a-zA-Z.]+)->([a-zA-Z.]+)", equation.replace(" ", ""))):
        raise refusal
    terms = list(match.groups())
    unused = "".join(letter for letter in ascii_letters if letter not in equation)
    hidden = [
        rank - len(term) + 3 for term, rank in zip(terms, ranks, strict=False) if rank and "..." in term
    ]
    terms = [term.replace("...", unused[: max([0, *hidden])]) for term in terms]
    letters = "".join(terms)
    if (
        "." in letters
        or any(len(set(term)) < len(term) for term in terms)
        or any(letters.count(letter) < 2 for letter in letters)
        or any(rank not in (None, len(term)) for term, rank in zip(terms, ranks, strict=False))
    ):
        raise refusal
    return terms


@layer_kind(*_NOISE, ignored="all", differs_in_training=True, positionwise=True)
@layer_kind(  # lowering turns these two options into the layer's activity penalty
    "ActivityRegularization", positionwise=True, options={"l1": number(0.0, 0), "l2": number(0.0, 0)}
)
def inactive(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    copies = layer.kind.startswith(("Dropout", "SpatialDropout")) and not layer.since(3)
    return replace(x) if copies else x


@layer_kind("Identity", positionwise=True)
def identity_layer(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return x if layer.since(3) else x.masked_by(None)
