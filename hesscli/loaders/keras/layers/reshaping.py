"""Layers and bare operations that only move, drop, repeat, join or pad entries."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from hesscli.arrays import Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers.axes import axes_of, axis_of, in_dimensions, require_rank
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind
from hesscli.loaders.keras.options import (
    DATA_FORMAT,
    REQUIRED,
    LayerOption,
    choice,
    integer,
    integers,
    is_integer,
    is_nest,
    listed,
)
from hesscli.network.builder import Builder
from hesscli.network.compositions import pad, repeat, stack, take, with_axis, without_axes
from hesscli.network.tensor import ShapeError, Tensor


@layer_kind("Flatten", options={"data_format": DATA_FORMAT})
def flatten(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return builder.reshape(x, (prod(x.shape),))


@layer_kind("Reshape", options={"target_shape": integers(REQUIRED, least=-1)})
def reshape(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return builder.reshape(x, resolved_shape(listed(layer["target_shape"]), x))


def resolved_shape(shape: Sequence[int], x: Tensor) -> Shape:
    """Return the shape with any size of -1 filled in, so that it holds the entries of x."""
    known = prod(size for size in shape if size != -1)
    if known == 0 or shape.count(-1) > 1:
        raise ShapeError(f"shape {x.shape} cannot become {tuple(shape)}")
    return tuple(prod(x.shape) // known if size == -1 else size for size in shape)


@layer_kind("Permute", options={"dims": integers(REQUIRED, least=1)})
def permute(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return builder.transpose(x, [axis_of(axis, len(x.shape)) for axis in listed(layer["dims"])])


@layer_kind("RepeatVector", options={"n": integer(REQUIRED, least=1)})
def repeat_vector(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    require_rank(x, 1)
    return builder.broadcast(x, (layer["n"], *x.shape))


@layer_kind(
    *in_dimensions("ZeroPadding{}D"),
    options={"padding": integers(1, least=0, depth=2), "data_format": DATA_FORMAT},
)
def zero_padding(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return pad(builder, x, _margins(layer, "padding"))


@layer_kind(
    *in_dimensions("Cropping{}D"),
    options={"cropping": integers(REQUIRED, least=0, depth=2), "data_format": DATA_FORMAT},
)
def cropping(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    for axis, (before, after) in enumerate(_margins(layer, "cropping")):
        if before or after:
            x = builder.part(x, axis, slice(before, max(x.shape[axis] - after, 0)))
    return x


def _margins(layer: BoundLayer, option: str) -> list[tuple[int, int]]:
    """Return (before, after) for each axis. One number serves both sides, or every axis."""
    rank = layer.rank
    axes = [listed(sides) for sides in ([layer[option]] if rank == 1 else layer.per_axis(option, rank))]
    if any(len(sides) not in (1, 2) or not all(isinstance(n, int) for n in sides) for sides in axes):
        raise InputError(f"the option {option!r} must hold one or two numbers for each axis")
    return [(sides[0], sides[-1]) for sides in axes]


_SHAPE = LayerOption(
    REQUIRED, "a shape", lambda value: is_nest(value, lambda n: n is None or is_integer(n, -1))
)


def _after_samples(values: Any, neutral: tuple[Any, ...]) -> list[Any]:
    """Return a list with an entry for each axis, less its first, which must leave the samples alone."""
    values = listed(values)
    if not values or values[0] not in neutral:
        raise UnsupportedError("it changes the axis of the samples, so its result depends on the batches")
    return values[1:]


@layer_kind("ops.Reshape", options={"newshape": _SHAPE})
def reshape_operation(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    shape = [-1 if size is None else size for size in _after_samples(layer["newshape"], (-1, None))]
    return builder.reshape(x, resolved_shape(shape, x))


@layer_kind("ops.Transpose", options={"axes": integers(-1)})
def transpose(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return builder.transpose(x, [axis_of(axis, len(x.shape)) for axis in _after_samples(layer["axes"], (0,))])


@layer_kind("ops.Swapaxes", options={"axis1": integer(REQUIRED), "axis2": integer(REQUIRED)})
def swap_axes(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    first, second = (axis_of(layer[name], len(x.shape)) for name in ("axis1", "axis2"))
    return builder.transpose(x, [{first: second, second: first}.get(a, a) for a in range(len(x.shape))])


@layer_kind("ops.Moveaxis", options={"source": integer(REQUIRED), "destination": integer(REQUIRED)})
def move_axis(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    source, destination = (axis_of(layer[name], len(x.shape)) for name in ("source", "destination"))
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return builder.transpose(x, [*order[:destination], source, *order[destination:]])


@layer_kind("ops.ExpandDims", options={"axis": integers(REQUIRED)})
def expand_dims(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    for axis in axes_of(layer["axis"], len(x.shape) + len(listed(layer["axis"]))):
        x = with_axis(builder, x, axis)
    return x


@layer_kind("ops.Squeeze", options={"axis": integers()})
def squeeze(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if layer["axis"] is None:
        return builder.reshape(x, tuple(size for size in x.shape if size > 1))
    return without_axes(builder, x, axes_of(layer["axis"], len(x.shape)))


@layer_kind("ops.Concatenate", options={"axis": integer(0)})
def concatenate(builder: Builder, layer: BoundLayer, xs: list[Tensor]) -> Tensor:
    return builder.concatenate(xs, axis_of(layer["axis"], len(xs[0].shape)))


@layer_kind("ops.Stack", options={"axis": integer(0)})
def stacked(builder: Builder, layer: BoundLayer, x: list[Tensor]) -> Tensor:
    return stack(builder, x, axis_of(layer["axis"], len(x[0].shape) + 1))


@layer_kind("ops.Unstack", ignored=("num",), options={"axis": integer(0)})
def unstack(builder: Builder, layer: BoundLayer, x: Tensor) -> list[Tensor]:
    axis = axis_of(layer["axis"], len(x.shape))
    return [take(builder, x, axis, index) for index in range(x.shape[axis])]


@layer_kind("ops.Split", options={"indices_or_sections": integers(REQUIRED, least=1), "axis": integer(0)})
def split(builder: Builder, layer: BoundLayer, x: Tensor) -> list[Tensor]:
    axis, cuts = axis_of(layer["axis"], len(x.shape)), layer["indices_or_sections"]
    length = x.shape[axis]
    if isinstance(cuts, int) and length % cuts:
        raise ShapeError(f"{length} entries do not make {cuts} equal parts")
    edges = range(0, length + 1, length // cuts) if isinstance(cuts, int) else (0, *cuts, length)
    return [builder.part(x, axis, slice(start, stop)) for start, stop in pairwise(edges)]


@layer_kind("ops.Flip", options={"axis": integers(0)})
def flip(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    for axis in axes_of(layer["axis"], len(x.shape)):
        x = builder.part(x, axis, slice(None, None, -1))
    return x


@layer_kind("ops.Repeat", options={"repeats": integer(REQUIRED, least=1), "axis": integer(0)})
def repeated(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return repeat(builder, x, axis_of(layer["axis"], len(x.shape)), layer["repeats"])


@layer_kind("ops.Tile", options={"repeats": integers(REQUIRED, least=1)})
def tile(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    repeats = listed(layer["repeats"])
    repeats = _after_samples([1] * (len(x.shape) + 1 - len(repeats)) + repeats, (1,))
    if len(repeats) != len(x.shape):
        raise UnsupportedError("it adds axes before that of the samples")
    for axis, times in enumerate(repeats):
        shape = (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])
        x = builder.reshape(repeat(builder, with_axis(builder, x, axis), axis, times), shape)
    return x


@layer_kind(
    "ops.Pad", options={"pad_width": integers(REQUIRED, least=0, depth=2), "mode": choice("constant")}
)
def padded(
    builder: Builder, layer: BoundLayer, x: Tensor, constant_values: int | float | None = None
) -> Tensor:
    widths = _after_samples([listed(sides) for sides in listed(layer["pad_width"])], ([0, 0],))
    if constant_values or [len(sides) for sides in widths] != [2] * len(x.shape):
        raise UnsupportedError("hesscli pads only with zeros, given (before, after) for every axis")
    return pad(builder, x, widths)


@layer_kind("ops.GetItem")
def get_item(builder: Builder, layer: BoundLayer, x: Tensor, key: Any) -> Tensor:
    """Return x[key]. A slice is {"start", "stop", "step"}, an ellipsis is "...", and None is a new axis."""
    items = [_index(item) for item in listed(key)]
    spare = len(x.shape) + 1 - sum(item is not None and item is not ... for item in items)
    if spare < 0 or items.count(...) > 1:
        raise ShapeError(f"its index does not suit shape {x.shape}")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * spare
    axis = 0
    for item in _after_samples(items, (slice(None), slice(0, None), slice(None, None, 1))):
        if isinstance(item, int):
            if not -x.shape[axis] <= item < x.shape[axis]:
                raise ShapeError(f"the index {item} is outside an axis of {x.shape[axis]} entries")
            x = take(builder, x, axis, item % x.shape[axis])
            continue
        if item != slice(None):
            x = with_axis(builder, x, axis) if item is None else builder.part(x, axis, item)
        axis += 1
    return x.masked_by(None)


def _index(item: Any) -> Any:
    if item is None or is_integer(item):
        return item
    if isinstance(item, str) and item == "...":
        return ...
    if not isinstance(item, dict):
        raise UnsupportedError("hesscli indexes only with whole numbers, slices, None and an ellipsis")
    bounds = [item.get(name) for name in ("start", "stop", "step")]
    if not all(bound is None or is_integer(bound) for bound in bounds) or bounds[2] == 0:
        raise InputError("a slice must be made of whole numbers, with a step other than 0")
    return slice(*bounds)
