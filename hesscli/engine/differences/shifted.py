"""Losses and gradients at batches of shifted weights, with every kink held on the branch that it began on.

Held, the loss is smooth, so a step across a kink still measures the derivative at the saved weights.
Overflow at a large step gives inf or NaN here, which callers take as a step that says nothing.
"""

from collections.abc import Callable, Iterator

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.evaluation import add_gradient
from hesscli.engine.objective import Objective
from hesscli.engine.passes import Trace, forward_held
from hesscli.network.ops.selection import Max

# Values in one batch of passes: enough to hide Python's overhead, and few enough to stay in cache.
BATCH_VALUES = 1 << 18


def losses_at(objective: Objective, shifts: Array) -> Array:
    """E(w + shift) for shifts (B, W): (B,)."""
    weights, penalty = objective.network.weights, objective.network.penalty
    return objective.total(_at_shifts, shifts, _losses) + penalty.value(weights + shifts, np.sign(weights))


def gradients_at(objective: Objective, shifts: Array) -> Array:
    """g(w + shift) for shifts (B, W): (B, W)."""
    weights, penalty = objective.network.weights, objective.network.penalty
    gradients = objective.total(_at_shifts, shifts, _gradients)
    if penalty.l1.any() or penalty.l2.any():
        gradients += penalty.gradient(weights + shifts, np.sign(weights))
    return gradients


def count_crossings(objective: Objective, shifts: Array) -> int:
    """How many kinks, of any unit, loss term or penalised weight, at least one of the shifts crosses."""
    weights, penalty = objective.network.weights, objective.network.penalty
    penalised = penalty.l1 > 0
    crossed = (np.sign(weights[penalised] + shifts[:, penalised]) != np.sign(weights[penalised])).any(0)
    return int(objective.total(_crossings, shifts)) + int(np.count_nonzero(crossed))


def _at_shifts(shard: Shard, shifts: Array, measure: Callable[[Shard, Chunk, Trace, int], Array]) -> Array:
    def of_chunk(chunk: Chunk) -> Array:
        def of_batch(some: Array) -> Array:
            return measure(shard, chunk, _shifted_trace(shard, chunk, some), len(some))

        return np.concatenate(list(threads.in_order(of_batch, _batches(chunk, shifts))))

    return shard.sum(of_chunk, "Differences", keep=True)


def _batches(chunk: Chunk, shifts: Array) -> list[Array]:
    graph = chunk.trace.graph
    # A deep graph's values are never all in use at once, and its many ops need a batch to pay for Python.
    values = graph.values_per_sample * len(chunk) // max(1, len(graph.steps) // 16) + shifts.shape[1]
    count = max(1, BATCH_VALUES // values)
    return [shifts[start : start + count] for start in range(0, len(shifts), count)]


def _shifted_trace(shard: Shard, chunk: Chunk, shifts: Array) -> Trace:
    along = {matrix: shard.graph.matrices[matrix].values(shifts) for matrix in shard.graph.uses}
    moved = {matrix: shard.matrices[matrix] + shift for matrix, shift in along.items() if shift.any()}
    return forward_held(chunk.trace, moved)


def _losses(shard: Shard, chunk: Chunk, trace: Trace, count: int) -> Array:
    return np.broadcast_to(chunk.loss(trace), count)


def _gradients(shard: Shard, chunk: Chunk, trace: Trace, count: int) -> Array:
    gradients = np.zeros((count, shard.weights.size))
    add_gradient(gradients, trace, chunk.loss_gradients(trace))
    return gradients


def _crossings(shard: Shard, shifts: Array) -> Array:
    def of_chunk(chunk: Chunk) -> Array:
        crossed: dict[int, Array] = {}
        branches = [state.branch for state in chunk.trace.states.values()] + [
            state.branch for state in chunk.terms
        ]
        for some in _batches(chunk, shifts) if any(branch is not None for branch in branches) else ():
            for place, off_branch in _off_their_branches(chunk, _shifted_trace(shard, chunk, some)):
                crossed[place] = np.logical_or(off_branch.any(0), crossed.get(place, False))
        return np.array(sum(map(np.count_nonzero, crossed.values())))

    return shard.sum(of_chunk, "Kinks", keep=True)


def _off_their_branches(chunk: Chunk, trace: Trace) -> Iterator[tuple[int, Array]]:
    """For each op or term that moved and has kinks: a key, and (B, ...) marks of where it left its branch."""
    graph = trace.graph
    for step in graph.steps:
        op, held = graph.op(step), chunk.trace.states[step]
        inputs = [trace.value(source) for source in graph.nodes[step].inputs]
        if held.branch is not None and any(x is not y for x, y in zip(inputs, held.inputs, strict=True)):
            off_branch = op.branch(inputs) != held.branch
            yield step, off_branch.any(op.axis) if isinstance(op, Max) else off_branch
    for index, state in enumerate(chunk.terms):
        prediction = trace.value(state.term.node)
        if state.branch is not None and prediction is not state.prediction:
            yield ~index, state.term.formula.branch(prediction, state.target) != state.branch
