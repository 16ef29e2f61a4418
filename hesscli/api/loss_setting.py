"""Each loss as a report states it, and the notes on where Keras does what a reader would not expect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.network import torch_losses
from hesscli.network.graph import Network, NetworkOutput
from hesscli.network.loss_choice import (
    OF_CLASSES,
    OF_LABELS,
    OPTIONS,
    ChosenLoss,
    canonical_name,
    choose_loss,
    final_activation,
    reduction_of,
)
from hesscli.network.records import Dataset, LossSpec, Model, Reduction
from hesscli.spelling import flag
from hesscli.text import number


@dataclass(frozen=True)
class LossSetting:
    output: str
    name: str
    reduction: Reduction
    weight: float
    from_logits: bool  # a cross-entropy computed from the logits
    options: Mapping[str, Any]  # those that a user sets, where they have an effect

    @property
    def text(self) -> str:
        details = [
            f"{name.replace('_', ' ')} {_some(np.ravel(value))}" for name, value in self.options.items()
        ]
        if self.weight != 1:
            details.append(f"weight {self.weight:g}")
        return ", ".join([f"{self.name} from the logits" if self.from_logits else self.name, *details])


def _some(values: Array) -> str:
    return " ".join(f"{x:g}" for x in values[:12]) + (" ..." if len(values) > 12 else "")


def loss_settings(model: Model, network: Network | None, data: Dataset | None) -> Iterator[LossSetting]:
    for index, output in enumerate(model.outputs):
        if spec := output.loss:
            from_logits = network is not None and choose_loss(spec, network, index, data).from_logits
            name, options = canonical_name(spec.loss), _shown_options(spec)
            yield LossSetting(output.name, name, reduction_of(spec), spec.weight, from_logits, options)


def _shown_options(spec: LossSpec) -> dict[str, Any]:
    defaults = OPTIONS.get(canonical_name(spec.loss), {})
    options = {**(defaults if "gamma" in defaults else {}), **spec.options}
    shown = {
        key: options.get(key) for key in ("delta", "beta", "gamma", "ignore_class", "weight", "pos_weight")
    }
    shown["alpha"] = options.get("alpha") if options.get("apply_class_balancing", True) else None
    shown["label_smoothing"] = options.get("label_smoothing") or None
    return {key: value for key, value in shown.items() if value is not None}


def loss_notes(model: Model, network: Network, data: Dataset | None) -> Iterator[str]:
    """Yield a note on each loss that another back end, shape or order of the outputs would change."""
    for index, output in enumerate(model.outputs):
        if output.loss is None:
            continue
        loss, end = choose_loss(output.loss, network, index, data), network.outputs[index]
        unsuited = "softmax" if loss.name in OF_LABELS else "sigmoid"
        if loss.name in torch_losses.OPTIONS:
            yield from _torch_notes(loss, network, end)
        elif loss.node == end.logits and final_activation(network.graph, end) == unsuited:
            yield (
                f"{loss.name} reads the logits beneath the {unsuited} of {output.name}, as Keras does on"
                " TensorFlow. On JAX or PyTorch it reads the probabilities, and gives another loss."
            )
        if end.class_axis is not None and loss.name in OF_CLASSES:
            axis = "last axis" if end.class_axis == -1 else "axis 1, as in torch"
            yield f"The {loss.channels:,} classes of {output.name} are on its {axis}."
        if loss.is_changed_by_squeezing:
            yield (
                f"The targets of {output.name} lack its last axis of one, so Keras makes one term of its"
                f" {loss.squeezed:,} steps. With that axis each step is a term, which gives another loss."
            )
        if (spreads := loss.options.get("spread_output")) is not None:
            yield (
                f"The means are from {output.name}, and the variances or stds from"
                f" {model.outputs[spreads].name}."
            )


def _torch_notes(loss: ChosenLoss, network: Network, output: NetworkOutput) -> Iterator[str]:
    final = final_activation(network.graph, output)
    if loss.name in (torch_losses.CROSS_ENTROPY, torch_losses.BCE_WITH_LOGITS) and final in (
        "softmax",
        "sigmoid",
    ):
        yield f"{output.name} ends in a {final}, and {loss.name} still treats it as logits, as torch does."
    elif loss.name == torch_losses.NLL and not loss.from_logits:
        yield (
            f"{output.name} does not end in a log_softmax, and {loss.name} still treats it as"
            f" log-probabilities. For logits, use {flag('loss', torch_losses.CROSS_ENTROPY)}."
        )


def decay_note(model: Model) -> str | None:
    """Return a sentence on the optimiser's weight decay, if it has any."""
    optimizer = model.optimizer
    if optimizer is None or not (optimizer.decoupled_decay or optimizer.coupled_decay):
        return None
    if (own := optimizer.equivalent_decay) is None:
        if optimizer.coupled_decay and model.weight_decay.rate:
            return None  # the user has settled it
        remedy = f"; see {flag('weight_decay')}" if optimizer.coupled_decay else ""
        return f"{optimizer.omitted_decay}, so the loss leaves it out{remedy}."
    if own != model.weight_decay.rate:
        return f"{optimizer.decay_text} equals a penalty of {number(own)}, which is not the one used."
    return f"That is {optimizer.decay_text}{', times (1 - momentum)' if optimizer.momentum else ''}."
