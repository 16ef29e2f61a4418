"""A table of any format: named columns, whose rows come in batches."""

import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from hesscli.loaders.data.rows import quoted

Batch = list[pa.Array]  # one for each column
SAMPLE_ROWS = 200


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    names: tuple[str, ...]  # without a header, the positions from 1
    headed: bool
    sample: tuple[list[str], ...]  # each column's first cells, trimmed
    batches: Callable[[], Iterator[Batch]]
    most_rows: int  # a bound, known before they are read
    row_number: Callable[[int], int]  # as an editor or a spreadsheet counts, for a data row from 0
    notes: tuple[str, ...] = ()
    separator: str | None = None

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.names)

    def label(self, column: int) -> str:
        return quoted(self.names[column]) if self.headed else self.names[column]

    def word(self, column: int) -> str:
        """What names this column alone in a flag."""
        return self.names[column] if self.counts[self.names[column]] == 1 else str(column + 1)

    def shell_word(self, column: int) -> str:
        return shlex.quote(self.word(column))

    def place(self, row: int, column: int) -> str:
        return f"row {self.row_number(row)}, column {self.label(column)} of {self.path}"


def tidy(cell: str) -> str:
    """Text as it reads. Quotes are still there if a space came between them and the separator."""
    cell = unicodedata.normalize("NFC", cell).strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
