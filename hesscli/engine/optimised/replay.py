"""Forward passes that many products share, and how much of them is kept.

A chunk's first pass is in float64 on the direct graph. It leaves a small *record*: every op's branch, what
the loss reads, and what the frozen first layers give. Later passes start from the record, in any dtype and on
the fast graph, so that all differentiate the same smooth piece. What products read of such a pass, its
*residuals*, is kept too. Both stop at a share of the memory, and a chunk that was not kept is computed again.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard, TermState
from hesscli.engine.compute import MAX_ROWS
from hesscli.engine.optimised.rewrite import rewritten
from hesscli.engine.passes import ByMatrix, Trace, cotangent_terms, forward, pull_back
from hesscli.network.graph import Graph, to_stored
from hesscli.network.ops.base import OpState
from hesscli.network.ops.weights import Lookup, WeightUse
from hesscli.network.records import Dataset

Kept = TypeVar("Kept")

_RESIDUAL_SHARE = 0.9  # of the budget. The rest is left for records, which save more for each byte.
# Values in a chunk's mean op. With fewer, our threads wait for Python's lock, and BLAS's own gain more: a
# product of an LSTM with half as many took 1.5 times as long on two of ours.
_LEAST_OP = 1 << 14
_MIN_SHARED = 0.02  # of a sample's values. A class token or a position table alone is less.


class _Store(Generic[Kept]):
    """Values by their chunk's rows. All the stores of the process share one budget."""

    every: ClassVar["WeakSet[_Store[Any]]"] = WeakSet()
    lock = Lock()

    def __init__(self) -> None:
        self.values: dict[tuple[int, int], Kept] = {}
        self.bytes = 0

    def get(self, rows: slice) -> Kept | None:
        return self.values.get((rows.start, rows.stop))

    def offer(self, rows: slice, value: Kept, arrays: Iterable[Any], shard: Shard, share: float = 1) -> None:
        """Keep a value that holds these arrays, if all that is kept stays within a share of the budget."""
        owners = (_owner(array) for array in arrays if hasattr(array, "nbytes"))
        data = {id(_owner(array)) for array in (*shard.data.inputs, *shard.data.targets)}  # held anyway
        size = sum({id(owner): owner.nbytes for owner in owners if id(owner) not in data}.values())
        with self.lock:
            total = size + sum(store.bytes for store in self.every)
            if shard.compute.can_keep(total / share, shard.weights.size):
                self.values[rows.start, rows.stop] = value
                self.bytes += size
                self.every.add(self)


class _Record(NamedTuple):
    values: dict[int, Array]  # by node, in float64
    branches: dict[int, Any]


@dataclass(frozen=True, eq=False)
class DirectShard(Shard):
    """The first passes: in float64 on the direct graph, each of which leaves a record."""

    fast: Graph = field(kw_only=True)
    frozen: frozenset[int] = field(kw_only=True)
    records: _Store[_Record] = field(default_factory=_Store, init=False, repr=False)
    _gradient_terms: list[ByMatrix] = field(default_factory=list, init=False, repr=False)

    def converted(self, array: Array) -> Array:
        return self.compute.converted(array)

    def chunk(self, rows: slice) -> Chunk:
        if (record := self.records.get(rows)) is None:
            return self.recorded(rows)[0]
        return self.replayed(self, self.after_frozen(self.graph), rows, record)

    def differentiate(self, work: Callable[[Chunk], tuple[Array, ...]]) -> tuple[Array, ...]:
        """Find the `gradient_terms`, and return the sums of `work` on the same passes."""

        def of_chunk(chunk: Chunk) -> tuple[ByMatrix, tuple[Array, ...]]:
            trace, uses = chunk.trace, self.graph.use_steps
            terms = cotangent_terms(trace, pull_back(trace, chunk.loss_gradients(), uses), uses)
            return threads.sums_by_key(terms), work(chunk)

        terms, sums = self.sum(of_chunk, "Loss and gradient")
        self._gradient_terms[:] = [terms]
        return sums

    def gradient_terms(self) -> ByMatrix:
        """Return dE/dU for each matrix U that the loss depends on."""
        if not self._gradient_terms:
            self.differentiate(lambda chunk: ())
        return self._gradient_terms[0]

    def term_states(self, rows: slice, record: _Record | None = None) -> tuple[TermState, ...]:
        """Return the loss terms on some rows, in float64, from the record if there is one."""
        data = self.data.take(rows)
        values = self._values(data, record or self.records.get(rows) or self.recorded(rows)[1], self._scored)
        scored = Trace(self.graph, {node: OpState((), output=value) for node, value in values.items()})
        return tuple(term.state(scored, data) for term in self.terms)

    def recorded(self, rows: slice) -> tuple[Chunk, _Record]:
        """Return a whole pass on some rows, and its record."""
        chunk = super().chunk(rows)
        states, steps = chunk.trace.states, self.after_frozen(self.graph).steps
        record = _Record(
            {node: states[node].output for node in self._recorded_nodes},
            {step: states[step].branch for step in steps if states[step].branch is not None},
        )
        if self.rows_recur:
            arrays = (*record.values.values(), *record.branches.values())
            self.records.offer(rows, record, arrays, self)
        return chunk, record

    def replayed(self, shard: Shard, graph: Graph, rows: slice, record: _Record) -> Chunk:
        """Return a pass of the direct or the fast graph from a record, in the shard's dtype."""
        values = self._values(self.data.take(rows), record, graph.inputs)
        inputs = [value if node in self._ids else shard.converted(value) for node, value in values.items()]
        branches = {step: shard.converted(branch) for step, branch in record.branches.items()}
        trace = forward(graph, inputs, shard.matrices, branches)
        return Chunk(rows, trace, self.term_states(rows, record), shard.compute, shard.linearised)

    def _values(self, data: Dataset, record: _Record, nodes: Iterable[int]) -> dict[int, Array]:
        """Return some nodes' values, from the record or else from the data."""
        given, kept = dict(zip(self.graph.inputs, data.inputs, strict=True)), record.values
        return {x: kept[x] if x in kept else self.converted(to_stored(given[x])) for x in nodes}

    def after_frozen(self, graph: Graph) -> Graph:
        """Return the direct or the fast graph without the frozen steps, whose results become its inputs."""
        if graph not in self._after_frozen:
            steps = tuple(step for step in graph.steps if step not in self.frozen)
            self._after_frozen[graph] = Graph(graph.nodes, graph.matrices, self._frontier, steps)
        return self._after_frozen[graph]

    @cached_property
    def rows_recur(self) -> bool:
        """Whether keeping pays. With far more rows than weights the matrix is formed, and few recur."""
        return self.has_frozen_layers or len(self.data) <= max(MAX_ROWS, 10 * self.weights.size)

    @property
    def has_frozen_layers(self) -> bool:
        return any(isinstance(self.graph.op(step), WeightUse) for step in self.frozen)

    @property
    def split(self) -> tuple[list[slice], int]:
        """The chunks' rows, which stay as they first were, and the count of threads to run them on."""
        spans = self._first_spans
        # A first pass has the patches that the fast graph does without, and a gradient of its own.
        values = (spans[-1].stop - spans[-1].start) * self.graph.values_per_sample + self.weights.size
        return spans, self.compute.workers_for(values)

    @cached_property
    def _first_spans(self) -> list[slice]:
        self.compute.require_room_for_row(self.graph.values_per_sample)
        compute = self.compute.for_products()
        values, workspace = len(self.data) * self.fast.values_per_sample, compute.workspace_values
        if (count := max(1, values // max(len(self.fast.steps), 1) // _LEAST_OP)) < compute.workers:
            # Each may then have the workspace of two, if the memory would let two run.
            share = min(2, compute.workers_for(min(values // 2, workspace)))
            compute = replace(compute, threads=count, workspace_values=share * workspace)
        return Shard(self.fast, self.weights, self.data, (), compute).split[0]

    @cached_property
    def _after_frozen(self) -> dict[Graph, Graph]:
        return {}

    @cached_property
    def _scored(self) -> frozenset[int]:
        return frozenset(node for term in self.terms for node in term.nodes)

    @cached_property
    def _frontier(self) -> tuple[int, ...]:
        """The inputs and frozen steps that the loss or a later step reads."""
        readers = self.graph.readers
        early = (*self.graph.inputs, *(step for step in self.graph.steps if step in self.frozen))
        return tuple(
            node for node in early if node in self._scored or not self.frozen.issuperset(readers[node])
        )

    @cached_property
    def _recorded_nodes(self) -> frozenset[int]:
        return self._scored.union(self._frontier).difference(self.graph.inputs)

    @cached_property
    def _ids(self) -> frozenset[int]:
        """The nodes that hold an embedding's ids, which float32 could not count."""
        lookups = (step for step in self.graph.steps if isinstance(self.graph.op(step), Lookup))
        return frozenset(self.graph.nodes[step].inputs[0] for step in lookups)


@dataclass(frozen=True, eq=False)
class FastShard(Shard):
    """The passes that products read: on the fast graph, in the dtype of `compute`."""

    direct: DirectShard = field(kw_only=True)
    residuals: _Store[Chunk] = field(default_factory=_Store, init=False, repr=False)
    visited: set[int] = field(default_factory=set, init=False, repr=False)  # the chunks' first rows

    @property
    def split(self) -> tuple[list[slice], int]:
        return self.direct.split

    def _split(self, copies: int) -> tuple[list[slice], int]:
        """Return chunks no larger than those of the first pass, which runs the frozen layers too."""
        return max(self.split, super()._split(copies), key=lambda split: len(split[0]))

    def converted(self, array: Array) -> Array:
        return self.compute.converted(array)

    def chunk(self, rows: slice) -> Chunk:
        if (chunk := self.residuals.get(rows)) is not None:
            return chunk
        chunk = self.whole_chunk(rows)
        # Float32 is for searches. In float64 one call may be all, and fresh memory costs as much as a pass.
        if self.direct.rows_recur and (self.compute.dtype != np.float64 or rows.start in self.visited):
            chunk = _with_residuals_only(chunk)
            self.residuals.offer(rows, chunk, _arrays_of(chunk), self, _RESIDUAL_SHARE)
        self.visited.add(rows.start)
        return chunk

    def whole_chunk(self, rows: slice) -> Chunk:
        """Return a new pass with all its values, of which `chunk` may keep only the residuals."""
        direct, record = self.direct, self.direct.records.get(rows)
        if record is None:
            first, record = direct.recorded(rows)
            if direct.fast is direct.graph and self.compute.dtype == np.float64:
                trace = Trace(self.graph, first.trace.states)
                return Chunk(rows, trace, first.terms, self.compute, self.linearised)
        return direct.replayed(self, self.graph, rows, record)

    @property
    def fits(self) -> bool:
        """Whether all the residuals are expected to be kept. They take 0.5 to 1.4 times a pass's values."""
        size = 1.4 * len(self.data) * self.graph.values_per_sample * np.dtype(self.compute.dtype).itemsize
        return self.direct.rows_recur and self.compute.can_keep(size / _RESIDUAL_SHARE, self.weights.size)


# By shard, and then by whether what its samples share is computed once.
_direct_shards: WeakKeyDictionary[Shard, dict[bool, DirectShard]] = WeakKeyDictionary()
_fast_shards: WeakKeyDictionary[Shard, dict[bool, FastShard]] = WeakKeyDictionary()


def direct_shard(shard: Shard, summed: bool = False) -> DirectShard:
    """Return the shard's first passes, which it shares with those that `varied` made of it.

    If only sums over the samples are taken (`summed`), the values that they share may be computed once.
    """
    shard = shard.origin or shard
    made, once = _direct_shards.setdefault(shard, {}), summed and _sharing_pays(shard.graph)
    if once not in made:
        roots = {node for term in shard.terms for node in term.nodes}
        read = shard.graph.sharing_once if once else shard.graph
        # Without patches, a chunk takes about twice the rows.
        chunk_rows = 2 * replace(shard, graph=read, compute=shard.compute.for_products()).rows_per_chunk()
        graph, fast, frozen = rewritten(read, shard.weights, roots, len(shard.data), chunk_rows)
        compute = replace(shard.compute, dtype=np.float64)
        made[once] = DirectShard(
            graph, shard.weights, shard.data, shard.terms, compute, fast=fast, frozen=frozen
        )
    return made[once]


def fast_shard(shard: Shard, summed: bool = False) -> FastShard:
    """Return the shard's passes for products. What they keep lasts as long as the shard."""
    made, once = _fast_shards.setdefault(shard, {}), summed and _sharing_pays(shard.graph)
    if once not in made:
        direct = direct_shard(shard, summed)
        graph = direct.after_frozen(direct.fast)
        made[once] = FastShard(
            graph, shard.weights, shard.data, shard.terms, shard.compute, shard.linearised, direct=direct
        )
    return made[once]


def _sharing_pays(graph: Graph) -> bool:
    """Return whether it saves more than a second set of passes, for work that goes by sample, would cost."""
    return graph.sharing_once.values_per_sample < (1 - _MIN_SHARED) * graph.values_per_sample


def _with_residuals_only(chunk: Chunk) -> Chunk:
    trace = chunk.differentiated
    graph, varying = trace.graph, trace.graph.downstream(trace.graph.use_steps)
    states = {}
    for step in varying:
        op = graph.op(step)
        state = states[step] = op.residuals(trace.states[step])
        if isinstance(op, WeightUse):
            # Its cross terms pair the tangent of its weights with that of its inputs.
            if step not in graph.use_steps:
                state.inputs = ()
            if step not in graph.use_steps or varying.isdisjoint(graph.nodes[step].inputs):
                state.cotangent = None
    return replace(chunk, trace=Trace(graph, states))


def _arrays_of(chunk: Chunk) -> Iterator[Any]:
    for state in chunk.trace.states.values():
        yield from (*state.inputs, state.branch, state.output, state.cotangent, *state.memo.values())
    for term in chunk.terms:  # a loss's curvature holds about two more of the prediction's size
        yield from (term.prediction, term.target, np.empty((2, *term.prediction.shape)))


def _owner(array: Any) -> Any:
    """Return the array whose memory a view keeps alive."""
    while hasattr(base := getattr(array, "base", None), "shape") or hasattr(base, "base"):
        array = base
    return array
