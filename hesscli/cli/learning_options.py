"""The options that `posterior` and `factor` share."""

from collections.abc import Callable

import click

from hesscli.cli.options import Function
from hesscli.ensemble.rules import DEFAULT_RULE, RULES

moments_option = click.option(
    "--moments",
    type=click.Choice(list(RULES)),
    default=DEFAULT_RULE,
    metavar="RULE",
    show_default=True,
    help="How a mean and variance pass an activation: gauss-hermite, or for tanh the original taylor.",
)


def sweeps_option(default: int) -> Callable[[Function], Function]:
    return click.option(
        "--sweeps", default=default, metavar="N", show_default=True, help="Stop after N sweeps at the latest."
    )
