"""Elementwise primitives and reductions. On constants they are computed at once, and add no op."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.loaders.torch.movement import aligned, entry_numbers, expand, move_axis, picked, reshape, stack
from hesscli.loaders.torch.values import (
    Computed,
    Constant,
    Frame,
    Positions,
    Value,
    compact,
    computed,
    constant,
    free_along,
)
from hesscli.network.activations import power
from hesscli.network.compositions import scale_and_shift
from hesscli.network.ops.base import Elementwise
from hesscli.network.tensor import Tensor, common_shape

Operand = Value | float
_DTYPES = {"f": np.float64, "i": np.int64, "b": np.bool_}


def as_value(x: Operand, beside: Value) -> Value:
    return x if isinstance(x, Value) else constant(beside.builder, x)


def kind_of(x: Value) -> str:
    """Return "f" for real numbers, "i" for whole ones, and "b" for truth values."""
    return x.kind if isinstance(x, Computed) else x.array.dtype.kind if isinstance(x, Constant) else "f"


def cast(x: Value, kind: str) -> Value:
    """Return x as a kind of number. Every real dtype is float64 here, so changing that changes nothing."""
    if isinstance(x, Constant):
        if x.array.dtype == _DTYPES[kind]:
            return x
        return _folded(partial(np.asarray, dtype=_DTYPES[kind]), x)
    if kind == "f" or kind_of(x) in (kind, "b"):
        return x
    return fixed(np.trunc if kind == "i" else partial(np.not_equal, 0), x, kind=kind)


def _folded(function: Callable[..., Array], *values: Value) -> Constant:
    builder, arrays = values[0].builder, [compact(x.array) for x in values if isinstance(x, Constant)]
    builder.reserve(common_shape(*(array.shape for array in arrays)))
    return Constant(builder, np.broadcast_to(function(*arrays), common_shape(*(x.shape for x in values))))


def _are_constant(*values: Value) -> bool:
    return all(isinstance(x, Constant) for x in values)


def apply(function: Elementwise, x: Value) -> Value:
    if isinstance(x, Constant):
        return _folded(lambda a: function.value(a, function.branch([a])), cast(x, "f"))
    x = computed(x)
    return x.holding(x.builder.apply(function, x.tensor))


def fixed(function: Callable[..., Array], x: Value, *others: Operand, kind: str = "b") -> Value:
    """Return an elementwise function whose derivative is zero, such as a comparison."""
    values = [x, *(as_value(other, x) for other in others)]
    if _are_constant(*values):
        return _folded(function, *values)
    if len(values) == 2 and isinstance(values[1], Constant) and not values[1].shape:
        return fixed(partial(_with_second, function, float(x.builder.finite(values[1].array))), x, kind=kind)
    frame = Frame.of(values := aligned(*values))
    return frame.result(x.builder.fixed(function, *map(frame.tensor, values)), kind)


def _with_second(function: Callable[[Array, float], Array], second: float, x: Array) -> Array:
    return function(x, second)


def scaled(x: Value, factor: Value | None, offset: Value | None) -> Value:
    """Return x * factor + offset, in one op where both are constants, or both weights along one axis."""
    terms = [term for term in (factor, offset) if term is not None]
    if not terms:
        return x
    if not isinstance(x, Constant) and _are_constant(*terms):
        frame = Frame.of(values := aligned(x, *terms))
        found = (x.builder.finite(compact(frame.array(c))) for c in values[1:] if isinstance(c, Constant))
        arrays = [None if term is None else next(found) for term in (factor, offset)]
        return frame.result(x.builder.scale(frame.tensor(values[0]), *arrays))
    if isinstance(x, Computed) and factor is not None and all(isinstance(t, Positions) for t in terms):
        frame = Frame.of(values := aligned(x, *terms))
        weights = [compact(frame.array(term)) for term in values[1:] if isinstance(term, Positions)]
        axes = [axis for axis, size in enumerate(weights[0].shape) if size > 1]
        if len(axes) == 1 and values[0].shape == frame.shape and weights[0].shape == weights[-1].shape:
            return frame.result(scale_and_shift(x.builder, frame.tensor(values[0]), axes, *weights))
    if factor is not None:
        x = _combined(np.multiply, x.builder.multiply, x, factor) if offset is None else multiply(x, factor)
    return x if offset is None else add(x, offset)


def _combined(fold: Callable[..., Array], emit: Callable[..., Tensor], left: Value, right: Value) -> Value:
    if _are_constant(left, right):
        return _folded(fold, left, right)
    frame = Frame.of(values := aligned(left, right))
    return frame.result(emit(*map(frame.tensor, values)))


def _most_varied_first(left: Value, right: Operand) -> list[Value]:
    def rank(x: Value) -> int:
        return x.shared if isinstance(x, Computed) else 2 if isinstance(x, Positions) else 3

    return sorted([left, as_value(right, left)], key=rank)


def _is_number(x: Value, number: float) -> bool:
    return isinstance(x, Constant) and not x.shape and bool(x.array == number)


def add(left: Value, right: Operand) -> Value:
    x, other = _most_varied_first(left, right)
    if _is_number(other, 0) and kind_of(x) != "b":
        return x
    if isinstance(other, Constant) and not isinstance(x, Constant):
        return scaled(x, None, other)
    return _combined(np.add, x.builder.add, x, other)


def multiply(left: Value, right: Operand) -> Value:
    x, other = _most_varied_first(left, right)
    return x if _is_number(other, 1) else scaled(x, other, None)


def subtract(left: Value, right: Operand) -> Value:
    return add(left, multiply(as_value(right, left), -1))


def divide(left: Value, right: Operand) -> Value:
    right = as_value(right, left)
    if _are_constant(left, right) or (kind_of(left) != "f" and isinstance(right, Constant)):
        return fixed(np.divide, left, right, kind="f")  # a whole quotient must come out whole
    return multiply(left, apply(power(-1.0), right))


def where(condition: Value, chosen: Operand, other: Operand) -> Value:
    values = [cast(condition, "b"), as_value(chosen, condition), as_value(other, condition)]
    if _are_constant(*values):
        return _folded(np.where, *values)
    terms = []
    for mask, x in ((values[0], values[1]), (fixed(np.logical_not, values[0]), values[2])):
        terms.append(where(mask, x, 0) if _are_constant(mask, x) else multiply(x, mask))
    return add(*terms)


def overwritten(x: Value, entries: Indices, new: Value) -> Value:
    """Return x with x.flat[entries] = new."""
    new, sources = expand(new, entries.shape) if new.shape else new, np.full(x.builder.reserve(x.shape), -1)
    sources.flat[entries] = entry_numbers(new)
    return where(constant(x.builder, sources >= 0), picked(new, sources) if new.shape else new, x)


# Reductions keep their axes, with size 1.


def total(x: Value, axes: Sequence[int]) -> Value:
    if isinstance(x, Constant):
        x.builder.reserve(x.shape)
        return constant(x.builder, x.array.sum(tuple(axes), keepdims=True))
    x = free_along(x, axes, reduces=True)
    long_axes = [x.axis(axis) for axis in axes if x.shape[axis] > 1]
    return x.holding(x.builder.sum(x.tensor, long_axes)) if long_axes else x


def mean(x: Value, axes: Sequence[int]) -> Value:
    return multiply(total(x, axes), 1 / prod(x.shape[axis] for axis in axes))


def largest(x: Value, axis: int, share_ties: bool) -> Value:
    if isinstance(x, Constant):
        x.builder.reserve(x.shape)
        return constant(x.builder, x.array.max(axis, keepdims=True))
    x = free_along(x, [axis], reduces=True)
    return x.holding(x.builder.max(x.tensor, x.axis(axis), share_ties), x.kind)


def larger(left: Value, right: Value, share_ties: bool = True) -> Value:
    """Return the elementwise maximum. Without `share_ties`, the left one wins a tie."""
    shape = common_shape(left.shape, right.shape)
    pair = stack([expand(left, shape), expand(right, shape)], len(shape))
    return reshape(largest(pair, len(shape), share_ties), shape)


def softmax(x: Value, axis: int, log: bool = False) -> Value:
    last = free_along(move_axis(x, axis, -1), [len(x.shape) - 1], reduces=True)
    return move_axis(last.holding(x.builder.softmax(last.tensor, log=log)), -1, axis)


def ranks(x: Value, axis: int, descending: bool) -> Value:
    """Return the indices that sort x along an axis. Equal entries keep their order."""
    if isinstance(x, Constant):
        x.builder.reserve(x.shape)
        return constant(x.builder, _sorting(axis, descending, x.array.astype(np.float64)))
    x = free_along(x, [axis], reduces=True)
    function = partial(_sorting, x.tensor.stored_axis(x.axis(axis)), descending)
    return replace(x, tensor=x.builder.fixed(function, x.tensor), kind="i")


def _sorting(axis: int, descending: bool, x: Array) -> Array:
    return np.argsort(-x if descending else x, axis, kind="stable")
