"""New rows for a packed model get its column order, classes, shape and scaling, or are refused."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.loaders.data.column_names import are_names, lacking_columns, positions_of
from hesscli.loaders.data.inputs import fit_inputs
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.records import FoundData, Preparation
from hesscli.loaders.data.rows import Rows, evenly_spaced, listed, quoted
from hesscli.loaders.data.scaling import Scaling
from hesscli.loaders.data.shapes import squeezed
from hesscli.network.records import Model

# Two samples of one population agree in root mean square well within this factor.
_ALIKE = 2.0


def following(
    packed: Preparation,
    packed_rows: Callable[[], list[Array]],
    found: FoundData,
    model: Model,
    options: DataOptions,
) -> tuple[FoundData, DataOptions, Mapping[int, Scaling]]:
    """The data and options as the record amends them, and the scalings to apply, by input.

    `packed_rows` gives a sample of each input's stored rows.
    """
    found = in_recorded_order(found, packed)
    classes = _classes(packed, found, model, options)
    options = replace(options, classes=classes, reshape=options.reshape or recorded_shape(found, packed))
    scalings = {} if found.preparation.scalings or options.scale else packed.scalings
    if options.standardize and any(scaling.factor is not None for scaling in scalings.values()):
        scalings = {}
    if (
        scalings
        and not options.standardize
        and _is_scaled_already(found, packed, packed_rows, model, options)
    ):
        scalings, note = {}, "The inputs are used as they are: by their size, they have been scaled already."
        found = replace(found, notes=(*found.notes, note))
    if scalings:
        options = replace(options, standardize=None)  # it means the training rows' statistics
        found = replace(found, notes=(*found.notes, "The inputs are scaled as the packed rows were."))
    return replace(found, preparation=_inherited(found, packed, options)), options, scalings


def in_recorded_order(found: FoundData, done: Preparation) -> FoundData:
    """The rows, with their named columns in the recorded order. Rows packed otherwise are refused."""
    own, origin = found.preparation, found.inputs[0].origin
    if own.scalings and done.scalings and not _same_scalings(own.scalings, done.scalings):
        raise InputError(f"{origin} was packed with another scaling than the model's; give the original rows")
    if not (are_names(own.features) and are_names(done.features)):
        return found
    places = positions_of(done.features, own.features)
    if places == list(range(len(own.features))):
        return found
    if found.from_table:  # --features chose them, and other names are then the user's to answer for
        for position, place in enumerate(places):
            if place not in (None, position):
                raise InputError(
                    f"--features moves {quoted(done.features[position])} from place {position + 1} among the"
                    f" model's inputs; list them in its order: {listed(done.features)}"
                )
        return found
    rows, *others = found.inputs
    if None in places:
        raise lacking_columns(origin, done.features, own.features, "rename them, or give a bare array")
    if others or own.scalings or rows.shape != (len(own.features),):
        raise InputError(f"{origin} was packed with its columns in another order; give the original rows")
    ordered = replace(rows, values=rows.values.take(np.array(places), axis=1))
    return replace(found, inputs=(ordered,), preparation=replace(own, features=done.features))


def recorded_shape(found: FoundData, done: Preparation) -> Shape:
    """The recorded `--reshape`, if some input is flat and of its size."""
    flat = (prod(rows.shape) for rows in found.inputs if len(squeezed(rows.shape)) == 1)
    return done.reshape if prod(done.reshape) in flat else ()


def _same_scalings(first: Mapping[int, Scaling], second: Mapping[int, Scaling]) -> bool:
    return first.keys() == second.keys() and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-9, atol=0)
        for index in first
        for a, b in zip(first[index], second[index], strict=True)
    )


def _classes(
    packed: Preparation, found: FoundData, model: Model, options: DataOptions
) -> Mapping[str | None, tuple[str, ...]]:
    """`--classes`, with the packed ones for the outputs that it leaves out."""
    kept: dict[str | None, tuple[str, ...]] = {}
    for index, names in packed.classes.items():
        if (rows := found.targets[index]) is None or None in options.classes:
            continue
        if (own := found.preparation.classes.get(index)) is None:
            kept[model.outputs[index].name] = names
        elif own != names:
            raise InputError(
                f"{rows.origin} was packed with the classes {listed(own)}, and the model's are"
                f" {listed(names)}; give the original rows"
            )
    return kept | dict(options.classes)


def _inherited(found: FoundData, packed: Preparation, options: DataOptions) -> Preparation:
    """Arrays name no columns, so the packed ones stay on record for any table that comes later."""
    own = found.preparation
    if not own.features:
        own = replace(own, features=packed.features, columns=packed.columns)
    if not (own.target or options.target):
        own = replace(own, target=packed.target)
    return own


def _is_scaled_already(
    found: FoundData,
    packed: Preparation,
    packed_rows: Callable[[], list[Array]],
    model: Model,
    options: DataOptions,
) -> bool:
    """Return what the size of rows that no names tie to the packed table shows, or refuse if it cannot tell.

    Arrays may have been saved before the scaling or after it, and columns without names may have moved.
    """
    same_source = found.from_table and bool(packed.features)
    if same_source and (
        options.features or are_names(found.preparation.features) == are_names(packed.features)
    ):
        return False
    samples, inputs = packed_rows(), fit_inputs(found, model.inputs, options.reshape)
    readings = set()
    for index, scaling in packed.scalings.items():
        rows = inputs[index]
        changed = (scaling.offset != 0) | (scaling.divisor != 1)
        if not changed.any():
            continue
        given = evenly_spaced(rows.values).astype(np.float64)
        scaled = scaling.applied(Rows(given.copy(), rows.origin)).values
        expected, as_given, once_scaled = (_rms(x, changed) for x in (samples[index], given, scaled))
        fits, fits_as_given = (expected / _ALIKE <= x <= expected * _ALIKE for x in (once_scaled, as_given))
        is_raw = (same_source and once_scaled <= expected * _ALIKE) or (fits and not fits_as_given)
        readings.add("raw" if is_raw else "scaled" if fits_as_given and not fits else "unknown")
        if readings == {"raw"} or (readings == {"scaled"} and not found.from_table):
            continue
        flag = "--standardize" if scaling.factor is None else f"--scale {scaling.factor}"
        raise InputError(
            f"cannot tell whether {rows.origin} needs the packed scaling: its root mean square is"
            f" {as_given:.3g}, or {once_scaled:.3g} once scaled, and the packed rows' is {expected:.3g};"
            f" check the columns' order, and add {flag} to apply it, or --scale 1 if it has been applied"
        )
    return readings == {"scaled"}


def _rms(x: Array, entries: Array) -> float:
    """Over the `entries` of each row, which are a mask or a single True."""
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(x[:, entries], dtype=np.float64).mean()))
