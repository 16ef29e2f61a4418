"""Plain records of the optimiser that trained a model: its settings, and the state it would resume from."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Literal, NamedTuple

from hesscli.arrays import Array, short_repr
from hesscli.errors import InputError

Form = Literal["keras", "keras-legacy", "torch"]  # whose arithmetic; see engine/updates.py
FAMILIES = {
    "SGD": "SGD",
    "RMSprop": "RMSprop",
    "Adam": "Adam",
    "AdamW": "Adam",
}  # of those that are simulated
NOT_SIMULATED = f"hesscli simulates only {', '.join(FAMILIES)}"

# The slots of a state, each with an array for every tensor.
MOMENTUM = "momentum"  # signed as a gradient is
SECOND_MOMENT = "second_moment"
MAX_SECOND_MOMENT = "max_second_moment"
MEAN_GRADIENT = "mean_gradient"


class UpdateRule(NamedTuple):
    family: str  # SGD, RMSprop or Adam
    form: Form
    learning_rate: float | None = None  # of the next step
    momentum: float = 0.0  # Adam's beta_1
    rho: float = 0.0  # the second moment's decay: Adam's beta_2, and torch's alpha
    epsilon: float = 0.0
    nesterov: bool = False
    dampening: float = 0.0
    centered: bool = False
    amsgrad: bool = False
    coupled_decay: float = 0.0  # this times the weights is added to the gradient
    decoupled_decay: float = 0.0  # each step takes off this times the learning rate times the weights
    clipnorm: float = 0.0  # of each tensor. This and the next two are off at 0.
    global_clipnorm: float = 0.0
    clipvalue: float = 0.0
    accumulation: int = 1  # the batches whose gradients one step averages

    @classmethod
    def default(cls, name: str, form: Form) -> "UpdateRule":
        """Return the framework's default settings of one of `FAMILIES`, without a rate."""
        family, is_torch = FAMILIES[name], form == "torch"
        if family == "SGD":
            return cls(family, form)
        epsilon = 1e-8 if is_torch else 1e-7
        if family == "RMSprop":
            return cls(family, form, rho=0.99 if is_torch else 0.9, epsilon=epsilon)
        decay = 0.0 if name == "Adam" else 0.01 if is_torch else 0.004
        return cls(family, form, momentum=0.9, rho=0.999, epsilon=epsilon, decoupled_decay=decay)

    @property
    def slots(self) -> tuple[str, ...]:
        """Those that it keeps, in the order in which Keras stores them."""
        if self.family == "Adam":
            return (MOMENTUM, SECOND_MOMENT, MAX_SECOND_MOMENT)[: 2 + self.amsgrad]
        kept = {
            SECOND_MOMENT: self.family == "RMSprop",
            MOMENTUM: self.momentum,
            MEAN_GRADIENT: self.centered,
        }
        return tuple(slot for slot in kept if kept[slot])

    def checked(self) -> "UpdateRule":
        """Return the rule, once each number is known to be within its range."""
        for name, value in zip(self._fields[2:], self[2:], strict=True):
            is_fraction = name in ("momentum", "rho", "dampening")
            if isinstance(value, int | float) and not (
                isfinite(value) and value >= 0 and (value < 1 or not is_fraction)
            ):
                raise InputError(f"its {name} of {value:g} is out of range")
        if self.family != "SGD" and not self.epsilon:
            raise InputError("its epsilon is 0, so that a step may be infinite")
        return self


@short_repr
class ParameterGroup(NamedTuple):
    """Tensors with one rule and one count of steps."""

    rule: UpdateRule
    tensors: tuple[str, ...]  # their labels
    steps: int | None = 0  # taken so far; None where the file does not count them
    # By slot, an array for each tensor. A slot that is absent starts from zero. None: the state is not known.
    state: Mapping[str, tuple[Array, ...]] | None = {}

    def only(self, labels: Container[str]) -> "ParameterGroup":
        """Return the group without its other tensors."""
        kept = [place for place, label in enumerate(self.tensors) if label in labels]
        state = self.state and {slot: tuple(arrays[k] for k in kept) for slot, arrays in self.state.items()}
        return self._replace(tensors=tuple(self.tensors[k] for k in kept), state=state)

    def checked(self) -> "ParameterGroup":
        """Return the group, once its state is known to be one that training can leave."""
        for slot, arrays in (self.state or {}).items():
            is_square = slot in (SECOND_MOMENT, MAX_SECOND_MOMENT)
            for label, array in zip(self.tensors, arrays, strict=True):
                low, high = array.min(initial=0), array.max(initial=0)
                if (
                    array.dtype.kind != "f"
                    or not isfinite(float(low) + float(high))
                    or (is_square and low < 0)
                ):
                    raise InputError(f"its state does not fit: {label} has no valid {slot.replace('_', ' ')}")
        return self


@short_repr
@dataclass(frozen=True)
class Optimizer:
    name: str  # empty for a state that was saved without its settings
    momentum: float = 0.0
    decoupled_decay: float = 0.0  # as in `UpdateRule`
    coupled_decay: float = 0.0  # likewise; the highest of its groups'
    undecayed: tuple[str, ...] = ()  # the labels of the tensors that the coupled decay spares
    decay_refusal: str | None = None  # why the coupled decay cannot be made a part of the loss
    # The rest is read only for those who ask for the state, which is up to four times the weights.
    groups: tuple[ParameterGroup, ...] = field(default=(), compare=False)
    refusal: str | None = field(default=None, compare=False)  # why it cannot be resumed as it stands
    rate_refusal: str | None = field(default=None, compare=False)  # why its rate is not known
    rate_note: str | None = field(default=None, compare=False)  # why its rate may be out of date
    notes: tuple[str, ...] = field(default=(), compare=False)  # on how it was read
    bare_state: tuple[Array, ...] = field(default=(), compare=False)  # Keras's list, where there is no name

    @property
    def equivalent_decay(self) -> float | None:
        """The penalty's rate at which the loss is stationary where the steps end; None if there is none.

        SGD's step settles at -lr g / (1 - momentum), with Nesterov's too, and then cancels the decay where
        g + (1 - momentum) decay w = 0. Other optimisers scale each weight's step by its own history.
        A coupled decay is the gradient of a penalty, whatever the optimiser.
        """
        if self.coupled_decay:
            return None if self.decay_refusal else self.coupled_decay
        return self.decoupled_decay * (1 - self.momentum) if self.name == "SGD" else None

    @property
    def decay_text(self) -> str:
        return f"{self.name}'s weight decay of {self.coupled_decay or self.decoupled_decay:g}"

    @property
    def omitted_decay(self) -> str | None:
        """A clause on a weight decay that has no equivalent, if there is one."""
        if not (self.coupled_decay or self.decoupled_decay) or self.equivalent_decay is not None:
            return None
        return f"{self.decay_text} {self.decay_refusal or 'is decoupled (not an L2 penalty)'}"
