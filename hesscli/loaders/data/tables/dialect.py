"""Finds the separator, the titles, the header and the first row of data, from the top of a grid of text.

A row that holds numbers where the data do is never passed over: it is data, or the reader says why not.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions, split_list
from hesscli.loaders.data.rows import BLOCK_VALUES, MISSING, listed
from hesscli.loaders.data.tables.table import SAMPLE_ROWS, is_numeric, tidy
from hesscli.spelling import option

Cells = Sequence[str]
Record = tuple[int, Cells]  # a row that is not blank: its number from 1, and its cells

_SEPARATOR_ROWS = 40  # the last few of these lie below any titles


class StrayQuoteError(InputError):
    """The text is malformed with this separator. Another may still read it."""


class Dialect(NamedTuple):
    separator: str | None  # None: runs of spaces, or a worksheet's own cells
    width: int
    header: Cells | None
    sample: list[Cells]  # the first rows of data, tidy and of the table's width
    start: int  # how many records come before them
    first_line: int  # the number of the first of them
    notes: tuple[str, ...]


def find_dialect(path: Path, splits: Mapping[str | None, Iterator[Record]], options: DataOptions) -> Dialect:
    """Return how the table is written. `splits` has the file's records under each possible separator."""
    separator, top = _best_split(splits)
    if not top:
        raise InputError(f"{path} is empty")
    width = Counter(len(cells) for _, cells in reversed(top[len(top) // 2 :])).most_common(1)[0][0]
    rows: list[Cells] = [[*map(tidy, cells[:width]), *[""] * (width - len(cells))] for _, cells in top]
    first, headed = _first_row(rows, path, options)
    start = first + headed
    if start == len(rows):
        raise InputError(f"{path} has no rows of data")
    number, names = top[first]
    # Otherwise the names could belong to other columns, as when R leaves out that of its row names.
    if headed and (any(any(row[len(names) :]) for row in rows[start:]) or any(map(tidy, names[width:]))):
        raise InputError(
            f"the header of {path}, row {number}, has {len(names)} names, and its rows have {width} cells"
        )
    notes = (f"The table in {path.name} starts at row {number}, below its title.",) if first else ()
    header = rows[first] if headed else None
    return Dialect(separator, width, header, rows[start:], start, top[start][0], notes)


def _best_split(splits: Mapping[str | None, Iterator[Record]]) -> tuple[str | None, list[Record]]:
    """Return the likeliest separator, and enough of its records to show the table's form."""
    tops: dict[str | None, list[Record]] = {}
    faults: dict[str | None, StrayQuoteError] = {}
    for separator, records in splits.items():
        try:
            tops[separator] = list(islice(records, _SEPARATOR_ROWS))
        except StrayQuoteError as fault:
            tops[separator], faults[separator] = [], fault
    best = max(tops, key=lambda separator: _plausibility(tops[separator], separator))
    if best in faults:
        raise faults[best]
    width = max((len(cells) for _, cells in tops[best]), default=1)
    count = min(max(BLOCK_VALUES // 4 // width + 1, _SEPARATOR_ROWS), SAMPLE_ROWS)  # fewer if they are long
    return best, [*tops[best], *islice(splits[best], count - _SEPARATOR_ROWS)]


def _plausibility(top: Sequence[Record], separator: str | None) -> tuple[bool, float, int]:
    """Return whether the rows split evenly, then the share of cells that are numbers, then their count.

    Sentences split unevenly at their commas. Split at its own, 1,5;2,5 has numbers too, but a smaller share.
    """
    widths = Counter(len(row) for _, row in top[len(top) // 2 :])
    cells = [cell for _, row in top[len(top) // 2 :][-8:] for cell in map(tidy, row) if cell]
    share = sum(map(is_numeric, cells)) / max(len(cells), 1)
    has_separators = any(";" in cell or "|" in cell or cell.endswith(",") for cell in cells)
    if separator is None and (share <= 0.5 or has_separators):
        return False, -1.0, 0
    if 2 * widths[1] > widths.total():  # a single column, whatever marks some of its cells hold
        return False, 0.0, 0
    return len(widths) == 1, share, len(cells)


def _first_row(rows: Sequence[Cells], path: Path, options: DataOptions) -> tuple[int, bool]:
    """Return where the table starts among the rows, below any titles, and whether that row is a header."""
    form = _RowForm(rows)
    sound = _first_sound_row(rows, form)
    words = (*options.target, *options.features, *options.drop, *options.one_hot)
    header = _named_row(rows[: (sound if form.numeric else len(rows) // 2) + 1], [*words, *split_list(words)])
    if header is None:
        header = _fullest_row(rows[:sound], form)
    if header is not None:
        return header, options.header is not False
    start = next((index for index, row in enumerate(rows[:sound]) if form.resembles(row)), sound)
    if start == len(rows):
        return start, False
    return start, _counts_columns(rows[start], form, path) if options.header is None else options.header


class _RowForm:
    """What rows of data look like, by column."""

    def __init__(self, rows: Sequence[Cells]) -> None:
        body = rows[len(rows) // 2 :]  # surely below any titles
        columns = list(zip(*body, strict=True))
        self.filled = [index for index, cells in enumerate(columns) if 2 * sum(map(bool, cells)) >= len(body)]
        self.numeric = [i for i in self.filled if 2 * sum(map(is_numeric, columns[i])) >= len(body)]
        self.labels = {  # the words that recur in the other columns
            index: {word for word, count in Counter(row[index] for row in rows).items() if word and count > 2}
            for index in set(self.filled) - set(self.numeric)
        }

    def fits(self, row: Cells) -> bool:
        cells = [row[column] for column in self.numeric if row[column]]
        return 2 * sum(is_numeric(cell) or cell.lower() in MISSING for cell in cells) >= len(self.numeric)

    def resembles(self, row: Cells) -> bool:
        """Return whether it could be damaged data: with its label, or a number first, unlike "Rows: 150"."""
        cells = [row[column] for column in self.numeric if row[column]]
        ending = next(filter(None, reversed(row)), "")  # in a row that is too short, the label moves left
        last = max(self.filled, default=0)
        if any((ending if column == last else row[column]) in words for column, words in self.labels.items()):
            return True
        if cells:
            return is_numeric(cells[0])
        return bool(self.numeric and self.labels) and not row[0] and all(row[c] for c in self.labels)


def _first_sound_row(rows: Sequence[Cells], form: _RowForm) -> int:
    if form.numeric:
        return next((index for index, row in enumerate(rows) if form.fits(row)), len(rows))
    recurs = any(rows[0][column] == row[column] for row in rows[1:] for column in form.filled)
    return int(len(rows) > 1 and not recurs)  # only class names, which recur where a header does not


def _named_row(rows: Sequence[Cells], mentioned: Collection[str]) -> int | None:
    """Return the fullest row that holds a column's name, since a title might hold it too."""
    wanted = {name.casefold() for name in mentioned if name and not is_numeric(name)}
    holding = [index for index, row in enumerate(rows) if not wanted.isdisjoint(map(str.casefold, row))]
    return max(holding, key=lambda index: sum(map(bool, rows[index])), default=None)


def _fullest_row(above: Sequence[Cells], form: _RowForm) -> int | None:
    """Return the first row of words across the whole table, or else the last across most of it."""
    width = len(form.filled)
    counts = {
        index: sum(bool(row[column]) for column in form.filled)
        for index, row in enumerate(above)
        if not form.resembles(row)
    }
    whole = [index for index, count in counts.items() if count == width]
    most = [i for i, count in counts.items() if 2 * count > width or (count + 1 == width and not above[i][0])]
    return whole[0] if whole else most[-1] if most else None


def _counts_columns(row: Cells, form: _RowForm, path: Path) -> bool:
    """Return whether this is the header 0, 1, 2, ... that pandas writes for columns without names."""
    cells = list(filter(is_numeric, row))
    counts = any(cells == [str(first + index) for index in range(len(cells))] for first in (0, 1))
    if not counts or (len(cells) < 2 and [*row[:2]] != ["", "0"]):
        return False
    numbers = [column for column, cell in enumerate(row) if is_numeric(cell)]
    if numbers != form.numeric and all(row[column] for column in form.filled[1:]):
        return True
    raise InputError(
        f"the first row of {path} ({listed(filter(None, row), 6)}) could be column names or data;"
        f" say which with {option('header', True)} or {option('header', False)}"
    )
