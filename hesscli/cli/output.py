"""Runs a command's work between the checks on its output files and the printing of its result."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import click

from hesscli.cli.options import OutputPath
from hesscli.errors import InputError
from hesscli.files import atomic_output, require_writable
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
    """Do the work and show its result, unless an output would overwrite an input or another output."""
    context = click.get_current_context()
    _require_separate_outputs(context, list(inputs))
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


def _require_separate_outputs(context: click.Context, inputs: list[str | Path]) -> None:
    taken: dict[Path, str] = {}
    for option in context.command.params:
        if isinstance(option.type, OutputPath) and (path := context.params.get(option.name or "")):
            require_writable(path, inputs)
            other = taken.setdefault(path.resolve(), option.opts[0])
            if other != option.opts[0]:
                raise InputError(f"{other} and {option.opts[0]} both name {path}")
