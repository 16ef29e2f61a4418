"""Reads a table's columns into arrays, a batch at a time, so that only the arrays grow with the rows."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.rows import Rows, listed, quoted
from hesscli.loaders.data.tables import table_format
from hesscli.loaders.data.tables.numbers import NumberReader, as_numpy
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


@dataclass(eq=False)
class Group:
    """Columns that become one array: any number of numeric ones, or one of class names."""

    columns: Sequence[int]
    is_target: bool = False
    is_text: bool = False
    values: bytearray = field(default_factory=bytearray)  # it grows in place, which a NumPy array cannot
    codes: dict[str, int] = field(default_factory=dict)


def read_groups(table: Table, groups: Sequence[Group], decimal: str | None) -> list[Rows]:
    reader = NumberReader(table, decimal)
    numeric = [column for group in groups if not group.is_text for column in group.columns]
    count, last = 0, None
    for batch in table.batches():
        if not len(batch[0]):
            continue
        reader.settle({column: batch[column] for column in numeric}, count)
        for group in groups:
            if group.is_text:
                group.values += _coded(batch[group.columns[0]], group.codes).data
                continue
            block = np.empty((len(batch[0]), len(group.columns)))
            for place, column in enumerate(group.columns):
                block[:, place] = reader.read(
                    batch[column], column, count, partial(_advice, table, group, column)
                )
            group.values += block.data
        count, last = count + len(batch[0]), batch
    if last is None:
        raise InputError(f"{table.path} has no rows of data")
    _refuse_summary_row(table, last, count - 1, {column for group in groups for column in group.columns})
    return [_rows(table, group) for group in groups]


def _coded(cells: pa.Array, codes: dict[str, int]) -> np.ndarray:
    encoded = cells.cast(pa.string()).dictionary_encode(null_encoding="encode")
    words = encoded.dictionary.to_pylist()
    return np.array([codes.setdefault(tidy(word or ""), len(codes)) for word in words], np.int32)[
        as_numpy(encoded.indices)
    ]


def _rows(table: Table, group: Group) -> Rows:
    columns = group.columns
    origin = f"column{'s' * (len(columns) > 1)} {listed(map(table.label, columns), 6)} of {table.path}"
    values = np.frombuffer(group.values, np.int32 if group.is_text else np.float64).reshape(-1, len(columns))
    rows = Rows(values, origin, locate=lambda row, position: table.place(row, columns[position]))
    return rows.spelling(list(group.codes)) if group.is_text else rows


def _advice(table: Table, group: Group, column: int, cell: str) -> str:
    if cell and table.headed and cell.casefold() == table.names[column].casefold():
        return "remove the repeated header"
    if group.is_target:
        return (
            "correct it, or if these are class names list them with --classes"
            if cell
            else "fill it in or remove the row"
        )
    return (
        f"{'correct it' if cell else 'fill it in'}, remove the row, or add --drop {table.shell_word(column)}"
    )


def _refuse_summary_row(table: Table, batch: Batch, row: int, used: Collection[int]) -> None:
    """Where its label is in a column that is left out, nothing else would tell a row of totals from data."""
    for column in set(range(len(batch))) - set(used):
        cell = tidy(str(batch[column][-1].as_py()))
        if _SUMMARY.fullmatch(cell) and table.sample[column].count(cell) <= 1:
            raise InputError(
                f"{table.place(row, column)} holds {quoted(cell)}: remove this row, which is not data"
            )
