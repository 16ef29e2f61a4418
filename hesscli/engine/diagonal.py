"""The exact diagonal of dense layers at any size (Bishop 5.79): H[(i, j), (i, j)] = sum_n z_i^2 D_j.

D_j = d2E/da_j^2 is a quadratic form in the tangents due to unit j, so it needs no backward pass:

    D_j = R_j(a)^T M R_j(a)  +  sum over curved ops of  R_j(x)^T (their curvature) R_j(x)

Where the loss reads few values, its term comes for all the units at once from two backward passes for each.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, matching, on_host, tiles
from hesscli.engine import cost
from hesscli.engine.channelwise import ChannelwisePrefix, channelwise_prefix
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.optimised.replay import fast_shard
from hesscli.engine.passes import pull_back, push_forward
from hesscli.engine.quadratic_forms import curved_terms


def exact_diagonal(objective: Objective, flops: float = np.inf) -> tuple[Array, Array]:
    """Return the diagonal (W,), and a mask of the known entries: those of weights used once a sample.

    The cheapest layers are taken, within `flops`. The other entries hold only the weight penalty's share.
    """
    matrices = objective.shard.graph.dense_matrices()
    if matrices and flops < np.inf:
        plans = _plans(objective.shard, matrices)
        costs = len(objective.data) * np.array([plan.cost for plan in plans], float)
        order = np.argsort(costs, kind="stable")
        matrices = [matrices[index] for index in sorted(order[costs[order].cumsum() <= flops])]
    diagonal = objective.total(_of_dense_layers, matrices) + objective.network.penalty.curvature
    require_finite(diagonal, "Hessian")
    return diagonal, known_weights(objective, matrices)


def known_weights(objective: Objective, matrices: Sequence[int]) -> Array:
    """Return a mask (W,) of the weights that only these matrices use, or none does."""
    graph, readers = objective.shard.graph, np.zeros(objective.size, np.float32)
    for matrix in graph.uses.keys() - set(matrices):
        use = graph.use(graph.uses[matrix][0])
        graph.matrices[matrix].add_into(readers, np.ones((use.rows, use.groups, use.units), np.float32))
    return readers == 0


class _LayerPlan(NamedTuple):
    """How one dense layer's D is found."""

    prefix: ChannelwisePrefix
    is_wide: bool  # then the loss's term comes from backward passes
    tangent_steps: list[int]  # after the prefix's entry, that each unit's own tangent goes through
    curved: list[int]
    cost: float  # for one row


def _plans(shard: Shard, matrices: Sequence[int]) -> list[_LayerPlan]:
    fast, scored = fast_shard(shard), [term.node for term in shard.terms]
    graph, outputs, plans = fast.graph, sum(map(shard.graph.size, scored)), []
    for matrix in matrices:
        prefix = channelwise_prefix(fast, shard.graph.uses[matrix][0])
        is_wide = prefix.units > 2 * outputs and prefix.next_linear not in scored
        after = sorted(graph.downstream(frozenset([prefix.entry])) - {prefix.entry})
        curved = [step for step in after if graph.op(step).curved and not shard.linearised]
        if is_wide:
            after = [step for step in after if step < max(curved, default=0)]
        flops = is_wide * 2 * outputs * cost.tangent_cost(graph, graph.downstream(frozenset([prefix.use])))
        if curved or not is_wide:
            flops += prefix.units * cost.tangent_cost(graph, after, [prefix.entry])
        plans.append(_LayerPlan(prefix, is_wide, after, curved, flops))
    return plans


def _of_dense_layers(shard: Shard, matrices: Sequence[int]) -> Array:
    if not matrices:
        return np.zeros(shard.weights.size)
    double = shard.varied(replace(shard.compute, dtype=np.float64), shard.linearised)
    fast = fast_shard(double)
    work = partial(_diagonal, shard.weights.size, _plans(double, matrices))
    return on_host(fast.sum_rows(lambda rows: work(fast.whole_chunk(rows)), "Diagonal"))


def _diagonal(size: int, plans: list[_LayerPlan], chunk: Chunk) -> Array:
    graph, diagonal = chunk.trace.graph, np.zeros(size, like=chunk.terms[0].prediction)
    chunk.find_cotangents(frozenset(plan.prefix.use for plan in plans))
    from_outputs = _loss_terms_backward(chunk, frozenset(plan.prefix.use for plan in plans if plan.is_wide))
    for plan in plans:
        use, second = graph.use(step := plan.prefix.use), _forward_terms(chunk, plan)
        second += from_outputs.get(step, 0)
        squares = [np.square(z) for z in chunk.trace.states[step].inputs]
        graph.matrices[use.matrix].add_into(diagonal, use.weight_gradient(squares, use.unflat(second)))
    return diagonal


def _loss_terms_backward(chunk: Chunk, uses: frozenset[int]) -> dict[int, Array]:
    """Return, by use, diag(J^T M J) = sum over outputs c of (J^T e_c)(J^T M e_c), as (units, N)."""
    found: dict[int, Array] = {}
    for state in chunk.terms if uses else ():
        if state.times_curvature is None:
            continue
        shape = state.prediction.shape
        for unit_vector in matching(np.eye(state.prediction.size // len(chunk)), state.prediction):
            picked = np.broadcast_to(unit_vector.reshape(*shape[:-1], 1), shape)
            both = np.stack([picked, state.times_curvature(picked)])
            for step, cotangent in pull_back(chunk.trace, [(state.term.node, both)], uses):
                if step in uses:
                    found[step] = found.get(step, 0) + (cotangent[0] * cotangent[1]).reshape(-1, len(chunk))
    return found


def _forward_terms(chunk: Chunk, plan: _LayerPlan) -> Array:
    """Return D as (units, N), from the curved ops, and from the loss unless the layer is wide."""
    trace, (prefix, is_wide, after, curved, _) = chunk.trace, plan
    graph, second = trace.graph, np.zeros((prefix.units, len(chunk)), like=trace.value(prefix.use))
    joint = prefix.unit_tangents(trace)
    if (curvature := prefix.curvature(trace, joint)) is not None:
        second += curvature.reshape(second.shape)

    if is_wide and not curved:
        return second
    start = prefix.entry
    count = chunk.compute.chunk_values // (len(chunk) * sum(map(graph.size, [start, *after])))
    for units in tiles(0, prefix.units, count):
        tangents = push_forward(trace, {start: prefix.separate(trace, joint[prefix.end], units)}, after)
        terms = [] if is_wide else chunk.loss_curvature(tangents)
        for node, term in chain(terms, curved_terms(trace, tangents, curved)):
            flat = (len(term), -1, len(chunk))
            second[units] += np.einsum("tvn,tvn->tn", tangents[node].reshape(flat), term.reshape(flat))
    return second
