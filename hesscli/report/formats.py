"""Any command's result as a dict, a line, plain text or a notebook's output.

Each JSON key is named where it is written. No record is dumped whole, so renaming a field changes no key.
"""

import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from math import isfinite
from pathlib import PurePath
from typing import Any

import numpy as np

from hesscli.api.result import Result
from hesscli.report.figures import Figure
from hesscli.text import printable, shortened

SCHEMA = 1

# Each takes up to half a second, and a notebook draws them on every display. One model's report has fewer.
_MAX_NOTEBOOK_FIGURES = 16
# The frame keeps the page's styles and the notebook's apart.
_FRAME = '<iframe sandbox srcdoc="{}" style="width:100%; height:40rem; border:0; resize:vertical"></iframe>'


def as_dict(result: Result) -> dict[str, Any]:
    return {"schema": SCHEMA, "command": result.command, **plain(_report(result).json_keys(result))}


def as_line(result: Result) -> str:
    document = _report(result).document(result)
    headline = f": {document.verdict.headline}" if document.verdict else ""
    return printable(f"<{type(result).__name__} of {shortened(document.subject, 60)}{headline}>")


def as_text(result: Result) -> str:
    """Return the terminal's report without colour, in characters that `print` can write."""
    from hesscli.report.terminal import render_for

    return render_for(sys.stdout, _report(result).document(result), plain=True).rstrip("\n")


def for_notebook(result: Result) -> dict[str, str]:
    """Return the report by MIME type: as text, and as the page if that can be drawn, and quickly."""
    bundle, document = {"text/plain": as_text(result)}, _report(result).document(result)
    figures = sum(isinstance(part, Figure) for section in document.sections for part in section.parts)
    if figures <= _MAX_NOTEBOOK_FIGURES:
        with suppress(ModuleNotFoundError):  # the `report` extra
            from html import escape

            from hesscli.report.page import render_page

            bundle["text/html"] = _FRAME.format(escape(render_page(document)))
    return bundle


def _report(result: Result) -> Any:
    return import_module(f"hesscli.report.{result.command}")


def pick(record: object, names: str) -> dict[str, Any]:
    """Return the attributes with these names, which spaces separate, as keys of the same names."""
    return {name: getattr(record, name) for name in names.split()}


def plain(value: Any) -> Any:
    """Return what every JSON parser reads: a number that is not finite becomes None."""
    match value:
        case np.ndarray() | np.generic():
            return plain(value.tolist())
        case float():
            return value if isfinite(value) else None
        case None | int() | str():
            return value
        case PurePath():
            return str(value)
        case Mapping():
            return {key: plain(item) for key, item in value.items()}
        case list() | tuple() if not hasattr(value, "_fields"):
            return [plain(item) for item in value]
    raise TypeError(f"the JSON keys of a {type(value).__name__} must be named")
