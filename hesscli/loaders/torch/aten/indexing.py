"""Tables and indices. A computed index that picks whole rows multiplies by its one-hot code."""

from math import prod

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import UnsupportedError
from hesscli.loaders.torch.arithmetic import (
    add,
    cast,
    divide,
    fixed,
    kind_of,
    largest,
    multiply,
    overwritten,
    total,
    where,
)
from hesscli.loaders.torch.aten.registry import NotComputed, aten
from hesscli.loaders.torch.aten.shapes import flatten, movedim, sliced
from hesscli.loaders.torch.contraction import contract
from hesscli.loaders.torch.movement import (
    entry_numbers,
    expand,
    moved,
    reshape,
    resized,
    select,
    take,
    unsqueeze,
    with_rank,
)
from hesscli.loaders.torch.values import (
    Computed,
    Constant,
    Positions,
    Value,
    axis_of,
    computed,
    constant,
    filled,
    mixing,
    side_by_side,
)
from hesscli.network.ops.selection import TokenIds
from hesscli.network.tensor import ShapeError, common_shape


@aten("one_hot")
def one_hot(x: Value, num_classes: int) -> Value:
    classes = constant(x.builder, np.arange(*x.builder.reserve((num_classes,))))
    ids = fixed(TokenIds(num_classes), x, kind="i")
    return cast(fixed(np.equal, unsqueeze(ids, len(x.shape)), classes), "f")


def _from_start(index: Value, length: int) -> Value:
    """Return indices that may count from the end as ones that do not."""
    return add(index, multiply(fixed(np.less, index, 0), length))


@aten("embedding", ignored=["sparse"])
def embedding(
    weight: Value, indices: Value, padding_idx: int = -1, scale_grad_by_freq: bool = False
) -> Value:
    if scale_grad_by_freq:
        raise UnsupportedError(
            "with `scale_grad_by_freq`, torch's gradient is not the loss's; set it to False"
        )
    builder, (vocabulary, _) = weight.builder, weight.shape
    if isinstance(indices, Constant):
        rows = take(weight, 0, indices.array)
    elif isinstance(weight, Positions):
        ids = computed(indices)
        rows = ids.holding(builder.lookup(builder.weights(weight.array), ids.tensor))
    else:
        rows = index_select(weight, 0, indices)
    if padding_idx < 0:
        return rows
    # torch passes no gradient to this row, so training holds it still. So do the derivatives here.
    is_padding = fixed(np.equal, unsqueeze(indices, len(indices.shape)), padding_idx % vocabulary)
    if isinstance(is_padding, Constant) and not is_padding.array.any():
        return rows
    return where(is_padding, fixed(np.positive, rows, kind="f"), rows)


@aten("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only", ignored=["sparse"])
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Value | NotComputed]:
    """Return each bag's sum (mode 0), mean (1) or maximum (2)."""
    bags = prod(offsets.shape) - include_last_offset
    length = prod(indices.shape) // bags
    if not isinstance(offsets, Constant) or (offsets.array[:bags] != length * np.arange(bags)).any():
        raise UnsupportedError(
            "hesscli reads bags of one length; pass the ids as (batch, length), with no offsets"
        )
    ids = reshape(indices, (bags, length))
    rows = embedding(weight, ids, scale_grad_by_freq=scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = multiply(rows, reshape(per_sample_weights, (bags, length, 1)))
    count: Value = constant(weight.builder, length)
    if padding_idx is not None and padding_idx >= 0:
        is_used = fixed(np.not_equal, unsqueeze(ids, 2), padding_idx)
        rows, count = where(is_used, rows, -np.inf if mode == 2 else 0), total(is_used, [1])
    if mode == 2:
        pooled = where(count, largest(rows, 1, share_ties=False), 0)
    else:
        pooled = divide(total(rows, [1]), fixed(np.maximum, count, 1, kind="i") if mode == 1 else 1)
    return [select(pooled, 1, 0), *[NotComputed()] * 3]


@aten("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    axis = axis_of(x, dim)
    if isinstance(index, Constant):
        return take(x, axis, np.atleast_1d(index.array))
    labels, own = list(range(len(x.shape))), [f"index {k}" for k in range(len(index.shape))]
    code = one_hot(index, x.shape[axis])
    return contract(x, labels, code, [*own, axis], [*labels[:axis], *own, *labels[axis + 1 :]])


def _constant_key(indices: list[Value | None]) -> tuple[Array | slice, ...] | None:
    """Return NumPy's key for the indices, if they are all constant."""
    if any(isinstance(index, Computed | Positions) for index in indices):
        return None
    return tuple(index.array if isinstance(index, Constant) else slice(None) for index in indices)


@aten("index", "_unsafe_index")
def indexed(x: Value, indices: list[Value | None]) -> Value:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(kind_of(index) != "i" for index in given.values()):
        if (key := _constant_key(indices)) is None:
            raise UnsupportedError(
                "its mask decides the result's shape; multiply by the mask, or use `torch.where`"
            )
        return moved(x, lambda array: array[key], x.shape)
    axes, shape = list(given), common_shape(*(index.shape for index in given.values()))
    known = {axis: index.array for axis, index in given.items() if isinstance(index, Constant)}
    if len(given) == 1 and known:
        return take(x, axes[0], known[axes[0]])
    if axes == [0] and isinstance(x, Positions):
        rows = embedding(flatten(unsqueeze(x, 1), 1), _from_start(given[0], x.shape[0]))
        return reshape(rows, (*shape, *x.shape[1:]))
    # x becomes (*shape, the axes with computed indices..., the others...), and then loses those axes.
    unknown, rank = [axis for axis in axes if axis not in known], len(shape)
    x = movedim(x, [*known, *unknown], list(range(len(axes))))
    picks, rest = common_shape(*(array.shape for array in known.values())), x.shape[len(known) :]
    if len(known) == 1:
        x = take(x, 0, *known.values())
    elif known:
        x = moved(x, lambda array: array[tuple(known.values())], picks + rest)
    x = with_rank(x, rank + len(rest))
    for axis in unknown:
        labels, length = list(range(len(x.shape))), x.shape[rank]
        code = one_hot(with_rank(_from_start(given[axis], length), rank), length)
        x = contract(x, labels, code, labels[: rank + 1], [label for label in labels if label != rank])
    first = (
        axes[0] if axes[-1] - axes[0] < len(axes) else 0
    )  # as in NumPy, only adjacent indices stay in place
    return movedim(x, list(range(rank)), list(range(first, first + rank))) if rank else x


@aten("gather", ignored=["sparse_grad"])
def gather(x: Value, dim: int, index: Value) -> Value:
    axis = axis_of(x, dim)
    if len(x.shape) == len(index.shape) == 1:  # a table, such as a noise schedule, at each sample's index
        return index_select(x, axis, index)
    for other, size in enumerate(index.shape):
        x = x if other == axis else sliced(x, other, 0, size)
    if isinstance(index, Constant):
        indices = index.array
        return moved(x, lambda array: np.take_along_axis(array, indices, axis), index.shape)
    x, index = side_by_side([x, index], axis)
    return x.holding(x.builder.gather(x.tensor, x.axis(axis), index.tensor))


@aten("take_along_dim")
def take_along_dim(x: Value, indices: Value, dim: int) -> Value:
    axis = axis_of(x, dim)
    shape = common_shape(resized(x.shape, axis, 1), indices.shape)
    return gather(expand(x, resized(shape, axis, x.shape[axis])), axis, expand(indices, shape))


def _scattered(x: Value, axis: int, index: Value, source: Value) -> Value:
    """Return the sum of the source's entries that `index` sends to each entry of x."""
    if resized(index.shape, axis) != resized(x.shape, axis):
        raise ShapeError("hesscli scatters only with an index as large as the tensor on its other axes")
    for other, size in enumerate(index.shape if source.shape else ()):
        source = sliced(source, other, 0, size)
    source, index = side_by_side([expand(source, index.shape), index], axis)
    return source.holding(x.builder.gather(source.tensor, source.axis(axis), index.tensor, x.shape[axis]))


@aten("scatter_add")
def scatter_add(x: Value, dim: int, index: Value, src: Value) -> Value:
    return add(x, _scattered(x, axis_of(x, dim), index, src))


@aten("scatter.src", "scatter.value")
def scatter(x: Value, dim: int, index: Value, src: Value | None = None, value: Value | None = None) -> Value:
    axis = axis_of(x, dim)
    hits = _scattered(x, axis, index, constant(x.builder, 1.0))
    return where(hits, value or _scattered(x, axis, index, src or constant(x.builder, 0.0)), x)


@aten("index_add")
def index_add(x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    axis, labels = axis_of(x, dim), tuple(range(len(x.shape)))
    sums = contract(source, labels, one_hot(index, x.shape[axis]), [axis, -1], resized(labels, axis, -1))
    return add(x, multiply(sums, alpha))


@aten("index_put")
def index_put(x: Value, indices: list[Value | None], values: Value, accumulate: bool = False) -> Value:
    *before, mask = indices
    if not accumulate and mask is not None and kind_of(mask) == "b" and not any(before):
        after = len(x.shape) - len(before) - len(mask.shape)
        each = values.shape[max(len(values.shape) - after, 0) :]
        if prod(each) == prod(values.shape):  # the same for all that are picked, as a mask token is
            return where(reshape(mask, mask.shape + (1,) * after), reshape(values, each), x)
    if not accumulate and _constant_key(indices) is not None:
        entries = indexed(Constant(x.builder, entry_numbers(x)), indices)
        assert isinstance(entries, Constant)
        return overwritten(x, entries.array, values)
    # Each row of x is scattered into, at the numbers within that row of the entries that are indexed.
    first, rows = indices[0], x.shape[0]
    if first and not (isinstance(first, Constant) and np.array_equal(first.array.ravel(), np.arange(rows))):
        raise mixing()
    numbers = constant(x.builder, entry_numbers(filled(x.builder, x.shape[1:], 0)))
    own = indexed(expand(numbers, x.shape), indices)
    if own.shape[:1] != (rows,):
        raise mixing()
    flat = [reshape(each, (rows, prod(each.shape[1:]))) for each in (x, own, expand(values, own.shape))]
    return reshape((scatter_add if accumulate else scatter)(flat[0], 1, flat[1], flat[2]), x.shape)


@aten("index_copy")
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return index_put(x, [*[None] * axis_of(x, dim), index], source)


@aten("index_fill")
def index_fill(x: Value, dim: int, index: Value, value: Value) -> Value:
    return index_copy(x, dim, index, value)


@aten("slice_scatter")
def slice_scatter(
    x: Value, src: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    key = (*(slice(None),) * axis_of(x, dim), slice(start, end, step))
    return overwritten(x, entry_numbers(x)[key], src)


@aten("select_scatter")
def select_scatter(x: Value, src: Value, dim: int, index: int) -> Value:
    return overwritten(x, np.asarray(entry_numbers(x).take(index, dim)), src)
