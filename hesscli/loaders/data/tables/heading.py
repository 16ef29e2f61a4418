"""Tells titles, the header and the first row of data apart, from the top of a grid of text.

A row that holds numbers where the data do is never passed over: it is data, or the reader says why not.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from hesscli.errors import InputError
from hesscli.loaders.data.labels import MISSING
from hesscli.loaders.data.rows import listed

Cells = Sequence[str]

_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*(e[-+]?\d+)?|[-+]?inf(inity)?|true|false", re.IGNORECASE)


class Heading(NamedTuple):
    header: int | None  # places among the rows that were given
    start: int


def is_numeric(cell: str) -> bool:
    """In any country's spelling."""
    return _NUMBER.fullmatch(cell) is not None


def find_heading(
    rows: Sequence[Cells], path: Path, stated: bool | None, mentioned: Collection[str]
) -> Heading:
    """`rows` are tidy, of one length and not blank. `mentioned` are the columns that flags name."""
    form = _Form.of(rows)
    first = _first_sound_row(rows, form)
    start = next((index for index, row in enumerate(rows[:first]) if form.resembles(row)), first)
    header = _named_row(rows[: first + 1], mentioned)
    if header is None:
        header = _fullest_row(rows[:first], form)
    if header is None and start < len(rows):
        numbered = stated is None and _counts_columns(rows[start], form, path)
        header = start if stated or numbered else None
    if header is None:
        return Heading(None, start)
    return Heading(None, header) if stated is False else Heading(header, header + 1)


class _Form(NamedTuple):
    """What rows of data look like, by column."""

    filled: list[int]
    numeric: list[int]
    labels: dict[int, set[str]]  # the words that recur in the other columns

    @classmethod
    def of(cls, rows: Sequence[Cells]) -> "_Form":
        body = rows[len(rows) // 2 :]  # surely below any titles
        columns = list(zip(*body, strict=True))
        filled = [index for index, cells in enumerate(columns) if 2 * sum(map(bool, cells)) >= len(body)]
        numeric = [index for index in filled if 2 * sum(map(is_numeric, columns[index])) >= len(body)]
        labels = {
            index: {word for word, count in Counter(row[index] for row in rows).items() if word and count > 2}
            for index in set(filled) - set(numeric)
        }
        return cls(filled, numeric, labels)

    def fits(self, row: Cells) -> bool:
        cells = [row[column] for column in self.numeric if row[column]]
        return 2 * sum(is_numeric(cell) or cell.lower() in MISSING for cell in cells) >= len(self.numeric)

    def resembles(self, row: Cells) -> bool:
        """A damaged row of data has its label, or a number first, unlike a line such as "Rows: 150"."""
        cells = [row[column] for column in self.numeric if row[column]]
        ending = next(filter(None, reversed(row)), "")  # in a row that is too short, the label moves left
        last = max(self.filled, default=0)
        if any((ending if column == last else row[column]) in words for column, words in self.labels.items()):
            return True
        if cells:
            return is_numeric(cells[0])
        return bool(self.numeric and self.labels) and not row[0] and all(row[c] for c in self.labels)


def _first_sound_row(rows: Sequence[Cells], form: _Form) -> int:
    if form.numeric:
        return next((index for index, row in enumerate(rows) if form.fits(row)), len(rows))
    recurs = any(rows[0][column] == row[column] for row in rows[1:] for column in form.filled)
    return int(len(rows) > 1 and not recurs)  # only class names, which recur where a header does not


def _named_row(rows: Sequence[Cells], mentioned: Collection[str]) -> int | None:
    """The fullest row that holds a column's name, since a title might hold it too."""
    wanted = {name.casefold() for name in mentioned if name and not is_numeric(name)}
    holding = [index for index, row in enumerate(rows) if not wanted.isdisjoint(map(str.casefold, row))]
    return max(holding, key=lambda index: sum(map(bool, rows[index])), default=None)


def _fullest_row(above: Sequence[Cells], form: _Form) -> int | None:
    """The first row of words across the whole table, or else the last across most of it."""
    width = len(form.filled)
    counts = {
        index: sum(bool(row[column]) for column in form.filled)
        for index, row in enumerate(above)
        if not form.resembles(row)
    }
    whole = [index for index, count in counts.items() if count == width]
    most = [i for i, count in counts.items() if 2 * count > width or (count + 1 == width and not above[i][0])]
    return whole[0] if whole else most[-1] if most else None


def _counts_columns(row: Cells, form: _Form, path: Path) -> bool:
    """Whether this is the header 0, 1, 2, ... that pandas writes for columns without names."""
    cells = list(filter(is_numeric, row))
    counts = any(cells == [str(first + index) for index in range(len(cells))] for first in (0, 1))
    if not counts or (len(cells) < 2 and [*row[:2]] != ["", "0"]):
        return False
    numbers = [column for column, cell in enumerate(row) if is_numeric(cell)]
    if numbers != form.numeric and all(row[column] for column in form.filled[1:]):
        return True
    raise InputError(
        f"the first row of {path} ({listed(filter(None, row), 6)}) could be column names or data;"
        " say which with --header or --no-header"
    )
