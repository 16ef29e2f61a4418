"""Sums over chunks of samples: this splits the rows, runs forward passes and reports progress."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, Shape, matching, tiles
from hesscli.engine.compute import MAX_ROWS, Compute
from hesscli.engine.passes import ByNode, Trace, forward, pull_back
from hesscli.network.graph import Graph, to_stored
from hesscli.network.losses import Loss, TimesCurvature
from hesscli.network.ops.weights import WeightUse
from hesscli.network.records import Dataset
from hesscli.threads import Item, Result


@dataclass(frozen=True)
class Term:
    formula: Loss
    node: int
    scale: float  # the loss weight over the reduction's divisor, which is that of all the data
    output: int | None = None  # whose target and sample weights it reads; None for a penalty
    mask: int | None = None
    smoothing: float = 0.0
    classes: int = 1
    ignored: int | None = None  # a label whose terms are masked
    total: float = 0.0  # the count of terms in all the data, each taken by its mask and its sample weight

    def factors(self, trace: Trace, data: Dataset) -> tuple[Array | float, Array | None]:
        """Return the mask and any sample weights, which broadcast against (positions..., N)."""
        shape = trace.graph.nodes[self.node].shape
        mask: Any = 1.0 if self.mask is None else trace.value(self.mask)[0]
        if self.ignored is not None:
            labelled = self.is_labelled(data, shape)
            mask = labelled if self.mask is None else mask * np.asarray(labelled, like=mask)
        if self.output is None or (weights := data.sample_weights.get(self.output)) is None:
            return mask, None
        return mask, np.moveaxis(weights.reshape((weights.shape + (1,) * len(shape))[: len(shape)]), 0, -1)

    def is_labelled(self, data: Dataset, shape: Shape) -> Array:
        """Return (positions..., N): False for the ignored label, and for one-hot targets without another."""
        rows = data.targets[self.output or 0]
        assert rows is not None
        rows = rows.reshape(len(rows), *shape[1:], -1)
        others = (
            rows != self.ignored
            if rows.shape[-1] == 1
            else (rows != 0) & (np.arange(shape[0]) != self.ignored)
        )
        return np.moveaxis(others.any(-1), 0, -1)

    @property
    def nodes(self) -> tuple[int, ...]:
        """The nodes that it reads."""
        return (self.node,) if self.mask is None else (self.node, self.mask)

    def state(self, trace: Trace, data: Dataset) -> "TermState":
        """Return the term on the rows of a forward pass, in that pass's dtype."""
        prediction = trace.value(self.node)
        rows = None if self.output is None else data.targets[self.output]
        shape = (len(prediction) // self.formula.values_per_target, *prediction.shape[1:-1])
        target = prediction if rows is None else _stored_target(rows, shape)
        if self.smoothing:
            target = target * (1 - self.smoothing) + self.smoothing / self.classes
        mask, weights = (x if x is None else matching(x, prediction) for x in self.factors(trace, data))
        assert mask is not None
        weight = self.scale * mask if weights is None else self.scale * weights * mask
        return TermState(self, prediction, matching(target, prediction), weight, mask, weights)


@dataclass(frozen=True)
class TermState:
    """A term at one chunk, held on the branches that its prediction is on."""

    term: Term
    prediction: Array  # (K, positions..., N)
    target: Array  # the same shape, unless the formula has several values for each target
    weight: Array  # the scale times the next two. All three broadcast against (positions..., N).
    mask: Array
    sample_weights: Array | None

    @cached_property
    def branch(self) -> Any:
        return self.term.formula.branch(self.prediction, self.target)

    @cached_property
    def times_curvature(self) -> TimesCurvature | None:
        """t -> M t, or None where M is zero."""
        return self.term.formula.curvature(self.prediction, self.target, self.branch, self.weight)

    def value(self, prediction: Array) -> Array:
        """Return the chunk's share of the loss, for each entry of any leading axis."""
        terms = self.term.formula.value(prediction, self.target, self.branch) * self.weight
        return terms.sum(axis=tuple(range(1 - self.target.ndim, 0)))

    def gradient(self, prediction: Array) -> Array:
        return self.term.formula.gradient(prediction, self.target, self.branch) * self.weight


@dataclass(eq=False)
class Chunk:
    """Some samples, with their forward pass and their loss terms."""

    rows: slice
    trace: Trace
    terms: tuple[TermState, ...]
    compute: Compute
    linearised: bool  # then it keeps no cotangents, and every op's second-order term vanishes
    _has_cotangents: bool = False

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    def loss(self, trace: Trace) -> Array:
        """Return this chunk's share of the loss, for its own trace or one from `forward_held`."""
        return np.asarray(sum(state.value(trace.value(state.term.node)) for state in self.terms))

    def loss_gradients(self, trace: Trace | None = None) -> list[tuple[int, Array]]:
        """Return each term's node and dE/da there, for its own pass or one from `forward_held`.

        These are the initial cotangents of a gradient pass. The terms are in float64 whatever the pass is in.
        """
        gradients = []
        for state in self.terms:
            value = (trace or self.trace).value(state.term.node)
            gradient = state.gradient(state.prediction if trace is None else value)
            gradients.append((state.term.node, matching(gradient, value)))
        return gradients

    def loss_curvature(self, tangents: ByNode) -> list[tuple[int, Array]]:
        """Return each term's node and M R(a) there: the initial cotangents of a pass for R(d)."""
        return [
            (node, matching(state.times_curvature(tangents[node]), tangents[node]))
            for state in self.terms
            if (node := state.term.node) in tangents and state.times_curvature is not None
        ]

    @property
    def differentiated(self) -> Trace:
        """The trace, with the cotangents that second derivatives need: at weight uses and curved ops."""
        if not self._has_cotangents:
            self.find_cotangents(self.trace.graph.use_steps)
            self._has_cotangents = True
        return self.trace

    def find_cotangents(self, uses: frozenset[int]) -> None:
        """Store those cotangents in the trace, from the loss back to some uses."""
        trace = self.trace
        for node, cotangent in () if self.linearised else pull_back(trace, self.loss_gradients(), uses):
            if isinstance(op := trace.graph.op(node), WeightUse) or op.curved:
                trace.states[node].cotangent = cotangent


@dataclass(frozen=True)
class ChunkGroup:
    """Chunks that are held together while threads add their terms to separate parts of one result."""

    chunks: list[Chunk]
    advance: progress.Advance
    workers: int

    def run(self, work: Callable[[Item, Chunk], object], items: Sequence[Item], share: float = 1.0) -> None:
        """Give each item every chunk in order, on one thread. `share` is this run's part of the progress."""

        def on_all_chunks(item: Item) -> None:
            for chunk in self.chunks:
                work(item, chunk)
                self.advance(share / len(items) / len(self.chunks))

        threads.parallel_map(on_all_chunks, items, self.workers)


@dataclass(frozen=True, eq=False)
class Shard:
    """The rows that one process holds, and all that it needs to sum over them."""

    graph: Graph
    weights: Array
    data: Dataset
    terms: tuple[Term, ...]
    compute: Compute = field(default_factory=Compute)
    linearised: bool = False
    origin: "Shard | None" = field(default=None, init=False, repr=False)  # see `varied`

    @cached_property
    def matrices(self) -> dict[int, Array]:
        """The values of those that the graph uses."""
        used = {op.matrix for op in map(self.graph.op, self.graph.steps) if isinstance(op, WeightUse)}
        return {m: self.converted(self.graph.matrices[m].values(self.weights)) for m in used}

    @property
    def split(self) -> tuple[list[slice], int]:
        """The chunks' rows, and the count of threads to run them on."""
        return self._split(copies=1)

    def varied(self, compute: Compute, linearised: bool) -> "Shard":
        """Return the same function in other arithmetic, or linearised. The two share their first pass."""
        other = replace(self, compute=compute, linearised=linearised)
        vars(other)["origin"] = self.origin or self
        return other

    def converted(self, array: Array) -> Array:
        """Return a float64 array in the dtype, and on the device, of this shard's passes."""
        return array

    def chunk(self, rows: slice) -> Chunk:
        """Return the forward pass on some rows."""
        data = self.data.take(rows)
        trace = forward(self.graph, [self.converted(to_stored(x)) for x in data.inputs], self.matrices)
        terms = tuple(term.state(trace, data) for term in self.terms)
        return Chunk(rows, trace, terms, self.compute, self.linearised)

    def map(self, work: Callable[[Chunk], Result], description: str, copies: int = 1) -> Iterator[Result]:
        """Yield each chunk's result in order. `work` holds about `copies` passes at once."""
        return self.map_rows(lambda rows: work(self.chunk(rows)), description, copies)

    def map_rows(self, work: Callable[[slice], Result], description: str, copies: int) -> Iterator[Result]:
        """Yield the same results, for work that takes a chunk's rows."""
        spans, workers = self._split(copies)
        with progress.task(description, len(spans)) as advance:
            for result in threads.in_order(work, spans, workers):
                advance(1)
                yield result

    def sum(self, work: Callable[[Chunk], Result], description: str) -> Result:
        """Return the sum of the chunks' results, each a new array, or a tuple or dict of them."""
        return self.sum_rows(lambda rows: work(self.chunk(rows)), description)

    def sum_rows(self, work: Callable[[slice], Result], description: str) -> Result:
        """Return the same sum, for work that takes a chunk's rows."""
        spans, workers = self.split

        def of_rows(rows: slice) -> Result:
            result = work(rows)
            advance(1)
            return result

        with progress.task(description, len(spans)) as advance:
            return threads.ordered_sum(of_rows, spans, workers)

    def groups(self, description: str, chunk_rows: int, group_rows: int = MAX_ROWS) -> Iterator[ChunkGroup]:
        """Yield the chunks a few at a time, for a result too large to copy, which each adds to in place."""
        compute, per_sample, workers = self.compute, self.graph.values_per_sample, self.compute.workers
        chunk_rows = min(chunk_rows, compute.chunk_rows, 4 * compute.chunk_values // per_sample)
        spans = tiles(0, len(self.data), chunk_rows)
        group_rows = min(group_rows, MAX_ROWS, 2 * compute.chunk_values // per_sample)
        count = max(1, group_rows // (spans[-1].stop - spans[-1].start))
        starts = range(0, len(spans), count)
        with progress.task(description, len(starts)) as advance:
            for start in starts:
                chunks = threads.parallel_map(self._differentiated, spans[start : start + count], workers)
                yield ChunkGroup(chunks, advance, workers)

    def _differentiated(self, rows: slice) -> Chunk:
        chunk = self.chunk(rows)
        _ = chunk.differentiated
        return chunk

    def _split(self, copies: int) -> tuple[list[slice], int]:
        """Return the chunks' rows, and the count of threads to run them on."""
        compute, per_sample = self.compute, self.graph.values_per_sample * copies
        rows = self.rows_per_chunk(copies)
        workers = compute.workers_for(min(rows, len(self.data)) * per_sample + self.weights.size * copies)
        # Less work than this is done before a second thread has woken.
        is_shared = per_sample * len(self.data) > compute.batch_values // 4
        return tiles(0, len(self.data), rows, workers if is_shared else 1), workers

    def rows_per_chunk(self, copies: int = 1) -> int:
        """Return the most rows in a chunk, for work that holds about `copies` passes at once."""
        compute, per_sample = self.compute, self.graph.values_per_sample * copies
        # A chunk takes enough rows to pay for reading all the weights, and for calling all the ops.
        values = max(
            compute.chunk_values, 4 * self.weights.size * copies, compute.batch_values * len(self.graph.steps)
        )
        return max(1, min(min(values, compute.workspace_values) // per_sample, compute.chunk_rows))


def _stored_target(rows: Array, shape: Shape) -> Array:
    """Return targets or integer labels as (K, positions..., N), for an output stored with `shape`."""
    if rows.size == len(rows) * np.prod(shape):
        return np.ascontiguousarray(to_stored(rows.reshape(len(rows), *shape[1:], shape[0])))
    labels = to_stored(rows.reshape(len(rows), *shape[1:], 1))
    return (np.arange(shape[0]).reshape(-1, *(1,) * len(shape)) == labels).astype(np.float64)
