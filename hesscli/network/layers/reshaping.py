"""Layers that only move, drop, repeat or pad their input's entries."""

from collections.abc import Sequence
from math import prod

from hesscli.arrays import Shape
from hesscli.errors import InputError
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.options import DATA_FORMAT, REQUIRED, integer, integers, listed
from hesscli.network.layers.registry import BoundLayer, layer_kind
from hesscli.network.layers.tensors import (
    axis_of,
    in_dimensions,
    pad,
    require_rank,
    spatial_rank,
    to_channels_last,
    to_data_format,
)


@layer_kind("Flatten", options={"data_format": DATA_FORMAT})
def flatten(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    if x.shape:
        x = to_channels_last(graph, layer, x, len(x.shape) - 1)
    return graph.reshape(x, (prod(x.shape),))


@layer_kind("Reshape", options={"target_shape": integers(REQUIRED, least=-1)})
def reshape(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.reshape(x, resolved_shape(listed(layer["target_shape"]), x))


def resolved_shape(shape: Sequence[int], x: Tensor) -> Shape:
    """Fill in a size of -1, so that the shape holds the entries of x."""
    known = prod(size for size in shape if size != -1)
    if known == 0 or shape.count(-1) > 1:
        raise ShapeError(f"shape {x.shape} cannot become {tuple(shape)}")
    return tuple(prod(x.shape) // known if size == -1 else size for size in shape)


@layer_kind("Permute", options={"dims": integers(REQUIRED, least=1)})
def permute(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    return graph.transpose(x, [axis_of(axis, len(x.shape)) for axis in listed(layer["dims"])])


@layer_kind("RepeatVector", options={"n": integer(REQUIRED, least=1)})
def repeat_vector(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    require_rank(x, 1)
    return graph.broadcast(x, (layer["n"], *x.shape))


@layer_kind(
    *in_dimensions("ZeroPadding{}D"),
    options={"padding": integers(1, least=0, depth=2), "data_format": DATA_FORMAT},
)
def zero_padding(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    x = to_channels_last(graph, layer, x, spatial_rank(layer))
    return to_data_format(graph, layer, pad(graph, x, _margins(layer, "padding")))


@layer_kind(
    *in_dimensions("Cropping{}D"),
    options={"cropping": integers(REQUIRED, least=0, depth=2), "data_format": DATA_FORMAT},
)
def cropping(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    x = to_channels_last(graph, layer, x, spatial_rank(layer))
    for axis, (before, after) in enumerate(_margins(layer, "cropping")):
        if before or after:
            x = graph.part(x, axis, slice(before, max(x.shape[axis] - after, 0)))
    return to_data_format(graph, layer, x)


def _margins(layer: BoundLayer, option: str) -> list[tuple[int, int]]:
    """(before, after) for each axis. One number serves both sides, or every axis."""
    rank = spatial_rank(layer)
    axes = [listed(sides) for sides in ([layer[option]] if rank == 1 else layer.per_axis(option, rank))]
    if any(len(sides) not in (1, 2) or not all(isinstance(n, int) for n in sides) for sides in axes):
        raise InputError(f"the option {option!r} must hold one or two numbers for each axis")
    return [(sides[0], sides[-1]) for sides in axes]
