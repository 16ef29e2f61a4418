"""The bare arithmetic on tensors that Keras 3 records as layers, under the kinds `ops.Add` and so on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hesscli.arrays import Array, in_float32, truncated
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers.activation import elementwise_kind
from hesscli.loaders.keras.layers.axes import as_array, as_constant, axes_of, require_added_in_place
from hesscli.loaders.keras.layers.core import einsum_terms
from hesscli.loaders.keras.layers.masks import any_along
from hesscli.loaders.keras.layers.merging import largest_of
from hesscli.loaders.keras.layers.normalization import unit_length
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind
from hesscli.loaders.keras.options import (
    REQUIRED,
    flag,
    integer,
    integers,
    number,
    or_null,
    text,
    unsupported,
)
from hesscli.network.activations import ACTIVATIONS, FUNCTIONS, Line, elu, leaky_relu, piecewise_linear, power
from hesscli.network.builder import Builder
from hesscli.network.compositions import gather_last, nonzero, scatter_last, where, without_axes
from hesscli.network.ops.base import Elementwise, Op
from hesscli.network.ops.linear import Scale
from hesscli.network.ops.selection import Fixed
from hesscli.network.tensor import Tensor

_SCALAR = ACTIVATIONS | FUNCTIONS
_UNARY: dict[str, Op] = {
    "ops." + "".join(map(str.capitalize, name.split("_"))): _SCALAR[name]
    for name in (
        *("relu", "relu6", "sigmoid", "tanh", "softplus", "softsign", "silu", "selu", "log_sigmoid"),
        *("hard_sigmoid", "hard_silu", "hard_tanh", "tanh_shrink", "sparse_plus", "sparse_sigmoid"),
        *("square", "absolute", "expm1", "log", "log1p", "sin", "cos"),
    )
}
_UNARY |= {
    "ops.Sqrt": power(0.5),
    "ops.Rsqrt": power(-0.5),
    "ops.Reciprocal": power(-1.0),
    "ops.Exp": ACTIVATIONS["exponential"],
    "ops.Negative": Scale(np.array(-1.0), None),
    "ops.LogicalNot": Fixed(np.logical_not),
    "ops.OnesLike": Fixed(np.ones_like),
    "ops.ZerosLike": Fixed(np.zeros_like),
    "ops.Sign": Fixed(np.sign),
    "ops.Floor": Fixed(partial(in_float32, np.floor)),
    "ops.Ceil": Fixed(partial(in_float32, np.ceil)),
}
_COMPARISONS: dict[str, np.ufunc] = {
    "ops.Equal": np.equal,
    "ops.NotEqual": np.not_equal,
    "ops.Greater": np.greater,
    "ops.GreaterEqual": np.greater_equal,
    "ops.Less": np.less,
    "ops.LessEqual": np.less_equal,
    "ops.LogicalAnd": np.logical_and,
    "ops.LogicalOr": np.logical_or,
}
_AXES = or_null(integers(-1))
_REDUCTION = {"axis": integers(0), "keepdims": flag(False)}  # without an axis it sums over the samples


def _operands(*values: Any) -> list[Tensor | Array]:
    """Return tensors of one rank, and constants without their batch axis."""
    ranks = {len(value.shape) for value in values if isinstance(value, Tensor)}
    if len(ranks) != 1:
        raise UnsupportedError("its operands differ in rank, so it would broadcast across the samples")
    return [value if isinstance(value, Tensor) else as_constant(value, *ranks) for value in values]


def _tensors(builder: Builder, *values: Any) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else builder.constant(x) for x in _operands(*values)]


@layer_kind(*_UNARY)
def unary(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return builder.apply(_UNARY[layer.kind], x).with_logits(x if layer.kind == "ops.Sigmoid" else None)


@layer_kind(*_COMPARISONS)
def comparison(builder: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    return builder.fixed(partial(in_float32, _COMPARISONS[layer.kind]), *_tensors(builder, x1, x2))


def _clip(layer: BoundLayer) -> Elementwise:
    low, high = layer["x_min"], layer["x_max"]
    if low > high:
        raise InputError("its lower limit is above its upper one")
    return piecewise_linear("clip", 0, low, Line(low, 1, closed=True), Line(high, 0, high))


elementwise_kind("ops.Clip", _clip, x_min=number(REQUIRED), x_max=number(REQUIRED))
elementwise_kind(
    "ops.Gelu",
    lambda op: _SCALAR["approximate gelu" if op["approximate"] else "gelu"],
    approximate=flag(True),
)
elementwise_kind("ops.LeakyRelu", lambda op: leaky_relu(op["negative_slope"]), negative_slope=number(0.2))
elementwise_kind("ops.Elu", lambda op: elu(op["alpha"]), alpha=number(1.0))


@layer_kind("ops.Softmax", "ops.LogSoftmax", options={"axis": _AXES})
def softmax(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    axes, log = axes_of(layer["axis"], len(x.shape)), layer.kind == "ops.LogSoftmax"
    if isinstance(layer["axis"], int):
        return builder.softmax(x, axes[0], log).with_logits(None if log else x)
    return scatter_last(builder, builder.softmax(gather_last(builder, x, axes), log=log), axes, x.shape)


@layer_kind("ops.Normalize", options={"axis": _AXES, "order": integer(2), "epsilon": number(1e-7, 0)})
def normalize(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if layer["order"] != 2:
        raise UnsupportedError("hesscli normalises only in the norm of order 2")
    return unit_length(builder, x, axes_of(layer["axis"], len(x.shape)), layer["epsilon"])


@layer_kind("ops.Cast", "ops.ConvertToTensor", ignored=("sparse", "ragged"), options={"dtype": text("float")})
def cast(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if layer["dtype"] in ("float32", "float64"):  # taken to be the type that it has already
        return x
    if "float" in layer["dtype"]:
        return x.masked_by(None)
    if layer["dtype"] == "bool":
        return nonzero(builder, x)
    if layer["dtype"] not in ("int32", "int64"):
        raise UnsupportedError(f"hesscli does not cast to {layer['dtype']!r}")
    return builder.fixed(truncated, x)


@layer_kind("ops.Add", options={"adds_by_size": flag(False)})
@layer_kind("ops.Subtract")
def add(builder: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    left, right = _operands(x1, x2)
    subtracts = layer.kind == "ops.Subtract"
    if not isinstance(right, Tensor):
        if layer.options.get("adds_by_size"):
            require_added_in_place(right.shape, x1)
        return builder.scale(x1, offset=-right if subtracts else right)
    if not isinstance(left, Tensor):
        return builder.scale(right, -1.0 if subtracts else None, left)
    return builder.subtract(left, right) if subtracts else builder.add(left, right)


@layer_kind("ops.Multiply")
def multiply(builder: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    left, right = _operands(x1, x2)
    if not isinstance(right, Tensor):
        return builder.scale(x1, right)
    return builder.multiply(left, right) if isinstance(left, Tensor) else builder.scale(right, left)


@layer_kind("ops.Divide", "ops.TrueDivide")
def divide(builder: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    if isinstance(x2, Tensor):
        return multiply(builder, layer, x1, builder.apply(power(-1.0), x2))
    if not (divisor := as_array(x2)).all():
        raise InputError("it divides by zero")
    return multiply(builder, layer, x1, 1 / divisor)


@layer_kind("ops.Power")
def raised(builder: Builder, layer: BoundLayer, x1: Tensor, x2: Any) -> Tensor:
    if isinstance(x2, Tensor) or as_array(x2).size != 1:
        raise UnsupportedError("hesscli reads a power only with one constant exponent")
    return builder.apply(power(as_array(x2).item()), x1)


@layer_kind("ops.Maximum", "ops.Minimum")
def extreme(builder: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    return largest_of(builder, _tensors(builder, x1, x2), negated=layer.kind == "ops.Minimum")


@layer_kind("ops.Where")
def choose(builder: Builder, layer: BoundLayer, condition: Any, x1: Any, x2: Any) -> Tensor:
    test, chosen, other = _tensors(builder, condition, x1, x2)
    return where(builder, nonzero(builder, test), chosen, other)


def _largest(builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    largest = builder.max(gather_last(builder, x, axes), -1, share_ties=True)
    return builder.reshape(largest, x.resized(axes, 1))


def _variance(builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    return builder.mean(builder.apply(_SCALAR["square"], builder.subtract(x, builder.mean(x, axes))), axes)


def _smallest(builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    return builder.scale(_largest(builder, builder.scale(x, -1.0), axes), -1.0)


def _all(builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    return builder.fixed(np.logical_not, any_along(builder, builder.fixed(np.logical_not, x), axes))


_REDUCTIONS: dict[str, Callable[[Builder, Tensor, list[int]], Tensor]] = {
    "ops.Sum": Builder.sum,
    "ops.Mean": Builder.mean,
    "ops.Var": _variance,
    "ops.Std": lambda builder, x, axes: builder.apply(power(0.5), _variance(builder, x, axes)),
    "ops.Max": _largest,
    "ops.Amax": _largest,
    "ops.Min": _smallest,
    "ops.Amin": _smallest,
    "ops.Any": lambda builder, x, axes: any_along(builder, nonzero(builder, x), axes),
    "ops.All": _all,
}


@layer_kind(*_REDUCTIONS, options={**_REDUCTION, "initial": unsupported("hesscli does not reproduce it")})
def reduction(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    axes = axes_of(layer["axis"], len(x.shape))
    reduced = _REDUCTIONS[layer.kind](builder, x, axes)
    return reduced if layer["keepdims"] else without_axes(builder, reduced, axes)


@layer_kind("ops.Matmul")
def matrix_product(builder: Builder, layer: BoundLayer, x1: Tensor, x2: Any) -> Tensor:
    right = x2 if isinstance(x2, Tensor) else builder.constant(as_array(x2))
    lead = "abcdefgh"[: len(x1.shape) - 1]
    if not isinstance(x2, Tensor):
        return builder.contract(f"{lead}y,yz->{lead}z", x1, right)
    if not lead:
        raise UnsupportedError("it multiplies across the samples of a batch")
    return builder.contract(f"{lead}y,{lead[:-1]}yz->{lead}z", x1, right)


@layer_kind("ops.Einsum", options={"subscripts": text(REQUIRED)})
def einsum(builder: Builder, layer: BoundLayer, x1: Tensor, x2: Tensor) -> Tensor:
    terms = einsum_terms(layer["subscripts"], [len(x1.shape) + 1, len(x2.shape) + 1])
    if len({term[:1] for term in terms}) != 1:
        raise UnsupportedError(f"the equation {layer['subscripts']!r} does not keep the samples apart")
    # A last axis of size 1 on each term, so that none of them is left without axes.
    left, right, result = (term[1:] + term[0] for term in terms)
    operands = (builder.reshape(x, (*x.shape, 1)) for x in (x1, x2))
    product = builder.contract(f"{left},{right}->{result}", *operands)
    return builder.reshape(product, product.shape[:-1])
