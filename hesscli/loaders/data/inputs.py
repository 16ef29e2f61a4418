"""Fits input rows to a model: their shapes, their count and their token ids."""

from collections.abc import Collection, Sequence

import numpy as np

from hesscli.arrays import Indices, Shape
from hesscli.errors import InputError
from hesscli.loaders.data.records import FoundData
from hesscli.loaders.data.rows import Rows, is_index, listed, shape_text
from hesscli.loaders.data.shapes import fitted, squeezed
from hesscli.network.builder import ShapeError
from hesscli.network.graph import Network
from hesscli.network.lowering import lower
from hesscli.network.records import Input, Model


def fit_inputs(found: FoundData, declared: Sequence[Input], reshape: Shape) -> list[Rows]:
    inputs = [fit_input(rows, x, reshape) for rows, x in zip(found.inputs, declared, strict=True)]
    if reshape and not any(
        len(squeezed(rows.shape)) == 1 and np.prod(rows.shape) == np.prod(reshape) and rows.shape != fit.shape
        for rows, fit in zip(found.inputs, inputs, strict=True)
    ):
        shapes = listed(shape_text(rows.shape, len(rows.values)) for rows in found.inputs)
        raise InputError(
            f"--reshape {','.join(map(str, reshape))} does not apply to inputs of shape {shapes}"
        )
    first, *others = (rows for rows in (*found.inputs, *found.targets) if rows is not None)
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
            f" {declared.name!r} takes {shape_text(declared.shape)}"
        )
    return fit


def lowered_for(model: Model, inputs: Sequence[Rows], selected: Collection[str] | None) -> Network:
    """The network at these rows' sizes, once their token ids are known to be in its tables."""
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
