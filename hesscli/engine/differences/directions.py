"""Bishop's two difference formulas along any directions, and the round-off that limits them.

Every kink is held on its branch, so a step across one still measures the derivative at the saved weights.
Overflow at a large step gives inf or NaN here, which callers take as a step that says nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk, TermState
from hesscli.engine.evaluation import add_gradient
from hesscli.engine.objective import Objective
from hesscli.engine.passes import Trace, forward_held
from hesscli.engine.terms import row_weights
from hesscli.network.ops.base import OpState
from hesscli.network.ops.selection import Max

_NUDGE = 1e-11  # of each weight: many units in its last place, yet too little to show any curvature


def gradient_differences(objective: Objective, shifts: Array) -> Array:
    """Return [g(w + s) - g(w - s)] / 2, (B, W), which is about H s (5.91), for shifts (B, W)."""
    differences = np.empty(shifts.shape)
    for some in _slices(objective, len(shifts), 2):
        plus, minus = np.split(gradients_at(objective, np.concatenate([shifts[some], -shifts[some]])), 2)
        differences[some] = (plus - minus) / 2
    return differences


def four_pass_differences(objective: Objective, first: Array, second: Array) -> Array:
    """Return [E(+,+) - E(+,-) - E(-,+) + E(-,-)] / 4, (B,): about r^T H s (5.90), for r and s (B, W)."""
    differences = np.empty(len(first))
    for some in _slices(objective, len(first), 4):
        r, s = first[some], second[some]
        corners = losses_at(objective, np.concatenate([r + s, r - s, s - r, -r - s]))
        differences[some] = mixed_difference(corners.reshape(2, 2, -1))
    return differences


def mixed_difference(corners: Array) -> Array:
    """Return the numerator of 5.90 over 4, from losses (2, 2, ...) with the signs in the order +, -."""
    return ((corners[0, 0] - corners[0, 1]) - (corners[1, 0] - corners[1, 1])) / 4


@dataclass(frozen=True)
class RoundOff:
    loss: float
    gradient: Array  # (W,)


def measure_round_off(objective: Objective, rng: np.random.Generator, nudges: int = 7) -> RoundOff:
    """Return the largest mixed difference over pairs of tiny nudges, where a smooth function has none."""
    weights = objective.network.weights

    def values_at(shifts: Array) -> Array:
        return np.column_stack([losses_at(objective, shifts), gradients_at(objective, shifts)])

    singles = _NUDGE * weights * rng.normal(size=(nudges, weights.size))
    unmoved, *moved = values_at(np.vstack([np.zeros(weights.size), singles]))
    changes = np.array(moved) - unmoved
    noise = np.zeros(unmoved.shape)
    pairs = np.array(list(combinations(range(nudges), 2)))
    batches = min(len(pairs), len(_slices(objective, nudges, 3)))
    for a, b in (some.T for some in np.array_split(pairs, batches)):
        second_differences = values_at(singles[a] + singles[b]) - unmoved - changes[a] - changes[b]
        noise = np.maximum(noise, np.abs(second_differences).max(0))
    noise += np.spacing(np.abs(unmoved))
    return RoundOff(float(noise[0]), noise[1:])


def losses_at(objective: Objective, shifts: Array) -> Array:
    """Return E(w + shift), (B,), for shifts (B, W)."""
    weights, penalty = objective.network.weights, objective.network.penalty
    losses = objective.sum(partial(_at_shifts, shifts, _losses), "Differences")
    return losses + penalty.value(weights + shifts, np.sign(weights))


def gradients_at(objective: Objective, shifts: Array) -> Array:
    """Return g(w + shift), (B, W), for shifts (B, W)."""
    weights, penalty = objective.network.weights, objective.network.penalty
    gradients = objective.sum(partial(_at_shifts, shifts, _gradients), "Differences")
    if penalty.l1.any() or penalty.l2.any():
        gradients += penalty.gradient(weights + shifts, np.sign(weights))
    return gradients


def count_crossings(objective: Objective, shifts: Array) -> int:
    """Return how many kinks, of any unit, loss term or penalised weight, at least one shift crosses."""
    weights, penalty = objective.network.weights, objective.network.penalty
    penalised = penalty.l1 > 0
    crossed = (np.sign(weights[penalised] + shifts[:, penalised]) != np.sign(weights[penalised])).any(0)
    return objective.sum(partial(_crossings, shifts), "Kinks") + int(np.count_nonzero(crossed))


def _at_shifts(shifts: Array, measure: Callable[[Chunk, Array], Array], chunk: Chunk) -> Array:
    batches = _batches(chunk, shifts)
    return np.concatenate(threads.parallel_map(partial(measure, chunk), batches, chunk.compute.workers))


def _batches(chunk: Chunk, shifts: Array) -> list[Array]:
    graph = chunk.trace.graph
    # A deep graph's values are never all in use at once, and its many ops need a batch to pay for Python.
    values = graph.values_per_sample * len(chunk) // max(1, len(graph.steps) // 16) + shifts.shape[1]
    return [shifts[some] for some in tiles(0, len(shifts), chunk.compute.batch_values // values)]


def _shifted_trace(base: Trace, shifts: Array) -> Trace:
    graph = base.graph
    along = {matrix: graph.matrices[matrix].tangent(shifts) for matrix in graph.uses}
    moved = {m: base.states[graph.uses[m][0]].matrix + shift for m, shift in along.items() if shift.any()}
    return forward_held(base, moved)


def _losses(chunk: Chunk, shifts: Array) -> Array:
    return np.broadcast_to(chunk.loss(_shifted_trace(chunk.trace, shifts)), len(shifts))


def _gradients(chunk: Chunk, shifts: Array) -> Array:
    trace, gradients = _shifted_trace(chunk.trace, shifts), np.zeros(shifts.shape)
    add_gradient(gradients, trace, chunk.loss_gradients(trace))
    return gradients


def _crossings(shifts: Array, chunk: Chunk) -> int:
    states: list[OpState | TermState] = [*chunk.trace.states.values(), *chunk.terms]
    if all(state.branch is None for state in states):
        return 0
    crossed: dict[int, Array] = {}
    for some in _batches(chunk, shifts):
        for place, off_branch in _off_their_branches(chunk, _shifted_trace(chunk.trace, some)):
            crossed[place] = np.logical_or(off_branch.any(0), crossed.get(place, False))
    counts = True if (weights := row_weights(chunk)) is None else weights > 0
    return int(sum(np.count_nonzero(marks & counts) for marks in crossed.values()))


def _off_their_branches(chunk: Chunk, trace: Trace) -> Iterator[tuple[int, Array]]:
    """Yield a key for each changed op or term with kinks, and (B, ...) marks of where it left its branch."""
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
            off_branch = state.term.formula.branch(prediction, state.target) != state.branch
            yield ~index, off_branch & (state.weight != 0)


def _slices(objective: Objective, count: int, copies: int) -> list[slice]:
    """Return batches of `count` shifts, such that `copies` of one take half the workspace."""
    return tiles(0, count, objective.compute.workspace_values // (2 * copies * objective.size))
