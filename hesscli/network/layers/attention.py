"""Attention. Scores have the keys along their last axis, and masks say which keys a query may see."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.network.activations import TANH
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.masks import (
    MASKED_SCORE,
    EmptyRows,
    combined,
    masked_softmax,
    reads_lists_of_masks,
)
from hesscli.network.layers.options import choice, flag
from hesscli.network.layers.registry import BoundLayer, Options, layer_kind
from hesscli.network.layers.tensors import (
    require_rank,
    scale_and_shift,
    with_axis,
    without_axes,
)

Mask = Tensor | Array  # an array is the same for every sample


def attention_shares(graph: Builder, scores: Tensor, masks: Sequence[Mask], empty_rows: EmptyRows) -> Tensor:
    """The softmax over the keys that every mask allows."""
    if not masks:
        return graph.softmax(scores)
    for mask in masks:
        if len(mask.shape) > len(scores.shape) or any(
            size not in (1, full) for size, full in zip(mask.shape[::-1], scores.shape[::-1], strict=False)
        ):
            raise ShapeError(f"a mask of shape {mask.shape} does not suit scores of shape {scores.shape}")
    constants = [mask for mask in masks if not isinstance(mask, Tensor)]
    if len(constants) == len(masks):
        allowed = np.atleast_1d(reduce(np.logical_and, constants))
        if allowed.any(-1).all():
            return graph.softmax(graph.scale(scores, offset=MASKED_SCORE * ~allowed))
    tensors = [mask if isinstance(mask, Tensor) else graph.constant(mask) for mask in masks]
    return masked_softmax(graph, scores, combined(graph, np.logical_and, tensors), empty_rows)


def key_masks(graph: Builder, x: Tensor) -> list[Mask]:
    return [] if x.mask is None else [graph.reshape(x.mask, (1, x.shape[0]))]


def key_lag(scores: Tensor) -> Array:
    """(queries, keys): how far each key lies before each query."""
    queries, keys = scores.shape[-2:]
    return np.subtract.outer(np.arange(queries, dtype=np.int32), np.arange(keys, dtype=np.int32))


def _score_weights(options: Options) -> list[str]:
    concat = options.get("score_mode") == "concat"
    return ["scale"] * options["use_scale"] + ["concat_score_weight"] * concat


@layer_kind(
    "Attention",
    weights=_score_weights,
    ignored=("dropout", "seed"),
    differs_in_training=True,
    options={"use_scale": flag(False), "score_mode": choice("dot", "concat"), "causal": flag(False)},
)
@layer_kind(
    "AdditiveAttention",
    weights=_score_weights,
    ignored=("dropout", "seed"),
    differs_in_training=True,
    options={"use_scale": flag(True), "causal": flag(False)},
)
def attention(
    graph: Builder,
    layer: BoundLayer,
    inputs: list[Tensor],
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[Tensor]:
    if len(inputs) not in (2, 3):
        raise InputError(f"it takes a query, a value and perhaps a key, not {len(inputs)} inputs")
    query, value, key = inputs[0], inputs[1], inputs[-1]
    if len(query.shape) == 1:
        raise UnsupportedError("given rows without steps, it attends across the samples of a batch")
    for x in inputs:
        require_rank(x, 2)
    scores = _scores(graph, layer, query, key)
    masks = key_masks(graph, value) + ([key_lag(scores) >= 0] if use_causal_mask or layer["causal"] else [])
    shares = attention_shares(graph, scores, masks, "zero" if layer.since(3, 16) else "unmasked")
    output = graph.contract("qk,kd->qd", shares, value)
    if query.mask is not None:
        output = graph.multiply(output, query.mask).masked_by(
            query.mask if reads_lists_of_masks(layer) else None
        )
    return [output, shares] if return_attention_scores else [output]


def _scores(graph: Builder, layer: BoundLayer, query: Tensor, key: Tensor) -> Tensor:
    """q . k, or a weighted sum of tanh(q + k) over the channels: (queries, keys)."""

    def times(name: str, x: Tensor) -> Tensor:
        return scale_and_shift(graph, x, [], layer.weight(name)) if name in layer.positions else x

    if layer.options.get("score_mode") == "dot":
        return times("scale", graph.contract("qd,kd->qk", query, key))
    pairs = graph.add(with_axis(graph, query, 1), key)
    if layer.kind == "Attention":
        total = times("concat_score_weight", graph.sum(graph.apply(TANH, times("scale", pairs)), [2]))
    elif layer["use_scale"]:
        scale = layer.weight("scale", pairs.shape[-1])
        total = graph.affine(graph.weights(scale[:, None]), graph.apply(TANH, pairs))
    else:
        total = graph.sum(graph.apply(TANH, pairs), [2])
    return without_axes(graph, total, [2])
