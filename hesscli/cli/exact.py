"""`hesscli exact`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from hesscli.api.exact import exact
from hesscli.api.load import load
from hesscli.cli.load_options import load_options
from hesscli.cli.options import (
    force_option,
    html_option,
    json_option,
    model_argument,
    save_option,
    scheduler_option,
)
from hesscli.cli.output import present
from hesscli.cli.usage import Command, examples
from hesscli.report import exact as report


@click.command(
    "exact",
    cls=Command,
    epilog=examples(
        "hesscli exact model.h5",
        "hesscli exact model.keras --data iris.csv --target species --html H.html",
        "hesscli exact model.h5 --layers 'dense_*' --save H.npy",
    ),
)
@model_argument
@load_options
@click.option(
    "--all-eigenvalues",
    is_flag=True,
    help="Find every eigenvalue, of each layer too, however long it takes. Without this, a model of over "
    "5,000 weights gets only both ends.",
)
@save_option("Write the matrix: H.npy alone, or H.h5 with labels, gradient, eigenvalues and settings.")
@scheduler_option
@json_option
@html_option
@force_option
def command(
    model: Path,
    all_eigenvalues: bool,
    save: Path | None,
    scheduler: str | None,
    as_json: bool,
    html: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Compute the exact Hessian of MODEL's loss.

    The report says whether the weights are at a minimum, how sharp it is, and which layer is
    ill-conditioned. A model too large for the matrix gets the same report from Hessian products.
    """
    problem = load(model, **options)
    work = partial(
        exact, problem, save=save, force=force, all_eigenvalues=all_eigenvalues, scheduler=scheduler
    )
    present(work, report, inputs=problem.files, as_json=as_json, html=html)
