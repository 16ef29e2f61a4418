"""Numbers, names and verdicts as text, for the sentences in results and for reports."""

from collections.abc import Sequence
from math import isfinite, isnan
from typing import Literal, NamedTuple

MISSING = "-"

Tone = Literal["plain", "muted", "good", "warn", "bad"]


class Verdict(NamedTuple):
    headline: str  # a word or a few
    detail: str = ""  # whole sentences
    tone: Tone = "plain"


def printable(text: str) -> str:
    """Return the text with control and other invisible characters spelt out, so none can act on a screen."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def number(value: float | None, digits: int = 4) -> str:
    """Return the value to significant digits: 0.1244, 1234, 3.2e-7."""
    if value is None or isnan(value):
        return MISSING
    rounded = float(f"{value:.{digits}g}") + 0.0  # adding 0 turns -0 into 0
    if not isfinite(rounded) or rounded == 0 or 1e-3 <= abs(rounded) < 1e5:
        return f"{rounded:.15g}"
    mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    return f"{float(mantissa):.15g}e{int(exponent)}"


def percent(share: float) -> str:
    """Return the share to three significant digits, such as 0.0312%."""
    return f"{number(100 * share, 3)}%"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{number(seconds, 3)} s"
    return f"{number(seconds * 1e3, 3 if seconds >= 0.01 else 2)} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dimensions(shape: Sequence[int | None]) -> str:
    return " x ".join("any" if size is None else str(size) for size in shape) or "scalar"


def shortened(name: str, width: int) -> str:
    """Return `width` characters, mostly of the end, where labels like `attention_7/query/kernel` differ."""
    if len(name) <= width:
        return name
    head = (width - 2) // 4
    return f"{name[:head]}..{name[len(name) - (width - 2 - head) :]}"
