"""The whole matrix: each block from the kind of seed that suits it."""

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Shard
from hesscli.engine.exact.blocks import Blocks
from hesscli.engine.exact.dead_units import without_dead_units
from hesscli.engine.exact.recurrence import find_stages
from hesscli.engine.exact.stage_seeds import add_stage_rows, fits
from hesscli.engine.exact.unit_seeds import add_unit_blocks
from hesscli.engine.exact.weight_seeds import add_weight_rows
from hesscli.engine.objective import Objective, require_finite

# The cost of unit seeds grows as the square of the count of uses, and that of weight seeds in proportion.
_MOST_DENSE_USES = 3


def exact_hessian(objective: Objective, gauss_newton: bool = False) -> Array:
    """(W, W), exactly symmetric, with the weight penalty's curvature."""
    matrix = objective.total(_matrix, gauss_newton)
    np.einsum("ii->i", matrix)[...] += objective.network.penalty.curvature
    return matrix


def _matrix(shard: Shard, gauss_newton: bool) -> Array:
    shard = without_dead_units(shard)
    dense = shard.graph.dense_matrices(_MOST_DENSE_USES)
    shared = [matrix for matrix in shard.graph.uses if matrix not in dense]
    with threads.single_threaded_blas():
        blocks = Blocks(shard.graph, shard.weights.size, ranking=shared + dense)
        seeded = []
        for matrix in shared:
            others = blocks.later_uses(matrix).difference(shard.graph.uses[matrix])
            if (stages := find_stages(shard, matrix, others)) and fits(shard.graph, stages):
                add_stage_rows(shard, blocks, stages, gauss_newton)
            else:
                seeded.append(matrix)
        if seeded:
            add_weight_rows(shard, blocks, seeded, gauss_newton)
        if dense:
            add_unit_blocks(shard, blocks, dense, gauss_newton)
        values = blocks.finish(symmetric=dense)
        threads.for_each(lambda band: require_finite(band, "Hessian"), np.array_split(values, threads.COUNT))
    return values
