"""The grid of blocks, in as many panels of columns as the width demands."""

from collections.abc import Iterator

import numpy as np
from rich.cells import cell_len
from rich.text import Text

from hesscli.report.document import BlockGrid
from hesscli.report.terminal.pen import Pen
from hesscli.text import number, shortened

_LEFT_OUT = "?"
_NUMBER_WIDTH, _BESIDE_A_LABEL = 9, 10  # typical widths, by which labels get their room


def grid_lines(pen: Pen, grid: BlockGrid) -> Iterator[Text]:
    """Yield the lines. Later panels leave out the rows that an earlier one shows in mirror image."""
    count, as_numbers = len(grid.labels), grid.as_numbers
    spare = pen.width - _BESIDE_A_LABEL - count * (_NUMBER_WIDTH if as_numbers else 2)
    stubs = _row_stubs(pen, grid, max(spare, pen.width // 3))
    room = pen.width - cell_len(stubs[0]) - 1
    cells = _numbers(grid) if as_numbers else _shades(pen, grid, 2 if 2 * count <= room else 1)
    cell_width = len(cells[0][0])
    per_panel = room // cell_width if as_numbers or count * cell_width <= room else room // 5 * 5
    for first in range(0, count, per_panel):
        columns = range(first, min(first + per_panel, count))
        if first:
            yield Text()
        yield Text(f"{stubs[0]} {_ruler(columns, cell_width, 1 if as_numbers else 5)}", "bold")
        for row in range(first, count):
            yield Text.assemble(stubs[row + 1], " ", *(cells[row][column] for column in columns))
    if not as_numbers:
        yield Text(_key(pen, grid), "dim")


def _row_stubs(pen: Pen, grid: BlockGrid, longest: int) -> list[str]:
    """Return the heading, then each row's number, label and size."""
    numbers = ["", *map(str, range(1, len(grid.labels) + 1))]
    labels = ["", *(_fitted(pen.safe(label), longest) for label in grid.labels)]
    sizes = ["Size", *(f"{size:,}" for size in grid.sizes)]
    label_width, size_width = max(map(cell_len, labels)), max(map(len, sizes))
    return [
        f"{index:>{len(numbers[-1])}} {label}{' ' * (label_width - cell_len(label))} {size:>{size_width}}"
        for index, label, size in zip(numbers, labels, sizes, strict=True)
    ]


def _fitted(label: str, cells: int) -> str:
    """Return the label within so many cells. A character may take two."""
    return next(text for width in range(cells, 0, -1) if cell_len(text := shortened(label, width)) <= cells)


def _ruler(columns: range, cell_width: int, every: int) -> str:
    """Return the columns' numbers, each ending above its column."""
    return "".join(f"{column + 1:>{every * cell_width}}" for column in columns[every - 1 :: every])


def _numbers(grid: BlockGrid) -> list[list[Text]]:
    texts = [[number(value, 3) for value in row] for row in grid.values.tolist()]
    width = 2 + max(len(text) for row in texts for text in row)
    return [
        [Text(text.rjust(width), "bold" if row == column else "") for column, text in enumerate(line)]
        for row, line in enumerate(texts)
    ]


def _shades(pen: Pen, grid: BlockGrid, width: int) -> list[list[Text]]:
    shades = [Text(shade * width) for shade in f" {pen.glyphs.shades}{_LEFT_OUT}"]
    levels = np.where(np.isnan(grid.values), -1, np.searchsorted([0, *_shade_floors(pen, grid)], grid.values))
    return [[shades[level] for level in row] for row in levels]


def _shade_floors(pen: Pen, grid: BlockGrid) -> list[float]:
    """Return a power of ten for each shade but the lightest, ascending over all but the smallest values."""
    decades = np.log10(grid.values[np.isfinite(grid.values) & (grid.values > 0)])
    low, high = np.quantile(decades, [0.1, 1]) if decades.size else (0, 0)
    count = len(pen.glyphs.shades) - 1
    step = max(1, round((high - low) / (count + 1)))
    return [10 ** (np.ceil(high) - step * level) for level in range(count, 0, -1)]


def _key(pen: Pen, grid: BlockGrid) -> str:
    floors = zip(pen.glyphs.shades, [0, *_shade_floors(pen, grid)], strict=True)
    keys = [*(f"{shade} > {number(floor)}" for shade, floor in reversed(list(floors))), "blank: 0"]
    return "   ".join([*keys, f"{_LEFT_OUT} left out"] if np.isnan(grid.values).any() else keys)
