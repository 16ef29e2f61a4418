"""Hessian-vector products (Pearlmutter): tangents forward, then the tangents of the cotangents backward.

H v = sum over weight uses of  z R(d)^T + R(z) d^T.

With d = 0, as on a linearised objective, what is left is the Gauss-Newton product J^T M J v.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.passes import ByNode, Trace, cotangent_terms, pull_back, push_forward
from hesscli.network.ops.weights import Affine


def hessian_product(objective: Objective, directions: Array) -> Array:
    """Return H v for directions (W,) or (T, W), in the objective's dtype. The forward pass is kept."""
    stacked = np.atleast_2d(np.asarray(directions, objective.compute.dtype))
    # One size of chunk whatever the count of directions, so that the kept passes serve every call.
    products = objective.sum(partial(_products, stacked), "Hessian products")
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


def _products(directions: Array, chunk: Chunk) -> Array:
    products = np.zeros(directions.shape, directions.dtype)
    values = max(len(chunk) * chunk.trace.graph.values_per_sample, directions.shape[1])
    for some in tiles(0, len(directions), chunk.compute.workspace_values // values):
        _add_products(products[some], chunk, directions[some])
    return products


def _add_products(products: Array, chunk: Chunk, directions: Array) -> None:
    trace = chunk.differentiated
    graph = trace.graph
    along = {matrix: graph.matrices[matrix].tangent(directions) for matrix in graph.uses}
    along = {matrix: direction for matrix, direction in along.items() if direction.any()}
    initial = {
        step: graph.use(step).apply(direction, trace.states[step].inputs)
        for matrix, direction in along.items()
        for step in graph.uses[matrix]
    }
    tangents = push_forward(trace, initial)
    uses = graph.use_steps
    backward = pull_back(trace, chunk.loss_curvature(tangents), uses, tangents, along)
    for matrix, term in chain(cotangent_terms(trace, backward, uses), cross_terms(trace, tangents, uses)):
        graph.matrices[matrix].add_into(products, term)
