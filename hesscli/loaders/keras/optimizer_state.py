"""The rule and the state of a Keras optimiser, from its config and its list of variables.

The list begins with scalars: those of any LossScaleOptimizer, the count of steps, and in Keras 3 the rate,
unless that is a schedule. Blocks follow, each with an array for every trainable tensor:

    averages for `use_ema`, accumulated gradients, and then the rule's `slots`

Only Adam's two moments are interleaved, and not in the legacy classes.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.json_values import flag, number
from hesscli.loaders.keras.containers import Saved
from hesscli.loaders.keras.optimizer import name_and_config
from hesscli.loaders.keras.schedules import scheduled_rate
from hesscli.loaders.keras.serialized import Config, decoded, is_object
from hesscli.loaders.lowering import weight_layout
from hesscli.network.layout import Layout
from hesscli.network.optimizer import (
    FAMILIES,
    MOMENTUM,
    NOT_SIMULATED,
    SECOND_MOMENT,
    Optimizer,
    ParameterGroup,
    UpdateRule,
)
from hesscli.network.records import Model

_NUMBERS = {
    **{key: key for key in ("momentum", "rho", "epsilon", "clipnorm", "global_clipnorm", "clipvalue")},
    "beta_1": "momentum",
    "beta_2": "rho",
    "weight_decay": "decoupled_decay",
}


def with_stored_state(model: Model, saved: Saved) -> Model:
    """Return the model with its optimiser's groups, from the variables that were saved with it."""
    arrays, config = saved.optimizer_state, name_and_config(saved.compiled)[1]
    if (optimizer := model.optimizer) is None:
        has_blocks = any(array.ndim for array in arrays)
        return replace(model, optimizer=Optimizer("", bare_state=arrays)) if has_blocks else model
    if saved.backend == "theano" and any("Conv" in layer.kind for layer in model.layers):
        return replace(
            model, optimizer=replace(optimizer, refusal="its state is for Theano's mirrored kernels")
        )
    stores_rate = len(arrays) > 1 and not arrays[1].ndim
    if not stores_rate and ("by_name" in config or "weights" in saved.container):
        origin = "Keras's default" if "by_name" in config else "that in the architecture's file"
        optimizer = replace(
            optimizer, rate_note=f"The learning rate is {origin}; no callback's change to it was saved."
        )
    return replace(model, optimizer=with_keras_state(optimizer, config, arrays, weight_layout(model)))


def with_keras_state(
    optimizer: Optimizer, config: Config, arrays: Sequence[Array], layout: Layout
) -> Optimizer:
    """Return the optimiser with its one group, or with the reason why it cannot be resumed."""
    if optimizer.name not in FAMILIES:
        return replace(optimizer, refusal=NOT_SIMULATED)
    labels = tuple(tensor.label for tensor in layout.tensors)
    try:
        rule = _rule(optimizer.name, config)
        count, stored_rate, blocks = _header(arrays)
        try:
            rule = rule._replace(learning_rate=_rate(config, count, rule, stored_rate)).checked()
        except InputError as error:
            optimizer = replace(optimizer, rate_refusal=str(error))
        group = ParameterGroup(rule, labels, count and count // rule.accumulation, None)
        optimizer = replace(optimizer, groups=(group,))
        if group.steps == 0 or not rule.slots:
            return replace(optimizer, groups=(group._replace(state={}),))
        unused = bool(config.get("use_ema")) + (rule.accumulation > 1)
        if count is None and rule.family == "Adam" and blocks:
            raise InputError("its state does not fit: it has no step count")
        return replace(
            optimizer, groups=(group._replace(state=_state(rule, blocks, unused, layout)).checked(),)
        )
    except InputError as error:
        return replace(optimizer, refusal=str(error))


def _rule(name: str, config: Config) -> UpdateRule:
    rule = UpdateRule.default(name, "keras-legacy" if "decay" in config else "keras")
    settings: dict[str, Any] = {
        field: number(decoded(config[key]), f"its {key}")
        for key, field in _NUMBERS.items()
        if config.get(key) is not None
    }
    settings |= {
        key: flag(config.get(key, False), f"its {key}") for key in ("nesterov", "centered", "amsgrad")
    }
    batches = number(config.get("gradient_accumulation_steps") or 1, "its gradient_accumulation_steps")
    if "lr" in config:  # before Keras became a part of TensorFlow, this was the norm of all the gradients
        settings["global_clipnorm"] = settings.pop("clipnorm", 0.0)
    return rule._replace(**settings, accumulation=max(int(batches), 1)).checked()


def _header(arrays: Sequence[Array]) -> tuple[int | None, float | None, Sequence[Array]]:
    """Return the count of batches so far and the rate, where they are stored, and the arrays after them."""
    scalars = list(takewhile(lambda array: not array.ndim and array.dtype.kind in "iuf", arrays))
    if not scalars:
        return None, None, arrays
    start = max((place for place, x in enumerate(scalars) if x.dtype.kind != "f"), default=0)
    count, *rate = (number(x.item(), "its step count or its rate") for x in scalars[start : start + 2])
    if count < 0:
        raise InputError("its step count is negative")
    return int(count), rate[0] if rate else None, arrays[start + 1 + len(rate) :]


def _rate(config: Config, count: int | None, rule: UpdateRule, stored: float | None) -> float:
    """Return the rate of the next step. A callback changes the stored variable, and not always the config."""
    given = decoded(config.get("learning_rate", config.get("lr")))
    if stored is not None:
        rate = stored
    elif is_object(
        given
    ):  # it is called with the count of batches, on the last of those that a step averages
        rate = scheduled_rate(
            given, None if count is None else count - count % rule.accumulation + rule.accumulation - 1
        )
    else:
        rate = number(given, "its rate")
    if not (decay := number(config.get("decay") or 0, "its decay")):
        return rate
    if count is None or decay < 0:
        raise InputError("its rate decays, and the step count is not stored")
    return rate / (1 + decay * count)


def _state(
    rule: UpdateRule, arrays: Sequence[Array], unused: int, layout: Layout
) -> dict[str, tuple[Array, ...]]:
    """Return each slot's arrays. The first `unused` blocks have no part in a step."""
    size, needed = len(layout.tensors), unused + len(rule.slots)
    if not arrays:
        raise InputError("its state is not stored")
    if len(arrays) == (needed + 1) * size and all(array.shape == (1,) for array in arrays[-size:]):
        arrays = (
            arrays[:-size] if rule.form == "keras-legacy" else arrays
        )  # Keras 2.2's stand-ins for amsgrad
    if len(arrays) != needed * size:
        raise InputError(
            f"its state does not fit: it has {len(arrays)} arrays, and {size} trainable tensors need"
            f" {needed * size}; were layers frozen or unfrozen after training?"
        )
    blocks = [tuple(arrays[start : start + size]) for start in range(unused * size, len(arrays), size)]
    if rule.family == "Adam" and rule.form == "keras":
        both = blocks[0] + blocks[1]
        blocks[:2] = both[::2], both[1::2]
    state = dict(zip(rule.slots, blocks, strict=True))
    for block in blocks:
        for tensor, array in zip(layout.tensors, block, strict=True):
            if array.shape != tensor.shape or array.dtype.kind != "f":
                raise InputError(
                    f"its state does not fit: {array.shape} for {tensor.label} of {tensor.shape}"
                )
    if SECOND_MOMENT in state and not any(array.any() for array in state[SECOND_MOMENT]):
        raise InputError("it has taken steps, and its state is all zeros")
    return {MOMENTUM: tuple(-array for array in state[MOMENTUM])} if rule.family == "SGD" else state
