"""The size s_i of the input that each weight multiplies.

H_ij / (s_i s_j) does not change when an input column is rescaled and its weights are rescaled to match. It is
congruent to H, so its eigenvalues have the same signs. Whatever must be told from round-off is judged there.
"""

from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.passes import pull_back
from hesscli.engine.terms import row_weights
from hesscli.network.graph import Graph
from hesscli.network.ops.linear import Concatenate
from hesscli.network.ops.weights import Affine

if TYPE_CHECKING:
    from hesscli.engine.objective import Objective

_RANGE = (1e-100, 1e100)  # keeps s_i s_j within a float
# A scale need only be right to a small factor. These take about a tenth of a second.
_ENOUGH_VALUES, _MIN_ROWS = 1 << 24, 8
_USUAL_GAIN = 100  # of a unit's curvature over the loss's own. Networks with targets near 1 stay within it.


def input_scales(objective: "Objective") -> Array:
    """Return s, (W,): the root mean square of each weight's input, over its values that are not zero.

    Rows count by their sample weights. It is 1 for a bias, an embedding and an input that is all zero. It is
    then only ever raised, so that no round-off is inflated:

    - A hidden unit's is at least 1, since the term R(z) d stays as z vanishes.
    - A unit that the outputs magnify, as they do raw targets, has its unusual gain multiplied in.
    - A penalty's curvature is added to s^2, over the loss's total weight (1 for a mean).
    """
    shard = objective.shard
    rng = np.random.default_rng(0)
    probes = [rng.standard_normal((*shard.graph.nodes[term.node].shape, 1)) for term in shard.terms]
    squares, counts, gains = objective.total(_sums_on_enough_rows, probes)
    loss_weight = sum(abs(term.scale) * term.total for term in shard.terms) or 1.0
    with np.errstate(over="ignore"):
        squares = np.divide(squares, counts, out=np.ones(objective.size), where=squares > 0)
        squares = np.maximum(squares, _reads_hidden_unit(shard.graph, objective.size))
        squares *= np.fmax(np.abs(gains) / (_USUAL_GAIN * loss_weight), 1)
        return np.sqrt(squares + objective.network.penalty.curvature / loss_weight).clip(*_RANGE)


def _sums_on_enough_rows(shard: Shard, probes: list[Array]) -> Array:
    """Return `_sums` as if on all the rows. Where each has many positions, some stand for all."""
    shard = replace(shard, graph=shard.graph.sharing_once)
    graph, rows = shard.graph, len(shard.data)
    positions = max((prod(graph.use(step).positions) for step in graph.use_steps), default=1)
    spacing = max(1, min(positions, rows // _MIN_ROWS, rows * graph.values_per_sample // _ENOUGH_VALUES))
    if spacing > 1 and not shard.data.sample_weights:
        shard = replace(shard, data=shard.data.take(slice(None, None, spacing)))
    return shard.sum(partial(_sums, shard.weights.size, probes), "Input scales") * (rows / len(shard.data))


def _sums(size: int, probes: list[Array], chunk: Chunk) -> Array:
    """Return (3, W): the sum of z^2, the count of z that are not zero, and the gain of the weight's unit.

    The gain (J^T r)(J^T M r), for one normal r at the outputs, estimates the unit's Gauss-Newton curvature.
    """
    graph, weights = chunk.trace.graph, row_weights(chunk)
    sums, initial = np.zeros((3, size)), []
    uses = graph.use_steps - graph.shared_steps  # a weight that is made into a value counts as a bias
    for state, probe in zip(chunk.terms, probes, strict=True):
        if state.times_curvature is not None:
            probe = np.broadcast_to(probe, state.prediction.shape)
            initial.append((state.term.node, np.stack([probe, state.times_curvature(probe)])))
    gains = {
        step: np.einsum("cm,cm->c", *graph.use(step).flat(cotangents))
        for step, cotangents in pull_back(chunk.trace, initial, uses)
        if step in uses
    }
    for step in sorted(uses):
        use = graph.use(step)
        own = np.zeros((3, use.rows, use.groups, use.units))
        own[2] = gains[step].reshape(use.groups, use.units) if step in gains else 0
        if isinstance(use, Affine):
            for span, z in zip(use.spans, map(use.flat, chunk.trace.states[step].inputs), strict=True):
                own[:2, span] = _squares_and_counts(z, weights).reshape(2, -1, use.groups, 1)
        graph.matrices[use.matrix].add_into(sums, own)
    return sums


def _squares_and_counts(z: Array, weights: Array | None) -> Array:
    """Return (2, C) for z of shape (C, positions times N), and any weights (N,)."""
    if weights is None:
        return np.array([np.einsum("cm,cm->c", z, z), np.count_nonzero(z, axis=1)])
    z = z.reshape(len(z), -1, len(weights))
    return np.array([np.einsum("cpn,cpn->cn", z, z) @ weights, np.count_nonzero(z, axis=1) @ weights])


def _reads_hidden_unit(graph: Graph, size: int) -> Array:
    """Return (W,): 0 where a weight multiplies only data, and 1 where it reads a hidden unit or a one."""
    varying, hidden = graph.downstream(graph.use_steps), np.zeros(size)

    def channels(index: int) -> Array:
        node = graph.nodes[index]
        if isinstance(node.op, Concatenate) and node.op.axis == -len(node.shape) - 1:
            return np.concatenate([channels(source) for source in node.inputs])
        return np.full(node.shape[0], index in varying)

    for step in graph.use_steps:
        use = graph.use(step)
        by_row = np.ones((use.rows, use.groups, 1))
        if isinstance(use, Affine):
            for span, source in zip(use.spans, graph.nodes[step].inputs, strict=True):
                by_row[span] = channels(source).reshape(-1, use.groups, 1)
        graph.matrices[use.matrix].add_into(hidden, by_row.repeat(use.units, axis=-1))
    return hidden.clip(max=1)
