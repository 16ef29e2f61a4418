"""The exact diagonal of dense layers at any size (Bishop 5.79): H[(i, j), (i, j)] = sum_n z_i^2 D_j.

D_j = d2E/da_j^2 is a quadratic form in the tangents due to unit j, so it needs no backward pass:

    D_j = R_j(a)^T M R_j(a)  +  sum over curved ops of  R_j(x)^T (their curvature) R_j(x)

Where the loss reads few values, its term comes for all the units at once from two backward passes for each.
"""

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import CHUNK_VALUES, Chunk, Shard
from hesscli.engine.lead_in import LeadIn, lead_in
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.passes import pull_back, push_forward


def exact_diagonal(objective: Objective) -> tuple[Array, Array]:
    """The diagonal (W,), and a mask of the entries that are known: those of weights used once a sample.

    The other entries hold only the weight penalty's share.
    """
    graph = objective.shard.graph
    known = np.ones(objective.size, bool)
    for matrix in graph.uses.keys() - set(graph.dense_matrices()):
        known[graph.matrices[matrix].positions] = False
    diagonal = objective.total(_diagonal) + objective.network.penalty.curvature
    require_finite(diagonal, "Hessian")
    return diagonal, known


def _diagonal(shard: Shard) -> Array:
    graph = shard.graph
    lead_ins = [lead_in(shard, graph.uses[matrix][0]) for matrix in graph.dense_matrices()]
    outputs = sum(graph.size(term.node) for term in shard.terms)
    scored = {term.node for term in shard.terms}
    wide = frozenset(lead.use for lead in lead_ins if lead.units > 2 * outputs and lead.mixer not in scored)

    def of_chunk(chunk: Chunk) -> Array:
        diagonal = np.zeros(shard.weights.size)
        from_outputs = _loss_terms_backward(chunk, wide)
        for lead in lead_ins:
            use = graph.use(lead.use)
            second = _forward_terms(chunk, lead, lead.use not in wide)
            second += from_outputs.get(lead.use, 0)
            squares = [np.square(z) for z in chunk.trace.states[lead.use].inputs]
            graph.matrices[use.matrix].add_into(diagonal, use.weight_gradient(squares, use.unflat(second)))
        return diagonal

    return shard.sum(of_chunk, "Diagonal", keep=True)


def _loss_terms_backward(chunk: Chunk, uses: frozenset[int]) -> dict[int, Array]:
    """By use, diag(J^T M J) = sum over outputs c of (J^T e_c)(J^T M e_c), as (units, N)."""
    found: dict[int, Array] = {}
    for state in chunk.terms if uses else ():
        if state.times_curvature is None:
            continue
        shape = state.prediction.shape
        for unit_vector in np.eye(state.prediction.size // len(chunk)):
            picked = np.broadcast_to(unit_vector.reshape(*shape[:-1], 1), shape)
            both = np.stack([picked, state.times_curvature(picked)])
            for step, cotangent in pull_back(chunk.trace, [(state.term.node, both)], uses):
                if step in uses:
                    found[step] = found.get(step, 0) + (cotangent[0] * cotangent[1]).reshape(-1, len(chunk))
    return found


def _forward_terms(chunk: Chunk, lead: LeadIn, with_loss: bool) -> Array:
    """D as (units, N), from the curved ops, and from the loss if asked."""
    trace = chunk.differentiated
    graph, second = trace.graph, np.zeros((lead.units, len(chunk)))
    joint = lead.unit_tangents(trace)
    if (bend := lead.curvature(trace, joint)) is not None:
        second += bend.reshape(second.shape)

    start = lead.end if lead.mixer is None else lead.mixer
    after = sorted(graph.downstream(frozenset([start])) - {start})
    curved = [step for step in after if graph.op(step).curved and not chunk.linearised]
    if not with_loss:
        if not curved:
            return second
        after = [step for step in after if step < curved[-1]]
    count = max(1, CHUNK_VALUES // (len(chunk) * sum(map(graph.size, [start, *after]))))
    for first in range(0, lead.units, count):
        units = slice(first, first + count)
        tangents = push_forward(trace, lead.seeds(trace, joint[lead.end], units), after)
        terms: list[tuple[int, Array | None]] = [*chunk.loss_curvature(tangents)] if with_loss else []
        for step in curved:
            sources = graph.nodes[step].inputs
            incoming = [tangents.get(source) for source in sources]
            terms += [
                (source, graph.op(step).curvature(trace.states[step], incoming, towards))
                for towards, source in enumerate(sources)
                if source in tangents
            ]
        for node, term in terms:
            if term is not None:
                flat = (len(term), -1, len(chunk))
                second[units] += np.einsum("tvn,tvn->tn", tangents[node].reshape(flat), term.reshape(flat))
    return second
