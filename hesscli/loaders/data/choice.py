"""The ways in: a model's data (made up, given, its own or none), held-out or new rows, and rows alone."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.following import following, in_recorded_order, recorded_shape, recorded_window
from hesscli.loaders.data.inputs import fit_inputs, lowered_for
from hesscli.loaders.data.options import THE_INPUT, Data, DataOptions
from hesscli.loaders.data.prepare import prepare, sampled_and_scaled
from hesscli.loaders.data.records import FoundData, Preparation, PreparedData, WantedInput, WantedRows
from hesscli.loaders.data.rows import evenly_spaced
from hesscli.loaders.data.sources import find_data, held_out_split, is_table
from hesscli.loaders.data.storage import stored_preparation
from hesscli.loaders.data.synthetic import synthetic_data
from hesscli.loaders.data.tables.table import table_format
from hesscli.loaders.data.tokens import looked_up
from hesscli.loaders.data.windows import Windowing, fit_series
from hesscli.loaders.keras.vocabulary import input_vocabularies
from hesscli.network.graph import Network, NetworkInput
from hesscli.network.records import Dataset, Model
from hesscli.spelling import option


def chosen_data(
    model_path: Path | None,
    model: Model,
    options: DataOptions,
    seed: int,
    selected: Collection[str] | None,
    training: Preparation | None = None,
) -> tuple[PreparedData | None, Network | None, tuple[Path, ...]]:
    """Return the data, the network at their sizes, and the files that they came from.

    Held-out rows follow the `training` rows' preparation, and others any that the model's file records.
    """
    stored = stored_preparation(model_path, model)
    packed = training or stored
    if options.synthetic is not None:
        others = [name for name in options.given() if name != "synthetic"]
        options.refuse(*others, to=f"{option('synthetic')} rows")
        data, network = synthetic_data(model, options.synthetic, seed, selected)
        return replace(data, preparation=packed or data.preparation), network, ()
    if options.data is None and packed is None:
        if given := options.given():
            raise InputError(f"{option(given[0])} does not apply without data; add {option('data')}")
        return None, None, ()

    if options.data is None:
        if packed and packed.window:
            options.refuse("window", to="rows that were cut into windows when they were packed")
        found = replace(_found(model_path, model, options, Preparation()), source="model")
    else:
        if packed and packed.target == (THE_INPUT,):
            options = replace(options, target=options.target or packed.target)
        found = _found(_path(options), model, options, packed or Preparation(), seed)
    if found.preparation.classes:
        options.refuse("classes", to="labels that were numbered when they were packed")
    options, pending = _once_resized(found, options), Preparation()
    if packed and options.data is not None:
        packed_rows = partial(_packed_rows, model_path, model) if stored and stored.scalings else None
        found, options, pending = following(packed, packed_rows, found, model, options)
    return *prepare(found, model, options, seed, selected, pending), found.files


def held_out_options(rows: Data, text_format: Mapping[str, object]) -> DataOptions:
    """Return the options that read held-out rows: a text table's format, or a file's held-out split."""
    options = DataOptions.parse({"data": rows})
    if (source := _path(options)) is None:
        return options
    if kind := table_format(source):
        return DataOptions.parse({"data": rows, **text_format}) if kind == "text" else options
    return replace(options, split=held_out_split(source))


def read_new_inputs(options: DataOptions, model: Model, done: Preparation) -> tuple[Array, ...]:
    """Return each input's (N, ...) rows from `options.data`, prepared as the training rows were.

    A series gives every window, so that the last is the input for the row after its end.
    """
    source, wanted = _path(options), wanted_of(model, done.window)
    usual = replace(done, target_arrays=())
    if source is None or table_format(source) != "text":
        options = DataOptions(data=options.data)
    if is_table(source, wanted, options, usual):
        from hesscli.loaders.data.tables.columns import new_inputs_in_table

        found = new_inputs_in_table(source or options.data["x"], wanted, options, done)
    else:
        found = find_data(source, wanted, options, usual)
    found = in_recorded_order(looked_up(found, model), done)
    inputs = fit_series(found, model.inputs, recorded_window(found, model, done), recorded_shape(found, done))
    lowered_for(model, [x.windows for x in inputs], None)
    scalings = {} if found.preparation.scalings else done.scalings  # packed rows are scaled already
    return tuple(x.taken(slice(None), scalings.get(index)) for index, x in enumerate(inputs))


def read_bare_rows(options: DataOptions, seed: int) -> PreparedData:
    """Return all of a file's columns, or those chosen, as one (N, D) input."""
    found = find_data(_path(options), WantedRows([WantedInput("x", (None,))]), options, Preparation(), seed)
    x = WantedInput("x", shape := (prod(found.inputs[0].shape),))
    inputs = fit_series(found, [x], None, ())
    return sampled_and_scaled(found, inputs, [NetworkInput(x.name, shape)], options, seed, Preparation())[0]


def wanted_of(model: Model, window: int | None = None) -> WantedRows:
    """Return the model's inputs as a source holds them: a text for its ids, and one step of a window."""
    vocabularies, inputs = input_vocabularies(model), []
    channels_first = model.program is not None or any(
        layer.options.get("data_format") == "channels_first" for layer in model.layers
    )
    for index, x in enumerate(model.inputs):
        vocabulary = vocabularies.get(index)
        if vocabulary and vocabulary.tokenizer and window:
            raise InputError(f"{option('window')} does not apply to the texts of input {x.name!r}")
        shape = () if vocabulary and vocabulary.tokenizer else Windowing.of(x, window).step.shape
        inputs.append(WantedInput(x.name, shape, bool(vocabulary and vocabulary.holds_text), channels_first))
    return WantedRows(inputs, by_step=bool(window))


def _found(
    source: Path | None, model: Model, options: DataOptions, usual: Preparation, seed: int = 0
) -> FoundData:
    """Return the rows found. A target, given or recorded, is for the outputs with a loss, or else for all."""
    chosen = options.target or (usual.target if source and table_format(source) else usual.target_arrays)
    places = [
        i
        for i, output in enumerate(model.outputs)
        if output.loss and (chosen or "spread_output" in output.loss.options)
    ]
    places = places or list(range(len(model.outputs)))
    names, window = [model.outputs[index].name for index in places], options.window or usual.window
    wanted = wanted_of(model, window)._replace(targets=names, weights=names)
    found = looked_up(find_data(source, wanted, replace(options, window=window), usual, seed), model)
    targets = dict(zip(places, found.targets, strict=True))
    return replace(
        found,
        targets=tuple(map(targets.get, range(len(model.outputs)))),
        weights={places[index]: rows for index, rows in found.weights.items()},
        training_targets={places[index]: rows for index, rows in found.training_targets.items()},
    )


def _once_resized(found: FoundData, options: DataOptions) -> DataOptions:
    """Return the options without the shape that a folder's images have been given already."""
    return replace(options, reshape=()) if found.preparation.image_shape else options


def _packed_rows(path: Path | None, model: Model) -> Dataset:
    """Return a sample of the rows in the model's own file."""
    found = _found(path, model, DataOptions(), Preparation())
    inputs = tuple(evenly_spaced(rows.values).copy() for rows in fit_inputs(found, model.inputs, ()))
    return Dataset(
        inputs, tuple(None if rows is None else evenly_spaced(rows.values) for rows in found.targets)
    )


def _path(options: DataOptions) -> Path | None:
    return options.data if isinstance(options.data, Path) else None
