"""A document as one HTML page that holds its own figures and runs no script. Jinja escapes every value."""

from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from hesscli.arrays import Array
from hesscli.report.document import Document, as_note
from hesscli.report.page.drawing import as_data_url
from hesscli.text import number, printable, shortened

_SHADED_DECADES = 4  # about what the eye tells apart in one hue


def render_page(document: Document) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_spell_out_controls,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "kind": lambda part: type(part).__name__,
        "as_note": as_note,
        "as_data_url": as_data_url,
        "number": number,
        "shades": _shades,
        "shortened": shortened,
    }
    return environment.get_template("page.html").render(document=document, shaded_decades=_SHADED_DECADES)


def _spell_out_controls(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _shades(values: Array) -> Array:
    """Return a shade for each value, from 0 to 1 over the top few decades."""
    with np.errstate(all="ignore"):
        decades = np.log10(values / values[np.isfinite(values)].max(initial=0))
    return np.nan_to_num(np.clip(1 + decades / _SHADED_DECADES, 0, 1)).round(2)
