"""A model as Keras nests it, before it is flattened into layers and calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hesscli.arrays import Array
from hesscli.loaders.keras.layers import weight_names
from hesscli.loaders.keras.serialized import InboundNode, Port
from hesscli.network.records import Layer

Path = tuple[str | int, ...]  # of a tensor within a model's list or map of inputs or outputs


@dataclass(eq=False)
class Leaf:
    """One mention of a layer. A layer that two nested models share is mentioned in both."""

    layer: Layer  # its arrays are filled in later
    own_name: str  # within any TimeDistributed, whose name `layer` has
    twin: "Leaf | None" = None  # an earlier mention that may be the same layer
    tied: bool = False  # whether the stored weights show that it is

    def fill(self, arrays: Sequence[Array]) -> None:
        self.layer = replace(self.layer, weights=dict(zip(weight_names(self.layer), arrays, strict=True)))


class Placeholder(NamedTuple):
    """An InputLayer."""

    batch_shape: object  # as stored, perhaps None; only the outermost model's matter


@dataclass
class Member:
    name: str
    class_name: str
    body: "Leaf | Tree | Placeholder"
    nodes: list[InboundNode] = field(default_factory=list)
    wrappers: int = 0  # TimeDistributed, around the body

    @property
    def has_weights(self) -> bool:
        return any(weight_names(leaf.layer) for leaf in leaves(self.body))


@dataclass
class Tree:
    members: list[Member]  # in the order of `model.layers`
    inputs: dict[Path, Port]
    outputs: dict[Path, Port]
    sequential: bool
    trainable: bool


def leaves(body: Leaf | Tree | Placeholder) -> Iterator[Leaf]:
    if isinstance(body, Leaf):
        yield body
    elif isinstance(body, Tree):
        for member in body.members:
            yield from leaves(member.body)
