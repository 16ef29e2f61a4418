"""The whole Hessian from gradients alone (Bishop 5.91), in O(W^2) operations for each sample.

H_qp = [g_p(w_q + h_q) - g_p(w_q - h_q)] / (2 h_q)
"""

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.differences.dense_moves import DenseMoves, is_dense_in_a_chain
from hesscli.engine.differences.moves import moves_by_matrix
from hesscli.engine.objective import Objective

_CHUNK_ROWS = 512
_BATCH_VALUES = 1 << 21


def gradient_difference_hessian(objective: Objective, steps: Array | float) -> Array:
    """(W, W), with row q from moving weight q. It is not symmetrised, so its asymmetry shows its error."""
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
    result = np.zeros((len(steps), len(steps)))
    every = [
        DenseMoves(shard, moves.matrix, steps) if is_dense_in_a_chain(moves) else moves
        for moves in moves_by_matrix(shard, steps)
    ]
    values = shard.graph.values_per_sample * min(_CHUNK_ROWS, len(shard.data)) + len(steps)
    count = max(1, _BATCH_VALUES * max(1, len(shard.graph.steps) // 16) // (2 * values))

    def add_rows(item: tuple[int, slice], chunk: Chunk) -> None:
        moves, rows = every[item[0]], item[1]
        for units, changes in moves.gradient_changes(chunk, rows, count):
            result[moves.positions[rows, units].ravel()] += changes

    items = [(index, rows) for index, moves in enumerate(every) for rows in moves.row_tiles(count)]
    for wave in shard.waves("Gradient differences", _CHUNK_ROWS):
        wave.run(add_rows, items)
    return result
