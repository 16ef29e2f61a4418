"""The diagonal approximation (Bishop 5.79 and 5.81; Becker and LeCun), in one backward pass.

It carries only D = d2E/da^2 for each value a, and drops every term that couples two values:

    D(input) = (J * J)^T D(output) + the diagonal of the op's own curvature
    H[(i, j), (i, j)] = sum over samples and uses of z_i^2 D_j
"""

from functools import partial

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, TermState
from hesscli.engine.objective import Objective, require_finite
from hesscli.network.losses import Pointwise
from hesscli.network.ops.base import diagonal_along


def approximate_diagonal(objective: Objective) -> Array:
    """Return the approximate diagonal (W,), with the weight penalty's curvature."""
    diagonal = objective.sum(partial(_diagonal, objective.size), "Diagonal approximation")
    diagonal += objective.network.penalty.curvature
    require_finite(diagonal, "diagonal approximation")
    return diagonal


def _diagonal(size: int, chunk: Chunk) -> Array:
    diagonal, trace, graph = np.zeros(size), chunk.differentiated, chunk.trace.graph
    needed = graph.downstream(graph.use_steps)
    seconds: dict[int, Array] = {}
    for term in chunk.terms:
        seconds[term.term.node] = seconds.get(term.term.node, 0) + _loss_diagonal(term)
    for step in sorted(needed, reverse=True):
        if (second := seconds.pop(step, None)) is None:
            continue
        op, state = graph.op(step), trace.states[step]
        if step in graph.use_steps:
            use = graph.use(step)
            graph.matrices[use.matrix].add_into(diagonal, use.weight_diagonal(state.inputs, second))
        for towards, source in enumerate(graph.nodes[step].inputs):
            if source in needed:
                seconds[source] = seconds.get(source, 0) + op.squared_transpose(state, second, towards)
    return diagonal


def _loss_diagonal(state: TermState) -> Array:
    times_curvature, shape = state.times_curvature, state.prediction.shape
    if times_curvature is None:
        return np.zeros(shape)
    if isinstance(state.term.formula, Pointwise):
        return times_curvature(np.ones(shape))
    return diagonal_along(times_curvature, shape, -len(shape))
