"""The bare operations of Keras 3 that index, join and rearrange. Their axes and shapes count the samples."""

from itertools import pairwise
from typing import Any

from hesscli.errors import InputError, UnsupportedError
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.options import (
    REQUIRED,
    Option,
    choice,
    integer,
    integers,
    is_integer,
    is_nest,
    listed,
)
from hesscli.network.layers.registry import BoundLayer, layer_kind
from hesscli.network.layers.reshaping import resolved_shape
from hesscli.network.layers.tensors import (
    axes_of,
    axis_of,
    pad,
    repeat,
    stack,
    take,
    with_axis,
    without_axes,
)

_SHAPE = Option(REQUIRED, "a shape", lambda value: is_nest(value, lambda n: n is None or is_integer(n, -1)))


def _after_samples(values: Any, neutral: tuple[Any, ...]) -> list[Any]:
    """A list with an entry for each axis, less its first, which must leave the samples alone."""
    values = listed(values)
    if not values or values[0] not in neutral:
        raise UnsupportedError("it changes the axis of the samples, so its result depends on the batches")
    return values[1:]


@layer_kind("ops.Reshape", options={"newshape": _SHAPE})
def reshape(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    shape = [-1 if size is None else size for size in _after_samples(layer["newshape"], (-1, None))]
    return graph.reshape(x, resolved_shape(shape, x))


@layer_kind("ops.Transpose", options={"axes": integers(-1)})
def transpose(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.transpose(x, [axis_of(axis, len(x.shape)) for axis in _after_samples(layer["axes"], (0,))])


@layer_kind("ops.Swapaxes", options={"axis1": integer(REQUIRED), "axis2": integer(REQUIRED)})
def swap_axes(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    first, second = (axis_of(layer[name], len(x.shape)) for name in ("axis1", "axis2"))
    return graph.transpose(x, [{first: second, second: first}.get(a, a) for a in range(len(x.shape))])


@layer_kind("ops.Moveaxis", options={"source": integer(REQUIRED), "destination": integer(REQUIRED)})
def move_axis(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    source, destination = (axis_of(layer[name], len(x.shape)) for name in ("source", "destination"))
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return graph.transpose(x, [*order[:destination], source, *order[destination:]])


@layer_kind("ops.ExpandDims", options={"axis": integers(REQUIRED)})
def expand_dims(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    for axis in axes_of(layer["axis"], len(x.shape) + len(listed(layer["axis"]))):
        x = with_axis(graph, x, axis)
    return x


@layer_kind("ops.Squeeze", options={"axis": integers()})
def squeeze(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if layer["axis"] is None:
        return graph.reshape(x, tuple(size for size in x.shape if size > 1))
    return without_axes(graph, x, axes_of(layer["axis"], len(x.shape)))


@layer_kind("ops.Concatenate", options={"axis": integer(0)})
def concatenate(graph: Builder, layer: BoundLayer, xs: list[Tensor]) -> Tensor:
    return graph.concatenate(xs, axis_of(layer["axis"], len(xs[0].shape)))


@layer_kind("ops.Stack", options={"axis": integer(0)})
def stacked(graph: Builder, layer: BoundLayer, x: list[Tensor]) -> Tensor:
    return stack(graph, x, axis_of(layer["axis"], len(x[0].shape) + 1))


@layer_kind("ops.Unstack", ignored=("num",), options={"axis": integer(0)})
def unstack(graph: Builder, layer: BoundLayer, x: Tensor) -> list[Tensor]:
    axis = axis_of(layer["axis"], len(x.shape))
    return [take(graph, x, axis, index) for index in range(x.shape[axis])]


@layer_kind("ops.Split", options={"indices_or_sections": integers(REQUIRED, least=1), "axis": integer(0)})
def split(graph: Builder, layer: BoundLayer, x: Tensor) -> list[Tensor]:
    axis, cuts = axis_of(layer["axis"], len(x.shape)), layer["indices_or_sections"]
    length = x.shape[axis]
    if isinstance(cuts, int) and length % cuts:
        raise ShapeError(f"{length} entries do not make {cuts} equal parts")
    edges = range(0, length + 1, length // cuts) if isinstance(cuts, int) else (0, *cuts, length)
    return [graph.part(x, axis, slice(start, stop)) for start, stop in pairwise(edges)]


@layer_kind("ops.Flip", options={"axis": integers(0)})
def flip(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    for axis in axes_of(layer["axis"], len(x.shape)):
        x = graph.part(x, axis, slice(None, None, -1))
    return x


@layer_kind("ops.Repeat", options={"repeats": integer(REQUIRED, least=1), "axis": integer(0)})
def repeated(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return repeat(graph, x, axis_of(layer["axis"], len(x.shape)), layer["repeats"])


@layer_kind("ops.Tile", options={"repeats": integers(REQUIRED, least=1)})
def tile(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    repeats = listed(layer["repeats"])
    repeats = _after_samples([1] * (len(x.shape) + 1 - len(repeats)) + repeats, (1,))
    if len(repeats) != len(x.shape):
        raise UnsupportedError("it adds axes before that of the samples")
    for axis, times in enumerate(repeats):
        shape = (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])
        x = graph.reshape(repeat(graph, with_axis(graph, x, axis), axis, times), shape)
    return x


@layer_kind(
    "ops.Pad", options={"pad_width": integers(REQUIRED, least=0, depth=2), "mode": choice("constant")}
)
def padded(
    graph: Builder, layer: BoundLayer, x: Tensor, constant_values: int | float | None = None
) -> Tensor:
    widths = _after_samples([listed(sides) for sides in listed(layer["pad_width"])], ([0, 0],))
    if constant_values or [len(sides) for sides in widths] != [2] * len(x.shape):
        raise UnsupportedError("hesscli pads only with zeros, given (before, after) for every axis")
    return pad(graph, x, widths)


@layer_kind("ops.GetItem")
def get_item(graph: Builder, layer: BoundLayer, x: Tensor, key: Any) -> Tensor:
    """Basic indexing. A slice is {"start", "stop", "step"}, an ellipsis is "...", and None is a new axis."""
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
            x = take(graph, x, axis, item % x.shape[axis])
            continue
        if item != slice(None):
            x = with_axis(graph, x, axis) if item is None else graph.part(x, axis, item)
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
