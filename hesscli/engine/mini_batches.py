"""The loss and its gradient on a few rows, at weights that change with every call.

The graph is rewritten once, and frozen first layers run once for each row. A call then makes only the weight
matrices anew. Every op takes its own branch, as in training.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, Indices
from hesscli.engine.chunks import Chunk, Shard, Term
from hesscli.engine.objective import Objective
from hesscli.engine.optimised.replay import DirectShard, direct_shard
from hesscli.engine.passes import ByMatrix, Trace, cotangent_terms, forward, pull_back
from hesscli.network.graph import Graph, WeightMatrix, to_stored
from hesscli.network.ops.base import OpState
from hesscli.network.ops.weights import WeightUse
from hesscli.network.records import Dataset

_Part = tuple[Dataset, list[Array]]  # a chunk's rows, and its inputs as the graph reads them


class MiniBatch(NamedTuple):
    parts: list[_Part]
    terms: tuple[Term, ...]  # scaled as if these were all the rows
    workers: int


class MiniBatches:
    """Unbiased estimates of an objective without its weight penalty. The losses are taken in float64."""

    def __init__(self, objective: Objective, dtype: type[np.floating]) -> None:
        direct = direct_shard(objective.shard, summed=True)
        self.compute, self.terms = replace(objective.compute, dtype=dtype), direct.terms
        self.graph, self.data = _past_frozen_layers(direct)
        self.weights = objective.network.weights.astype(dtype)
        ops = map(self.graph.op, self.graph.steps)
        used = {op.matrix: self.graph.matrices[op.matrix] for op in ops if isinstance(op, WeightUse)}
        self._frozen = self._values({m: used[m] for m in used.keys() - self.graph.uses}, self.weights)

    def of_rows(self, rows: Indices) -> MiniBatch:
        data, factor = self.data.take(rows), len(self.data) / len(rows)
        spans, workers = Shard(self.graph, self.weights, data, (), self.compute).split
        parts = [
            (part, [self.compute.converted(to_stored(x)) for x in part.inputs])
            for part in map(data.take, spans)
        ]
        return MiniBatch(
            parts, tuple(replace(term, scale=factor * term.scale) for term in self.terms), workers
        )

    def loss(self, weights: Array, batch: MiniBatch) -> float:
        values = self._values(self._matrices(weights), weights) | self._frozen
        return threads.ordered_sum(
            lambda part: _loss(self._chunk(values, batch, part)), batch.parts, batch.workers
        )

    def loss_and_gradient(self, weights: Array, batch: MiniBatch) -> tuple[float, Array]:
        """Return the loss, and its gradient (W,) in the weights' dtype."""
        matrices, gradient = self._matrices(weights), np.zeros_like(weights)
        work = partial(self._differentiated, self._values(matrices, weights) | self._frozen, batch)
        loss, terms = threads.ordered_sum(work, batch.parts, batch.workers)
        for matrix, term in terms.items():
            matrices[matrix].add_into(gradient, term)
        return loss, gradient

    def _matrices(self, weights: Array) -> dict[int, WeightMatrix]:
        return {matrix: self.graph.matrices[matrix].moved(weights) for matrix in self.graph.uses}

    def _values(self, matrices: Mapping[int, WeightMatrix], weights: Array) -> ByMatrix:
        return {index: self.compute.converted(matrix.values(weights)) for index, matrix in matrices.items()}

    def _chunk(self, values: ByMatrix, batch: MiniBatch, part: _Part) -> Chunk:
        data, inputs = part
        trace, nodes = (
            forward(self.graph, inputs, values),
            (node for term in batch.terms for node in term.nodes),
        )
        scored = {node: OpState((), output=np.asarray(trace.value(node), np.float64)) for node in nodes}
        terms = tuple(term.state(Trace(self.graph, scored), data) for term in batch.terms)
        return Chunk(slice(0, len(data)), trace, terms, self.compute, linearised=False)

    def _differentiated(self, values: ByMatrix, batch: MiniBatch, part: _Part) -> tuple[float, ByMatrix]:
        chunk, uses = self._chunk(values, batch, part), self.graph.use_steps
        cotangents = pull_back(chunk.trace, chunk.loss_gradients(), uses)
        return _loss(chunk), threads.sums_by_key(cotangent_terms(chunk.trace, cotangents, uses))


def _loss(chunk: Chunk) -> float:
    return sum(float(state.value(state.prediction)) for state in chunk.terms)


def _past_frozen_layers(direct: DirectShard) -> tuple[Graph, Dataset]:
    """Return the graph after any frozen first layers, and the rows with what those give as their inputs."""
    graph, data = direct.after_frozen(direct.fast), direct.data
    size = 2 * len(data) * sum(map(graph.size, graph.inputs)) * direct.weights.itemsize
    is_by_row = graph.shared_steps.isdisjoint(graph.inputs)
    if not (direct.has_frozen_layers and is_by_row and direct.compute.can_keep(size, direct.weights.size)):
        return direct.fast, data
    chunks = direct.map(
        lambda chunk: [chunk.trace.value(x).swapaxes(0, -1) for x in graph.inputs], "Frozen layers"
    )
    inputs = tuple(np.concatenate(parts) for parts in zip(*chunks, strict=True))
    return graph, Dataset(inputs, data.targets, sample_weights=data.sample_weights)
