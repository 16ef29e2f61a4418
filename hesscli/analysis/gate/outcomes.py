"""The tests that a model is put to, and how each came out."""

from dataclasses import dataclass

from hesscli.analysis.gate.estimates import Entry
from hesscli.analysis.gate.readings import Block
from hesscli.network.layout import Layout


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


def block_labels(layout: Layout, block: Block) -> tuple[str, str]:
    return layout.tensors[block[0]].label, layout.tensors[block[1]].label


def entry_labels(layout: Layout, entry: Entry) -> tuple[str, str]:
    return layout.label(entry[0]), layout.label(entry[1])


def block_of(layout: Layout, entry: Entry) -> Block:
    row, column = (layout.tensors.index(layout.tensor_at(position)) for position in entry)
    return row, column
