"""Keras's learning rate schedules, as functions of the step."""

from bisect import bisect_left
from collections.abc import Callable
from math import ceil, cos, floor, log, pi
from types import SimpleNamespace
from typing import Any

from hesscli.errors import UnsupportedError
from hesscli.loaders.data.rows import quoted
from hesscli.loaders.json_values import number
from hesscli.loaders.keras.serialized import decoded, is_built_in


def scheduled_rate(entry: Any, step: int | None) -> float:
    """Return the rate that a serialised schedule gives at a step."""
    name = str(entry["class_name"])
    if name not in _SCHEDULES or not is_built_in(entry):
        raise UnsupportedError(f"its rate comes from {quoted(name)}, which is not a built-in schedule")
    if step is None:
        raise UnsupportedError(f"its rate follows {name}, and the step count is not stored")
    try:
        return number(_SCHEDULES[name](SimpleNamespace(**decoded(entry["config"])), step), "the rate")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise UnsupportedError(f"its schedule {name} gives no rate at step {step:,}") from None


def _periods(config: Any, step: int) -> float:
    return float(step // config.decay_steps if config.staircase else step / config.decay_steps)


def _cosine(fraction: float) -> float:
    return (1 + cos(pi * fraction)) / 2


def _polynomial(config: Any, step: int) -> float:
    span = float(config.decay_steps) * (max(1, ceil(step / config.decay_steps)) if config.cycle else 1)
    left = (1 - min(step / span, 1.0)) ** config.power
    return (config.initial_learning_rate - config.end_learning_rate) * left + config.end_learning_rate


def _cosine_decay(config: Any, step: int) -> float:
    peak, warmup = config.initial_learning_rate, 0
    if getattr(config, "warmup_target", None) is not None:
        peak, warmup = config.warmup_target, config.warmup_steps
    if step < warmup:
        return config.initial_learning_rate + (peak - config.initial_learning_rate) * step / warmup
    return peak * ((1 - config.alpha) * _cosine(min((step - warmup) / config.decay_steps, 1)) + config.alpha)


def _cosine_restarts(config: Any, step: int) -> float:
    done, growth = step / config.first_decay_steps, float(config.t_mul)
    if growth == 1:
        restarts, fraction = divmod(done, 1)
    else:  # the periods are a geometric series
        restarts = floor(log(1 - done * (1 - growth)) / log(growth))
        fraction = (done - (1 - growth**restarts) / (1 - growth)) / growth**restarts
    height = float(config.m_mul) ** restarts * _cosine(fraction)
    return config.initial_learning_rate * ((1 - config.alpha) * height + config.alpha)


_SCHEDULES: dict[str, Callable[[Any, int], float]] = {
    "ExponentialDecay": lambda c, step: c.initial_learning_rate * c.decay_rate ** _periods(c, step),
    "InverseTimeDecay": lambda c, step: c.initial_learning_rate / (1 + c.decay_rate * _periods(c, step)),
    "PiecewiseConstantDecay": lambda c, step: c.values[bisect_left(c.boundaries, step)],
    "PolynomialDecay": _polynomial,
    "CosineDecay": _cosine_decay,
    "CosineDecayRestarts": _cosine_restarts,
}
