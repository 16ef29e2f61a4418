"""Sums of products. Weights multiply as weight uses, and all else as batched matrix products."""

from collections.abc import Hashable, Sequence
from math import prod
from string import ascii_letters

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.loaders.torch.arithmetic import add, multiply, total
from hesscli.loaders.torch.movement import expand, permute, reshape, unsqueeze
from hesscli.loaders.torch.values import (
    Computed,
    Constant,
    Frame,
    Positions,
    TorchBuilder,
    Value,
    constant,
    free_along,
    varies_by_sample,
)
from hesscli.network.builder import Builder
from hesscli.network.tensor import ShapeError, Tensor, common_shape
from hesscli.network.views import view

Labels = Sequence[Hashable]


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """Return x W^T + b, for x (..., in) and W (out, in)."""
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(f"weights of shape {weight.shape} cannot multiply shape {x.shape}")
    if not isinstance(weight, Positions):
        lead = range(len(x.shape) - 1)
        y = contract(x, [*lead, "in"], weight, ["out", "in"], [*lead, "out"])
        return y if bias is None else add(y, bias)
    x = free_along(x, [len(x.shape) - 1], reduces=True)
    row = bias.array if isinstance(bias, Positions) and bias.shape == weight.shape[:1] else None
    y = x.holding(x.builder.affine(x.builder.weights(weight.array.T, bias=row), x.tensor))
    return y if bias is None or row is not None else add(y, bias)


def along_axis(x: Value, axis: int, matrix: Array) -> Value:
    """Return a constant (new, old) matrix applied along an axis."""
    x = free_along(x, [axis], reduces=True)
    builder, tensor, own = x.builder, x.tensor, x.axis(axis)
    if tensor.order[0] == own:  # the op acts on a position, so a unit axis stands in as the channel
        tensor = Tensor(tensor.node, (*tensor.shape, 1), (len(tensor.shape), *tensor.order))
    order = [*tensor.order[1:], tensor.order[0]]
    moved = builder.along_axis(builder.transpose(tensor, order), order.index(own), matrix)
    back = builder.transpose(moved, [order.index(k) for k in range(len(order))])
    return x.holding(view(builder, back, x.tensor.resized([own], len(matrix))))


def contract(left: Value, left_axes: Labels, right: Value, right_axes: Labels, result: Labels) -> Value:
    """Return an einsum of two values, whose axes are named. Axes of size 1 broadcast."""
    labels = list(dict.fromkeys([*result, *left_axes, *right_axes]))
    left, right = _laid_out(left, left_axes, labels), _laid_out(right, right_axes, labels)
    shape, summed = common_shape(left.shape, right.shape), range(len(result), len(labels))
    # An axis that only one of them has is summed first.
    left, right = (
        total(x, [axis for axis in summed if other.shape[axis] == 1 < x.shape[axis]])
        if any(other.shape[axis] == 1 < x.shape[axis] for axis in summed)
        else x
        for x, other in ((left, right), (right, left))
    )
    if all(left.shape[axis] == 1 for axis in summed):
        return reshape(multiply(left, right), shape[: len(result)])
    if isinstance(left, Constant) and isinstance(right, Constant):
        return _of_constants(left, right, len(result))
    left, right = (free_along(x, summed, True) if isinstance(x, Computed) else x for x in (left, right))
    left, right = sorted([left, right], key=lambda x: (isinstance(x, Positions), not varies_by_sample(x)))
    frame = Frame.of([left, right])
    if frame.batch and frame.batch.axis in summed:
        frame = frame._replace(batch=None)
    frame = frame._replace(order=None)
    builder, local = left.builder, frame.local(frame.shape)
    kept = len(local) - len(summed)
    x = builder.broadcast(frame.tensor(left), frame.local(left.shape))
    if isinstance(right, Positions):
        product = _by_weights(builder, x, frame.array(right), kept)
    else:
        other = builder.broadcast(frame.own_tensor(right), frame.local(right.shape))
        product = _by_tensor(builder, x, other, kept, varies_by_sample(left) and not varies_by_sample(right))
    return frame._replace(shape=shape[: len(result)]).result(view(builder, product, local[:kept]))


def _laid_out(x: Value, axes: Labels, labels: Labels) -> Value:
    """Return x with one axis for each label, of size 1 where it has none."""
    if len(axes) != len(x.shape) or len(set(axes)) < len(axes):
        raise ShapeError(f"shape {x.shape} does not suit its {len(axes)} subscripts, or one is repeated")
    axes = list(axes)
    x = permute(x, [axes.index(label) for label in labels if label in axes])
    for axis, label in enumerate(labels):
        x = x if label in axes else unsqueeze(x, axis)
    return x


def _of_constants(left: Constant, right: Constant, rank: int) -> Value:
    shape, axes = common_shape(left.shape, right.shape), list(range(len(left.shape)))
    for each in (left.shape, right.shape, shape[:rank]):
        left.builder.reserve(each)
    product = np.einsum(left.array, axes, right.array, axes, axes[:rank], optimize=True)
    return expand(constant(left.builder, product), shape[:rank])


def _by_weights(builder: Builder, x: Tensor, positions: Indices, kept: int) -> Tensor:
    """Return the product's long axes, for operands of one rank whose axes from `kept` on are summed."""
    summed = [axis for axis in range(kept, len(x.shape)) if x.shape[axis] > 1]
    places, groups, units = (
        [axis for axis in range(kept) if (x.shape[axis] > 1, positions.shape[axis] > 1) == found]
        for found in ((True, False), (True, True), (False, True))
    )
    sizes = common_shape(x.shape, positions.shape)

    def first(axes: list[int]) -> list[int]:
        return [*axes, *(axis for axis in range(len(sizes)) if axis not in axes)]

    def count(axes: list[int]) -> int:
        return prod(sizes[axis] for axis in axes)

    kernel = positions.transpose(first(summed + groups + units)).reshape(count(summed), -1)
    inputs = builder.transpose(x, first(places + summed + groups))
    inputs = view(builder, inputs, (*(sizes[axis] for axis in places), count(summed + groups)))
    y = builder.affine(builder.weights(kernel, groups=count(groups)), inputs)
    made = places + groups + units
    y = view(builder, y, tuple(sizes[axis] for axis in made))
    return builder.transpose(y, [made.index(axis) for axis in sorted(made)])


def _by_tensor(builder: TorchBuilder, left: Tensor, right: Tensor, kept: int, shares: bool) -> Tensor:
    """Return the same for two tensors. If it `shares`, the right one is the same for all samples."""
    axes = [[axis for axis, size in enumerate(x.shape) if size > 1] for x in (left, right)]
    left, right = (view(builder, x, tuple(size for size in x.shape if size > 1)) for x in (left, right))
    result = sorted({axis for own in axes for axis in own if axis < kept})
    if not result:
        right = builder.for_each_sample(right) if shares else right
        return builder.sum(builder.multiply(left, right), range(len(left.shape)))
    first, second, third = ("".join(ascii_letters[axis] for axis in each) for each in (*axes, result))
    return (builder.contract_shared if shares else builder.contract)(
        f"{first},{second}->{third}", left, right
    )
