"""The diagonal approximation (Bishop 5.79 and 5.81; Becker and LeCun), in one backward pass.

It carries only D = d2E/da^2 for each value a, and drops every term that couples two values:

    D(input) = (J * J)^T D(output) + the diagonal of the op's own curvature
    H[(i, j), (i, j)] = sum over samples and uses of z_i^2 D_j
"""

from collections.abc import Callable

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard, TermState
from hesscli.engine.objective import Objective, require_finite
from hesscli.network.losses import Pointwise
from hesscli.network.ops.base import Bilinear, Op, OpState
from hesscli.network.ops.elementwise import Elementwise
from hesscli.network.ops.linear import AlongAxis, Scale
from hesscli.network.ops.selection import Max
from hesscli.network.ops.softmax import LogSoftmax, Softmax
from hesscli.network.ops.weights import Affine


def approximate_diagonal(objective: Objective) -> Array:
    diagonal = objective.total(_diagonal) + objective.network.penalty.curvature
    require_finite(diagonal, "diagonal approximation")
    return diagonal


def _diagonal(shard: Shard) -> Array:
    graph = shard.graph
    needed = graph.downstream(graph.use_steps)

    def of_chunk(chunk: Chunk) -> Array:
        diagonal, trace = np.zeros(shard.weights.size), chunk.differentiated
        seconds: dict[int, Array] = {}
        for term in chunk.terms:
            seconds[term.term.node] = seconds.get(term.term.node, 0) + _loss_diagonal(term)
        for step in sorted(needed, reverse=True):
            if (second := seconds.pop(step, None)) is None:
                continue
            op, state = graph.op(step), trace.states[step]
            if step in graph.use_steps:
                use = graph.use(step)
                squares = [np.square(z) for z in state.inputs] if isinstance(op, Affine) else state.inputs
                graph.matrices[use.matrix].add_into(diagonal, use.weight_gradient(squares, second))
            for towards, source in enumerate(graph.nodes[step].inputs):
                if source in needed:
                    seconds[source] = seconds.get(source, 0) + _through(op, state, second, towards)
        return diagonal

    return shard.sum(of_chunk, "Diagonal approximation", keep=True)


def _loss_diagonal(state: TermState) -> Array:
    times_curvature, shape = state.times_curvature, state.prediction.shape
    if times_curvature is None:
        return np.zeros(shape)
    if isinstance(state.term.formula, Pointwise):
        return times_curvature(np.ones(shape))
    return _entry_by_entry(lambda unit: unit * times_curvature(unit), shape, -len(shape))


def _through(op: Op, state: OpState, second: Array, towards: int) -> Array:
    """D at one input, from the op's own first- and second-order rules."""
    if isinstance(op, Affine):
        return op.apply_transpose(np.square(state.matrix), second, towards)
    if isinstance(op, Bilinear):
        return op.apply_transpose(second, np.square(state.inputs[1 - towards]), towards)
    if isinstance(op, Elementwise | Scale | Max):  # each input reaches one output
        slopes = op.transpose(state, np.ones(second.shape), 0)
        bend = op.curvature(state, [np.ones(slopes.shape)], 0)
        return slopes * op.transpose(state, second, 0) + (0 if bend is None else bend)
    if isinstance(op, Softmax | LogSoftmax | AlongAxis):  # they mix along one axis

        def moved_alone(unit: Array) -> Array:
            bend = op.curvature(state, [unit], 0)
            carried = op.transpose(state, second * op.tangent(state, [unit]), 0)
            return unit * (carried if bend is None else carried + bend)

        return _entry_by_entry(moved_alone, state.inputs[0].shape, op.axis)
    return op.transpose(state, second, towards)  # it only copies and adds, so J * J = J


def _entry_by_entry(rule: Callable[[Array], Array], shape: tuple[int, ...], axis: int) -> Array:
    """The sum of a rule over the unit vectors along a negative axis."""
    total = np.zeros(shape)
    for index in range(shape[axis]):
        unit = (np.arange(shape[axis]) == index).reshape(-1, *(1,) * (-axis - 1))
        total += rule(np.broadcast_to(unit.astype(float), shape))
    return total
