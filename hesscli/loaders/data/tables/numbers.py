"""From cells of text to float64, correctly rounded, with a decimal point or a decimal comma.

Arrays leave Arrow through DLPack, since `to_numpy` imports pandas wherever that is installed.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.rows import quoted
from hesscli.loaders.data.tables.table import Table

_OTHER_MARK = {".": ",", ",": "."}
_PADDING = ' \t\u00a0"'


def _pattern(mark: str, grouped: bool) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}]\d{{3}})+)" if grouped else r"\d+"
    return rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


class NumberReader:
    """Unless it is stated, the mark is settled by the first cells that only one mark can explain."""

    def __init__(self, table: Table, mark: str | None) -> None:
        self.table, self.mark = table, mark
        self.grouped = mark is not None  # whether the other mark may part the thousands

    def settle(self, columns: Mapping[int, pa.Array], first_row: int) -> None:
        """Look at one batch of the numeric columns."""
        text = {index: cells for index, cells in columns.items() if pa.types.is_string(cells.type)}
        if self.mark is not None or not text:
            return
        cells = _trimmed(pa.concat_arrays(list(text.values())))
        rows = len(cells) // len(text)

        def place(index: int) -> str:
            where = self.table.place(first_row + index % rows, list(text)[index // rows])
            return f"{where} holds {quoted(cells[index].as_py())}"

        self._settle(cells, place)

    def read(self, cells: pa.Array, column: int, first_row: int, advice: Callable[[str], str]) -> Array:
        """`advice` says what would mend a cell that is not a number."""
        if not cells.null_count and (self.mark != "," or not pa.types.is_string(cells.type)):
            with suppress(pa.ArrowInvalid):
                return np.from_dlpack(cells.cast(pa.float64()))
        mark = self.mark or "."
        text = _trimmed(cells.cast(pa.string()))
        for truth, digit in (("true", "1"), ("false", "0")):
            text = pc.replace_substring_regex(text, f"(?i)^{truth}$", digit)
        sound = pc.match_substring_regex(text, _pattern(mark, self.grouped))
        if sound.true_count < len(text):
            row = _first(pc.or_kleene(pc.invert(sound), sound.is_null()))
            assert row is not None
            raise InputError(f"{self.table.place(first_row + row, column)} {self._fault(text[row:], advice)}")
        plain = pc.replace_substring(pc.replace_substring(text, _OTHER_MARK[mark], ""), mark, ".")
        return np.from_dlpack(pc.utf8_ltrim(plain, "+").cast(pa.float64()))

    def _settle(self, cells: pa.Array, place: Callable[[int], str]) -> None:
        has_comma = pc.match_substring(cells, ",").true_count
        if not has_comma and self.table.separator != ";":
            self.mark = "."
            return
        fits = {mark: pc.match_substring_regex(cells, _pattern(mark, True)) for mark in _OTHER_MARK}
        proofs = {mark: _first(pc.and_not(fits[mark], fits[other])) for mark, other in _OTHER_MARK.items()}
        point, comma = proofs["."], proofs[","]
        if point is not None and comma is not None:
            raise InputError(f"decimal points and commas are mixed: {place(point)}, and {place(comma)}")
        if point is not None or comma is not None:
            self.mark = "." if comma is None else ","
            other = _OTHER_MARK[self.mark]
            self.grouped = bool(pc.match_substring_regex(cells, rf"[{other}]\d{{3}}[.,]\d").true_count)
        elif (unclear := _first(pc.and_(fits["."], pc.match_substring_regex(cells, "[.,]")))) is not None:
            raise InputError(
                f"{place(unclear)}, where the mark could start decimals or part thousands;"
                " name the decimal mark with --decimal . or --decimal ,"
            )

    def _fault(self, cells: pa.Array, advice: Callable[[str], str]) -> str:
        """What is wrong with the first of these."""
        cell, mark = cells[0].as_py(), self.mark or "."
        if not cell:
            return f"is empty; {advice('')}"
        if any(pc.match_substring_regex(cells[:1], _pattern(m, True)).true_count for m in _OTHER_MARK):
            remedy = (
                "correct it"
                if self.grouped
                else f"if {_OTHER_MARK[mark]!r} parts thousands, add --decimal {mark}"
            )
            return f"holds {quoted(cell)}, yet the decimal mark is {mark!r}; {remedy}"
        return f"holds {quoted(cell)}, which is not a number; {advice(cell)}"


def _trimmed(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_trim(cells, _PADDING), "\u2212", "-")


def _first(marks: pa.BooleanArray) -> int | None:
    found = pc.indices_nonzero(marks)
    return found[0].as_py() if len(found) else None
