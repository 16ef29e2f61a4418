"""`hesscli pack`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from hesscli.api.load import load
from hesscli.api.pack import pack
from hesscli.cli.load_options import load_options
from hesscli.cli.options import OutputPath, force_option, html_option, json_option, model_argument
from hesscli.cli.output import present
from hesscli.cli.usage import Command, examples
from hesscli.report import pack as report


@click.command(
    "pack",
    cls=Command,
    epilog=examples(
        "hesscli pack model.keras --data iris.csv --target species -o packed.h5",
        "hesscli pack w.h5 --architecture a.json --data d.npz --loss mse -o p.h5",
    ),
)
@model_argument
@click.option("-o", "--output", type=OutputPath(), required=True, help="The native file to write.")
@load_options
@json_option
@html_option
@force_option
def command(model: Path, output: Path, as_json: bool, html: Path | None, force: bool, **options: Any) -> None:
    """Write MODEL, its loss and its prepared data into one file.

    Later commands need no flags for that file. Layers that --layers leaves out are stored frozen.
    """
    problem = load(model, **options)
    present(
        partial(pack, problem, output=output, force=force),
        report,
        inputs=problem.files,
        as_json=as_json,
        html=html,
    )
