"""Embeddings, and the inputs that must therefore hold token ids."""

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.network.builder import Builder, Tensor
from hesscli.network.graph import Graph
from hesscli.network.layers.options import SIZE, flag
from hesscli.network.layers.registry import BoundLayer, layer_kind
from hesscli.network.ops.base import Op
from hesscli.network.ops.linear import Fold, Permute, Reshape, Transposed
from hesscli.network.ops.selection import Fixed


class _TokenIds:
    """Passes on ids that the table has. Those cut or computed from an input can be checked only here."""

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


def vocabularies(graph: Graph) -> dict[int, int]:
    """By node: how many ids the smallest table has, of those that look up all of the node's values."""
    found: dict[int, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, Fixed) and isinstance(ids := node.op.function, _TokenIds):
            source = node.inputs[0]
            while _keeps_ids(graph.nodes[source].op):
                source = graph.nodes[source].inputs[0]
            found[source] = min(ids.vocabulary, found.get(source, ids.vocabulary))
    return found


def _keeps_ids(op: Op | None) -> bool:
    if isinstance(op, Transposed):
        return isinstance(op.op, Fold)
    return isinstance(op, Reshape | Fold | Permute) or (isinstance(op, Fixed) and op.function is np.trunc)
