"""Linear ops. Shapes leave out the sample axis; axes are negative, with the sample at -1."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from hesscli.arrays import Array, Shape, matching
from hesscli.network.ops.base import Copying, Linear, Op, OpState, Tangents, sum_present
from hesscli.network.ops.layouts import with_channels_last, zeros_like_with


class Add(Op):
    """The sum of inputs of one shape."""

    is_linear_on_branch = True

    def forward(self, state: OpState) -> Array:
        return sum_present(state.inputs)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return sum_present(tangents)

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return cotangent

    squared_transpose = transpose


class Concatenate(Op):
    is_linear_on_branch = True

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

    squared_transpose = transpose


@dataclass(eq=False)
class Scale(Linear):
    """factor * x + offset, with constants that broadcast against (channel, positions..., 1)."""

    factor: Array | None
    offset: Array | None
    keeps_channels = True

    def forward(self, state: OpState) -> Array:
        scaled = self.apply(state.inputs[0])
        return scaled if self.offset is None else scaled + matching(self.offset, scaled)

    def apply(self, x: Array) -> Array:
        return x if self.factor is None else x * matching(self.factor, x)

    def apply_transpose(self, y: Array) -> Array:
        return self.apply(y)

    def squared(self) -> Linear:
        return Scale(None if self.factor is None else np.square(self.factor), None)


class Rearrange(Copying):
    """Reshape `old` to `split`, put those axes in `order`, and reshape the result to `new`."""

    def __init__(self, old: Shape, split: Shape, order: Shape, new: Shape) -> None:
        self.old, self.split, self.order, self.new = old, split, order, new
        self.permuted = tuple(split[axis] for axis in order)
        self.inverse = tuple(map(order.index, range(len(order))))
        # The channel may take in other axes, as long as it is the fastest of them.
        self.keeps_channels = split[0] == old[0] and prod(self.permuted[: self.inverse[0] + 1]) == new[0]

    def apply(self, x: Array) -> Array:
        return self._moved(x, self.old, self.split, self.order, self.new)

    def apply_transpose(self, y: Array) -> Array:
        return self._moved(y, self.new, self.permuted, self.inverse, self.old)

    @staticmethod
    def _moved(x: Array, old: Shape, split: Shape, order: Shape, new: Shape) -> Array:
        lead, samples = x.shape[: -len(old) - 1], x.shape[-1]
        axes = (*range(len(lead)), *(len(lead) + axis for axis in order), -1)
        return x.reshape(*lead, *split, samples).transpose(axes).reshape(*lead, *new, samples)


class Slice(Copying):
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
class Sum(Copying):
    """Sum `shape` down to `reduced`, which has ones on the summed axes."""

    shape: Shape
    reduced: Shape
    channels_last: bool = False  # of what it broadcasts: NumPy gives a product of two layouts the default one

    def __post_init__(self) -> None:
        self.keeps_channels = self.shape[0] == self.reduced[0]
        rank = len(self.shape)
        self.axes = tuple(k - rank - 1 for k in range(rank) if self.shape[k] != self.reduced[k])

    def apply(self, x: Array) -> Array:
        return x.sum(axis=self.axes, keepdims=True)

    def apply_transpose(self, y: Array) -> Array:
        y = with_channels_last(y, len(self.shape) - 1) if self.channels_last else y
        return np.broadcast_to(y, (*y.shape[: -len(self.shape) - 1], *self.shape, y.shape[-1]))


@dataclass(eq=False)
class Transposed(Linear):
    """A^T as an op: broadcasting is a transposed sum, and zero padding a transposed slice."""

    op: Linear

    def __post_init__(self) -> None:
        self.keeps_channels = self.op.keeps_channels

    def apply(self, x: Array) -> Array:
        return self.op.apply_transpose(x)

    def apply_transpose(self, y: Array) -> Array:
        return self.op.apply(y)

    def squared(self) -> Linear:
        return Transposed(self.op.squared())


@dataclass(eq=False)
class AlongAxis(Linear):
    """A constant (new, old) matrix applied along one position axis, as in interpolation."""

    matrix: Array
    axis: int
    keeps_channels = True

    def apply(self, x: Array) -> Array:
        return (matching(self.matrix, x) @ x.swapaxes(self.axis, -2)).swapaxes(self.axis, -2)

    def apply_transpose(self, y: Array) -> Array:
        return (matching(self.matrix.T, y) @ y.swapaxes(self.axis, -2)).swapaxes(self.axis, -2)

    def squared(self) -> Linear:
        return AlongAxis(np.square(self.matrix), self.axis)
