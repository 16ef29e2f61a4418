"""Runs a command's work between the checks on its output files and the printing of its result."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import click

from hesscli.api.outputs import require_replaceable, result_of
from hesscli.cli.options import OutputPath
from hesscli.errors import InputError
from hesscli.files import atomic_output
from hesscli.report import strict_json
from hesscli.report.document import Document

Result = TypeVar("Result")
Reported = TypeVar("Reported", contravariant=True)


class Report(Protocol[Reported]):
    """A command's module in `hesscli.report`."""

    def document(self, result: Reported, /) -> Document: ...

    def json_keys(self, result: Reported, /) -> Mapping[str, Any]: ...


def present(
    work: Callable[[], Result],
    report: Report[Result],
    *,
    inputs: Iterable[str | Path],
    as_json: bool,
    html: Path | None = None,
) -> Result:
    """Do the work and show its result, unless an output is unsafe. `inputs` are the files that it reads."""
    context = click.get_current_context()
    require_safe_outputs(context, inputs)
    result = work()
    if as_json:
        print(strict_json.render(context.info_name or "", report.json_keys(result)), flush=True)
    if html or not as_json:
        document = report.document(result)
        if not as_json:
            from hesscli.report.terminal import render_for

            print(render_for(sys.stdout, document), end="", flush=True)
        if html:
            from hesscli.report.page import render_page

            page = render_page(document)
            with atomic_output(html) as temporary:
                temporary.write_text(page, encoding="utf-8")
    return result


def require_safe_outputs(context: click.Context, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse an output that would replace another output, one of `inputs`, a named input or a user's file."""
    inputs, outputs = list(inputs), {}
    for option in context.command.params:
        if value := context.params.get(option.name or ""):
            if isinstance(option.type, OutputPath):
                outputs[option.opts[0]] = value, option.type.kind or result_of(context.command.name or "")
            elif isinstance(option.type, click.Path):
                inputs += value if isinstance(value, tuple) else [value]
    taken: dict[Path, str] = {}
    for flag, (path, kind) in outputs.items():
        if (other := taken.setdefault(path.resolve(), flag)) != flag:
            raise InputError(f"{other} and {flag} both name {path}")
        require_replaceable(path, kind, inputs, context.params["force"])
