"""Each sample's own Jacobian with respect to the weights: the vectors b of the outer product."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard, TermState
from hesscli.engine.passes import Trace, pull_back
from hesscli.network.graph import Graph, Network, to_stored
from hesscli.network.records import Dataset


def output_jacobians(network: Network, inputs: Sequence[Array], node: int) -> Iterator[tuple[Array, Array]]:
    """Yield a node's values (n, K) and their Jacobians (n, K, W), for chunks of the rows in order.

    The node is an output's, or the logits' beneath it. Its K values are flattened in Keras's order.
    """
    graph = network.graph.pruned([node])
    shard = Shard(graph, network.weights, Dataset(tuple(inputs), ()), ())
    channels, *positions = graph.nodes[node].shape
    count = graph.size(node)
    units = np.moveaxis(to_stored(np.eye(count).reshape(count, *positions, channels)), -1, 0)[..., None]

    def of_chunk(chunk: Chunk) -> tuple[Array, Array]:
        values = chunk.trace.value(node)
        cotangents = np.broadcast_to(units, (count, *values.shape))
        flat = values.swapaxes(0, -1).reshape(len(chunk), count)
        return flat, _pulled_to_weights(chunk.trace, node, cotangents, network.weights.size)

    return shard.map(of_chunk, "Jacobians", _copies(graph, count, network.weights.size))


def outer_product_factors(shard: Shard) -> Iterator[tuple[Array, Array]]:
    """Yield chunks of vectors b (n, W) and signs s (n,), such that the Gauss-Newton matrix is sum s b b^T.

    With M = L diag(s) L^T for each sample and term, the b are the columns of J^T L. A loss that is convex in
    the network's output has no negative sign.
    """
    size = shard.weights.size
    count = sum(shard.graph.size(term.node) for term in shard.terms)

    def of_chunk(chunk: Chunk) -> tuple[Array, Array]:
        vectors, signs = [np.empty((0, size))], [np.empty(0)]
        for state in chunk.terms:
            if state.times_curvature is not None:
                roots, sign = _curvature_roots(state)
                vectors.append(_pulled_to_weights(chunk.trace, state.term.node, roots, size)[sign != 0])
                signs.append(sign[sign != 0])
        return np.concatenate(vectors), np.concatenate(signs)

    return shard.map(of_chunk, "Outer products", _copies(shard.graph, count, size))


def _curvature_roots(state: TermState) -> tuple[Array, Array]:
    """Return the columns of L as cotangents (K * P, K, *positions, N), and s (N, K * P), for P positions."""
    classes, *positions, rows = shape = state.prediction.shape
    places = prod(positions)
    roots, signs = state.term.formula.curvature_root(
        state.prediction, state.target, state.branch, state.weight
    )
    apart = np.einsum("rkpn,pq->rpkqn", roots.reshape(classes, classes, places, rows), np.eye(places))
    return apart.reshape(-1, *shape), signs.reshape(-1, rows).T


def _pulled_to_weights(trace: Trace, node: int, cotangents: Array, size: int) -> Array:
    """Return J^T cotangent for each sample apart: (T, *node's shape, N) to (N, T, W)."""
    graph, count, rows = trace.graph, len(cotangents), cotangents.shape[-1]
    jacobians = np.zeros((rows, count, size))
    for step, cotangent in pull_back(trace, [(node, cotangents)], graph.use_steps):
        if step not in graph.use_steps:
            continue
        use = graph.use(step)
        z = use.design(trace.states[step].inputs, slice(None)).reshape(use.rows, use.groups, -1, rows)
        d = cotangent.reshape(count, use.groups, use.units, -1, rows)
        terms = np.einsum("igpn,tgjpn->ntigj", z, d, optimize=z.shape[2] > 1)
        graph.matrices[use.matrix].add_into(jacobians, terms)
    return jacobians


def _copies(graph: Graph, count: int, size: int) -> int:
    """Return the memory of `count` Jacobians of one sample, in forward passes, for sizing the chunks."""
    uses = map(graph.use, graph.use_steps)
    design = max((use.rows * use.groups * prod(use.positions) for use in uses), default=0)
    return count + 2 * (count * size + design) // graph.values_per_sample
