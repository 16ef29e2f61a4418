"""The two memory layouts of a value (..., C, *positions, N). Its axes mean the same in both.

By default the memory is in the order of the axes, which suits sums over samples and slices of gates.
With *channels last* it is (..., *positions, N, C), so that a window's taps and attention's matrices are long
contiguous runs even for a few samples. Ops are right in either, and pass on the layout that they are given.
"""

from functools import cache
from math import prod

import numpy as np

from hesscli.arrays import Array, Shape, contiguous


def as_rows(x: Array, rank: int) -> Array:
    """Return (..., positions * N, C) for a value with `rank` position axes: with channels last, a view."""
    moved = x.transpose(_moving(x.ndim, x.ndim - rank - 2, x.ndim - 1))
    return moved.reshape(*x.shape[: -rank - 2], -1, moved.shape[-1])


def from_rows(rows: Array, positions: Shape) -> Array:
    """Return the value (..., C, *positions, N) that is a view of (..., positions * N, C)."""
    split = rows.reshape(*rows.shape[:-2], *positions, rows.shape[-2] // prod(positions), rows.shape[-1])
    return split.transpose(_moving(split.ndim, split.ndim - 1, rows.ndim - 2))


def with_channels_last(x: Array, rank: int) -> Array:
    """Return the same value, with `rank` position axes, copied if its channels are not last."""
    return from_rows(contiguous(as_rows(x, rank)), x.shape[-rank - 1 : -1])


def empty_value(x: Array, shape: Shape, channels_last: bool) -> Array:
    """Return a value of `shape`, with x's dtype, device, leading axes and samples."""
    lead, samples = x.shape[: -len(shape) - 1], x.shape[-1]
    if channels_last:
        return from_rows(np.empty((*lead, prod(shape[1:]) * samples, shape[0]), x.dtype, like=x), shape[1:])
    return np.empty((*lead, *shape, samples), x.dtype, like=x)


def zeros_like_with(x: Array, shape: Shape) -> Array:
    """Return zeros with x's layout and its leading and sample axes, and `shape` between them."""
    channel = -len(shape) - 1
    zeros = empty_value(
        x, shape, len(shape) > 1 and x.strides[channel] == x.itemsize and x.shape[channel] > 1
    )
    zeros.fill(0)
    return zeros


@cache
def _moving(count: int, source: int, destination: int) -> Shape:
    """Return the order of axes that `np.moveaxis` would use, which takes it longer than a small op's work."""
    others = [axis for axis in range(count) if axis != source]
    return (*others[:destination], source, *others[destination:])
