"""Columns of categories, encoded as `pandas.get_dummies` encodes what `pandas.read_csv` gives it."""

import re
from collections.abc import Iterator, Sequence
from math import isnan
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.loaders.data.rows import Rows, listed, number_in, quoted

# What pandas reads as missing. Unlike "?" and "-", these are no category.
_NOT_AVAILABLE = frozenset(
    {"", "#N/A", "#N/A N/A", "#NA", "<NA>", "N/A", "NA", "NULL", "None", "n/a", "null"}
)
_NOT_AVAILABLE |= {"NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}

# A misspelling is among the rarest few, is ten times rarer than its word, and resembles or contains it.
_SUSPECTS, _RARER, _ALIKE = 8, 10, 0.75


class Categories(NamedTuple):
    names: tuple[str, ...]  # sorted: by value if all are numbers or truth values, and otherwise as text
    codes: Array  # (N,): each row's place among the names, or -1 for a missing value

    @classmethod
    def of(cls, rows: Rows, known: tuple[str, ...] | None = None) -> "Categories":
        """Return the categories of an (N, 1) column of words. If some are `known`, no other may occur."""
        assert rows.names is not None
        names = (
            _sorted([word for word in rows.names if word not in _NOT_AVAILABLE]) if known is None else known
        )
        by_text = {name: place for place, name in enumerate(names)}
        by_value = {x: place for name, place in by_text.items() if (x := number_in(name)) is not None}

        def place(word: str) -> int:
            if word in _NOT_AVAILABLE:
                return -1
            return by_text.get(word, -2 if (number := number_in(word)) is None else by_value.get(number, -2))

        codes = np.array(list(map(place, rows.names)), np.int32)[rows.values[:, 0]]
        if (unseen := np.flatnonzero(codes == -2)).size:
            complaint = f"which is not among the model's categories ({listed(map(quoted, names), 8)})"
            raise rows.fault(
                int(unseen[0]), 0, f"{complaint}; correct it, or leave the cell empty for no category"
            )
        return cls(names, codes)

    def write(self, columns: Array) -> None:
        """Set the ones in (N, K) columns of zeros, which stand for the last K categories."""
        places = self.codes - (len(self.names) - columns.shape[1])
        rows = np.flatnonzero(places >= 0)
        columns[rows, places[rows]] = 1

    def misspellings(self) -> Iterator[tuple[str, str]]:
        """Yield each name that looks like a slip for another, and that other. Other digits are no slip."""
        from difflib import get_close_matches

        counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.names))
        order = np.argsort(counts, kind="stable").tolist()
        folded = [name.casefold() for name in self.names]
        stems = [re.sub(r"[\d.-]", "", name) for name in folded]
        for rank, rare in enumerate(order[:_SUSPECTS]):
            words = {
                folded[other]: self.names[other]
                for other in order[rank + 1 :]
                if (folded[other] == folded[rare] and len(folded[rare]) > 1)  # b and B may be two codes
                or (counts[other] >= _RARER * counts[rare] and stems[other] != stems[rare])
            }
            within = [word for word in words if len(word) > 3 and word in folded[rare]]  # as in markup
            for word in get_close_matches(folded[rare], words, 1, _ALIKE) or within[:1]:
                yield self.names[rare], words[word]

    def summary(self, column: str) -> str:
        missing = np.count_nonzero(self.codes < 0)
        names = (name if name.isprintable() and len(name) < 40 else quoted(name) for name in self.names)
        return f"{column} ({listed(names, 8)}{f'; {missing:,} missing' if missing else ''})"


def _sorted(words: Sequence[str]) -> tuple[str, ...]:
    numbers = {number: word for word in reversed(words) if (number := number_in(word)) is not None}
    if any(number_in(word) is None for word in words) or any(map(isnan, numbers)):
        return tuple(sorted(set(words)))
    return tuple(numbers[number] for number in sorted(numbers))
