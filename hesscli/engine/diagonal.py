"""The exact diagonal of dense layers at any size (Bishop 5.79): H[(i, j), (i, j)] = sum_n z_i^2 D_j.

D_j = d2E/da_j^2 is a quadratic form in the tangents due to unit j, so it needs no backward pass:

    D_j = R_j(a)^T M R_j(a)  +  sum over curved ops of  R_j(x)^T (their curvature) R_j(x)

Where the loss reads few values, its term comes for all the units at once from two backward passes for each.
"""

from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from hesscli.arrays import Array, matching, on_host, tiles
from hesscli.engine.channelwise import ChannelwisePrefix, channelwise_prefix
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.optimised.replay import fast_shard
from hesscli.engine.passes import pull_back, push_forward
from hesscli.engine.quadratic_forms import curved_terms


def exact_diagonal(objective: Objective) -> tuple[Array, Array]:
    """Return the diagonal (W,), and a mask of the known entries: those of weights used once a sample.

    The other entries hold only the weight penalty's share.
    """
    diagonal = objective.total(_of_dense_layers) + objective.network.penalty.curvature
    require_finite(diagonal, "Hessian")
    return diagonal, used_once(objective)


def used_once(objective: Objective) -> Array:
    """Return a mask (W,) of the weights that only a plain dense layer uses, or nothing does."""
    graph, mask = objective.shard.graph, np.ones(objective.size, bool)
    for matrix in graph.uses.keys() - set(graph.dense_matrices()):
        positions = graph.positions[matrix]
        mask[positions[positions >= 0]] = False
    return mask


def _of_dense_layers(shard: Shard) -> Array:
    uses = shard.graph.dense_steps()
    if not uses:
        return np.zeros(shard.weights.size)
    fast = fast_shard(
        shard.varied(replace(shard.compute, dtype=np.float64), shard.linearised), by_sample=True
    )
    prefixes = [channelwise_prefix(fast, use) for use in uses]
    scored = [term.node for term in shard.terms]
    outputs = sum(map(shard.graph.size, scored))
    wide = frozenset(p.use for p in prefixes if p.units > 2 * outputs and p.next_linear not in scored)
    work = partial(_diagonal, shard.weights.size, prefixes, wide)
    return on_host(fast.sum_rows(lambda rows: work(fast.whole_chunk(rows)), "Diagonal"))


def _diagonal(size: int, prefixes: list[ChannelwisePrefix], wide: frozenset[int], chunk: Chunk) -> Array:
    graph, diagonal = chunk.trace.graph, np.zeros(size, like=chunk.terms[0].prediction)
    chunk.find_cotangents(frozenset(prefix.use for prefix in prefixes))
    from_outputs = _loss_terms_backward(chunk, wide)
    for prefix in prefixes:
        use = graph.use(prefix.use)
        second = _forward_terms(chunk, prefix, prefix.use not in wide)
        second += from_outputs.get(prefix.use, 0)
        squares = [np.square(z) for z in chunk.trace.states[prefix.use].inputs]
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


def _forward_terms(chunk: Chunk, prefix: ChannelwisePrefix, with_loss: bool) -> Array:
    """Return D as (units, N), from the curved ops, and from the loss if asked."""
    trace = chunk.trace
    graph, second = trace.graph, np.zeros((prefix.units, len(chunk)), like=trace.value(prefix.use))
    joint = prefix.unit_tangents(trace)
    if (curvature := prefix.curvature(trace, joint)) is not None:
        second += curvature.reshape(second.shape)

    start = prefix.entry
    after = sorted(graph.downstream(frozenset([start])) - {start})
    curved = [step for step in after if graph.op(step).curved and not chunk.linearised]
    if not with_loss:
        if not curved:
            return second
        after = [step for step in after if step < curved[-1]]
    count = chunk.compute.chunk_values // (len(chunk) * sum(map(graph.size, [start, *after])))
    for units in tiles(0, prefix.units, count):
        tangents = push_forward(trace, {start: prefix.separate(trace, joint[prefix.end], units)}, after)
        terms = chunk.loss_curvature(tangents) if with_loss else []
        for node, term in chain(terms, curved_terms(trace, tangents, curved)):
            flat = (len(term), -1, len(chunk))
            second[units] += np.einsum("tvn,tvn->tn", tangents[node].reshape(flat), term.reshape(flat))
    return second
