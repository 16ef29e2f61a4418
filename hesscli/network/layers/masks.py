"""Masks: ones where a position counts, of shape (*leading axes, 1), carried on a tensor as Keras does."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.options import number
from hesscli.network.layers.registry import BoundLayer, layer_kind

# What a softmax gives where every entry is masked: the softmax without the mask, equal shares, or zeros.
EmptyRows = Literal["unmasked", "uniform", "zero"]
MASKED_SCORE = -1e9  # Keras's


@layer_kind("Masking", positionwise=True, options={"mask_value": number(0.0)})
def masking(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    value = layer["mask_value"]
    mask = any_along(graph, graph.fixed(lambda v: differs(v, value), x), [-1])
    return graph.multiply(x, mask).masked_by(mask)


def differs(a: ArrayLike, b: ArrayLike) -> Array:
    """In float32, as Keras compares, so that data in either precision can equal a mask value of -0.1."""
    return np.asarray(a, np.float32) != np.asarray(b, np.float32)


def any_along(graph: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """For x of ones and zeros. The axes are kept, with size 1."""
    return graph.fixed(lambda count: count > 0, graph.sum(x, axes))


def combined(graph: Builder, operation: np.ufunc, masks: Sequence[Tensor]) -> Tensor:
    """The logical and, or the logical or, of some masks."""
    distinct = list({mask.node: mask for mask in masks}.values())
    return distinct[0] if len(distinct) == 1 else graph.fixed(lambda *m: reduce(operation, m), *distinct)


def with_given_mask(graph: Builder, x: Tensor, mask: Tensor | None) -> Tensor:
    """x under a mask that its call was given, which has Keras's shape: that of x less the last axis."""
    if mask is None:
        return x
    if mask.shape not in (x.shape[:-1], (*x.shape[:-1], 1)):
        raise ShapeError(f"a mask of shape {mask.shape} does not suit an input of shape {x.shape}")
    return x.masked_by(graph.fixed(lambda m: m != 0, graph.reshape(mask, (*x.shape[:-1], 1))))


def passes_masks_on(layer: BoundLayer) -> bool:
    """From 3.16 on, Keras's recurrent layers and TimeDistributed read a mask but return none."""
    return not layer.since(3, 16)


def reads_lists_of_masks(layer: BoundLayer) -> bool:
    """Before 3.4, Keras 3 returns no mask from a layer whose input is a list."""
    return layer.since(3, 4) or not layer.since(3)


def masked_softmax(graph: Builder, scores: Tensor, allowed: Tensor, empty_rows: EmptyRows) -> Tensor:
    """The softmax along the last axis, over the allowed entries."""
    allowed = graph.broadcast(allowed, (*allowed.shape[:-1], scores.shape[-1]))
    live = any_along(graph, allowed, [-1])
    if empty_rows == "uniform":
        scores = graph.multiply(scores, live)
    # Lowering a whole row would change nothing but cost it nine digits.
    lowered = graph.fixed(lambda entry, row: MASKED_SCORE * (row - entry), allowed, live)
    shares = graph.softmax(graph.add(scores, graph.broadcast(lowered, scores.shape)))
    return graph.multiply(shares, live) if empty_rows == "zero" else shares
