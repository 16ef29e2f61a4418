"""Arguments and options that several commands share, each declared once."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import click

from hesscli.api.outputs import PAGE
from hesscli.errors import InputError
from hesscli.files import require_writable

Function = TypeVar("Function", bound=Callable[..., Any])


class OutputPath(click.Path):
    """The type of every option that names a file to write, which is tried as soon as it is parsed."""

    def __init__(self, kind: str | None = None) -> None:
        super().__init__(path_type=Path, readable=False)
        self.name = "file"
        self.kind = kind  # of report; None for the command's own result

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not (ctx and ctx.resilient_parsing):
            require_writable(value)
        return super().convert(value, param, ctx)


def _require_report_extra(
    context: click.Context, parameter: click.Parameter, page: Path | None
) -> Path | None:
    if page and not all(map(find_spec, ("jinja2", "matplotlib"))):
        raise InputError("--html needs Matplotlib and Jinja2: pip install 'hesscli[report]'")
    return page


model_argument = click.argument("model", type=click.Path(path_type=Path, readable=False))

scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Sum over the rows on the Dask cluster at this address."
)


def save_option(help: str) -> Callable[[Function], Function]:
    return click.option("--save", type=OutputPath(), help=help)


force_option = click.option(
    "--force", is_flag=True, help="Let an output replace a file that this command did not write."
)

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object instead of the report."
)

html_option = click.option(
    "--html",
    type=OutputPath(PAGE),
    callback=_require_report_extra,
    help="Also write the report as one page with figures.",
)
