"""The whole Hessian from gradients alone (Bishop 5.91), in O(W^2) operations for each sample.

H_qp = [g_p(w_q + h_q) - g_p(w_q - h_q)] / (2 h_q)
"""

from collections.abc import Iterator

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.differences.perturbations import (
    CHUNK_ROWS,
    Perturbations,
    UnitPerturbations,
    perturbations_by_matrix,
    up_minus_down,
)
from hesscli.engine.evaluation import add_gradient
from hesscli.engine.objective import Objective
from hesscli.engine.passes import Trace, pull_back
from hesscli.engine.ties import through_untied
from hesscli.network.ops.base import Elementwise, OpState
from hesscli.network.ops.weights import Affine


def gradient_difference_hessian(objective: Objective, steps: Array | float) -> Array:
    """Return H, (W, W), with row q from weight q. It is not symmetrised, so its asymmetry shows its error."""
    steps = np.broadcast_to(steps, objective.size)
    weights, penalty = objective.network.weights, objective.network.penalty
    matrix = objective.total(_differences, steps)
    with np.errstate(all="ignore"):
        # Each entry of the penalty's gradient reads one weight, so all can move at once.
        up, down = (penalty.gradient(weights + shift, np.sign(weights)) for shift in (steps, -steps))
        np.fill_diagonal(matrix, matrix.diagonal() + (up - down))
        matrix /= 2 * steps[:, None]
    return matrix


def _differences(shard: Shard, steps: Array) -> Array:
    if shard.graph.tied:
        return through_untied(_differences, shard, steps)
    result = np.zeros((len(steps), len(steps)))
    every = [
        DensePerturbations(shard, own.matrix, steps) if _is_dense_in_a_chain(own) else own
        for own in perturbations_by_matrix(shard, steps)
    ]
    values = shard.graph.values_per_sample * min(CHUNK_ROWS, len(shard.data)) + len(steps)
    count = max(1, 8 * shard.compute.batch_values * max(1, len(shard.graph.steps) // 16) // (2 * values))

    def add_rows(item: tuple[Perturbations, slice], chunk: Chunk) -> None:
        own, rows = item
        for units, changes in own.gradient_changes(chunk, rows, count):
            result[own.positions[rows, units].ravel()] += changes

    items = [(own, rows) for own in every for rows in own.row_tiles(count)]
    for group in shard.groups("Gradient differences", CHUNK_ROWS):
        group.run(add_rows, items)
    return result


def _is_dense_in_a_chain(own: Perturbations) -> bool:
    if not isinstance(own, UnitPerturbations):
        return False
    graph, prefix = own.graph, own.prefix
    use, earlier = graph.use(prefix.use), graph.downstream(graph.use_steps) - own.rerun
    return (
        isinstance(use, Affine)
        and (use.positions, use.groups, len(use.spans)) == ((), 1, 1)
        and all(isinstance(graph.op(step), Elementwise) for step in prefix.steps)
        and all(earlier.isdisjoint(graph.nodes[step].inputs) for step in own.rerun - {own.entry})
    )


class DensePerturbations(UnitPerturbations):
    """For a dense layer that everything earlier passes through.

    From the next layer back, the passes with a weight perturbed up and down are one and the same linear map,
    except in the perturbed unit. So their cotangents are subtracted there, and one pass back serves both.
    Below, B counts the passes, and `unit` (B,) is the unit that each one perturbs.
    """

    def gradient_changes(self, chunk: Chunk, rows: slice, count: int) -> Iterator[tuple[slice, Array]]:
        """Yield some of the U units, and g(up) - g(down) for their weights in these rows: (B / 2, W).

        The prefix's change and derivative, (sign * rows, U, N), are found once for all the units.
        """
        base = chunk.trace
        change, states = self.along_prefix(base, self.shifts(base, rows))
        derivative = self._derivative(states, change)
        at_base = self._derivative([base.states[step] for step in self.prefix.steps], change[0])
        for units in tiles(0, self.units, count):
            unit = np.tile(np.arange(self.units)[units], len(change))
            changes = np.zeros((len(unit) // 2, self.size))
            d = self._after_entry(changes, chunk, self.trace_after(base, change, units))
            if d is not None:
                own_change = change[:, units].reshape(len(unit), -1)
                d_changes, own = self._across_entry(changes, base, d, unit, own_change)
                own *= derivative[:, units].reshape(len(unit), -1)
                d_changes *= at_base
                d_changes[np.arange(len(changes)), unit[: len(changes)]] = up_minus_down(own)
                self._from_layer_back(changes, base, d_changes, own, rows, units)
            yield units, changes

    def _derivative(self, states: list[OpState], like: Array) -> Array:
        derivative = np.ones(like.shape)
        for step, state in zip(self.prefix.steps, states, strict=True):
            derivative = self.graph.op(step).transpose(state, derivative, 0)
        return derivative

    def _after_entry(self, changes: Array, chunk: Chunk, trace: Trace) -> Array | None:
        """Add the later layers' share, and return the entry's cotangent (B, K, N) if the loss reaches it."""
        for step, cotangent in pull_back(trace, chunk.loss_gradients(trace), frozenset([self.entry])):
            if step == self.entry:
                return cotangent
            if step in self.graph.use_steps:
                use = self.graph.use(step)
                term = use.weight_gradient(trace.states[step].inputs, cotangent)
                self.graph.matrices[use.matrix].add_into(changes, up_minus_down(term))
        return None

    def _across_entry(
        self, changes: Array, base: Trace, d: Array, unit: Array, own_change: Array
    ) -> tuple[Array, Array]:
        """Return, at the prefix's end, each cotangent's change (B / 2, U, N) and the unit's own (B, N)."""
        d_changes = up_minus_down(d)
        if self.prefix.next_linear is None:
            return d_changes, d[np.arange(len(d)), unit]
        linear, state = self.graph.use(self.entry), base.states[self.entry]
        if self.entry in self.graph.use_steps:
            term = linear.weight_gradient(state.inputs, d_changes)
            own_term = up_minus_down(d @ own_change[..., None])[..., 0]  # from the unit's new output
            term[np.arange(len(term)), unit[: len(term)], 0] += own_term
            self.graph.matrices[linear.matrix].add_into(changes, term)
        return linear.transpose(state, d_changes, 0), (state.matrix[unit] @ d)[:, 0]

    def _from_layer_back(
        self, changes: Array, base: Trace, d_changes: Array, own: Array, rows: slice, units: slice
    ) -> None:
        use, state = self.graph.use(self.prefix.use), base.states[self.prefix.use]
        self.graph.matrices[self.matrix].add_into(changes, use.weight_gradient(state.inputs, d_changes))
        (source,) = self.graph.nodes[self.prefix.use].inputs
        if source not in self.graph.downstream(self.graph.use_steps):
            return
        # The perturbed weight carries d back to its input as (w + h) d(up) - (w - h) d(down).
        d_inputs = use.transpose(state, d_changes, 0)
        up, down = own.reshape(2, rows.stop - rows.start, -1, own.shape[-1])
        extra = self.steps[rows, units, None] * (up + down)
        by_row = d_inputs.reshape(*extra.shape[:2], *d_inputs.shape[1:])
        for index, row in enumerate(range(d_inputs.shape[1])[rows]):
            by_row[index, :, row] += extra[index]
        add_gradient(changes, base, [(source, by_row.reshape(d_inputs.shape))])
