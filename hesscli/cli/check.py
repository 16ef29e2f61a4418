"""`hesscli check`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hesscli.analysis.gate.settings import BUDGET, METHODS, TOLERANCE
from hesscli.analysis.gate.supplied.orders import ORDER_NAMES
from hesscli.api.check import UnusableModel, check, models_to_check
from hesscli.api.outputs import JUNIT
from hesscli.cli.failures import Status, complain
from hesscli.cli.load_options import load_options
from hesscli.cli.options import Function, OutputPath, force_option, html_option, json_option, scheduler_option
from hesscli.cli.output import present
from hesscli.cli.usage import Command, examples
from hesscli.files import atomic_output
from hesscli.loaders.model import model_files
from hesscli.report import check as report

_FILE = click.Path(path_type=Path, readable=False)


def _step(context: click.Context, parameter: click.Parameter, text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither auto nor a number") from None


def _limit(flag: str, help: str) -> Callable[[Function], Function]:
    return click.option(flag, type=float, metavar="X", help=help)


@click.command(
    "check",
    cls=Command,
    epilog=examples(
        "hesscli check model.h5 --eps 1e-4",
        "hesscli check model.h5 --against mine.npy --against-order torch",
        "hesscli check models/*.h5 --max-eigenvalue 50 --junit hessian.xml",
    ),
)
@click.argument("models", metavar="[MODEL]...", nargs=-1, type=_FILE)
@click.option("--against", type=_FILE, metavar="FILE", help="Your own Hessian: .npy, .npz, HDF5 or text.")
@click.option("--against-gradient", type=_FILE, metavar="FILE", help="Your own gradient, to verify likewise.")
@click.option(
    "--against-order",
    type=click.Choice(ORDER_NAMES),
    default="keras",
    help="How your files lay out a kernel: keras (the default) is (in, out), and torch is (out, in).",
)
@click.option(
    "--eps",
    default="auto",
    show_default=True,
    metavar="STEP",
    callback=_step,
    help="Also require a method to agree at exactly this step.",
)
@click.option("--sweep", is_flag=True, help="Show the discrepancy at every step from 1 to 1e-12.")
@click.option(
    "--tol",
    default=TOLERANCE,
    show_default=True,
    metavar="X",
    help="The disagreement allowed in a block, over its largest value.",
)
@_limit("--max-discrepancy", "Fail if the largest absolute discrepancy is above this.")
@_limit("--max-eigenvalue", "Fail if the largest eigenvalue is above this.")
@_limit("--min-eigenvalue", "Fail if the smallest eigenvalue is below this.")
@_limit("--max-condition", "Fail if the non-zero eigenvalues' condition number is above this.")
@_limit("--max-gradient-norm", "Fail if the gradient's norm is above this.")
@click.option(
    "--method",
    type=click.Choice(METHODS),
    multiple=True,
    default=METHODS,
    help="Use only this kind of differences.",
)
@click.option("--full", is_flag=True, help="Difference every entry on every row, whatever it costs.")
@click.option(
    "--budget",
    default=BUDGET,
    metavar="OPERATIONS",
    help=f"The effort for each model. The default, {BUDGET:g}, takes a few seconds at most.",
)
@click.option(
    "--self-test", is_flag=True, help="Check built-in networks, and that a planted error is caught."
)
@load_options
@click.option(
    "--junit", type=OutputPath(JUNIT), help="Also write JUnit XML: a test for each model and method."
)
@scheduler_option
@json_option
@html_option
@force_option
def command(
    models: tuple[Path, ...],
    junit: Path | None,
    as_json: bool,
    html: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Verify the exact Hessian of each MODEL by finite differences, or your own Hessian against it.

    A folder stands for the models in it. With no MODEL it checks ./model.h5, or else ./sample_models/. It
    exits 1 if a block is wrong, if most could not be verified, or if a limit is broken, and 2 if a model
    cannot be used.
    """
    chosen = [] if options["self_test"] else models_to_check(models)
    inputs = [*(file for model in chosen for file in model_files(model)), *options["target"]]
    result = present(lambda: check(*models, **options), report, inputs=inputs, as_json=as_json, html=html)
    if junit:
        from hesscli.report.junit import render_junit

        with atomic_output(junit) as temporary:
            temporary.write_bytes(render_junit(result))
    unusable = [model for model in result.models if isinstance(model, UnusableModel)]
    for model in unusable:
        complain(model.message if model.path in model.message else f"{model.path}: {model.message}")
    if not result.passed:
        click.get_current_context().exit(Status.UNUSABLE if unusable else Status.GATE_FAILED)
