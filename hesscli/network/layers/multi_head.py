"""MultiHeadAttention: projections into heads, attention within each, and a projection back."""

from collections.abc import Sequence
from math import prod, sqrt
from typing import Any

import numpy as np

from hesscli.arrays import Indices
from hesscli.errors import InputError, UnsupportedError
from hesscli.network.activations import SIGMOID
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.activation import empty_rows_of
from hesscli.network.layers.attention import Mask, attention_shares, key_lag, key_masks
from hesscli.network.layers.masks import (
    with_given_mask,
)
from hesscli.network.layers.options import SIZE, flag, integers, number
from hesscli.network.layers.registry import BoundLayer, Options, layer_kind
from hesscli.network.layers.tensors import (
    as_array,
    as_constant,
    axes_of,
    sizes_along,
)


def _projection_names(options: Options) -> list[str]:
    parts = ("query", "key", *(["gate"] if options["use_gate"] else []), "value", "attention_output")
    arrays = ("kernel", "bias") if options["use_bias"] else ("kernel",)
    return [f"{part}/{array}" for part in parts for array in arrays]


def _project(graph: Builder, part: BoundLayer, x: Tensor, *size: int | None) -> Tensor:
    """(..., C) to (..., heads, size)."""
    kernel = part.weight("kernel", x.shape[-1], *size)
    weights = graph.weights(kernel.reshape(len(kernel), -1), bias=part.bias(*kernel.shape[1:]))
    return graph.reshape(graph.affine(weights, x), (*x.shape[:-1], *kernel.shape[1:]))


def _project_back(graph: Builder, part: BoundLayer, x: Tensor, heads: int) -> Tensor:
    """(..., heads * size) to (..., *output shape)."""
    free = (None,) * max(part.positions["kernel"].ndim - 2, 1)
    kernel: Indices = part.weight("kernel", heads, x.shape[-1] // heads, *free)
    weights = graph.weights(kernel.reshape(x.shape[-1], -1), bias=part.bias(*kernel.shape[2:]))
    return graph.reshape(graph.affine(weights, x), (*x.shape[:-1], *kernel.shape[2:]))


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
        "attention_axes": integers(),
        "sliding_window": SIZE,
        "dropout": number(0.0),  # it picks Keras 3's code path, and so what a fully masked query gets
    },
)
def multi_head_attention(
    graph: Builder,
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
    key = with_given_mask(graph, key or value.masked_by(None), key_mask)
    attended = with_given_mask(graph, query, query_mask), key, with_given_mask(graph, value, value_mask)
    axes = _attended_axes(layer, *attended)
    queries, keys, values = (_as_sequences(graph, x, axes) for x in attended)

    q = _project(graph, layer.within("query"), queries, layer["num_heads"], layer["key_dim"])
    heads, size = q.shape[-2:]
    k = _project(graph, layer.within("key"), keys, heads, size)
    v = _project(graph, layer.within("value"), values, heads, layer["value_dim"])
    b = "b" * (len(queries.shape) - 2)
    scores = graph.contract(f"{b}qhd,{b}khd->{b}hqk", graph.scale(q, 1 / sqrt(size)), k)

    masks = _attention_masks(graph, layer, attended, scores, attention_mask, use_causal_mask)
    fused = layer.since(3, 7) and not (layer["dropout"] > 0 or return_attention_scores)
    shares = attention_shares(graph, scores, masks, "uniform" if fused else empty_rows_of(layer))
    mixed = graph.fold(graph.contract(f"{b}hqk,{b}khd->h{b}qd", shares, v), 1)
    if layer["use_gate"]:
        gate = graph.apply(SIGMOID, _project(graph, layer.within("gate"), queries, *v.shape[-2:]))
        mixed = graph.multiply(mixed, graph.reshape(gate, mixed.shape))

    mixed = _from_sequences(graph, mixed, query, axes)
    output = _project_back(graph, layer.within("attention_output"), mixed, heads)
    output = output.masked_by(query.mask if len(output.shape) == len(query.shape) else None)
    if not return_attention_scores:
        return [output]
    apart = sizes_along(query, _other_axes(query, axes))
    return [
        output,
        graph.reshape(shares, (*apart, heads, *sizes_along(query, axes), *sizes_along(key, axes))),
    ]


def _attended_axes(layer: BoundLayer, query: Tensor, key: Tensor, value: Tensor) -> list[int]:
    rank = len(query.shape)
    if rank < 2 or len(key.shape) != rank or key.shape[:-1] != value.shape[:-1]:
        raise ShapeError(f"it cannot attend from {query.shape} to keys {key.shape} and values {value.shape}")
    if layer["attention_axes"] is None:
        return list(range(rank - 1))
    axes = axes_of(layer["attention_axes"], rank)
    if not axes or rank - 1 in axes:
        raise InputError("its attention_axes must be among the axes between the samples and the channels")
    return axes


def _other_axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(x.shape) - 1) if axis not in axes]


def _as_sequences(graph: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """As (attended, C), or as (others, attended, C) if some axes are not attended over."""
    others = _other_axes(x, axes)
    lead = (prod(sizes_along(x, others)),) if others else ()
    moved = graph.transpose(x, [*others, *axes, len(x.shape) - 1])
    return graph.reshape(moved, (*lead, prod(sizes_along(x, axes)), x.shape[-1]))


def _from_sequences(graph: Builder, y: Tensor, like: Tensor, axes: Sequence[int]) -> Tensor:
    order = [*_other_axes(like, axes), *axes]
    split = graph.reshape(y, (*sizes_along(like, order), y.shape[-1]))
    return graph.transpose(split, [*map(order.index, range(len(order))), len(order)])


def _attention_masks(
    graph: Builder, layer: BoundLayer, attended: Sequence[Tensor], scores: Tensor, given: Any, causal: bool
) -> list[Mask]:
    query, key, value = attended
    masks: list[Mask] = [] if query.mask is None else [query.mask]
    if len(query.shape) > 2:
        if causal or given is not None or layer["sliding_window"] or any(x.mask for x in attended):
            raise UnsupportedError("hesscli reads attention masks only for inputs of (steps, channels)")
        return []
    masks += key_masks(graph, key) + key_masks(graph, value)
    if causal:
        masks.append(key_lag(scores) >= 0)
    if layer["sliding_window"]:
        masks.append(np.abs(key_lag(scores)) < layer["sliding_window"])
    if isinstance(given, Tensor):
        masks.append(graph.fixed(lambda m: m != 0, given))
    elif given is not None:  # (queries, keys), after a batch axis if it has three axes or more
        masks.append(as_constant(given, 3 if np.ndim(as_array(given)) == 4 else 2) != 0)
    return masks
