"""Max and average pooling, over windows or over all positions."""

from functools import reduce
from math import prod

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import UnsupportedError
from hesscli.network.builder import Builder, Tensor
from hesscli.network.layers.functions import power
from hesscli.network.layers.options import DATA_FORMAT, choice, flag, integers
from hesscli.network.layers.registry import BoundLayer, layer_kind
from hesscli.network.layers.tensors import in_dimensions, pad, spatial_rank, to_channels_last, to_data_format
from hesscli.network.layers.windows import margins, slide

_NEVER_LARGEST = -1e300  # finite, because the winner is picked by multiplying with zeros and a one
_GLOBAL = {"data_format": DATA_FORMAT, "keepdims": flag(False)}


@layer_kind(
    *in_dimensions("MaxPooling{}D"),
    *in_dimensions("AveragePooling{}D"),
    options={
        "pool_size": integers(2, least=1),
        "strides": integers(least=1),
        "padding": choice("valid", "same"),
        "data_format": DATA_FORMAT,
    },
)
def pooling(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """The padding takes no part in a maximum or in a mean."""
    rank = spatial_rank(layer)
    x = to_channels_last(graph, layer, x, rank)
    size = layer.per_axis("pool_size", rank)
    strides = size if layer["strides"] is None else layer.per_axis("strides", rank)
    widths = margins(layer["padding"], x.shape[:-1], size, strides)
    padded = pad(graph, x, widths)
    if layer.kind.startswith("Max"):
        if padded.shape != x.shape:
            outside = np.pad(np.zeros(x.shape[:-1]), widths, constant_values=_NEVER_LARGEST)
            padded = graph.scale(padded, offset=outside[..., None])
        pooled = graph.max(slide(graph, padded, size, strides, (1,) * rank), 0)
    else:
        total = graph.sum(slide(graph, padded, size, strides, (1,) * rank), [0])
        counts = _counts_inside(x.shape[:-1], total.shape[1:-1], size, strides, widths)
        pooled = graph.scale(total, 1 / counts[..., None])
    return to_data_format(graph, layer, graph.reshape(pooled, pooled.shape[1:]))


def _counts_inside(
    lengths: Shape, placements: Shape, size: Shape, strides: Shape, widths: list[tuple[int, int]]
) -> Array:
    """How many entries of each window are not padding: (*placements)."""
    counts = []
    for length, count, width, stride, (before, _) in zip(
        lengths, placements, size, strides, widths, strict=True
    ):
        starts = np.arange(count) * stride - before
        counts.append(np.minimum(starts + width, length) - np.maximum(starts, 0))
    return reduce(np.multiply.outer, counts)


@layer_kind(*in_dimensions("GlobalMaxPooling{}D"), options=_GLOBAL)
def global_max_pooling(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return _pooled_shape(graph, layer, graph.max(_by_position(graph, layer, x), 0, share_ties=True))


@layer_kind(*in_dimensions("GlobalAveragePooling{}D"), options=_GLOBAL)
def global_average_pooling(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    values = _by_position(graph, layer, x)
    if x.mask is None or spatial_rank(layer) > 1:  # only the one-dimensional layer reads a mask
        return _pooled_shape(graph, layer, graph.mean(values, [0]))
    if layer["data_format"] == "channels_first":
        raise UnsupportedError("with channels_first, its mask would lie along the channels")
    shares = graph.multiply(x.mask, graph.apply(power(-1.0), graph.sum(x.mask, [0])))
    return _pooled_shape(graph, layer, graph.sum(graph.multiply(values, shares), [0]))


def _by_position(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """As (positions, C)."""
    x = to_channels_last(graph, layer, x, spatial_rank(layer))
    return graph.reshape(x, (prod(x.shape[:-1]), x.shape[-1]))


def _pooled_shape(graph: Builder, layer: BoundLayer, pooled: Tensor) -> Tensor:
    if not layer["keepdims"]:
        return graph.reshape(pooled, pooled.shape[-1:])
    return to_data_format(
        graph, layer, graph.reshape(pooled, (*(1,) * spatial_rank(layer), pooled.shape[-1]))
    )
