"""Embeddings, and the inputs that must therefore hold token ids."""

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.errors import InputError
from hesscli.network.builder import Builder, Tensor
from hesscli.network.graph import Graph
from hesscli.network.layers.options import SIZE, flag
from hesscli.network.layers.registry import BoundLayer, layer_kind
from hesscli.network.ops.base import Linear
from hesscli.network.ops.linear import Fold, Permute, Reshape, Slice, Transposed
from hesscli.network.ops.selection import Fixed

_MOVES = (Reshape, Fold, Permute, Slice)


class _TokenIds:
    """Passes on ids that the table has. Those computed from an input can be checked only here."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary

    def __call__(self, values: Array) -> Array:
        ids = np.trunc(values)
        if (unknown := ids[~((ids >= 0) & (ids < self.vocabulary))]).size:
            raise InputError(f"an embedding takes ids from 0 to {self.vocabulary - 1}, not {unknown[0]:g}")
        return ids


@layer_kind(
    "Embedding",
    weights=lambda _: ["embeddings"],
    ignored=("input_length", "sparse"),
    positionwise=True,
    options={"input_dim": SIZE, "output_dim": SIZE, "mask_zero": flag(False)},
)
def embedding(graph: Builder, layer: BoundLayer, x: Tensor) -> Tensor:
    table = layer.weight("embeddings", layer["input_dim"], layer["output_dim"])
    column = graph.fixed(_TokenIds(len(table)), graph.reshape(x, (*x.shape, 1)))
    vectors = graph.lookup(graph.weights(table), graph.reshape(column, x.shape))
    return vectors.masked_by(graph.fixed(lambda ids: ids != 0, column) if layer["mask_zero"] else None)


def vocabularies(graph: Graph) -> list[Indices | None]:
    """For each entry of each input, the size of the smallest table that looks it up, or else 0.

    An input without any ids has None. The walk goes back through the ops that only move values.
    """
    inverse_sizes: dict[int, Array] = {}  # 1 / size, so that the zeros of a transpose stand for no table
    for step in reversed(graph.steps):
        op, sources = graph.op(step), graph.nodes[step].inputs
        if isinstance(op, Fixed) and isinstance(op.function, _TokenIds):
            found = np.full((*graph.nodes[step].shape, 1), 1 / op.function.vocabulary)
        elif step not in inverse_sizes:
            continue
        elif isinstance(op, Linear) and _only_moves(op):
            found = op.apply_transpose(inverse_sizes.pop(step))
        elif isinstance(op, Fixed) and op.function is np.trunc:
            found = inverse_sizes.pop(step)
        else:
            continue
        inverse_sizes[sources[0]] = np.maximum(found, inverse_sizes.get(sources[0], 0))
    return [_sizes(inverse_sizes[node]) if node in inverse_sizes else None for node in graph.inputs]


def _only_moves(op: Linear) -> bool:
    return isinstance(op.op, Fold) if isinstance(op, Transposed) else isinstance(op, _MOVES)


def _sizes(inverses: Array) -> Indices:
    """From (channel, positions..., 1) to Keras's order of axes."""
    sizes = np.divide(1, inverses, out=np.zeros(inverses.shape), where=inverses > 0)
    return np.moveaxis(sizes[..., 0], 0, -1).round().astype(np.int64)
