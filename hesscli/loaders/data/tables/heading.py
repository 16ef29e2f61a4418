"""Tells titles, the header and the first row of data apart, from the top of a grid of text.

A row that holds numbers where the data do is never passed over: it is data, or the reader says why not.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from hesscli.errors import InputError
from hesscli.loaders.data.labels import MISSING
from hesscli.loaders.data.rows import listed

Cells = Sequence[str]

_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*(e[-+]?\d+)?|[-+]?inf(inity)?|true|false", re.IGNORECASE)


@dataclass(frozen=True)
class Heading:
    header: int | None  # places among the rows that were given
    start: int


def is_numeric(cell: str) -> bool:
    """In any country's spelling."""
    return _NUMBER.fullmatch(cell) is not None


def find_heading(
    rows: Sequence[Cells], path: Path, stated: bool | None, mentioned: Collection[str]
) -> Heading:
    """`rows` are tidy, of one length and not blank. `mentioned` are the columns that flags name."""
    body = rows[len(rows) // 2 :]
    columns = [[row[column] for row in body] for column in range(len(rows[0]))]
    filled = [index for index, cells in enumerate(columns) if 2 * sum(map(bool, cells)) >= len(body)]
    numeric = [index for index in filled if 2 * sum(map(is_numeric, columns[index])) >= len(body)]

    def numbers_in(row: Cells) -> int:
        return sum(is_numeric(row[c]) or (bool(row[c]) and row[c].lower() in MISSING) for c in numeric)

    if numeric:
        first = next(
            i for i, row in enumerate([*rows, None]) if row is None or 2 * numbers_in(row) >= len(numeric)
        )
    else:  # only class names, which recur where a header does not
        first = int(len(rows) > 1 and not any(rows[0][c] == row[c] for row in rows[1:] for c in filled))
    header = _named_row(rows[: first + 1], mentioned)
    if header is None:
        header = _fullest_row(rows[:first], filled, numeric)
    if header is None:
        start = next((i for i, row in enumerate(rows[:first]) if _begins_like_data(row, numeric)), first)
        if stated or (stated is None and start < len(rows) and _counts_columns(rows[start], numeric, path)):
            header = start
    if header is None:
        return Heading(None, start)
    return Heading(None, header) if stated is False else Heading(header, header + 1)


def _named_row(rows: Sequence[Cells], mentioned: Collection[str]) -> int | None:
    """The fullest row that holds a column's name, since a title might hold it too."""
    wanted = {name.casefold() for name in mentioned if name and not is_numeric(name)}
    holding = [index for index, row in enumerate(rows) if not wanted.isdisjoint(map(str.casefold, row))]
    return max(holding, key=lambda index: sum(map(bool, rows[index])), default=None)


def _fullest_row(above: Sequence[Cells], filled: Sequence[int], numeric: Sequence[int]) -> int | None:
    """The first row of text across the whole table, or else the last across most of it."""
    words = [index for index, row in enumerate(above) if not _begins_like_data(row, numeric)]
    counts = {index: sum(bool(above[index][column]) for column in filled) for index in words}
    whole = [index for index in words if counts[index] == len(filled)]
    most = [
        i for i in words if 2 * counts[i] > len(filled) or (counts[i] + 1 == len(filled) and not above[i][0])
    ]
    return whole[0] if whole else most[-1] if most else None


def _begins_like_data(row: Cells, numeric: Sequence[int]) -> bool:
    """A damaged row of data, unlike a title or a line such as "Rows: 150", has no word before its numbers."""
    cells = [row[column] for column in numeric if row[column]]
    return is_numeric(cells[0]) if cells else bool(numeric) and not row[0] and any(row[numeric[0] :])


def _counts_columns(row: Cells, numeric: Sequence[int], path: Path) -> bool:
    """Whether this is the header 0, 1, 2, ... that pandas writes for columns without names."""
    cells = [row[column] for column in numeric if is_numeric(row[column])]
    if len(cells) < 2 or not any(cells == [str(first + i) for i in range(len(cells))] for first in (0, 1)):
        return False
    if len(cells) < len(numeric):
        return True
    raise InputError(
        f"the first row of {path} ({listed(filter(None, row), 6)}) could be column names or data;"
        " say which with --header or --no-header"
    )
