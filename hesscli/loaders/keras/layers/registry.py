"""The table of layer kinds, which loaders and lowering both read."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from hesscli.arrays import Array, Indices, Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.keras.options import KERAS_VERSION, LayerOption, listed
from hesscli.network.records import Layer
from hesscli.network.tensor import ShapeError, Tensor

Options = Mapping[str, Any]
Lowering = Callable[..., Tensor | Sequence[Tensor]]
LoweringT = TypeVar("LoweringT", bound=Lowering)


@dataclass(frozen=True)
class LayerKind:
    """Keras keeps masks and logits on the tensor object. So `lower` returns its very argument where Keras's
    layer does, as Dropout does at inference, and otherwise a new `Tensor`.
    """

    lower: Lowering  # (builder, layer, *arguments, **keywords), whose annotations are enforced
    options: Mapping[str, LayerOption]  # every option that changes the numbers
    weights: Callable[[Options], Sequence[str]] = lambda _: ()  # names, in the order of `layer.weights`
    outputs: Callable[[Options], int] = lambda _: 1  # how many tensors it returns when given only its input
    statistics: Collection[str] = ()  # the last parts of those names that are never trained
    ignored: Collection[str] | Literal["all"] = ()  # keys of Keras's config that change nothing at inference
    differs_in_training: bool = False
    positionwise: bool = False  # it treats every position alike, provided that any `axis` is -1

    def ignores(self, key: str) -> bool:
        return key not in self.options and (self.ignored == "all" or key in self.ignored)

    def checked(self, given: Options) -> Options:
        """Return these options over the defaults. One that is not understood is refused, never ignored."""
        for name in given:
            if name not in self.options and not self.ignores(name):
                raise UnsupportedError(f"the option {name!r} is not one that hesscli knows")
        return {name: option.checked(name, given) for name, option in self.options.items()}


KINDS: dict[str, LayerKind] = {}


def layer_kind(
    *names: str, options: Mapping[str, LayerOption] | None = None, **fields: Any
) -> Callable[[LoweringT], LoweringT]:
    """Return a decorator that registers a lowering under Keras's class names, as a `LayerKind`."""

    def register(lower: LoweringT) -> LoweringT:
        kind = LayerKind(lower, {**(options or {}), "keras_version": KERAS_VERSION}, **fields)
        KINDS.update(dict.fromkeys(names, kind))
        return lower

    return register


def with_bias(*names: str) -> Callable[[Options], Sequence[str]]:
    return lambda options: [*names, "bias"] if options["use_bias"] else names


@dataclass(frozen=True)
class BoundLayer:
    """A layer as its lowering sees it."""

    kind: str
    options: Options  # checked, with the kind's defaults filled in
    positions: Mapping[str, Indices]  # of each weight array, in its own shape, for `Builder.weights`
    values: Mapping[str, Array]  # for arrays that are constants, such as moving statistics

    def __getitem__(self, option: str) -> Any:
        return self.options[option]

    @property
    def rank(self) -> int:
        """Its count of spatial axes: the digit in a kind such as Conv2DTranspose, or else an image's two."""
        return int(next(filter(str.isdigit, self.kind), 2))

    def since(self, major: int, minor: int = 0) -> bool:
        """Return whether the layer was saved by this version of Keras or a later one."""
        return tuple(self["keras_version"]) >= (major, minor)

    def weight(self, name: str, *shape: int | None) -> Indices:
        """Return the positions of an array that must have this shape. None stands for any size."""
        found = self.positions[name].shape
        if len(found) != len(shape) or any(
            n not in (None, size) for n, size in zip(shape, found, strict=True)
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ShapeError(f"its {name} has shape {found}, but its input and options need ({expected})")
        return self.positions[name]

    def bias(self, *shape: int) -> Indices | None:
        return self.weight("bias", *shape) if "bias" in self.positions else None

    def per_axis(self, option: str, rank: int) -> Shape:
        """Return an option that holds one number for each of `rank` axes, or one for them all."""
        values = listed(self[option])
        if len(values) not in (1, rank):
            raise InputError(f"the option {option!r} must hold {rank} numbers, not {len(values)}")
        return tuple(values * (rank // len(values)))

    def within(self, prefix: str) -> "BoundLayer":
        """Return the same layer, seeing only the arrays named prefix/..., by the rest of their names."""
        names = {name.removeprefix(f"{prefix}/"): name for name in self.values if name.startswith(prefix)}
        positions = {short: self.positions[name] for short, name in names.items()}
        values = {short: self.values[name] for short, name in names.items()}
        return BoundLayer(self.kind, self.options, positions, values)

    def as_kind(self, kind: str, options: Options) -> "BoundLayer":
        """Return another layer with these arrays, saved by the same version."""
        checked = named_kind(kind).checked({**options, "keras_version": self["keras_version"]})
        return BoundLayer(kind, checked, self.positions, self.values)


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Say in any refusal which layer it concerns."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"layer {layer!r}: {error}") from None


def named_kind(name: str) -> LayerKind:
    if name not in KINDS:
        raise UnsupportedError(f"hesscli does not read layers of the kind {name!r}")
    return KINDS[name]


def kind_of(layer: Layer) -> LayerKind:
    with naming(layer.name):
        return named_kind(layer.kind)


def weight_names(layer: Layer) -> Sequence[str]:
    """Return the arrays that the layer must hold. Its `weights` need not be filled in yet."""
    with naming(layer.name):
        kind = named_kind(layer.kind)
        return kind.weights(kind.checked(layer.options))


def output_count(layer: Layer) -> int:
    kind = KINDS[layer.kind]
    return kind.outputs(kind.checked(layer.options))


def is_trained(layer: Layer, weight: str) -> bool:
    return layer.trainable and weight.rpartition("/")[2] not in KINDS[layer.kind].statistics
