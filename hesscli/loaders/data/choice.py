"""Which data a model is given: made-up rows, the user's, those in its own file, or none."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.preparation import FoundData, Preparation, PreparedData
from hesscli.loaders.data.prepare import prepare
from hesscli.loaders.data.sources import find_data, stored_preparation
from hesscli.loaders.data.stored import GROUP
from hesscli.loaders.data.synthetic import synthetic_data
from hesscli.loaders.data.tables import is_table
from hesscli.network.graph import Network
from hesscli.network.records import Model

_PREPARING = ("target", "features", "drop", "classes", "reshape", "standardize", "scale")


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

    source = options.data if isinstance(options.data, Path) else model_path if options.data is None else None
    repeats = packed and packed.target and source and is_table(source) and not options.given(*_PREPARING)
    if packed and repeats:
        options = _repeating(packed, model, options)
    found = _found(source, model, options)
    if options.data is None:
        found = replace(found, source="model")
    if found.preparation.classes:
        options.refuse("classes", to="labels that were numbered when they were packed")
    if packed and repeats:
        found = replace(found, notes=(*found.notes, "The table is prepared as the packed rows were."))
    elif (
        packed
        and packed.scalings
        and not (found.preparation.scalings or options.given("standardize", "scale"))
    ):
        found = replace(
            found, notes=(*found.notes, "The packed rows were scaled, and these are used as they are.")
        )
    scalings = packed.scalings if packed and repeats else None
    return *prepare(found, model, options, seed, selected, scalings), found.files


def _found(source: Path | None, model: Model, options: DataOptions) -> FoundData:
    """`--target` is for the outputs that have a loss, or for all if none has."""
    names = [output.name for output in model.outputs]
    wanted = [output.name for output in model.outputs if output.loss and options.target] or names
    found = find_data(source, model.inputs, wanted, options)
    targets = dict(zip(wanted, found.targets, strict=True))
    return replace(found, targets=tuple(map(targets.get, names)))


def _packed(path: Path | None, model: Model) -> Preparation | None:
    # Keras keeps each layer's weights in a group of the layer's name, which may be this one.
    if path is None or (
        model.origin.startswith("Keras") and any(layer.name == GROUP for layer in model.layers)
    ):
        return None
    return stored_preparation(path, len(model.inputs), len(model.outputs))


def _repeating(packed: Preparation, model: Model, options: DataOptions) -> DataOptions:
    classes: dict[str | None, tuple[str, ...]] = {
        model.outputs[index].name: names for index, names in packed.classes.items()
    }
    return replace(
        options, target=packed.target, features=packed.features, classes=classes, reshape=packed.reshape
    )
