"""Tables of text, as CSV files and worksheets are. Arrow's CSV reader reads the rows of all of them.

The csv module looks at a file's top, numbers the row of a fault, and splits what Arrow cannot.
"""

import csv
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.rows import BLOCK_VALUES, quoted
from hesscli.loaders.data.tables.dialect import Cells, Dialect, Record, StrayQuoteError, find_dialect
from hesscli.loaders.data.tables.table import Batch, DataTable, tidy
from hesscli.spelling import option
from hesscli.text import counted

_SEPARATORS = (",", ";", "\t", "|", None)  # None: runs of spaces
_BLOCK_BYTES = 1 << 18  # Arrow reads a few dozen blocks ahead, so this sets the memory beyond the data
_BLOCK_BYTES_PER_COLUMN = 1 << 11  # a hundred rows or more, or the calls for each column take all the time


def read_text(path: Path, options: DataOptions) -> DataTable:
    options.refuse("sheet", to=f"{path}, which is not a workbook")
    encoding = options.encoding or "utf-8-sig"
    separators = sorted(_SEPARATORS, key=lambda mark: mark == "," == options.decimal)  # the first wins a tie
    dialect = find_dialect(path, {mark: _records(path, encoding, mark) for mark in separators}, options)
    records = partial(_records, path, encoding, dialect.separator)
    strict_rows = _even_rows(path, records(strict=True), dialect)
    batches = _with_sound_quotes(_file_batches(path, encoding, dialect), strict_rows)
    with path.open(encoding="latin-1") as file:  # which turns every kind of line end into one
        lines = 1 + sum(text.count("\n") for text in iter(partial(file.read, _BLOCK_BYTES), ""))
    return text_table(path, dialect, records, lines, batches)


def text_table(
    path: Path,
    dialect: Dialect,
    records: Callable[[], Iterator[Record]],
    max_rows: int,
    batches: Iterator[Batch] | None = None,
) -> DataTable:
    """Return the table without its empty columns. With no `batches`, its rows come from the `records`."""
    header, sample = dialect.header, list(map(list, zip(*dialect.sample, strict=True)))
    kept = [column for column, cells in enumerate(sample) if any(cells) or (header and header[column])]
    names = [_name(header[column], place) if header else str(place + 1) for place, column in enumerate(kept)]
    batches = batches or _split_batches(_even_rows(path, records(), dialect), dialect.width)
    return DataTable(
        path,
        tuple(names),
        header is not None,
        tuple(sample[column] for column in kept),
        ([batch[column] for column in kept] for batch in batches),
        max_rows,
        lambda row: next(islice(records(), dialect.start + row, None), (0, ()))[0],
        dialect.notes,
        dialect.separator,
    )


def _name(cell: str, place: int) -> str:
    name = cell.removeprefix("# ") if place == 0 else cell  # `np.savetxt` writes its header as a comment
    return name or f"Unnamed: {place}"  # as pandas calls it


def _read_csv(source: pa.NativeFile, width: int, separator: str, skip: int, block: int) -> Iterator[Batch]:
    """Yield the rows after `skip` lines as `width` columns of text, `block` bytes at a time.

    Arrow is given no Python object, such as bytes, a codec or a handler of bad rows. Its thread may release
    one while Python exits, which aborts the process.
    """
    names = list(map(str, range(width)))
    for batch in pyarrow.csv.open_csv(
        source,
        pyarrow.csv.ReadOptions(use_threads=False, block_size=block, skip_rows=skip, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ):
        yield batch.columns


def _file_batches(path: Path, encoding: str, dialect: Dialect) -> Iterator[Batch]:
    """Yield a file's rows. From the first block that is not even rows of UTF-8, they come from `_records`."""
    done, width = 0, dialect.width
    if dialect.separator and encoding in ("utf-8", "utf-8-sig"):
        block = min(max(_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * width), 1 << 26)
        batches = _read_csv(pa.OSFile(bytes(path)), width, dialect.separator, dialect.first_line - 1, block)
        with suppress(pa.ArrowInvalid):
            for batch in map(_without_blank_rows, batches):
                done += len(batch[0])
                yield batch
            return
    rows = _even_rows(path, _records(path, encoding, dialect.separator), dialect)
    yield from _split_batches(islice(rows, done, None), width)


def _with_sound_quotes(batches: Iterator[Batch], strict_rows: Iterator[Cells]) -> Iterator[Batch]:
    """Yield the batches. A stray quote swallows rows, so at any sign of one run through the `strict_rows`."""
    try:
        for batch in batches:
            if any(map(_has_line_break, batch)):
                deque(strict_rows, maxlen=0)
            yield batch
    except InputError:
        deque(strict_rows, maxlen=0)
        raise


def _split_batches(rows: Iterator[Cells], width: int) -> Iterator[Batch]:
    """Yield rows that are already split, by way of CSV, since `pa.array` imports pandas if it can."""
    while some := list(islice(rows, max(BLOCK_VALUES // width, 16))):
        lines = ('","'.join([cell.replace('"', '""') for cell in row]) for row in some)  # csv.writer is slow
        buffer = pa.BufferOutputStream()
        size = buffer.write("".join(f'"{line}"\n' for line in lines).encode(errors="replace"))
        yield from _read_csv(pa.BufferReader(buffer.getvalue()), width, ",", 0, size)


def _records(path: Path, encoding: str, separator: str | None, strict: bool = False) -> Iterator[Record]:
    """Yield the rows that are not blank, each with the number of its first line."""
    number = 1
    try:
        with path.open(encoding=encoding, newline="") as file:
            reader = csv.reader(file, delimiter=separator, strict=strict) if separator else None
            for cells in reader or (line.removeprefix("# ").split() for line in file):
                if any(map(tidy, cells)):
                    yield number, cells
                number = 1 + (reader.line_num if reader else number)
    except UnicodeError:
        raise InputError(
            f"{path} is not a table in {encoding.removesuffix('-sig')} text; name its encoding,"
            f" as in {option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}"
        ) from None
    except LookupError:
        unknown = f"{option('encoding')} {encoding!r}"
        raise InputError(f"{unknown} is not a text encoding that Python knows") from None
    except csv.Error as error:
        raise StrayQuoteError(
            f"row {number} of {path} has a stray quote or too long a cell ({error})"
        ) from None


def _even_rows(path: Path, records: Iterator[Record], dialect: Dialect) -> Iterator[Cells]:
    """Yield the rows of data, and refuse the first that has another width than the table."""
    for number, cells in islice(records, dialect.start, None):
        if len(cells) != dialect.width:
            raise InputError(
                f"row {number} of {path} has {counted(len(cells), 'cell')}, and the others have"
                f" {dialect.width}: {quoted((dialect.separator or ' ').join(cells))}"
            )
        yield cells


def _has_line_break(column: pa.Array) -> bool:
    text = column.buffers()[2].to_pybytes()
    return b"\n" in text or b"\r" in text


def _without_blank_rows(batch: Batch) -> Batch:
    keep = None
    for column in batch:
        filled = pc.binary_length(pc.utf8_trim_whitespace(column)).cast(pa.bool_())
        keep = filled if keep is None else pc.or_(keep, filled)
        if not keep.false_count:  # the first column nearly always settles it
            return batch
    return [column.filter(keep) for column in batch]
