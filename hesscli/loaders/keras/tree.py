"""A model as Keras nests it, before it is flattened into layers and calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from hesscli.loaders.keras.nodes import Node
from hesscli.loaders.keras.serialized import Port
from hesscli.network.records import Layer

Path = tuple[str | int, ...]  # of a tensor within a model's list or map of inputs or outputs


@dataclass(eq=False)
class Leaf:
    """One mention of a layer. A layer that two nested models share is mentioned in both."""

    layer: Layer  # its arrays are filled in later
    own_name: str  # within any TimeDistributed, whose name `layer` has
    twin: "Leaf | None" = None  # an earlier mention that may be the same layer
    tied: bool = False  # whether the stored weights show that it is


@dataclass(frozen=True)
class Placeholder:
    """An InputLayer."""

    batch_shape: object  # as stored, perhaps None; only the outermost model's matter


@dataclass
class Member:
    name: str
    class_name: str
    body: "Leaf | Tree | Placeholder"
    nodes: list[Node] = field(default_factory=list)
    wrappers: int = 0  # TimeDistributed, around the body
    marked_shared: bool = False  # Keras noted that it had met this object before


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
