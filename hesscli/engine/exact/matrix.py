"""The whole matrix: each block from the driver that suits its weights."""

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Shard
from hesscli.engine.exact.blocks import HessianBlocks
from hesscli.engine.exact.by_time_step import TimeStep, add_recurrent_rows, find_time_steps
from hesscli.engine.exact.by_unit import add_unit_blocks
from hesscli.engine.exact.by_weight import add_weight_rows
from hesscli.engine.exact.dead_units import without_dead_units
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.ties import through_untied, untied

# By unit the cost grows as the square of the count of uses, and by weight in proportion.
_MAX_DENSE_USES = 3


def exact_hessian(objective: Objective) -> Array:
    """Return H, (W, W), in float64 and exactly symmetric, with the weight penalty's curvature."""
    matrix = objective.total(_matrix)
    np.einsum("ii->i", matrix)[...] += objective.network.penalty.curvature
    return matrix


def layers_by_driver(objective: Objective) -> list[set[str]]:
    """Return the names of the layers whose rows are formed by time step, by weight and by unit."""
    layout, (shard, sources) = objective.network.layout, untied(objective.shard)
    *drivers, _ = _choose_drivers(shard)
    last = {matrix: int(sources[positions].max()) for matrix, positions in shard.graph.positions.items()}
    return [{layout.tensor_at(last[matrix]).layer for matrix in matrices} for matrices in drivers]


def _choose_drivers(shard: Shard) -> tuple[dict[int, list[TimeStep]], list[int], list[int], list[int]]:
    """Return the matrices to form by time step, by weight and by unit, and the ranking of them all."""
    graph = shard.graph
    dense = graph.dense_matrices(_MAX_DENSE_USES)
    shared = [matrix for matrix in graph.uses if matrix not in dense]
    ranking, recurrent = shared + dense, {}
    for rank, matrix in enumerate(shared):
        others = frozenset(step for later in ranking[rank + 1 :] for step in graph.uses[later])
        if time_steps := find_time_steps(shard, matrix, others):
            recurrent[matrix] = time_steps
    return recurrent, [matrix for matrix in shared if matrix not in recurrent], dense, ranking


def _matrix(shard: Shard) -> Array:
    if shard.graph.tied:
        matrix = through_untied(_matrix, shard)
        return (matrix + matrix.T) / 2  # mirrored entries were summed in different orders
    shard = without_dead_units(shard)
    recurrent, shared, dense, ranking = _choose_drivers(shard)
    with threads.single_threaded_blas():
        blocks = HessianBlocks(shard, ranking)
        for time_steps in recurrent.values():
            add_recurrent_rows(shard, blocks, time_steps)
        if shared:
            add_weight_rows(shard, blocks, shared)
        if dense:
            add_unit_blocks(shard, blocks, dense)
        values = blocks.finish(symmetric=dense)
        bands = np.array_split(values, shard.compute.workers)
        threads.parallel_map(lambda band: require_finite(band, "Hessian"), bands, len(bands))
    return values
