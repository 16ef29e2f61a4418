"""Gradient differences for a dense layer that everything earlier passes through.

From the next layer back, the passes with a weight moved up and down are one and the same linear map,
except in the moved unit. So their cotangents are subtracted there, and one pass back serves both.
"""

from collections.abc import Iterator

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk
from hesscli.engine.differences.moves import Moves, UnitMoves, up_minus_down
from hesscli.engine.evaluation import add_gradient
from hesscli.engine.passes import Trace, pull_back
from hesscli.network.ops.base import OpState
from hesscli.network.ops.elementwise import Elementwise
from hesscli.network.ops.weights import Affine


def is_dense_in_a_chain(moves: Moves) -> bool:
    if not isinstance(moves, UnitMoves):
        return False
    graph, lead = moves.graph, moves.lead
    use, earlier = graph.use(lead.use), graph.downstream(graph.use_steps) - moves.rerun
    return (
        isinstance(use, Affine)
        and (use.positions, use.groups, len(use.spans)) == ((), 1, 1)
        and all(isinstance(graph.op(step), Elementwise) for step in lead.steps)
        and all(earlier.isdisjoint(graph.nodes[step].inputs) for step in moves.rerun - {moves.entry})
    )


class DenseMoves(UnitMoves):
    """Below, B counts the passes, and `unit` (B,) is the unit that each one moves."""

    def gradient_changes(self, chunk: Chunk, rows: slice, count: int) -> Iterator[tuple[slice, Array]]:
        base = chunk.trace
        change, states = self.along_lead_in(base, self.shifts(base, rows))
        slope = self._slope(states, change)
        unmoved_slope = self._slope([base.states[step] for step in self.lead.steps], change[0])
        for units in self.unit_tiles(count):
            unit = np.tile(np.arange(self.units)[units], len(change))
            changes = np.zeros((len(unit) // 2, self.size))
            d = self._after_entry(changes, chunk, self.trace_after(base, change, units))
            if d is not None:
                own_change, own_slope = (x[:, units].reshape(len(unit), -1) for x in (change, slope))
                d_changes, own = self._across_entry(changes, base, d, unit, own_change)
                own *= own_slope
                d_changes *= unmoved_slope
                d_changes[np.arange(len(changes)), unit[: len(changes)]] = up_minus_down(own)
                self._from_layer_back(changes, base, d_changes, own, rows, units)
            yield units, changes

    def _slope(self, states: list[OpState], like: Array) -> Array:
        slope = np.ones(like.shape)
        for step, state in zip(self.lead.steps, states, strict=True):
            slope = self.graph.op(step).transpose(state, slope, 0)
        return slope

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
        """At the lead-in's end: each cotangent's change (B / 2, U, N), and the moved unit's own (B, N)."""
        d_changes = up_minus_down(d)
        if self.lead.mixer is None:
            return d_changes, d[np.arange(len(d)), unit]
        mixer, state = self.graph.use(self.entry), base.states[self.entry]
        if self.entry in self.graph.use_steps:
            term = mixer.weight_gradient(state.inputs, d_changes)
            own_term = up_minus_down(d @ own_change[..., None])[..., 0]  # from the moved unit's new output
            term[np.arange(len(term)), unit[: len(term)], 0] += own_term
            self.graph.matrices[mixer.matrix].add_into(changes, term)
        return mixer.transpose(state, d_changes, 0), (state.matrix[unit] @ d)[:, 0]

    def _from_layer_back(
        self, changes: Array, base: Trace, d_changes: Array, own: Array, rows: slice, units: slice
    ) -> None:
        use, state = self.graph.use(self.lead.use), base.states[self.lead.use]
        self.graph.matrices[self.matrix].add_into(changes, use.weight_gradient(state.inputs, d_changes))
        (source,) = self.graph.nodes[self.lead.use].inputs
        if source not in self.graph.downstream(self.graph.use_steps):
            return
        # The moved weight carries d back to its input as (w + h) d(up) - (w - h) d(down).
        d_inputs = use.transpose(state, d_changes, 0)
        up, down = own.reshape(2, rows.stop - rows.start, -1, own.shape[-1])
        extra = self.steps[rows, units, None] * (up + down)
        by_row = d_inputs.reshape(*extra.shape[:2], *d_inputs.shape[1:])
        for index, row in enumerate(range(d_inputs.shape[1])[rows]):
            by_row[index, :, row] += extra[index]
        add_gradient(changes, base, [(source, by_row.reshape(d_inputs.shape))])
