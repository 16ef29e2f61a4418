"""From a table's cells to arrays, a batch at a time, so that only the arrays grow with the rows.

Arrays leave Arrow through DLPack, since `to_numpy` imports pandas wherever that is installed.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.rows import Rows, listed, number_in, quoted
from hesscli.loaders.data.tables.table import Batch, DataTable, tidy
from hesscli.spelling import option

_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|mean|average):?", re.IGNORECASE)
_PADDING = ' \t\u00a0"'
_SIGN = "[-+\u2212]?"
_THOUSANDS = {".": ",", ",": "."}  # by decimal mark
_SPACES = "[\u00a0\u202f]"  # the non-breaking ones, with which spreadsheets separate thousands
_SPELLINGS = {  # every number that a decimal mark can explain, with or without separated thousands
    mark: rf"^{_SIGN}((\d+|[1-9]\d{{0,2}}(([{other}]\d{{3}})+|({_SPACES}\d{{3}})+))([{mark}]\d*)?"
    rf"|[{mark}]\d+)([eE]{_SIGN}\d+)?$"
    for mark, other in _THOUSANDS.items()
}


class ColumnGroup(NamedTuple):
    """Columns that become one array, of numbers or of words. Groups may share a column."""

    columns: Sequence[int]
    holds: Literal["inputs", "targets", "weights", "labels", "categories", "text"] = "inputs"

    @property
    def is_text(self) -> bool:
        return self.holds in ("labels", "categories", "text")


def read_groups(table: DataTable, groups: Sequence[ColumnGroup], decimal: str | None) -> list[Rows]:
    """Return the (N, columns) values of each group, with floats correctly rounded."""
    used = [column for group in groups for column in group.columns]
    numeric = [
        column
        for group in groups
        for column in group.columns
        if not group.is_text or (group.holds == "categories" and not table.is_text(column))
    ]
    limits.check_fits_in_memory(str(table.path), 8 * table.max_rows * len(used))
    reader, last = _CellReader(table, decimal), None
    arrays = [np.empty((table.max_rows, len(g.columns)), np.int32 if g.is_text else float) for g in groups]
    for batch in filter(lambda batch: len(batch[0]), table.batches):
        start, stop = reader.first_row, reader.first_row + len(batch[0])
        if stop > table.max_rows:
            raise InputError(f"{table.path} is damaged or still being written: it has too many rows")
        reader.settle_mark({column: batch[column] for column in numeric})
        for group, array in zip(groups, arrays, strict=True):
            for place, column in enumerate(group.columns):
                array[start:stop, place] = reader.read(batch[column], column, group)
        reader.first_row, last = stop, batch
    if last is None:
        raise InputError(f"{table.path} has no rows of data")
    new_at_the_end = {  # a category that only the last row has may be that row's label
        group.columns[0]
        for group, codes in zip(groups, arrays, strict=True)
        if group.holds == "categories" and codes[stop - 1, 0] not in codes[: stop - 1]
    }
    _refuse_summary_row(table, last, stop - 1, set(used) - new_at_the_end)
    pa.default_memory_pool().release_unused()
    return [reader.rows(array[:stop], group) for group, array in zip(groups, arrays, strict=True)]


def located(table: DataTable, values: Array, columns: Sequence[int]) -> Rows:
    """Return (N, entries) values as rows that know the table's column for each entry."""
    labels = list(map(table.label, dict.fromkeys(columns)))
    origin = f"{'columns' if len(labels) > 1 else 'column'} {listed(labels, 6)} of {table.path}"
    return Rows(values, origin, locate=lambda row, position: table.place(row, columns[position]))


class _CellReader:
    def __init__(self, table: DataTable, mark: str | None) -> None:
        self.table, self.mark = table, mark  # the decimal mark, once it is known
        self.has_thousands = mark is not None  # whether the other mark may part them
        self.first_row = 0  # of the batch in hand
        self.codes: dict[tuple[str, int], dict[str, int]] = {}  # by group of words, those met so far

    def settle_mark(self, columns: Mapping[int, pa.Array]) -> None:
        """Take the decimal mark from the first numeric cells that only one mark can explain."""
        text = {index: cells for index, cells in columns.items() if pa.types.is_string(cells.type)}
        if self.mark is not None or not text:
            return
        cells = pc.utf8_trim(pa.concat_arrays(list(text.values())), _PADDING)
        if self.table.separator != ";" and not pc.match_substring(cells, ",").true_count:
            self.mark = "."
            return

        def first(chosen: pa.BooleanArray) -> str | None:
            if not chosen.true_count:
                return None
            index = pc.indices_nonzero(chosen)[0].as_py()
            column, row = divmod(index, len(cells) // len(text))
            place = self.table.place(self.first_row + row, list(text)[column])
            return f"{place} holds {quoted(cells[index].as_py())}"

        points, commas = (pc.match_substring_regex(cells, _SPELLINGS[mark]) for mark in ".,")
        point, comma = first(pc.and_not(points, commas)), first(pc.and_not(commas, points))
        if point and comma:
            raise InputError(f"decimal points and commas are mixed: {point}, and {comma}")
        if point or comma:
            self.mark = "." if point else ","
            parted = rf"[{_THOUSANDS[self.mark]}]\d{{3}}[.,]\d"
            self.has_thousands = bool(pc.match_substring_regex(cells, parted).true_count)
        elif unclear := first(pc.and_(points, pc.match_substring_regex(cells, "[.,]"))):
            raise InputError(
                f"{unclear}, where the separator could be a decimal mark or a thousands separator; name the"
                f" decimal mark with {option('decimal', '.')} or {option('decimal', ',')}"
            )

    def read(self, cells: pa.Array, column: int, group: ColumnGroup) -> Array:
        """Return a column of the batch as (n,) numbers, or as the codes of its words."""
        if not group.is_text and not cells.null_count:
            for attempt in self._for_casting(cells):
                with suppress(pa.ArrowInvalid):
                    return np.from_dlpack(attempt.cast(pa.float64()))
        encoded = cells.cast(pa.string()).dictionary_encode(null_encoding="encode")
        words = [word or "" for word in encoded.dictionary.to_pylist()]
        words = words if group.holds == "text" else list(map(tidy, words))
        indices = np.from_dlpack(encoded.indices).astype(np.intp)
        if group.is_text:
            codes = self.codes.setdefault((group.holds, group.columns[0]), {})
            return np.array([codes.setdefault(word, len(codes)) for word in words], np.int32)[indices]
        numbers = [self._number(word) for word in words]
        if None in numbers:
            faulty = numbers.index(None)
            place = self.table.place(self.first_row + int(np.argmax(indices == faulty)), column)
            raise InputError(f"{place} {self._fault(words[faulty], column, group)}")
        return np.array(numbers)[indices]

    def rows(self, values: Array, group: ColumnGroup) -> Rows:
        columns, rows = group.columns, located(self.table, values, group.columns)
        if not group.is_text:
            return rows
        words = list(self.codes[group.holds, columns[0]])
        if group.holds == "categories":
            words = list(map(self._with_decimal_point, words))
        return rows.spelling(words) if group.holds == "labels" else replace(rows, names=tuple(words))

    def _with_decimal_point(self, word: str) -> str:
        """Return a number with the table's own marks as Python spells it, and any other word as it is."""
        number = self._number(word) if re.search("[.,\u2212]", word) else None
        return word if number is None or number == number_in(word) else repr(number)

    def _for_casting(self, cells: pa.Array) -> Iterator[pa.Array]:
        """Yield the cells with decimal points, then trimmed too. What Arrow cannot cast goes to `_number`."""
        if self.mark == "," and pa.types.is_string(cells.type):  # parted thousands must fail
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "'"), ",", ".")
        yield cells
        yield pc.ascii_trim_whitespace(cells)

    def _number(self, word: str) -> float | None:
        mark, word = self.mark or ".", word.strip(_PADDING)
        if _THOUSANDS[mark] in word and not (self.has_thousands and re.match(_SPELLINGS[mark], word)):
            return None
        if not word.isascii() and re.match(_SPELLINGS[mark], word):
            word = re.sub(_SPACES, "", word)
        return number_in(word.replace(_THOUSANDS[mark], "").replace(mark, ".").replace("\u2212", "-"))

    def _fault(self, cell: str, column: int, group: ColumnGroup) -> str:
        """Return what is wrong with a cell that is no number, and what would mend it."""
        table, mark = self.table, self.mark or "."
        drop = option("drop", table.word(column))
        if not cell:
            filled = [(row, text) for row, text in enumerate(table.sample[column]) if text]
            if group.holds != "inputs":
                return "is empty; fill it in or remove the row"
            if len(filled) == 1 and len(table.sample[column]) > 2:
                stray = f"{quoted(filled[0][1])} in row {table.row_number(filled[0][0])}"
                return f"is empty; delete the column's stray {stray}, or add {drop}"
            return f"is empty; fill it in, remove the row, or add {drop}"
        if any(re.match(spelling, cell) for spelling in _SPELLINGS.values()):
            state = f"if {_THOUSANDS[mark]!r} is a thousands separator, add {option('decimal', mark)}"
            remedy = "correct it" if self.has_thousands else state
            return f"holds {quoted(cell)}, yet the decimal mark is {mark!r}; {remedy}"
        if table.headed and cell.casefold() == table.names[column].casefold():
            remedy = "remove the repeated header"
        elif group.holds == "targets":
            remedy = f"correct it, or if these are class names list them with {option('classes')}"
        elif group.holds == "weights":
            remedy = "correct it"
        elif table.is_text(column):
            remedy = f"encode its categories with {option('one_hot', table.word(column))}, or add {drop}"
        else:
            remedy = f"correct it, remove the row, or add {drop}"
        return f"holds {quoted(cell)}, which is not a number; {remedy}"


def _refuse_summary_row(table: DataTable, batch: Batch, row: int, used: Collection[int]) -> None:
    """Refuse a last row of totals. Where its label is in an unused column, nothing else would notice it."""
    for column in set(table.columns) - set(used):
        cell = tidy(str(batch[column][-1].as_py()))
        if _SUMMARY.fullmatch(cell) and table.sample[column].count(cell) <= 1:
            raise InputError(
                f"{table.place(row, column)} holds {quoted(cell)}: remove this row, which is not data"
            )
