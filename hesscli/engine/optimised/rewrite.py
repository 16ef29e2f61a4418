"""Replaces runs of ops by quicker ones that give the same values. Every node keeps its number.

| As read                                   | Rewritten                                            |
|-------------------------------------------|------------------------------------------------------|
| A use at many positions                   | The same, with the channels last                     |
| A sum over positions, or its broadcast    | The same, with the channels last                     |
| Windows, patches and a use, at stride 1   | `Tiles`, `Winograd`, and the transpose of `Tiles`    |
| Windows, patches and a use by channel     | `Depthwise`                                          |
| Any of those, a constant scale and a gain | One use, of a `FoldedMatrix`                         |
| ReLU, windows and their maximum           | `MaxPool`, and then ReLU on the fewer values         |
"""

from collections.abc import Collection
from copy import copy
from dataclasses import replace
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.engine.optimised.matrices import FoldedMatrix, WinogradMatrix
from hesscli.network.activations import RELU
from hesscli.network.graph import Graph, Node, WeightMatrix
from hesscli.network.ops.base import Elementwise, Op
from hesscli.network.ops.convolution import TILE, ChannelsLast, Depthwise, Grouped, Tiles, Winograd
from hesscli.network.ops.linear import Rearrange, Scale, Sum, Transposed
from hesscli.network.ops.selection import Max
from hesscli.network.ops.weights import Affine, Lookup
from hesscli.network.ops.windows import MaxPool, Sliding, Windows
from hesscli.network.positions import StridedPositions

Kind = TypeVar("Kind", bound=Op)

# From timing convolutions of 1 to 512 channels on a Zen 5.
_MIN_CHANNELS = 6  # with fewer, a copy with the channels last runs in loops too short to pay
_MIN_TILES = 64  # in all the rows: with fewer, transforming the kernel costs more than the products save
_CACHED_VALUES = 1 << 18  # of a transformed kernel. Each chunk reads a larger one from memory, which takes
_KERNEL_READ = 45  # as long as its multiplications at so many places


class Rewritten(NamedTuple):
    """Two graphs of one function. They differ only within each of Winograd's convolutions."""

    direct: Graph  # a window of zeros gives exactly its bias here, so this one decides the branches
    fast: Graph  # the same object where no convolution gains
    frozen: frozenset[int]  # the steps that no trainable weight affects, but for a later use's windows


def rewritten(graph: Graph, weights: Array, roots: Collection[int], rows: int, chunk_rows: int) -> Rewritten:
    """Return quicker graphs with the same values at the roots, at these weights, for so many rows in all."""
    rewriter = _Rewriter(graph, weights, frozenset(roots), rows, min(chunk_rows, rows))
    for step in graph.steps:
        if step not in rewriter.absorbed:
            rewriter.visit(step)
    direct = Graph(tuple(rewriter.nodes), tuple(rewriter.matrices), graph.inputs, graph.steps).pruned(roots)
    frozen = rewriter.frozen - rewriter.lifts
    if not rewriter.fast_nodes:
        return Rewritten(direct, direct, frozen)
    nodes = tuple(rewriter.fast_nodes.get(index, node) for index, node in enumerate(direct.nodes))
    matrices = tuple(rewriter.fast_matrices.get(index, m) for index, m in enumerate(direct.matrices))
    return Rewritten(direct, Graph(nodes, matrices, graph.inputs, direct.steps), frozen)


class _Rewriter:
    def __init__(
        self, graph: Graph, weights: Array, roots: frozenset[int], rows: int, chunk_rows: int
    ) -> None:
        self.graph, self.weights, self.roots = graph, weights, roots
        self.rows, self.chunk_rows = rows, chunk_rows
        self.nodes, self.matrices = list(graph.nodes), list(graph.matrices)
        self.fast_nodes: dict[int, Node] = {}
        self.fast_matrices: dict[int, WeightMatrix] = {}
        self.lifts: set[int] = set()  # windows and patches, which are larger than their sources
        self.absorbed: set[int] = set()  # into an earlier use
        varying = set(graph.use_steps)
        for step in graph.steps:
            if not varying.isdisjoint(graph.nodes[step].inputs):
                varying.add(step)
        self.frozen = frozenset(graph.steps) - varying

    def visit(self, step: int) -> None:
        op, node = self.graph.op(step), self.graph.nodes[step]
        if isinstance(op, Max):
            self._pool(step, op)
        elif isinstance(total := op.op if isinstance(op, Transposed) else op, Sum):
            if total.reduced[0] >= _MIN_CHANNELS and len(total.shape) > 1:
                last = replace(total, channels_last=True)
                self._set(step, last if total is op else Transposed(last), *node.inputs)
        elif isinstance(op, Lookup) and prod(op.positions) > 1:
            self._set(
                step,
                Lookup(op.matrix, (op.rows, 1, op.units), op.positions, channels_last=True),
                *node.inputs,
            )
        elif (
            isinstance(op, Affine)
            and len(node.inputs) == 1
            and op.positions
            and not self.graph.is_dense(step)
        ):
            self._use(step, op)
        elif isinstance(op, Affine):
            places = self.matrices[op.matrix].places
            if isinstance(places, StridedPositions) and places.is_transposed:
                self._set(step, op := copy(op), *node.inputs)
                op.units_first = True

    def _pool(self, step: int, op: Max) -> None:
        found = self._source(step, Windows)
        if found is None or op.share_ties or op.axis != -len(self.graph.nodes[step].shape):
            return
        windows, sliding = found[0], found[1].sliding
        if not found[1].lowest_margins and sliding.padded_lengths != sliding.lengths:
            return
        before = self._source(windows, Elementwise)
        if before is None or before[1] is not RELU:
            self._set(step, MaxPool(sliding), *self.graph.nodes[windows].inputs)
        else:  # where the largest is not positive, neither order passes on a derivative
            pooled = replace(
                self.graph.nodes[step], op=MaxPool(sliding), inputs=self.graph.nodes[before[0]].inputs
            )
            self.nodes[windows] = pooled
            self._set(step, before[1], windows)

    def _use(self, step: int, use: Affine) -> None:
        patches, rows = self._patches(step), use.spans[0].stop
        source = self.graph.nodes[patches[0] if patches else step].inputs[0]
        channels, ones = self.graph.nodes[source].shape[0], (1,) * len(use.positions)
        sliding = (
            patches[2].sliding if patches else Sliding(use.positions, ones, ones, ones, ((0, 0),) * len(ones))
        )
        is_depthwise = use.groups == channels > 1 and use.units == 1
        # Winograd's groups are runs of channels, so it reads them from before they were interleaved.
        interleaving = self._interleaving(patches[0], use.groups) if patches else None
        is_plain = max(*sliding.strides, *sliding.dilation) == 1 and max(sliding.size) < TILE
        may_tile = patches is not None and is_plain and (use.groups == 1 or interleaving is not None)
        by_tiles = may_tile and step not in self.frozen and self._tiles_pay(sliding, channels, use.units)
        end, matrix = self._folded(step, use, always=by_tiles)
        shape = (rows + (use.has_bias or matrix != use.matrix), use.groups, use.units)
        if is_depthwise:
            self._set(end, Depthwise(matrix, shape, sliding), source)
            return
        kind = ChannelsLast if use.groups == 1 else Grouped
        self._set(end, kind(matrix, shape, use.positions, [rows]), *self.graph.nodes[step].inputs)
        if patches is None:
            return
        windows, fold, lift = patches
        self._set(windows, replace(lift, channels_last=use.groups == 1 and channels >= _MIN_CHANNELS), source)
        if end not in self.frozen:
            self.lifts |= {windows, fold}
        if by_tiles:
            self._by_tiles(windows, fold, end, sliding)
            if interleaving is not None:
                self.lifts.add(interleaving)
                self.fast_nodes[interleaving] = replace(self.nodes[interleaving], op=Scale(None, None))

    def _by_tiles(self, windows: int, fold: int, end: int, sliding: Sliding) -> None:
        """Put Winograd's form in place of a convolution's three nodes, in the fast graph."""
        use, (lift, drop), channels = self.nodes[end].op, Tiles.around(sliding), self.nodes[windows].shape[0]
        assert isinstance(use, Affine)
        kernel = self.matrices[use.matrix]
        assert isinstance(kernel, FoldedMatrix)
        tap_shape = (channels // use.groups, use.groups, use.units)
        product = Winograd(use.matrix, sliding.size, tap_shape, lift.positions)
        self.fast_matrices[use.matrix] = WinogradMatrix(kernel.places, kernel=kernel, use=product)
        self.fast_nodes[windows] = replace(self.nodes[windows], op=lift, shape=(channels, *lift.positions))
        self.fast_nodes[fold] = replace(
            self.nodes[fold], op=product, shape=(product.outputs, *lift.positions)
        )
        self.fast_nodes[end] = replace(self.nodes[end], op=Transposed(drop))

    def _tiles_pay(self, sliding: Sliding, channels: int, units: int) -> bool:
        """Return whether Winograd's form saves a third of the multiplications, on enough of them."""
        points, *by_axis = Tiles.around(sliding)[0].positions
        tiles, taps, places = prod(by_axis), prod(sliding.size), prod(sliding.placements)
        reading = _KERNEL_READ / self.chunk_rows if points * channels * units > _CACHED_VALUES else 0
        saves = 3 * points * (tiles + reading) <= 2 * taps * (places + reading)
        return saves and channels >= _MIN_CHANNELS and tiles * self.rows >= _MIN_TILES

    def _interleaving(self, windows: int, groups: int) -> int | None:
        """Return the node that the windows read, if all it does is interleave so many runs of channels."""
        if groups == 1 or (found := self._source(windows, Rearrange)) is None:
            return None
        channels, *positions = shape = found[1].old
        return (
            found[0] if _swaps_first_two(found[1], (groups, channels // groups, *positions), shape) else None
        )

    def _folded(self, step: int, use: Affine, always: bool) -> tuple[int, int]:
        """Return the last node that is folded into a use, and the matrix that gives its value."""
        shape, kernel = (use.groups, use.units), self.matrices[use.matrix]
        end, factor, offset, gain = step, np.ones(shape), np.zeros(shape), None
        while gain is None and (reader := self._reader(end)) is not None:
            op = self.graph.op(reader)
            if isinstance(op, Scale) and all(c is None or c.size == len(c) for c in (op.factor, op.offset)):
                constants = [1.0 if op.factor is None else op.factor, 0.0 if op.offset is None else op.offset]
            elif (
                isinstance(op, Affine)
                and op.spans == [slice(0, 1)]
                and (op.groups, op.units) == (prod(shape), 1)
            ):
                matrix = self.matrices[op.matrix]
                if matrix.places is None:
                    constants = [*matrix.values(self.weights), 0.0][:2]
                elif kernel.places is None:  # folding would need the gradient of a frozen kernel
                    break
                else:
                    gain, constants = matrix, [1.0, 0.0]
            else:
                break
            times, plus = (np.broadcast_to(np.ravel(c), prod(shape)).reshape(shape) for c in constants)
            end, factor, offset = reader, factor * times, offset * times + plus
            self.absorbed.add(end)
        if end == step and not always:
            return step, use.matrix
        self.matrices.append(FoldedMatrix.at(self.weights, kernel, use.has_bias, factor, offset, gain))
        return end, len(self.matrices) - 1

    def _patches(self, step: int) -> tuple[int, int, Windows] | None:
        """Return the nodes of the windows and the patches that a use reads, and the windows' op."""
        fold = self._source(step, Rearrange)
        windows = None if fold is None else self._source(fold[0], Windows)
        if fold is None or windows is None or windows[1].lowest_margins:
            return None
        channels, taps, *placements = shape = self.graph.nodes[windows[0]].shape
        is_fold = _swaps_first_two(fold[1], shape, (taps * channels, *placements))
        return (windows[0], fold[0], windows[1]) if is_fold else None

    def _source(self, step: int, kind: type[Kind]) -> tuple[int, Kind] | None:
        """Return a step's first input and its op, if it is of this kind and nothing else reads it."""
        source = self.graph.nodes[step].inputs[0]
        op = self.nodes[source].op
        is_as_read = self.nodes[source] is self.graph.nodes[source]
        return (source, op) if isinstance(op, kind) and is_as_read and self._reader(source) == step else None

    def _reader(self, node: int) -> int | None:
        """Return the one step that reads a node; None if the loss or several do."""
        readers = self.graph.readers[node]
        return readers[0] if len(readers) == 1 and node not in self.roots else None

    def _set(self, step: int, op: Op, *inputs: int) -> None:
        self.nodes[step] = replace(self.nodes[step], op=op, inputs=inputs)


def _swaps_first_two(op: Rearrange, split: Shape, new: Shape) -> bool:
    """Return whether it reads a value as `split`, swaps the first two axes, and gives the shape `new`."""
    return (op.split, op.order, op.new) == (split, (1, 0, *range(2, len(split))), new)
