"""A sheet of an Excel workbook, read by calamine. Formulas give their saved values; nothing is recomputed.

Calamine allocates the rectangle around a sheet's cells, and aborts the process if memory runs out. So each
sheet's XML is searched first for a cell far from the table.
"""

import re
from collections.abc import Iterator
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError, fromstring

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.archives import decoding, open_zip, read_member
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.rows import listed, matching_name, quoted
from hesscli.loaders.data.tables.dialect import Record, find_dialect
from hesscli.loaders.data.tables.table import DataTable, is_numeric, tidy
from hesscli.loaders.data.tables.text import text_table
from hesscli.spelling import option

MAX_CELLS = 100_000_000
_BYTES_PER_CELL = 32  # calamine holds the whole rectangle, its empty cells included

# A rectangle of fewer cells is read in a tenth of a second. No table that can be used is 98% empty.
_SMALL_AREA = 100_000
_MAX_AREA_PER_CELL = 50
_MAX_SPAN_PER_ROW = 4  # twice what a blank row after each row gives

# A cell with a value or a formula. One that is only formatted has neither, and calamine passes over it.
_FILLED = re.compile(
    rb"""<(?:\w+:)?c((?:\s[^<>]*?)?\sr\s*=\s*["']([A-Za-z]{1,9})(\d{1,12})[^<>]*)(?<!/)>\s*<(?:\w+:)?(?:v|f|is)\b"""
)
_TEXT_TYPE = re.compile(rb"""\st\s*=\s*["'](?:s|str|inlineStr)["']""")


class _Extent(NamedTuple):
    filled: int
    area: int  # of the rectangle around the filled cells
    has_numbers: bool  # other than as text
    stray: str | None  # such as CA1048576: the farthest cell, if the rectangle is large and nearly empty


def read_workbook(path: Path, options: DataOptions) -> DataTable:
    options.refuse("encoding", to=f"{path}, which is not text")
    with (
        decoding(path, "workbook", (CalamineError,)),
        path.open("rb") as file,
        CalamineWorkbook.from_filelike(file) as workbook,
    ):
        sheet = _chosen_sheet(workbook, path, options.sheet)
    records = partial(_records, sheet, path, options.decimal or ".")
    return text_table(path, find_dialect(path, {None: records()}, options), records, sheet.height)


def _records(sheet: CalamineSheet, path: Path, decimal: str) -> Iterator[Record]:
    """Yield the rows that are not blank. Lone cells below the table, each after a blank row, are refused."""
    top, left = sheet.start or (0, 0)
    previous, below_a_table, stray = 0, False, None
    for number, values in enumerate(islice(sheet.iter_rows(), top, None), top + 1):
        cells = [_text(value, decimal) for value in values]
        filled = list(islice((column for column, cell in enumerate(cells) if tidy(cell)), 2))
        if len(filled) == 1 and below_a_table and number > previous + 1:
            stray = stray or f"{_column_letters(left + filled[0] + 1)}{number}"
        elif filled:
            below_a_table, stray = len(filled) > 1, None
        if filled:
            previous = number
            yield number, cells
    if stray:
        raise _stray_cell(path, sheet.name, stray)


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
    extents = {name: _extent(path, name) for name in names}
    areas = {name: extent.area for name, extent in extents.items() if not extent.stray}
    limits.check_count(sum(areas.values()), MAX_CELLS, f"cells, empty ones included, in the sheets of {path}")
    limits.check_fits_in_memory(str(path), sum(areas.values()) * _BYTES_PER_CELL)
    sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in areas}
    names = [name for name in names if extents[name].stray or sheets[name].height]
    if len(names) > 1:  # a single cell is no table, and nor is a sheet of notes
        names = [name for name in names if extents[name].filled != 1] or names
        numeric = [n for n in names if (_has_numbers(sheets[n]) if n in sheets else extents[n].has_numbers)]
        names = numeric or names
    if len(names) > 1:
        choices = listed(map(quoted, names))
        raise InputError(f"{path} has the sheets {choices}; choose one with {option('sheet')}")
    if not names:
        raise InputError(f"{path} has no rows of data")
    if stray := extents[names[0]].stray:
        raise _stray_cell(path, names[0], stray)
    return sheets[names[0]]


def _has_numbers(sheet: CalamineSheet) -> bool:
    rows = islice(sheet.iter_rows(), (sheet.start or (0, 0))[0], None)
    return any(is_numeric(_text(cell, ".").strip()) for cells in rows for cell in cells)


def _text(cell: Any, decimal: str) -> str:
    """Return the cell as text. `repr` gives the shortest digits that read back as the same float."""
    return repr(cell).removesuffix(".0").replace(".", decimal) if isinstance(cell, float) else str(cell)


def _extent(path: Path, sheet: str) -> _Extent:
    filled, has_numbers = 0, False
    rows: dict[int, bytes] = {}  # the address of one cell in each row, and in each column
    by_letters: dict[bytes, bytes] = {}
    for cell in _FILLED.finditer(_sheet_xml(path, sheet)):
        filled += 1
        has_numbers = has_numbers or not _TEXT_TYPE.search(cell[1])
        rows[int(cell[3])] = by_letters[cell[2]] = cell[2] + cell[3]
    if not filled:
        return _Extent(0, 0, False, None)
    columns = {_column_number(letters): address for letters, address in by_letters.items()}
    area = _span(rows) * _span(columns)
    is_dense = area <= _MAX_AREA_PER_CELL * filled and _span(rows) <= _MAX_SPAN_PER_ROW * len(rows)
    if area <= _SMALL_AREA or is_dense:
        return _Extent(filled, area, has_numbers, None)
    emptier = max(rows, columns, key=lambda axis: _span(axis) / len(axis))
    middle = median_low(emptier)
    farthest = max(emptier, key=lambda place: abs(place - middle))
    return _Extent(filled, area, has_numbers, emptier[farthest].decode())


def _stray_cell(path: Path, sheet: str, cell: str) -> InputError:
    return InputError(
        f"cell {cell} of sheet {quoted(sheet)} in {path} is filled, but is outside the table; delete it"
    )


def _column_letters(number: int) -> str:
    """Return A for 1, and AA for 27."""
    return _column_letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters.upper(), 0)


def _span(axis: dict[int, bytes]) -> int:
    return max(axis) - min(axis) + 1


def _sheet_xml(path: Path, sheet: str) -> bytes:
    """Return a sheet's XML. workbook.xml gives it an id, and the relationships give that id's member."""
    with open_zip(path) as archive, decoding(path, "workbook", (ParseError, LookupError, ValueError)):
        members = {name.lower(): name for name in archive.namelist()}
        book = fromstring(read_member(archive, members["xl/workbook.xml"]))
        links = fromstring(read_member(archive, members["xl/_rels/workbook.xml.rels"]))
        (entry,) = (entry for entry in book.iterfind("{*}sheets/*") if entry.get("name") == sheet)
        (link,) = (value for key, value in entry.items() if key.endswith("}id"))
        target = {each.get("Id"): each.get("Target", "") for each in links}[link].lower()
        return read_member(archive, members["xl/" + target.removeprefix("/").removeprefix("xl/")])
