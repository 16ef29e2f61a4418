"""Linear ops. Shapes leave out the sample axis; axes are negative, with the sample at -1."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.network.ops.base import Linear, Op, OpState, Tangents, sum_present


def reshaped(x: Array, old: Shape, new: Shape) -> Array:
    """(..., *old, N) to (..., *new, N)."""
    return x.reshape(*x.shape[: -len(old) - 1], *new, x.shape[-1])


def zeros_like_with(x: Array, shape: Shape) -> Array:
    """Zeros with x's leading and sample axes, and `shape` between them."""
    return np.zeros((*x.shape[: -len(shape) - 1], *shape, x.shape[-1]))


class Add(Op):
    """The sum of inputs of one shape."""

    def forward(self, state: OpState) -> Array:
        return sum_present(state.inputs)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return sum_present(tangents)

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return cotangent


class Concatenate(Op):
    def __init__(self, shape: Shape, axis: int, sizes: Sequence[int]) -> None:
        self.shape, self.axis = shape, axis
        after = (slice(None),) * (-axis - 1)
        self.parts: list[tuple[Any, ...]] = [
            (..., slice(stop - size, stop), *after)
            for size, stop in zip(sizes, accumulate(sizes), strict=True)
        ]

    def forward(self, state: OpState) -> Array:
        return self.tangent(state, state.inputs)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        joined = zeros_like_with(max((t for t in tangents if t is not None), key=np.ndim), self.shape)
        for part, tangent in zip(self.parts, tangents, strict=True):
            if tangent is not None:
                joined[part] = tangent
        return joined

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return cotangent[self.parts[towards]]


@dataclass(eq=False)
class Scale(Linear):
    """factor * x + offset, with constants that broadcast against (channel, positions..., 1)."""

    factor: Array | None
    offset: Array | None
    keeps_channels = True

    def forward(self, state: OpState) -> Array:
        scaled = self.apply(state.inputs[0])
        return scaled if self.offset is None else scaled + self.offset

    def apply(self, x: Array) -> Array:
        return x if self.factor is None else x * self.factor

    def apply_transpose(self, y: Array) -> Array:
        return self.apply(y)


@dataclass(eq=False)
class Reshape(Linear):
    old: Shape
    new: Shape

    def __post_init__(self) -> None:
        self.keeps_channels = self.old[0] == self.new[0]

    def apply(self, x: Array) -> Array:
        return reshaped(x, self.old, self.new)

    def apply_transpose(self, y: Array) -> Array:
        return reshaped(y, self.new, self.old)


class Permute(Linear):
    def __init__(self, order: Sequence[int]) -> None:
        """Output axis k is input axis order[k], both counted from the channel axis."""
        self.keeps_channels = order[0] == 0
        self.order = tuple(order)
        self.inverse = tuple(int(axis) for axis in np.argsort(order))

    def apply(self, x: Array) -> Array:
        return self._permuted(x, self.order)

    def apply_transpose(self, y: Array) -> Array:
        return self._permuted(y, self.inverse)

    @staticmethod
    def _permuted(x: Array, order: Shape) -> Array:
        lead = x.ndim - len(order) - 1
        return x.transpose(*range(lead), *(lead + axis for axis in order), -1)


class Fold(Linear):
    """Merge the first `count` position axes into the channel axis, as its slower part."""

    keeps_channels = True

    def __init__(self, shape: Shape, count: int) -> None:
        order = (*range(1, count + 1), 0, *range(count + 1, len(shape)))
        self.permute = Permute(order)
        self.split = tuple(shape[axis] for axis in order)
        self.merged = (int(np.prod(shape[: count + 1])), *shape[count + 1 :])

    def apply(self, x: Array) -> Array:
        return reshaped(self.permute.apply(x), self.split, self.merged)

    def apply_transpose(self, y: Array) -> Array:
        return self.permute.apply_transpose(reshaped(y, self.merged, self.split))


class Slice(Linear):
    """Part of a value. The backward pass adds its transpose in place, through `part`."""

    def __init__(self, shape: Shape, slices: Sequence[slice]) -> None:
        self.shape = shape
        self.part: tuple[Any, ...] = (..., *slices, slice(None))
        self.keeps_channels = slices[0] == slice(None)

    def apply(self, x: Array) -> Array:
        return x[self.part]

    def apply_transpose(self, y: Array) -> Array:
        whole = zeros_like_with(y, self.shape)
        whole[self.part] = y
        return whole


@dataclass(eq=False)
class Sum(Linear):
    """Sum `shape` down to `reduced`, which has ones on the summed axes."""

    shape: Shape
    reduced: Shape

    def __post_init__(self) -> None:
        self.keeps_channels = self.shape[0] == self.reduced[0]
        rank = len(self.shape)
        self.axes = tuple(k - rank - 1 for k in range(rank) if self.shape[k] != self.reduced[k])

    def apply(self, x: Array) -> Array:
        return x.sum(axis=self.axes, keepdims=True)

    def apply_transpose(self, y: Array) -> Array:
        return np.broadcast_to(y, (*y.shape[: -len(self.shape) - 1], *self.shape, y.shape[-1]))


@dataclass(eq=False)
class Transposed(Linear):
    """A^T as an op: broadcasting is a transposed sum, and zero padding a transposed slice."""

    op: Linear

    def __post_init__(self) -> None:
        self.keeps_channels = self.op.keeps_channels and not isinstance(self.op, Fold)

    def apply(self, x: Array) -> Array:
        return self.op.apply_transpose(x)

    def apply_transpose(self, y: Array) -> Array:
        return self.op.apply(y)


@dataclass(eq=False)
class AlongAxis(Linear):
    """A constant (new, old) matrix applied along one position axis, as in interpolation."""

    matrix: Array
    axis: int
    keeps_channels = True

    def apply(self, x: Array) -> Array:
        return (self.matrix @ x.swapaxes(self.axis, -2)).swapaxes(self.axis, -2)

    def apply_transpose(self, y: Array) -> Array:
        return (self.matrix.T @ y.swapaxes(self.axis, -2)).swapaxes(self.axis, -2)


class Windows(Linear):
    """Sliding windows without padding: (C, *positions, N) to (C, taps, *placements, N)."""

    keeps_channels = True

    def __init__(self, shape: Shape, size: Shape, strides: Shape, dilation: Shape) -> None:
        self.shape = shape
        self.placements = tuple(
            (length - gap * (width - 1) - 1) // stride + 1
            for length, width, stride, gap in zip(shape[1:], size, strides, dilation, strict=True)
        )

        def read_by(tap: Shape) -> Slice:
            axes = zip(tap, dilation, strides, self.placements, strict=True)
            spans = (slice(k * gap, k * gap + step * (count - 1) + 1, step) for k, gap, step, count in axes)
            return Slice(shape, (slice(None), *spans))

        self.taps = [read_by(tap) for tap in np.ndindex(*size)]

    def apply(self, x: Array) -> Array:
        # Taps come first in memory, so that folding them into the channels copies nothing.
        axis = -len(self.shape) - 2
        return np.stack([tap.apply(x) for tap in self.taps], axis).swapaxes(axis, axis + 1)

    def apply_transpose(self, y: Array) -> Array:
        by_tap = np.moveaxis(y, -len(self.shape) - 1, 0)
        whole = zeros_like_with(by_tap[0], self.shape)
        for tap, values in zip(self.taps, by_tap, strict=True):
            whole[tap.part] += values
        return whole
