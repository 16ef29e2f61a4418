"""A Parquet file or a data frame, read in batches."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from hesscli.errors import InputError
from hesscli.loaders.archives import decoding
from hesscli.loaders.data.options import TABLE_FORMAT, DataOptions
from hesscli.loaders.data.rows import BLOCK_VALUES
from hesscli.loaders.data.tables.table import SAMPLE_ROWS, Batch, DataTable, tidy

_BUFFER_BYTES = 1 << 16  # without a buffer, Arrow reads a row group's whole column at once
_FRAME = Path("the data frame")  # for messages
_ERRORS = (pa.ArrowException, OSError, UnicodeError)  # what Arrow raises on bad bytes


def read_parquet(path: Path, options: DataOptions) -> DataTable:
    options.refuse("header", "sheet", "encoding", to=f"{path}, which is Parquet")
    with decoding(path, "Parquet file", _ERRORS):
        file = pyarrow.parquet.ParquetFile(
            pa.OSFile(bytes(path)), buffer_size=_BUFFER_BYTES, pre_buffer=False
        )
        names, rows = file.schema_arrow.names, file.metadata.num_rows

    def batches(size: int) -> Iterator[Batch]:
        with decoding(path, "Parquet file", _ERRORS):
            for batch in file.iter_batches(size, use_threads=False):
                batch.validate(full=True)
                yield list(map(_plain, batch.columns))

    return _typed_table(path, names, rows, batches)


def read_frame(frame: Any, options: DataOptions) -> DataTable:
    """Return a data frame of pandas or Polars as a table."""
    options.refuse(*TABLE_FORMAT, to="a data frame")
    try:
        table = pa.table(frame)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"{_FRAME} is no table: {' '.join(str(error).split())}") from None

    def batches(size: int) -> Iterator[Batch]:
        return (list(map(_plain, batch.columns)) for batch in table.to_batches(size))

    return _typed_table(_FRAME, table.column_names, table.num_rows, batches)


def _typed_table(
    path: Path, names: Sequence[str], rows: int, batches: Callable[[int], Iterator[Batch]]
) -> DataTable:
    if not (rows > 0 and names and (top := next(batches(SAMPLE_ROWS), None))):
        raise InputError(f"{path} has no rows of data")
    sample = tuple([tidy(cell or "") for cell in column.cast(pa.string()).to_pylist()] for column in top)
    body = batches(max(BLOCK_VALUES // len(names), 1024))
    return DataTable(path, tuple(map(tidy, names)), True, sample, body, rows, lambda row: row + 1)


def _plain(column: pa.Array) -> pa.Array:
    """Return numbers as float64, and all else as text, which is at fault only if the column is used."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.cast(pa.float64(), safe=False)
    try:
        return column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return pa.repeat(f"a value of type {kind}", len(column))
