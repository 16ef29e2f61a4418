"""Upsampling, resizing and cropping, and the augmentations that act only in training."""

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import LimitError, UnsupportedError
from hesscli.loaders.keras.layers.axes import in_dimensions
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind
from hesscli.loaders.keras.options import (
    BACKEND,
    DATA_FORMAT,
    REQUIRED,
    choice,
    flag,
    integer,
    integers,
    unsupported,
)
from hesscli.network.builder import Builder
from hesscli.network.compositions import repeat
from hesscli.network.interpolation import FILTERS, normalized_filter, torch_filter
from hesscli.network.tensor import Tensor

LONGEST_RESIZED_SIDE = 4096  # its dense (new, old) matrix is then at most 128 MiB

AUGMENTATIONS = (
    *("RandomBrightness", "RandomColorDegeneration", "RandomColorJitter", "RandomContrast"),
    *("RandomElasticTransform", "RandomErasing", "RandomFlip", "RandomGaussianBlur", "RandomGrayscale"),
    *("RandomHeight", "RandomHue", "RandomInvert", "RandomPerspective", "RandomPosterization"),
    *("RandomRotation", "RandomSaturation", "RandomSharpness", "RandomShear", "RandomTranslation"),
    *("RandomWidth", "RandomZoom", "AugMix", "CutMix", "MixUp", "RandAugment", "Solarization"),
)


_BICUBIC_TABLE = 1024  # TensorFlow looks its weights up, at this many points between two pixels
_TARGET = {
    "height": integer(REQUIRED, least=1),
    "width": integer(REQUIRED, least=1),
    "data_format": DATA_FORMAT,
}


@layer_kind(*AUGMENTATIONS, ignored="all", differs_in_training=True, positionwise=True)
def augmentation(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return x


@layer_kind(
    *in_dimensions("UpSampling{}D"),
    options={
        "size": integers(2, least=1),
        "interpolation": choice("nearest", *FILTERS),
        "backend": BACKEND,
        "data_format": DATA_FORMAT,
    },
)
def upsampling(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    for axis, times in enumerate(layer.per_axis("size", layer.rank)):
        if layer["interpolation"] == "nearest":
            x = repeat(builder, x, axis, times)
        else:
            x = _resampled(builder, layer, x, axis, x.shape[axis] * times, layer["interpolation"])
    return x


@layer_kind(
    "Resizing",
    ignored=("fill_mode", "fill_value"),  # read only with pad_to_aspect_ratio
    options={
        **_TARGET,
        "interpolation": choice(*FILTERS, "nearest"),
        "backend": BACKEND,
        "crop_to_aspect_ratio": flag(False),
        "pad_to_aspect_ratio": unsupported("hesscli does not reproduce it"),
        "antialias": unsupported("hesscli does not reproduce it"),
    },
)
def resizing(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return _resized(builder, layer, x, layer["interpolation"], layer["crop_to_aspect_ratio"])


@layer_kind("CenterCrop", options=_TARGET)
def center_crop(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    target = (layer["height"], layer["width"])
    if x.shape[0] >= target[0] and x.shape[1] >= target[1]:
        return _centre(builder, x, target)
    return _resized(builder, layer, x)


@layer_kind("RandomCrop", ignored=("seed",), differs_in_training=True, options=_TARGET)
def random_crop(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """Return the whole image resized, as Keras 2 does at inference."""
    if layer.since(3) and x.shape[:2] != (layer["height"], layer["width"]):
        raise UnsupportedError("what RandomCrop does at inference differs between versions of Keras 3")
    return _resized(builder, layer, x)


def _centre(builder: Builder, x: Tensor, target: Shape) -> Tensor:
    for axis, length in enumerate(target):
        if length < x.shape[axis]:
            start = (x.shape[axis] - length) // 2
            x = builder.part(x, axis, slice(start, start + length))
    return x


def _resized(
    builder: Builder, layer: BoundLayer, x: Tensor, interpolation: str = "bilinear", crop: bool = True
) -> Tensor:
    """Return x at the layer's height and width, if `crop` after cutting it to their ratio."""
    (height, width), (rows, columns) = x.shape[:2], (layer["height"], layer["width"])
    if crop:
        x = _centre(builder, x, (max(width * rows // columns, 1), max(height * columns // rows, 1)))
    for axis, length in enumerate((rows, columns)):
        x = _resampled(builder, layer, x, axis, length, interpolation)
    return x


def _resampled(
    builder: Builder, layer: BoundLayer, x: Tensor, axis: int, length: int, interpolation: str
) -> Tensor:
    old = x.shape[axis]
    if length == old:
        return x
    if max(length, old) > LONGEST_RESIZED_SIDE:
        raise LimitError(f"it resizes a side of more than {LONGEST_RESIZED_SIDE:,} pixels")
    backend = layer.options.get("backend", "tensorflow")
    return builder.along_axis(x, axis, _resampling(old, length, interpolation, backend))


def _resampling(old: int, new: int, interpolation: str, backend: str) -> Array:
    """Return the weights (new, old). Pixel centres lie at halves; TensorFlow 1 aligns the first two."""
    centres = np.arange(new) + 0.5
    if interpolation == "nearest":  # on the border of two pixels, the rounding of float32 decides
        nearest = np.floor(centres.astype(np.float32) * np.float32(old / new))
        return (nearest[:, None] == np.arange(old)).astype(np.float64)
    points = np.arange(new) * old / new + 0.5 if backend == "tensorflow_1" else centres * old / new
    if (interpolation, backend) == ("bicubic", "torch"):
        return torch_filter(interpolation, points - 0.5, old)
    if (interpolation, backend) == ("bicubic", "tensorflow"):
        points = np.round(points * _BICUBIC_TABLE) / _BICUBIC_TABLE
    return normalized_filter(interpolation, points, old)
