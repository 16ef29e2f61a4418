"""Held passes with one weight at a time perturbed up and down, for every weight of a matrix.

Weights are indexed (row, unit). A batch of passes has the leading axis (sign, row, unit), flattened.
"""

from collections.abc import Iterator

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.engine.channelwise import channelwise_prefix
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.evaluation import add_gradient
from hesscli.engine.passes import Trace, forward_held
from hesscli.network.ops.base import OpState

_SIGNS = np.array([1.0, -1.0])
CHUNK_ROWS = 512  # with more, a batch has room for too few weights to share a pass


class Perturbations:
    """For any matrix: each pass has its own copy of it, and reruns all that follows its uses."""

    def __init__(self, shard: Shard, matrix: int, steps: Array) -> None:
        self.graph, self.matrix, self.size = shard.graph, matrix, len(steps)
        positions = self.graph.positions[matrix]
        self.positions = positions.reshape(len(positions), -1)
        self.steps = steps[self.positions]
        self.rows, self.units = self.positions.shape
        self.rerun = self.graph.downstream(frozenset(self.graph.uses[matrix]))

    def up_and_down(self, base: Trace, row: int, unit: int) -> list[Trace]:
        """Return the two whole passes of one weight, from which a second can be perturbed in turn."""
        matrices = self._matrices(base, slice(row, row + 1), slice(unit, unit + 1))
        return [forward_held(base, {self.matrix: matrix}) for matrix in matrices]

    def losses(self, chunk: Chunk, base: Trace, first_row: int = 0) -> Array:
        """Return the loss with each weight perturbed: (sign, rows from the first on, unit)."""
        losses = np.empty((2, self.rows, self.units))
        count = self.batch_size(chunk, 2)
        for rows in self.row_tiles(count, first_row):
            for units in tiles(0, self.units, count):
                trace = forward_held(base, {self.matrix: self._matrices(base, rows, units)})
                store_losses(losses[:, rows, units], chunk, trace)
        return losses[:, first_row:]

    def gradient_changes(self, chunk: Chunk, rows: slice, count: int) -> Iterator[tuple[slice, Array]]:
        """Yield some units, and g(up) - g(down) for their weights in these rows: (rows * units, W)."""
        for units in tiles(0, self.units, count):
            matrices = self._matrices(chunk.trace, rows, units)
            trace = forward_held(chunk.trace, {self.matrix: matrices})
            gradients = np.zeros((len(matrices), self.size))
            add_gradient(gradients, trace, chunk.loss_gradients(trace))
            yield units, up_minus_down(gradients)

    def batch_size(self, chunk: Chunk, passes_each: int) -> int:
        """Return how many weights to take at once. Few of a deep graph's values are in use at a time."""
        values = sum(map(self.graph.size, self.rerun)) / max(1, len(self.rerun) / 4)
        return max(1, int(chunk.compute.batch_values / (passes_each * values * len(chunk))))

    def row_tiles(self, count: int, first_row: int = 0) -> list[slice]:
        return tiles(first_row, self.rows, count // self.units)

    def _matrices(self, base: Trace, rows: slice, units: slice) -> Array:
        start = base.states[self.graph.uses[self.matrix][0]].matrix
        places = np.arange(start.size).reshape(self.rows, -1)[rows, units].ravel()
        matrices = np.tile(start.ravel(), (2, len(places), 1))
        matrices[:, np.arange(len(places)), places] += np.outer(_SIGNS, self.steps[rows, units])
        return matrices.reshape(-1, *start.shape)


class UnitPerturbations(Perturbations):
    """For a matrix with one use, where moving weight (i, j) by h adds h z_i to unit j and to no other.

    One pass along the prefix finds every unit's finite change. The op after it is linear in those changes,
    so they enter the rest of the graph as sums, with nothing left out.
    """

    def __init__(self, shard: Shard, matrix: int, steps: Array) -> None:
        super().__init__(shard, matrix, steps)
        self.prefix = channelwise_prefix(shard, *self.graph.uses[matrix])
        self.entry = self.prefix.entry
        self.rerun = self.graph.downstream(frozenset([self.entry]))

    def losses(self, chunk: Chunk, base: Trace, first_row: int = 0, offset: Array | None = None) -> Array:
        """Return the losses (sign, rows, unit). An `offset` is added to each perturbed pre-activation."""
        losses = np.empty((2, self.rows, self.units))
        count = self.batch_size(chunk, 2)
        for rows in self.row_tiles(count, first_row):
            shifts = self.shifts(base, rows)
            change, _ = self.along_prefix(base, shifts if offset is None else shifts + offset)
            for units in tiles(0, self.units, count):
                store_losses(losses[:, rows, units], chunk, self.trace_after(base, change, units))
        return losses[:, first_row:]

    def shifts(self, base: Trace, rows: slice) -> Array:
        """Return +-h z_i for all units at once: (sign * rows, units, positions..., N)."""
        use = self.graph.use(self.prefix.use)
        z = use.design(base.states[self.prefix.use].inputs, rows)
        steps = np.multiply.outer(_SIGNS, self.steps[rows]).reshape(2, -1, use.groups, use.units, 1)
        return use.unflat((steps * z[:, :, None]).reshape(-1, self.units, z.shape[-1]))

    def along_prefix(self, base: Trace, shifts: Array) -> tuple[Array, list[OpState]]:
        """Return the change that shifted pre-activations make at the prefix's end, and its ops' states."""
        value, states = base.value(self.prefix.use) + shifts, []
        for step in self.prefix.steps:
            states.append(state := OpState([value], base.states[step].branch))
            value = state.output = self.graph.op(step).forward(state)
        return value - base.value(self.prefix.end), states

    def trace_after(self, base: Trace, change: Array, units: slice) -> Trace:
        values = self.prefix.separate(base, change, units)
        values += base.value(self.entry)
        return forward_held(base, {}, {self.entry: values})


def perturbations_by_matrix(shard: Shard, steps: Array) -> list[Perturbations]:
    """Return those of each trainable matrix, in order of first use."""
    uses = shard.graph.uses
    return [
        (UnitPerturbations if len(uses[matrix]) == 1 else Perturbations)(shard, matrix, steps)
        for matrix in uses
    ]


def up_minus_down(batch: Array) -> Array:
    return batch[: len(batch) // 2] - batch[len(batch) // 2 :]


def store_losses(place: Array, chunk: Chunk, trace: Trace) -> None:
    """Write the losses to `place`. They have no leading axis where no perturbed weight reaches them."""
    losses = chunk.loss(trace)
    place[...] = losses.reshape(place.shape) if losses.ndim else losses
