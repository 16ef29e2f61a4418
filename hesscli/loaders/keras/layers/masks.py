"""Masks: ones where a position counts, of shape (*leading axes, 1), carried on a tensor as Keras does."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Literal

import numpy as np

from hesscli.arrays import Array, in_float32
from hesscli.loaders.keras.layers.registry import BoundLayer, layer_kind
from hesscli.loaders.keras.options import flag, number
from hesscli.network.builder import Builder
from hesscli.network.compositions import nonzero
from hesscli.network.records import Layer
from hesscli.network.tensor import ShapeError, Tensor

# What a softmax gives where every entry is masked: the softmax without the mask, equal shares, or zeros.
EmptyRows = Literal["unmasked", "uniform", "zero"]
MASKED_SCORE = -1e9  # Keras's


@layer_kind("Masking", positionwise=True, options={"mask_value": number(0.0), "in_float64": flag(False)})
def masking(builder: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    value = np.float64(layer["mask_value"])
    if layer["in_float64"]:  # Keras 3 still rounds the value to float32, though not the rows
        differs = partial(np.not_equal, float(np.float32(value)) if layer.since(3) else value)
    else:
        differs = partial(in_float32, np.not_equal, value)
    mask = any_along(builder, builder.fixed(differs, x), [-1])
    return builder.multiply(x, mask).masked_by(mask)


def makes_mask(layer: Layer) -> bool:
    return layer.kind == "Masking" or bool(layer.options.get("mask_zero"))


def any_along(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return 1 where any of the ones and zeros along these axes is 1. The axes are kept, with size 1."""
    return nonzero(builder, builder.sum(x, axes))


def combined(builder: Builder, operation: np.ufunc, masks: Sequence[Tensor]) -> Tensor:
    """Return the logical and, or the logical or, of some masks."""
    return reduce(partial(builder.fixed, operation), dict.fromkeys(masks))


def with_given_mask(builder: Builder, x: Tensor, mask: Tensor | None) -> Tensor:
    """Return x under a mask that its call was given, in Keras's shape: that of x less the last axis."""
    if mask is None:
        return x
    if mask.shape not in (x.shape[:-1], (*x.shape[:-1], 1)):
        raise ShapeError(f"a mask of shape {mask.shape} does not suit an input of shape {x.shape}")
    return x.masked_by(nonzero(builder, builder.reshape(mask, (*x.shape[:-1], 1))))


def passes_masks_on(layer: BoundLayer) -> bool:
    """Return whether recurrent layers and TimeDistributed return their mask, as they did before 3.16."""
    return not layer.since(3, 16)


def reads_lists_of_masks(layer: BoundLayer) -> bool:
    """Return whether a layer whose input is a list returns a mask, as all but Keras 3.0 to 3.3 do."""
    return layer.since(3, 4) or not layer.since(3)


def masked_softmax(builder: Builder, scores: Tensor, allowed: Tensor, empty_rows: EmptyRows) -> Tensor:
    """Return the softmax along the last axis, over the allowed entries."""
    allowed = builder.broadcast(allowed, (*allowed.shape[:-1], scores.shape[-1]))
    live = any_along(builder, allowed, [-1])
    if empty_rows == "uniform":
        scores = builder.multiply(scores, live)
    # Lowering a whole row would change nothing but cost it nine digits.
    lowered = builder.fixed(_lowered_score, allowed, live)
    shares = builder.softmax(builder.add(scores, builder.broadcast(lowered, scores.shape)))
    return builder.multiply(shares, live) if empty_rows == "zero" else shares


def _lowered_score(allowed: Array, live: Array) -> Array:
    return MASKED_SCORE * (live - allowed)
