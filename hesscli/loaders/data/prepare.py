"""From data as found to data that the engine can trust: checked, labelled, weighted, sampled and scaled."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fitted, lowered_for, squeezed
from hesscli.loaders.data.options import SCALERS, THE_INPUT, DataOptions
from hesscli.loaders.data.records import FoundData, Preparation, PreparedData, Scaling
from hesscli.loaders.data.rows import Rows, blocks, listed, subsample
from hesscli.loaders.data.scaling import input_scalings, target_scalings
from hesscli.loaders.data.targets import FittedTarget, Head, fit_target
from hesscli.loaders.data.weighting import weighting
from hesscli.loaders.data.windows import InputSeries, fit_series
from hesscli.network.graph import Network, NetworkInput
from hesscli.network.loss_choice import GAUSSIANS
from hesscli.network.records import Model
from hesscli.spelling import flag, option


def prepare(
    found: FoundData,
    model: Model,
    options: DataOptions,
    seed: int,
    selected: Collection[str] | None,
    packed: Preparation,
) -> tuple[PreparedData, Network]:
    """Return the data, and the network at their sizes. The scalings of `packed` are applied as they are."""
    inputs = fit_series(found, model.inputs, options.window, options.reshape)
    network = lowered_for(model, [x.windows for x in inputs], selected)
    heads = [Head.of(network, index, output.loss) for index, output in enumerate(model.outputs)]
    classes = _classes_by_output(options, heads)
    reproduces = found.preparation.target == (THE_INPUT,) or (
        bool(packed.scalings or options.given(*SCALERS))
        and not (options.window or found.preparation.window)
        and _target_is_a_copy(found)
    )
    if reproduces:
        options.refuse("classes", "class_weight", to=option("target", THE_INPUT))
        found = replace(found, targets=(None,) * len(heads))
    elif any(names and not rows for names, rows in zip(classes, found.targets, strict=True)):
        options.refuse("classes", to="an output without targets")

    data, chosen = sampled_and_scaled(found, inputs, network.inputs, options, seed, packed)
    scalings = {**packed.target_scalings, **target_scalings(found, heads, options)}
    targets = [
        None if rows is None else _fit_scaled(rows, head, names, scalings.get(index), options)
        for index, (rows, head, names) in enumerate(zip(found.targets, heads, classes, strict=True))
    ]
    weights, class_weights, weight_notes = weighting(found, heads, targets, options)

    def of_chosen_rows(values: Array) -> Array:
        return values[options.window or 0 :][chosen]

    done = data.preparation
    named = {index: target.classes for index, target in enumerate(targets) if target and target.classes}
    notes = [*(note for target in targets if target for note in target.notes), *weight_notes]
    if scalings:
        how = f"by {flag(done.scaler)}" if options.scale_target and done.scaler else "likewise"
        units = "too" if any(heads[i].loss in GAUSSIANS for i in scalings) else "in the original ones"
        notes.append(
            f"The targets are scaled {how}. The loss is in the scaled units, and predictions {units}."
        )
    if reproduces:
        notes.append("The target is the input itself, as the model receives it.")
    data = replace(
        data,
        targets=tuple(None if target is None else of_chosen_rows(target.rows.values) for target in targets),
        sample_weights={index: of_chosen_rows(values) for index, values in weights.items()},
        notes=tuple(dict.fromkeys([*data.notes, *notes])),
        preparation=replace(
            done,
            classes={**done.classes, **named},
            class_weights=class_weights,
            target_scalings={**done.target_scalings, **scalings},
        ),
    )
    if len(weights) == len(heads) and not any(values.any() for values in data.sample_weights.values()):
        raise InputError("every row that is used has weight 0, so the data add nothing to the loss")
    return replace(data, targets=_inputs_as_targets(data, heads)) if reproduces else data, network


def sampled_and_scaled(
    found: FoundData,
    inputs: Sequence[InputSeries],
    ends: Sequence[NetworkInput],
    options: DataOptions,
    seed: int,
    packed: Preparation,
) -> tuple[PreparedData, slice | Indices]:
    """Return the chosen inputs, scaled, and which they are. A subsample changes no value."""
    scalings, scaling_notes = input_scalings(found, inputs, ends, options)
    scalings = {**packed.scalings, **scalings}
    first, done = inputs[0].rows, found.preparation
    if (count := len(first.values) - (options.window or 0)) < 1:
        raise InputError(f"{first.origin} has only the {options.window:,} rows of one window, and no target")
    chosen, sample_notes = subsample(count, None if found.is_sampled else options.rows, seed)
    done = replace(
        done,
        reshape=options.reshape or done.reshape,
        scalings={**done.scalings, **scalings},
        scaler=next(iter(options.given(*SCALERS)), done.scaler or packed.scaler),
        window=options.window or done.window,
    )
    notes = [*found.notes, *_notes_on_shapes(found, inputs), *scaling_notes, *sample_notes]
    values = tuple(x.taken(chosen, scalings.get(index)) for index, x in enumerate(inputs))
    return PreparedData(values, (), found.source, tuple(dict.fromkeys(notes)), done), chosen


def _notes_on_shapes(found: FoundData, inputs: Sequence[InputSeries]) -> Iterator[str]:
    for before, x in zip(found.inputs, inputs, strict=True):
        after, declared = x.rows.shape, x.windowing.step.shape
        if squeezed(before.shape) != squeezed(after):
            yield f"Rows of shape {before.shape} are read as {after}."
        if length := x.windowing.length:
            yield f"Each input is the {length:,} rows before its target's, in shape {x.windows.shape}."
        elif found.from_table and len(declared) == 2 and declared[0] is None and after[0] == 1:
            yield f"Each row is read as a sequence of one step. For a series, see {flag('window')}."


def _fit_scaled(
    rows: Rows, head: Head, classes: tuple[str, ...], scaling: Scaling | None, options: DataOptions
) -> FittedTarget:
    if scaling is not None and (shaped := fitted(rows, head.shape, options.reshape)):
        shaped.require_numbers()
        scaled = scaling.applied(shaped)
        rows = scaled.reshaped(rows.shape) if rows.shape == head.shape[:-1] else scaled  # see `Head.squeezes`
    return fit_target(rows, head, classes, options.reshape)


def _classes_by_output(options: DataOptions, heads: Sequence[Head]) -> list[tuple[str, ...]]:
    names = [head.name for head in heads]
    classes: Mapping[str | None, tuple[str, ...]] = options.classes
    for output in classes:
        if output not in names and (output is not None or len(heads) > 1):
            form = option("classes", "OUTPUT=NAME,NAME")
            raise InputError(f"write {form} for one of the outputs: {listed(names)}")
    return [classes.get(name) or classes.get(None, ()) for name in names]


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
