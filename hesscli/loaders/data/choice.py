"""Which data a model is given: made-up rows, the user's, those in its own file, or none."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.prepare import prepare
from hesscli.loaders.data.records import FoundData, Preparation, PreparedData
from hesscli.loaders.data.scaling import Scaling
from hesscli.loaders.data.sources import find_data, stored_preparation
from hesscli.loaders.data.stored import GROUP
from hesscli.loaders.data.synthetic import synthetic_data
from hesscli.loaders.data.tables import is_table
from hesscli.network.graph import Network
from hesscli.network.records import Model


def chosen_data(
    model_path: Path | None, model: Model, options: DataOptions, seed: int, selected: Collection[str] | None
) -> tuple[PreparedData | None, Network | None, tuple[Path, ...]]:
    """The data, the network at their sizes, and the files that they came from."""
    if options.synthetic is not None:
        options.refuse(*(name for name in options.given() if name != "synthetic"), to="--synthetic rows")
        return *synthetic_data(model, options.synthetic, seed, selected), ()
    packed = _packed(model_path, model)
    if options.data is None and packed is None:
        for name in options.given():
            raise InputError(f"--{name} does not apply without data; give them with --data")
        return None, None, ()

    if options.data is None:
        found = replace(_found(model_path, model, options), source="model")
    else:
        source = options.data if isinstance(options.data, Path) else None
        if packed and source and is_table(source):
            options = replace(options, target=options.target or packed.target)
        found = _found(source, model, options, packed.features if packed else ())
    if found.preparation.classes:
        options.refuse("classes", to="labels that were numbered when they were packed")
    scalings: Mapping[int, Scaling] = {}
    if packed and options.data is not None:
        found, options, scalings = _following(packed, found, model, options)
    return *prepare(found, model, options, seed, selected, scalings), found.files


def _found(source: Path | None, model: Model, options: DataOptions, usual: tuple[str, ...] = ()) -> FoundData:
    """`--target` is for the outputs that have a loss, or for all if none has."""
    names = [output.name for output in model.outputs]
    wanted = [output.name for output in model.outputs if output.loss and options.target] or names
    found = find_data(source, model.inputs, wanted, options, usual)
    targets = dict(zip(wanted, found.targets, strict=True))
    return replace(found, targets=tuple(map(targets.get, names)))


def _following(
    packed: Preparation, found: FoundData, model: Model, options: DataOptions
) -> tuple[FoundData, DataOptions, Mapping[int, Scaling]]:
    """New data for a packed model keep its classes, and a table of the same columns its shape and scaling."""
    if not (options.classes or found.preparation.classes):
        kept = [(model.outputs[i].name, names) for i, names in packed.classes.items() if found.targets[i]]
        options = replace(options, classes=dict(kept))
    columns = [[name.casefold() for name in done.features] for done in (packed, found.preparation)]
    same = bool(packed.features) and columns[0] == columns[1]
    if same:
        options = replace(options, reshape=options.reshape or packed.reshape)
    if not packed.scalings or found.preparation.scalings or options.given("standardize", "scale"):
        return found, options, {}
    note = (
        "The inputs are scaled as the packed rows were."
        if same
        else "Unlike the packed rows, these are not scaled."
    )
    return replace(found, notes=(*found.notes, note)), options, packed.scalings if same else {}


def _packed(path: Path | None, model: Model) -> Preparation | None:
    # Keras keeps each layer's weights in a group of the layer's name, which may be this one.
    if path is None or (
        model.origin.startswith("Keras") and any(layer.name == GROUP for layer in model.layers)
    ):
        return None
    return stored_preparation(path, len(model.inputs), len(model.outputs))
