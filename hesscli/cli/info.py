"""`hesscli info`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from hesscli.api.info import info
from hesscli.api.load import load
from hesscli.cli.load_options import load_options
from hesscli.cli.options import force_option, html_option, json_option, model_argument
from hesscli.cli.output import present
from hesscli.cli.usage import Command, examples
from hesscli.report import info as report


@click.command(
    "info",
    cls=Command,
    epilog=examples(
        "hesscli info model.h5",
        "hesscli info model.keras --data iris.csv --target species --standardize",
        "hesscli info model.h5 --weight-order",
    ),
)
@model_argument
@load_options
@click.option("--weight-order", is_flag=True, help="List every weight, in the order of the Hessian's rows.")
@json_option
@html_option
@force_option
def command(
    model: Path, weight_order: bool, as_json: bool, html: Path | None, force: bool, **options: Any
) -> None:
    """Show what was read from MODEL: its layers, weight order and loss.

    With data it also gives the loss value and the accuracy, which show at once whether the rows were
    prepared as they were for training. No Hessian is computed.
    """
    problem = load(model, **options)
    work = partial(info, problem, weight_order=weight_order)
    present(work, report, inputs=problem.files, as_json=as_json, html=html)
