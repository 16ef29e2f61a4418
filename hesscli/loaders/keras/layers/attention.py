"""Attention. Scores have the keys along their last axis, and masks say which keys a query may see."""

from collections.abc import Sequence
from functools import reduce
from math import prod, sqrt
from typing import Any

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.layers.activation import empty_rows_of
from hesscli.loaders.keras.layers.axes import (
    as_array,
    as_constant,
    axis_of,
    require_added_in_place,
    require_rank,
)
from hesscli.loaders.keras.layers.masks import (
    MASKED_SCORE,
    EmptyRows,
    combined,
    masked_softmax,
    reads_lists_of_masks,
    with_given_mask,
)
from hesscli.loaders.keras.layers.registry import BoundLayer, Options, layer_kind
from hesscli.loaders.keras.options import SIZE, choice, flag, integers, listed, number
from hesscli.network.activations import SIGMOID, TANH
from hesscli.network.builder import Builder
from hesscli.network.compositions import nonzero, scale_and_shift, scatter_last, sizes_along, with_axis
from hesscli.network.tensor import ShapeError, Tensor

Mask = Tensor | Array  # an array is the same for every sample


def attention_shares(
    builder: Builder, scores: Tensor, masks: Sequence[Mask], empty_rows: EmptyRows
) -> Tensor:
    """Return the softmax over the keys that every mask allows."""
    if not masks:
        return builder.softmax(scores)
    for mask in masks:
        if len(mask.shape) > len(scores.shape) or any(
            size not in (1, full) for size, full in zip(mask.shape[::-1], scores.shape[::-1], strict=False)
        ):
            raise ShapeError(f"a mask of shape {mask.shape} does not suit scores of shape {scores.shape}")
    constants = [mask for mask in masks if not isinstance(mask, Tensor)]
    if len(constants) == len(masks):
        allowed = np.atleast_1d(reduce(np.logical_and, constants))
        if allowed.any(-1).all():
            return builder.softmax(builder.scale(scores, offset=MASKED_SCORE * ~allowed))
    tensors = [mask if isinstance(mask, Tensor) else builder.constant(mask) for mask in masks]
    return masked_softmax(builder, scores, combined(builder, np.logical_and, tensors), empty_rows)


def key_masks(builder: Builder, x: Tensor) -> list[Mask]:
    return [] if x.mask is None else [builder.reshape(x.mask, (1, x.shape[0]))]


def key_lag(scores: Tensor) -> Array:
    """Return how far each key lies before each query: (queries, keys)."""
    queries, keys = scores.shape[-2:]
    return np.subtract.outer(np.arange(queries, dtype=np.int32), np.arange(keys, dtype=np.int32))


def _score_weights(options: Options) -> list[str]:
    present = {"scale": options["use_scale"], "concat_score_weight": options.get("score_mode") == "concat"}
    return [name for name, is_present in present.items() if is_present]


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
    builder: Builder,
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
    scores = _scores(builder, layer, query, key)
    masks = key_masks(builder, value) + ([key_lag(scores) >= 0] if use_causal_mask or layer["causal"] else [])
    shares = attention_shares(builder, scores, masks, "zero" if layer.since(3, 16) else "unmasked")
    output = builder.contract("qk,kd->qd", shares, value)
    if query.mask is not None:
        output = builder.multiply(output, query.mask).masked_by(
            query.mask if reads_lists_of_masks(layer) else None
        )
    return [output, shares] if return_attention_scores else [output]


def _scores(builder: Builder, layer: BoundLayer, query: Tensor, key: Tensor) -> Tensor:
    """Return q . k, or a weighted sum of tanh(q + k) over the channels: (queries, keys)."""

    def times(name: str, x: Tensor) -> Tensor:
        return scale_and_shift(builder, x, [], layer.weight(name)) if name in layer.positions else x

    if layer.options.get("score_mode") == "dot":
        return times("scale", builder.contract("qd,kd->qk", query, key))
    pairs = builder.add(with_axis(builder, query, 1), key)
    if layer.kind == "Attention":
        total = times("concat_score_weight", builder.sum(builder.apply(TANH, times("scale", pairs)), [2]))
    elif layer["use_scale"]:
        scale = layer.weight("scale", pairs.shape[-1])
        total = builder.affine(builder.weights(scale[:, None]), builder.apply(TANH, pairs))
    else:
        total = builder.sum(builder.apply(TANH, pairs), [2])
    return builder.reshape(total, total.shape[:2])


def _projection_names(options: Options) -> list[str]:
    parts = ("query", "key", *(["gate"] if options["use_gate"] else []), "value", "attention_output")
    arrays = ("kernel", "bias") if options["use_bias"] else ("kernel",)
    return [f"{part}/{array}" for part in parts for array in arrays]


def _project(builder: Builder, part: BoundLayer, x: Tensor, old: Shape, *new: int | None) -> Tensor:
    """Return (..., *new) from (..., prod(old)), through a kernel of (*old, *new)."""
    kernel = part.weight("kernel", *old, *new)
    made = kernel.shape[len(old) :]
    weights = builder.weights(kernel.reshape(x.shape[-1], -1), bias=part.bias(*made))
    y = builder.reshape(builder.affine(weights, x), (*x.shape[:-1], *made))
    if part["adds_by_size"] and part.since(3, 9) and weights.has_bias:
        require_added_in_place(made, y)
    return y


@layer_kind(
    "MultiHeadAttention",
    weights=_projection_names,
    ignored=("seed", "flash_attention", "output_shape", "query_shape", "key_shape", "value_shape"),
    differs_in_training=True,
    options={
        "num_heads": SIZE,
        "key_dim": SIZE,
        "value_dim": SIZE,
        "use_bias": flag(True),
        "use_gate": flag(False),
        "adds_by_size": flag(False),
        "attention_axes": integers(),
        "sliding_window": SIZE,
        "dropout": number(0.0),  # it picks Keras 3's code path, and so what a fully masked query gets
    },
)
def multi_head_attention(
    builder: Builder,
    layer: BoundLayer,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    query_mask: Tensor | None = None,
    value_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[Tensor]:
    if layer.since(3, 8):  # Keras replaces it by the query's own
        query_mask = None
    key = with_given_mask(builder, key or value.masked_by(None), key_mask)
    attended = with_given_mask(builder, query, query_mask), key, with_given_mask(builder, value, value_mask)
    is_fused = layer.since(3, 7) and not (layer["dropout"] > 0 or return_attention_scores)
    axes = _attended_axes(layer, is_fused, *attended)
    queries, keys, values = (_as_sequences(builder, x, axes) for x in attended)

    def project(name: str, x: Tensor, *new: int | None) -> Tensor:
        return _project(builder, layer.within(name), x, x.shape[-1:], *new)

    q = project("query", queries, layer["num_heads"], layer["key_dim"])
    heads, size = q.shape[-2:]
    k = project("key", keys, heads, size)
    v = project("value", values, heads, layer["value_dim"])
    b = "b" * (len(queries.shape) - 2)
    scores = builder.contract(f"{b}qhd,{b}khd->{b}hqk", builder.scale(q, 1 / sqrt(size)), k)

    masks = _attention_masks(builder, layer, attended, scores, attention_mask, use_causal_mask)
    shares = attention_shares(builder, scores, masks, "uniform" if is_fused else empty_rows_of(layer))
    context = builder.fold(builder.contract(f"{b}hqk,{b}khd->h{b}qd", shares, v))
    if layer["use_gate"]:
        gate = builder.apply(SIGMOID, project("gate", queries, *v.shape[-2:]))
        context = builder.multiply(context, builder.reshape(gate, context.shape))

    shape = (*query.shape[:-1], context.shape[-1])
    context = scatter_last(builder, context, [*axes, len(shape) - 1], shape)
    back = layer.within("attention_output")
    output_rank = max(back.positions["kernel"].ndim - 2, 1)
    output = _project(builder, back, context, v.shape[-2:], *[None] * output_rank)
    output = output.masked_by(query.mask if len(output.shape) == len(query.shape) else None)
    if not return_attention_scores:
        return [output]
    apart = sizes_along(query, _other_axes(query, axes))
    shares = builder.reshape(shares, (*apart, heads, *sizes_along(query, axes), *sizes_along(key, axes)))
    # Keras leaves the softmax's mask on them. It has an axis too many, so whatever would obey it refuses.
    return [output, shares.masked_by(nonzero(builder, shares) if masks else None)]


def _attended_axes(layer: BoundLayer, is_fused: bool, query: Tensor, key: Tensor, value: Tensor) -> list[int]:
    rank = len(query.shape)
    if rank < 2 or len(key.shape) != rank or key.shape[:-1] != value.shape[:-1]:
        raise ShapeError(f"it cannot attend from {query.shape} to keys {key.shape} and values {value.shape}")
    if layer["attention_axes"] is None:
        return list(range(rank - 1))
    given = listed(layer["attention_axes"])
    # Before 3.12, Keras counts a negative axis on the projections, whose last two are the heads and their
    # size. Later versions save no negative axis, so the bound may be 3.15, which native files default to.
    if not layer.since(3, 15) and min(given, default=0) < 0:
        if is_fused and rank == 2:  # that path never reads the axes
            return [0]
        if max(axis for axis in given if axis < 0) >= -2:
            raise UnsupportedError(
                f"its attention_axes {given} make this version of Keras attend across the heads, which"
                " hesscli does not reproduce; was a positive axis meant?"
            )
        given = [axis + (axis < 0) for axis in given]
    axes = [axis_of(axis, rank) for axis in given]
    if not axes or rank - 1 in axes or len(set(axes)) < len(axes):
        raise InputError("its attention_axes must be among the axes between the samples and the channels")
    return axes


def _other_axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(x.shape) - 1) if axis not in axes]


def _as_sequences(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return x as (attended, C), or as (others, attended, C) if some axes are not attended over."""
    others = _other_axes(x, axes)
    lead = (prod(sizes_along(x, others)),) if others else ()
    moved = builder.transpose(x, [*others, *axes, len(x.shape) - 1])
    return builder.reshape(moved, (*lead, prod(sizes_along(x, axes)), x.shape[-1]))


def _attention_masks(
    builder: Builder, layer: BoundLayer, attended: Sequence[Tensor], scores: Tensor, given: Any, causal: bool
) -> list[Mask]:
    query, key, value = attended
    masks: list[Mask] = [] if query.mask is None else [query.mask]
    if len(query.shape) > 2:
        if causal or given is not None or layer["sliding_window"] or any(x.mask for x in attended):
            raise UnsupportedError("hesscli reads attention masks only for inputs of (steps, channels)")
        return []
    masks += key_masks(builder, key) + key_masks(builder, value)
    if causal:
        masks.append(key_lag(scores) >= 0)
    if layer["sliding_window"]:
        masks.append(np.abs(key_lag(scores)) < layer["sliding_window"])
    if isinstance(given, Tensor):
        masks.append(nonzero(builder, given))
    elif given is not None:  # (queries, keys), after a batch axis if it has three axes or more
        masks.append(as_constant(given, 3 if np.ndim(as_array(given)) == 4 else 2) != 0)
    return masks
