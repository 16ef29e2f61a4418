"""What the terminal can show: its width, characters and colours."""

from typing import NamedTuple

from rich.text import Text

from hesscli.report.document import Cell, as_note
from hesscli.text import Tone, printable

STYLES: dict[Tone, str] = {"plain": "", "muted": "dim", "good": "green", "warn": "yellow", "bad": "red"}


class Glyphs(NamedTuple):
    rule: str
    shades: str  # from light to dark
    markers: str  # one for each series
    fills: str  # a cell filled from below, from empty to full
    dot: str
    y_axis: str  # plain, then with a tick
    x_axis: str  # plain, with a tick, and the corner


UNICODE = Glyphs("─", "·░▒▓█", "●x○+◆*", " ▁▂▃▄▅▆▇█", "·", "│┤", "─┬└")
ASCII = Glyphs("-", ".:+*#", "*xo+#@", " .:#", ".", "|+", "-++")


class Pen(NamedTuple):
    width: int
    encoding: str

    @property
    def glyphs(self) -> Glyphs:
        return UNICODE if self.encoding.startswith("utf") else ASCII

    def safe(self, text: str) -> str:
        """Return the text escaped for the terminal. Doing so before the layout keeps columns aligned."""
        return printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def text(self, cell: Cell, style: str = "") -> Text:
        """Return the cell as `Text`, which is never searched for markup."""
        note = as_note(cell)
        return Text(self.safe(note.text), f"{STYLES[note.tone]} {style}".strip(), overflow="fold")
