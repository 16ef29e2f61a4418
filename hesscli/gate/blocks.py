"""What the gate finds. A block is one weight tensor against another, and each is judged at its own scale."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from hesscli.arrays import Array, Indices, short_repr
from hesscli.network.layout import Layout

Block = tuple[int, int]  # two tensors, by their places in the layout
Entry = tuple[int, int]  # two weights, by their positions

ERROR_BARS_TO_FAIL = 10  # by which an error must pass the tolerance: a bar is only an order of magnitude
NEGLIGIBLE = 1e-14  # of the largest value, or 50 float64 epsilons: an error below it proves nothing


class BlockStatus(IntEnum):
    """Where two measurements of a block differ, the highest status holds."""

    UNRESOLVED = 0
    GROUPED = 1  # it agreed only in a sum with other blocks, in which a small one could be anything
    ZERO_ON_SAMPLE = 2  # on the data that were differenced, which says nothing of the rest
    ZERO = 3
    CONFIRMED = 4
    WRONG = 5


UNRESOLVED, GROUPED, ZERO_ON_SAMPLE, ZERO, CONFIRMED, WRONG = BlockStatus
UNVERIFIED = UNRESOLVED, GROUPED, ZERO_ON_SAMPLE
_TALLIED = {
    WRONG: "wrong",
    CONFIRMED: "confirmed",
    ZERO: "zero",
    ZERO_ON_SAMPLE: "zero on the rows that were tested",
    GROUPED: "tested only in sums with others",
    UNRESOLVED: "unresolved",
}


@short_repr
@dataclass(frozen=True)
class BlockResults:
    """A verdict on each pair of T tensors, (T, T), or on each tensor's part of a vector, (T,)."""

    statuses: Array  # of `BlockStatus`; symmetric
    errors: Array  # over the block's largest value
    error_bounds: Array | float = np.inf  # how far the block may be from the truth, in scaled units

    def having(self, *statuses: BlockStatus) -> list[Block]:
        found = np.isin(self.statuses, statuses)
        return [(int(at[0]), int(at[-1])) for at in np.argwhere(np.triu(found) if found.ndim == 2 else found)]

    def count(self, *statuses: BlockStatus) -> int:
        return len(self.having(*statuses))

    def only_wrong(self) -> "BlockResults":
        """Return the results of a test that can object to a block, but not vouch for it."""
        is_wrong = self.statuses == WRONG
        return BlockResults(np.where(is_wrong, WRONG, UNRESOLVED), np.where(is_wrong, self.errors, 0))

    @property
    def tally(self) -> str:
        """Such as "8 confirmed, 2 unresolved"."""
        counts = ((self.count(status), words) for status, words in _TALLIED.items())
        return ", ".join(f"{n:,} {words}" for n, words in counts if n or words == "confirmed")

    @property
    def is_wrong(self) -> bool:
        return bool((self.statuses == WRONG).any())

    @property
    def worst(self) -> Block:
        """The largest error among the wrong blocks, or else among the confirmed ones."""
        ranks = np.where(np.isin(self.statuses, (ZERO, ZERO_ON_SAMPLE)), UNRESOLVED, self.statuses)
        return place_of_largest(np.where(ranks == ranks.max(), self.errors, -1))

    def error(self, block: Block) -> float:
        return float(self.errors[block[: self.errors.ndim]])


@dataclass(frozen=True)
class Outcome:
    test: str  # a method, or the option that asked for it
    message: str
    cause: str | None = None  # None if it passed
    factor: float | None = None
    block: Block | None = None  # where it went wrong
    entry: Entry | None = None

    @property
    def passed(self) -> bool:
        return self.cause is None


@dataclass(frozen=True)
class Discrepancy:
    first: str
    second: str
    absolute: float
    relative: float  # to the exact matrix's largest entry, unless that is zero
    entry: Entry
    entries: int  # how many were compared


def discrepancy(
    first: str, second: str, errors: Array, largest: float, entry_at: Callable[[int, int], Entry]
) -> Discrepancy:
    """Return the largest of some absolute `errors`, whose row and column `entry_at` turns into weights."""
    place = place_of_largest(errors)
    error = float(nan_as_inf(errors[place[: errors.ndim]]))
    return Discrepancy(first, second, error, error / (largest or 1), entry_at(*place), errors.size)


def block_statuses(wrong: Array, zero: Array, confirmed: Array) -> Array:
    """Return the first status whose mask holds in each block, or else unresolved."""
    return np.select([wrong, zero, confirmed], [WRONG, ZERO, CONFIRMED], UNRESOLVED)


def place_of_largest(values: Array) -> tuple[int, int]:
    """Return its row and column, or a vector's one index twice. A NaN counts as the largest."""
    at = np.unravel_index(values.argmax(), values.shape)
    return int(at[0]), int(at[-1])


def largest_magnitude(values: Array) -> float:
    return float(max(values.max(), -values.min()))


def nan_as_inf(values: Array) -> Array:
    """Return the values, such that one that overflowed compares as larger than any other."""
    return np.where(np.isnan(values), np.inf, values)


def floor_under(largest: float) -> float:
    return max(NEGLIGIBLE * largest, float(np.finfo(float).tiny))


def tensor_starts(layout: Layout) -> Indices:
    return np.array([tensor.start for tensor in layout.tensors])


def block_labels(layout: Layout, block: Block) -> tuple[str, str]:
    return layout.tensors[block[0]].label, layout.tensors[block[1]].label


def entry_labels(layout: Layout, entry: Entry) -> tuple[str, str]:
    return layout.label(entry[0]), layout.label(entry[1])
