"""Reshaping that leaves the entries where they are stored, whatever the order of the axes."""

from math import prod

from hesscli.arrays import Shape
from hesscli.network.builder import Builder
from hesscli.network.tensor import ShapeError, Tensor, stored_order


def view(builder: Builder, x: Tensor, shape: Shape) -> Tensor:
    """Return x reshaped. It is copied, once, only if axes that merge are not stored side by side."""
    if shape == x.shape:
        return x
    if prod(shape) != prod(x.shape):
        raise ShapeError(f"shape {x.shape} cannot become {shape}")
    stored = [axis for axis in x.order if x.shape[axis] > 1]
    groups = sorted(_groups(x.shape, shape), key=lambda group: min(map(stored.index, group[0])))
    if (needed := [axis for old, _ in groups for axis in old]) != stored:
        x = builder.arranged(x, _with_unit_axes(needed, len(x.shape)))
    return Tensor(x.node, shape, _with_unit_axes([axis for _, new in groups for axis in new], len(shape)))


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Return the shortest runs of old and of new axes that hold the same entries, without unit axes."""
    axes = [iter([axis for axis, size in enumerate(shape) if size > 1]) for shape in (old, new)]
    groups = []
    for first in axes[0]:
        left, right = [first], [next(axes[1])]
        while difference := prod(old[axis] for axis in left) - prod(new[axis] for axis in right):
            (right if difference > 0 else left).append(next(axes[difference > 0]))
        groups.append((left, right))
    return groups


def _with_unit_axes(long_axes: list[int], rank: int) -> Shape:
    """Return an order that stores these axes as given. If it can, it is the default one."""
    default = stored_order(rank)
    if [axis for axis in default if axis in long_axes] == long_axes:
        return default
    return (*long_axes, *(axis for axis in range(rank) if axis not in long_axes))
