"""`hesscli approx`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from hesscli.api.approx import approx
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
from hesscli.report import approx as report


@click.command(
    "approx",
    cls=Command,
    epilog=examples("hesscli approx model.h5", "hesscli approx model.keras --data train.npz --prune 20"),
)
@model_argument
@load_options
@click.option(
    "--alpha",
    type=float,
    metavar="A",
    help="Add A to the scaled diagonal before inverting.  [default: mean eigenvalue / 100]",
)
@click.option(
    "--prune",
    type=int,
    default=5,
    show_default=True,
    metavar="K",
    help="List the K cheapest weights to remove.",
)
@save_option("Write the diagonal approximation to FILE.npy, or every approximation and saliency to FILE.h5.")
@scheduler_option
@json_option
@html_option
@force_option
def command(
    model: Path,
    alpha: float | None,
    prune: int,
    save: Path | None,
    scheduler: str | None,
    as_json: bool,
    html: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Measure the diagonal, outer-product and inverse approximations against MODEL's exact Hessian.

    It also lists the weights that are cheapest to prune, by optimal brain damage and optimal brain surgeon,
    with the predicted and the actual change in loss.
    """
    problem = load(model, **options)
    work = partial(approx, problem, alpha=alpha, prune=prune, save=save, force=force, scheduler=scheduler)
    present(work, report, inputs=problem.files, as_json=as_json, html=html)
