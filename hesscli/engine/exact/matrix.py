"""The whole matrix: each block from the kind of seed that suits it."""

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Shard
from hesscli.engine.exact.blocks import Blocks
from hesscli.engine.exact.unit_seeds import add_unit_blocks, used_once
from hesscli.engine.exact.weight_seeds import add_weight_rows
from hesscli.engine.objective import Objective, require_finite


def exact_hessian(objective: Objective, gauss_newton: bool = False) -> Array:
    """(W, W), exactly symmetric, with the weight penalty's curvature."""
    matrix = objective.total(_matrix, gauss_newton)
    np.einsum("ii->i", matrix)[...] += objective.network.penalty.curvature
    return matrix


def _matrix(shard: Shard, gauss_newton: bool) -> Array:
    dense = used_once(shard.graph)
    shared = [matrix for matrix in shard.graph.uses if matrix not in dense]
    with threads.single_threaded_blas():
        blocks = Blocks(shard.graph, shard.weights.size, ranking=shared + dense)
        if shared:
            add_weight_rows(shard, blocks, shared, gauss_newton)
        if dense:
            add_unit_blocks(shard, blocks, dense, gauss_newton)
        matrix = blocks.finish(symmetric=dense)
    with np.errstate(all="ignore"):
        require_finite(matrix @ np.ones(len(matrix)), "Hessian")
    return matrix
