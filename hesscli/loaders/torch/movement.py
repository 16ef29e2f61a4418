"""Primitives that only move, repeat or drop entries. Weights stay positions through all of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from hesscli.arrays import Array, Indices, Shape
from hesscli.loaders.torch.values import (
    Batch,
    Computed,
    Constant,
    Frame,
    Positions,
    Static,
    Value,
    batch_at,
    by_sample,
    compact,
    computed,
    filled,
    free_along,
    released,
    sample_shape,
)
from hesscli.network.tensor import ShapeError, common_shape
from hesscli.network.views import view


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return the shape with these sizes, which may be none, in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reshape(x: Value, shape: Sequence[int]) -> Value:
    builder, shape = x.builder, tuple(shape)
    if prod(shape) != prod(x.shape) or min(shape, default=0) < 0:
        raise ShapeError(f"shape {x.shape} cannot become {shape}")
    if shape == x.shape:
        return x
    if isinstance(x, Static):
        try:
            return replace(x, array=x.array.reshape(shape, copy=False))
        except ValueError:
            return replace(x, array=x.array.reshape(builder.reserve(shape)))
    if x.batch is not None and (batch := _reshaped_batch(x, x.batch, shape)) is not None:
        local = sample_shape(shape, batch, builder.batch_size)
        return replace(x, tensor=view(builder, x.tensor, local), shape=shape, batch=batch)
    x = released(x)
    return replace(x, tensor=view(builder, x.tensor, shape), shape=shape)


def _reshaped_batch(x: Computed, batch: Batch, shape: Shape) -> Batch | None:
    """Return where the batch lies in the new shape. Its samples stay as far apart in C order."""
    size, stride = x.builder.batch_size, batch.inner * prod(x.shape[batch.axis + 1 :])
    if size > 1:
        return batch_at(shape, stride, size)
    places = [axis for axis, n in enumerate(shape) if n == 1 and prod(shape[axis + 1 :]) == stride]
    return batch if batch.axis in places else Batch(places[0]) if len(places) == 1 else None


def with_rank(x: Value, rank: int) -> Value:
    return x if len(x.shape) >= rank else with_rank(unsqueeze(x, 0), rank)


def unsqueeze(x: Value, axis: int) -> Value:
    last = reshape(x, (*x.shape, 1))  # even a batch of one then stays where it was
    return move_axis(last, -1, axis)


def permute(x: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(len(x.shape))):
        raise ShapeError(f"{tuple(order)} is not an order of the axes of {x.shape}")
    if isinstance(x, Static):
        return replace(x, array=x.array.transpose(order))
    batch = x.batch and Batch(order.index(x.batch.axis), x.batch.inner)
    kept = [x.axis(axis) for axis in order if not (x.batch and x.drops_batch and axis == x.batch.axis)]
    shape = tuple(x.shape[axis] for axis in order)
    return replace(x, tensor=x.builder.transpose(x.tensor, kept), shape=shape, batch=batch)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(len(x.shape)))
    order.insert(destination % len(order), order.pop(source))
    return permute(x, order)


def aligned(*values: Value) -> list[Value]:
    """Return values that broadcast together, at one rank."""
    rank = len(common_shape(*(x.shape for x in values)))
    return [with_rank(x, rank) for x in values]


def expand(x: Value, shape: Sequence[int]) -> Value:
    if common_shape(x.shape, tuple(shape)) != tuple(shape):
        raise ShapeError(f"shape {x.shape} cannot be stretched to {tuple(shape)}")
    if isinstance(x, Static):
        return replace(x, array=np.broadcast_to(x.array, shape))
    frame = Frame.of(pair := aligned(x, filled(x.builder, shape, 0.0)))
    return frame.result(frame.tensor(pair[0]), x.kind)


def part(x: Value, axis: int, piece: slice) -> Value:
    if isinstance(x, Static):
        return replace(x, array=x.array[(*(slice(None),) * axis, piece)])
    taken, builder = range(x.shape[axis])[piece], x.builder
    if taken == range(x.shape[axis]):
        return x
    shape, size = resized(x.shape, axis, len(taken)), builder.batch_size
    if not taken:
        return filled(builder, shape, 0.0)
    if x.batch and x.batch.axis == axis and taken.step == 1:  # whole batches, as two towers' halves are
        start, stop = taken.start, taken.stop
        if start % (size * x.batch.inner) == stop % (size * x.batch.inner) == 0:
            tensor = builder.part(x.tensor, axis, slice(start // size, stop // size))
            return replace(x, tensor=view(builder, tensor, sample_shape(shape, x.batch, size)), shape=shape)
    x = free_along(x, [axis])
    return x.holding(builder.part(x.tensor, x.axis(axis), piece), x.kind)


def select(x: Value, axis: int, index: int) -> Value:
    index = range(x.shape[axis])[index]
    return reshape(part(x, axis, slice(index, index + 1)), resized(x.shape, axis))


def spread(x: Value, axis: int, length: int, piece: slice) -> Value:
    """Return x at a piece of an axis of zeros."""
    if isinstance(x, Constant):
        array = np.zeros(x.builder.reserve(resized(x.shape, axis, length)), x.array.dtype)
        array[(*(slice(None),) * axis, piece)] = x.array
        return Constant(x.builder, array)
    x = free_along(x, [axis])
    return x.holding(x.builder.spread(x.tensor, x.axis(axis), length, piece), x.kind)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    first, builder = parts[0], parts[0].builder
    if len({resized(x.shape, axis) for x in parts}) > 1:
        raise ShapeError(f"shapes {', '.join(str(x.shape) for x in parts)} cannot be joined")
    shape = resized(first.shape, axis, sum(x.shape[axis] for x in parts))
    if len(parts := [x for x in parts if x.shape[axis]] or [first]) == 1:
        return parts[0]
    for kind in (Constant, Positions):
        if len(arrays := [x.array for x in parts if isinstance(x, kind)]) == len(parts):
            builder.reserve(shape)
            return kind(builder, np.concatenate(arrays, axis))
    frame = Frame.of(parts, joined=axis)
    if frame.batch and frame.batch.axis == axis:
        frame = frame._replace(order=None)
    frame = frame._replace(shape=shape)
    tensors = [builder.broadcast(frame.tensor(x), frame.local(x.shape)) for x in parts]
    dropped = len(tensors[0].shape) < len(shape) and frame.batch is not None and frame.batch.axis < axis
    return frame.result(builder.concatenate(tensors, axis - dropped))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concatenate([unsqueeze(x, axis) for x in parts], axis)


def take(x: Value, axis: int, indices: Indices) -> Value:
    """Return the entries at constant indices along an axis, whose shape takes that axis's place."""
    builder, length = x.builder, x.shape[axis]
    builder.reserve(indices.shape)
    if indices.dtype.kind != "i" or ((indices < -length) | (indices >= length)).any():
        raise ShapeError(f"an index lies outside an axis of {length} entries")
    indices, shape = indices % length, resized(x.shape, axis, *indices.shape)
    few = compact(indices)
    if isinstance(x, Positions) and len((used := np.unique(few, return_inverse=True))[0]) < few.size:
        # Each weight enters the graph once, however often it is picked, as a relative position's bias is.
        return take(computed(take(x, axis, used[0])), axis, np.broadcast_to(used[1], indices.shape))
    if isinstance(x, Static):
        builder.reserve(resized(x.shape, axis, few.size))
        key: tuple[Any, ...] = (*(slice(None),) * axis, few)
        return replace(x, array=np.broadcast_to(x.array[key], shape))
    flat = indices.ravel()
    if np.array_equal(flat, np.arange(length)):
        return reshape(x, shape)
    if (x.batch and x.batch.axis == axis) or (indices.ndim > 1 and builder.batch_size > 1 and x.shared):
        return moved(x, lambda entries: entries.take(indices, axis), shape)
    return reshape(x.holding(builder.take(x.tensor, x.axis(axis), flat), x.kind), shape)


def moved(x: Value, move: Callable[[Array], Array], shape: Shape) -> Value:
    """Return move(x), of at most this shape, for any function that only picks an array's entries."""
    builder = x.builder
    builder.reserve(shape)
    if isinstance(x, Static):
        return replace(x, array=np.asarray(move(x.array)))
    return picked(x, np.asarray(move(entry_numbers(x))))


def entry_numbers(x: Value) -> Indices:
    return np.arange(prod(x.builder.reserve(x.shape))).reshape(x.shape)


def picked(x: Value, entries: Indices) -> Value:
    """Return x.flat[entries], with any value where an entry is -1."""
    builder, size = x.builder, x.builder.batch_size
    if isinstance(x, Static):
        return replace(x, array=np.asarray(x.array.flat[np.maximum(entries, 0)]))
    batch, local = None, entries
    if x.batch is not None and size > 1:
        batch, local = _within_samples(entries, x.batch.inner * prod(x.shape[x.batch.axis + 1 :]), size)
    elif x.shared and size > 1:
        frame = Frame.of([numbers := Constant(builder, entries)])
        batch, local = frame.batch, frame.array(numbers)
    if batch is None:
        x, local = released(x), entries
    flat = view(builder, x.tensor, (prod(x.tensor.shape),))
    tensor = builder.take(flat, 0, np.maximum(local, 0).ravel())
    shape = sample_shape(entries.shape, batch, size)
    return replace(x, tensor=view(builder, tensor, shape), shape=entries.shape, batch=batch)


def _within_samples(entries: Indices, stride: int, size: int) -> tuple[Batch | None, Indices]:
    """Return the result's batch, and the entries as one sample numbers them, if all samples pick alike."""
    unused = entries < 0
    samples = np.where(unused, -1, entries // stride % size)
    own = np.where(unused, -1, entries // (stride * size) * stride + entries % stride)
    batch = batch_at(entries.shape, int(np.argmax(samples == 1) - np.argmax(samples == 0)), size)
    if batch is None:
        return None, entries
    samples, own = by_sample(samples, batch, size), by_sample(own, batch, size)
    is_own = all(((each == b) | (each < 0)).all() for b, each in enumerate(samples))
    return (batch, own[0]) if is_own and (own == own[0]).all() else (None, entries)
