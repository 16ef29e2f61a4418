"""Plain records of a saved model and its data: what loaders yield and lowering reads.

Shapes here are in Keras's order, without the sample axis.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from hesscli.arrays import Array, Shape, short_repr
from hesscli.network.optimizer import Optimizer

if TYPE_CHECKING:
    from hesscli.network.graph import Network
    from hesscli.network.layout import Layout
    from hesscli.network.losses import Loss

T = TypeVar("T")
ClassAxis = Literal["first", "last"]  # of one sample's output
CLASS_AXES: dict[ClassAxis, int] = {"first": 1, "last": -1}
Reduction = Literal["mean", "sum", "mean_with_sample_weight"]  # the last is for losses alone
DataSource = Literal["file", "model", "synthetic"]


class Ref(NamedTuple):
    """A tensor: one output of an input or of a call, by that input's or call's name."""

    source: str
    output: int = 0


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | None, ...]  # None: the data decide, as for a sequence's length


@dataclass(frozen=True)
class Penalty:
    """l1 * sum |v| + l2 * sum v^2."""

    l1: float = 0.0
    l2: float = 0.0


@short_repr
@dataclass(frozen=True)
class Layer:
    name: str  # unique in the model
    kind: str  # a key of `layers.KINDS`, which is Keras's class name; beside a `Program`, only a label
    options: Mapping[str, Any] = field(default_factory=dict)  # JSON values, in Keras 3's spelling
    weights: Mapping[str, Array] = field(default_factory=dict)  # named as by the kind's `weight_names`
    trainable: bool = True
    penalties: Mapping[str, Penalty] = field(default_factory=dict)  # by weight name
    activity_penalty: Penalty | None = None
    activity_reduction: Reduction = "mean"  # over samples; some versions of Keras sum


@dataclass(frozen=True)
class Call:
    """One application of a layer. A shared layer has several, and a nested model is inlined as calls.

    Arguments are those of the layer's `call` in Keras: `Ref`s, lists of them, JSON values or arrays.
    """

    name: str  # unique among inputs and calls; the layer's name for its first call
    layer: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LossSpec:
    loss: "str | Loss"  # a name that `canonical_name` knows, or a formula of the output as it is
    options: Mapping[str, Any] = field(default_factory=dict)  # of `loss_choice.OPTIONS`; see `checked_loss`
    weight: float = 1.0
    reduction: Reduction | None = None  # None: the loss's own, which is a mean except for sse

    @property
    def name(self) -> str:
        return self.loss if isinstance(self.loss, str) else type(self.loss).__name__


@dataclass(frozen=True)
class Output:
    name: str
    tensor: Ref
    loss: LossSpec | None = None
    class_axis: int | None = None  # -1: the last; any other: the first; None: the graph and the labels decide


class Program(Protocol):
    """The graph of a model that is not made of Keras's layers. See `loaders/lowering.py` for the methods.

    It stands in for the model's calls. The weights are still those of the model's layers, so whatever reads,
    changes or freezes them serves both kinds of model.
    """

    @property
    def example_shapes(self) -> tuple[Shape, ...]:
        """Shapes of the inputs that the graph is known to take."""

    def weight_layout(self, model: "Model", selected: Collection[str] | None) -> "Layout": ...

    def lower(
        self, model: "Model", input_shapes: Sequence[Shape], selected: Collection[str] | None
    ) -> "Network": ...


@dataclass(frozen=True)
class WeightDecay:
    """rate / 2 times the sum of the squared trainable weights."""

    rate: float = 0.0
    excluded: tuple[str, ...] = ()  # tensors with any of these in their labels, which may hold wildcards
    frozen_squares: float = 0.0  # the sum for decayed tensors that have since been frozen
    undecayed: tuple[str, ...] = ()  # the whole labels of the tensors that the optimiser spared

    def applies_to(self, label: str) -> bool:
        is_excluded = label in self.undecayed or any(fnmatchcase(label, f"*{x}*") for x in self.excluded)
        return bool(self.rate) and not is_excluded


@short_repr
@dataclass(frozen=True)
class Model:
    inputs: tuple[Input, ...]
    layers: tuple[Layer, ...]  # in the order of Keras's `trainable_weights`
    calls: tuple[Call, ...]  # each after the calls that it reads
    outputs: tuple[Output, ...]
    origin: str = "native"  # for reports, such as "Keras 2.15.0, HDF5"
    # Why the stored loss cannot be used. It is an error only when no other loss is named.
    loss_refusal: str | None = None
    program: Program | None = field(default=None, kw_only=True)  # in place of the calls
    optimizer: Optimizer | None = field(default=None, kw_only=True)  # that trained it
    weight_decay: WeightDecay = field(default=WeightDecay(), kw_only=True)  # a part of the loss

    def input_shapes(self, open_size: int) -> tuple[Shape, ...]:
        return tuple(tuple(size or open_size for size in x.shape) for x in self.inputs)

    def trained_by(self, optimizer: Optimizer | None) -> "Model":
        """Return the model with this optimiser, and the weight decay of the function that it minimises."""
        if optimizer is None:
            return self
        decay = WeightDecay(optimizer.equivalent_decay or 0.0, undecayed=optimizer.undecayed)
        return replace(self, optimizer=optimizer, weight_decay=decay)


@dataclass(frozen=True)
class Dataset:
    """Rows of any real dtype, the sample axis first.

    A target has its output's shape. For a categorical loss it may instead hold integer labels, without
    the class axis. An output that has no loss needs no target.
    """

    inputs: tuple[Array, ...]
    targets: tuple[Array | None, ...]
    source: DataSource = "file"
    notes: tuple[str, ...] = ()  # what was done to the rows, for the head of a report
    # By output, for those that have them: Keras's `sample_weight`, not negative, (N,) or (N, positions...).
    sample_weights: Mapping[int, Array] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.inputs[0])

    def take(self, rows: slice | Array) -> "Dataset":
        targets = tuple(None if target is None else target[rows] for target in self.targets)
        weights = {output: weight[rows] for output, weight in self.sample_weights.items()}
        inputs = tuple(x[rows] for x in self.inputs)
        return Dataset(inputs, targets, self.source, self.notes, sample_weights=weights)

    def has_weight(self) -> Array:
        """Return (N,): False for the rows whose sample weights are zero for every output with a target."""
        weights = [self.sample_weights.get(i) for i, target in enumerate(self.targets) if target is not None]
        given = [u.reshape(len(self), -1).any(1) for u in weights if u is not None]
        return np.any(given, 0) if 0 < len(given) == len(weights) else np.ones(len(self), bool)


def map_all(argument: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Return a call's argument, with each tensor of this kind in it replaced."""
    if isinstance(argument, kind):
        return change(argument)
    if isinstance(argument, list | tuple):
        return [map_all(item, kind, change) for item in argument]
    if isinstance(argument, Mapping):
        return {key: map_all(item, kind, change) for key, item in argument.items()}
    return argument


def find_all(argument: Any, kind: type[T]) -> list[T]:
    found: list[T] = []
    map_all(argument, kind, found.append)
    return found


def dense_stack(layers: Sequence[tuple[Array, Array | None, str]], loss: LossSpec | None = None) -> Model:
    """Return a model from (kernel (in, out), bias or None, activation), with Keras's names for its layers."""
    records = tuple(
        Layer(
            f"dense_{index}" if index else "dense",
            "Dense",
            {"activation": activation, "use_bias": bias is not None},
            {"kernel": kernel} if bias is None else {"kernel": kernel, "bias": bias},
        )
        for index, (kernel, bias, activation) in enumerate(layers)
    )
    sources = ["input", *(layer.name for layer in records)]
    calls = tuple(Call(name, name, (Ref(source),)) for source, name in pairwise(sources))
    output = Output(sources[-1], Ref(sources[-1]), loss)
    return Model((Input("input", (len(layers[0][0]),)),), records, calls, (output,))
