"""The options that say what to load. Commands take them as `**options` and pass them on unchanged."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hesscli.cli.options import Function

_FILE = click.Path(path_type=Path, readable=False)
_OPTIONS: dict[str, dict[str, Any]] = {
    "--data": {
        "type": _FILE,
        "metavar": "FILE",
        "help": "Rows: CSV, TSV, Parquet, xlsx, .npz, .npy or HDF5.",
    },
    "--target": {
        "metavar": "COLUMN|FILE",
        "multiple": True,
        "help": "The targets: columns, an array's name, a file, or `input` for an autoencoder.",
    },
    "--synthetic": {"type": int, "metavar": "N", "help": "Use N made-up rows instead of data."},
    "--seed": {"type": int, "metavar": "S", "help": "Seed of everything random.  [default: 0]"},
    "--loss": {"metavar": "NAME", "help": "Replace the stored loss by one of Keras's, or by sse."},
    "--reduction": {
        "type": click.Choice(["mean", "sum"]),
        "help": "Average or add the rows' losses.  [default: as the loss does]",
    },
    "--architecture": {
        "type": _FILE,
        "metavar": "FILE.json",
        "help": "Keras's JSON, for a file of weights only.",
    },
    "--layers": {
        "metavar": "PATTERN",
        "multiple": True,
        "help": "Differentiate only these layers' weights, such as 'dense_*,head'.",
    },
    "--features": {
        "metavar": "COLUMNS",
        "multiple": True,
        "help": "The input columns in order, by name, pattern or position from 1.",
    },
    "--drop": {"metavar": "COLUMNS", "multiple": True, "help": "Columns to leave out, such as an id."},
    "--classes": {
        "metavar": "A,B,...",
        "multiple": True,
        "help": "The classes in the model's order.  [default: sorted]",
    },
    "--standardize": {"is_flag": True, "help": "Bring each input column to mean 0 and deviation 1."},
    "--scale": {"metavar": "FACTOR", "help": "Multiply the inputs by this, such as 1/255."},
    "--rows": {"type": int, "metavar": "N", "help": "Use a seeded subsample of N rows."},
    "--split": {"metavar": "NAME", "help": "Use the arrays x_NAME and y_NAME, such as train."},
    "--reshape": {"metavar": "SIZES", "help": "The shape of a flat row in the file, such as 3,32,32."},
    "--header/--no-header": {"default": None, "help": "Whether a table's first row names its columns."},
    "--decimal": {
        "type": click.Choice([".", ","]),
        "metavar": "MARK",
        "help": "A table's decimal mark, '.' or ','.  [default: from its cells]",
    },
    "--encoding": {"metavar": "NAME", "help": "A text table's encoding.  [default: utf-8]"},
    "--sheet": {"metavar": "NAME", "help": "The sheet of a workbook."},
    "--activations": {"metavar": "A,B,...", "help": "Each layer's activation, for a plain weight file."},
    "--weights": {
        "metavar": "W1,b1,...",
        "multiple": True,
        "help": "A plain weight file's arrays, in order.",
    },
    "--layout": {
        "type": click.Choice(["in-out", "out-in"]),
        "help": "The axes of its kernels; PyTorch's are out-in.  [default: from their shapes]",
    },
}
_WITHOUT_A_MODEL = ("--features", "--drop", "--standardize", "--scale", "--rows", "--seed", "--split")
_TABLE_FORMAT = ("--header/--no-header", "--decimal", "--encoding", "--sheet")


def _declaring(*flags: str) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for flag in reversed(flags):
            function = click.option(flag, **_OPTIONS[flag])(function)
        return function

    return decorate


def load_options(function: Function) -> Function:
    """Every key of `LoadOptions`."""
    return _declaring(*_OPTIONS)(function)


def row_options(function: Function) -> Function:
    """Every key of `RowOptions`."""
    return _declaring(*_WITHOUT_A_MODEL, *_TABLE_FORMAT)(function)
