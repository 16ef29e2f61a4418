"""Layers that slide a window. A convolution is patches times a matrix of (taps * channels, filters)."""

from dataclasses import replace
from math import prod

import numpy as np

from hesscli.arrays import Indices, Shape
from hesscli.errors import UnsupportedError
from hesscli.loaders.keras.layers.axes import in_dimensions
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind, with_bias
from hesscli.loaders.keras.options import DATA_FORMAT, SIZE, activation, choice, flag, integer, integers
from hesscli.network.activations import power
from hesscli.network.builder import Builder
from hesscli.network.compositions import convolve, pool
from hesscli.network.ops.windows import spans
from hesscli.network.tensor import Tensor

_COMMON = {
    "kernel_size": integers(least=1),
    "strides": integers(1, least=1),
    "dilation_rate": integers(1, least=1),
    "padding": choice("valid", "same", "causal"),
    "data_format": DATA_FORMAT,
    "activation": activation(),
    "use_bias": flag(True),
    "adds_by_size": flag(False),
}


def _margins(padding: str, lengths: Shape, window: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Return the zeros (before, after) by axis. `same` gives ceil(n / stride) windows; an odd one is last."""
    found = []
    for length, span, stride in zip(lengths, window, strides, strict=True):
        total = max((length - 1) // stride * stride + span - length, 0)
        same = (total // 2, total - total // 2)
        found.append({"valid": (0, 0), "causal": (span - 1, 0), "same": same}[padding])
    return found


def _kernel(layer: BoundLayer, name: str, *channels: int | None) -> Indices:
    return layer.weight(name, *layer.per_axis("kernel_size", layer.rank), *channels)


def _convolve(
    builder: Builder, layer: BoundLayer, x: Tensor, kernel: Indices, bias: Indices | None, groups: int = 1
) -> Tensor:
    """Return x times a kernel of (*size, rows, filters), with the layer's strides and padding."""
    dilation, strides = layer.per_axis("dilation_rate", layer.rank), layer.per_axis("strides", layer.rank)
    margins = _margins(layer["padding"], x.shape[:-1], spans(kernel.shape[:-2], dilation), strides)
    return convolve(builder, x, kernel, bias, strides, dilation, margins, groups)


@layer_kind(
    *in_dimensions("Conv{}D"),
    weights=with_bias("kernel"),
    options={**_COMMON, "filters": SIZE, "groups": integer(1, least=1)},
)
def convolution(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    kernel = _kernel(layer, "kernel", x.shape[-1] // layer["groups"], layer["filters"])
    return _convolve(builder, layer, x, kernel, layer.bias(kernel.shape[-1]), layer["groups"])


@layer_kind(
    *in_dimensions("DepthwiseConv{}D", (1, 2)),
    weights=with_bias("depthwise_kernel"),
    ignored=("groups", "filters"),  # Keras 2 stores them, and reads neither
    options={**_COMMON, "depth_multiplier": SIZE},
)
def depthwise_convolution(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    kernel = _kernel(layer, "depthwise_kernel", x.shape[-1], layer["depth_multiplier"])
    kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
    bias = None if "pointwise_kernel" in layer.positions else layer.bias(kernel.shape[-1])
    return _convolve(builder, layer, x, kernel, bias, x.shape[-1])


@layer_kind(
    *in_dimensions("SeparableConv{}D", (1, 2)),
    weights=with_bias("depthwise_kernel", "pointwise_kernel"),
    ignored=("groups",),
    options={**_COMMON, "filters": SIZE, "depth_multiplier": SIZE},
)
def separable_convolution(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    y = depthwise_convolution(builder, layer, x)
    kernel = layer.weight("pointwise_kernel", *(1,) * layer.rank, y.shape[-1], layer["filters"])
    weights = builder.weights(kernel.reshape(kernel.shape[-2:]), bias=layer.bias(kernel.shape[-1]))
    return builder.affine(weights, y)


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
def transposed_convolution(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """Return the input, spread out by the strides, convolved with the mirrored kernel."""
    rank = layer.rank
    kernel = _kernel(layer, "kernel", layer["filters"], x.shape[-1])
    size, dilation = kernel.shape[:rank], layer.per_axis("dilation_rate", rank)
    strides, extras = layer.per_axis("strides", rank), layer.per_axis("output_padding", rank)
    for axis, (span, stride, extra) in enumerate(zip(spans(size, dilation), strides, extras, strict=True)):
        x = _spread_for_transpose(builder, x, axis, span, stride, extra, layer["padding"])
    mirrored = np.flip(kernel, tuple(range(rank))).swapaxes(-1, -2)
    plain = replace(layer, options={**layer.options, "strides": 1, "padding": "valid"})
    return _convolve(builder, plain, x, mirrored, layer.bias(mirrored.shape[-1]))


def _spread_for_transpose(
    builder: Builder, x: Tensor, axis: int, span: int, stride: int, extra: int | None, padding: str
) -> Tensor:
    reach = (x.shape[axis] - 1) * stride  # from the first input to the last
    if padding == "valid":
        length = reach + (max(span, stride) if extra is None else span + extra)
    else:
        length = reach + (stride if extra is None else span % 2 + extra)
    before = span - 1 - max(reach + span - length, 0) // 2
    if length + span - 1 == x.shape[axis]:
        return x
    return builder.spread(x, axis, length + span - 1, slice(before, before + reach + 1, stride))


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
def pooling(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """Return each window's maximum or mean, in which the padding takes no part."""
    rank = layer.rank
    size = layer.per_axis("pool_size", rank)
    strides = size if layer["strides"] is None else layer.per_axis("strides", rank)
    margins = _margins(layer["padding"], x.shape[:-1], size, strides)
    return pool(builder, x, size, strides, margins, largest=layer.kind.startswith("Max"))


@layer_kind(
    *in_dimensions("GlobalMaxPooling{}D"),
    *in_dimensions("GlobalAveragePooling{}D"),
    options={"data_format": DATA_FORMAT, "keepdims": flag(False)},
)
def global_pooling(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    rank, channels = layer.rank, x.shape[-1]
    values = builder.reshape(x, (prod(x.shape[:-1]), channels))
    if layer.kind.startswith("GlobalMax"):
        pooled = builder.max(values, 0, share_ties=True)
    elif x.mask is None or rank > 1:  # only the one-dimensional layer reads a mask
        pooled = builder.mean(values, [0])
    elif layer["data_format"] == "channels_first":
        raise UnsupportedError("with channels_first, its mask would lie along the channels")
    else:
        shares = builder.multiply(x.mask, builder.apply(power(-1.0), builder.sum(x.mask, [0])))
        pooled = builder.sum(builder.multiply(values, shares), [0])
    return builder.reshape(pooled, (*(1,) * rank, channels) if layer["keepdims"] else (channels,))
