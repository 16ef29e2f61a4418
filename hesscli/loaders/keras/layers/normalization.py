"""Normalisation by stored statistics, and by each sample's own."""

from collections.abc import Sequence
from math import prod

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers.axes import as_array, as_constant, axes_of, axis_of
from hesscli.loaders.keras.layers.registry import BoundLayer, Options, layer_kind
from hesscli.loaders.keras.options import REQUIRED, flag, integer, integers, number, numbers, or_null
from hesscli.network.activations import SQUARE, Line, piecewise_linear, power
from hesscli.network.builder import Builder
from hesscli.network.compositions import gather_last, only_along, scale_and_shift, scatter_last, sizes_along
from hesscli.network.normalization import centred, inverse_rms, standardized
from hesscli.network.tensor import ShapeError, Tensor

_MOVING = ("moving_mean", "moving_variance")
_RENORM = ("moving_stddev", "renorm_mean", "renorm_stddev")  # read only in training
_ADAPTED = ("mean", "variance", "count")
_SMALLEST_DEVIATION = 1e-7  # Keras's epsilon
_SCALE_AND_CENTER = {"epsilon": number(1e-3, least=0), "scale": flag(True), "center": flag(True)}


def _gamma_and_beta(options: Options) -> list[str]:
    if options.get("rms_scaling"):
        return ["gamma"]
    return [name for name, option in (("gamma", "scale"), ("beta", "center")) if options[option]]


def _along(layer: BoundLayer, name: str, x: Tensor, axes: Sequence[int]) -> Indices | None:
    """Return the positions of an array, if present, with one entry for each place along these axes of x."""
    if name not in layer.positions:
        return None
    found, needed = layer.positions[name].shape, sizes_along(x, axes)
    if [size for size in found if size > 1] != [size for size in needed if size > 1]:
        raise ShapeError(f"its {name} has shape {found}, but its input needs {needed}")
    return layer.positions[name]


def _statistic(layer: BoundLayer, name: str, x: Tensor, axes: Sequence[int]) -> Array:
    _along(layer, name, x, axes)
    return np.asarray(layer.values[name], np.float64).reshape(only_along(x, axes))


def _with_gamma_and_beta(builder: Builder, layer: BoundLayer, x: Tensor, axes: Sequence[int]) -> Tensor:
    return scale_and_shift(builder, x, axes, _along(layer, "gamma", x, axes), _along(layer, "beta", x, axes))


@layer_kind(
    "BatchNormalization",
    "SyncBatchNormalization",
    weights=lambda options: [*_gamma_and_beta(options), *_MOVING, *(_RENORM if options["renorm"] else ())],
    statistics=(*_MOVING, *_RENORM),
    ignored=("momentum", "synchronized", "fused", "virtual_batch_size", "renorm_clipping", "renorm_momentum"),
    differs_in_training=True,
    positionwise=True,
    options={**_SCALE_AND_CENTER, "axis": integers(-1), "renorm": flag(False)},
)
def batch_normalization(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    axes = axes_of(layer["axis"], len(x.shape))
    mean, variance = (_statistic(layer, name, x, axes) for name in _MOVING)
    if (variance + layer["epsilon"] <= 0).any():
        raise InputError("its moving variance plus epsilon is not positive")
    factor = (variance + layer["epsilon"]) ** -0.5
    return _with_gamma_and_beta(builder, layer, builder.scale(x, factor, -mean * factor), axes).masked_by(
        x.mask
    )


@layer_kind(
    "Normalization",
    weights=lambda options: _ADAPTED if options["mean"] is None else (),
    statistics=_ADAPTED,
    options={"axis": or_null(integers(-1)), "mean": numbers(), "variance": numbers(), "invert": flag(False)},
)
def normalization(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    axes = [] if layer["axis"] is None else axes_of(layer["axis"], len(x.shape))
    mean, variance = (_stored_or_given(layer, name, x, axes) for name in ("mean", "variance"))
    if (variance < 0).any():
        raise InputError("its variance is negative")
    deviation = np.maximum(np.sqrt(variance), _SMALLEST_DEVIATION)
    mask = x.mask if layer.since(3) else None
    if layer["invert"]:
        return builder.scale(x, deviation, mean).masked_by(mask)
    # Centred first: a constant column has the smallest deviation, which would magnify any rounding.
    return builder.scale(builder.scale(x, offset=-mean), 1 / deviation).masked_by(mask)


def _stored_or_given(layer: BoundLayer, name: str, x: Tensor, axes: Sequence[int]) -> Array:
    if name in layer.values:
        return _statistic(layer, name, x, axes)
    given, shape = as_array(layer[name]), only_along(x, axes)
    if given.size == prod(shape):
        return given.reshape(shape)
    try:
        return np.broadcast_to(given, sizes_along(x, axes)).reshape(shape)
    except ValueError:
        raise ShapeError(f"its {name} of shape {given.shape} does not suit shape {x.shape}") from None


@layer_kind(
    "Rescaling",
    options={"scale": numbers(REQUIRED), "offset": numbers(0.0), "among_channels_first": flag(False)},
)
def rescaling(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    """Return x * scale + offset.

    Under the global setting channels_first, which no file records, Keras 3 aligns an image's scale, though
    not its offset, with the first axis. The shapes show that, unless the scale fits both ways.
    """
    factor, offset = (as_constant(layer[name], len(x.shape)) for name in ("scale", "offset"))
    if layer.since(3) and len(x.shape) == 3 and factor.ndim < 3 and factor.size > 1:
        first = factor.reshape(*factor.shape, *(1,) * (3 - factor.ndim))
        if _fits(first, x) and not _fits(factor, x):
            factor = first
        elif _fits(first, x) and layer["among_channels_first"]:
            raise UnsupportedError(
                "its scale lies along the first or the last axis, by Keras's image_data_format, which the"
                " file does not record; give the scale three axes, such as (3, 1, 1), and save it again"
            )
    return builder.scale(x, factor, offset).masked_by(x.mask if layer.since(3) else None)


def _fits(constant: Array, x: Tensor) -> bool:
    return all(size in (1, full) for size, full in zip(constant.shape[::-1], x.shape[::-1], strict=False))


@layer_kind(
    "LayerNormalization",
    weights=_gamma_and_beta,
    positionwise=True,
    options={**_SCALE_AND_CENTER, "axis": integers(-1), "rms_scaling": flag(False)},
)
def layer_normalization(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    axes = axes_of(layer["axis"], len(x.shape))
    if layer["rms_scaling"]:
        scaled = builder.multiply(x, inverse_rms(builder, centred(builder, x, axes), axes, layer["epsilon"]))
    else:
        scaled = standardized(builder, x, axes, layer["epsilon"])
    return _with_gamma_and_beta(builder, layer, scaled, axes).masked_by(x.mask)


@layer_kind(
    "GroupNormalization",
    weights=_gamma_and_beta,
    options={**_SCALE_AND_CENTER, "axis": integer(-1), "groups": integer(32, least=-1)},
)
def group_normalization(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if x.mask is not None and not layer.since(3):
        raise UnsupportedError("Keras 2 aligns this layer's mask with the wrong axes")
    axis = axis_of(layer["axis"], len(x.shape))
    channels = x.shape[axis]
    groups = channels if layer["groups"] == -1 else layer["groups"]
    if groups == 0 or channels % groups:
        raise ShapeError(f"{channels} channels do not make {groups} equal groups")
    last = gather_last(builder, x, [axis])
    split = builder.reshape(last, (*last.shape[:-1], groups, channels // groups))
    within = [*range(len(last.shape) - 1), -1]
    scaled = standardized(builder, split, within, layer["epsilon"])
    joined = scatter_last(builder, scaled, [axis], x.shape)
    return _with_gamma_and_beta(builder, layer, joined, [axis]).masked_by(x.mask)


@layer_kind(
    "RMSNormalization",
    weights=lambda _: ["scale"],
    options={"axis": integers(-1), "epsilon": number(1e-6, least=0)},
)
def rms_normalization(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    rank = len(x.shape)
    axes = axes_of(layer["axis"], rank)
    scaled = builder.multiply(x, inverse_rms(builder, x, axes, layer["epsilon"]))
    last = range(rank - len(axes), rank)  # Keras broadcasts the scale from the right, whatever the axes
    return scale_and_shift(builder, scaled, last, _along(layer, "scale", x, last))


@layer_kind("UnitNormalization", positionwise=True, options={"axis": integers(-1)})
def unit_normalization(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    shortest = 1e-12 if layer.since(3) else 1e-6
    return unit_length(builder, x, axes_of(layer["axis"], len(x.shape)), shortest).masked_by(x.mask)


def unit_length(builder: Builder, x: Tensor, axes: Sequence[int], shortest: float) -> Tensor:
    """Return x / max(|x|, shortest)."""
    squared = builder.sum(builder.apply(SQUARE, x), axes)
    at_least = piecewise_linear("maximum", 0, shortest**2, Line(shortest**2, 1, closed=True))
    return builder.multiply(x, builder.apply(power(-0.5), builder.apply(at_least, squared)))
