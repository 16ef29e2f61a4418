"""Each sample's own Jacobian with respect to the weights, and its products with directions in them."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.engine.chunks import Chunk, Shard, Term, TermState
from hesscli.engine.optimised.replay import FastShard, fast_shard
from hesscli.engine.passes import push_forward
from hesscli.engine.sample_gradients import SampleGradients
from hesscli.network.graph import Graph, Network
from hesscli.network.losses import without_options
from hesscli.network.records import Dataset
from hesscli.threads import Result


class NodeValues:
    """The V values that some nodes have on each of some rows: end to end, each flat in the reader's order."""

    def __init__(self, network: Network, inputs: Sequence[Array], nodes: Sequence[int]) -> None:
        graph, data = network.graph.pruned(nodes), Dataset(tuple(inputs), ())
        terms = tuple(Term(without_options("sse"), node, 0.0) for node in nodes)  # they only read the nodes
        self.nodes, self.size = nodes, sum(map(graph.size, nodes))
        self.shard = Shard(graph, network.weights, data, terms)

    def backward(
        self, work: Callable[[SampleGradients, list[tuple[int, Array]]], Result], held: int
    ) -> Iterator[tuple[Array, Result]]:
        """Yield the values (n, V) of each chunk of rows, and `work` on a cotangent for each of the V.

        `work` holds `held` numbers for each row, beside the backward passes.
        """
        fast, graph = fast_shard(self.shard), self.shard.graph
        units = unflattened(graph, self.nodes, np.eye(self.size)[..., None])

        def of_rows(rows: slice) -> tuple[Array, Result]:
            chunk = fast.whole_chunk(rows)
            initial = [
                (node, np.broadcast_to(unit, (*unit.shape[:-1], len(chunk))))
                for node, unit in zip(self.nodes, units, strict=True)
            ]
            return self._values(chunk), work(SampleGradients(fast, chunk), initial)

        return fast.map_rows(of_rows, "Error bars", self.size + held // fast.graph.values_per_sample)

    def forward(self, directions: Array) -> tuple[Array, Array]:
        """Return the values (N, V), and their tangents (S, N, V) along directions (S, W)."""
        fast = fast_shard(self.shard)
        graph = fast.graph
        along = {matrix: graph.matrices[matrix].tangent(directions) for matrix in graph.uses}

        def of_rows(rows: slice) -> tuple[Array, Array]:
            chunk = fast.whole_chunk(rows)
            uses = {step: graph.use(step) for step in graph.use_steps}
            own = {
                step: use.apply(along[use.matrix], chunk.trace.states[step].inputs)
                for step, use in uses.items()
            }
            found = push_forward(chunk.trace, own)
            tangents = [
                found.get(node, np.zeros((len(directions), *chunk.trace.value(node).shape)))
                for node in self.nodes
            ]
            return self._values(chunk), flattened(tangents, 1)

        values, tangents = zip(*fast.map_rows(of_rows, "Error bars", 2 * len(directions)), strict=True)
        return np.concatenate(values), np.concatenate(tangents, axis=1)

    def _values(self, chunk: Chunk) -> Array:
        return flattened([state.prediction for state in chunk.terms])


def flattened(values: Sequence[Array], lead: int = 0) -> Array:
    """Return (..., N, V) for the values (..., C, *positions, N) of some nodes, with so many leading axes."""
    rows = [value.swapaxes(lead, -1) for value in values]
    return np.concatenate([row.reshape(*row.shape[: lead + 1], -1) for row in rows], axis=-1)


def unflattened(graph: Graph, nodes: Sequence[int], flat: Array) -> list[Array]:
    """Return each node's (..., C, *positions, M) from (..., V, M)."""
    parts = np.split(flat, np.cumsum([graph.size(node) for node in nodes[:-1]], dtype=np.intp), axis=-2)
    shapes, lead = (graph.nodes[node].shape for node in nodes), flat.shape[:-2]
    return [
        np.moveaxis(part.reshape(*lead, *positions, channels, flat.shape[-1]), -2, len(lead))
        for part, (channels, *positions) in zip(parts, shapes, strict=True)
    ]


def loss_values(shard: Shard) -> int:
    """Return the count of values that the loss reads of one row."""
    return sum(shard.graph.size(term.node) for term in shard.terms)


def outer_product_factors(shard: Shard) -> Iterator[tuple[Array, Array]]:
    """Yield chunks of vectors b (n, W) and signs s (n,), such that the Gauss-Newton matrix is sum s b b^T.

    With M = L diag(s) L^T for each sample and term, the b are the columns of J^T L. A loss that is convex in
    the network's output has no negative sign.
    """
    fast, size = fast_shard(shard), shard.weights.size

    def of_rows(rows: slice) -> tuple[Array, Array]:
        chunk = fast.whole_chunk(rows)
        samples, vectors, signs = SampleGradients(fast, chunk), [np.empty((0, size))], [np.empty(0)]
        for state in chunk.terms:
            if state.times_curvature is not None:
                roots, sign = curvature_roots(state)
                vectors.append(samples.jacobians([(state.term.node, roots)])[sign != 0])
                signs.append(sign[sign != 0])
        return np.concatenate(vectors), np.concatenate(signs)

    return fast.map_rows(of_rows, "Outer products", _copies(fast, loss_values(shard)))


def curvature_roots(state: TermState) -> tuple[Array, Array]:
    """Return the columns of L as cotangents (K * P, K, *positions, N), and s (N, K * P), for P positions."""
    classes, *positions, rows = shape = state.prediction.shape
    places = prod(positions)
    roots, signs = state.term.formula.curvature_root(
        state.prediction, state.target, state.branch, state.weight
    )
    apart = np.einsum("rkpn,pq->rpkqn", roots.reshape(classes, classes, places, rows), np.eye(places))
    return apart.reshape(-1, *shape), signs.reshape(-1, rows).T


def root_cotangents(
    chunk: Chunk, at_once: int, draws: int | None, seed: int = 0
) -> Iterator[list[tuple[int, Array]]]:
    """Yield batches of cotangents l, by node, whose sum of l l^T is the positive part of M on each row.

    They are the columns of its root, or with `draws` so many random mixes of them, which give it on average.
    """
    roots = [
        (state, state.term.formula.times_root(state.prediction, state.target, state.branch, state.weight))
        for state in chunk.terms
        if state.times_curvature is not None
    ]
    if draws is not None:
        rng, signs = np.random.default_rng([chunk.rows.start, seed]), np.array([-1, 1]) / np.sqrt(draws)
        for some in tiles(0, draws, at_once):
            shapes = ((some.stop - some.start, *state.prediction.shape) for state, _ in roots)
            mixes = (rng.choice(signs, shape) for shape in shapes)
            yield [
                (state.term.node, times_root(mix))
                for (state, times_root), mix in zip(roots, mixes, strict=True)
            ]
        return
    for state, times_root in roots:
        shape = state.prediction.shape[:-1]
        for some in tiles(0, prod(shape), at_once):
            columns = times_root(
                np.eye(some.stop - some.start, prod(shape), some.start).reshape(-1, *shape, 1)
            )
            if (is_used := columns.reshape(len(columns), -1).any(1)).any():
                yield [(state.term.node, columns[is_used])]


def _copies(shard: FastShard, count: int) -> int:
    """Return the memory of `count` Jacobians of one sample, in forward passes, for sizing the chunks."""
    held = 2 * (count * shard.weights.size + shard.direct.graph.values_per_sample)
    return count + held // shard.graph.values_per_sample
