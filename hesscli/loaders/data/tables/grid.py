"""From a grid of text, as CSV files and worksheets are, to a table."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions, split_list
from hesscli.loaders.data.rows import BLOCK_VALUES, quoted
from hesscli.loaders.data.tables.heading import find_heading
from hesscli.loaders.data.tables.table import SAMPLE_ROWS, Batch, Table, tidy

Record = tuple[int, Sequence[str]]  # a row's number from 1, and its cells
_MIN_SAMPLED = 30


@dataclass(eq=False)
class Grid:
    path: Path
    records: Callable[[], Iterator[Record]]  # from the top, each time
    separator: str | None = None

    def filled(self) -> Iterator[Record]:
        return (record for record in self.records() if any(map(tidy, record[1])))

    def top(self) -> list[Record]:
        """Enough rows to see the table's form; fewer where they are very long."""
        top: list[Record] = []
        cells = 0
        for record in islice(self.filled(), SAMPLE_ROWS):
            top.append(record)
            cells += len(record[1])
            if cells > BLOCK_VALUES // 4 and len(top) >= _MIN_SAMPLED:
                break
        return top

    def batches(self, start: int, width: int) -> Iterator[Batch]:
        """The rows that are not blank, but for the first `start`."""
        rows = self.even_rows(start, width)
        while some := list(islice(rows, max(BLOCK_VALUES // width, 16))):
            yield [_as_arrow(cells) for cells in zip(*some, strict=True)]

    def even_rows(self, start: int, width: int) -> Iterator[Sequence[str]]:
        for number, cells in islice(self.filled(), start, None):
            if len(cells) != width:
                raise InputError(
                    f"row {number} of {self.path} is {len(cells)} wide, and the others have {width} cells:"
                    f" {quoted((self.separator or ' ').join(cells))}"
                )
            yield cells


def table_in(grid: Grid, most_rows: int, options: DataOptions) -> Table:
    top = grid.top()
    if not top:
        raise InputError(f"{grid.path} is empty")
    width = Counter(len(cells) for _, cells in reversed(top[len(top) // 2 :])).most_common(1)[0][0]
    rows = [[*map(tidy, cells[:width]), *[""] * (width - len(cells))] for _, cells in top]
    words = (*options.target, *options.features, *options.drop)
    heading = find_heading(rows, grid.path, options.header, [*words, *split_list(words)])
    body = rows[heading.start :]
    if not body:
        raise InputError(f"{grid.path} has no rows of data")
    header = [""] * width if heading.header is None else rows[heading.header]
    kept = [column for column in range(width) if header[column] or any(row[column] for row in body)]
    if heading.header is not None:
        _require_matching_header(grid.path, top[heading.header], kept[-1] + 1, width)
    titles = heading.start if heading.header is None else heading.header
    notes = []
    if titles:
        notes.append(f"The table in {grid.path.name} starts at row {top[titles][0]}, below its title.")
    return Table(
        grid.path,
        tuple(_name(header[column], place, heading.header is not None) for place, column in enumerate(kept)),
        heading.header is not None,
        tuple([row[column] for row in body] for column in kept),
        lambda: ([batch[column] for column in kept] for batch in grid.batches(heading.start, width)),
        most_rows,
        lambda row: next(islice(grid.filled(), heading.start + row, None), (0, ()))[0],
        tuple(notes),
        grid.separator,
    )


def _as_arrow(cells: Sequence[str]) -> pa.Array:
    """`pa.array` would import pandas wherever that is installed, which takes longer than a whole run."""
    encoded = [cell.encode(errors="replace") for cell in cells]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(cells), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def _require_matching_header(path: Path, header: Record, used: int, width: int) -> None:
    """Otherwise the names could belong to other columns, as when R leaves out that of its row names."""
    number, cells = header
    if len(cells) < used or any(map(tidy, cells[width:])):
        raise InputError(
            f"the header of {path}, row {number}, has {len(cells)} names, and its rows have {width} cells"
        )


def _name(cell: str, place: int, headed: bool) -> str:
    if not headed:
        return str(place + 1)
    name = cell.removeprefix("# ") if place == 0 else cell  # `np.savetxt` writes its header as a comment
    return name or f"Unnamed: {place}"  # as pandas calls it
