"""The class of every command, and the layout of its help."""

from typing import Any

import click

# These options are the same in every command that has them, and would bury its own.
_HEADINGS = {
    "General": ("json", "html", "force", "seed", "scheduler", "help"),
    "Data": ("data", "target", "split", "synthetic", "rows", "standardize", "scale", "reshape", "classes"),
    "Tables": ("features", "drop", "header", "decimal", "encoding", "sheet"),
    "Model and loss": ("loss", "reduction", "layers", "architecture"),
    "Plain weight files": ("activations", "weights", "layout"),
}


class WithExamples(click.Command):
    """Its epilog holds example commands, one a line, which must not be rewrapped."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write_text(f"\b\n{self.epilog}")


class Command(WithExamples):
    """Lists its own options first, and the shared ones under headings."""

    def invoke(self, ctx: click.Context) -> Any:
        from hesscli.cli.output import require_safe_outputs  # `hesscli --help` starts sooner without it

        require_safe_outputs(ctx)  # before anything is loaded
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        records = {
            _long_name(option): record for option in options if (record := option.get_help_record(ctx))
        }
        shared = {
            heading: [records.pop(name) for name in names if name in records]
            for heading, names in _HEADINGS.items()
        }
        for heading, rows in {"Options": list(records.values()), **shared}.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _long_name(option: click.Option) -> str:
    return max(option.opts, key=len).removeprefix("--")


def examples(*commands: str) -> str:
    return "\n".join(commands)
