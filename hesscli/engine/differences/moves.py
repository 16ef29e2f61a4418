"""Held passes with one weight at a time moved up and down, for every weight of a matrix.

Weights are indexed (row, unit). A batch of passes has the leading axis (sign, row, unit), flattened.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.evaluation import add_gradient
from hesscli.engine.lead_in import lead_in
from hesscli.engine.passes import Trace, cotangent_terms, forward_held, pull_back
from hesscli.network.ops.base import Site
from hesscli.network.ops.elementwise import Elementwise

SIGNS = np.array([1.0, -1.0])
_BATCH_VALUES = 1 << 17


class Moves:
    """For any matrix: each pass has its own copy of it, and reruns all that follows its uses."""

    def __init__(self, shard: Shard, matrix: int, steps: Array) -> None:
        self.graph, self.matrix, self.size = shard.graph, matrix, len(steps)
        self.values = shard.matrices[matrix]
        positions = self.graph.matrices[matrix].positions
        assert positions is not None
        self.positions = positions.reshape(len(positions), -1)
        self.steps = steps[self.positions]
        self.rows, self.units = self.positions.shape
        self.rerun = self.graph.downstream(frozenset(self.graph.uses[matrix]))

    def trace_with(self, base: Trace, row: int, unit: int, sign: float) -> Trace:
        """A whole pass with one weight moved, from which a second weight can be moved in turn."""
        moved = self.values.copy()
        moved.reshape(self.rows, -1)[row, unit] += sign * self.steps[row, unit]
        return forward_held(base, {self.matrix: moved})

    def losses(self, chunk: Chunk, base: Trace, first_row: int = 0) -> Array:
        """(sign, rows from the first on, unit)."""
        losses = np.empty((2, self.rows, self.units))
        count = self.batch_size(chunk, 2)
        for rows in self.row_tiles(count, first_row):
            for units in self.unit_tiles(count):
                trace = forward_held(base, {self.matrix: self._matrices(base, rows, units)})
                store_losses(losses[:, rows, units], chunk, trace)
        return losses[:, first_row:]

    def gradients(self, chunk: Chunk, rows: slice, count: int) -> Iterator[tuple[slice, Array]]:
        """Yield some units, and their gradients as (sign * rows * units, W)."""
        for units in self.unit_tiles(count):
            matrices = self._matrices(chunk.trace, rows, units)
            trace = forward_held(chunk.trace, {self.matrix: matrices})
            gradients = np.zeros((len(matrices), self.size))
            add_gradient(gradients, trace, chunk.loss_gradients(trace))
            yield units, gradients

    def batch_size(self, chunk: Chunk, passes_each: int) -> int:
        """How many weights to take at once. Only a few of a deep graph's values are in use at a time."""
        values = sum(map(self.graph.size, self.rerun)) / max(1, len(self.rerun) / 4)
        return max(1, int(_BATCH_VALUES / (passes_each * values * len(chunk))))

    def row_tiles(self, count: int, first_row: int = 0) -> list[slice]:
        return tiles(first_row, self.rows, count // self.units)

    def unit_tiles(self, count: int) -> list[slice]:
        return tiles(0, self.units, count)

    def _matrices(self, base: Trace, rows: slice, units: slice) -> Array:
        start = base.sites[self.graph.uses[self.matrix][0]].matrix
        places = np.arange(start.size).reshape(self.rows, -1)[rows, units].ravel()
        matrices = np.tile(start.ravel(), (2, len(places), 1))
        matrices[:, np.arange(len(places)), places] += np.outer(SIGNS, self.steps[rows, units])
        return matrices.reshape(-1, *start.shape)


class UnitMoves(Moves):
    """For a matrix with one use, where moving weight (i, j) by h adds h z_i to unit j and to no other.

    One pass along the lead-in finds every unit's finite change. The op after it is linear in those changes,
    so they enter the rest of the graph as sums, with nothing left out.
    """

    def __init__(self, shard: Shard, matrix: int, steps: Array) -> None:
        super().__init__(shard, matrix, steps)
        self.lead = lead_in(shard, *self.graph.uses[matrix])
        self.entry = self.lead.end if self.lead.mixer is None else self.lead.mixer
        self.rerun = self.graph.downstream(frozenset([self.entry]))

    def losses(self, chunk: Chunk, base: Trace, first_row: int = 0, offset: Array | None = None) -> Array:
        """With an `offset`, each unit's pre-activation is moved by that too, while it is the one moved."""
        losses = np.empty((2, self.rows, self.units))
        count = self.batch_size(chunk, 2)
        for rows in self.row_tiles(count, first_row):
            shifts = self.shifts(base, rows)
            change, _ = self.along_lead_in(base, shifts if offset is None else shifts + offset)
            for units in self.unit_tiles(count):
                store_losses(losses[:, rows, units], chunk, self._trace_after(base, change, units))
        return losses[:, first_row:]

    def shifts(self, base: Trace, rows: slice) -> Array:
        """+-h z_i for all units at once: (sign * rows, units, positions..., N)."""
        use = self.graph.use(self.lead.use)
        z = use.design(base.sites[self.lead.use].inputs, rows)
        steps = np.multiply.outer(SIGNS, self.steps[rows]).reshape(2, -1, use.groups, use.units, 1)
        return use.unflat((steps * z[:, :, None]).reshape(-1, self.units, z.shape[-1]))

    def along_lead_in(self, base: Trace, shifts: Array) -> tuple[Array, list[Site]]:
        """The change that shifted pre-activations make at the end, and the sites on the way there."""
        value, sites = base.value(self.lead.use) + shifts, []
        for step in self.lead.steps:
            sites.append(site := Site([value], base.sites[step].piece))
            value = site.output = self.graph.op(step).forward(site)
        return value - base.value(self.lead.end), sites

    def entry_changes(self, base: Trace, change: Array, units: slice) -> Array:
        return self.lead.seeds(base, change, units)[self.entry]

    def _trace_after(self, base: Trace, change: Array, units: slice) -> Trace:
        values = self.entry_changes(base, change, units)
        values += base.value(self.entry)
        return forward_held(base, {}, {self.entry: values})


class DenseMoves(UnitMoves):
    """For a dense layer whose activation feeds another: its gradients too can skip the lead-in.

    The pass back runs on the unmoved lead-in. That is right for all but the moved unit, whose output in
    the next layer's gradient, and whose slope, are then put right.
    """

    def gradients(self, chunk: Chunk, rows: slice, count: int) -> Iterator[tuple[slice, Array]]:
        base = chunk.trace
        change, sites = self.along_lead_in(base, self.shifts(base, rows))
        slope = np.ones(change.shape)
        for step, site in zip(self.lead.steps, sites, strict=True):
            slope = self.graph.op(step).transpose(site, slope, 0)
        for units in self.unit_tiles(count):
            trace = self._trace_after(base, change, units)
            matrices = self._matrices(base, rows, units)
            trace.sites[self.lead.use] = replace(base.sites[self.lead.use], matrix=matrices)
            gradients = np.zeros((len(matrices), self.size))
            backward = self._pull_back(chunk, trace, units, change, slope, gradients)
            for matrix, term in cotangent_terms(trace, backward, self.graph.use_steps):
                self.graph.matrices[matrix].add_into(gradients, term)
            yield units, gradients

    def _pull_back(
        self, chunk: Chunk, trace: Trace, units: slice, change: Array, slope: Array, gradients: Array
    ) -> Iterator[tuple[int, Array]]:
        passes = np.arange(len(gradients))
        moved = np.tile(np.arange(self.units)[units], len(change))
        change, slope = (x[:, units].reshape(len(passes), -1) for x in (change, slope))
        next_layer = self.graph.matrices[self.graph.use(self.entry).matrix].positions
        for step, cotangent in pull_back(trace, chunk.loss_gradients(trace), self.graph.use_steps):
            if step == self.entry and next_layer is not None:
                gradients[passes[:, None], next_layer[moved, 0]] += (cotangent @ change[..., None])[..., 0]
            if step == self.lead.end:
                slope = slope * cotangent[passes, moved]
            if step == self.lead.use:
                cotangent[passes, moved] = slope  # a fresh array, since each op on the way has one reader
            yield step, cotangent


def moves_by_matrix(shard: Shard, steps: Array) -> list[Moves]:
    """The quickest kind of moves for each trainable matrix, in order of first use."""
    return [_kind(shard, uses)(shard, matrix, steps) for matrix, uses in shard.graph.uses.items()]


def _kind(shard: Shard, uses: list[int]) -> type[Moves]:
    if len(uses) > 1:
        return Moves
    graph, lead = shard.graph, lead_in(shard, uses[0])
    elementwise = all(isinstance(graph.op(step), Elementwise) for step in lead.steps)
    dense = elementwise and lead.mixer is not None and not graph.use(lead.use).positions
    return DenseMoves if dense else UnitMoves


def store_losses(place: Array, chunk: Chunk, trace: Trace) -> None:
    """The loss has no leading axis where the moved weights do not reach it."""
    losses = chunk.loss(trace)
    place[...] = losses.reshape(place.shape) if losses.ndim else losses


def tiles(start: int, stop: int, most: int) -> list[slice]:
    """Even slices of at most `most` places, and at least one."""
    length = stop - start
    count = -(-length // max(1, most))
    return [slice(start + length * k // count, start + length * (k + 1) // count) for k in range(count)]
