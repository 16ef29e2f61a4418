"""Windows that slide over the positions of a value (..., C, *positions, N), in either memory layout."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from hesscli.arrays import Array, Shape, namespace
from hesscli.network.ops.base import Copying, Op, OpState, Tangents, only
from hesscli.network.ops.layouts import as_rows, empty_value, from_rows, zeros_like_with

Margins = tuple[tuple[int, int], ...]  # the padding (before, after) on each axis
Part = tuple[Any, ...]


@dataclass(frozen=True)
class Sliding:
    """Where the windows lie. Each field has an entry for each position axis."""

    lengths: Shape
    size: Shape
    strides: Shape
    dilation: Shape
    margins: Margins

    @cached_property
    def padded_lengths(self) -> Shape:
        return tuple(length + sum(margin) for length, margin in zip(self.lengths, self.margins, strict=True))

    @cached_property
    def placements(self) -> Shape:
        axes = zip(self.padded_lengths, spans(self.size, self.dilation), self.strides, strict=True)
        return tuple((length - span) // stride + 1 for length, span, stride in axes)

    @cached_property
    def inside(self) -> Part:
        """The part of a padded value that is not padding."""
        axes = zip(self.lengths, self.margins, strict=True)
        return (..., *(slice(before, before + length) for length, (before, _) in axes), slice(None))

    @cached_property
    def taps(self) -> list[Part]:
        """For each entry of the window, the part of a padded value that it reads."""

        def read_by(tap: Shape) -> Part:
            axes = zip(tap, self.dilation, self.strides, self.placements, strict=True)
            parts = (slice(k * gap, k * gap + step * (count - 1) + 1, step) for k, gap, step, count in axes)
            return (..., *parts, slice(None))

        return [read_by(tap) for tap in np.ndindex(*self.size)]

    def zeros_like(self, x: Array) -> Array:
        """Return a padded value of zeros, with x's other axes and layout."""
        return zeros_like_with(x, (x.shape[-len(self.size) - 2], *self.padded_lengths))

    def padded(self, x: Array, fill: float = 0.0) -> Array:
        if self.padded_lengths == self.lengths:
            return x
        whole = self.zeros_like(x)
        if fill:
            whole.fill(fill)
        whole[self.inside] = x
        return whole

    def view(self, padded: Array) -> Array:
        """Return the windows (..., C, *size, *placements, N) of a padded value, without a copy."""
        first = -len(self.size) - 1
        steps = padded.strides[first:-1]
        within = (step * gap for step, gap in zip(steps, self.dilation, strict=True))
        between = (step * stride for step, stride in zip(steps, self.strides, strict=True))
        return namespace(padded).lib.stride_tricks.as_strided(
            padded,
            (*padded.shape[:first], *self.size, *self.placements, padded.shape[-1]),
            (*padded.strides[:first], *within, *between, padded.strides[-1]),
        )


@dataclass(eq=False)
class Windows(Copying):
    """(C, *positions, N) to (C, taps, *placements, N), of which the patches (taps * C, ...) are a view."""

    sliding: Sliding
    lowest_margins: bool = False  # the padding holds the lowest float, for a maximum, and not zeros
    channels_last: bool = False
    keeps_channels = True

    def forward(self, state: OpState) -> Array:
        x = state.inputs[0]
        return self.apply(x, np.finfo(x.dtype).min if self.lowest_margins else 0)

    def apply(self, x: Array, fill: float = 0.0) -> Array:
        sliding, rank = self.sliding, len(self.sliding.size)
        windows, channels = sliding.view(sliding.padded(x, fill)), x.shape[-rank - 2]
        patches = empty_value(x, (len(sliding.taps) * channels, *sliding.placements), self.channels_last)
        by_tap = patches.reshape(*x.shape[: -rank - 2], -1, channels, *patches.shape[-rank - 1 :])
        by_channel = by_tap.swapaxes(-rank - 3, -rank - 2)
        by_channel.reshape(windows.shape)[...] = windows  # splitting an axis never copies
        return by_channel

    def apply_transpose(self, y: Array) -> Array:
        by_tap = np.moveaxis(y, -len(self.sliding.size) - 2, 0)
        whole = self.sliding.zeros_like(by_tap[0])
        for tap, values in zip(self.sliding.taps, by_tap, strict=True):
            np.add(part := whole[tap], values, out=part)
        return whole[self.sliding.inside]


@dataclass(eq=False)
class MaxPool(Op):
    """`Windows` and then `Max`, as one gather: (C, *positions, N) to (C, 1, *placements, N), channels last.

    Its branch is the first tap with the largest value, (C, *placements, N).
    """

    sliding: Sliding
    keeps_channels = True
    is_linear_on_branch = True

    def branch(self, inputs: Tangents) -> Array:
        x = only(inputs)
        padded = self.sliding.padded(x, -np.inf)
        largest = padded[self.sliding.taps[0]].copy(order="K")
        winner = np.zeros_like(largest, np.min_scalar_type(len(self.sliding.taps)))
        for number, tap in enumerate(self.sliding.taps[1:], 1):
            np.maximum(winner, (padded[tap] > largest) * winner.dtype.type(number), out=winner)
            np.maximum(largest, padded[tap], out=largest)
        return winner

    def forward(self, state: OpState) -> Array:
        return self.tangent(state, state.inputs)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        rows = as_rows(only(tangents), len(self.sliding.size))
        picked = rows.reshape(*rows.shape[:-2], -1).take(self._sources(state), axis=-1)
        return from_rows(picked.reshape(*rows.shape[:-2], -1, rows.shape[-1]), (1, *self.sliding.placements))

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        sliding, sources = self.sliding, self._sources(state)
        rows = as_rows(cotangent, len(sliding.size) + 1)
        shape = (*rows.shape[:-2], prod(sliding.lengths) * cotangent.shape[-1], rows.shape[-1])
        whole = np.zeros(shape, rows.dtype, like=rows)
        for total, part in zip(
            whole.reshape(-1, prod(shape[-2:])), rows.reshape(-1, len(sources)), strict=True
        ):
            np.add.at(total, sources, part)
        return from_rows(whole, sliding.lengths)

    squared_transpose = transpose

    def _sources(self, state: OpState) -> Array:
        """Return where each winner lies in the flat (*positions, N, C), in the order (*placements, N, C)."""

        def find() -> Array:
            sliding = self.sliding
            winners = as_rows(state.branch, len(sliding.size)).reshape(prod(sliding.placements), -1)
            width = winners.shape[1]
            numbers = np.arange(prod(sliding.lengths), like=winners).reshape(1, *sliding.lengths, 1)
            by_tap = sliding.view(sliding.padded(numbers * width)).reshape(len(sliding.taps), -1)
            sources = by_tap.T.take(winners + np.arange(0, by_tap.size, len(by_tap), like=winners)[:, None])
            sources += np.arange(width, like=winners)
            return sources.ravel()

        return state.once("sources", find)


def spans(size: Shape, dilation: Shape) -> Shape:
    """Return the lengths that a dilated window covers."""
    return tuple(gap * (width - 1) + 1 for width, gap in zip(size, dilation, strict=True))
