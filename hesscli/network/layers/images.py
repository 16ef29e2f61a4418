"""Upsampling, resizing and cropping, and the augmentations that act only in training."""

from collections.abc import Callable

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import LimitError, UnsupportedError
from hesscli.network.builder import Builder, Tensor
from hesscli.network.layers.options import DATA_FORMAT, REQUIRED, choice, flag, integer, integers, unsupported
from hesscli.network.layers.registry import BoundLayer, layer_kind
from hesscli.network.layers.tensors import (
    in_dimensions,
    repeat,
    spatial_rank,
    to_channels_last,
    to_data_format,
)

LONGEST_RESIZED_SIDE = 4096

AUGMENTATIONS = (
    *("RandomBrightness", "RandomColorDegeneration", "RandomColorJitter", "RandomContrast"),
    *("RandomElasticTransform", "RandomErasing", "RandomFlip", "RandomGaussianBlur", "RandomGrayscale"),
    *("RandomHeight", "RandomHue", "RandomInvert", "RandomPerspective", "RandomPosterization"),
    *("RandomRotation", "RandomSaturation", "RandomSharpness", "RandomShear", "RandomTranslation"),
    *("RandomWidth", "RandomZoom", "AugMix", "CutMix", "MixUp", "RandAugment", "Solarization"),
)


def _keys_cubic(d: Array) -> Array:
    return np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (((2.5 - 0.5 * d) * d - 4) * d + 2) * (d < 2))


# The weight of an input pixel, by its distance from the point that is sampled.
_FILTERS: dict[str, Callable[[Array], Array]] = {
    "bilinear": lambda d: np.maximum(1 - d, 0),
    "bicubic": _keys_cubic,
    "lanczos3": lambda d: np.sinc(d) * np.sinc(d / 3) * (d < 3),
    "lanczos5": lambda d: np.sinc(d) * np.sinc(d / 5) * (d < 5),
}
_TARGET = {
    "height": integer(REQUIRED, least=1),
    "width": integer(REQUIRED, least=1),
    "data_format": DATA_FORMAT,
}


@layer_kind(*AUGMENTATIONS, ignored="all", differs_in_training=True, positionwise=True)
def augmentation(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return x.masked_by(None)


@layer_kind(
    *in_dimensions("UpSampling{}D"),
    options={
        "size": integers(2, least=1),
        "interpolation": choice("nearest", *_FILTERS),
        "data_format": DATA_FORMAT,
    },
)
def upsampling(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    rank = spatial_rank(layer)
    x = to_channels_last(graph, layer, x, rank)
    for axis, times in enumerate(layer.per_axis("size", rank)):
        if layer["interpolation"] == "nearest":
            x = repeat(graph, x, axis, times)
        else:
            x = _resampled(graph, x, axis, x.shape[axis] * times, layer["interpolation"])
    return to_data_format(graph, layer, x)


@layer_kind(
    "Resizing",
    ignored=("fill_mode", "fill_value"),  # read only with pad_to_aspect_ratio
    options={
        **_TARGET,
        "interpolation": choice(*_FILTERS, "nearest"),
        "crop_to_aspect_ratio": flag(False),
        "pad_to_aspect_ratio": unsupported("hesscli does not reproduce it"),
        "antialias": unsupported("hesscli does not reproduce it"),
    },
)
def resizing(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    x, target = to_channels_last(graph, layer, x, 2), (layer["height"], layer["width"])
    if layer["crop_to_aspect_ratio"]:
        x = _cropped_to_aspect(graph, x, target)
    return to_data_format(graph, layer, _resized(graph, x, target, layer["interpolation"]))


@layer_kind("CenterCrop", options=_TARGET)
def center_crop(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    x, target = to_channels_last(graph, layer, x, 2), (layer["height"], layer["width"])
    if x.shape[0] >= target[0] and x.shape[1] >= target[1]:
        return to_data_format(graph, layer, _centre(graph, x, target))
    return to_data_format(
        graph, layer, _resized(graph, _cropped_to_aspect(graph, x, target), target, "bilinear")
    )


@layer_kind("RandomCrop", ignored=("seed",), differs_in_training=True, options=_TARGET)
def random_crop(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """At inference, Keras 2 resizes the whole image."""
    x, target = to_channels_last(graph, layer, x, 2), (layer["height"], layer["width"])
    if layer.since(3) and x.shape[:2] != target:
        raise UnsupportedError("what RandomCrop does at inference differs between versions of Keras 3")
    return to_data_format(
        graph, layer, _resized(graph, _cropped_to_aspect(graph, x, target), target, "bilinear")
    )


def _centre(graph: Builder, x: Tensor, target: Shape) -> Tensor:
    for axis, length in enumerate(target):
        if length < x.shape[axis]:
            start = (x.shape[axis] - length) // 2
            x = graph.part(x, axis, slice(start, start + length))
    return x


def _cropped_to_aspect(graph: Builder, x: Tensor, target: Shape) -> Tensor:
    (height, width), (rows, columns) = x.shape[:2], target
    return _centre(graph, x, (max(width * rows // columns, 1), max(height * columns // rows, 1)))


def _resized(graph: Builder, x: Tensor, target: Shape, interpolation: str) -> Tensor:
    for axis, length in enumerate(target):
        x = _resampled(graph, x, axis, length, interpolation)
    return x


def _resampled(graph: Builder, x: Tensor, axis: int, length: int, interpolation: str) -> Tensor:
    """Pixel centres lie at the halves, and the weights that fall inside the image are scaled to sum to 1."""
    old = x.shape[axis]
    if length == old:
        return x
    if max(length, old) > LONGEST_RESIZED_SIDE:
        raise LimitError(f"it resizes a side of more than {LONGEST_RESIZED_SIDE:,} pixels")
    points = (np.arange(length)[:, None] + 0.5) * old / length
    if interpolation == "nearest":
        return graph.along_axis(x, axis, (np.floor(points) == np.arange(old)).astype(np.float64))
    weights = _FILTERS[interpolation](np.abs(points - 0.5 - np.arange(old)))
    return graph.along_axis(x, axis, weights / weights.sum(1, keepdims=True))
