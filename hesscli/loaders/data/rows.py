"""Arrays that know where they came from, so that a fault is named by its row and column."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import InputError
from hesscli.spelling import flag

# Whatever looks at every value works in blocks, so that its memory does not grow with the rows.
BLOCK_VALUES = 1 << 16
TRUTH_VALUES = {"false": 0.0, "true": 1.0}
# As spreadsheets, R and pandas write a missing value. One is a class only if the user lists it.
MISSING = frozenset({"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "null"})


@dataclass(frozen=True, eq=False)
class Rows:
    values: Array  # (N, ...)
    origin: str  # such as "'y' in data.npz"
    names: tuple[str, ...] | None = None  # for text, of which `values` then holds the positions here
    locate: Callable[[int, int], str] | None = None  # words for (row, flat position in the row)
    names_are_classes: bool = False  # as folders' names are, even where one looks like a number or a gap

    @classmethod
    def of(cls, array: Array, origin: str, verbatim: bool = False) -> "Rows":
        """Return an array's rows. Its text is trimmed and read as numbers if it can be, unless `verbatim`."""
        if array.ndim == 0 or array.size == 0:
            raise InputError(f"{origin} holds no rows: its shape is {array.shape}")
        if array.dtype.kind not in "UO":
            return cls(array, origin)
        codes: dict[str, int] = {}

        def encoded(part: Array) -> Array:
            found = [codes.setdefault(word, len(codes)) for word in part.ravel().tolist()]
            return np.reshape(found, part.shape)

        rows = cls(mapped(array, encoded, np.int32), origin)
        return replace(rows, names=tuple(codes)) if verbatim else rows.spelling([w.strip() for w in codes])

    @property
    def shape(self) -> Shape:
        """The shape of one row."""
        return self.values.shape[1:]

    def holding(self, values: Array) -> "Rows":
        return replace(self, values=values, names=None)

    def reshaped(self, shape: Shape) -> "Rows":
        return replace(self, values=self.values.reshape(len(self.values), *shape))

    def spelling(self, words: list[str]) -> "Rows":
        """Return the `words` at these values' positions: numbers if every word is one, else text."""
        numbers = [number_in(word) for word in words]
        if None in numbers:
            return replace(self, names=tuple(words))
        return self.holding(np.array(numbers)[self.values])

    def find(self, faulty: Callable[[Array], Array]) -> tuple[int, int] | None:
        """Return the first (row, position) that `faulty` marks, given blocks of rows."""
        for block in blocks(self.values):
            marks = faulty(self.values[block])
            if marks.any():
                row, position = divmod(int(marks.argmax()), marks[0].size)
                return block.start + row, position
        return None

    def require(self, sound: Callable[[Array], Array], complaint: str) -> None:
        """Refuse the first value that is not `sound`."""
        if found := self.find(lambda part: ~sound(part)):
            raise self.fault(*found, complaint)

    def fault(self, row: int, position: int, complaint: str) -> InputError:
        """Return the error for one value. The complaint follows "... holds 7, "."""
        value = self.values[row].flat[position]
        shown = f"{value:.12g}" if self.names is None else quoted(self.names[value])
        return InputError(f"{self.place(row, position)} holds {shown}, {complaint}")

    def require_numbers(self) -> None:
        if self.names is not None:
            numeric = np.array([number_in(name) is not None for name in self.names])
            self.require(lambda codes: numeric[codes], "which is not a number")
        if self.values.dtype.kind == "f":
            self.require(np.isfinite, "which is not a finite number; fill it in or remove the row")

    def place(self, row: int, position: int) -> str:
        if self.locate is not None:
            return self.locate(row, position)
        index = (row, *np.unravel_index(position, self.shape))
        return f"entry [{', '.join(map(str, index))}] of {self.origin}"


class MemoryArray(NamedTuple):
    """An array or data frame that a Python caller passes. It is looked at only if it is used."""

    source: Mapping[Any, Any]  # it may read on demand, as `np.load` does for an .npz file
    key: Any

    def column_names(self) -> tuple[str, ...]:
        """Return a data frame's, unless they are only numbers. An array has none."""
        names = tuple(getattr(self.source[self.key], "columns", ()))
        return names if all(isinstance(name, str) for name in names) else ()

    def read(self) -> Array:
        """Return a view that nothing of ours can write through, since scaling works in place where it can."""
        where = f"{str(self.key)!r} in the data"
        try:
            array = np.asarray(value := self.source[self.key])
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{where} is not an array: {' '.join(str(error).split())}") from None
        if np.ma.is_masked(value):
            raise InputError(f"{where} has masked values; fill them in or remove their rows")
        if array.dtype.kind in "OST":  # how pandas and Python hold text
            words = (x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat)
            array = np.fromiter(words, object, array.size).reshape(array.shape)
        if array.dtype.kind not in "biufUO":
            raise InputError(f"{where} holds {array.dtype}, not real numbers")
        view = array.view()
        view.flags.writeable = False
        return view


def blocks(array: Array) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // max(1, prod(array.shape[1:])))
    return (slice(start, start + step) for start in range(0, len(array), step))


def evenly_spaced(array: Array) -> Array:
    """Return a sample of the rows, of about a million values at most."""
    return array[:: 1 + array.size // (16 * BLOCK_VALUES)]


def subsample(total: int, wanted: int | None, seed: int) -> tuple[slice | Indices, list[str]]:
    """Return which of `total` rows are used, in their own order, and a note on the choice."""
    if wanted is None:
        return slice(total), []
    if wanted >= total:
        return slice(total), [f"{flag('rows', wanted)} leaves all {total:,} rows."]
    chosen = np.sort(np.random.default_rng(seed).choice(total, wanted, replace=False, shuffle=False))
    return chosen, [f"A random subsample of {wanted:,} of the {total:,} rows is used, from seed {seed}."]


def mapped(array: Array, function: Callable[[Array], Array], dtype: np.dtype | type) -> Array:
    """Return an elementwise function of a large array, without its temporaries."""
    result = np.empty(array.shape, dtype)
    for block in blocks(array):
        result[block] = function(array[block])
    return result


def is_index(values: Array, count: int | Indices) -> Array:
    """Return which values are whole numbers from 0 to count - 1."""
    exact = values.astype(np.float64)  # half precision would round the count
    return (exact >= 0) & (exact < count) & (exact == np.floor(exact))


def number_in(word: str) -> float | None:
    try:
        return None if "_" in word else float(word)  # Python alone reads 1_2 as twelve
    except ValueError:
        return TRUTH_VALUES.get(word.lower())


def matching_name(wanted: str, names: Collection[str]) -> str | None:
    """Return the name as written, or else the only one that differs from it in letter case alone."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.casefold() == wanted.casefold()]
    if len(alike) > 1:
        raise InputError(f"{quoted(wanted)} could be any of {listed(map(quoted, alike))}")
    return alike[0] if alike else None


def quoted(word: str) -> str:
    return repr(word if len(word) <= 40 else f"{word[:37]}...")


def listed(words: Iterable[str], most: int = 12) -> str:
    words = list(words)
    if len(words) > most:
        return f"{', '.join(words[: most - 2])}, ..., {words[-1]} ({len(words):,} in all)"
    return ", ".join(words) or "none"


def shape_text(shape: tuple[int | None, ...], rows: object = "rows") -> str:
    sizes = ", ".join("any" if size is None else str(size) for size in shape)
    return f"({rows}, {sizes})" if shape else f"({rows},)"
