"""A document as text for a terminal, a pipe or a log, laid out by rich."""

from collections.abc import Iterator
from typing import TextIO

from rich import box
from rich import table as rich_table
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.panel import Panel
from rich.segment import Segment, Segments
from rich.text import Text

from hesscli.report.document import BlockGrid, Document, Facts, Listing, Note, Part, Section, Table
from hesscli.report.figures import Bars, HeatMap, Plot
from hesscli.report.terminal.grid import grid_lines
from hesscli.report.terminal.pen import STYLES, Pen
from hesscli.report.terminal.plots import plot_lines
from hesscli.report.terminal.tables import table_panels
from hesscli.text import Verdict

WIDTH = 80
_NARROWEST = 60
_INDENT = 2
_NAME_WIDTH = 13  # of a fact, so that values line up from section to section


def render_for(stream: TextIO, document: Document, plain: bool = False) -> str:
    """Return the text for `stream`, in characters and (unless `plain`) colours that it can show."""
    console = Console(file=stream, force_jupyter=False)
    if plain or console.no_color:
        console = Console(file=stream, force_jupyter=False, color_system=None)  # no bold or dim either
    console.width = max(_NARROWEST, min(console.width, WIDTH)) if console.is_terminal else WIDTH
    pen = Pen(console.width - _INDENT, console.encoding)
    with console.capture() as captured:
        console.print(Text.assemble((f"hesscli {document.command} ", "bold"), pen.text(document.subject)))
        for section in document.sections:
            _print_section(console, pen, section)
        if document.verdict:
            console.print()
            console.print(_verdict_panel(pen, document.verdict))
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _print_section(console: Console, pen: Pen, section: Section) -> None:
    parts = [part for part in section.parts if _is_for_terminal(part)]
    if not parts:
        return
    title = pen.text(section.title, "bold cyan")
    rule = pen.glyphs.rule * (console.width - title.cell_len - 1)
    console.print()
    console.print(Text.assemble(title, " ", (rule, "dim"), overflow="fold"))
    for index, part in enumerate(parts):
        if index:
            console.print()
        if isinstance(part, Listing):
            console.print(
                Segments(Segment(f"{'':{_INDENT}}{pen.safe(line)}\n") for line in part.lines), crop=False
            )
        else:
            console.print(Padding(Group(*_renderables(pen, part)), (0, 0, 0, _INDENT), expand=False))


def _is_for_terminal(part: Part) -> bool:
    return part.in_terminal if isinstance(part, Plot) else not isinstance(part, Bars | HeatMap)


def _renderables(pen: Pen, part: Part) -> Iterator[RenderableType]:
    match part:
        case Note():
            yield pen.text(part)
        case Facts():
            yield _facts(pen, part)
        case Table():
            yield from table_panels(pen, part)
        case BlockGrid():
            yield from grid_lines(pen, part)
        case Plot():
            yield from plot_lines(pen, part)
        case Verdict():
            yield _verdict(pen, part)
    if isinstance(part, Table | BlockGrid | Plot) and part.caption:
        yield pen.text(part.caption, "dim")


def _facts(pen: Pen, facts: Facts) -> rich_table.Table:
    grid = rich_table.Table.grid(padding=(0, 2))
    grid.add_column(min_width=_NAME_WIDTH, max_width=pen.width // 3)
    grid.add_column()
    for name, value in facts.rows:
        grid.add_row(pen.text(name, "dim"), pen.text(value))
    return grid


def _verdict(pen: Pen, verdict: Verdict) -> Text:
    headline = pen.text(Note(verdict.headline, verdict.tone), "bold")
    return Text.assemble(headline, ". " if verdict.detail else "", pen.text(verdict.detail), overflow="fold")


def _verdict_panel(pen: Pen, verdict: Verdict) -> Panel:
    style = STYLES[verdict.tone] or "none"
    return Panel(_verdict(pen, verdict), box.ROUNDED, title="Verdict", title_align="left", border_style=style)
