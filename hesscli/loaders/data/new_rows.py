"""Rows that have no targets: new inputs for a prediction, and a table without a model."""

from dataclasses import replace
from math import prod
from pathlib import Path

from hesscli.arrays import Array
from hesscli.loaders.data.following import in_recorded_order, recorded_shape
from hesscli.loaders.data.inputs import fit_inputs, lowered_for
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.records import Preparation, PreparedData
from hesscli.loaders.data.sampling import sampled_and_scaled
from hesscli.loaders.data.sources import find_data
from hesscli.loaders.data.tables import table_format
from hesscli.network.graph import NetworkInput
from hesscli.network.records import Input, Model


def read_new_inputs(options: DataOptions, model: Model, done: Preparation) -> tuple[Array, ...]:
    """Inputs from `options.data`, given the columns, shape and scaling that the training rows were."""
    source = _path(options)
    if source is not None and (kind := table_format(source)):
        from hesscli.loaders.data.tables.columns import new_inputs_in_table

        found = new_inputs_in_table(source, model.inputs, done, options if kind == "text" else DataOptions())
    else:
        found = find_data(
            source, model.inputs, (), DataOptions(options.data), replace(done, target_arrays=())
        )
    found = in_recorded_order(found, done)
    inputs = fit_inputs(found, model.inputs, recorded_shape(found, done))
    lowered_for(model, inputs, None)
    scalings = {} if found.preparation.scalings else done.scalings  # packed rows are scaled already
    return tuple(
        (scalings[i].applied(rows) if i in scalings else rows).values for i, rows in enumerate(inputs)
    )


def read_bare_rows(options: DataOptions, seed: int) -> PreparedData:
    """All of a file's columns, or those chosen, as one (N, D) input."""
    found = find_data(_path(options), [Input("x", (None,))], (), options)
    (rows,) = found.inputs
    end = NetworkInput("x", (prod(rows.shape),))
    inputs = fit_inputs(found, [Input(end.name, end.shape)], ())
    return sampled_and_scaled(found, inputs, [end], (), options, seed)


def _path(options: DataOptions) -> Path | None:
    return options.data if isinstance(options.data, Path) else None
