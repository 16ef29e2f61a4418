"""Fits rows to the shape that a model expects, where only one reading is possible. Nothing is broadcast."""

from math import prod

import numpy as np

from hesscli.arrays import Shape
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.rows import Rows, shape_text

OpenShape = tuple[int | None, ...]


def fitted(rows: Rows, wanted: OpenShape, reshape: Shape = ()) -> Rows | None:
    """The rows in the wanted shape; None if their values cannot have it."""
    if (shape := _with_unit_axes(rows.shape, wanted)) is not None:
        return rows.reshaped(shape)
    size, known = prod(rows.shape), prod(size for size in wanted if size is not None)
    if len(squeezed(wanted)) == 1 and size == known:
        return rows.reshaped(tuple(size or 1 for size in wanted))
    if len(squeezed(rows.shape)) > 1 or size % known or (None not in wanted and size != known):
        return None
    if prod(reshape) == size and reshape:
        return _unflattened(rows, wanted, reshape)
    if wanted.count(None) > 1:
        raise InputError(
            f"{rows.origin} has flat rows of {size} values, and the model leaves several sizes of"
            f" {shape_text(wanted)} open: give a row's shape with --reshape"
        )
    shape = tuple(size // known if length is None else length for length in wanted)
    if len(squeezed(shape)) > 2:
        last, first = (",".join(map(str, order)) for order in (shape, _other_order(shape)))
        raise InputError(
            f"{rows.origin} has flat rows of {size} values, which could hold their channels together or"
            f" plane by plane: give the order in the file with --reshape {last} or --reshape {first}"
        )
    return rows.reshaped(shape)


def squeezed(shape: OpenShape) -> OpenShape:
    return tuple(size for size in shape if size != 1)


def _with_unit_axes(shape: Shape, wanted: OpenShape) -> Shape | None:
    """`wanted` with its open sizes filled in, if it differs from `shape` only by axes of length 1."""
    for found, pattern in ((shape, wanted), (shape, squeezed(wanted)), (squeezed(shape), squeezed(wanted))):
        if len(found) == len(pattern) and all(p in (None, f) for f, p in zip(found, pattern, strict=True)):
            open_sizes = iter([f for f, p in zip(found, pattern, strict=True) if p is None])
            return tuple(size or next(open_sizes) or 1 for size in wanted)
    return None


def _other_order(shape: Shape) -> Shape:
    """The same image with its channel, taken as the shorter end, at the other end."""
    return (shape[-1], *shape[:-1]) if shape[-1] <= shape[0] else (*shape[1:], shape[0])


def _unflattened(rows: Rows, wanted: OpenShape, reshape: Shape) -> Rows:
    limits.check_count(len(reshape), limits.MAX_RANK, "axes in --reshape")
    stated = rows.reshaped(reshape).values
    for values in (stated, np.moveaxis(stated, 1, -1), np.moveaxis(stated, -1, 1)):
        if (shape := _with_unit_axes(values.shape[1:], wanted)) is not None:
            return rows.holding(values).reshaped(shape)
    raise InputError(f"--reshape gives {shape_text(reshape)}, and the model takes {shape_text(wanted)}")
