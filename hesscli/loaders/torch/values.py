"""What a value of torch's graph stands for while it is lowered. Shapes and axes here are torch's.

A network computes one sample, and torch's graph a batch of B. So a computed value records where its batch
lies, and its tensor holds one sample's entries. An op that would reach across the batch is refused.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import UnsupportedError
from hesscli.loaders import limits
from hesscli.network.construction import NetworkBuilder, Parameter
from hesscli.network.ops.bilinear import Contract
from hesscli.network.ops.selection import Fixed, TokenIds, for_each_sample
from hesscli.network.ops.sharing import ForEachSample, SharedContract, SharedOne
from hesscli.network.ops.take import Gather, Take
from hesscli.network.tensor import ShapeError, Tensor, stored_constant, stored_order
from hesscli.network.views import view

# Masks hold infinities and the ends of a dtype's range. Ops multiply by zeros, and may run in float32, so
# the graph holds these in their place. Each still absorbs any score, and one can be told from the other.
INFINITY, LARGEST = 2.0**110, 2.0**100


class TorchBuilder(NetworkBuilder):
    def __init__(
        self, parameters: Sequence[Parameter], batch_size: int, stored_values: int, qualified: bool = True
    ) -> None:
        super().__init__(parameters, qualified)
        self.batch_size = batch_size
        self.dtype = "float32"  # of the node that is being lowered, as torch computed it
        self.detached: dict[int, str] = {}  # nodes that autograd takes for constants, and where
        self.has_infinities = False
        self._stored_values, self._made_values = stored_values, 0

    def reserve(self, shape: Shape) -> Shape:
        """Return the shape of a constant that is about to be made, if the file may ask for so much."""
        if min(shape, default=0) < 0:
            raise ShapeError(f"{shape} is not a shape")
        size, stored = prod(shape), self._stored_values
        self._made_values += size
        limits.check_count(size, limits.MAX_CONSTANT_VALUES + stored, "values in one constant")
        limits.check_count(self._made_values, 8 * (limits.MAX_CONSTANT_VALUES + stored), "constant values")
        return shape

    def finite(self, array: Array) -> Array:
        """Return a constant as it enters the graph: float64, with stand-ins for the infinities."""
        self.reserve(array.shape)
        array = np.asarray(array, np.float64)
        if (np.abs(array) <= LARGEST).all():
            return array
        self.has_infinities |= bool(np.isinf(array).any())
        return np.where(np.isinf(array), np.sign(array) * INFINITY, array.clip(-LARGEST, LARGEST))

    @cached_property
    def one(self) -> Tensor:
        """The number 1, of shape (1,), from which all values that the samples share are made."""
        return self._emit(SharedOne(), [self._ones], (1,))

    @cached_property
    def _ones(self) -> Tensor:
        return self.constant([1.0])

    def shared_constant(self, array: Array, order: Shape) -> Tensor:
        op = Fixed(partial(for_each_sample, stored_constant(self.finite(array), order)))
        return self._emit(op, [self.one], array.shape, order)

    def shared_weights(self, positions: Indices, order: Shape) -> Tensor:
        flat = self.affine(self.weights(positions.transpose(order), columns=positions.size), self.one)
        return Tensor(flat.node, positions.shape, order)

    def for_each_sample(self, shared: Tensor) -> Tensor:
        return self._emit(ForEachSample(), [shared, self._ones], shared.shape, shared.order)

    def contract_shared(self, subscripts: str, left: Tensor, shared: Tensor) -> Tensor:
        y = self.contract(subscripts, left, shared)
        node = self.nodes[y.node]
        assert isinstance(node.op, Contract)
        self.nodes[y.node] = replace(node, op=SharedContract(node.op))
        return y

    def again(self, node: int, source: int) -> int:
        """Return a new node that does to the source what this one does to its own."""
        made = self.tensors[node]
        return self._add_node(self.nodes[node].op, (source,), made.shape, made.order).node

    def take(self, x: Tensor, axis: int, indices: Indices) -> Tensor:
        op = Take(x.stored, x.stored_axis(axis), indices)
        return self._emit(op, [x], x.resized([axis], len(indices)), x.order)

    def gather(self, x: Tensor, axis: int, index: Tensor, length: int | None = None) -> Tensor:
        """Return x's entries at each sample's own indices or, given a `length`, their sums at those."""
        whole = x if length is None else replace(x, shape=x.resized([axis], length))
        ids = self.fixed(TokenIds(whole.shape[axis]), self.arranged(index, x.order))
        op = Gather(whole.stored, x.stored_axis(axis), scatters=length is not None)
        return self._emit(op, [x, ids], index.shape if length is None else whole.shape, x.order)


class Batch(NamedTuple):
    """Sample b has the entries (outer * B + b) * inner + i of this axis, as heads merged with it have."""

    axis: int
    inner: int = 1


@dataclass(frozen=True, eq=False)
class Static:
    """An array that is known while the graph is built."""

    builder: TorchBuilder
    array: Array

    @property
    def shape(self) -> Shape:
        return self.array.shape


class Constant(Static):
    """Numbers that depend on no weight and no input: float64, int64 or bool."""


class Positions(Static):
    """Weights that have at most been rearranged, as their places among the builder's values."""


@dataclass(frozen=True, eq=False)
class Computed:
    """A node of the network."""

    builder: TorchBuilder
    tensor: Tensor  # of `sample_shape`
    shape: Shape
    # None if it has no batch. With B = 1, every value is one sample's, and None is a batch lost from view.
    batch: Batch | None
    shared: bool = False  # it depends on no input. Any batch is then B copies of it.
    kind: str = "f"  # what its entries are known to be: "b" for zeros and ones, "i" for whole numbers

    @property
    def drops_batch(self) -> bool:
        """Whether the batch's axis holds nothing else, so that the tensor lacks it."""
        return len(self.tensor.shape) < len(self.shape)

    def axis(self, axis: int) -> int:
        """Return the tensor's axis for one of torch's that it has."""
        return axis - (self.batch is not None and self.drops_batch and self.batch.axis < axis)

    def holding(self, tensor: Tensor, kind: str = "f") -> "Computed":
        """Return the value of a tensor that has the same axes as this one's, perhaps with other sizes."""
        shape = list(tensor.shape)
        if self.batch is not None:
            if self.drops_batch:
                shape.insert(self.batch.axis, 1)
            shape[self.batch.axis] *= self.builder.batch_size
        return replace(self, tensor=tensor, shape=tuple(shape), kind=kind)


Value = Static | Computed


def varies_by_sample(x: Value) -> bool:
    return isinstance(x, Computed) and not x.shared


def mixing() -> UnsupportedError:
    return UnsupportedError(
        "it mixes the samples of a batch, so the loss would depend on how the rows are batched; keep the"
        " batch on the first axis of every input, and take this op out of `forward`"
    )


def constant(builder: TorchBuilder, value: Array | float) -> Constant:
    return Constant(builder, np.asarray(value))


def filled(builder: TorchBuilder, shape: Sequence[int], value: float) -> Constant:
    """Return a constant of one number, which takes no memory."""
    return Constant(builder, np.broadcast_to(value, tuple(shape)))


def axis_of(x: Value, dim: int, new_axes: int = 0) -> int:
    """Return an axis that is not negative. As in torch, a scalar counts as having one."""
    rank = max(len(x.shape) + new_axes, 1)
    if not -rank <= dim < rank:
        raise ShapeError(f"shape {x.shape} has no axis {dim}")
    return dim % rank


def compact(array: Array) -> Array:
    """Return the array with length 1 on each axis along which it is only broadcast."""
    return array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]


def sample_shape(shape: Shape, batch: Batch | None, size: int) -> Shape:
    """Return one sample's shape. It lacks the batch's axis if that holds nothing else."""
    if batch is None:
        return shape
    own = shape[batch.axis] // size
    return (*shape[: batch.axis], *([own] if own > 1 else []), *shape[batch.axis + 1 :])


def batch_at(shape: Shape, stride: int, size: int) -> Batch | None:
    """Return the batch whose samples lie `stride` apart in C order; None if no one axis holds it."""
    for axis in range(len(shape)):
        inner, rest = divmod(stride, prod(shape[axis + 1 :]))
        if inner > 0 and not rest and shape[axis] % (inner * size) == 0:
            return Batch(axis, inner)
    return None


def by_sample(array: Array, batch: Batch, size: int) -> Array:
    """Return an array of torch's shape as (B, ..., outer, inner, ...)."""
    before, after = array.shape[: batch.axis], array.shape[batch.axis + 1 :]
    return np.moveaxis(array.reshape(*before, -1, size, batch.inner, *after), batch.axis + 1, 0)


def released(x: Computed) -> Computed:
    """Return a value with no batch, for one whose samples are all alike: it is shared, or B is 1."""
    builder, batch = x.builder, x.batch
    if batch is None:
        return x
    if builder.batch_size == 1:
        return replace(x, tensor=view(builder, x.tensor, x.shape), batch=None)
    if not x.shared:
        raise mixing()
    after = batch.inner * prod(x.shape[batch.axis + 1 :])
    once = view(builder, x.tensor, (prod(x.tensor.shape) // after, 1, after))
    copies = builder.broadcast(once, once.resized([1], builder.batch_size))
    return replace(x, tensor=view(builder, copies, x.shape), batch=None)


def free_along(x: Value, axes: Collection[int], reduces: bool = False) -> Computed:
    """Return x with its batch on none of these axes. Even one sample's batch may not be reduced."""
    x = computed(x)
    if x.batch is None or x.batch.axis not in axes:
        return x
    if reduces and not x.shared:
        raise mixing()
    return released(x)


def computed(x: Value) -> Computed:
    if isinstance(x, Computed):
        return x
    frame = Frame.of([x])
    return frame.result(frame.tensor(x), x.array.dtype.kind if isinstance(x, Constant) else "f")


def side_by_side(values: Sequence[Value], axis: int) -> list[Computed]:
    """Return values whose shapes differ only along an axis, with their batch in one place off that axis."""
    values = [free_along(x, [axis], reduces=True) if isinstance(x, Computed) else x for x in values]
    frame = Frame.of(values, joined=axis)._replace(order=None)
    frame = frame._replace(batch=None) if frame.batch and frame.batch.axis == axis else frame
    return [frame._replace(shape=x.shape).result(frame.tensor(x)) for x in values]


class Frame(NamedTuple):
    """The shape and batch in which values of one rank meet, and the view of each from one sample."""

    builder: TorchBuilder
    shape: Shape
    batch: Batch | None
    shared: bool
    order: Shape | None  # in which the largest operand that varies by sample is stored

    @classmethod
    def of(cls, values: Sequence[Value], joined: int | None = None) -> "Frame":
        """Return the frame of values that broadcast together, or that are `joined` along an axis."""
        builder = values[0].builder
        shape = tuple(map(max, zip(*(x.shape for x in values), strict=True)))
        varying = [x for x in values if isinstance(x, Computed) and not x.shared]
        candidates = [x.batch for x in varying or values if isinstance(x, Computed) and x.batch]
        if not varying:
            candidates += _possible_batches(shape, builder.batch_size)
        batch = next((each for each in candidates if all(_fits(x, each, joined) for x in values)), None)
        if batch is None and varying and builder.batch_size > 1:
            raise mixing()
        orders = [x.tensor.order for x in varying if x.shape == shape and x.batch == batch]
        return cls(builder, shape, batch, not varying, orders[0] if orders else None)

    def local(self, shape: Shape) -> Shape:
        """Return one sample's shape of an operand, with the axes that the result's has."""
        if self.batch is None:
            return shape
        axis, size = self.batch.axis, self.builder.batch_size
        own = [max(shape[axis] // size, 1)] if self.shape[axis] > size else []
        return (*shape[:axis], *own, *shape[axis + 1 :])

    def array(self, x: Static) -> Array:
        if self.batch is None or x.shape[self.batch.axis] == 1:
            return x.array.reshape(self.local(x.shape))
        return by_sample(x.array, self.batch, self.builder.batch_size)[0].reshape(self.local(x.shape))

    def own_tensor(self, x: Value) -> Tensor:
        """Return an operand's tensor, still shared if it was. An array's is `compact`."""
        if isinstance(x, Computed):
            x = x if x.batch == self.batch else released(x)
            return view(self.builder, x.tensor, self.local(x.shape))
        array = compact(self.array(x))
        make = self.builder.shared_constant if isinstance(x, Constant) else self.builder.shared_weights
        return make(array, self.order or stored_order(array.ndim))

    def tensor(self, x: Value) -> Tensor:
        """Return an operand's tensor, ready for an op that takes it with the others'."""
        tensor = self.own_tensor(x)
        if self.shared or varies_by_sample(x):
            return tensor
        return self.builder.for_each_sample(self.builder.arranged(tensor, self.order or tensor.order))

    def result(self, tensor: Tensor, kind: str = "f") -> Computed:
        whole = self.builder.broadcast(tensor, self.local(self.shape))
        return Computed(self.builder, whole, self.shape, self.batch, self.shared, kind)


def _possible_batches(shape: Shape, size: int) -> Iterator[Batch]:
    """Yield where a value that no input reaches, such as an expanded class token, may have been batched."""
    if size > 1:
        yield from (Batch(axis) for axis, length in enumerate(shape) if length == size)
        yield from (Batch(axis, n // size) for axis, n in enumerate(shape) if n > size and n % size == 0)


def _fits(x: Value, batch: Batch, joined: int | None) -> bool:
    """Return whether every sample sees the value alike, if the batch lies there."""
    size, length = x.builder.batch_size, x.shape[batch.axis]
    if size == 1:
        return length == 1 and batch.axis != joined
    if isinstance(x, Computed) and x.batch == batch:
        return True
    if length == 1 and batch.axis != joined:
        return not varies_by_sample(x)
    if isinstance(x, Computed) or length % (size * batch.inner):
        return False
    samples = compact(by_sample(x.array, batch, size))
    return len(samples) == 1 or all(np.array_equal(samples[0], other) for other in samples[1:])
