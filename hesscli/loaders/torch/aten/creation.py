"""Ops that make a constant, ops that change no value, and arithmetic on sizes."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import UnsupportedError
from hesscli.loaders.torch.aten.registry import aten
from hesscli.loaders.torch.movement import expand
from hesscli.loaders.torch.values import Constant, Positions, TorchBuilder, Value, computed, constant, filled
from hesscli.network.tensor import ShapeError

_LARGEST_SIZE = 2**63


def _fillers(name: str, number: float) -> None:
    """Register the three forms of `zeros`, or the like."""

    @aten(name, f"new_{name}")
    def of_size(
        builder: TorchBuilder, size: list[int], x: Value | None = None, fill_value: float = number
    ) -> Value:
        return filled(builder, size, fill_value)

    @aten(f"{name}_like")
    def like(x: Value, fill_value: float = number) -> Value:
        return filled(x.builder, x.shape, fill_value)


for _name, _number in {"zeros": 0, "ones": 1, "empty": 0, "full": 0}.items():
    _fillers(_name, _number)


@aten("fill", "zero")
def fill(x: Value, value: Value | None = None) -> Value:
    return expand(value or constant(x.builder, 0), x.shape)


@aten("copy")
def copy(x: Value, src: Value) -> Value:
    return expand(src, x.shape)


@aten("scalar_tensor")
def scalar_tensor(s: Value) -> Value:
    return s


@aten("arange")
def arange(builder: TorchBuilder, end: float, start: float = 0, step: float = 1) -> Value:
    (count,) = builder.reserve((max(math.ceil((end - start) / step), 0),))
    return constant(builder, start + step * np.arange(count))


@aten("linspace")
def linspace(builder: TorchBuilder, start: float, end: float, steps: int) -> Value:
    return constant(builder, np.linspace(start, end, builder.reserve((steps,))[0]))


@aten("eye")
def eye(builder: TorchBuilder, n: int, m: int | None = None) -> Value:
    rows, columns = builder.reserve((n, n if m is None else m))
    return constant(builder, np.eye(rows, columns))


def _triangle(name: str, indices: Callable[..., tuple[Array, ...]]) -> None:
    @aten(name)
    def rule(builder: TorchBuilder, row: int, col: int, offset: int = 0) -> Value:
        builder.reserve((2, row, col))
        return constant(builder, np.stack(indices(row, offset, col)))


_triangle("tril_indices", np.tril_indices)
_triangle("triu_indices", np.triu_indices)


@aten("alias", "positive", "resolve_conj", "resolve_neg", view="always")
@aten("to", "type_as", view="maybe", ignored=["other", "copy"])
@aten("clone", "contiguous", "_to_copy", "lift_fresh_copy")
@aten(
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
    view="always",
    ignored=["p", "train"],  # `require_readable` has refused training mode
)
def unchanged(x: Value) -> Value:
    return x


@aten("detach", view="maybe")  # autograd does not see a write through it
def detach(x: Value) -> Value:
    """Return x, which is right unless it turns out to depend on weights that are differentiated."""
    builder = x.builder
    if isinstance(x, Constant) or (isinstance(x, Positions) and x.array.min() >= builder.trainable):
        return x
    x, module = computed(x), builder.layer.name
    own = builder.scale(x.tensor)  # a node of its own, which may turn out to be unused
    builder.detached[own.node] = f"the module {module!r}" if module else "`forward`"
    return replace(x, tensor=own)


@aten("sym_size")
def sym_size(x: Value, dim: int) -> int:
    return x.shape[dim]


@aten("sym_numel")
def sym_numel(x: Value) -> int:
    return prod(x.shape)


@aten("item", "_local_scalar_dense")
def item(x: Value) -> float:
    if not isinstance(x, Constant):
        raise UnsupportedError(
            "it takes a computed number out of its tensor; leave out `.item()` in `forward`"
        )
    return x.array.item()


@aten("_assert_scalar", ignored=["assert_msg"])
def assert_scalar(x: float) -> None:
    if not x:
        raise ShapeError("the program was not exported for inputs of this size")


@aten("_assert_tensor_metadata", ignored=["a", "size", "stride"])
@aten("_assert_async", ignored=["x", "assert_msg"])
@aten("sym_constrain_range", "sym_constrain_range_for_size", ignored=["size", "min", "max"])
def unchecked() -> None:
    return None


def _on_sizes(name: str, function: Callable[..., Any]) -> None:
    @aten(name)
    def rule(a: float, b: float | None = None) -> float:
        result = function(a) if b is None else function(a, b)
        if not abs(result) < _LARGEST_SIZE:
            raise ShapeError("it gives a size that no tensor has")
        return result


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pos", "and_", "or_"):
    _on_sizes(f"_operator.{_name}", getattr(operator, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _on_sizes(f"_operator.{_name}", getattr(operator, _name))
_SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_operator.pow": lambda a, b: int(power) if (power := math.pow(a, b)).is_integer() else power,
    "math.trunc": math.trunc,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "torch._sym_sqrt": math.sqrt,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_not": operator.not_,
    "torch.sym_float": float,
    "torch.sym_int": int,
}
for _name, _function in _SIZE_FUNCTIONS.items():
    _on_sizes(_name, _function)
