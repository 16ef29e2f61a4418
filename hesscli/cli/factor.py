"""`hesscli factor`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from hesscli.api.factor import factor
from hesscli.cli.learning_options import moments_option, sweeps_option
from hesscli.cli.load_options import row_options
from hesscli.cli.options import force_option, html_option, json_option, save_option
from hesscli.cli.output import present
from hesscli.cli.usage import Command, examples
from hesscli.ensemble.unsupervised import HIDDEN, RESTARTS, SWEEPS
from hesscli.report import factor as report


@click.command(
    "factor",
    cls=Command,
    epilog=examples(
        "hesscli factor helix.csv --sources 1",
        "hesscli factor iris.csv --drop species --sources 2 --save decoder.h5",
    ),
)
@click.argument("data", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--sources", type=int, metavar="K", help="Try up to K sources.  [default: 2, or 1 for two columns]"
)
@click.option("--hidden", default=HIDDEN, metavar="H", show_default=True, help="Tanh units of the decoder.")
@click.option(
    "--restarts",
    default=RESTARTS,
    metavar="R",
    show_default=True,
    help="Random starts for each number of sources.",
)
@moments_option
@sweeps_option(SWEEPS)
@row_options
@save_option("Write the decoder, with the sources as its data, to a native file.")
@json_option
@html_option
@force_option
def command(data: Path, as_json: bool, html: Path | None, **options: Any) -> None:
    """Find a few hidden sources that explain the rows of DATA.

    Nonlinear factor analysis: ensemble learning of a tanh network whose inputs are unknown. DATA is a table
    or an array, with one row for each observation.
    """
    present(partial(factor, data, **options), report, inputs=[data], as_json=as_json, html=html)
