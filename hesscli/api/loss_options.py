"""What the options that name a loss or a weight decay make of a model."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.lowering import weight_layout
from hesscli.network import torch_losses
from hesscli.network.graph import Network
from hesscli.network.loss_choice import CATEGORICAL, GAUSSIANS, SPARSE, canonical_name
from hesscli.network.records import CLASS_AXES, ClassAxis, Dataset, LossSpec, Model, WeightDecay
from hesscli.spelling import option

_SPREAD = re.compile("var|std|sig|scale|dev", re.IGNORECASE)  # in the name of an output


def known_names(text: str) -> str:
    """Return the text, once each name in it is known."""
    for name in text.split(","):
        canonical_name(name.strip())
    return text


def _name_for(model: Model, name: str) -> str:
    """Return the canonical name. One that both frameworks have, as `huber_loss`, is the model's own."""
    if weight_layout(model).qualified:
        return torch_losses.SPELLINGS.get(torch_losses.without_module(name)) or canonical_name(name)
    # torch's would apply a second softmax to a model that ends in one.
    return CATEGORICAL if re.fullmatch("(?i)cross[_-]?entropy", name) else canonical_name(name)


def named_losses(model: Model, text: str) -> list[LossSpec | None]:
    """Return each output's loss, from one name for all or one for each.

    One Gaussian likelihood takes two outputs as means and then spreads, unless their names say the reverse.
    """
    names = [_name_for(model, name.strip()) for name in text.split(",")]
    outputs = [output.name for output in model.outputs]
    if len(names) == 1 and names[0] in GAUSSIANS and len(outputs) == 2:
        is_reversed = bool(_SPREAD.search(outputs[0])) and not _SPREAD.search(outputs[1])
        spec = LossSpec(names[0], {"spread_output": 0 if is_reversed else 1})
        return [None, spec] if is_reversed else [spec, None]
    if len(names) not in (1, len(outputs)):
        raise InputError(f"{option('loss')} takes one name, or one for each output: {listed(outputs)}")
    return [LossSpec(name) for name in names * (len(outputs) // len(names))]


def ignoring_class(model: Model, label: int) -> Model:
    """Return the model with this label masked in each sparse cross-entropy."""
    outputs = tuple(
        replace(y, loss=replace(y.loss, options={**y.loss.options, "ignore_class": label}))
        if y.loss and canonical_name(y.loss.loss) in (SPARSE, *torch_losses.OF_CLASSES)
        else y
        for y in model.outputs
    )
    if all(new is old for new, old in zip(outputs, model.outputs, strict=True)):
        raise InputError(
            f"{option('ignore_class')} applies only to {option('loss', SPARSE)}, CrossEntropyLoss and NLLLoss"
        )
    return replace(model, outputs=outputs)


def with_class_axis(model: Model, axis: ClassAxis) -> Model:
    if not weight_layout(model).qualified:
        raise InputError(f"{option('class_axis')} applies only to a PyTorch model")
    return replace(model, outputs=tuple(replace(y, class_axis=CLASS_AXES[axis]) for y in model.outputs))


def require_weighable(model: Model, network: Network, data: Dataset) -> None:
    """Refuse sample weights for a loss of Keras's on an output (N,), which it averages before it weighs."""
    for index in data.sample_weights:
        if (
            (loss := model.outputs[index].loss)
            and model.origin.startswith("Keras")
            and not network.outputs[index].shape
        ):
            raise UnsupportedError(
                f"output {model.outputs[index].name!r} has shape (N,), so for targets (N,) Keras gives every"
                f" row the mean sample weight; {option('loss', loss.name)} gives each its own"
            )


def with_weight_decay(model: Model, rate: float | None, excluded: Sequence[str]) -> Model:
    """Return the model with this rate or these exclusions, where they are given, in place of its own."""
    own = model.weight_decay
    decay = replace(own, rate=own.rate if rate is None else rate, excluded=tuple(excluded) or own.excluded)
    if excluded and not decay.rate:
        raise InputError(f"{option('exclude_from_weight_decay')} needs a decay; add {option('weight_decay')}")
    for word in excluded:
        labels = [tensor.label for tensor in weight_layout(model).tensors]
        if not word or all(map(WeightDecay(decay.rate, (word,)).applies_to, labels)):
            raise InputError(
                f"{option('exclude_from_weight_decay')} {quoted(word)} is in the name of no trainable tensor;"
                f" those are: {listed(labels, 60)}"
            )
    return replace(model, weight_decay=decay)
