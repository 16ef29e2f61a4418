"""The whole matrix: each block from the kind of seed that suits it."""

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Shard
from hesscli.engine.exact.blocks import Blocks
from hesscli.engine.exact.dead_units import without_dead_units
from hesscli.engine.exact.recurrence import Stage, find_stages
from hesscli.engine.exact.stage_seeds import add_stage_rows, fits
from hesscli.engine.exact.unit_seeds import add_unit_blocks
from hesscli.engine.exact.weight_seeds import add_weight_rows
from hesscli.engine.objective import Objective, require_finite

# The cost of unit seeds grows as the square of the count of uses, and that of weight seeds in proportion.
_MAX_DENSE_USES = 3


def exact_hessian(objective: Objective, always_prune: bool = False) -> Array:
    """(W, W), exactly symmetric, with the weight penalty's curvature.

    `always_prune` takes out dead units as on many rows. It changes the path, and not the result.
    """
    matrix = objective.total(_matrix, always_prune)
    np.einsum("ii->i", matrix)[...] += objective.network.penalty.curvature
    return matrix


def layers_by_driver(objective: Objective) -> list[set[str]]:
    """Return the names of the layers whose rows come from stage seeds, weight seeds and unit seeds."""
    layout, graph = objective.network.layout, objective.shard.graph
    staged, seeded, dense, _ = _choose_drivers(objective.shard)
    positions = ([graph.matrices[matrix].positions for matrix in some] for some in (staged, seeded, dense))
    return [{layout.tensor_at(int(p.flat[0])).layer for p in some if p is not None} for some in positions]


def _choose_drivers(shard: Shard) -> tuple[dict[int, list[Stage]], list[int], list[int], list[int]]:
    """Return the matrices for stage seeds, weight seeds and unit seeds, and the ranking of them all."""
    graph = shard.graph
    dense = graph.dense_matrices(_MAX_DENSE_USES)
    shared = [matrix for matrix in graph.uses if matrix not in dense]
    ranking, staged = shared + dense, {}
    for rank, matrix in enumerate(shared):
        others = frozenset(step for later in ranking[rank + 1 :] for step in graph.uses[later])
        if (stages := find_stages(shard, matrix, others)) and fits(graph, stages):
            staged[matrix] = stages
    return staged, [matrix for matrix in shared if matrix not in staged], dense, ranking


def _matrix(shard: Shard, always_prune: bool) -> Array:
    shard = without_dead_units(shard, always_prune)
    staged, seeded, dense, ranking = _choose_drivers(shard)
    with threads.single_threaded_blas():
        blocks = Blocks(shard.graph, shard.weights.size, ranking)
        for stages in staged.values():
            add_stage_rows(shard, blocks, stages)
        if seeded:
            add_weight_rows(shard, blocks, seeded)
        if dense:
            add_unit_blocks(shard, blocks, dense)
        values = blocks.finish(symmetric=dense)
        threads.for_each(lambda band: require_finite(band, "Hessian"), np.array_split(values, threads.COUNT))
    return values
