"""New rows for a packed model get its column order, classes, shape and scaling, or are refused."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fit_inputs, squeezed
from hesscli.loaders.data.options import THE_INPUT, DataOptions, split_list
from hesscli.loaders.data.records import FoundData, Preparation, Scaling
from hesscli.loaders.data.rows import Rows, evenly_spaced, listed, quoted
from hesscli.loaders.data.tables.table import DataTable, loose
from hesscli.network.records import Model
from hesscli.spelling import option

# Two samples of one population agree in root mean square well within this factor.
_ALIKE = 2.0
_MAX_WIDTH = 1 << 20  # past any real table, so that a damaged record costs nothing


def following(
    packed: Preparation,
    packed_rows: Callable[[], list[Array]] | None,
    found: FoundData,
    model: Model,
    options: DataOptions,
) -> tuple[FoundData, DataOptions, Mapping[int, Scaling]]:
    """Return the data and options as the record amends them, and the scalings to apply, by input.

    `packed_rows` gives a sample of each input's stored rows. Without it, the new ones are taken to be raw.
    """
    found = in_recorded_order(found, packed)
    classes = _classes(packed, found, model, options)
    options = replace(options, classes=classes, reshape=options.reshape or recorded_shape(found, packed))
    scalings = {} if found.preparation.scalings or options.scale else packed.scalings
    if options.standardize and any(scaling.factor is not None for scaling in scalings.values()):
        scalings = {}
    if scalings and packed_rows and _is_scaled_already(found, packed, packed_rows, model, options):
        scalings, note = {}, "The inputs are used as they are: by their size, they have been scaled already."
        found = replace(found, notes=(*found.notes, note))
    if scalings:
        options = replace(options, standardize=None)  # it means the training rows' statistics
        found = replace(found, notes=(*found.notes, "The inputs are scaled as the packed rows were."))
    return replace(found, preparation=_inherited(found, packed, options)), options, scalings


def with_recorded_columns(table: DataTable, done: Preparation, options: DataOptions, fix: str) -> DataOptions:
    """Return the options, with the recorded features and target by default. `fix` ends a refusal."""
    if options.features or not done.features:
        return replace(options, target=options.target or done.target)
    taken = {*table.select(options.target, "target"), *table.select(options.drop, "drop")}
    targets = [] if done.target == (THE_INPUT,) else split_list(done.target, (*done.columns, *table.names))
    places = _by_name(table, done, targets, fix) or _by_position(table, done, targets, taken, fix)
    if clashes := taken.intersection(places[name] for name in done.features):
        raise InputError(
            f"column {table.label(min(clashes))} of {table.path} is an input of the model; {fix}"
        )
    words = {name: table.word(column) for name, column in places.items()}
    target = [words.get(part) or ",".join(words.get(y, y) for y in part.split(",")) for part in done.target]
    features = tuple(words[name] for name in done.features)
    return replace(options, features=features, target=options.target or tuple(target), drop=())


def in_recorded_order(found: FoundData, done: Preparation) -> FoundData:
    """Return the rows with their named columns in the recorded order. Rows packed otherwise are refused."""
    own, origin = found.preparation, found.inputs[0].origin
    if own.scalings and done.scalings and not _same_scalings(own.scalings, done.scalings):
        raise InputError(f"{origin} was packed with another scaling than the model's; give the original rows")
    if not (_are_names(own.features) and _are_names(done.features)):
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
        raise _lacking_columns(origin, done.features, own.features, "rename them, or give a bare array")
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


def _are_names(columns: Sequence[str]) -> bool:
    """Return False for the positions from 1, by which columns without a header are called."""
    return not all(name.isdecimal() and name != "0" for name in columns)


def _lacking_columns(where: object, wanted: Sequence[str], names: Sequence[str], fix: str) -> InputError:
    absent = [name for name, place in zip(wanted, positions_of(wanted, names), strict=True) if place is None]
    return InputError(
        f"{where} lacks columns that the model was given: {listed(absent)}"
        f" (it has {listed(map(quoted, names))}); {fix}"
    )


def _by_name(table: DataTable, done: Preparation, targets: Sequence[str], fix: str) -> dict[str, int]:
    """Return the recorded names' columns, or none if either table has no names."""
    names, wanted = list(map(table.word, table.columns)), [*done.features, *targets]
    were_named = _are_names(done.columns or done.features)
    if not table.headed or (_are_names(names) and not were_named):
        return {}
    found = zip(wanted, positions_of(wanted, names), strict=True)
    places = {name: column for name, column in found if column is not None}
    if places.keys() >= set(done.features):
        return places
    if were_named:
        raise _lacking_columns(table.path, done.features, names, fix)
    return {}


def _by_position(
    table: DataTable, done: Preparation, targets: Sequence[str], taken: Collection[int], fix: str
) -> dict[str, int]:
    """Return the recorded names' columns, if the width fits one form of the earlier table's layout."""
    inputs, used = set(done.features), {*done.features, *targets}
    earlier = list(done.columns or _implied_columns([*done.features, *targets], len(inputs)))
    in_file_order = [name for name in earlier if name in inputs]
    # The inputs alone could be in the earlier table's order or in the model's, where those differ.
    two_orders = in_file_order != list(done.features) and (len(earlier) > len(inputs) or _are_names(earlier))
    every = table.columns
    free = [c for c in every if c not in taken and not table.is_index(c) and not table.is_id(c)]
    layouts = [
        earlier,
        [name for name in earlier if name not in targets],
        [name for name in earlier if name in used],
    ]
    matches = [dict(zip(layout, every, strict=True)) for layout in layouts if len(layout) == len(every)]
    matches = [places for places in matches if {places.get(name) for name in inputs} <= set(free)]
    if len(free) == len(inputs):
        matches.append(dict(zip(in_file_order, free, strict=True)))
    if len({tuple(places[name] for name in done.features) for places in matches}) != 1 or (
        two_orders and len(every) == len(inputs)
    ):
        raise InputError(
            f"the {len(every)} columns of {table.path} cannot be matched by name, and their positions do not"
            f" show which are the model's inputs ({listed(done.features)}); {fix}"
        )
    return matches[0]


def _implied_columns(used: Sequence[str], inputs: int) -> Sequence[str]:
    """Return a table's layout from the `used` columns alone, which show it only if they are positions."""
    last = 0 if _are_names(used) else max(map(int, used))
    return [str(place + 1) for place in range(last)] if 0 < last < _MAX_WIDTH else used[:inputs]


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
    named_alike = _are_names(found.preparation.features) == _are_names(packed.features)
    if options.standardize or (same_source and (options.features or named_alike)):
        return False
    samples, inputs = packed_rows(), fit_inputs(found, model.inputs, options.reshape)
    verdicts = set()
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
        verdicts.add("raw" if is_raw else "scaled" if fits_as_given and not fits else "unknown")
        if verdicts == {"raw"} or (verdicts == {"scaled"} and not found.from_table):
            continue
        fix = option("standardize", True) if scaling.factor is None else option("scale", str(scaling.factor))
        raise InputError(
            f"cannot tell whether {rows.origin} needs the packed scaling: its root mean square is"
            f" {as_given:.3g}, or {once_scaled:.3g} once scaled, and the packed rows' is {expected:.3g};"
            f" check the columns' order, and add {fix} to apply it, or {option('scale', 1)} if it has been"
            " applied"
        )
    return verdicts == {"scaled"}


def _rms(x: Array, entries: Array) -> float:
    """Return the root mean square over the `entries` of each row, which are a mask or a single True."""
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(x[:, entries], dtype=np.float64).mean()))
