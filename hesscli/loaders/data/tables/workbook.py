"""A sheet of an Excel workbook, read by calamine. Formulas give their saved values; nothing is recomputed."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.named_arrays import matching_name
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.data.tables.grid import Grid, Record, table_in
from hesscli.loaders.data.tables.heading import is_numeric
from hesscli.loaders.data.tables.stray_cells import Extent, column_letters, sheet_extent, stray_cell
from hesscli.loaders.data.tables.table import Table
from hesscli.loaders.signatures import damaged

MAX_CELLS = 100_000_000
_BYTES_PER_CELL = 32  # calamine holds the whole rectangle, its empty cells included


def read_workbook(path: Path, options: DataOptions) -> Table:
    options.refuse("encoding", to=f"{path}, which is not text")
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet = _chosen_sheet(workbook, path, options.sheet)
    except CalamineError as error:
        raise damaged(path, "workbook", error) from None
    records = partial(_records, sheet, path, options.decimal or ".")
    return table_in(Grid(path, records), sheet.height, options)


def _records(sheet: CalamineSheet, path: Path, decimal: str) -> Iterator[Record]:
    """The rows that are not blank. Lone cells below the table, each after a blank row, are refused."""
    top, left = sheet.start or (0, 0)
    previous, below_a_table, stray = 0, False, None
    for number, values in enumerate(islice(sheet.iter_rows(), top, None), top + 1):
        cells = [_text(value, decimal) for value in values]
        filled = list(islice((column for column, cell in enumerate(cells) if cell.strip()), 2))
        if len(filled) == 1 and below_a_table and number > previous + 1:
            stray = stray or f"{column_letters(left + filled[0] + 1)}{number}"
        elif filled:
            below_a_table, stray = len(filled) > 1, None
        if filled:
            previous = number
            yield number, cells
    if stray:
        raise stray_cell(path, sheet.name, stray)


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
    extents = {name: sheet_extent(path, name) for name in names}
    sheets = _read_sheets(workbook, path, {name: x for name, x in extents.items() if not x.stray})
    names = [name for name in names if extents[name].stray or sheets[name].height]
    if len(names) > 1:  # a single cell is no table, and nor is a sheet of notes
        names = [name for name in names if extents[name].filled != 1] or names
        numeric = [n for n in names if (_has_numbers(sheets[n]) if n in sheets else extents[n].has_numbers)]
        names = numeric or names
    if len(names) > 1:
        raise InputError(f"{path} has the sheets {listed(map(quoted, names))}; choose one with --sheet")
    if not names:
        raise InputError(f"{path} has no rows of data")
    if stray := extents[names[0]].stray:
        raise stray_cell(path, names[0], stray)
    return sheets[names[0]]


def _read_sheets(
    workbook: CalamineWorkbook, path: Path, extents: dict[str, Extent]
) -> dict[str, CalamineSheet]:
    """Where memory runs out, calamine aborts the process."""
    cells = sum(extent.area for extent in extents.values())
    limits.check_count(cells, MAX_CELLS, f"cells, empty ones included, in the sheets of {path}")
    limits.check_fits_in_memory(str(path), cells * _BYTES_PER_CELL)
    return {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in extents}


def _has_numbers(sheet: CalamineSheet) -> bool:
    rows = islice(sheet.iter_rows(), (sheet.start or (0, 0))[0], None)
    return any(is_numeric(_text(cell, ".").strip()) for cells in rows for cell in cells)


def _text(cell: Any, decimal: str) -> str:
    """`repr` gives the shortest digits that read back as the same float."""
    return repr(cell).removesuffix(".0").replace(".", decimal) if isinstance(cell, float) else str(cell)
