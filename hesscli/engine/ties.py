"""Whole matrices of networks with tied weights, from drivers that need each weight in one place.

Each entry of each weight matrix gets a weight of its own, w' = P w + the frozen entries. Then H = P^T H' P.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.engine.chunks import Shard
from hesscli.network.graph import WeightMatrix


def untied_size(shard: Shard) -> int:
    """Return the side of the largest matrix that is held while H is formed: W, or with ties W' if more."""
    uses = (shard.graph.use(steps[0]) for steps in shard.graph.uses.values())
    entries = sum(use.rows * use.groups * use.units for use in uses)
    return max(shard.weights.size, entries)


def untied(shard: Shard) -> tuple[Shard, Indices]:
    """Return the same function of w', and the position in w of each of its W' weights, or -1 if frozen."""
    graph = shard.graph
    if not graph.tied:
        return shard, np.arange(shard.weights.size)
    matrices, stop = list(graph.matrices), 0
    for index, positions in graph.positions.items():
        matrices[index] = WeightMatrix(
            np.arange(stop, stop := stop + positions.size).reshape(positions.shape)
        )
    weights = np.concatenate([shard.matrices[index].ravel() for index in graph.positions])
    sources = np.concatenate([positions.ravel() for positions in graph.positions.values()])
    return replace(shard, graph=replace(graph, matrices=tuple(matrices)), weights=weights), sources


def through_untied(job: Callable[..., Array], shard: Shard, *by_weight: Array) -> Array:
    """Return P^T M P, (W, W), for M = job(untied shard, *arrays), given those arrays as (W,)."""
    from scipy.sparse import csr_array  # slow to import, and only ties need it

    expanded, sources = untied(shard)
    (trained,) = np.nonzero(sources >= 0)
    sums = csr_array((np.ones(len(trained)), (sources[trained], trained)), (shard.weights.size, len(sources)))
    return np.ascontiguousarray(sums @ job(expanded, *(array[sources] for array in by_weight)) @ sums.T)
