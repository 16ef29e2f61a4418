"""The whole Hessian from loss values alone (Bishop 5.90), in O(W^3) operations for each sample.

    H_pq = [E(+,+) - E(+,-) - E(-,+) + E(-,-)] / (4 h_p h_q),  with the shifts added where p = q

Each pair is differenced once, in the row of its earlier weight. All four losses are always evaluated;
time is saved only by not recomputing what a shift leaves as it was.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.differences.directions import mixed_difference
from hesscli.engine.differences.perturbations import (
    CHUNK_ROWS,
    Perturbations,
    UnitPerturbations,
    perturbations_by_matrix,
    store_losses,
)
from hesscli.engine.objective import Objective
from hesscli.engine.passes import forward_held
from hesscli.engine.ties import through_untied


def four_pass_hessian(objective: Objective, steps: Array | float) -> Array:
    """Return H, (W, W), for one step or one for each weight."""
    steps = np.broadcast_to(steps, objective.size)
    matrix = objective.total(_mixed_differences, steps)
    with np.errstate(all="ignore"):
        diagonal = 2 * matrix.diagonal() + _penalty_differences(objective, steps)
        matrix += matrix.T
        np.fill_diagonal(matrix, diagonal)
        matrix /= steps
        matrix /= steps[:, None]
    return matrix


def _penalty_differences(objective: Objective, steps: Array) -> Array:
    """Return the diagonal, (W,): the penalty is a sum over single weights, so it has no mixed differences."""
    weights, penalty = objective.network.weights, objective.network.penalty
    differences = np.zeros(objective.size)
    for some in tiles(0, objective.size, 64):
        shifts = 2 * steps * np.eye(some.stop - some.start, objective.size, some.start)
        up, level, down = (penalty.value(weights + sign * shifts, np.sign(weights)) for sign in (1, 0, -1))
        differences[some] = mixed_difference(np.array([[up, level], [level, down]]))
    return differences


def _mixed_differences(shard: Shard, steps: Array) -> Array:
    """Return (W, W), which with its transpose makes up the mixed differences."""
    if shard.graph.tied:
        return through_untied(_mixed_differences, shard, steps)
    result = np.zeros((len(steps), len(steps)))
    every = perturbations_by_matrix(shard, steps)
    kept = [
        2 * m.positions.size * shard.graph.size(m.entry) for m in every if isinstance(m, UnitPerturbations)
    ]
    rows = max(1, min(CHUNK_ROWS, shard.compute.workspace_values // max(kept, default=1)))
    for group in shard.groups("Four-pass differences", rows, group_rows=1):
        (chunk,) = group.chunks
        for index, own in enumerate(every):
            jobs = _jobs(result, chunk, own, every[index + 1 :])
            group.run(lambda job, _: job(), jobs, share=own.positions.size / len(steps))
    np.fill_diagonal(result, result.diagonal() / 2)
    return result


def _jobs(
    result: Array, chunk: Chunk, own: Perturbations, later: Sequence[Perturbations]
) -> list[Callable[[], None]]:
    """Return the work on the rows of one matrix's weights. No two jobs write to the same entry."""
    weights = list(np.ndindex(own.rows, own.units))
    if not isinstance(own, UnitPerturbations):
        return [partial(_add_partners, result, chunk, own, [own, *later], *weight) for weight in weights]
    changes = _changes_by_unit(chunk, own)
    return [
        *(partial(_add_partners, result, chunk, own, later, *weight) for weight in weights if later),
        *(partial(_add_later_units, result, chunk, own, changes, unit) for unit in range(own.units - 1)),
        *(partial(_add_same_unit, result, chunk, own, row) for row in range(own.rows)),
    ]


def _add_partners(
    result: Array, chunk: Chunk, own: Perturbations, partners: Sequence[Perturbations], row: int, unit: int
) -> None:
    """Run a weight's two passes once, and perturb each of its partners from there."""
    traces = own.up_and_down(chunk.trace, row, unit)
    for partner in partners:
        first_row, first_unit = (row, unit) if partner is own else (0, 0)
        corners = np.array([partner.losses(chunk, trace, first_row) for trace in traces])
        columns = partner.positions[first_row:].ravel()[first_unit:]
        result[own.positions[row, unit], columns] += mixed_difference(corners).ravel()[first_unit:]


def _changes_by_unit(chunk: Chunk, own: UnitPerturbations) -> Array:
    """Return what each perturbation changes at the prefix's entry: (sign, unit * row, *shape, N)."""
    base = chunk.trace
    shape = base.value(own.entry).shape
    changes = np.empty((2, own.units, own.rows, *shape))
    for rows in own.row_tiles(own.batch_size(chunk, 2)):
        change, _ = own.along_prefix(base, own.shifts(base, rows))
        by_row = own.prefix.separate(base, change, slice(None)).reshape(2, -1, own.units, *shape)
        changes[:, :, rows] = by_row.swapaxes(1, 2)
    return changes.reshape(2, -1, *shape)


def _add_later_units(result: Array, chunk: Chunk, own: UnitPerturbations, changes: Array, unit: int) -> None:
    """Add the pairs in different units of a layer, whose changes add exactly."""
    base, positions, count = chunk.trace, own.positions.T.ravel(), own.batch_size(chunk, 4)
    start, stop = unit * own.rows, (unit + 1) * own.rows
    for first in tiles(start, stop, max(min(count, 4), count // (len(positions) - stop))):
        moved = base.value(own.entry) + changes[:, None, first, None]
        corners = np.empty((2, 2, first.stop - first.start, len(positions)))
        for second in tiles(stop, len(positions), count // (first.stop - first.start)):
            values = (moved + changes[:, None, second]).reshape(-1, *changes.shape[2:])
            store_losses(corners[..., second], chunk, forward_held(base, {}, {own.entry: values}))
        result[np.ix_(positions[first], positions[stop:])] += mixed_difference(corners[..., stop:])


def _add_same_unit(result: Array, chunk: Chunk, own: UnitPerturbations, row: int) -> None:
    """Add the pairs that feed one unit, for all units at once: both shifts pass its activation together."""
    shifts = own.shifts(chunk.trace, slice(row, row + 1))
    corners = np.array([own.losses(chunk, chunk.trace, row, offset) for offset in shifts])
    result[own.positions[row], own.positions[row:]] += mixed_difference(corners)
