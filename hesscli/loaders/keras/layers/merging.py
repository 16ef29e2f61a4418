"""Layers that merge several tensors into one, and the mask that the result carries."""

from collections.abc import Sequence
from functools import reduce
from string import ascii_lowercase, ascii_uppercase

import numpy as np

from hesscli.errors import InputError
from hesscli.loaders.keras.layers.axes import axis_of
from hesscli.loaders.keras.layers.masks import combined, reads_lists_of_masks
from hesscli.loaders.keras.layers.normalization import unit_length
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind
from hesscli.loaders.keras.options import REQUIRED, flag, integer, integers
from hesscli.network.builder import Builder
from hesscli.network.compositions import stack, where
from hesscli.network.tensor import ShapeError, Tensor

# From this version on, a position counts if any input's does. In Keras 2 it counts if all do.
_SKIPS_MASKED = (3, 4)


def _merged_mask(builder: Builder, layer: BoundLayer, inputs: Sequence[Tensor], y: Tensor) -> Tensor:
    masks = [x.mask for x in inputs if x.mask is not None]
    skips = layer.since(*_SKIPS_MASKED)
    if not masks or not reads_lists_of_masks(layer) or (skips and len(masks) < len(inputs)):
        return y.masked_by(None)
    mask = combined(builder, np.logical_or if skips else np.logical_and, masks)
    return y.masked_by(builder.broadcast(mask, (*y.shape[:-1], 1)))


def _pair(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    if len(inputs) != 2:
        raise InputError(f"it takes 2 inputs, not {len(inputs)}")
    return inputs[0], inputs[1]


@layer_kind("Add", "Average")
def add(builder: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    total = builder.add(*inputs)
    y = total if layer.kind == "Add" else builder.scale(total, 1 / len(inputs))
    return _merged_mask(builder, layer, inputs, y)


@layer_kind("Subtract")
def subtract(builder: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    return _merged_mask(builder, layer, inputs, builder.subtract(*_pair(inputs)))


@layer_kind("Multiply")
def multiply(builder: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    if not layer.since(*_SKIPS_MASKED):
        return _merged_mask(builder, layer, inputs, reduce(builder.multiply, inputs))
    # A masked factor counts as 1, and a product of masked factors alone as 0.
    factors = [x if x.mask is None else where(builder, x.mask, x, builder.constant(1.0)) for x in inputs]
    product = _merged_mask(builder, layer, inputs, reduce(builder.multiply, factors))
    return (
        product if product.mask is None else builder.multiply(product, product.mask).masked_by(product.mask)
    )


@layer_kind("Maximum", "Minimum")
def extreme(builder: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    def of_two(left: Tensor, right: Tensor) -> Tensor:
        first, second = left, right
        if layer.since(*_SKIPS_MASKED):  # a masked entry gives way to the other one
            second = right if right.mask is None else where(builder, right.mask, right, left)
            first = left if left.mask is None else where(builder, left.mask, left, second)
        chosen = largest_of(builder, [first, second], negated=layer.kind == "Minimum")
        return _merged_mask(builder, layer, [left, right], chosen)

    return reduce(of_two, inputs)


def largest_of(builder: Builder, inputs: Sequence[Tensor], negated: bool) -> Tensor:
    """Return the elementwise maximum or, if negated, minimum. The first of equals wins, as in TensorFlow."""
    shape = builder.add(*inputs).shape  # the sum itself is never run, since nothing reads it
    stacked = stack(builder, [builder.broadcast(x, shape or (1,)) for x in inputs])
    if negated:
        return builder.reshape(builder.scale(builder.max(builder.scale(stacked, -1.0), 0), -1.0), shape)
    return builder.reshape(builder.max(stacked, 0), shape)


@layer_kind("Concatenate", options={"axis": integer(-1)})
def concatenate(builder: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    axis = axis_of(layer["axis"], len(inputs[0].shape))
    joined = builder.concatenate(inputs, axis)
    if all(x.mask is None for x in inputs) or not reads_lists_of_masks(layer):
        return joined
    masks = [x.mask or builder.constant(np.ones((*x.shape[:-1], 1))) for x in inputs]
    if axis < len(joined.shape) - 1:
        return joined.masked_by(builder.concatenate(masks, axis))
    either = layer.since(*_SKIPS_MASKED)
    return joined.masked_by(combined(builder, np.logical_or if either else np.logical_and, masks))


@layer_kind("Dot", options={"axes": integers(REQUIRED), "normalize": flag(False)})
def dot(builder: Builder, layer: BoundLayer, inputs: list[Tensor]) -> Tensor:
    operands, terms = [], []
    for x, keras_axis, letters in zip(
        _pair(inputs), layer.per_axis("axes", 2), (ascii_lowercase, ascii_uppercase), strict=True
    ):
        axis = axis_of(keras_axis, len(x.shape))
        shortest = 1e-7 if layer.since(3) else 1e-6
        operands.append(unit_length(builder, x, [axis], shortest) if layer["normalize"] else x)
        terms.append(letters[:axis] + "z" + letters[axis + 1 : len(x.shape)])
    if terms == ["z", "z"]:
        if operands[0].shape != operands[1].shape:
            raise ShapeError(f"shapes {operands[0].shape} and {operands[1].shape} cannot be multiplied")
        return builder.sum(builder.multiply(*operands), [0])
    return builder.contract(f"{terms[0]},{terms[1]}->{''.join(terms).replace('z', '')}", *operands)
