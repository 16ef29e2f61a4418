"""Builds a graph from tensor operations stated in Keras's axis order.

This is the one place that knows how those axes are stored. Shapes and axes leave out the sample:
axis 0 is Keras's axis 1, and -1 is the channel. Shapes that do not fit raise `ShapeError`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import InputError
from hesscli.network.graph import Graph, Node, WeightMatrix, stored_shape
from hesscli.network.ops import linear
from hesscli.network.ops.base import Op
from hesscli.network.ops.bilinear import Contract, Multiply
from hesscli.network.ops.elementwise import Elementwise
from hesscli.network.ops.selection import Fixed, Max
from hesscli.network.ops.softmax import LogSoftmax, Softmax
from hesscli.network.ops.weights import Affine, Lookup


class ShapeError(InputError):
    """Shapes that do not chain. Lowering adds the layer's name."""


@dataclass(frozen=True)
class Tensor:
    node: int
    shape: Shape
    mask: "Tensor | None" = None  # of shape (*leading axes, 1). Operations drop it; layers carry it on.

    def masked_by(self, mask: "Tensor | None") -> "Tensor":
        return replace(self, mask=mask)


@dataclass(frozen=True)
class Weights:
    """A handle for `Builder.affine` and `Builder.lookup`. Using it again shares the weights."""

    index: int
    shape: Shape  # (rows, groups, units)
    has_bias: bool


class Builder:
    def __init__(self, values: Array, trainable: int) -> None:
        """`values` holds every stored number, flat; the first `trainable` are differentiated."""
        self.values = values
        self.trainable = trainable
        self.nodes: list[Node] = []
        self.inputs: list[int] = []
        self.matrices: list[WeightMatrix] = []
        self._known_weights: dict[tuple[int, Shape], Weights] = {}

    def graph(self) -> Graph:
        steps = tuple(index for index, node in enumerate(self.nodes) if node.op is not None)
        return Graph(tuple(self.nodes), tuple(self.matrices), tuple(self.inputs), steps)

    def input(self, shape: Shape) -> Tensor:
        self.inputs.append(len(self.nodes))
        return self._emit(None, [], shape)

    # Weights

    def weights(self, *kernels: Indices, bias: Indices | None = None, groups: int = 1) -> Weights:
        """Stack kernels of (rows, groups * units), given as positions in `values`, and a bias row."""
        columns = kernels[0].shape[1]
        if any(k.shape[1] != columns for k in kernels) or (bias is not None and bias.size != columns):
            raise ShapeError("its weight arrays disagree about the number of units")
        rows = np.concatenate([*kernels, *([] if bias is None else [bias.reshape(1, -1)])])
        positions = rows.reshape(len(rows), groups, -1)
        key = (int(positions.flat[0]), positions.shape)
        if key not in self._known_weights:
            self._known_weights[key] = Weights(len(self.matrices), positions.shape, bias is not None)
            frozen = positions.flat[0] >= self.trainable
            self.matrices.append(
                WeightMatrix(None, self.values[positions]) if frozen else WeightMatrix(positions)
            )
        return self._known_weights[key]

    def affine(self, weights: Weights, *inputs: Tensor) -> Tensor:
        """Mix the inputs' channels, taken end to end. With G groups, channel c belongs to group c mod G."""
        rows, groups, units = weights.shape
        channels = [x.shape[-1] if x.shape else 0 for x in inputs]
        if sum(channels) != (rows - weights.has_bias) * groups:
            raise ShapeError(
                f"its weights take {(rows - weights.has_bias) * groups} values, not {sum(channels)}"
            )
        positions = inputs[0].shape[:-1]
        op = Affine(weights.index, weights.shape, positions, [count // groups for count in channels])
        return self._emit(op, inputs, (*positions, groups * units))

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        """Rows of a table: ids of any shape to (*shape, units)."""
        column = self.fixed(lambda x: x, self.reshape(ids, (*ids.shape, 1)))
        return self._emit(
            Lookup(weights.index, weights.shape, ids.shape), [column], (*ids.shape, weights.shape[2])
        )

    # Arithmetic. Operands broadcast as in NumPy.

    def add(self, *terms: Tensor) -> Tensor:
        terms = self._broadcast_together(terms)
        return self._emit(linear.Add(), terms, terms[0].shape)

    def subtract(self, left: Tensor, right: Tensor) -> Tensor:
        return self.add(left, self.scale(right, -1.0))

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        factors = self._broadcast_together((left, right))
        return self._emit(Multiply(), factors, factors[0].shape)

    def scale(self, x: Tensor, factor: ArrayLike | None = None, offset: ArrayLike | None = None) -> Tensor:
        """x * factor + offset, for constants."""
        shape = _common_shape(x.shape, *(np.shape(c) for c in (factor, offset) if c is not None))
        stored = [None if c is None else _stored_constant(c, len(shape)) for c in (factor, offset)]
        return self._emit(linear.Scale(*stored), [self.broadcast(x, shape)], shape)

    def apply(self, function: Elementwise, x: Tensor) -> Tensor:
        return self._emit(function, [x], x.shape)

    def softmax(self, x: Tensor, axis: int = -1, log: bool = False) -> Tensor:
        return self._emit((LogSoftmax if log else Softmax)(_stored_axis(x, axis)), [x], x.shape)

    def contract(self, subscripts: str, left: Tensor, right: Tensor) -> Tensor:
        """einsum for each sample, such as "qhd,khd->hqk"."""
        operands, result = subscripts.split("->")
        left_axes, right_axes = operands.split(",")
        size: dict[str, int] = {}
        for axes, x in ((left_axes, left), (right_axes, right)):
            if len(axes) != len(x.shape) or any(
                size.setdefault(a, n) != n for a, n in zip(axes, x.shape, strict=True)
            ):
                raise ShapeError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
        op = Contract(*(axes[-1] + axes[:-1] for axes in (left_axes, right_axes, result)))
        return self._emit(op, [left, right], tuple(size[axis] for axis in result))

    # Reductions keep their axes, with size 1.

    def sum(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        reduced = _reduced_shape(x, axes)
        return self._emit(linear.Sum(stored_shape(x.shape), stored_shape(reduced)), [x], reduced)

    def mean(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        total = self.sum(x, axes)
        return self.scale(total, prod(total.shape) / prod(x.shape))

    def max(self, x: Tensor, axis: int, share_ties: bool = False) -> Tensor:
        op = Max(_stored_axis(x, axis), share_ties, keeps_channels=_axis(x, axis) != len(x.shape) - 1)
        return self._emit(op, [x], _reduced_shape(x, [axis]))

    # Values without a derivative

    def constant(self, value: ArrayLike) -> Tensor:
        stored = _stored_constant(value, np.ndim(value))
        op = Fixed(lambda x: np.broadcast_to(stored, (*stored.shape[:-1], x.shape[-1])))
        return self._emit(op, [Tensor(self.inputs[0], ())], np.shape(value))

    def fixed(self, function: Callable[..., Array], *operands: Tensor) -> Tensor:
        """An elementwise function whose derivative is zero, such as a comparison."""
        operands = self._broadcast_together(operands)
        return self._emit(Fixed(function), operands, operands[0].shape)

    # Rearrangement

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if prod(shape) != prod(x.shape):
            raise ShapeError(f"shape {x.shape} cannot become {shape}")
        old, new = stored_shape(x.shape), stored_shape(shape)
        if old == new:
            return Tensor(x.node, shape)
        if old[0] == new[0]:
            return self._emit(linear.Reshape(old, new), [x], shape)
        flat = self.fold(x, len(old) - 1)
        if len(new) == 1:
            return flat
        return self._emit(linear.Transposed(linear.Fold(new, len(new) - 1)), [flat], shape)

    def fold(self, x: Tensor, count: int) -> Tensor:
        """Merge the first axes into the channel: (a, b, rest..., C) to (rest..., a * b * C) for two."""
        if count == 0:
            return x.masked_by(None)
        shape = (*x.shape[count:-1], prod(x.shape[:count]) * x.shape[-1])
        return self._emit(linear.Fold(stored_shape(x.shape), count), [x], shape)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        rank = len(x.shape)
        if sorted(order) != list(range(rank)):
            raise ShapeError(f"{tuple(order)} is not an order of the axes of {x.shape}")
        if list(order) == sorted(order):
            return x.masked_by(None)
        stored_order = [(axis + 1) % rank for axis in (order[-1], *order[:-1])]
        return self._emit(linear.Permute(stored_order), [x], tuple(x.shape[axis] for axis in order))

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if _common_shape(x.shape, shape) != shape:
            raise ShapeError(f"shape {x.shape} cannot be stretched to {shape}")
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        if x.shape == shape:
            return x
        return self._emit(
            linear.Transposed(linear.Sum(stored_shape(shape), stored_shape(x.shape))), [x], shape
        )

    def part(self, x: Tensor, axis: int, part: slice) -> Tensor:
        op, shape = _slice_of(x, axis, part)
        return self._emit(op, [x], shape)

    def spread(self, x: Tensor, axis: int, length: int, part: slice) -> Tensor:
        """Put x at `part` of an axis of zeros: padding, or with a step, dilation."""
        whole = Tensor(x.node, _with_size(x, axis, length))
        op, shape = _slice_of(whole, axis, part)
        if shape != x.shape:
            raise ShapeError(f"shape {x.shape} does not fit into {whole.shape}")
        return self._emit(linear.Transposed(op), [x], whole.shape)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len({_with_size(part, axis, 1) for part in parts}) != 1:
            raise ShapeError(f"shapes {', '.join(str(part.shape) for part in parts)} cannot be joined")
        sizes = [part.shape[axis] for part in parts]
        shape = _with_size(parts[0], axis, sum(sizes))
        return self._emit(
            linear.Concatenate(stored_shape(shape), _stored_axis(parts[0], axis), sizes), parts, shape
        )

    def along_axis(self, x: Tensor, axis: int, matrix: Array) -> Tensor:
        """Apply a constant (new, old) matrix along an axis other than the channel."""
        return self._emit(
            linear.AlongAxis(matrix, _stored_axis(x, axis)), [x], _with_size(x, axis, len(matrix))
        )

    def windows(self, x: Tensor, size: Shape, strides: Shape, dilation: Shape) -> Tensor:
        """(*positions, C) to (taps, *placements, C). `fold(..., 1)` then gives a convolution's patches."""
        if len(x.shape) != len(size) + 1:
            raise ShapeError(f"a window of {size} cannot slide over shape {x.shape}")
        op = linear.Windows(stored_shape(x.shape), size, strides, dilation)
        return self._emit(op, [x], (prod(size), *op.placements, x.shape[-1]))

    def _broadcast_together(self, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        shape = _common_shape(*(x.shape for x in operands))
        return tuple(self.broadcast(x, shape) for x in operands)

    def _emit(self, op: Op | None, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        if min(shape, default=1) < 1:
            raise ShapeError(f"it would give an empty result, of shape {shape}")
        self.nodes.append(Node(op, tuple(x.node for x in inputs), stored_shape(shape)))
        return Tensor(len(self.nodes) - 1, shape)


def _axis(x: Tensor, axis: int) -> int:
    if not -len(x.shape) <= axis < len(x.shape):
        raise ShapeError(f"shape {x.shape} has too few axes")
    return axis % len(x.shape)


def _stored_axis(x: Tensor, axis: int) -> int:
    """Counted from the end of (channel, positions..., sample)."""
    return (_axis(x, axis) + 1) % len(x.shape) - len(x.shape) - 1


def _with_size(x: Tensor, axis: int, size: int) -> Shape:
    axis = _axis(x, axis)
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _reduced_shape(x: Tensor, axes: Sequence[int]) -> Shape:
    summed = {_axis(x, axis) for axis in axes}
    return tuple(1 if axis in summed else size for axis, size in enumerate(x.shape))


def _slice_of(x: Tensor, axis: int, part: slice) -> tuple[linear.Slice, Shape]:
    slices = [slice(None)] * len(x.shape)
    slices[_stored_axis(x, axis) + 1] = part
    return linear.Slice(stored_shape(x.shape), slices), _with_size(x, axis, len(range(x.shape[axis])[part]))


def _common_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not match") from None


def _stored_constant(value: ArrayLike, rank: int) -> Array:
    """As (channel, positions..., 1), to broadcast over the samples."""
    return np.moveaxis(np.array(value, np.float64, ndmin=max(rank, 1)), -1, 0)[..., None]
