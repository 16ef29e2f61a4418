"""What was differentiated: the facts that every report opens with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hesscli.network.records import DataSource, Reduction

LossSource = Literal["model", "option", "fallback"]


@dataclass(frozen=True)
class LossSetting:
    output: str
    name: str
    reduction: Reduction
    weight: float
    from_logits: bool  # a cross-entropy computed from the logits, and so never clipped
    options: Mapping[str, Any]  # those that a user sets, where they are not zero

    @property
    def text(self) -> str:
        details = [f"{name.replace('_', ' ')} {value:g}" for name, value in self.options.items()]
        if self.weight != 1:
            details.append(f"weight {self.weight:g}")
        return ", ".join([f"{self.name} from the logits" if self.from_logits else self.name, *details])


@dataclass(frozen=True)
class Setting:
    path: str | None  # None for a model made in memory
    origin: str
    weights: int  # that are differentiated
    trainable_weights: int  # in the whole model
    layers: tuple[str, ...] | None  # chosen by `layers`; None: all
    losses: tuple[LossSetting, ...]
    loss_source: LossSource | None
    penalties: bool  # whether the model has weight or activity penalties, which the loss includes
    data_source: DataSource | None
    data_path: str | None
    samples: int | None
    classes: Mapping[str, tuple[str, ...]]  # by output, in the order of the labels
    notes: tuple[str, ...]  # what was done to the weights and the rows
    seed: int
    loss: float | None  # this and the rest need data and a loss
    weight_penalty: float | None
    gradient_norm: float | None
    accuracy: Mapping[str, float]  # by output, for classifiers
