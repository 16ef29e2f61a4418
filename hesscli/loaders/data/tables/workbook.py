"""A sheet of an Excel workbook, read by calamine. Formulas give their saved values; nothing is recomputed."""

import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.archives import open_zip, read_member
from hesscli.loaders.data.named_arrays import matching_name
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.data.tables.grid import Grid, Record, table_in
from hesscli.loaders.data.tables.heading import is_numeric
from hesscli.loaders.data.tables.table import Table
from hesscli.loaders.signatures import damaged

MAX_CELLS = 100_000_000
_BYTES_PER_CELL = 32  # calamine holds the whole rectangle, its empty cells included
_CELL = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]{0,9})(\d{1,12})""")


def read_workbook(path: Path, options: DataOptions) -> Table:
    options.refuse("encoding", to=f"{path}, which is not text")
    _check_extent(path)
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet = _chosen_sheet(workbook, path, options.sheet)
    except CalamineError as error:
        raise damaged(path, "workbook", error) from None

    def records() -> Iterator[Record]:
        for number, cells in enumerate(sheet.iter_rows(), 1):
            yield number, [_text(cell, options.decimal or ".") for cell in cells]

    return table_in(Grid(path, records), sheet.height, options)


def _chosen_sheet(workbook: CalamineWorkbook, path: Path, wanted: str | None) -> CalamineSheet:
    described = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if wanted is None:
        names = [sheet.name for sheet in described if sheet.visible == SheetVisibleEnum.Visible]
    elif name := matching_name(wanted, [sheet.name for sheet in described]):
        names = [name]
    else:
        raise InputError(
            f"{path} has no sheet {quoted(wanted)}, only {listed(quoted(s.name) for s in described)}"
        )
    sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    sheets = [sheet for sheet in sheets if sheet.height]
    sheets = list(filter(_has_numbers, sheets)) or sheets
    if len(sheets) > 1:
        raise InputError(
            f"{path} has the sheets {listed(quoted(s.name) for s in sheets)}; choose one with --sheet"
        )
    if not sheets:
        raise InputError(f"{path} has no rows of data")
    return sheets[0]


def _has_numbers(sheet: CalamineSheet) -> bool:
    """A sheet of notes has none."""
    return any(is_numeric(_text(cell, ".").strip()) for cells in sheet.iter_rows() for cell in cells)


def _check_extent(path: Path) -> None:
    """One stray cell far from the rest would have calamine ask for more memory than there is, and abort."""
    cells = 0
    with open_zip(path) as archive:
        for member in archive.namelist():
            text = read_member(archive, member)
            if b"sheetData" in text:
                columns, rows = {b""}, 0
                for cell in _CELL.finditer(text):
                    columns.add(cell[1])
                    rows = max(rows, int(cell[2]))
                cells += rows * max(map(_column_number, columns))
    limits.check_count(cells, MAX_CELLS, f"cells, empty ones included, in the sheets of {path}")
    limits.check_fits_in_memory(str(path), cells * _BYTES_PER_CELL)


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters.upper(), 0)


def _text(cell: Any, decimal: str) -> str:
    """`repr` gives the shortest digits that read back as the same float."""
    return repr(cell).removesuffix(".0").replace(".", decimal) if isinstance(cell, float) else str(cell)
