"""From data as found to data that the engine can trust: shaped, checked, labelled, sampled and scaled."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fit_input, fit_inputs, lowered_for, squeezed
from hesscli.loaders.data.options import THE_INPUT, DataOptions, ScaleFactor
from hesscli.loaders.data.records import FoundData, PreparedData, Scaling
from hesscli.loaders.data.rows import Rows, blocks, listed
from hesscli.loaders.data.targets import FittedTarget, Head, fit_target
from hesscli.network.graph import Network, NetworkInput
from hesscli.network.records import Input, Model
from hesscli.spelling import flag, option


def prepare(
    found: FoundData,
    model: Model,
    options: DataOptions,
    seed: int,
    selected: Collection[str] | None,
    packed: Mapping[int, Scaling],
) -> tuple[PreparedData, Network]:
    """Return the data, and the network at their sizes. `packed` is a scaling to apply as it is, by input."""
    inputs = fit_inputs(found, model.inputs, options.reshape)
    network = lowered_for(model, inputs, selected)
    heads = [Head.of(network, index, output.loss) for index, output in enumerate(model.outputs)]
    classes = _classes_by_output(options, heads)
    reproduces = found.preparation.target == (THE_INPUT,) or (
        bool(packed or options.given("scale", "standardize")) and _target_is_a_copy(found)
    )
    targets = [
        None if rows is None or reproduces else fit_target(rows, head, names, options.reshape)
        for rows, head, names in zip(found.targets, heads, classes, strict=True)
    ]
    data = sampled_and_scaled(found, inputs, network.inputs, targets, options, seed, packed)
    if reproduces:
        options.refuse("classes", to=option("target", THE_INPUT))
        note = "The target is the input itself, as the model receives it."
        notes = data.notes if note in data.notes else (*data.notes, note)
        data = replace(data, targets=_inputs_as_targets(data, heads), notes=notes)
    elif any(names and not target for names, target in zip(classes, targets, strict=True)):
        options.refuse("classes", to="an output without targets")
    return data, network


def _classes_by_output(options: DataOptions, heads: Sequence[Head]) -> list[tuple[str, ...]]:
    names = [head.name for head in heads]
    for output in options.classes:
        if output not in names and (output is not None or len(heads) > 1):
            form = option("classes", "OUTPUT=NAME,NAME")
            raise InputError(f"write {form} for one of the outputs: {listed(names)}")
    return [options.classes.get(name) or options.classes.get(None, ()) for name in names]


def _target_is_a_copy(found: FoundData) -> bool:
    """Return whether y is a copy of x, and so must be scaled with it."""
    if len(found.inputs) + len(found.targets) != 2 or found.targets[0] is None:
        return False
    x, y = found.inputs[0].values, found.targets[0].values
    return x.shape == y.shape and all((x[block] == y[block]).all() for block in blocks(x))


def _inputs_as_targets(data: PreparedData, heads: Sequence[Head]) -> tuple[np.ndarray, ...]:
    """Return as each output's target the only input, or the input in its own place."""
    if len(data.inputs) not in (1, len(heads)):
        counts = f"{len(data.inputs)} inputs with {len(heads)} outputs"
        raise InputError(f"{option('target', THE_INPUT)} cannot pair {counts}")
    inputs = data.inputs * (len(heads) // len(data.inputs))
    return tuple(
        fit_target(Rows(x, "the input"), head).rows.values for x, head in zip(inputs, heads, strict=True)
    )


def sampled_and_scaled(
    found: FoundData,
    inputs: Sequence[Rows],
    ends: Sequence[NetworkInput],
    targets: Sequence[FittedTarget | None],
    options: DataOptions,
    seed: int,
    packed: Mapping[int, Scaling],
) -> PreparedData:
    """Return the chosen rows, scaled. Statistics come from all the rows, so a subsample changes no value."""
    scalings, scaling_notes = _scalings(found, inputs, ends, options)
    scalings = {**packed, **scalings}
    chosen, sample_notes = _sample(len(inputs[0].values), options.rows, seed)
    kept = [Rows(rows.values[chosen], rows.origin) for rows in inputs]
    scaled = [scalings[i].applied(rows) if i in scalings else rows for i, rows in enumerate(kept)]
    notes = [
        *found.notes,
        *(
            f"Rows of shape {before.shape} are read as {after.shape}."
            for before, after in zip(found.inputs, inputs, strict=True)
            if squeezed(before.shape) != squeezed(after.shape)
        ),
        *(note for target in targets if target for note in target.notes),
        *scaling_notes,
        *sample_notes,
    ]
    done = found.preparation
    classes = {index: target.classes for index, target in enumerate(targets) if target and target.classes}
    classes, scalings = {**done.classes, **classes}, {**done.scalings, **scalings}
    return PreparedData(
        tuple(rows.values for rows in scaled),
        tuple(None if target is None else target.rows.values[chosen] for target in targets),
        found.source,
        tuple(dict.fromkeys(notes)),
        replace(done, reshape=options.reshape or done.reshape, classes=classes, scalings=scalings),
    )


def _scalings(
    found: FoundData, inputs: Sequence[Rows], ends: Sequence[NetworkInput], options: DataOptions
) -> tuple[dict[int, Scaling], list[str]]:
    numeric = [index for index, x in enumerate(ends) if x.vocabulary is None or not x.vocabulary.all()]
    if not numeric:
        options.refuse("standardize", "scale", to="token ids")
    if found.preparation.scalings:
        options.refuse("standardize", "scale", to="rows that were scaled when they were packed")
    if options.standardize:
        options.refuse("scale", to="standardized columns")
        if found.training_inputs:
            inputs = [
                fit_input(rows, Input(x.name, x.shape), options.reshape)
                for rows, x in zip(found.training_inputs, ends, strict=True)
            ]
        basis = f"{len(inputs[0].values):,} {'training rows' if found.training_inputs else 'rows'}"
        notes = [f"Each input column is standardized by its mean and deviation over {basis}."]
        scalings = {index: _standardizing(inputs[index]) for index in numeric}
    elif options.scale is not None:
        notes = [f"The inputs are multiplied by {options.scale}."]
        scalings = {index: _multiplying(inputs[index], options.scale) for index in numeric}
    else:
        return {}, []
    if any(x.vocabulary is not None for x in ends):
        notes.append("Token ids are not scaled.")
    return {index: scaling.sparing(ends[index].vocabulary) for index, scaling in scalings.items()}, notes


def _standardizing(rows: Rows) -> Scaling:
    """Return scikit-learn's StandardScaler: the deviation divides by N; a constant column is only centred."""
    x = rows.values
    with np.errstate(all="ignore"):
        mean = np.asarray(x.mean(0, dtype=np.float64))
        deviation = np.sqrt(sum(np.square(x[block] - mean).sum(0) for block in blocks(x)) / len(x))
    if not np.isfinite(deviation).all():
        raise InputError(f"{rows.origin} holds values too large to standardize")
    constant = x.min(0) == x.max(0)
    return Scaling(np.where(constant, x[0], mean), np.where(constant, 1.0, deviation))


def _multiplying(rows: Rows, scale: ScaleFactor) -> Scaling:
    if scale.denominator is None and 1 < scale.numerator / 2 < float(rows.values.max()) <= scale.numerator:
        given, divide, multiply = (option("scale", x) for x in (str(scale), f"1/{scale}", f"{scale}/1"))
        raise InputError(
            f"{given} multiplies, yet {rows.origin} already reaches {rows.values.max():g}:"
            f" write {divide} to divide, or {multiply} to multiply"
        )
    return Scaling(np.array(0.0), np.array((scale.denominator or 1.0) / scale.numerator))


def _sample(total: int, wanted: int | None, seed: int) -> tuple[slice | np.ndarray, list[str]]:
    if wanted is None:
        return slice(None), []
    if wanted >= total:
        return slice(None), [f"{flag('rows', wanted)} leaves all {total:,} rows."]
    chosen = np.sort(np.random.default_rng(seed).choice(total, wanted, replace=False, shuffle=False))
    return chosen, [f"A random subsample of {wanted:,} of the {total:,} rows is used, from seed {seed}."]
