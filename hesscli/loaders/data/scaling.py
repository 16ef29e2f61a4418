"""The scalings that the options ask for, with the statistics of all the rows or of the training split."""

from collections.abc import Sequence

import numpy as np

from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fit_input, fitted
from hesscli.loaders.data.options import SCALERS, DataOptions, ScaleFactor
from hesscli.loaders.data.records import FoundData, Scaling
from hesscli.loaders.data.rows import Rows, blocks, listed
from hesscli.loaders.data.targets import Head
from hesscli.loaders.data.windows import InputSeries
from hesscli.network.graph import NetworkInput
from hesscli.network.loss_choice import CLASSIFYING, OF_CLASSES
from hesscli.spelling import option


def input_scalings(
    found: FoundData, inputs: Sequence[InputSeries], ends: Sequence[NetworkInput], options: DataOptions
) -> tuple[dict[int, Scaling], list[str]]:
    """Return the scaling of each input that has one, in the input's shape, and notes on them."""
    numeric = [index for index, x in enumerate(ends) if x.vocabulary is None or not x.vocabulary.all()]
    if not numeric:
        options.refuse(*SCALERS, to="token ids")
    if found.preparation.scalings:
        options.refuse(*SCALERS, "scale_target", to="rows that were scaled when they were packed")
    is_cut = found.preparation.window and not options.window
    if is_cut or (found.preparation.categories and not found.from_table):  # their columns are lost
        options.refuse(
            "standardize", "min_max", to="rows that are already one-hot or in windows; give the table"
        )
    if not (given := options.given(*SCALERS)):
        if needing := options.given("scale_columns", "scale_target"):
            raise InputError(f"{option(needing[0])} needs a scaling: {listed(map(option, SCALERS))}")
        return {}, []
    if len(given) > 1:
        raise InputError(f"{option(given[1])} does not apply together with {option(given[0])}; choose one")
    scalings = {}
    for index in numeric:
        rows, step = inputs[index].rows, inputs[index].windowing.step
        if found.training_inputs:
            rows = fit_input(found.training_inputs[index], step, options.reshape)
        scaling = _scaling(rows, options)
        if (mask := found.unscaled.get(index)) is not None:
            scaling = scaling.sparing(fit_input(Rows(mask[None], ""), step, options.reshape).values[0])
        scalings[index] = inputs[index].over_a_window(scaling).sparing(ends[index].vocabulary)
    notes = [_note(found, len(rows.values), options)]
    if any(x.vocabulary is not None for x in ends):
        notes.append("Token ids are not scaled.")
    return scalings, notes


def target_scalings(found: FoundData, heads: Sequence[Head], options: DataOptions) -> dict[int, Scaling]:
    """Return the scaling of each output whose targets are quantities, in the output's shape."""
    if not options.scale_target:
        return {}
    scalings = {}
    for index, (own, head) in enumerate(zip(found.targets, heads, strict=True)):
        rows = found.training_targets.get(index, own)
        if rows and _are_quantities(rows, head) and (shaped := fitted(rows, head.shape, options.reshape)):
            scalings[index] = _scaling(shaped, options)
    if not scalings and any(found.targets):
        options.refuse("scale_target", to="class labels")
    return scalings


def _are_quantities(rows: Rows, head: Head) -> bool:
    if rows.names is not None or head.final == "softmax" or head.loss in OF_CLASSES:
        return False
    rows.require_numbers()
    return head.loss not in CLASSIFYING or rows.find(lambda y: (y != 0) & (abs(y) != 1)) is not None


def _note(found: FoundData, count: int, options: DataOptions) -> str:
    basis = f"over {count:,} {'training rows' if found.training_inputs else 'rows'}"
    if (columns := found.preparation.scaled_columns) and set(columns).isdisjoint(found.preparation.features):
        return "The inputs are not scaled."
    if options.standardize:
        note = f"Each input column is standardized by its mean and deviation {basis}"
    elif options.min_max:
        note = f"Each input column is scaled to run from 0 to 1 {basis}"
    else:
        note = f"The inputs are multiplied by {options.scale}"
    if columns:
        return f"{note}; this applies only to {listed(columns)}."
    return f"{note}, except the one-hot columns." if found.unscaled else f"{note}."


def _scaling(rows: Rows, options: DataOptions) -> Scaling:
    """Return the scaling of each entry of a row. A constant one is only shifted, as scikit-learn has it."""
    if not options.needs_statistics:
        return _multiplying(rows, options.scale)
    x = rows.values
    least, most = (np.asarray(extreme, np.float64) for extreme in (x.min(0), x.max(0)))
    with np.errstate(all="ignore"):
        if options.min_max:  # MinMaxScaler
            offset, divisor = least, most - least
        else:  # StandardScaler, whose deviation divides by N
            offset = x.mean(0, dtype=np.float64)
            divisor = np.sqrt(sum(np.square(x[block] - offset).sum(0) for block in blocks(x)) / len(x))
    if not np.isfinite(divisor).all():
        verb = "scale" if options.min_max else "standardize"
        raise InputError(f"{rows.origin} holds values too large to {verb}")
    return Scaling(np.where(least == most, least, offset), np.where(least == most, 1.0, divisor))


def _multiplying(rows: Rows, scale: ScaleFactor) -> Scaling:
    if scale.denominator is None and 1 < scale.numerator / 2 < float(rows.values.max()) <= scale.numerator:
        given, divide, multiply = (option("scale", x) for x in (str(scale), f"1/{scale}", f"{scale}/1"))
        raise InputError(
            f"{given} multiplies, yet {rows.origin} already reaches {rows.values.max():g}:"
            f" write {divide} to divide, or {multiply} to multiply"
        )
    return Scaling(np.array(0.0), np.array((scale.denominator or 1.0) / scale.numerator))
