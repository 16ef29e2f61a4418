"""The table of layer kinds, which loaders and lowering both read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hesscli.arrays import Array, Indices
from hesscli.errors import UnsupportedError
from hesscli.network.builder import Tensor
from hesscli.network.records import Layer

Options = Mapping[str, Any]
Lowering = Callable[..., Tensor | Sequence[Tensor]]
LoweringT = TypeVar("LoweringT", bound=Lowering)


@dataclass(frozen=True)
class BoundLayer:
    """A layer as its lowering sees it."""

    name: str
    options: Options  # with the kind's defaults filled in
    positions: Mapping[str, Indices]  # of each weight array, in its own shape, for `Builder.weights`
    values: Mapping[str, Array]  # for arrays that are constants, such as moving statistics


@dataclass(frozen=True)
class Kind:
    lower: Lowering  # (builder, layer, *arguments, **keywords)
    defaults: Options  # every option that changes the numbers
    weight_names: Callable[[Options], Sequence[str]]  # in the order of Keras's `layer.weights`
    statistics: frozenset[str]  # the last parts of those names that are never trained


KINDS: dict[str, Kind] = {}


def layer_kind(
    *names: str,
    weights: Callable[[Options], Sequence[str]] = lambda _: (),
    statistics: Sequence[str] = (),
    **defaults: Any,
) -> Callable[[LoweringT], LoweringT]:
    """Register a lowering under Keras's class names."""

    def register(lower: LoweringT) -> LoweringT:
        KINDS.update(dict.fromkeys(names, Kind(lower, defaults, weights, frozenset(statistics))))
        return lower

    return register


def kind_of(layer: Layer) -> Kind:
    if layer.kind not in KINDS:
        raise UnsupportedError(f"layer {layer.name!r} is a {layer.kind}, which hesscli does not read")
    return KINDS[layer.kind]


def options_of(layer: Layer) -> Options:
    """The layer's options over its kind's defaults. One that is not understood is refused, never ignored."""
    defaults = kind_of(layer).defaults
    for option in layer.options.keys() - defaults.keys():
        raise UnsupportedError(f"layer {layer.name!r} has the option {option!r}, which hesscli does not know")
    return {**defaults, **layer.options}


def weight_names(layer: Layer) -> Sequence[str]:
    """The arrays that the layer must hold. Its `weights` need not be filled in yet."""
    return kind_of(layer).weight_names(options_of(layer))


def is_trained(layer: Layer, weight: str) -> bool:
    return layer.trainable and weight.rpartition("/")[2] not in kind_of(layer).statistics
