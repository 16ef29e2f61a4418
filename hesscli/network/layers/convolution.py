"""Convolutions: patches, then one use of the kernel as a matrix of (taps * channels, filters)."""

import numpy as np

from hesscli.arrays import Indices
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.activation import activate
from hesscli.network.layers.options import DATA_FORMAT, SIZE, activation, choice, flag, integer, integers
from hesscli.network.layers.registry import BoundLayer, layer_kind, with_bias
from hesscli.network.layers.tensors import in_dimensions, spatial_rank, to_channels_last, to_data_format
from hesscli.network.layers.windows import patches, spans

_COMMON = {
    "kernel_size": integers(least=1),
    "strides": integers(1, least=1),
    "dilation_rate": integers(1, least=1),
    "padding": choice("valid", "same", "causal"),
    "data_format": DATA_FORMAT,
    "activation": activation(),
    "use_bias": flag(True),
}


def _kernel(layer: BoundLayer, name: str, *channels: int | None) -> Indices:
    return layer.weight(name, *layer.per_axis("kernel_size", spatial_rank(layer)), *channels)


def _convolve(
    graph: Builder, layer: BoundLayer, x: Tensor, kernel: Indices, bias: Indices | None, groups: int
) -> Tensor:
    """For a kernel of (*size, rows, filters), where input channel c belongs to group c mod `groups`."""
    rank = spatial_rank(layer)
    strides, dilation = layer.per_axis("strides", rank), layer.per_axis("dilation_rate", rank)
    weights = graph.weights(kernel.reshape(-1, kernel.shape[-1]), bias=bias, groups=groups)
    return graph.affine(weights, patches(graph, x, kernel.shape[:rank], strides, dilation, layer["padding"]))


def _finish(graph: Builder, layer: BoundLayer, y: Tensor) -> Tensor:
    return activate(graph, layer, to_data_format(graph, layer, y))


@layer_kind(
    *in_dimensions("Conv{}D"),
    weights=with_bias("kernel"),
    options={**_COMMON, "filters": SIZE, "groups": integer(1, least=1)},
)
def convolution(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    rank, groups = spatial_rank(layer), layer["groups"]
    x = to_channels_last(graph, layer, x, rank)
    kernel = _kernel(layer, "kernel", x.shape[-1] // groups, layer["filters"])
    if x.shape[-1] % groups or kernel.shape[-1] % groups:
        raise ShapeError(f"{x.shape[-1]} channels and {kernel.shape[-1]} filters do not make {groups} groups")
    if groups > 1:  # Keras's groups are runs of channels, and the builder's interleave
        runs = graph.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
        x = graph.reshape(graph.transpose(runs, [*range(rank), rank + 1, rank]), x.shape)
    return _finish(graph, layer, _convolve(graph, layer, x, kernel, layer.bias(kernel.shape[-1]), groups))


def _depthwise(graph: Builder, layer: BoundLayer, x: Tensor, biased: bool) -> Tensor:
    x = to_channels_last(graph, layer, x, spatial_rank(layer))
    kernel = _kernel(layer, "depthwise_kernel", x.shape[-1], layer["depth_multiplier"])
    kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
    return _convolve(graph, layer, x, kernel, layer.bias(kernel.shape[-1]) if biased else None, x.shape[-1])


@layer_kind(
    *in_dimensions("DepthwiseConv{}D", (1, 2)),
    weights=with_bias("depthwise_kernel"),
    ignored=("groups", "filters"),  # Keras 2 stores them, and reads neither
    options={**_COMMON, "depth_multiplier": SIZE},
)
def depthwise_convolution(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return _finish(graph, layer, _depthwise(graph, layer, x, biased=True))


@layer_kind(
    *in_dimensions("SeparableConv{}D", (1, 2)),
    weights=with_bias("depthwise_kernel", "pointwise_kernel"),
    ignored=("groups",),
    options={**_COMMON, "filters": SIZE, "depth_multiplier": SIZE},
)
def separable_convolution(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    y = _depthwise(graph, layer, x, biased=False)
    kernel = layer.weight("pointwise_kernel", *(1,) * spatial_rank(layer), y.shape[-1], layer["filters"])
    weights = graph.weights(kernel.reshape(kernel.shape[-2:]), bias=layer.bias(kernel.shape[-1]))
    return _finish(graph, layer, graph.affine(weights, y))


@layer_kind(
    *in_dimensions("Conv{}DTranspose"),
    weights=with_bias("kernel"),
    ignored=("groups",),
    options={
        **_COMMON,
        "filters": SIZE,
        "padding": choice("valid", "same"),
        "output_padding": integers(least=0),
    },
)
def transposed_convolution(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """Spread the input out by the strides, then convolve it with the mirrored kernel."""
    rank = spatial_rank(layer)
    x = to_channels_last(graph, layer, x, rank)
    kernel = _kernel(layer, "kernel", layer["filters"], x.shape[-1])
    size, dilation = kernel.shape[:rank], layer.per_axis("dilation_rate", rank)
    axes = zip(
        spans(size, dilation),
        layer.per_axis("strides", rank),
        layer.per_axis("output_padding", rank),
        strict=True,
    )
    for axis, (span, stride, extra) in enumerate(axes):
        x = _spread_for_transpose(graph, x, axis, span, stride, extra, layer["padding"])
    mirrored = np.flip(kernel, tuple(range(rank))).swapaxes(-1, -2)
    weights = graph.weights(mirrored.reshape(-1, mirrored.shape[-1]), bias=layer.bias(mirrored.shape[-1]))
    return _finish(
        graph, layer, graph.affine(weights, patches(graph, x, size, (1,) * rank, dilation, "valid"))
    )


def _spread_for_transpose(
    graph: Builder, x: Tensor, axis: int, span: int, stride: int, extra: int | None, padding: str
) -> Tensor:
    reach = (x.shape[axis] - 1) * stride  # from the first input to the last
    if padding == "valid":
        length = reach + (max(span, stride) if extra is None else span + extra)
    else:
        length = reach + (stride if extra is None else span % 2 + extra)
    before = span - 1 - max(reach + span - length, 0) // 2
    if length + span - 1 == x.shape[axis]:
        return x
    return graph.spread(x, axis, length + span - 1, slice(before, before + reach + 1, stride))
