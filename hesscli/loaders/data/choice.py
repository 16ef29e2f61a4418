"""Which data a model is given: made-up rows, the user's, those in its own file, or none."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.following import following
from hesscli.loaders.data.inputs import fit_inputs
from hesscli.loaders.data.options import THE_INPUT, DataOptions
from hesscli.loaders.data.prepare import prepare
from hesscli.loaders.data.records import FoundData, Preparation, PreparedData
from hesscli.loaders.data.rows import evenly_spaced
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
    packed = _packed(model_path, model)
    if options.synthetic is not None:
        options.refuse(*(name for name in options.given() if name != "synthetic"), to="--synthetic rows")
        data, network = synthetic_data(model, options.synthetic, seed, selected)
        return replace(data, preparation=packed or data.preparation), network, ()
    if options.data is None and packed is None:
        for name in options.given():
            raise InputError(f"--{name} does not apply without data; give them with --data")
        return None, None, ()

    if options.data is None:
        found = replace(_found(model_path, model, options), source="model")
    else:
        source = options.data if isinstance(options.data, Path) else None
        if packed and packed.target == (THE_INPUT,):
            options = replace(options, target=options.target or packed.target)
        found = _found(source, model, options, packed)
    if found.preparation.classes:
        options.refuse("classes", to="labels that were numbered when they were packed")
    scalings: Mapping[int, Scaling] = {}
    if packed and options.data is not None:
        found, options, scalings = following(
            packed, partial(_packed_rows, model_path, model), found, model, options
        )
    return *prepare(found, model, options, seed, selected, scalings), found.files


def _found(
    source: Path | None, model: Model, options: DataOptions, usual: Preparation | None = None
) -> FoundData:
    """`--target`, given or recorded, is for the outputs that have a loss, or for all if none has."""
    chosen = options.target or (
        usual and (usual.target if source and is_table(source) else usual.target_arrays)
    )
    names = [output.name for output in model.outputs]
    wanted = [output.name for output in model.outputs if output.loss and chosen] or names
    found = find_data(source, model.inputs, wanted, options, usual)
    targets = dict(zip(wanted, found.targets, strict=True))
    return replace(found, targets=tuple(map(targets.get, names)))


def _packed_rows(path: Path | None, model: Model) -> list[Array]:
    """A sample of each input's rows in the model's own file."""
    return [
        evenly_spaced(rows.values).copy()
        for rows in fit_inputs(_found(path, model, DataOptions()), model.inputs, ())
    ]


def _packed(path: Path | None, model: Model) -> Preparation | None:
    # Keras keeps each layer's weights in a group of the layer's name, which may be this one.
    if path is None or (
        model.origin.startswith("Keras") and any(layer.name == GROUP for layer in model.layers)
    ):
        return None
    return stored_preparation(path, len(model.inputs), len(model.outputs))
