"""Reads a table's columns into arrays, a batch at a time, so that only the arrays grow with the rows."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.rows import Rows, listed, quoted
from hesscli.loaders.data.tables import table_format
from hesscli.loaders.data.tables.numbers import NumberReader
from hesscli.loaders.data.tables.table import Batch, Table, tidy

_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|mean|average):?", re.IGNORECASE)


def open_table(path: Path, options: DataOptions) -> Table:
    options.refuse("split", to=f"{path}, which is a table")
    match table_format(path):
        case "parquet":
            from hesscli.loaders.data.tables.parquet import read_parquet as read
        case "workbook":
            from hesscli.loaders.data.tables.workbook import read_workbook as read
        case _:
            from hesscli.loaders.data.tables.text import read_text as read
    return read(path, options)


@dataclass(frozen=True, eq=False)
class Group:
    """Columns that become one array: any number of numeric ones, or one of class names."""

    columns: Sequence[int]
    is_target: bool = False
    is_text: bool = False
    codes: dict[str, int] = field(default_factory=dict)  # the names met so far


def read_groups(table: Table, groups: Sequence[Group], decimal: str | None) -> list[Rows]:
    used = [column for group in groups for column in group.columns]
    numeric = [column for group in groups if not group.is_text for column in group.columns]
    limits.check_fits_in_memory(str(table.path), 8 * table.most_rows * len(used))
    arrays = [
        np.empty((table.most_rows, len(group.columns)), np.int32 if group.is_text else np.float64)
        for group in groups
    ]
    reader, count, last = NumberReader(table, decimal), 0, None
    for batch in filter(lambda batch: len(batch[0]), table.batches()):
        if (stop := count + len(batch[0])) > table.most_rows:
            raise InputError(
                f"{table.path} is damaged or still being written: it has more rows than it should"
            )
        reader.settle({column: batch[column] for column in numeric}, count)
        for group, array in zip(groups, arrays, strict=True):
            for place, column in enumerate(group.columns):
                if group.is_text:
                    array[count:stop, place] = _coded(batch[column], group.codes)
                else:
                    advice = partial(_advice, table, group, column)
                    array[count:stop, place] = reader.read(batch[column], column, count, advice)
        count, last = stop, batch
    if last is None:
        raise InputError(f"{table.path} has no rows of data")
    _refuse_summary_row(table, last, count - 1, used)
    pa.default_memory_pool().release_unused()
    return [_rows(table, group, array[:count]) for group, array in zip(groups, arrays, strict=True)]


def _coded(cells: pa.Array, codes: dict[str, int]) -> Array:
    encoded = cells.cast(pa.string()).dictionary_encode(null_encoding="encode")
    numbers = [codes.setdefault(tidy(word or ""), len(codes)) for word in encoded.dictionary.to_pylist()]
    return np.array(numbers)[np.from_dlpack(encoded.indices).astype(np.intp)]


def _rows(table: Table, group: Group, values: Array) -> Rows:
    columns = group.columns
    origin = f"column{'s' * (len(columns) > 1)} {listed(map(table.label, columns), 6)} of {table.path}"
    rows = Rows(values, origin, locate=lambda row, position: table.place(row, columns[position]))
    return rows.spelling(list(group.codes)) if group.is_text else rows


def _advice(table: Table, group: Group, column: int, cell: str) -> str:
    if cell and table.headed and cell.casefold() == table.names[column].casefold():
        return "remove the repeated header"
    filled = [row for row, text in enumerate(table.sample[column]) if text]
    if not cell and len(filled) == 1 and len(table.sample[column]) > 2 and not group.is_target:
        stray = f"{quoted(table.sample[column][filled[0]])} in row {table.row_number(filled[0])}"
        return f"delete the column's stray {stray}, or add --drop {table.shell_word(column)}"
    if group.is_target:
        if cell:
            return "correct it, or if these are class names list them with --classes"
        return "fill it in or remove the row"
    remedy = "correct it" if cell else "fill it in"
    return f"{remedy}, remove the row, or add --drop {table.shell_word(column)}"


def _refuse_summary_row(table: Table, batch: Batch, row: int, used: Collection[int]) -> None:
    """Where its label is in a column that is left out, nothing else would tell a row of totals from data."""
    for column in set(range(len(batch))) - set(used):
        cell = tidy(str(batch[column][-1].as_py()))
        if _SUMMARY.fullmatch(cell) and table.sample[column].count(cell) <= 1:
            raise InputError(
                f"{table.place(row, column)} holds {quoted(cell)}: remove this row, which is not data"
            )
