"""Hessian-vector products (Pearlmutter): tangents forward, then the tangents of the cotangents backward.

H v = sum over weight uses of  z R(d)^T + R(z) d^T.

With d = 0, as on a linearised objective, what is left is the Gauss-Newton product J^T M J v.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import CHUNK_VALUES, Chunk, Shard
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.passes import ByNode, Trace, cotangent_terms, pull_back, push_forward
from hesscli.network.ops.weights import Affine


def hessian_product(objective: Objective, directions: Array) -> Array:
    """H v for directions of shape (W,) or (T, W). The forward pass is kept for the next call."""
    stacked = np.atleast_2d(directions)
    products = objective.total(_products, stacked)
    products += objective.network.penalty.curvature * stacked
    require_finite(products, "Hessian")
    return products.reshape(directions.shape)


def cross_terms(trace: Trace, tangents: ByNode, uses: frozenset[int]) -> Iterator[tuple[int, Array]]:
    """Yield (matrix, R(z) d^T as (T, I, G, J)) at each of some uses."""
    for step in sorted(uses):
        use, cotangent = trace.graph.use(step), trace.states[step].cotangent
        incoming = [tangents.get(source) for source in trace.graph.nodes[step].inputs]
        if isinstance(use, Affine) and cotangent is not None and any(t is not None for t in incoming):
            yield use.matrix, use.weight_gradient(incoming, cotangent, with_bias=False)


def _products(shard: Shard, directions: Array) -> Array:
    def of_chunk(chunk: Chunk) -> Array:
        products = np.zeros(directions.shape)
        values = max(len(chunk) * shard.graph.values_per_sample, shard.weights.size)
        count = max(1, 8 * CHUNK_VALUES // values)
        for start in range(0, len(directions), count):
            some = slice(start, start + count)
            _add_products(products[some], chunk, directions[some])
        return products

    # One size of chunk whatever the count of directions, so that the kept passes serve every call.
    return shard.sum(of_chunk, "Hessian products", keep=True)


def _add_products(products: Array, chunk: Chunk, directions: Array) -> None:
    trace = chunk.differentiated
    graph = trace.graph
    along = {matrix: graph.matrices[matrix].values(directions) for matrix in graph.uses}
    along = {matrix: direction for matrix, direction in along.items() if direction.any()}
    seeds = {
        step: graph.use(step).apply(direction, trace.states[step].inputs)
        for matrix, direction in along.items()
        for step in graph.uses[matrix]
    }
    tangents = push_forward(trace, seeds)
    uses = graph.use_steps
    backward = pull_back(trace, chunk.loss_curvature(tangents), uses, tangents, along)
    for matrix, term in chain(cotangent_terms(trace, backward, uses), cross_terms(trace, tangents, uses)):
        graph.matrices[matrix].add_into(products, term)
