"""Hessian-vector products (Pearlmutter): tangents forward, then the tangents of the cotangents backward.

H v = sum over weight uses of  z R(d)^T + R(z) d^T.

With d = 0, as on a linearised objective, what is left is the Gauss-Newton product J^T M J v.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, on_host, tiles
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.optimised.matrices import FoldedMatrix
from hesscli.engine.optimised.replay import FastShard, fast_shard
from hesscli.engine.passes import ByMatrix, ByNode, cotangent_terms, cross_terms, pull_back

LossCurvature = Callable[[Chunk, ByNode], list[tuple[int, Array]]]  # as `Chunk.loss_curvature`


def hessian_product(
    objective: Objective, directions: Array, curvature: LossCurvature = Chunk.loss_curvature
) -> Array:
    """Return H v for directions (W,) or (T, W), in the objective's dtype. The forward pass is kept.

    Another `curvature` takes the place of the loss's M.
    """
    stacked = np.atleast_2d(np.asarray(directions, objective.compute.dtype))
    products = objective.total(_products, stacked, curvature)
    if objective.network.penalty.is_curved:
        products += objective.network.penalty.curvature * stacked
    require_finite(products, "Hessian")
    return products.reshape(directions.shape)


def _products(shard: Shard, directions: Array, curvature: LossCurvature) -> Array:
    fast = fast_shard(shard, summed=True)
    directions = fast.converted(directions)
    products = np.zeros_like(directions)
    # The matrices' tangents, and each thread's sums, are held for this many directions at once.
    values = sum(fast.matrices[matrix].size for matrix in fast.graph.uses)
    for some in tiles(0, len(directions), 8 * shard.compute.workspace_values // max(values, 1)):
        _add_products(products[some], fast, directions[some], curvature)
    return on_host(products)


def add_folding_curvature(products: Array, shard: FastShard, directions: Array) -> None:
    """Add the part of H v, (T, W), that is due to folded matrices being bilinear in the weights."""
    direct = shard.direct
    for matrix in () if shard.linearised else direct.graph.uses:
        folded = direct.graph.matrices[matrix]
        if isinstance(folded, FoldedMatrix) and folded.gain and matrix in direct.gradient_terms():
            folded.add_second_order(products, direct.gradient_terms()[matrix], directions)


def _add_products(products: Array, shard: FastShard, directions: Array, curvature: LossCurvature) -> None:
    matrices = shard.graph.matrices
    add_folding_curvature(products, shard, directions)
    along = {matrix: matrices[matrix].tangent(directions) for matrix in shard.graph.uses}
    along = {matrix: direction for matrix, direction in along.items() if direction.any()}
    work = partial(_chunk_terms, along, len(directions), curvature)
    for matrix, term in shard.sum(work, "Hessian products").items():
        matrices[matrix].add_into(products, term)


def _chunk_terms(along: ByMatrix, count: int, curvature: LossCurvature, chunk: Chunk) -> ByMatrix:
    """Return a chunk's share of H v by matrix, for the matrices' tangents along `count` directions."""
    at_once = (
        chunk.compute.for_products().workspace_values
        // 4
        // (len(chunk) * chunk.trace.graph.values_per_sample)
    )
    parts = [
        threads.sums_by_key(_terms({m: tangent[some] for m, tangent in along.items()}, curvature, chunk))
        for some in tiles(0, count, at_once)
    ]
    return parts[0] if len(parts) == 1 else {m: np.concatenate([part[m] for part in parts]) for m in parts[0]}


def _terms(along: ByMatrix, curvature: LossCurvature, chunk: Chunk) -> Iterator[tuple[int, Array]]:
    """Yield (matrix, term). R(z) d^T is taken on the way forward, while R(z) is in the cache."""
    trace, graph = chunk.differentiated, chunk.trace.graph
    uses, scored, tangents = graph.use_steps, {state.term.node for state in chunk.terms}, dict[int, Array]()
    for step, finished in graph.tangent_order:
        op, state = graph.op(step), trace.states[step]
        incoming = [tangents.get(source) for source in graph.nodes[step].inputs]
        if any(tangent is not None for tangent in incoming):
            tangents[step] = op.tangent(state, incoming)
        if step in uses:
            yield from cross_terms(trace, tangents, frozenset([step]))
            if (use := graph.use(step)).matrix in along:
                own = use.apply(along[use.matrix], state.inputs)
                tangents[step] = np.add(own, tangents[step], out=own) if step in tangents else own
        for node in finished:
            if node not in scored:
                tangents.pop(node, None)
    yield from cotangent_terms(
        trace, pull_back(trace, curvature(chunk, tangents), uses, tangents, along), uses
    )
