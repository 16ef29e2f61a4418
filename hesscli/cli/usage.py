"""The layout of help text."""

import click

# The options for loading are the same in every command, and would bury its own.
_HEADINGS = {
    "Data": ("data", "target", "split", "synthetic", "rows", "standardize", "scale", "reshape", "classes"),
    "Tables": ("features", "drop", "header", "decimal", "encoding", "sheet"),
    "Model and loss": ("loss", "reduction", "layers", "architecture"),
    "Plain weight files": ("activations", "weights", "layout"),
}


class Command(click.Command):
    """Lists its own options first, and the shared ones under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        records = {option.name: record for option in options if (record := option.get_help_record(ctx))}
        shared = {
            heading: [records.pop(name) for name in names if name in records]
            for heading, names in _HEADINGS.items()
        }
        for heading, rows in {"Options": list(records.values()), **shared}.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def examples(*commands: str) -> str:
    """A command's epilog. The backspace stops click from rewrapping the lines."""
    return "\n  ".join(["\b\nExamples:", *commands])
