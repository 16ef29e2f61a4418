"""From data as found to data that the engine can trust: shaped, checked, labelled, sampled and scaled."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fit_inputs, lowered_for
from hesscli.loaders.data.options import THE_INPUT, DataOptions
from hesscli.loaders.data.records import FoundData, PreparedData
from hesscli.loaders.data.rows import Rows, blocks, listed
from hesscli.loaders.data.sampling import sampled_and_scaled
from hesscli.loaders.data.scaling import Scaling
from hesscli.loaders.data.targets import Head, fit_target
from hesscli.network.graph import Network
from hesscli.network.records import Model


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
    reproduces = found.preparation.target == (THE_INPUT,) or (
        bool(packed or options.given("scale", "standardize")) and _target_is_a_copy(found)
    )
    targets = [
        None if rows is None or reproduces else fit_target(rows, head, names, options.reshape)
        for rows, head, names in zip(found.targets, heads, classes, strict=True)
    ]
    data = sampled_and_scaled(found, inputs, network.inputs, targets, options, seed, packed)
    if reproduces:
        options.refuse("classes", to="--target input")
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
            raise InputError(f"write --classes OUTPUT=NAME,NAME for one of the outputs: {listed(names)}")
    return [options.classes.get(name) or options.classes.get(None, ()) for name in names]


def _target_is_a_copy(found: FoundData) -> bool:
    """Whether y is a copy of x, and so must be scaled with it."""
    if len(found.inputs) + len(found.targets) != 2 or found.targets[0] is None:
        return False
    x, y = found.inputs[0].values, found.targets[0].values
    return x.shape == y.shape and all((x[block] == y[block]).all() for block in blocks(x))


def _inputs_as_targets(data: PreparedData, heads: Sequence[Head]) -> tuple[np.ndarray, ...]:
    """Each output reproduces the only input, or the input in its own place."""
    if len(data.inputs) not in (1, len(heads)):
        raise InputError(f"--target input cannot pair {len(data.inputs)} inputs with {len(heads)} outputs")
    inputs = data.inputs * (len(heads) // len(data.inputs))
    return tuple(
        fit_target(Rows(x, "the input"), head).rows.values for x, head in zip(inputs, heads, strict=True)
    )
