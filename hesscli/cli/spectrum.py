"""`hesscli spectrum`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from hesscli.api.load import load
from hesscli.api.spectrum import spectrum
from hesscli.cli.load_options import load_options
from hesscli.cli.options import force_option, html_option, json_option, save_option, scheduler_option
from hesscli.cli.output import present
from hesscli.cli.usage import Command, examples
from hesscli.engine.operators import MATRICES
from hesscli.report import spectrum as report

_OWN_OPTIONS = (
    "top",
    "bottom",
    "matrix",
    "density",
    "route",
    "products",
    "probes",
    "save",
    "force",
    "scheduler",
)


@click.command(
    "spectrum",
    cls=Command,
    epilog=examples(
        "hesscli spectrum model.h5",
        "hesscli spectrum model.keras --data train.npz --top 10 --density",
        "hesscli spectrum epoch-*.keras --data train.npz --top 1",
    ),
)
@click.argument(
    "models", metavar="MODEL...", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False)
)
@load_options
@click.option("--top", type=int, metavar="K", help="Find the K largest eigenvalues.  [default: 5]")
@click.option(
    "--bottom",
    type=int,
    metavar="K",
    help="Find the K smallest. Either option alone leaves out the other end.  [default: 1]",
)
@click.option(
    "--matrix",
    type=click.Choice(list(MATRICES)),
    default="hessian",
    show_default=True,
    help="Which matrix; gauss-newton is the outer-product approximation.",
)
@click.option("--density", is_flag=True, help="Also estimate how all the eigenvalues are distributed.")
@click.option(
    "--route",
    type=click.Choice(["products", "matrix"]),
    help="Use only products, or form the matrix.  [default: the cheaper]",
)
@click.option(
    "--products",
    type=int,
    metavar="N",
    help="Give up the search for eigenvalues after N products.  [default: by size]",
)
@click.option(
    "--probes",
    type=int,
    metavar="N",
    help="Random vectors for an estimated trace or density.  [default: by size]",
)
@save_option("Write the eigenvectors to FILE.npy, or with their values and the diagonal to FILE.h5.")
@scheduler_option
@json_option
@html_option
@force_option
def command(models: tuple[Path, ...], as_json: bool, html: Path | None, **options: Any) -> None:
    """Find the extreme eigenvalues and the trace of MODEL's Hessian, at any size.

    A table shows which layer is to blame. Several models, such as the checkpoints of one training run,
    give a row each in the order given, and the last is reported in full.
    """
    own = {name: options.pop(name) for name in _OWN_OPTIONS}
    own["figures"] = html is not None
    if len(models) == 1:
        problem = load(models[0], **options)
        work, inputs = partial(spectrum, problem, **own), set(problem.files)
    else:
        # Each is read once to refuse a bad one early, and again in its turn, so that few are in memory.
        inputs = {file for model in models for file in load(model, **options).files}
        work = partial(spectrum, models, **own, **options)
    present(work, report, inputs=inputs, as_json=as_json, html=html)
