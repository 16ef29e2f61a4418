"""A table in as many panels of columns as the width demands, so that no figure is broken over lines."""

from collections.abc import Iterator

from rich import table as rich_table
from rich.console import RenderableType
from rich.text import Text

from hesscli.report.document import Table
from hesscli.report.terminal.pen import Pen

_GAP = 2  # between columns


def table_panels(pen: Pen, table: Table) -> Iterator[RenderableType]:
    """Yield the panels, with blank lines between. Each repeats the columns that name a row."""
    columns = [
        [pen.text(heading, "bold"), *(pen.text(row[index]) for row in table.rows)]
        for index, heading in enumerate(table.headings)
    ]
    least = [_least_width(pen, cells, index in table.text_columns) for index, cells in enumerate(columns)]
    keys = [0, 1] if min(table.text_columns, default=0) == 1 else [0]  # a row's number, and then its name
    panels = [keys.copy()]
    for index in range(len(keys), len(columns)):
        if panels[-1] != keys and _span([least[each] for each in (*panels[-1], index)]) > pen.width:
            panels.append(keys.copy())
        panels[-1].append(index)
    for place, panel in enumerate(panels):
        widths = {index: max(1, *(cell.cell_len for cell in columns[index])) for index in panel}
        for _ in range(_span([*widths.values()]) - pen.width):  # the widest that can wrap gives way
            widths[max(panel, key=lambda index: (widths[index] > least[index], widths[index]))] -= 1
        grid = rich_table.Table.grid(padding=(0, _GAP, 0, 0))
        grid.show_header = True
        for index, width in widths.items():
            is_text = index in table.text_columns
            grid.add_column(columns[index][0], justify="left" if is_text else "right", max_width=width)
        for row in zip(*(columns[index][1:] for index in panel), strict=True):
            grid.add_row(*row)
        if place:
            yield Text()
        yield grid


def _least_width(pen: Pen, cells: list[Text], is_text: bool) -> int:
    """Return the width that keeps each figure whole, and each word but a very long name."""
    longest_word = max(word.cell_len for cell in cells for word in cell.split(" "))
    if is_text:
        return max(1, min(longest_word, 2 * pen.width // 5))
    return max([1, min(longest_word, pen.width // 4), *(cell.cell_len for cell in cells[1:])])


def _span(widths: list[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)
