"""Convolutions and pools, of (N, C, *positions) or (C, *positions)."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.loaders import limits
from hesscli.loaders.torch.arithmetic import add, fixed, largest, mean, multiply, ranks
from hesscli.loaders.torch.aten.indexing import gather, scatter_add
from hesscli.loaders.torch.aten.registry import NotComputed, aten
from hesscli.loaders.torch.aten.shapes import flatten, flip, padded, sliced, transpose, unflatten
from hesscli.loaders.torch.contraction import along_axis, contract
from hesscli.loaders.torch.movement import entry_numbers, expand, move_axis, reshape, select, spread, take
from hesscli.loaders.torch.values import Positions, Value, axis_of, constant, filled, free_along
from hesscli.network.compositions import convolve, pool
from hesscli.network.ops.windows import spans
from hesscli.network.tensor import ShapeError, Tensor
from hesscli.network.views import view

Margins = list[tuple[int, int]]
Sizes = list[int] | None


def _per_axis(values: Sequence[int] | None, rank: int, default: int | Shape, least: int = 1) -> Shape:
    found = tuple(np.broadcast_to(values or default, rank).tolist())
    if not least <= min(found) <= max(found) <= limits.MAX_INPUT_VALUES:
        raise ShapeError(f"its sizes {found} must be from {least} to {limits.MAX_INPUT_VALUES:,}")
    return found


def _slid(x: Value, size: Shape, strides: Shape, margins: Margins, slide: Callable[..., Tensor]) -> Value:
    """Return slide(tensor, size, strides, margins) with the channels last, as (..., *positions, C).

    An axis before the channels that holds more than the batch, such as a video's frames, gets a window of 1.
    """
    rank = len(size)
    x.builder.reserve(tuple(n + sum(margin) for n, margin in zip(x.shape[-rank:], margins, strict=True)))
    x = free_along(
        move_axis(x, axis_of(x, -rank - 1), -1), range(len(x.shape) - rank - 1, len(x.shape)), True
    )
    lead = x.tensor.shape[: -rank - 1]
    frames = [n for n in lead if n > 1]
    tensor, ones = view(x.builder, x.tensor, (*frames, *x.tensor.shape[len(lead) :])), (1,) * len(frames)
    y = slide(tensor, ones + size, ones + strides, [(0, 0)] * len(frames) + margins)
    return x.holding(view(x.builder, y, (*lead, *y.shape[len(frames) :])))


def _zero_padded(x: Value, margins: Margins, value: float = 0) -> Value:
    return padded(x, [width for pair in reversed(margins) for width in pair], value=value)


def _patches(x: Value, size: Shape, strides: Shape, dilation: Shape) -> Value:
    """Return (..., *placements, C, taps)."""

    def windows(tensor: Tensor, size: Shape, strides: Shape, margins: Margins) -> Tensor:
        found = x.builder.windows(tensor, size, strides, (1,) * (len(size) - len(dilation)) + dilation)
        return x.builder.transpose(found, [*range(1, len(found.shape)), 0])

    return _slid(x, size, strides, [(0, 0)] * len(size), windows)


def _convolved(
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Shape,
    margins: Margins,
    dilation: Shape,
    groups: int,
) -> Value:
    builder, (filters, rows, *size), rank = x.builder, weight.shape, len(strides)
    if groups < 1 or x.shape[-rank - 1] != rows * groups or len(size) != rank:
        raise ShapeError(f"a kernel of shape {weight.shape} does not suit shape {x.shape}")
    if isinstance(weight, Positions):
        kernel = np.moveaxis(weight.array, (1, 0), (-2, -1))
        row, bias = (bias.array, None) if isinstance(bias, Positions) else (None, bias)

        def slide(tensor: Tensor, size: Shape, strides: Shape, margins: Margins) -> Tensor:
            gaps = (1,) * (len(size) - rank) + dilation
            return convolve(
                builder, tensor, kernel.reshape(*size, rows, -1), row, strides, gaps, margins, groups
            )

        y = _slid(x, tuple(size), strides, margins, slide)
    else:
        patches = unflatten(
            _patches(_zero_padded(x, margins), tuple(size), strides, dilation), -2, [groups, -1]
        )
        places, kernels = (
            range(len(patches.shape) - 3),
            reshape(weight, (groups, filters // groups, rows, prod(size))),
        )
        y = flatten(contract(patches, [*places, *"gct"], kernels, "gfct", [*places, *"gf"]), -2)
    return move_axis(y if bias is None else add(y, bias), -1, -rank - 1)


@aten("conv1d", "conv2d", "conv3d")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = None,
    padding: list[int] | str | None = None,
    dilation: Sizes = None,
    groups: int = 1,
) -> Value:
    rank = len(weight.shape) - 2
    gaps = _per_axis(dilation, rank, 1)
    if isinstance(padding, str):
        totals = [(span - 1) * {"valid": 0, "same": 1}[padding] for span in spans(weight.shape[2:], gaps)]
    else:
        totals = [2 * width for width in _per_axis(padding, rank, 0, least=0)]
    margins = [(total // 2, total - total // 2) for total in totals]
    return _convolved(x, weight, bias, _per_axis(stride, rank, 1), margins, gaps, groups)


@aten("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = None,
    padding: Sizes = None,
    output_padding: Sizes = None,
    groups: int = 1,
    dilation: Sizes = None,
) -> Value:
    """Return the input, spread out by the strides, convolved with the mirrored kernel."""
    rank = len(weight.shape) - 2
    strides, gaps = _per_axis(stride, rank, 1), _per_axis(dilation, rank, 1)
    cuts, extras = (_per_axis(widths, rank, 0, least=0) for widths in (padding, output_padding))
    crops = []
    for k, span in enumerate(spans(weight.shape[2:], gaps)):
        axis, before, after = axis_of(x, k - rank), span - 1 - cuts[k], span - 1 - cuts[k] + extras[k]
        start, reach = max(before, 0), (x.shape[axis] - 1) * strides[k] + 1
        if (length := start + reach + max(after, 0)) > x.shape[axis]:
            x = spread(x, axis, length, slice(start, start + reach, strides[k]))
        crops.append((min(before, 0), min(after, 0)))
    swapped = flatten(transpose(unflatten(weight, 0, [groups, -1]), 1, 2), 0, 1)
    kernel = flip(swapped, list(range(2, rank + 2)))
    return _convolved(_zero_padded(x, crops), kernel, bias, (1,) * rank, [(0, 0)] * rank, gaps, groups)


@aten("convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


@aten("im2col")
def im2col(x: Value, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    x = _zero_padded(x, [(width, width) for width in _per_axis(padding, 2, 0, least=0)])
    patches = _patches(x, *(_per_axis(sizes, 2, 1) for sizes in (kernel_size, stride, dilation)))
    return transpose(flatten(flatten(patches, -2), -3, -2))


@aten("col2im")
def col2im(
    x: Value, output_size: list[int], kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    """Return the transpose of `im2col`: each tap's plane, spread out to its place, and all of them added."""
    size, gaps, strides = (_per_axis(sizes, 2, 1) for sizes in (kernel_size, dilation, stride))
    margins = _per_axis(padding, 2, 0, least=0)
    lengths = [n + 2 * margin for n, margin in zip(_per_axis(output_size, 2, 1), margins, strict=True)]
    counts = [
        (n - span) // step + 1 for n, span, step in zip(lengths, spans(size, gaps), strides, strict=True)
    ]
    x = unflatten(unflatten(x, -1, counts), -3, [-1, *size])  # (..., C, *size, *counts)
    for k in range(2):
        tap_axis, image = axis_of(x, k - 4), constant(x.builder, 0.0)
        for tap in range(size[k]):
            piece = slice(tap * gaps[k], tap * gaps[k] + strides[k] * (counts[k] - 1) + 1, strides[k])
            plane = select(x, tap_axis, tap)
            image = add(image, spread(plane, axis_of(plane, k - 2), lengths[k], piece))  # type: ignore[assignment]
        x = image
    return _zero_padded(x, [(-margin, -margin) for margin in margins])


def _pool_margins(x: Value, window: Shape, strides: Shape, padding: Sizes, ceil_mode: bool) -> Margins:
    """Return the margins. With `ceil_mode` a last window may hang over, if it starts before the padding."""
    margins, rank = [], len(window)
    for n, span, step, width in zip(
        x.shape[-rank:], window, strides, _per_axis(padding, rank, 0, 0), strict=True
    ):
        last = -((span - n - 2 * width) // step) * step  # where the last window would start
        margins.append((width, last + span - n - width if ceil_mode and last < n + width else width))
    return margins


def _pooled(x: Value, size: Shape, strides: Shape, margins: Margins, largest: bool) -> Value:
    return move_axis(
        _slid(x, size, strides, margins, partial(pool, x.builder, largest=largest)), -1, -len(size) - 1
    )


def _adaptive(x: Value, sizes: Shape, maximum: bool) -> Value:
    """Return m pools of n entries, of which pool i runs from floor(i n / m) to ceil((i + 1) n / m)."""
    rank = len(sizes)
    if not maximum and prod(sizes) == 1:
        return mean(x, range(len(x.shape) - rank, len(x.shape)))
    if not any(n % m for n, m in zip(x.shape[-rank:], sizes, strict=True)):
        window = tuple(n // m for n, m in zip(x.shape[-rank:], sizes, strict=True))
        return _pooled(x, window, window, [(0, 0)] * rank, maximum) if prod(window) > 1 else x
    for axis, count in reversed(list(enumerate(sizes, len(x.shape) - rank))):
        _, length = x.builder.reserve((count, x.shape[axis]))
        edges = np.arange(count + 1)[:, None] * length
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        if maximum:
            windows = take(x, axis, np.minimum(starts + np.arange((stops - starts).max()), stops - 1))
            x = select(largest(windows, axis + 1, share_ties=False), axis + 1, 0)
        else:
            x = along_axis(
                x, axis, ((np.arange(length) >= starts) & (np.arange(length) < stops)) / (stops - starts)
            )
    return x


def _max_pools(name: str, rank: int, with_indices: bool) -> None:
    @aten(name)
    def max_pool(
        x: Value,
        kernel_size: list[int],
        stride: Sizes = None,
        padding: Sizes = None,
        dilation: Sizes = None,
        ceil_mode: bool = False,
    ) -> list[Value]:
        size, gaps = _per_axis(kernel_size, rank, 0), _per_axis(dilation, rank, 1)
        strides, taps = _per_axis(stride, rank, size), len(x.shape)
        margins = _pool_margins(x, spans(size, gaps), strides, padding, ceil_mode)
        if max(gaps) == 1 and not with_indices:
            return [_pooled(x, size, strides, margins, largest=True)]
        patches = _patches(_zero_padded(x, margins, -inf), size, strides, gaps)
        found = [largest(patches, taps, share_ties=False)]
        if with_indices:
            plane = constant(x.builder, entry_numbers(filled(x.builder, x.shape[-rank:], 0)))
            places = _patches(_zero_padded(expand(plane, x.shape), margins), size, strides, gaps)
            found.append(gather(places, taps, sliced(ranks(patches, taps, descending=True), taps, 0, 1)))
        return [move_axis(select(y, taps, 0), -1, -rank - 1) for y in found]


@aten("max_unpool2d", "max_unpool3d", ignored=["stride", "padding"])
def max_unpool(x: Value, indices: Value, output_size: list[int]) -> Value:
    """Return zeros with x at the indices. Where windows overlapped, an entry has their mean."""
    x, indices = (flatten(each, -len(output_size)) for each in (x, indices))
    zeros = filled(x.builder, (*x.shape[:-1], prod(output_size)), 0.0)
    counts = scatter_add(zeros, -1, indices, constant(x.builder, 1.0))
    means = multiply(scatter_add(zeros, -1, indices, x), fixed(_reciprocal_or_one, counts, kind="f"))
    return unflatten(means, -1, output_size)


def _reciprocal_or_one(counts: Array) -> Array:
    return 1 / np.maximum(counts, 1)


def _pools(rank: int) -> None:
    @aten(f"avg_pool{rank}d")
    def avg_pool(
        x: Value,
        kernel_size: list[int],
        stride: Sizes = None,
        padding: Sizes = None,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        size = _per_axis(kernel_size, rank, 0)
        strides = _per_axis(stride, rank, size)
        margins = _pool_margins(x, size, strides, padding, ceil_mode)
        if divisor_override or count_include_pad:  # zeros that count become part of the input
            zeros = margins if divisor_override else [(before, before) for before, _ in margins]
            x, margins = (
                _zero_padded(x, zeros),
                [(0, a[1] - b[1]) for a, b in zip(margins, zeros, strict=True)],
            )
        means = _pooled(x, size, strides, margins, largest=False)
        return multiply(means, prod(size) / divisor_override) if divisor_override else means

    @aten(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: Value, output_size: list[int]) -> Value:
        return _adaptive(x, _per_axis(output_size, rank, 0), maximum=False)

    @aten(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Value, output_size: list[int]) -> list[Value | NotComputed]:
        return [_adaptive(x, _per_axis(output_size, rank, 0), maximum=True), NotComputed()]


for _rank in (1, 2, 3):
    _pools(_rank)
    _max_pools(f"max_pool{_rank}d", _rank, with_indices=False)
    _max_pools(f"max_pool{_rank}d_with_indices", _rank, with_indices=True)
