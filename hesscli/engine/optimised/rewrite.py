"""Replaces runs of ops by quicker ones that give the same values. Every node keeps its number.

| As read                                   | Rewritten                                            |
|-------------------------------------------|------------------------------------------------------|
| A use at many positions                   | The same, with the channels last                     |
| Windows, patches and a use, at stride 1   | `Tiles`, `Winograd`, and the transpose of `Tiles`    |
| Windows, patches and a use by channel     | `Depthwise`                                          |
| Any of those, a constant scale and a gain | One use, of a `FoldedMatrix`                         |
| ReLU, windows and their maximum           | `MaxPool`, and then ReLU on the fewer values         |
"""

from collections.abc import Collection
from dataclasses import replace
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.optimised.matrices import FoldedMatrix, WinogradMatrix
from hesscli.network.graph import Graph, Node, WeightMatrix
from hesscli.network.ops.base import Elementwise, Op
from hesscli.network.ops.convolution import TILE, ChannelsLast, Depthwise, Tiles, Winograd
from hesscli.network.ops.linear import Rearrange, Scale, Transposed
from hesscli.network.ops.selection import Max
from hesscli.network.ops.weights import Affine, Lookup
from hesscli.network.ops.windows import MaxPool, Sliding, Windows

Kind = TypeVar("Kind", bound=Op)

# From timing convolutions of 1 to 512 channels on a Zen 5.
_MIN_CHANNELS = 6  # with fewer, a copy with the channels last runs in loops too short to pay
_MIN_TILES = 64  # in all the rows: with fewer, transforming the kernel costs more than the products save


class Rewritten(NamedTuple):
    """Two graphs of one function. They differ only in the three nodes of each of Winograd's convolutions."""

    direct: (
        Graph  # a window of zeros gives exactly its bias here, so it is this one that decides the branches
    )
    fast: Graph  # the same object where no convolution gains
    frozen: frozenset[
        int
    ]  # the steps that no trainable weight affects, but for windows that a later use reads


def rewritten(graph: Graph, weights: Array, roots: Collection[int], rows: int) -> Rewritten:
    """Return quicker graphs with the same values at the roots, at these weights, for so many rows in all."""
    rewriter = _Rewriter(graph, weights, frozenset(roots), rows)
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
    def __init__(self, graph: Graph, weights: Array, roots: frozenset[int], rows: int) -> None:
        self.graph, self.weights, self.roots, self.rows = graph, weights, roots, rows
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

    def _pool(self, step: int, op: Max) -> None:
        found = self._source(step, Windows)
        if found is None or op.share_ties or op.axis != -len(self.graph.nodes[step].shape):
            return
        windows, sliding = found[0], found[1].sliding
        if not found[1].lowest_margins and sliding.padded_lengths != sliding.lengths:
            return
        before = self._source(windows, Elementwise)
        if before is None or before[1].name != "relu":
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
        if use.groups > 1 and not is_depthwise:
            return
        by_tiles = (
            patches is not None and use.groups == 1 and self._tiles_pay(step, sliding, channels, use.units)
        )
        end, matrix = self._folded(step, use, always=by_tiles)
        shape = (rows + (use.has_bias or matrix != use.matrix), use.groups, use.units)
        if is_depthwise:
            self._set(end, Depthwise(matrix, shape, sliding), source)
            return
        self._set(end, ChannelsLast(matrix, shape, use.positions, rows), *self.graph.nodes[step].inputs)
        if patches is None:
            return
        windows, fold, op = patches
        self._set(windows, replace(op, channels_last=channels >= _MIN_CHANNELS), source)
        if end not in self.frozen:
            self.lifts |= {windows, fold}
        if by_tiles:
            lift, drop = Tiles.around(sliding)
            product = Winograd(matrix, sliding.size, channels, use.units, lift.positions)
            kernel, layer = self.matrices[matrix], self.graph.nodes[step].layer
            assert isinstance(kernel, FoldedMatrix)
            self.fast_matrices[matrix] = WinogradMatrix(kernel.places, kernel=kernel, use=product)
            self.fast_nodes[windows] = Node(lift, (source,), (channels, *lift.positions), layer)
            self.fast_nodes[fold] = Node(product, (windows,), (use.units, *lift.positions), layer)
            self.fast_nodes[end] = replace(self.nodes[end], op=Transposed(drop), inputs=(fold,))

    def _tiles_pay(self, step: int, sliding: Sliding, channels: int, units: int) -> bool:
        """Return whether Winograd's form saves a third of the multiplications, on enough of them."""
        if step in self.frozen or max(*sliding.strides, *sliding.dilation) > 1 or max(sliding.size) >= TILE:
            return False
        points, *tiles = Tiles.around(sliding)[0].positions
        saves = 3 * points * prod(tiles) <= 2 * prod(sliding.size) * prod(sliding.placements)
        return saves and min(channels, units) >= _MIN_CHANNELS and prod(tiles) * self.rows >= _MIN_TILES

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
        expected = (shape, (1, 0, *range(2, len(shape))), (taps * channels, *placements))
        return (
            (windows[0], fold[0], windows[1])
            if (fold[1].split, fold[1].order, fold[1].new) == expected
            else None
        )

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
