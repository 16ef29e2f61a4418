"""Builds a graph from operations on tensors, whose axes are in the reader's own order.

Weights and windows take the last axis as the channel. Other operations work in the order that their operands
are stored in, so transpositions to and from that form cancel. Shapes that do not fit raise `ShapeError`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import LimitError
from hesscli.network.graph import Graph, LayerLabel, Node, WeightMatrix
from hesscli.network.ops import linear
from hesscli.network.ops.base import Op
from hesscli.network.ops.bilinear import Contract, Multiply
from hesscli.network.ops.selection import Fixed, Max, TokenIds, for_each_sample
from hesscli.network.ops.softmax import LogSoftmax, Softmax
from hesscli.network.ops.weights import Affine, Lookup
from hesscli.network.ops.windows import Sliding, Windows, spans
from hesscli.network.positions import StridedBlock, StridedPositions
from hesscli.network.tensor import ShapeError, Tensor, common_shape, in_order, stored_constant, stored_order

# A tiny file can ask for any size, so the graph is checked as it grows.
MAX_OPS = 250_000  # an LSTM takes 15 a step
MAX_VALUES = 2**29  # that one sample gives rise to: 4 GiB


class Weights(NamedTuple):
    """A handle for `Builder.affine` and `Builder.lookup`."""

    matrix: int
    shape: Shape  # (rows, groups, units)
    has_bias: bool


class Builder:
    def __init__(self, values: Array, trainable: int) -> None:
        """`values` holds every stored number, flat; the first `trainable` are differentiated."""
        self.values, self.trainable = values, trainable
        self.layer = LayerLabel()  # of the nodes that are added next
        self.nodes: list[Node] = []
        self.tensors: list[Tensor] = []  # each node as it was made
        self.inputs: list[Tensor] = []
        # Every position. A matrix made of views of this is held as their strides.
        self.numbers = np.arange(len(values), dtype=np.int32 if len(values) < 2**31 else np.intp)
        self._positions: list[Indices | StridedPositions] = []  # of each matrix, in `values`
        self._similar: defaultdict[tuple[int, Shape, bool], list[int]] = defaultdict(list)
        self._rearranged: dict[tuple[int, Shape, Shape, Shape], int] = {}
        self._ops = self._values_per_sample = 0

    def graph(self) -> Graph:
        matrices = map(self._matrix, self._positions)
        steps = tuple(index for index, node in enumerate(self.nodes) if node.op is not None)
        return Graph(tuple(self.nodes), tuple(matrices), tuple(x.node for x in self.inputs), steps)

    def input(self, shape: Shape) -> Tensor:
        self.inputs.append(self._emit(None, [], shape))
        return self.inputs[-1]

    # Weights

    def weights(
        self, *kernels: Indices, bias: Indices | None = None, groups: int = 1, columns: int = 0
    ) -> Weights:
        """Return kernels of (rows..., groups * units) above a bias row, from their positions in `values`.

        Positions may be sliced, transposed, repeated and partly frozen, and be in any number of matrices.
        Given a count of `columns`, a kernel is read as rows of so many, whatever its shape.
        """
        width = columns or kernels[0].shape[-1]
        if any(k.shape[-1] != width for k in kernels if not columns) or (
            bias is not None and bias.size != width
        ):
            raise ShapeError("its weight arrays disagree about the number of units")
        parts = [*kernels, *([] if bias is None else [bias])]
        shape = (sum(part.size for part in parts) // width, groups, width // groups)
        positions: Indices | StridedPositions
        if all(part.base is self.numbers and 0 not in np.squeeze(part).strides for part in parts):
            positions = StridedPositions(tuple(map(StridedBlock.of, parts)), shape)
        else:
            positions = np.concatenate([part.ravel() for part in parts], dtype=np.intp).reshape(shape)
        similar = self._similar[int(parts[0].flat[0]), shape, bias is None]
        matrix = next((m for m in similar if _are_same(self._positions[m], positions)), None)
        if matrix is None:
            similar.append(matrix := len(self._positions))
            self._positions.append(positions)
        return Weights(matrix, shape, bias is not None)

    def _matrix(self, positions: Indices | StridedPositions) -> WeightMatrix:
        size = self.trainable
        if isinstance(positions, StridedPositions):
            if positions.stop <= size:
                return WeightMatrix(positions)
            if all(block.start >= size for block in positions.blocks):
                return WeightMatrix(None, positions.gathered(self.values))
            positions = positions.indices()
        return WeightMatrix.of(np.where(positions < size, positions, -1), self.values[positions])

    def affine(self, weights: Weights, *inputs: Tensor) -> Tensor:
        """Return the inputs' channels, end to end, times the weights. Channel c is in group c mod G."""
        rows, groups, units = weights.shape
        channels = [x.shape[-1] if x.shape else 0 for x in inputs]
        if sum(channels) != (needed := (rows - weights.has_bias) * groups):
            raise ShapeError(f"its weights take {needed} values, not {sum(channels)}")
        positions = inputs[0].shape[:-1]
        op = Affine(weights.matrix, weights.shape, positions, [count // groups for count in channels])
        return self._emit(op, [self.arranged(x) for x in inputs], (*positions, groups * units))

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        """Return rows of a table, as (*ids.shape, units)."""
        rows, _, units = weights.shape
        column = self.fixed(TokenIds(rows), self.arranged(self.reshape(ids, (*ids.shape, 1))))
        return self._emit(Lookup(weights.matrix, weights.shape, ids.shape), [column], (*ids.shape, units))

    # Arithmetic. Operands broadcast as in NumPy.

    def add(self, *terms: Tensor) -> Tensor:
        return self.apply(linear.Add(), *terms)

    def subtract(self, left: Tensor, right: Tensor) -> Tensor:
        return self.add(left, self.scale(right, -1.0))

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return self.apply(Multiply(), left, right)

    def scale(self, x: Tensor, factor: ArrayLike | None = None, offset: ArrayLike | None = None) -> Tensor:
        """Return x * factor + offset, for constants."""
        x = self.broadcast(
            x, common_shape(x.shape, *(np.shape(c) for c in (factor, offset) if c is not None))
        )
        stored = [None if c is None else stored_constant(c, x.order) for c in (factor, offset)]
        return self.apply(linear.Scale(*stored), x)

    def apply(self, op: Op, *operands: Tensor) -> Tensor:
        """Return an elementwise op's result."""
        if len({(x.shape, x.order) for x in operands}) > 1:
            shape = common_shape(*(x.shape for x in operands))
            aligned = self._aligned([self._with_rank(x, len(shape)) for x in operands])
            operands = tuple(self.broadcast(x, shape) for x in aligned)
        return self._emit(op, operands, operands[0].shape, operands[0].order)

    def softmax(self, x: Tensor, axis: int = -1, log: bool = False) -> Tensor:
        x = self.arranged(x)
        return self._emit((LogSoftmax if log else Softmax)(x.stored_axis(axis)), [x], x.shape)

    def contract(self, subscripts: str, left: Tensor, right: Tensor) -> Tensor:
        """Return an einsum for each sample, such as "qhd,khd->hqk"."""
        operands, result = subscripts.split("->")
        size: dict[str, int] = {}
        stored = []
        for axes, x in zip(operands.split(","), (left, right), strict=True):
            sizes = zip(axes, x.shape, strict=False)
            if len(axes) != len(x.shape) or any(size.setdefault(axis, n) != n for axis, n in sizes):
                raise ShapeError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
            stored.append("".join(axes[axis] for axis in x.order))
        op = Contract(stored[0], stored[1], result[-1] + result[:-1])
        return self._emit(op, [left, right], tuple(size[axis] for axis in result))

    # Reductions keep their axes, with size 1.

    def sum(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        reduced = x.resized(axes, 1)
        return self._emit(linear.Sum(x.stored, in_order(reduced, x.order)), [x], reduced, x.order)

    def mean(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        total = self.sum(x, axes)
        return self.scale(total, prod(total.shape) / prod(x.shape))

    def max(self, x: Tensor, axis: int, share_ties: bool = False) -> Tensor:
        op = Max(x.stored_axis(axis), share_ties, keeps_channels=axis % len(x.shape) != x.order[0])
        return self._emit(op, [x], x.resized([axis], 1), x.order)

    # Values without a derivative

    def constant(self, value: ArrayLike) -> Tensor:
        stored = stored_constant(value, stored_order(np.ndim(value)))
        return self._emit(Fixed(partial(for_each_sample, stored)), self.inputs[:1], np.shape(value))

    def fixed(self, function: Callable[..., Array], *operands: Tensor) -> Tensor:
        """Return an elementwise function whose derivative is zero, such as a comparison."""
        return self.apply(Fixed(function), *operands)

    def fixed_channels(self, function: Callable[[Array], Array], x: Tensor, size: int) -> Tensor:
        """Return such a function of all the channels: (size, positions..., N) from (C, positions..., N)."""
        return self._emit(Fixed(function), [self.arranged(x)], (*x.shape[:-1], size))

    # Rearrangement

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if sorted(order) != list(range(len(x.shape))):
            raise ShapeError(f"{tuple(order)} is not an order of the axes of {x.shape}")
        return Tensor(x.node, tuple(x.shape[axis] for axis in order), tuple(map(order.index, x.order)))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if prod(shape) != prod(x.shape):
            raise ShapeError(f"shape {x.shape} cannot become {shape}")
        if shape == x.shape:
            return x.masked_by(None)
        if prod(shape) == 1:
            return Tensor(x.node, shape, stored_order(len(shape)))
        channel = x.order[0]
        if x.order == stored_order(len(x.shape), channel):  # nothing moves if the channel is still an axis
            for axis in reversed(range(len(shape))):
                before = prod(shape[:axis]) == prod(x.shape[:channel])
                if shape[axis] == x.shape[channel] and (before or shape[axis] == 1):
                    return Tensor(x.node, shape, stored_order(len(shape), axis))
            if (
                channel == len(x.shape) - 1 > 0
                and len(shape) > channel + 1
                and shape[:channel] == x.shape[:-1]
            ):
                return Tensor(
                    x.node, shape, (*range(channel, len(shape)), *range(channel))
                )  # or is only split
        flat = self._rearrange(x, tuple(range(len(x.shape))), (prod(shape),))
        return self.arranged(Tensor(flat.node, shape, tuple(range(len(shape)))))

    def fold(self, x: Tensor) -> Tensor:
        """Return the first axis merged into the last: (a, rest..., C) as (rest..., a * C)."""
        last = len(x.shape) - 1
        return self._rearrange(x, (0, last, *range(1, last)), (*x.shape[1:-1], x.shape[0] * x.shape[-1]))

    def arranged(self, x: Tensor, order: Shape = ()) -> Tensor:
        """Return the same tensor in a node of its shape, stored in this order or else the default one."""
        order = order or stored_order(len(x.shape))
        if order == x.order and self.nodes[x.node].shape == x.stored:
            return x
        return self._rearrange(x, order, x.shape, order)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if common_shape(x.shape, shape) != shape:
            raise ShapeError(f"shape {x.shape} cannot be stretched to {shape}")
        x = self._with_rank(x, len(shape))
        if x.shape == shape:
            return x
        return self._emit(
            linear.Transposed(linear.Sum(in_order(shape, x.order), x.stored)), [x], shape, x.order
        )

    def part(self, x: Tensor, axis: int, part: slice) -> Tensor:
        op, shape = _slice_of(x, axis, part)
        return self._emit(op, [x], shape, x.order)

    def spread(self, x: Tensor, axis: int, length: int, part: slice) -> Tensor:
        """Return x at `part` of an axis of zeros: padding, or with a step, dilation."""
        whole = replace(x, shape=x.resized([axis], length))
        op, shape = _slice_of(whole, axis, part)
        if shape != x.shape:
            raise ShapeError(f"shape {x.shape} does not fit into {whole.shape}")
        return self._emit(linear.Transposed(op), [x], whole.shape, x.order)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len({part.resized([axis], 1) for part in parts}) != 1:
            raise ShapeError(f"shapes {', '.join(str(part.shape) for part in parts)} cannot be joined")
        first, *_ = parts = self._aligned(parts)
        sizes = [part.shape[axis] for part in parts]
        shape = first.resized([axis], sum(sizes))
        op = linear.Concatenate(in_order(shape, first.order), first.stored_axis(axis), sizes)
        return self._emit(op, parts, shape, first.order)

    def along_axis(self, x: Tensor, axis: int, matrix: Array) -> Tensor:
        """Return a constant (new, old) matrix applied along an axis other than the last."""
        x = self.arranged(x)
        return self._emit(linear.AlongAxis(matrix, x.stored_axis(axis)), [x], x.resized([axis], len(matrix)))

    def windows(
        self,
        x: Tensor,
        size: Shape,
        strides: Shape,
        dilation: Shape,
        margins: Sequence[Sequence[int]] = (),
        lowest_margins: bool = False,
    ) -> Tensor:
        """Return (taps, *placements, C) from (*positions, C) and its margins. `fold` then gives patches."""
        if len(x.shape) != len(size) + 1:
            raise ShapeError(f"a window of {size} cannot slide over shape {x.shape}")
        padding = tuple((before, after) for before, after in margins) or ((0, 0),) * len(size)
        sliding = Sliding(x.shape[:-1], tuple(size), tuple(strides), tuple(dilation), padding)
        if min(sliding.placements) < 1:
            extents, lengths = spans(size, dilation), sliding.padded_lengths
            raise ShapeError(f"its window of {extents} is larger than its input of {lengths}")
        self._ops += prod(size)  # each tap is a slice of its own
        require_few_ops(self._ops)
        self._count_values((*sliding.padded_lengths, x.shape[-1]))
        shape = (prod(size), *sliding.placements, x.shape[-1])
        return self._emit(Windows(sliding, lowest_margins), [self.arranged(x)], shape)

    def _with_rank(self, x: Tensor, rank: int) -> Tensor:
        return self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)

    def _aligned(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Return operands of one rank in the order of the largest, so that little is moved."""
        order = max(operands, key=lambda x: (prod(x.shape), x.stored[0] > 1)).order
        return [self.arranged(x, order) for x in operands]

    def _rearrange(self, x: Tensor, axes: Shape, shape: Shape, order: Shape = ()) -> Tensor:
        """Return x's axes stored in the order `axes`, and read as a tensor of this shape and order."""
        order = order or stored_order(len(shape))
        old, new = self.nodes[x.node].shape, in_order(shape, order)
        permutation = tuple(map(x.order.index, axes)) or (0,)
        long_axes = [axis for axis in permutation if x.stored[axis] > 1]
        if old == new and long_axes == sorted(long_axes):
            return Tensor(x.node, shape, order)
        if (key := (x.node, x.stored, permutation, new)) not in self._rearranged:
            op = linear.Rearrange(old, x.stored, permutation, new)
            self._rearranged[key] = self._add_node(op, (x.node,), shape, order).node
        return Tensor(self._rearranged[key], shape, order)

    def _emit(self, op: Op | None, inputs: Sequence[Tensor], shape: Shape, order: Shape = ()) -> Tensor:
        sources = tuple(self.arranged(x, x.order).node for x in inputs)
        return self._add_node(op, sources, shape, order or stored_order(len(shape)))

    def _add_node(self, op: Op | None, sources: tuple[int, ...], shape: Shape, order: Shape) -> Tensor:
        self._ops += 1
        require_few_ops(self._ops)
        self._count_values(shape)
        if min(shape, default=1) < 1:
            raise ShapeError(f"it would give an empty result, of shape {shape}")
        self.tensors.append(made := Tensor(len(self.nodes), shape, order))
        self.nodes.append(Node(op, sources, made.stored, self.layer))
        return made

    def _count_values(self, shape: Shape) -> None:
        self._values_per_sample += prod(shape)
        if self._values_per_sample > MAX_VALUES:
            raise LimitError(f"one row would need more than {MAX_VALUES:,} values, at shape {shape}")


def _are_same(first: Indices | StridedPositions, second: Indices | StridedPositions) -> bool:
    if isinstance(first, StridedPositions) or isinstance(second, StridedPositions):
        return type(first) is type(second) and bool(first == second)
    return np.array_equal(first, second)


def require_few_ops(count: int) -> None:
    if count > MAX_OPS:
        raise LimitError(f"unrolled, the model has more than {MAX_OPS:,} ops; use shorter sequences")


def _slice_of(x: Tensor, axis: int, part: slice) -> tuple[linear.Slice, Shape]:
    slices = [slice(None)] * len(x.shape)
    slices[x.stored_axis(axis) + 1] = part
    return linear.Slice(x.stored, slices), x.resized([axis], len(range(x.shape[axis])[part]))
