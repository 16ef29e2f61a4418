"""Delimited text. Arrow reads the body; the csv module looks at the top, and numbers the row of a fault."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.tables.grid import Grid, Record, table_in
from hesscli.loaders.data.tables.heading import is_numeric
from hesscli.loaders.data.tables.table import Batch, Table, tidy

SEPARATORS = (",", ";", "\t", "|", None)  # None: runs of spaces
BLOCK_BYTES = 1 << 18  # Arrow reads a few dozen blocks ahead
_BLOCK_BYTES_PER_COLUMN = 1 << 11


def read_text(path: Path, options: DataOptions) -> Table:
    options.refuse("sheet", to=f"{path}, which is not a workbook")
    encoding = options.encoding or "utf-8-sig"
    separators = [mark for mark in SEPARATORS if mark != "," or options.decimal != ","] + [","]
    separator = max(separators, key=lambda mark: _plausibility(path, encoding, mark))
    records = partial(_records, path, encoding, separator)
    grid = Grid(path, records) if separator is None else _Delimited(path, records, separator, encoding)
    return table_in(grid, _count_lines(path), options)


@dataclass(eq=False)
class _Delimited(Grid):
    encoding: str = "utf-8-sig"

    def batches(self, start: int, width: int) -> Iterator[Batch]:
        checked = False
        try:
            for record_batch in self._reader(start, width):
                batch = record_batch.columns
                if not checked and any(map(_has_line_break, batch)):
                    self._check_every_row(start, width)  # an unclosed quote swallows rows
                    checked = True
                if (keep := _not_blank(batch)) is not None:
                    batch = [column.filter(keep) for column in batch]
                yield batch
        except (pa.ArrowInvalid, UnicodeError) as error:
            self._check_every_row(start, width)
            raise InputError(f"{self.path} cannot be read as a table: {str(error).splitlines()[0]}") from None

    def _reader(self, start: int, width: int) -> pyarrow.csv.CSVStreamingReader:
        names = list(map(str, range(width)))
        first_line = next(islice(self.filled(), start, None))[0]
        padding = f' \t\u00a0"{self.separator}'
        return pyarrow.csv.open_csv(
            pa.OSFile(bytes(self.path)),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=min(max(BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * width), 1 << 26),
                skip_rows=first_line - 1,
                column_names=names,
                encoding=self.encoding.removesuffix("-sig"),  # Arrow passes over the mark itself
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(padding) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    def _check_every_row(self, start: int, width: int) -> None:
        records = partial(_records, self.path, self.encoding, self.separator, strict=True)
        for _ in Grid(self.path, records, self.separator).even_rows(start, width):
            pass


def _records(path: Path, encoding: str, separator: str | None, strict: bool = False) -> Iterator[Record]:
    number = 1
    try:
        with path.open(encoding=encoding, newline="") as file:
            if separator is None:
                yield from enumerate((line.removeprefix("# ").split() for line in file), 1)
                return
            reader = csv.reader(file, delimiter=separator, strict=strict)
            for cells in reader:
                yield number, cells
                number = reader.line_num + 1
    except UnicodeError:
        raise InputError(
            f"{path} is not a table in {encoding.removesuffix('-sig')} text; name its encoding,"
            " as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a text encoding that Python knows") from None
    except csv.Error as error:
        raise _MalformedError(
            f"row {number} of {path} has a stray quote or too long a cell ({error})"
        ) from None


class _MalformedError(InputError):
    """With this separator. Another may still read the file."""


def _plausibility(path: Path, encoding: str, separator: str | None) -> tuple[float, int]:
    """The share of cells that are numbers when the top is split at this separator, then their count.

    Split at its commas, 1,5;2,5 has numbers too, but a smaller share of them.
    """
    try:
        top = list(islice(Grid(path, partial(_records, path, encoding, separator)).filled(), 40))
    except _MalformedError:
        return -1.0, 0
    rows = [list(filter(None, map(tidy, cells))) for _, cells in top[len(top) // 2 :][-8:]]
    cells = [cell for row in rows for cell in row]
    share = sum(map(is_numeric, cells)) / max(len(cells), 1)
    has_separators = any(";" in cell or "|" in cell or cell.endswith(",") for cell in cells)
    if separator is None and (share <= 0.5 or has_separators):
        return -1.0, 0
    return share, len(cells)


def _count_lines(path: Path) -> int:
    with path.open(encoding="latin-1") as file:  # which turns every kind of line end into one
        return 1 + sum(text.count("\n") for text in iter(partial(file.read, BLOCK_BYTES), ""))


def _has_line_break(column: pa.Array) -> bool:
    text = column.buffers()[2].to_pybytes()
    return b"\n" in text or b"\r" in text


def _not_blank(batch: Batch) -> pa.BooleanArray | None:
    """None if every row has something in it, which the first column nearly always settles."""
    keep = None
    for column in batch:
        filled = pc.binary_length(pc.utf8_trim_whitespace(column)).cast(pa.bool_())
        keep = filled if keep is None else pc.or_(keep, filled)
        if not keep.false_count:
            return None
    return keep
