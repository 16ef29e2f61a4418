"""Small compositions of `Builder` operations, for any reader. Axes leave out the sample."""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from hesscli.arrays import Indices, Shape
from hesscli.network.builder import Builder
from hesscli.network.ops.windows import Windows
from hesscli.network.tensor import ShapeError, Tensor


def sizes_along(x: Tensor, axes: Sequence[int]) -> Shape:
    return tuple(x.shape[axis] for axis in axes)


def only_along(x: Tensor, axes: Sequence[int]) -> Shape:
    """Return the shape that broadcasts against x and varies along these axes alone."""
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))


def without_axes(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return builder.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


def with_axis(builder: Builder, x: Tensor, axis: int) -> Tensor:
    """Return x with a new axis of size 1, which becomes `axis` (not negative)."""
    return builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def stack(builder: Builder, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return builder.concatenate([with_axis(builder, part, axis) for part in parts], axis)


def take(builder: Builder, x: Tensor, axis: int, index: int) -> Tensor:
    """Return one entry along an axis (not negative), which is dropped."""
    return without_axes(builder, builder.part(x, axis, slice(index, index + 1)), [axis])


def repeat(builder: Builder, x: Tensor, axis: int, times: int) -> Tensor:
    """Return each entry along an axis (not negative), several times in a row."""
    if times == 1:
        return x.masked_by(None)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = builder.broadcast(with_axis(builder, x, axis + 1), (*before, length, times, *after))
    return builder.reshape(copies, (*before, length * times, *after))


def pad(builder: Builder, x: Tensor, widths: Sequence[Sequence[int]]) -> Tensor:
    """Return x with zeros (before, after) on each of the first axes."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            stop = before + x.shape[axis]
            x = builder.spread(x, axis, stop + after, slice(before, stop))
    return x.masked_by(None)


def convolve(
    builder: Builder,
    x: Tensor,
    kernel: Indices,
    bias: Indices | None,
    strides: Shape,
    dilation: Shape,
    margins: Sequence[Sequence[int]],
    groups: int = 1,
) -> Tensor:
    """Return the correlation of (*positions, C) with a kernel of (*size, C / groups, filters).

    `margins` are the zeros (before, after) on each axis. A group is a run of channels, as in Keras and torch.
    """
    size, rank = kernel.shape[:-2], kernel.ndim - 2
    if x.shape[-1] % groups or kernel.shape[-1] % groups:
        raise ShapeError(f"{x.shape[-1]} channels and {kernel.shape[-1]} filters do not make {groups} groups")
    if 1 < groups < x.shape[-1]:  # the builder's groups interleave
        runs = builder.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
        x = builder.fold(builder.transpose(runs, [rank + 1, *range(rank + 1)]))
    if max(*size, *strides) > 1 or max(map(max, margins)) > 0:
        x = builder.fold(builder.windows(x, size, strides, dilation, margins))
    return builder.affine(builder.weights(kernel, bias=bias, groups=groups), x)


def pool(
    builder: Builder, x: Tensor, size: Shape, strides: Shape, margins: Sequence[Sequence[int]], largest: bool
) -> Tensor:
    """Return each window's maximum, or else its mean, for (*positions, C). The margins take no part."""
    windows = builder.windows(x, size, strides, (1,) * len(size), margins, lowest_margins=largest)
    if largest:
        pooled = builder.max(windows, 0)
    else:
        op = builder.nodes[windows.node].op
        assert isinstance(op, Windows)
        counts = op.apply(np.ones((1, *x.shape[:-1], 1)))[0].sum(0)
        pooled = builder.scale(builder.sum(windows, [0]), 1 / counts)
    return builder.reshape(pooled, pooled.shape[1:])


def nonzero(builder: Builder, x: Tensor) -> Tensor:
    """Return ones where x is not zero, and zeros elsewhere."""
    return builder.fixed(partial(np.not_equal, 0), x)


def where(builder: Builder, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Return `chosen` where the condition is 1, and `other` where it is 0."""
    otherwise = builder.fixed(np.logical_not, condition)
    return builder.add(builder.multiply(condition, chosen), builder.multiply(otherwise, other))


def gather_last(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return x with these axes, in the order given, made into one last axis."""
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    moved = builder.transpose(x, [*others, *axes])
    return builder.reshape(moved, (*sizes_along(x, others), prod(sizes_along(x, axes))))


def scatter_last(builder: Builder, x: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
    """Return the tensor of `shape` from which `gather_last` gives x."""
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    split = builder.reshape(x, tuple(shape[axis] for axis in order))
    return builder.transpose(split, [order.index(axis) for axis in range(len(shape))])


def scale_and_shift(
    builder: Builder, x: Tensor, axes: Sequence[int], scale: Indices | None, shift: Indices | None = None
) -> Tensor:
    """Return x * scale + shift, for weights that vary along these axes: one grouped use."""
    if scale is None:
        return (
            x if shift is None else builder.add(x, weight_tensor(builder, shift.reshape(only_along(x, axes))))
        )
    weights = builder.weights(scale.reshape(1, -1), bias=shift, groups=scale.size)
    return scatter_last(builder, builder.affine(weights, gather_last(builder, x, axes)), axes, x.shape)


def weight_tensor(builder: Builder, positions: Indices) -> Tensor:
    """Return a weight array as a value, the same for every sample."""
    flat = builder.affine(builder.weights(positions.reshape(1, -1)), builder.constant([1.0]))
    return builder.reshape(flat, positions.shape)
