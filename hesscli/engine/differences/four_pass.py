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
from hesscli.engine.differences.moves import SIGNS, Moves, UnitMoves, moves_by_matrix, store_losses
from hesscli.engine.objective import Objective
from hesscli.engine.passes import forward_held

_CHUNK_ROWS = 512
_KEPT_VALUES = 1 << 23  # in the changes that one layer's weights make to one chunk


def four_pass_hessian(objective: Objective, steps: Array | float) -> Array:
    """(W, W), for one step or one for each weight."""
    steps = np.broadcast_to(steps, objective.size)
    matrix = objective.total(_mixed_differences, steps)
    with np.errstate(all="ignore"):
        diagonal = matrix.diagonal() + _penalty_differences(objective, steps)
        matrix += matrix.T
        np.fill_diagonal(matrix, diagonal)
        matrix /= steps
        matrix /= steps[:, None]
    return matrix


def _penalty_differences(objective: Objective, steps: Array) -> Array:
    """The diagonal: the penalty is a sum over single weights, so it has no mixed differences."""
    weights, penalty = objective.network.weights, objective.network.penalty
    differences = np.zeros(objective.size)
    for some in tiles(0, objective.size, 64):
        shifts = 2 * steps * np.eye(some.stop - some.start, objective.size, some.start)
        up, level, down = (penalty.value(weights + sign * shifts, np.sign(weights)) for sign in (1, 0, -1))
        differences[some] = mixed_difference(np.array([[up, level], [level, down]]))
    return differences


def _mixed_differences(shard: Shard, steps: Array) -> Array:
    result = np.zeros((len(steps), len(steps)))
    every = moves_by_matrix(shard, steps)
    kept = [2 * m.positions.size * shard.graph.size(m.entry) for m in every if isinstance(m, UnitMoves)]
    rows = max(1, min(_CHUNK_ROWS, _KEPT_VALUES // max(kept, default=1)))
    for wave in shard.waves("Four-pass differences", rows, wave_rows=1):
        (chunk,) = wave.chunks
        for index, moves in enumerate(every):
            jobs = _jobs(result, chunk, moves, every[index + 1 :])
            wave.run(lambda job, _: job(), jobs, share=moves.positions.size / len(steps))
    return result


def _jobs(result: Array, chunk: Chunk, moves: Moves, later: Sequence[Moves]) -> list[Callable[[], None]]:
    """Work on the rows of one matrix's weights. No two jobs write to the same entry."""
    weights = list(np.ndindex(moves.rows, moves.units))
    if not isinstance(moves, UnitMoves):
        return [partial(_add_partners, result, chunk, moves, [moves, *later], *weight) for weight in weights]
    changes = _changes_by_unit(chunk, moves)
    return [
        *(partial(_add_partners, result, chunk, moves, later, *weight) for weight in weights if later),
        *(partial(_add_later_units, result, chunk, moves, changes, unit) for unit in range(moves.units - 1)),
        *(partial(_add_same_unit, result, chunk, moves, row) for row in range(moves.rows)),
    ]


def _add_partners(
    result: Array, chunk: Chunk, moves: Moves, partners: Sequence[Moves], row: int, unit: int
) -> None:
    """Run a weight's two passes once, and move each of its partners from there."""
    traces = [moves.trace_with(chunk.trace, row, unit, sign) for sign in SIGNS]
    for partner in partners:
        first_row, first_unit = (row, unit) if partner is moves else (0, 0)
        corners = np.array([partner.losses(chunk, trace, first_row) for trace in traces])
        columns = partner.positions[first_row:].ravel()[first_unit:]
        result[moves.positions[row, unit], columns] += mixed_difference(corners).ravel()[first_unit:]


def _changes_by_unit(chunk: Chunk, moves: UnitMoves) -> Array:
    """What each move changes at the entry to the rest of the graph: (sign, unit * row, ...)."""
    base = chunk.trace
    shape = base.value(moves.entry).shape
    changes = np.empty((2, moves.units, moves.rows, *shape))
    for rows in moves.row_tiles(moves.batch_size(chunk, 2)):
        change, _ = moves.along_lead_in(base, moves.shifts(base, rows))
        by_row = moves.entry_changes(base, change, slice(None)).reshape(2, -1, moves.units, *shape)
        changes[:, :, rows] = by_row.swapaxes(1, 2)
    return changes.reshape(2, -1, *shape)


def _add_later_units(result: Array, chunk: Chunk, moves: UnitMoves, changes: Array, unit: int) -> None:
    """Pairs in different units of a layer, whose changes add exactly."""
    base, positions, count = chunk.trace, moves.positions.T.ravel(), moves.batch_size(chunk, 4)
    start, stop = unit * moves.rows, (unit + 1) * moves.rows
    for first in tiles(start, stop, max(min(count, 4), count // (len(positions) - stop))):
        moved = base.value(moves.entry) + changes[:, None, first, None]
        corners = np.empty((2, 2, first.stop - first.start, len(positions)))
        for second in tiles(stop, len(positions), count // (first.stop - first.start)):
            values = (moved + changes[:, None, second]).reshape(-1, *changes.shape[2:])
            store_losses(corners[..., second], chunk, forward_held(base, {}, {moves.entry: values}))
        result[np.ix_(positions[first], positions[stop:])] += mixed_difference(corners[..., stop:])


def _add_same_unit(result: Array, chunk: Chunk, moves: UnitMoves, row: int) -> None:
    """Pairs that feed one unit, for all units at once: both shifts go through its activation together."""
    shifts = moves.shifts(chunk.trace, slice(row, row + 1))
    corners = np.array([moves.losses(chunk, chunk.trace, row, offset) for offset in shifts])
    result[moves.positions[row], moves.positions[row:]] += mixed_difference(corners)
