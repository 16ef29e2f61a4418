"""A table of any format: its named columns, and the words by which a user picks them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from hesscli.errors import InputError
from hesscli.loaders.archives import container_of, open_zip, read_file
from hesscli.loaders.data.options import split_list
from hesscli.loaders.data.rows import listed, quoted
from hesscli.spelling import option

Batch = list[Any]  # an Arrow array for each column, of text or of float64
SAMPLE_ROWS = 200  # more than twice any run of titles, and read in a millisecond

_NOT_TEXT = (".npz", ".npy", ".h5", ".hdf5", ".xlsx", ".xls", ".json")
_NUMBER = re.compile(
    r"[-+\u2212]?[.,]?\d[\d.,\u00a0\u202f]*(e[-+]?\d+)?|[-+]?inf(inity)?|true|false", re.IGNORECASE
)
_POSITIONS = re.compile(r"(\d{1,9})(?:-(\d{0,9}))?")
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_ID_NAME = re.compile(r"(?i:id|idx|index|row|#|no\.?|.*[ _.]id)|.*[a-z]I[dD]")
# A separator between two digits counts, so that x1.1 is not x11. So does a sign: lag_-1 is not lag_1.
_NAME_SEPARATORS = re.compile(r"(?<=\d)([\s_.-]+)(?=\d)|[\s_.()\[\]]|-(?=[^\W\d])|(?<=[^\W_])-(?=\d)")


@dataclass(frozen=True, eq=False)
class DataTable:
    path: Path
    names: tuple[str, ...]  # without a header, the positions from 1
    headed: bool
    sample: tuple[list[str], ...]  # each column's first cells, tidy
    batches: Iterator[Batch]  # all the rows, to be read once
    max_rows: int  # known beforehand, since an array that grows is copied and doubles the peak memory
    row_number: Callable[[int], int]  # as an editor or a spreadsheet counts, for a data row from 0
    notes: tuple[str, ...] = ()
    separator: str | None = None

    @property
    def columns(self) -> range:
        return range(len(self.names))

    @cached_property
    def by_name(self) -> dict[str, list[int]]:
        by_name = defaultdict(list)
        for column, name in enumerate(self.names):
            by_name[name].append(column)
        return dict(by_name)

    def label(self, column: int) -> str:
        return quoted(self.names[column]) if self.headed else self.names[column]

    def word(self, column: int) -> str:
        """Return what picks this column alone in an option: its name, or its position if that is shared."""
        return self.names[column] if len(self.by_name[self.names[column]]) == 1 else str(column + 1)

    def place(self, row: int, column: int) -> str:
        return f"row {self.row_number(row)}, column {self.label(column)} of {self.path}"

    def is_text(self, column: int) -> bool:
        cells = [cell for cell in self.sample[column] if cell]
        return 2 * sum(map(is_numeric, cells)) < len(cells)

    def is_index(self, column: int) -> bool:
        """Return whether it holds the row labels that pandas and R save in a column without a name."""
        name = self.names[column]
        return bool(_INDEX_NAME.fullmatch(name)) and (
            name.startswith("__") or self.is_text(column) or all(map(str.isdecimal, self.sample[column]))
        )

    def is_id(self, column: int) -> bool:
        cells = self.sample[column]
        distinct_whole_numbers = len(set(cells)) == len(cells) > 2 and all(map(str.isdecimal, cells))
        return distinct_whole_numbers and bool(_ID_NAME.fullmatch(self.names[column]))

    def select(self, words: Sequence[str], keyword: str | None) -> list[int]:
        """Return the columns meant by the words of the option `keyword`, or by the name of an output.

        Each word is a name, a position from 1, a range such as 2-5, `last`, a pattern, or a list of those.
        """
        what = option(keyword) if keyword else "the output"
        return [c for word in split_list(tuple(words), self.by_name) for c in self._select(tidy(word), what)]

    def _select(self, word: str, what: str) -> list[int]:
        named = self.by_name.get(word) or self._reworded(word)
        if len(named) > 1:
            positions = listed(str(column + 1) for column in named)
            raise InputError(
                f"{what} {quoted(word)} could be any of columns {positions} of {self.path}; give its position"
            )
        if found := named or self._by_position_or_pattern(word):
            return found
        if self.headed:
            columns = f"its columns are {listed(map(quoted, self.names))}"
        else:
            add = option("header", True)
            columns = f"it has no header (or add {add}), so give a position from 1 to {len(self.names)}"
        raise InputError(f"{what} {quoted(word)} is not a column of {self.path}: {columns}")

    def _reworded(self, word: str) -> list[int]:
        """Return the columns of this name in another spelling. A range or a pattern is no such spelling."""
        if _POSITIONS.fullmatch(word) or word == "-1":
            return []
        same_letters = [c for c, name in enumerate(self.names) if name.casefold() == word.casefold()]
        if same_letters or "[" in word:
            return same_letters
        return [column for column, name in enumerate(self.names) if loose(name) == loose(word)]

    def _by_position_or_pattern(self, word: str) -> list[int]:
        width = len(self.names)
        if word in ("last", "-1"):
            return [width - 1]
        if not (span := _POSITIONS.fullmatch(word)):
            return [c for c, name in enumerate(self.names) if fnmatchcase(name.casefold(), word.casefold())]
        first, last = int(span[1]), int(span[1] if span[2] is None else span[2] or width)
        if self.headed and any(map(str.isdecimal, self.names)):  # the numbers are names, as pandas's are
            ends = [self.by_name.get(str(end), [width])[0] + 1 for end in (first, last)]
            first, last = ends[0], width if span[2] == "" else ends[1]
        return list(range(first - 1, last)) if 1 <= first <= last <= width else []


def table_format(path: Path) -> Literal["text", "parquet", "workbook"] | None:
    """Return the format that the contents show, or None for a file of arrays or a folder."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return None
    container = container_of(path)
    if container in ("hdf5", "npy"):
        return None
    if container == "zip":
        with open_zip(path) as archive:
            return "workbook" if "xl/workbook.xml" in archive.namelist() else None
    if container != "other" or path.suffix.lower() in _NOT_TEXT:
        raise InputError(f"{path} does not hold data as CSV, TSV, Parquet, xlsx, .npz, .npy or HDF5")
    signature = read_file(path, 4)
    if signature.startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is compressed; unpack it with gunzip")
    return "parquet" if signature == b"PAR1" else "text"


def tidy(cell: str) -> str:
    """Return the text as it reads. Quotes are still there if a space came between them and the separator."""
    cell = unicodedata.normalize("NFC", cell).strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def is_numeric(cell: str) -> bool:
    """Return whether the cell looks like a number, in any country's spelling."""
    return _NUMBER.fullmatch(cell) is not None


def loose(name: str) -> str:
    """Return the name without letter case, separators and brackets: `Sepal.Length` gives `sepallength`."""
    return _NAME_SEPARATORS.sub(lambda match: "_" if match[1] else "", name.casefold())
