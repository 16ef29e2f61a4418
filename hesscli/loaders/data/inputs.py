"""Fits rows to a model's inputs, where only one reading of their shape is possible. Nothing is broadcast."""

from collections.abc import Collection, Sequence
from math import prod

import numpy as np

from hesscli.arrays import Indices, Shape
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.records import FoundData
from hesscli.loaders.data.rows import Rows, is_index, listed, shape_text
from hesscli.loaders.lowering import lower
from hesscli.network.graph import Network
from hesscli.network.records import Input, Model
from hesscli.network.tensor import ShapeError
from hesscli.spelling import option

OpenShape = tuple[int | None, ...]


def fit_inputs(found: FoundData, declared: Sequence[Input], reshape: Shape) -> list[Rows]:
    """Return each input's rows in its declared shape, once all inputs and targets have as many rows."""
    inputs = [fit_input(rows, x, reshape) for rows, x in zip(found.inputs, declared, strict=True)]
    if reshape and not any(
        len(squeezed(rows.shape)) == 1 and np.prod(rows.shape) == np.prod(reshape) and rows.shape != fit.shape
        for rows, fit in zip(found.inputs, inputs, strict=True)
    ):
        shapes = listed(shape_text(rows.shape, len(rows.values)) for rows in found.inputs)
        raise InputError(f"{_reshape_option(reshape)} does not apply to inputs of shape {shapes}")
    first, *others = (rows for rows in (*found.inputs, *found.targets, *found.weights.values()) if rows)
    for rows in others:
        if len(rows.values) != len(first.values):
            raise InputError(
                f"{first.origin} has {len(first.values):,} rows, and {rows.origin} has {len(rows.values):,}"
            )
    return inputs


def fit_input(rows: Rows, declared: Input, reshape: Shape) -> Rows:
    rows.require_numbers()
    fit = fitted(rows, declared.shape, reshape)
    if fit is None:
        raise InputError(
            f"the inputs, {rows.origin}, have shape {shape_text(rows.shape, len(rows.values))}, and input"
            f" {declared.name!r} takes {shape_text(declared.shape)}{_advice_on_axes(rows, declared.shape)}"
        )
    return fit


def _advice_on_axes(rows: Rows, wanted: OpenShape) -> str:
    """Return the end of a message, if the array would fit with one axis moved."""
    shape = (len(rows.values), *rows.shape)
    if len(shape) == 2 and wanted == shape[:1]:
        return "; transpose the array, so that each sample is a row"
    if len(shape) > 2:
        for where, start, end in (("first", -1, 1), ("last", 1, -1)):
            if _with_unit_axes(np.moveaxis(rows.values, start, end).shape[1:], wanted):
                return f"; move the channels {where}, with `np.moveaxis(x, {start}, {end})`"
    return ""


def lowered_for(model: Model, inputs: Sequence[Rows], selected: Collection[str] | None) -> Network:
    """Return the network at these rows' sizes, once their token ids are known to be in its tables."""
    try:
        network = lower(model, [rows.shape for rows in inputs], selected)
    except ShapeError as error:
        if not any(None in x.shape for x in model.inputs):
            raise
        shapes = listed(shape_text(rows.shape, len(rows.values)) for rows in inputs)
        raise InputError(f"inputs of shape {shapes} do not fit the model: {error}") from None
    for rows, x in zip(inputs, network.inputs, strict=True):
        if x.vocabulary is not None:
            _require_token_ids(rows, x.vocabulary)
    return network


def _require_token_ids(rows: Rows, vocabulary: Indices) -> None:
    if found := rows.find(lambda values: (vocabulary > 0) & ~is_index(values, vocabulary)):
        raise rows.fault(*found, f"which is not a token id from 0 to {vocabulary.flat[found[1]] - 1}")


def fitted(rows: Rows, wanted: OpenShape, reshape: Shape = ()) -> Rows | None:
    """Return the rows in the wanted shape; None if their values cannot have it."""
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
            f"{rows.origin} has flat rows of {size} values, and the model takes {shape_text(wanted)}, with"
            f" several variable sizes: give a row's shape with {option('reshape')}"
        )
    shape = tuple(size // known if length is None else length for length in wanted)
    if len(squeezed(shape)) > 2:
        last, first = _reshape_option(shape), _reshape_option(_other_order(shape))
        raise InputError(
            f"{rows.origin} has flat rows of {size} values, which could be channels-last or channels-first:"
            f" give the order in the file with {last} or {first}"
        )
    return rows.reshaped(shape)


def squeezed(shape: OpenShape) -> OpenShape:
    return tuple(size for size in shape if size != 1)


def _with_unit_axes(shape: Shape, wanted: OpenShape) -> Shape | None:
    """Return `wanted` with its open sizes filled in, if it differs from `shape` only by axes of length 1."""
    for found, pattern in ((shape, wanted), (shape, squeezed(wanted)), (squeezed(shape), squeezed(wanted))):
        if len(found) == len(pattern) and all(p in (None, f) for f, p in zip(found, pattern, strict=True)):
            open_sizes = iter([f for f, p in zip(found, pattern, strict=True) if p is None])
            return tuple(size or next(open_sizes) or 1 for size in wanted)
    return None


def _other_order(shape: Shape) -> Shape:
    """Return the same image with its channel, taken as the shorter end, at the other end."""
    return (shape[-1], *shape[:-1]) if shape[-1] <= shape[0] else (*shape[1:], shape[0])


def _unflattened(rows: Rows, wanted: OpenShape, reshape: Shape) -> Rows:
    limits.check_count(len(reshape), limits.MAX_RANK, f"axes in {option('reshape')}")
    stated = rows.reshaped(reshape).values
    for values in (stated, np.moveaxis(stated, 1, -1), np.moveaxis(stated, -1, 1)):
        if (shape := _with_unit_axes(values.shape[1:], wanted)) is not None:
            return rows.holding(values).reshaped(shape)
    given = f"{option('reshape')} gives {shape_text(reshape)}"
    raise InputError(f"{given}, and the model takes {shape_text(wanted)}")


def _reshape_option(shape: Shape) -> str:
    return option("reshape", ",".join(map(str, shape)))
