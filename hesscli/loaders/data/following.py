"""New rows for a packed model are prepared as its own were, or are refused."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fitted, squeezed
from hesscli.loaders.data.options import SCALERS, DataOptions
from hesscli.loaders.data.records import FoundData, Preparation, Scaling
from hesscli.loaders.data.rows import Rows, evenly_spaced, listed, quoted
from hesscli.loaders.data.tables.table import loose
from hesscli.loaders.data.windows import Windowing, fit_series
from hesscli.network.records import Dataset, Model
from hesscli.spelling import option

# Two samples of one population agree in root mean square well within this factor.
_ALIKE = 2.0


def following(
    packed: Preparation,
    packed_rows: Callable[[], Dataset] | None,
    found: FoundData,
    model: Model,
    options: DataOptions,
) -> tuple[FoundData, DataOptions, Preparation]:
    """Return the data and options as the record amends them, and a record of the scalings still to apply.

    `packed_rows` gives a sample of the stored rows. Without it, the new ones are taken to be raw.
    """
    found, notes = in_recorded_order(found, packed), []
    options = replace(
        options,
        classes=_classes(packed, found, model, options),
        reshape=options.reshape or recorded_shape(found, packed),
        window=options.window or recorded_window(found, model, packed),
    )
    if not found.preparation.class_weights:
        options = replace(options, class_weight=options.class_weight or packed.class_weights)
    if (packed.weight_columns or packed.weight_arrays) and not (found.weights or options.sample_weight):
        notes.append("The training rows had sample weights, and these have none.")
    scaler = _scaler(packed)
    follows = scaler and not (found.preparation.scalings or options.scale)
    follows = follows and set(options.given(*SCALERS)) <= {scaler}
    if follows and packed_rows and _is_scaled_already(found, packed, packed_rows, model, options):
        follows = False
        notes.append("The inputs are used as they are: by their size, they have been scaled already.")
    if follows:
        options = _without_scaling(options, found.preparation, packed)
        notes.append("The inputs are scaled as the training rows were.")
    elif packed.target_scalings and options.given(*SCALERS) and not options.scale_target:
        notes.append("The training targets were scaled, and these are used as they are.")
    found = replace(found, notes=(*found.notes, *notes), preparation=_inherited(found, packed, options))
    return found, options, packed if follows else Preparation()


def recorded_window(found: FoundData, model: Model, done: Preparation) -> int | None:
    """Return the length of the windows to cut from these rows; None if they need none, or are windows."""
    if done.window is None or found.preparation.window:
        return None
    steps = (Windowing.of(x, done.window).step.shape for x in model.inputs)
    return done.window if all(map(fitted, found.inputs, steps)) else None


def _scaler(packed: Preparation) -> str | None:
    """Return the option that made the packed scaling. Where it was not recorded, the scaling shows it."""
    if packed.scaler or not packed.scalings:
        return packed.scaler
    has_factor = any(scaling.factor is not None for scaling in packed.scalings.values())
    return "scale" if has_factor else "standardize"


def _without_scaling(options: DataOptions, own: Preparation, packed: Preparation) -> DataOptions:
    """Return the options without those that ask again for the packed scaling."""
    differs = ["scale_target"] if not packed.target_scalings else []
    if list(map(loose, own.scaled_columns)) != list(map(loose, packed.scaled_columns)):
        differs.append("scale_columns")
    options.refuse(*differs, to="rows that get the packed scaling, which was made with other options")
    return replace(options, standardize=False, min_max=False, scale_columns=(), scale_target=False)


def in_recorded_order(found: FoundData, done: Preparation) -> FoundData:
    """Return the rows with their named columns in the recorded order. Rows packed otherwise are refused."""
    own, origin = found.preparation, found.inputs[0].origin
    if own.scalings and done.scalings and not _same_scalings(own.scalings, done.scalings):
        raise InputError(f"{origin} was packed with another scaling than the model's; give the original rows")
    if not (are_names(own.features) and are_names(done.features)):
        return found
    places = positions_of(done.features, own.features)
    if places == list(range(len(own.features))):
        return found
    if found.from_table:  # the user chose them, and answers for any other names
        for position, place in enumerate(places):
            if place not in (None, position):
                raise InputError(
                    f"{option('features')} moves {quoted(done.features[position])} from place {position + 1}"
                    f" among the model's inputs; list them in its order: {listed(done.features)}"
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
    """Return the recorded shape of a row, if some input is flat and of its size."""
    flat = (prod(rows.shape) for rows in found.inputs if len(squeezed(rows.shape)) == 1)
    return done.reshape if prod(done.reshape) in flat else ()


def positions_of(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return each wanted name's place in `names`: as written, or reworded if only one pairing can be."""
    exact, taken = {name: place for place, name in enumerate(names)}, set(wanted)
    spare = [(loose(name), place) for place, name in enumerate(names) if name not in taken]
    offers = Counter(key for key, _ in spare)
    claims = Counter(loose(name) for name in wanted if name not in exact)
    reworded = {key: place for key, place in spare if offers[key] == claims[key] == 1}
    return [exact[name] if name in exact else reworded.get(loose(name)) for name in wanted]


def are_names(columns: Sequence[str]) -> bool:
    """Return False for the positions from 1, by which columns without a header are called."""
    return not all(name.isdecimal() and name != "0" for name in columns)


def lacking_columns(where: object, wanted: Sequence[str], names: Sequence[str], fix: str) -> InputError:
    absent = [name for name, place in zip(wanted, positions_of(wanted, names), strict=True) if place is None]
    return InputError(
        f"{where} lacks columns that the model was given: {listed(absent)}"
        f" (it has {listed(map(quoted, names))}); {fix}"
    )


def _same_scalings(first: Mapping[int, Scaling], second: Mapping[int, Scaling]) -> bool:
    return first.keys() == second.keys() and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-9, atol=0)
        for index in first
        for a, b in zip(first[index], second[index], strict=True)
    )


def _classes(
    packed: Preparation, found: FoundData, model: Model, options: DataOptions
) -> Mapping[str | None, tuple[str, ...]]:
    """Return the classes given, with the packed ones for the outputs that they leave out."""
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
    """Return the rows' record. Arrays name no columns, so the packed ones stay on it for a later table."""
    own = found.preparation
    if not own.features:
        own = replace(own, features=packed.features, columns=packed.columns)
        own = replace(own, categories=packed.categories, drops_first=packed.drops_first)
    if not (own.target or options.target):
        own = replace(own, target=packed.target)
    return replace(own, window=own.window or packed.window, image_shape=own.image_shape or packed.image_shape)


def _is_scaled_already(
    found: FoundData,
    packed: Preparation,
    packed_rows: Callable[[], Dataset],
    model: Model,
    options: DataOptions,
) -> bool:
    """Return what the rows' size shows, or refuse if it cannot tell.

    Arrays may have been saved before the scaling or after it, and columns without names may have moved.
    Columns with the packed names are raw, unless both their size and their spread are those of scaled rows.
    """
    same_source = found.from_table and bool(packed.features)
    named_alike = are_names(found.preparation.features) == are_names(packed.features)
    is_named = same_source and (options.features or named_alike)
    if options.needs_statistics or found.preparation.image_shape:
        return False
    stored, series = packed_rows(), fit_series(found, model.inputs, options.window, options.reshape)
    compared = [(series[i].windows, stored.inputs[i], scaling) for i, scaling in packed.scalings.items()]
    for index, scaling in packed.target_scalings.items():
        new, old = found.targets[index], stored.targets[index]
        if new and old is not None and new.names is None and (new := fitted(new, old.shape[1:])):
            compared.append((new, old, scaling))
    verdicts = set()
    for rows, sample, scaling in compared:
        changed = (scaling.offset != 0) | (scaling.divisor != 1)
        if not changed.any():
            continue
        given = evenly_spaced(rows.values).astype(np.float64)
        scaled = scaling.applied(Rows(given.copy(), rows.origin)).values
        expected, as_given, once_scaled = (_rms(x, changed) for x in (sample, given, scaled))
        fits, fits_as_given = (expected / _ALIKE <= x <= expected * _ALIKE for x in (once_scaled, as_given))
        is_raw = (same_source and once_scaled <= expected * _ALIKE) or (fits and not fits_as_given)
        if is_named:
            spread, usual = (_rms(x - x.mean(0, dtype=np.float64), changed) for x in (given, sample))
            is_raw = fits or not (fits_as_given and usual / _ALIKE < spread < usual * _ALIKE)
        verdicts.add("raw" if is_raw else "scaled" if fits_as_given and not fits else "unknown")
        if verdicts == {"raw"} or (verdicts == {"scaled"} and not found.from_table):
            continue
        scaler = _scaler(packed) or "scale"
        check = "" if is_named else " check the columns' order, and"
        fix = option(scaler, str(scaling.factor) if scaler == "scale" else True)
        raise InputError(
            f"cannot tell whether {rows.origin} needs the packed scaling: its root mean square is"
            f" {as_given:.3g}, or {once_scaled:.3g} once scaled, and the packed rows' is {expected:.3g};"
            f"{check} add {fix} to apply it, or {option('scale', 1)} if it has been applied"
        )
    return verdicts == {"scaled"}


def _rms(x: Array, entries: Array) -> float:
    """Return the root mean square over the `entries` of each row, which are a mask or a single True."""
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(x[:, entries], dtype=np.float64).mean()))
