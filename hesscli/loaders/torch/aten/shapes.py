"""Ops that reshape, transpose, slice, join and repeat."""

from itertools import accumulate, pairwise
from math import prod

import numpy as np

from hesscli.arrays import Shape
from hesscli.loaders.torch.arithmetic import add, multiply, where
from hesscli.loaders.torch.aten.registry import Dims, aten
from hesscli.loaders.torch.movement import (
    concatenate,
    expand,
    move_axis,
    moved,
    part,
    permute,
    reshape,
    resized,
    select,
    spread,
    stack,
    take,
    unsqueeze,
    with_rank,
)
from hesscli.loaders.torch.values import Constant, Value, axis_of, constant
from hesscli.network.builder import require_few_ops
from hesscli.network.tensor import common_shape


def axes_of(x: Value, dims: Dims) -> list[int]:
    """Return axes that are not negative. None or an empty list stands for them all."""
    chosen = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted({axis_of(x, dim) for dim in chosen}) if x.shape else []


@aten("view", "_unsafe_view", view="always")
@aten("view_copy")
def view_as_size(x: Value, size: list[int]) -> Value:
    known = prod(n for n in size if n != -1)
    return reshape(x, [prod(x.shape) // max(known, 1) if n == -1 else n for n in size])


@aten("reshape", view="maybe")
def reshaped(x: Value, shape: list[int]) -> Value:
    return view_as_size(x, shape)


@aten("view_as", view="always")
@aten("reshape_as", view="maybe")
def view_as(x: Value, other: Value) -> Value:
    return reshape(x, other.shape)


@aten("flatten", "ravel", view="maybe")
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, stop = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return reshape(x, (*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:]))


@aten("unflatten", view="always")
def unflatten(x: Value, dim: int, sizes: list[int]) -> Value:
    return view_as_size(x, list(resized(x.shape, axis_of(x, dim), *sizes)))


@aten("squeeze", view="always")
def squeeze(x: Value, dim: Dims = None) -> Value:
    for axis in reversed(axes_of(x, dim)):
        x = select(x, axis, 0) if x.shape[axis] == 1 else x
    return x


@aten("unsqueeze", view="always")
def unsqueezed(x: Value, dim: int) -> Value:
    return unsqueeze(x, axis_of(x, dim, 1))


@aten("permute", view="always")
def permuted(x: Value, dims: list[int]) -> Value:
    return permute(x, [axis_of(x, dim) for dim in dims])


@aten("transpose", "swapdims", "mT", "mH", "adjoint", view="always")
def transpose(x: Value, dim0: int = -2, dim1: int = -1) -> Value:
    first, second = axis_of(x, dim0), axis_of(x, dim1)
    return permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(len(x.shape))])


@aten("swapaxes", view="always")
def swapaxes(x: Value, axis0: int, axis1: int) -> Value:
    return transpose(x, axis0, axis1)


@aten("t", "numpy_T", "matrix_H", view="always")
def reversed_axes(x: Value) -> Value:
    return permute(x, range(len(x.shape))[::-1])


@aten("movedim", "moveaxis", view="always")
def movedim(x: Value, source: list[int] | int, destination: list[int] | int) -> Value:
    old, new = ([axis_of(x, dim) for dim in np.atleast_1d(dims).tolist()] for dims in (source, destination))
    order = [axis for axis in range(len(x.shape)) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)):
        order.insert(place, axis)
    return permute(x, order)


@aten("expand", "broadcast_to", view="always", ignored=["implicit"])
def expanded(x: Value, size: list[int]) -> Value:
    x = with_rank(x, len(size))
    return expand(x, [old if new == -1 else new for old, new in zip(x.shape, size, strict=True)])


@aten("expand_as", view="always")
def expand_as(x: Value, other: Value) -> Value:
    return expand(x, other.shape)


@aten("broadcast_tensors")
def broadcast_tensors(tensors: list[Value]) -> list[Value]:
    return [expand(x, common_shape(*(x.shape for x in tensors))) for x in tensors]


@aten("meshgrid")
def meshgrid(tensors: list[Value], indexing: str = "ij") -> list[Value]:
    rank = len(tensors)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    shapes = (resized((1,) * rank, axis, prod(x.shape)) for x, axis in zip(tensors, axes, strict=True))
    return broadcast_tensors(list(map(reshape, tensors, shapes)))


def repeated(x: Value, axis: int, times: int, each: bool) -> Value:
    """Return an axis several times over, or with `each`, every entry of it several times in a row."""
    if times == 1:
        return x
    once = unsqueeze(x, axis + each)
    copies = expand(once, resized(once.shape, axis + each, times))
    return reshape(copies, resized(x.shape, axis, x.shape[axis] * times))


@aten("repeat")
def repeat(x: Value, repeats: list[int]) -> Value:
    x = with_rank(x, len(repeats))
    for axis, times in enumerate([1] * (len(x.shape) - len(repeats)) + repeats):
        x = repeated(x, axis, times, each=False)
    return x


@aten("tile")
def tile(x: Value, dims: list[int]) -> Value:
    return repeat(x, dims)


@aten("repeat_interleave.self_int", ignored=["output_size"])
def repeat_interleave(x: Value, repeats: int, dim: int | None = None) -> Value:
    return repeated(flatten(x) if dim is None else x, axis_of(x, dim or 0), repeats, each=True)


@aten("slice", view="always")
def sliced(x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    return part(x, axis_of(x, dim), slice(start, end, step))


@aten("narrow", view="always")
def narrow(x: Value, dim: int, start: int, length: int) -> Value:
    return sliced(sliced(x, dim, start), dim, 0, length)


@aten("select", view="always")
def selected(x: Value, dim: int, index: int) -> Value:
    return select(x, axis_of(x, dim), index)


@aten("split_with_sizes", "unsafe_split_with_sizes", view="always")
def split_with_sizes(x: Value, split_sizes: list[int], dim: int = 0) -> list[Value]:
    return [sliced(x, dim, start, stop) for start, stop in pairwise(accumulate([0, *split_sizes]))]


@aten("split", "unsafe_split", view="always")
def split(x: Value, split_size: list[int] | int, dim: int = 0) -> list[Value]:
    if isinstance(split_size, int):
        require_few_ops(count := -(-x.shape[dim] // split_size))
        split_size = [split_size] * count
    return split_with_sizes(x, split_size, dim)


@aten("chunk", "unsafe_chunk", view="always")
def chunk(x: Value, chunks: int, dim: int = 0) -> list[Value]:
    return split(x, -(-x.shape[dim] // chunks), dim)


@aten("tensor_split", view="always")
def tensor_split(x: Value, sections: int = 1, indices: list[int] | None = None, dim: int = 0) -> list[Value]:
    require_few_ops(sections)
    size, longer = divmod(x.shape[dim], sections)
    cuts = indices or [k * size + min(k, longer) for k in range(1, sections)]
    return [sliced(x, dim, start, stop) for start, stop in pairwise([0, *cuts, x.shape[dim]])]


@aten("unbind", view="always")
def unbind(x: Value, dim: int = 0) -> list[Value]:
    require_few_ops(x.shape[dim])
    return [selected(x, dim, index) for index in range(x.shape[dim])]


@aten("cat", "concat", "concatenate")
def cat(tensors: list[Value], dim: int = 0) -> Value:
    parts = [x for x in tensors if x.shape != (0,)] or tensors  # torch lets that one shape join any
    return concatenate(parts, axis_of(parts[0], dim))


@aten("hstack")
def hstack(tensors: list[Value]) -> Value:
    return cat([with_rank(x, 1) for x in tensors], int(len(tensors[0].shape) > 1))


@aten("vstack")
def vstack(tensors: list[Value]) -> Value:
    return cat([with_rank(x, 2) for x in tensors])


@aten("stack")
def stacked(tensors: list[Value], dim: int = 0) -> Value:
    return stack(tensors, axis_of(tensors[0], dim, 1))


@aten("flip")
def flip(x: Value, dims: list[int]) -> Value:
    for dim in dims:
        x = sliced(x, dim, step=-1)
    return x


@aten("roll")
def roll(x: Value, shifts: list[int], dims: list[int] | None = None) -> Value:
    if not dims:
        return reshape(roll(flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = cat([sliced(x, dim, cut), sliced(x, dim, 0, cut)], dim)
    return x


@aten("rot90")
def rot90(x: Value, k: int = 1, dims: list[int] | None = None) -> Value:
    first, second = dims or (0, 1)
    for _ in range(k % 4):
        x = transpose(flip(x, [second]), first, second)
    return x


@aten("pixel_shuffle")
def pixel_shuffle(x: Value, upscale_factor: int) -> Value:
    (*lead, channels, height, width), r = x.shape, upscale_factor
    split = reshape(x, (*lead, channels // r**2, r, r, height, width))
    return reshape(movedim(split, [-4, -3], [-3, -1]), (*lead, channels // r**2, height * r, width * r))


@aten("pixel_unshuffle")
def pixel_unshuffle(x: Value, downscale_factor: int) -> Value:
    (*lead, channels, height, width), r = x.shape, downscale_factor
    split = reshape(x, (*lead, channels, height // r, r, width // r, r))
    return reshape(movedim(split, [-3, -1], [-4, -3]), (*lead, channels * r**2, height // r, width // r))


@aten("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(x: Value, groups: int) -> Value:
    return reshape(transpose(unflatten(x, 1, [groups, -1]), 1, 2), x.shape)


@aten("unfold", view="maybe")
def unfold(x: Value, dimension: int, size: int, step: int) -> Value:
    axis = axis_of(x, dimension)
    count, _ = x.builder.reserve(((x.shape[axis] - size) // step + 1, size))
    return move_axis(take(x, axis, step * np.arange(count)[:, None] + np.arange(size)), axis + 1, -1)


@aten("diagonal", view="always")
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return moved(x, lambda array: array.diagonal(offset, dim1, dim2), x.shape)


def _below(x: Value, shape: Shape, diagonal: int) -> Value:
    """Return a mask of the entries of a matrix on and below a diagonal."""
    rows, columns = x.builder.reserve(shape)
    return constant(x.builder, np.tri(rows, columns, diagonal, bool))


@aten("tril")
def tril(x: Value, diagonal: int = 0) -> Value:
    return where(_below(x, x.shape[-2:], diagonal), x, 0)


@aten("triu")
def triu(x: Value, diagonal: int = 0) -> Value:
    return where(_below(x, x.shape[-2:], diagonal - 1), 0, x)


@aten("diag_embed")
def diag_embed(x: Value) -> Value:
    return multiply(unsqueezed(x, -1), triu(_below(x, x.shape[-1:] * 2, 0)))


@aten("diag")
def diag(x: Value) -> Value:
    return diag_embed(x) if len(x.shape) == 1 else diagonal(x)


@aten("block_diag")
def block_diag(tensors: list[Value]) -> Value:
    blocks = [with_rank(x, 2) for x in tensors]
    edges = list(accumulate([0, *(x.shape[1] for x in blocks)]))
    return cat([spread(x, 1, edges[-1], slice(*edges[k : k + 2])) for k, x in enumerate(blocks)])


_EDGES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # NumPy's names


@aten("pad", "constant_pad_nd")
def padded(x: Value, pad: list[int], mode: str = "constant", value: float | None = None) -> Value:
    """Return x with (before, after) on its last axis, then on the one before it. Negative widths crop."""
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = axis_of(x, -1 - back)
        x = part(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
        if (widths := (max(before, 0), max(after, 0))) == (0, 0):
            continue
        length, (total,) = x.shape[axis], x.builder.reserve((x.shape[axis] + sum(widths),))
        if mode != "constant":
            x = take(x, axis, np.pad(np.arange(length), widths, _EDGES[mode]))  # type: ignore[call-overload]
            continue
        x = spread(x, axis, total, slice(widths[0], widths[0] + length))
        if value:
            margin = np.pad(np.zeros(length), widths, constant_values=value)
            x = add(x, Constant(x.builder, margin.reshape(-1, *(1,) * back)))
    return x
