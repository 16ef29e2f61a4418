"""What a report says, apart from where it is shown.

Every string is plain text, to be shown as it is: the renderers do the escaping.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from hesscli.arrays import Array
from hesscli.report.figures import Figure

Tone = Literal["plain", "muted", "good", "warn", "bad"]


class Note(NamedTuple):
    """A paragraph, or a table's cell that has a tone. Colour must never be all that carries the meaning."""

    text: str
    tone: Tone = "plain"


Cell = str | Note


class Facts(NamedTuple):
    """Names beside their values. An empty name continues the row above."""

    rows: Sequence[tuple[str, Cell]]


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    text_columns: Sequence[int] = (0,)  # these may wrap; the others hold numbers, aligned right


class BlockGrid(NamedTuple):
    """A magnitude for each pair of tensors: as numbers where they fit, and as shades otherwise."""

    labels: Sequence[str]
    sizes: Sequence[int]
    values: Array  # (tensors, tensors), symmetric and not negative
    caption: str = ""

    @property
    def as_numbers(self) -> bool:
        return len(self.labels) <= 12


class Listing(NamedTuple):
    """Lines that are never wrapped, such as a command to paste."""

    lines: Sequence[str]


class Verdict(NamedTuple):
    headline: str  # a word or a few
    detail: str = ""  # whole sentences
    tone: Tone = "plain"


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
