"""What a report says, apart from where it is shown.

Every string is plain text, to be shown as it is: the renderers do the escaping.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.report.figures import Figure
from hesscli.text import Tone, Verdict


class Note(NamedTuple):
    """A paragraph, or a table's cell that has a tone. Colour must never be all that carries the meaning."""

    text: str
    tone: Tone = "plain"


Cell = str | Note
Fact = tuple[str, Cell]


class Facts(NamedTuple):
    """Names beside their values. An empty name continues the row above."""

    rows: Sequence[Fact]


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    text_columns: Sequence[int] = (0,)  # these may wrap; the others hold numbers, aligned right


class BlockGrid(NamedTuple):
    """A magnitude for each pair of tensors: as numbers where they fit, and as shades otherwise."""

    labels: Sequence[str]
    sizes: Sequence[int]
    values: Array  # (tensors, tensors), symmetric and not negative; NaN for one that is left out
    caption: str = ""

    @property
    def as_numbers(self) -> bool:
        return len(self.labels) <= 12

    @property
    def largest(self) -> float:
        return float(np.nanmax(self.values))


class Listing(NamedTuple):
    """Lines that are never wrapped, such as a command to paste."""

    lines: Sequence[str]


Part = Note | Facts | Table | BlockGrid | Listing | Verdict | Figure


class Section(NamedTuple):
    title: str
    parts: Sequence[Part]


class Document(NamedTuple):
    command: str
    subject: str  # what was analysed, usually a path
    sections: Sequence[Section]
    verdict: Verdict | None = None  # at the end in a terminal, and at the top of a page


def as_note(cell: Cell) -> Note:
    return cell if isinstance(cell, Note) else Note(cell)


def named(name: str, cells: Iterable[Cell]) -> list[Fact]:
    """Return one fact that runs over several rows."""
    return [("" if index else name, cell) for index, cell in enumerate(cells)]
