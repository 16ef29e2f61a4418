"""The command line. A command imports its function only when it is run, or asked for its help."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import click

from hesscli import __version__
from hesscli.cli.failures import exit_status_of_failures
from hesscli.cli.manual import COMMANDS, WithExamples
from hesscli.cli.process import import_quickly, owning_the_process
from hesscli.spelling import typed_words


class _Commands(WithExamples, click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_quickly("hesscli.cli.command").command_named(cmd_name) if cmd_name in COMMANDS else None

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            from difflib import get_close_matches

            for name in get_close_matches(args[0], COMMANDS, 1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {name!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, page.question) for name, page in COMMANDS.items()])

    # Failures are caught inside click's `main`, which would give some of them the status of a failed gate.
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["typed"] = ["hesscli", *args]
        with exit_status_of_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.call_on_close(partial(typed_words.reset, typed_words.set(ctx.meta["typed"])))
        with exit_status_of_failures():
            return super().invoke(ctx)

    def __call__(self, args: Sequence[str] | None = None, **settings: Any) -> NoReturn:
        with owning_the_process():
            sys.exit(self.main(args, prog_name="hesscli", **settings))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="""hesscli info model.keras --data train.npz
    hesscli spectrum model.pt2 --data train.npz --loss mse
    hesscli exact model.h5 --data iris.csv --target species
    eval "$(_HESSCLI_COMPLETE=bash_source hesscli)"  # completion; also zsh""",
)
@click.version_option(__version__, message="hesscli %(version)s")
def main() -> None:
    """Hessian diagnostics of saved neural networks.

    Start with `info`, which shows whether the model and its data were read rightly. `hesscli COMMAND --help`
    lists the options that most runs need first.

    Exit status: 0 done, 1 a gate failed, 2 wrong usage or unusable input, 3 a fault in hesscli.
    """
