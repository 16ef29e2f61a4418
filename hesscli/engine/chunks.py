"""Sums over chunks of samples: the one place that bounds memory, reports progress and uses the cores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, tiles
from hesscli.engine.passes import ByNode, Trace, forward, pull_back
from hesscli.engine.terms import Term, TermState, stored_target
from hesscli.network.graph import Graph, to_stored
from hesscli.network.ops.weights import WeightUse
from hesscli.network.records import Dataset

Item = TypeVar("Item")
Result = TypeVar("Result")

# Float64 values in one pass over a chunk. Larger chunks fall out of cache; smaller ones wait on Python.
CHUNK_VALUES = 1 << 20
_MAX_VALUES = 1 << 23
_VALUES_PER_OP = 1 << 18
_MAX_ROWS = 4096  # in a chunk or a wave, however narrow the network
_WORTH_A_THREAD = 1 << 16  # work on fewer values is done before a second thread has woken
_ALONE_VALUES = 1 << 27  # larger samples take gigabytes each, so they go one at a time, on BLAS's threads
CACHE_VALUES = 1 << 25  # of forward passes; their slopes and cotangents take as much again


@dataclass(eq=False)
class Chunk:
    """Some samples, with their forward pass and their loss terms."""

    rows: slice
    trace: Trace
    terms: tuple[TermState, ...]
    linearised: bool  # then it keeps no cotangents, and every op's second-order term vanishes
    _has_cotangents: bool = False

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start

    def loss(self, trace: Trace) -> Array:
        """This chunk's share of the loss, for its own trace or one from `forward_held`."""
        return np.asarray(sum(state.value(trace.value(state.term.node)) for state in self.terms))

    def loss_gradients(self, trace: Trace) -> list[tuple[int, Array]]:
        """The seeds of a gradient pass."""
        return [(state.term.node, state.gradient(trace.value(state.term.node))) for state in self.terms]

    def loss_curvature(self, tangents: ByNode) -> list[tuple[int, Array]]:
        """M R(a) for each term: the seeds of a pass for R(d)."""
        return [
            (state.term.node, state.times_curvature(tangents[state.term.node]))
            for state in self.terms
            if state.term.node in tangents and state.times_curvature is not None
        ]

    @property
    def differentiated(self) -> Trace:
        """The trace, with the cotangents that second derivatives need: at weight uses and curved ops."""
        trace = self.trace
        if not (self._has_cotangents or self.linearised):
            uses = trace.graph.use_steps
            for node, cotangent in pull_back(trace, self.loss_gradients(trace), uses):
                if isinstance(op := trace.graph.op(node), WeightUse) or op.curved:
                    trace.states[node].cotangent = cotangent
            self._has_cotangents = True
        return trace


@dataclass(frozen=True)
class Wave:
    """Chunks that are held together while threads add their terms to separate parts of one result."""

    chunks: list[Chunk]
    advance: progress.Advance

    def run(self, work: Callable[[Item, Chunk], object], items: Sequence[Item], share: float = 1.0) -> None:
        """Each item meets every chunk in order, on one thread. `share` is this run's part of the wave."""

        def on_all_chunks(item: Item) -> None:
            for chunk in self.chunks:
                work(item, chunk)
                self.advance(share / len(items) / len(self.chunks))

        threads.for_each(on_all_chunks, items)


@dataclass(frozen=True, eq=False)
class Shard:
    """The rows that one process holds, and all that it needs to sum over them."""

    graph: Graph
    weights: Array
    data: Dataset
    terms: tuple[Term, ...]
    chunk_rows: int | None = None  # a cap on the rows in a chunk
    linearised: bool = False
    _kept: dict[tuple[int, int], Chunk] = field(default_factory=dict, init=False, repr=False)

    def part(self, rows: slice) -> "Shard":
        """Some of the rows. The terms keep their scales, so the parts' sums add up to the whole."""
        return replace(self, data=self.data.take(rows))

    @cached_property
    def matrices(self) -> list[Array]:
        return [matrix.values(self.weights) for matrix in self.graph.matrices]

    def chunk(self, rows: slice, keep: bool = False) -> Chunk:
        """Run the forward pass on some rows. With `keep`, later calls may reuse it."""
        key = (rows.start, rows.stop)
        if (kept := self._kept.get(key)) is not None:
            return kept
        data = self.data.take(rows)
        trace = forward(self.graph, [to_stored(x) for x in data.inputs], self.matrices)
        terms = tuple(self._term_state(term, trace, data) for term in self.terms)
        chunk = Chunk(rows, trace, terms, self.linearised)
        if keep and self.can_keep:
            self._kept[key] = chunk
        return chunk

    def drop_kept(self) -> None:
        self._kept.clear()

    def _split(self, most_rows: int, multiple: int = 1) -> list[slice]:
        return tiles(0, len(self.data), min(most_rows, self.chunk_rows or _MAX_ROWS), multiple)

    def map(
        self, work: Callable[[Chunk], Result], description: str, copies: int = 1, keep: bool = False
    ) -> Iterator[Result]:
        """Each chunk's result in order, on threads. `work` holds about `copies` passes at once."""
        per_sample = self.graph.values_per_sample * copies
        # A chunk takes enough rows to be worth reading all the weights, and calling all the ops.
        worthwhile = max(4 * self.weights.size * copies, _VALUES_PER_OP * len(self.graph.steps))
        values = min(max(CHUNK_VALUES, worthwhile), _MAX_VALUES)
        shared = per_sample * len(self.data) > _WORTH_A_THREAD
        spans = self._split(values // per_sample, threads.COUNT if shared else 1)
        run = threads.in_order if per_sample <= _ALONE_VALUES else map
        results = run(lambda rows: work(self.chunk(rows, keep)), spans)
        with progress.task(description, len(spans)) as advance:
            for result in results:
                advance(1)
                yield result

    def sum(self, work: Callable[[Chunk], Array], description: str, keep: bool = False) -> Array:
        """The sum of `map`, in a fixed order, so that every run gives the same bits."""
        results = self.map(work, description, keep=keep)
        total = np.asarray(next(results))
        for result in results:
            total += result
        return total

    def waves(self, description: str, chunk_rows: int, wave_rows: int = _MAX_ROWS) -> Iterator[Wave]:
        """For a result too large to copy, which every chunk adds to in place."""
        spans = self._split(min(chunk_rows, 4 * CHUNK_VALUES // self.graph.values_per_sample))
        wave_rows = min(wave_rows, _MAX_ROWS, 2 * CHUNK_VALUES // self.graph.values_per_sample)
        count = max(1, wave_rows // (spans[-1].stop - spans[-1].start))
        starts = range(0, len(spans), count)
        with progress.task(description, len(starts)) as advance:
            for start in starts:
                yield self._wave(spans[start : start + count], advance)

    @property
    def can_keep(self) -> bool:
        """With far more rows than weights, the matrix is formed and few passes are repeated."""
        rows = len(self.data)
        return (
            rows <= max(_MAX_ROWS, 10 * self.weights.size)
            and rows * self.graph.values_per_sample <= CACHE_VALUES
        )

    def _wave(self, spans: list[slice], advance: progress.Advance) -> Wave:
        chunks: dict[int, Chunk] = {}

        def prepare(rows: slice) -> None:
            chunks[rows.start] = chunk = self.chunk(rows)
            _ = chunk.differentiated

        threads.for_each(prepare, spans)
        return Wave([chunks[rows.start] for rows in spans], advance)

    def _term_state(self, term: Term, trace: Trace, data: Dataset) -> TermState:
        prediction = trace.value(term.node)
        rows = None if term.output is None else data.targets[term.output]
        target = prediction if rows is None else stored_target(rows, prediction.shape[:-1])
        if term.smoothing:
            target = target * (1 - term.smoothing) + term.smoothing / term.classes
        weight = np.array(term.scale) if term.mask is None else term.scale * trace.value(term.mask)[0]
        return TermState(term, prediction, target, weight)
