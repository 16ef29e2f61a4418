"""Cells far from a workbook's table, found in its XML before calamine allocates the rectangle around them."""

import re
from functools import reduce
from pathlib import Path
from statistics import median_low
from typing import NamedTuple
from xml.etree.ElementTree import ParseError, fromstring

from hesscli.errors import InputError
from hesscli.loaders.archives import open_zip, read_member
from hesscli.loaders.data.rows import quoted
from hesscli.loaders.signatures import damaged

# A rectangle of fewer cells is read in a tenth of a second. No table that can be used is 98% empty.
_SMALL_AREA = 100_000
_MAX_AREA_PER_CELL = 50
_MAX_SPAN_PER_ROW = 4  # twice what a blank row after each row gives

# A cell with a value or a formula. One that is only formatted has neither, and calamine passes over it.
_FILLED = re.compile(
    rb"""<(?:\w+:)?c((?:\s[^<>]*?)?\sr\s*=\s*["']([A-Za-z]{1,9})(\d{1,12})[^<>]*)(?<!/)>\s*<(?:\w+:)?(?:v|f|is)\b"""
)
_TEXT_TYPE = re.compile(rb"""\st\s*=\s*["'](?:s|str|inlineStr)["']""")


class Extent(NamedTuple):
    filled: int
    area: int  # of the rectangle around the filled cells
    has_numbers: bool  # other than as text
    stray: str | None  # such as CA1048576: the farthest cell, if the rectangle is large and nearly empty


def sheet_extent(path: Path, sheet: str) -> Extent:
    filled, has_numbers = 0, False
    by_row: dict[int, bytes] = {}  # one cell of each row, and of each column
    by_letters: dict[bytes, int] = {}
    for cell in _FILLED.finditer(_sheet_xml(path, sheet)):
        filled += 1
        has_numbers = has_numbers or not _TEXT_TYPE.search(cell[1])
        row, letters = int(cell[3]), cell[2]
        by_row[row], by_letters[letters] = letters, row
    if not filled:
        return Extent(0, 0, False, None)
    rows = {row: (letters, row) for row, letters in by_row.items()}
    columns = {_column_number(letters): (letters, row) for letters, row in by_letters.items()}
    area = _span(rows) * _span(columns)
    is_dense = area <= _MAX_AREA_PER_CELL * filled and _span(rows) <= _MAX_SPAN_PER_ROW * len(rows)
    if area <= _SMALL_AREA or is_dense:
        return Extent(filled, area, has_numbers, None)
    emptier = max(rows, columns, key=lambda axis: _span(axis) / len(axis))
    middle = median_low(emptier)
    letters, row = emptier[max(emptier, key=lambda place: abs(place - middle))]
    return Extent(filled, area, has_numbers, f"{letters.decode()}{row}")


def stray_cell(path: Path, sheet: str, cell: str) -> InputError:
    return InputError(
        f"cell {cell} of sheet {quoted(sheet)} in {path} is filled, and lies apart from the table; delete it"
    )


def column_letters(number: int) -> str:
    """1 gives A, and 27 gives AA."""
    return column_letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters.upper(), 0)


def _span(axis: dict[int, tuple[bytes, int]]) -> int:
    return max(axis) - min(axis) + 1


def _sheet_xml(path: Path, sheet: str) -> bytes:
    """workbook.xml gives each sheet an id, and its relationships give that id's member of the archive."""
    with open_zip(path) as archive:
        members = {name.lower(): name for name in archive.namelist()}
        try:
            book, links = (
                fromstring(read_member(archive, members[name]))
                for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
            )
            (entry,) = (entry for entry in book.iterfind("{*}sheets/*") if entry.get("name") == sheet)
            (link,) = (value for key, value in entry.items() if key.endswith("}id"))
            target = {each.get("Id"): each.get("Target", "") for each in links}[link].lower()
            return read_member(archive, members["xl/" + target.removeprefix("/").removeprefix("xl/")])
        except (ParseError, LookupError, ValueError) as error:
            raise damaged(path, "workbook", error) from None
