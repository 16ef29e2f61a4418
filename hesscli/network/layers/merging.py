"""Layers that merge several tensors into one, and the mask that the result carries."""

from collections.abc import Sequence
from functools import reduce
from string import ascii_lowercase, ascii_uppercase

import numpy as np

from hesscli.errors import InputError
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.masks import combined, reads_lists_of_masks
from hesscli.network.layers.normalization import unit_length
from hesscli.network.layers.options import REQUIRED, flag, integer, integers
from hesscli.network.layers.registry import BoundLayer, layer_kind
from hesscli.network.layers.tensors import axis_of, stack, where

# From this version on, a position counts if any input's does. In Keras 2 it counts if all do.
_SKIPS_MASKED = (3, 4)


def _merged_mask(graph: Builder, layer: BoundLayer, inputs: Sequence[Tensor], y: Tensor) -> Tensor:
    masks = [x.mask for x in inputs if x.mask is not None]
    skips = layer.since(*_SKIPS_MASKED)
    if not masks or not reads_lists_of_masks(layer) or (skips and len(masks) < len(inputs)):
        return y.masked_by(None)
    mask = combined(graph, np.logical_or if skips else np.logical_and, masks)
    return y.masked_by(graph.broadcast(mask, (*y.shape[:-1], 1)))


def _pair(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    if len(inputs) != 2:
        raise InputError(f"it takes 2 inputs, not {len(inputs)}")
    return inputs[0], inputs[1]


@layer_kind("Add", "Average")
def add(graph: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    total = graph.add(*inputs)
    return _merged_mask(
        graph, layer, inputs, total if layer.kind == "Add" else graph.scale(total, 1 / len(inputs))
    )


@layer_kind("Subtract")
def subtract(graph: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    return _merged_mask(graph, layer, inputs, graph.subtract(*_pair(inputs)))


@layer_kind("Multiply")
def multiply(graph: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    if not layer.since(*_SKIPS_MASKED):
        return _merged_mask(graph, layer, inputs, reduce(graph.multiply, inputs))
    # A masked factor counts as 1, and a product of masked factors alone as 0.
    factors = [x if x.mask is None else where(graph, x.mask, x, graph.constant(1.0)) for x in inputs]
    product = _merged_mask(graph, layer, inputs, reduce(graph.multiply, factors))
    return product if product.mask is None else graph.multiply(product, product.mask).masked_by(product.mask)


@layer_kind("Maximum", "Minimum")
def extreme(graph: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    def of_two(left: Tensor, right: Tensor) -> Tensor:
        first, second = left, right
        if layer.since(*_SKIPS_MASKED):  # a masked entry gives way to the other one
            second = right if right.mask is None else where(graph, right.mask, right, left)
            first = left if left.mask is None else where(graph, left.mask, left, second)
        chosen = largest_of(graph, [first, second], negated=layer.kind == "Minimum")
        return _merged_mask(graph, layer, [left, right], chosen)

    return reduce(of_two, inputs)


def largest_of(graph: Builder, inputs: Sequence[Tensor], negated: bool) -> Tensor:
    """The elementwise maximum or, if negated, minimum. The first of equals wins, as in TensorFlow."""
    shape = graph.add(*inputs).shape  # the sum itself is never run, since nothing reads it
    stacked = stack(graph, [graph.broadcast(x, shape or (1,)) for x in inputs])
    if negated:
        return graph.reshape(graph.scale(graph.max(graph.scale(stacked, -1.0), 0), -1.0), shape)
    return graph.reshape(graph.max(stacked, 0), shape)


@layer_kind("Concatenate", options={"axis": integer(-1)})
def concatenate(graph: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    axis = axis_of(layer["axis"], len(inputs[0].shape))
    joined = graph.concatenate(inputs, axis)
    if all(x.mask is None for x in inputs) or not reads_lists_of_masks(layer):
        return joined
    masks = [x.mask or graph.constant(np.ones((*x.shape[:-1], 1))) for x in inputs]
    if axis < len(joined.shape) - 1:
        return joined.masked_by(graph.concatenate(masks, axis))
    either = layer.since(*_SKIPS_MASKED)
    return joined.masked_by(combined(graph, np.logical_or if either else np.logical_and, masks))


@layer_kind("Dot", options={"axes": integers(REQUIRED), "normalize": flag(False)})
def dot(graph: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    operands, terms = [], []
    for x, keras_axis, letters in zip(
        _pair(inputs), layer.per_axis("axes", 2), (ascii_lowercase, ascii_uppercase), strict=True
    ):
        axis = axis_of(keras_axis, len(x.shape))
        shortest = 1e-7 if layer.since(3) else 1e-6
        operands.append(unit_length(graph, x, [axis], shortest) if layer["normalize"] else x)
        terms.append(letters[:axis] + "z" + letters[axis + 1 : len(x.shape)])
    if terms == ["z", "z"]:
        if operands[0].shape != operands[1].shape:
            raise ShapeError(f"shapes {operands[0].shape} and {operands[1].shape} cannot be multiplied")
        return graph.sum(graph.multiply(*operands), [0])
    return graph.contract(f"{terms[0]},{terms[1]}->{''.join(terms).replace('z', '')}", *operands)
