"""Tells which of a file's arrays a model's weights are, whichever reader put them together.

Within `tracking`, every array that is read is a copy that remembers its place. A reader passes such an array
on, whole or as a view, so assigning to a model's weight changes the stored array that it came from. A reader
that makes a new array of one, or drops one that equals another, says so with `follows`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hesscli.arrays import Array

if TYPE_CHECKING:
    from hesscli.loaders.torch.tensors import StoredTensor


class InHdf5(NamedTuple):
    dataset: str


class InNpz(NamedTuple):
    member: str


Changes = list[tuple["InHdf5 | InNpz | StoredTensor", Array]]  # new values, each with its place


@dataclass
class Tracked:
    copies: Changes = field(default_factory=list)
    originals: list[Array] = field(default_factory=list)
    followers: list[tuple[Array, Callable[[], Array]]] = field(default_factory=list)

    def changes(self) -> Changes:
        """Return the stored arrays whose values are no longer those that were read."""
        for stored, values in reversed(self.followers):  # undo the reader's last step first
            stored[...] = values()
        pairs = zip(self.copies, self.originals, strict=True)
        return [(place, new) for (place, new), old in pairs if new.tobytes() != old.tobytes()]


_tracked: ContextVar[Tracked | None] = ContextVar("tracked", default=None)


@contextmanager
def tracking() -> Iterator[Tracked]:
    """Yield the record of the arrays that are read within the block."""
    token = _tracked.set(tracked := Tracked())
    try:
        yield tracked
    finally:
        _tracked.reset(token)


def read_from(place: "InHdf5 | InNpz | StoredTensor", array: Array) -> Array:
    """Return the array that was read at this place or, within `tracking`, its copy."""
    if (tracked := _tracked.get()) is None:
        return array
    tracked.originals.append(array)
    tracked.copies.append((place, copy := np.array(array)))
    return copy


def follows(stored: Array, values: Callable[[], Array]) -> None:
    """Note how to compute an array that the model does not hold from those that it does, once they change."""
    if (tracked := _tracked.get()) is not None:
        tracked.followers.append((stored, values))
