"""A block is one weight tensor against another. Each is judged at its own scale."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from hesscli.arrays import Array, Indices, short_repr
from hesscli.network.layout import Layout

Block = tuple[int, int]  # two tensors, by their places in the layout
Entry = tuple[int, int]  # two weights, by their positions

BARS_TO_BE_WRONG = 10  # error bars by which a miss must pass the tolerance
NEGLIGIBLE = 1e-14  # of the largest value anywhere: a miss below it proves nothing


class Status(IntEnum):
    """Of a block. Where readings differ, the highest holds."""

    UNRESOLVED = 0
    GROUPED = 1  # it agreed only in a sum with other blocks, in which a small one could be anything
    ZERO_ON_SAMPLE = 2  # on the rows that were differenced, which says nothing of the others
    ZERO = 3
    CONFIRMED = 4
    WRONG = 5


UNVERIFIED = Status.UNRESOLVED, Status.GROUPED, Status.ZERO_ON_SAMPLE


_TALLIED = {
    Status.WRONG: "wrong",
    Status.CONFIRMED: "confirmed",
    Status.ZERO: "zero",
    Status.ZERO_ON_SAMPLE: "zero on the sample that was differenced",
    Status.GROUPED: "tested only in sums with others",
    Status.UNRESOLVED: "unresolved",
}


@short_repr
@dataclass(frozen=True)
class Blocks:
    """A verdict on each pair of tensors, or for a gradient on each tensor."""

    statuses: Array  # of `Status`; symmetric
    errors: Array  # the miss, over the block's largest value

    def having(self, *statuses: Status) -> list[Block]:
        found = np.isin(self.statuses, statuses)
        return [(int(at[0]), int(at[-1])) for at in np.argwhere(np.triu(found) if found.ndim == 2 else found)]

    @property
    def tally(self) -> str:
        """Such as "8 confirmed, 2 unresolved"."""
        counts = ((len(self.having(status)), words) for status, words in _TALLIED.items())
        return ", ".join(f"{n:,} {words}" for n, words in counts if n or words == "confirmed")

    @property
    def is_wrong(self) -> bool:
        return bool((self.statuses == Status.WRONG).any())

    @property
    def is_inconclusive(self) -> bool:
        """Whether round-off hid most blocks, or all that are not zero."""
        hidden = len(self.having(Status.UNRESOLVED))
        zero = len(self.having(Status.ZERO, Status.ZERO_ON_SAMPLE))
        agreed = len(self.having(Status.CONFIRMED, Status.GROUPED))
        return hidden > (agreed + zero if agreed else 0)

    @property
    def worst(self) -> Block:
        """The largest error among the wrong blocks, or else among the confirmed ones."""
        ranks = np.where(np.isin(self.statuses, (Status.ZERO, Status.ZERO_ON_SAMPLE)), 0, self.statuses)
        errors = np.where(ranks == ranks.max(), self.errors, -1)
        return place_of_largest(errors)

    def error(self, block: Block) -> float:
        return float(self.errors[block[: self.errors.ndim]])


def place_of_largest(values: Array) -> tuple[int, int]:
    """A vector's one index is given twice. A NaN counts as the largest."""
    at = np.unravel_index(values.argmax(), values.shape)
    return int(at[0]), int(at[-1])


def floor_under(largest: float) -> float:
    return max(NEGLIGIBLE * largest, float(np.finfo(float).tiny))


def tensor_starts(layout: Layout) -> Indices:
    return np.array([tensor.start for tensor in layout.tensors])


def block_labels(layout: Layout, block: Block) -> tuple[str, str]:
    return layout.tensors[block[0]].label, layout.tensors[block[1]].label


def entry_labels(layout: Layout, entry: Entry) -> tuple[str, str]:
    return layout.label(entry[0]), layout.label(entry[1])


def block_of(layout: Layout, entry: Entry) -> Block:
    row, column = (layout.tensors.index(layout.tensor_at(position)) for position in entry)
    return row, column
