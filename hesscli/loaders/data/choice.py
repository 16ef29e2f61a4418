"""The ways in: a model's data (made up, given, its own or none), held-out or new rows, and rows alone."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.following import following, in_recorded_order, recorded_shape
from hesscli.loaders.data.inputs import fit_inputs, lowered_for
from hesscli.loaders.data.options import THE_INPUT, Data, DataOptions
from hesscli.loaders.data.prepare import prepare, sampled_and_scaled
from hesscli.loaders.data.records import FoundData, Preparation, PreparedData, Scaling, stored_preparation
from hesscli.loaders.data.rows import evenly_spaced
from hesscli.loaders.data.sources import find_data, held_out_split
from hesscli.loaders.data.synthetic import synthetic_data
from hesscli.loaders.data.tables.table import table_format
from hesscli.network.graph import Network, NetworkInput
from hesscli.network.records import Input, Model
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
        found = replace(_found(model_path, model, options), source="model")
    else:
        if packed and packed.target == (THE_INPUT,):
            options = replace(options, target=options.target or packed.target)
        found = _found(_path(options), model, options, packed)
    if found.preparation.classes:
        options.refuse("classes", to="labels that were numbered when they were packed")
    scalings: Mapping[int, Scaling] = {}
    if packed and options.data is not None:
        packed_rows = partial(_packed_rows, model_path, model) if stored and stored.scalings else None
        found, options, scalings = following(packed, packed_rows, found, model, options)
    return *prepare(found, model, options, seed, selected, scalings), found.files


def held_out_options(rows: Data, text_format: Mapping[str, object]) -> DataOptions:
    """Return the options that read held-out rows: a text table's format, or a file's held-out split."""
    options = DataOptions.parse({"data": rows})
    if (source := _path(options)) is None:
        return options
    if kind := table_format(source):
        return DataOptions.parse({"data": rows, **text_format}) if kind == "text" else options
    return replace(options, split=held_out_split(source))


def read_new_inputs(options: DataOptions, model: Model, done: Preparation) -> tuple[Array, ...]:
    """Return each input's (N, ...) rows from `options.data`, with the training columns, shape and scaling."""
    source = _path(options)
    if source is not None and (kind := table_format(source)):
        from hesscli.loaders.data.tables.columns import new_inputs_in_table

        found = new_inputs_in_table(source, model.inputs, done, options if kind == "text" else DataOptions())
    else:
        usual = replace(done, target_arrays=())
        found = find_data(source, model.inputs, (), DataOptions(data=options.data), usual)
    found = in_recorded_order(found, done)
    inputs = fit_inputs(found, model.inputs, recorded_shape(found, done))
    lowered_for(model, inputs, None)
    scalings = {} if found.preparation.scalings else done.scalings  # packed rows are scaled already
    return tuple(
        (scalings[i].applied(rows) if i in scalings else rows).values for i, rows in enumerate(inputs)
    )


def read_bare_rows(options: DataOptions, seed: int) -> PreparedData:
    """Return all of a file's columns, or those chosen, as one (N, D) input."""
    found = find_data(_path(options), [Input("x", (None,))], (), options)
    (rows,) = found.inputs
    end = NetworkInput("x", (prod(rows.shape),))
    inputs = fit_inputs(found, [Input(end.name, end.shape)], ())
    return sampled_and_scaled(found, inputs, [end], (), options, seed, {})


def _found(
    source: Path | None, model: Model, options: DataOptions, usual: Preparation | None = None
) -> FoundData:
    """Return the rows found. A target, given or recorded, is for the outputs with a loss, or else for all."""
    chosen = options.target or (
        usual and (usual.target if source and table_format(source) else usual.target_arrays)
    )
    names = [output.name for output in model.outputs]
    wanted = [
        y.name for y in model.outputs if y.loss and (chosen or "spread_output" in y.loss.options)
    ] or names
    found = find_data(source, model.inputs, wanted, options, usual)
    targets = dict(zip(wanted, found.targets, strict=True))
    return replace(found, targets=tuple(map(targets.get, names)))


def _packed_rows(path: Path | None, model: Model) -> list[Array]:
    """Return a sample of each input's rows in the model's own file."""
    inputs = fit_inputs(_found(path, model, DataOptions()), model.inputs, ())
    return [evenly_spaced(rows.values).copy() for rows in inputs]


def _path(options: DataOptions) -> Path | None:
    return options.data if isinstance(options.data, Path) else None
