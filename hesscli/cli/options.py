"""Arguments and options that several commands share, each declared once."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import click

from hesscli.errors import InputError
from hesscli.files import require_writable

Function = TypeVar("Function", bound=Callable[..., Any])

_NOT_REPORTS = {".h5", ".hdf5", ".keras", ".safetensors", ".npz", ".npy", ".csv", ".tsv", ".parquet", ".xlsx"}


class OutputPath(click.Path):
    """The type of every option that names a file to write, which is tried as soon as it is parsed."""

    def __init__(self) -> None:
        super().__init__(path_type=Path, readable=False)
        self.name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not (ctx and ctx.resilient_parsing):
            require_writable(value)
        return super().convert(value, param, ctx)


class ReportPath(OutputPath):
    """Taken for a flag, as in `--html epoch-*.keras`, the option would overwrite the first model."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if Path(value).suffix.lower() in _NOT_REPORTS:
            self.fail(f"it names the report to write, and {value} looks like a model or data", param, ctx)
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


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object instead of the report."
)

html_option = click.option(
    "--html",
    type=ReportPath(),
    callback=_require_report_extra,
    help="Also write the report as one page with figures.",
)
