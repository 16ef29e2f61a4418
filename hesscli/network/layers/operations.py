"""The bare arithmetic on tensors that Keras 3 records as layers, under the kinds `ops.Add` and so on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.network.activations import ACTIVATIONS, APPROXIMATE_GELU, elu, leaky_relu
from hesscli.network.builder import Builder, Tensor
from hesscli.network.layers.core import einsum_terms
from hesscli.network.layers.functions import FUNCTIONS, SQUARE, clip, power
from hesscli.network.layers.masks import any_along, differs
from hesscli.network.layers.merging import largest_of
from hesscli.network.layers.normalization import unit_length
from hesscli.network.layers.options import REQUIRED, flag, integer, integers, number, text, unsupported
from hesscli.network.layers.registry import BoundLayer, layer_kind
from hesscli.network.layers.tensors import (
    as_array,
    as_constant,
    axes_of,
    axis_of,
    gather_last,
    where,
    without_axes,
)

_UNARY = {f"ops.{name}": function for name, function in FUNCTIONS.items()} | {
    "ops." + name.title().replace("_", ""): ACTIVATIONS[name]
    for name in (
        *("relu", "relu6", "sigmoid", "tanh", "softplus", "softsign", "silu", "selu", "log_sigmoid"),
        *("hard_sigmoid", "hard_silu", "hard_tanh", "tanh_shrink", "sparse_plus", "sparse_sigmoid"),
    )
}
_COMPARISONS: dict[str, Callable[..., Array]] = {
    "ops.Equal": lambda a, b: ~differs(a, b),
    "ops.NotEqual": differs,
    "ops.Greater": np.greater,
    "ops.GreaterEqual": np.greater_equal,
    "ops.Less": np.less,
    "ops.LessEqual": np.less_equal,
    "ops.LogicalAnd": np.logical_and,
    "ops.LogicalOr": np.logical_or,
}
_WITHOUT_SLOPE: dict[str, Callable[[Array], Array]] = {
    "ops.LogicalNot": np.logical_not,
    "ops.OnesLike": np.ones_like,
    "ops.ZerosLike": np.zeros_like,
    "ops.Sign": np.sign,
    "ops.Floor": np.floor,
    "ops.Ceil": np.ceil,
}
_REDUCTION = {"axis": integers(0), "keepdims": flag(False)}  # without an axis it sums over the samples


def _operands(*values: Any) -> list[Tensor | Array]:
    """Tensors of one rank, and constants without their batch axis."""
    ranks = {len(value.shape) for value in values if isinstance(value, Tensor)}
    if len(ranks) != 1:
        raise UnsupportedError("its operands differ in rank, so it would broadcast across the samples")
    return [value if isinstance(value, Tensor) else as_constant(value, *ranks) for value in values]


def _tensors(graph: Builder, *values: Any) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else graph.constant(x) for x in _operands(*values)]


@layer_kind(*_UNARY)
def unary(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.apply(_UNARY[layer.kind], x)


@layer_kind(*_WITHOUT_SLOPE)
def without_slope(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.fixed(_WITHOUT_SLOPE[layer.kind], x)


@layer_kind(*_COMPARISONS)
def comparison(graph: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    return graph.fixed(_COMPARISONS[layer.kind], *_tensors(graph, x1, x2))


@layer_kind("ops.Negative")
def negative(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.scale(x, -1.0)


@layer_kind("ops.Gelu", options={"approximate": flag(True)})
def gelu(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.apply(APPROXIMATE_GELU if layer["approximate"] else ACTIVATIONS["gelu"], x)


@layer_kind("ops.LeakyRelu", options={"negative_slope": number(0.2)})
def leaky(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.apply(leaky_relu(layer["negative_slope"]), x)


@layer_kind("ops.Elu", options={"alpha": number(1.0)})
def exponential_linear(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.apply(elu(layer["alpha"]), x)


@layer_kind("ops.Clip", options={"x_min": number(REQUIRED), "x_max": number(REQUIRED)})
def clipped(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if layer["x_min"] > layer["x_max"]:
        raise InputError("its lower limit is above its upper one")
    return graph.apply(clip(layer["x_min"], layer["x_max"]), x)


@layer_kind("ops.Softmax", "ops.LogSoftmax", options={"axis": integer(-1)})
def softmax(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.softmax(x, axis_of(layer["axis"], len(x.shape)), log=layer.kind == "ops.LogSoftmax")


@layer_kind("ops.Normalize", options={"axis": integers(-1), "order": integer(2), "epsilon": number(1e-7, 0)})
def normalize(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if layer["order"] != 2:
        raise UnsupportedError("hesscli normalises only in the norm of order 2")
    return unit_length(graph, x, axes_of(layer["axis"], len(x.shape)), layer["epsilon"])


@layer_kind("ops.Cast", "ops.ConvertToTensor", ignored=("sparse", "ragged"), options={"dtype": text("float")})
def cast(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if "float" in layer["dtype"]:
        return x.masked_by(None)
    if layer["dtype"] == "bool":
        return graph.fixed(lambda v: v != 0, x)
    if layer["dtype"] not in ("int32", "int64"):
        raise UnsupportedError(f"hesscli does not cast to {layer['dtype']!r}")
    return graph.fixed(np.trunc, x)


@layer_kind("ops.Add", "ops.Subtract")
def add(graph: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    left, right = _operands(x1, x2)
    subtracts = layer.kind == "ops.Subtract"
    if not isinstance(right, Tensor):
        return graph.scale(x1, offset=-right if subtracts else right)
    if not isinstance(left, Tensor):
        return graph.scale(right, -1.0 if subtracts else None, left)
    return graph.subtract(left, right) if subtracts else graph.add(left, right)


@layer_kind("ops.Multiply")
def multiply(graph: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    left, right = _operands(x1, x2)
    if not isinstance(right, Tensor):
        return graph.scale(x1, right)
    return graph.multiply(left, right) if isinstance(left, Tensor) else graph.scale(right, left)


@layer_kind("ops.Divide", "ops.TrueDivide")
def divide(graph: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    if isinstance(x2, Tensor):
        return multiply(graph, layer, x1, graph.apply(power(-1.0), x2))
    if not (divisor := as_array(x2)).all():
        raise InputError("it divides by zero")
    return multiply(graph, layer, x1, 1 / divisor)


@layer_kind("ops.Power")
def raised(graph: Builder, layer: BoundLayer, x1: Tensor, x2: Any) -> Tensor:
    if isinstance(x2, Tensor) or as_array(x2).size != 1:
        raise UnsupportedError("hesscli reads a power only with one constant exponent")
    return graph.apply(power(as_array(x2).item()), x1)


@layer_kind("ops.Maximum", "ops.Minimum")
def extreme(graph: Builder, layer: BoundLayer, x1: Any, x2: Any) -> Tensor:
    return largest_of(graph, _tensors(graph, x1, x2), negated=layer.kind == "ops.Minimum")


@layer_kind("ops.Where")
def choose(graph: Builder, layer: BoundLayer, condition: Any, x1: Any, x2: Any) -> Tensor:
    test, chosen, other = _tensors(graph, condition, x1, x2)
    return where(graph, graph.fixed(lambda v: v != 0, test), chosen, other)


def _largest(graph: Builder, x: Tensor, axes: list[int]) -> Tensor:
    largest = graph.max(gather_last(graph, x, axes), -1, share_ties=True)
    return graph.reshape(largest, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _variance(graph: Builder, x: Tensor, axes: list[int]) -> Tensor:
    return graph.mean(graph.apply(SQUARE, graph.subtract(x, graph.mean(x, axes))), axes)


def _smallest(graph: Builder, x: Tensor, axes: list[int]) -> Tensor:
    return graph.scale(_largest(graph, graph.scale(x, -1.0), axes), -1.0)


def _all(graph: Builder, x: Tensor, axes: list[int]) -> Tensor:
    return graph.fixed(np.logical_not, any_along(graph, graph.fixed(np.logical_not, x), axes))


_REDUCTIONS: dict[str, Callable[[Builder, Tensor, list[int]], Tensor]] = {
    "ops.Sum": Builder.sum,
    "ops.Mean": Builder.mean,
    "ops.Var": _variance,
    "ops.Std": lambda graph, x, axes: graph.apply(power(0.5), _variance(graph, x, axes)),
    "ops.Max": _largest,
    "ops.Amax": _largest,
    "ops.Min": _smallest,
    "ops.Amin": _smallest,
    "ops.Any": lambda graph, x, axes: any_along(graph, graph.fixed(lambda v: v != 0, x), axes),
    "ops.All": _all,
}


@layer_kind(*_REDUCTIONS, options={**_REDUCTION, "initial": unsupported("hesscli does not reproduce it")})
def reduction(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    axes = axes_of(layer["axis"], len(x.shape))
    reduced = _REDUCTIONS[layer.kind](graph, x, axes)
    return reduced if layer["keepdims"] else without_axes(graph, reduced, axes)


@layer_kind("ops.Matmul")
def matrix_product(graph: Builder, layer: BoundLayer, x1: Tensor, x2: Any) -> Tensor:
    right = x2 if isinstance(x2, Tensor) else graph.constant(as_array(x2))
    lead = "abcdefgh"[: len(x1.shape) - 1]
    if not isinstance(x2, Tensor):
        return graph.contract(f"{lead}y,yz->{lead}z", x1, right)
    if not lead:
        raise UnsupportedError("it multiplies across the samples of a batch")
    return graph.contract(f"{lead}y,{lead[:-1]}yz->{lead}z", x1, right)


@layer_kind("ops.Einsum", options={"subscripts": text(REQUIRED)})
def einsum(graph: Builder, layer: BoundLayer, x1: Tensor, x2: Tensor) -> Tensor:
    terms = einsum_terms(layer["subscripts"], [len(x1.shape) + 1, len(x2.shape) + 1])
    if len({term[:1] for term in terms}) != 1:
        raise UnsupportedError(f"the equation {layer['subscripts']!r} does not keep the samples apart")
    # A last axis of size 1 on each term, so that none of them is left without axes.
    left, right, result = (term[1:] + term[0] for term in terms)
    operands = (graph.reshape(x, (*x.shape, 1)) for x in (x1, x2))
    product = graph.contract(f"{left},{right}->{result}", *operands)
    return graph.reshape(product, product.shape[:-1])
