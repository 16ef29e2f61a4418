"""The size s_i of the input that each weight multiplies.

H_ij / (s_i s_j) does not change when an input column is rescaled and its weights are rescaled to match. It is
congruent to H, so its eigenvalues have the same signs. Whatever must be told from round-off is judged there.
"""

from typing import TYPE_CHECKING

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.network.graph import Graph
from hesscli.network.ops.linear import Concatenate
from hesscli.network.ops.weights import Affine

if TYPE_CHECKING:
    from hesscli.engine.objective import Objective

_RANGE = (1e-100, 1e100)  # keeps s_i s_j within a float


def input_scales(objective: "Objective") -> Array:
    """Return s, (W,): the root mean square of each weight's input, over its values that are not zero.

    It is 1 for a bias, an embedding and an input that is all zero. Two floors keep a small input from
    inflating a row whose entries do not shrink with it:

    - A hidden unit's is at least 1, since the term R(z) d stays as z vanishes.
    - A penalty's curvature is added to s^2, over the loss's total weight (1 for a mean).
    """
    shard = objective.shard
    squares, counts = objective.total(_squares_and_counts)
    squares = np.divide(squares, counts, out=np.ones(objective.size), where=squares > 0)
    hidden = _reads_hidden_unit(shard.graph, objective.size)
    loss_weight = len(objective.data) * sum(abs(term.scale) for term in shard.terms) or 1.0
    squares = np.maximum(squares + objective.network.penalty.curvature / loss_weight, hidden)
    return np.sqrt(squares).clip(*_RANGE)


def _squares_and_counts(shard: Shard) -> Array:
    """Return (2, W): the sum of z^2, and the count of z that are not zero."""
    graph = shard.graph
    uses = {step: use for step in sorted(graph.use_steps) if isinstance(use := graph.use(step), Affine)}

    def of_chunk(chunk: Chunk) -> Array:
        sums = np.zeros((2, shard.weights.size))
        for step, use in uses.items():
            by_row = np.zeros((2, use.rows, use.groups, 1))
            for span, z in zip(use.spans, map(use.flat, chunk.trace.sites[step].inputs), strict=True):
                both = np.array([np.einsum("cm,cm->c", z, z), np.count_nonzero(z, axis=1)])
                by_row[:, span] = both.reshape(2, -1, use.groups, 1)
            graph.matrices[use.matrix].add_into(sums, by_row.repeat(use.units, axis=-1))
        return sums

    return shard.sum(of_chunk, "Input scales", keep=True)


def _reads_hidden_unit(graph: Graph, size: int) -> Array:
    """Return (W,): 1 where a weight's input depends on other weights, and 0 where it is data."""
    varying, hidden = graph.downstream(graph.use_steps), np.zeros(size)

    def channels(index: int) -> Array:
        node = graph.nodes[index]
        if isinstance(node.op, Concatenate) and node.op.axis == -len(node.shape) - 1:
            return np.concatenate([channels(source) for source in node.inputs])
        return np.full(node.shape[0], index in varying)

    for step in graph.use_steps:
        if isinstance(use := graph.use(step), Affine):
            by_row = np.zeros((use.rows, use.groups, 1))
            for span, source in zip(use.spans, graph.nodes[step].inputs, strict=True):
                by_row[span] = channels(source).reshape(-1, use.groups, 1)
            graph.matrices[use.matrix].add_into(hidden, by_row.repeat(use.units, axis=-1))
    return hidden.clip(max=1)
