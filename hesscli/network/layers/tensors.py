"""Small compositions of `Builder` operations that several layers share.

Axes here are the builder's, which leave out the sample. `axis_of` converts Keras's.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.options import listed
from hesscli.network.layers.registry import BoundLayer


def axis_of(axis: int, rank: int) -> int:
    """Keras's axis, which counts the samples as axis 0, for a tensor with `rank` other axes."""
    if not -rank - 1 <= axis <= rank:
        raise ShapeError(f"its input has no axis {axis}")
    if axis % (rank + 1) == 0:
        raise UnsupportedError("it works across the samples of a batch, so its result depends on the batches")
    return axis % (rank + 1) - 1


def axes_of(axes: int | Sequence[int], rank: int) -> list[int]:
    """Several of Keras's axes, in ascending order."""
    found = sorted(axis_of(axis, rank) for axis in listed(axes))
    if len(set(found)) < len(found):
        raise InputError(f"the axes {axes} name one axis twice")
    return found


def require_rank(x: Tensor, rank: int) -> None:
    if len(x.shape) != rank:
        raise ShapeError(f"it takes rows with {rank} axes, not rows of shape {x.shape}")


def as_array(value: Any) -> Array:
    """A constant from a file."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError("a constant's rows differ in length") from None
    if array.dtype.kind not in "biuf" or array.size == 0 or not np.isfinite(array).all():
        raise InputError("an operand is neither a tensor nor an array of finite numbers")
    return array.astype(np.float64)


def as_constant(value: Any, rank: int) -> Array:
    """A constant that broadcasts against a batch of tensors with `rank` axes, less its batch axis."""
    array = as_array(value)
    if array.ndim <= rank:
        return array
    if array.ndim > rank + 1 or len(array) > 1:
        raise UnsupportedError(f"a constant of shape {array.shape} differs between the samples of a batch")
    return array[0]


def sizes_along(x: Tensor, axes: Sequence[int]) -> Shape:
    return tuple(x.shape[axis] for axis in axes)


def only_along(x: Tensor, axes: Sequence[int]) -> Shape:
    """The shape that broadcasts against x and varies along these axes alone."""
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))


def without_axes(graph: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return graph.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


def with_axis(graph: Builder, x: Tensor, axis: int) -> Tensor:
    """Insert an axis of size 1, which becomes `axis` (not negative)."""
    return graph.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def stack(graph: Builder, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return graph.concatenate([with_axis(graph, part, axis) for part in parts], axis)


def take(graph: Builder, x: Tensor, axis: int, index: int) -> Tensor:
    """One entry along an axis (not negative), which is dropped."""
    return without_axes(graph, graph.part(x, axis, slice(index, index + 1)), [axis])


def repeat(graph: Builder, x: Tensor, axis: int, times: int) -> Tensor:
    """Each entry along an axis (not negative), several times in a row."""
    if times == 1:
        return x.masked_by(None)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = graph.broadcast(with_axis(graph, x, axis + 1), (*before, length, times, *after))
    return graph.reshape(copies, (*before, length * times, *after))


def pad(graph: Builder, x: Tensor, widths: Sequence[Sequence[int]]) -> Tensor:
    """Zeros (before, after) on each of the first axes."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            stop = before + x.shape[axis]
            x = graph.spread(x, axis, stop + after, slice(before, stop))
    return x.masked_by(None)


def where(graph: Builder, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """For a condition of ones and zeros."""
    otherwise = graph.fixed(np.logical_not, condition)
    return graph.add(graph.multiply(condition, chosen), graph.multiply(otherwise, other))


def gather_last(graph: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Make one last axis of these axes, in the order given."""
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    moved = graph.transpose(x, [*others, *axes])
    return graph.reshape(moved, (*sizes_along(x, others), prod(sizes_along(x, axes))))


def scatter_last(graph: Builder, x: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
    """Undo `gather_last`, giving `shape`."""
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    split = graph.reshape(x, tuple(shape[axis] for axis in order))
    return graph.transpose(split, [order.index(axis) for axis in range(len(shape))])


def scale_and_shift(
    graph: Builder, x: Tensor, axes: Sequence[int], scale: Indices | None, shift: Indices | None = None
) -> Tensor:
    """x * scale + shift, for weights that vary along these axes: one grouped use."""
    if scale is None:
        return x if shift is None else graph.add(x, weight_tensor(graph, shift.reshape(only_along(x, axes))))
    weights = graph.weights(scale.reshape(1, -1), bias=shift, groups=scale.size)
    return scatter_last(graph, graph.affine(weights, gather_last(graph, x, axes)), axes, x.shape)


def weight_tensor(graph: Builder, positions: Indices) -> Tensor:
    """A weight array as a value, the same for every sample."""
    flat = graph.affine(graph.weights(positions.reshape(1, -1)), graph.constant([1.0]))
    return graph.reshape(flat, positions.shape)


def to_channels_last(graph: Builder, layer: BoundLayer, x: Tensor, rank: int) -> Tensor:
    """The input of a layer with `rank` spatial axes and a `data_format`."""
    require_rank(x, rank + 1)
    if layer["data_format"] == "channels_last":
        return x.masked_by(None)
    return graph.transpose(x, [*range(1, rank + 1), 0])


def to_data_format(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if layer["data_format"] == "channels_last":
        return x
    return graph.transpose(x, [len(x.shape) - 1, *range(len(x.shape) - 1)])


def in_dimensions(pattern: str, ranks: Sequence[int] = (1, 2, 3)) -> list[str]:
    """Keras's names for one layer in several dimensions: "Conv{}D" gives Conv1D, Conv2D and Conv3D."""
    return [pattern.format(rank) for rank in ranks]


def spatial_rank(layer: BoundLayer) -> int:
    """The digit in a kind such as Conv2DTranspose."""
    return int(next(filter(str.isdigit, layer.kind)))
