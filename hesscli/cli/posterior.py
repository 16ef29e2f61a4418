"""`hesscli posterior`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from hesscli.api.load import load
from hesscli.api.posterior import posterior
from hesscli.cli.learning_options import moments_option, sweeps_option
from hesscli.cli.load_options import load_options
from hesscli.cli.options import force_option, html_option, json_option, model_argument, save_option
from hesscli.cli.output import present
from hesscli.cli.usage import Command, examples
from hesscli.ensemble.supervised import SWEEPS
from hesscli.report import posterior as report

_OWN = ("fit", "alpha", "beta", "moments", "sweeps", "laplace", "predict", "save", "force")


@click.command(
    "posterior",
    cls=Command,
    epilog=examples(
        "hesscli posterior model.h5",
        "hesscli posterior model.h5 --fit --save fitted.h5",
        "hesscli posterior model.h5 --alpha 1 --beta 100 --predict new.csv",
    ),
)
@model_argument
@click.option("--fit", is_flag=True, help="Move the means too, instead of keeping the saved weights.")
@click.option("--alpha", type=float, metavar="A", help="Fix the precision of every weight's prior.")
@click.option("--beta", type=float, metavar="B", help="Fix the precision of the noise, 1 / std^2.")
@click.option(
    "--predict",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Predict these new rows, with error bars.",
)
@moments_option
@sweeps_option(SWEEPS)
@click.option(
    "--no-laplace", "laplace", flag_value=False, default=True, help="Leave out the Laplace approximation."
)
@load_options
@save_option("Write the model, its data and the posterior to a native file.")
@json_option
@html_option
@force_option
def command(model: Path, as_json: bool, html: Path | None, **options: Any) -> None:
    """Show how well the data determine each weight of MODEL.

    Ensemble learning gives every weight of a dense regression network a Gaussian posterior. Beside it, and
    for any other network whose Hessian fits in memory, comes the Laplace approximation: the evidence, the
    effective number of weights, and error bars.
    """
    own = {name: options.pop(name) for name in _OWN}
    problem = load(model, **options)
    inputs = [*problem.files, *filter(None, [own["predict"]])]
    present(partial(posterior, problem, **own), report, inputs=inputs, as_json=as_json, html=html)
