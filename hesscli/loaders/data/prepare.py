"""From data as found to data that the engine can trust: shaped, checked, labelled, sampled and scaled."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hesscli.arrays import Shape
from hesscli.errors import InputError
from hesscli.loaders.data.options import THE_INPUT, DataOptions
from hesscli.loaders.data.preparation import FoundData, Preparation, PreparedData
from hesscli.loaders.data.rows import Rows, blocks, is_index, listed, shape_text
from hesscli.loaders.data.scaling import Scaling, multiplying, standardizing
from hesscli.loaders.data.shapes import fitted, squeezed
from hesscli.loaders.data.targets import FittedTarget, Head, fit_target
from hesscli.network.builder import ShapeError
from hesscli.network.graph import Network, NetworkInput
from hesscli.network.lowering import lower
from hesscli.network.records import Input, Model


def prepare(
    found: FoundData,
    model: Model,
    options: DataOptions,
    seed: int,
    selected: Collection[str] | None = None,
    packed: Mapping[int, Scaling] | None = None,
) -> tuple[PreparedData, Network]:
    """`packed` is a scaling to apply as it is, by input."""
    inputs = fit_inputs(found, model.inputs, options.reshape)
    network = lowered_for(model, inputs, selected)
    heads = [Head.of(network, index, output.loss) for index, output in enumerate(model.outputs)]
    classes = _classes_by_output(options, heads)
    reproduces = found.preparation.target == (THE_INPUT,) or _scales_a_copy(found, options)
    targets = [
        None if rows is None or reproduces else fit_target(rows, head, names, options.reshape)
        for rows, head, names in zip(found.targets, heads, classes, strict=True)
    ]
    data = sampled_and_scaled(found, inputs, network.inputs, targets, options, seed, packed)
    if reproduces:
        options.refuse("classes", to="--target input")
        notes = tuple(
            dict.fromkeys([*data.notes, "The target is the input itself, as the model receives it."])
        )
        data = replace(data, targets=_inputs_as_targets(data, heads), notes=notes)
    elif any(names and not target for names, target in zip(classes, targets, strict=True)):
        options.refuse("classes", to="an output without targets")
    return data, network


def fit_inputs(found: FoundData, declared: Sequence[Input], reshape: Shape) -> list[Rows]:
    inputs = [_fit_input(rows, x, reshape) for rows, x in zip(found.inputs, declared, strict=True)]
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


def sampled_and_scaled(
    found: FoundData,
    inputs: Sequence[Rows],
    ends: Sequence[NetworkInput],
    targets: Sequence[FittedTarget | None],
    options: DataOptions,
    seed: int,
    packed: Mapping[int, Scaling] | None = None,
) -> PreparedData:
    """Statistics are those of all the rows, so that `--rows` changes nothing but which rows count."""
    scalings, scaling_notes = _scalings(found, inputs, ends, options)
    scalings = {**(packed or {}), **scalings}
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
    return PreparedData(
        tuple(rows.values for rows in scaled),
        tuple(None if target is None else target.rows.values[chosen] for target in targets),
        found.source,
        tuple(dict.fromkeys(notes)),
        _recorded(found.preparation, options, targets, scalings),
    )


def _fit_input(rows: Rows, declared: Input, reshape: Shape) -> Rows:
    rows.require_numbers()
    fit = fitted(rows, declared.shape, reshape)
    if fit is None:
        raise InputError(
            f"the inputs, {rows.origin}, have shape {shape_text(rows.shape, len(rows.values))}, and input"
            f" {declared.name!r} takes {shape_text(declared.shape)}"
        )
    return fit


def _require_token_ids(rows: Rows, vocabulary: int) -> None:
    rows.require(lambda ids: is_index(ids, vocabulary), f"which is not a token id from 0 to {vocabulary - 1}")


def _classes_by_output(options: DataOptions, heads: Sequence[Head]) -> list[tuple[str, ...]]:
    names = [head.name for head in heads]
    for output in options.classes:
        if output not in names and (output is not None or len(heads) > 1):
            raise InputError(f"write --classes OUTPUT=NAME,NAME for one of the outputs: {listed(names)}")
    return [options.classes.get(name) or options.classes.get(None, ()) for name in names]


def _scales_a_copy(found: FoundData, options: DataOptions) -> bool:
    """Whether y is a copy of an x that is about to be scaled, and so must be scaled with it."""
    if not options.given("scale", "standardize") or len(found.inputs) + len(found.targets) != 2:
        return False
    x, y = found.inputs[0].values, found.targets[0] and found.targets[0].values
    return y is not None and x.shape == y.shape and all((x[block] == y[block]).all() for block in blocks(x))


def _inputs_as_targets(data: PreparedData, heads: Sequence[Head]) -> tuple[np.ndarray, ...]:
    """Each output reproduces the only input, or the input in its own place."""
    if len(data.inputs) not in (1, len(heads)):
        raise InputError(f"--target input cannot pair {len(data.inputs)} inputs with {len(heads)} outputs")
    inputs = data.inputs * (len(heads) // len(data.inputs))
    return tuple(
        fit_target(Rows(x, "the input"), head).rows.values for x, head in zip(inputs, heads, strict=True)
    )


def _scalings(
    found: FoundData, inputs: Sequence[Rows], ends: Sequence[NetworkInput], options: DataOptions
) -> tuple[dict[int, Scaling], list[str]]:
    numeric = [index for index, x in enumerate(ends) if x.vocabulary is None]
    if not numeric:
        options.refuse("standardize", "scale", to="token ids")
    if found.preparation.scalings:
        options.refuse("standardize", "scale", to="rows that were scaled when they were packed")
    if options.standardize:
        options.refuse("scale", to="standardised columns")
        if found.training_inputs:
            inputs = [
                _fit_input(rows, Input(x.name, x.shape), options.reshape)
                for rows, x in zip(found.training_inputs, ends, strict=True)
            ]
        basis = f"{len(inputs[0].values):,} {'training ' * bool(found.training_inputs)}rows"
        note = f"Each input column is standardised by its mean and deviation over {basis}."
        return {index: standardizing(inputs[index]) for index in numeric}, [note]
    if options.scale is not None:
        note = f"The inputs are multiplied by {options.scale}."
        return {index: multiplying(inputs[index], options.scale) for index in numeric}, [note]
    return {}, []


def _sample(total: int, wanted: int | None, seed: int) -> tuple[slice | np.ndarray, list[str]]:
    if wanted is None:
        return slice(None), []
    if wanted >= total:
        return slice(None), [f"--rows {wanted} leaves all {total:,} rows."]
    chosen = np.sort(np.random.default_rng(seed).choice(total, wanted, replace=False, shuffle=False))
    return chosen, [f"A random subsample of {wanted:,} of the {total:,} rows is used, from seed {seed}."]


def _recorded(
    before: Preparation,
    options: DataOptions,
    targets: Sequence[FittedTarget | None],
    scalings: Mapping[int, Scaling],
) -> Preparation:
    classes = {index: target.classes for index, target in enumerate(targets) if target and target.classes}
    return replace(
        before,
        reshape=options.reshape or before.reshape,
        classes={**before.classes, **classes},
        scalings={**before.scalings, **scalings},
    )
