"""The steps of SGD, RMSprop and Adam, in each framework's own arithmetic.

With the gradient g, the momentum b, t = steps + 1, and the second moment v <- rho v + (1 - rho) g^2:

    SGD       m <- b m + g              w <- w - rate m
    RMSprop   m <- b m + g / P          w <- w - rate m         P = sqrt(v + eps), in torch sqrt(v) + eps
    Adam      m <- b m + (1 - b) g      w <- w - rate m / P     P = (sqrt(v) + eps) (1-b^t) / sqrt(1-rho^t)

Keras puts the rate inside the momentum of SGD and RMSprop, so a new rate scales only new gradients. torch
adds Adam's eps after it corrects v. Keras's legacy RMSprop has torch's P, unless it has momentum.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.network.layout import Layout
from hesscli.network.optimizer import (
    MAX_SECOND_MOMENT,
    MEAN_GRADIENT,
    MOMENTUM,
    SECOND_MOMENT,
    ParameterGroup,
    UpdateRule,
)

_WEIGHTS_AT_ONCE = 1 << 16  # so that a step's dozen passes over them stay in a core's own cache


def stability_threshold(rule: UpdateRule) -> float:
    """Return the rate times sharpness past which steps diverge on a quadratic (Cohen et al. 2021, 2022)."""
    b = rule.momentum
    if rule.family == "Adam":
        return (2 + 2 * b) / (1 - b)
    return (2 + 2 * b) / (1 + 2 * b if rule.nesterov else 1 - rule.dampening * bool(b))


def leading_group(groups: Sequence[ParameterGroup]) -> ParameterGroup:
    """Return the group whose rate is "the" rate: the highest. The others keep their ratios to it."""
    return max(groups, key=lambda group: group.rule.learning_rate or 0.0)


class _Stretch(NamedTuple):
    span: slice  # of the flat weights
    group: ParameterGroup
    relative_rate: float


class Updates:
    """An optimiser over the flat weights. The tensors that are in none of its groups stay as they are."""

    def __init__(self, groups: Sequence[ParameterGroup], layout: Layout) -> None:
        self.rule, self.layout, self.steps = leading_group(groups).rule, layout, 0
        self.slots = {slot: np.zeros(layout.size) for group in groups for slot in group.rule.slots}
        places = {label: (group, place) for group in groups for place, label in enumerate(group.tensors)}
        runs: list[tuple[int, int, ParameterGroup]] = []
        for tensor in (tensor for tensor in layout.tensors if tensor.label in places):
            group, place = places[tensor.label]
            for slot in self.slots.keys() & (state := group.state or {}):
                self.slots[slot][tensor.span] = state[slot][place].ravel()
            is_joined = runs and runs[-1][1] == tensor.start and runs[-1][2] is group
            runs.append((runs.pop()[0] if is_joined else tensor.start, tensor.span.stop, group))
        highest = self.rule.learning_rate
        self.stretches = [
            _Stretch(span, group, (group.rule.learning_rate or 0.0) / highest if highest else 1.0)
            for start, stop, group in runs
            for span in tiles(start, stop, _WEIGHTS_AT_ONCE)
            if stop > start
        ]

    def resumed(self, dtype: type[np.floating]) -> "Updates":
        """Return a copy with a state of its own, in which to take steps."""
        other = copy(self)
        other.slots = {slot: values.astype(dtype) for slot, values in self.slots.items()}
        return other

    def step_scales(self, gradient: Array) -> Array:
        """Return 1 / P of the next step, (W,), times each group's share of the leading rate and threshold.

        Steps turn unstable where rate times the top eigenvalue of diag(that) H reaches the leading threshold.
        """
        scales, threshold = np.zeros(self.layout.size), stability_threshold(self.rule)
        for (span, group, relative_rate), _, _, divisor in self.resumed(np.float64)._observed(gradient):
            scales[span] = relative_rate * threshold / stability_threshold(group.rule) / divisor
        return scales

    def step(self, weights: Array, gradient: Array, rate: float) -> None:
        """Move the weights (W,) and the state in place. The gradient includes any coupled decay."""
        for (span, group, relative_rate), g, slots, divisor in self._observed(gradient):
            rule, w, own_rate = group.rule, weights[span], rate * relative_rate
            if rule.decoupled_decay:
                w *= 1 - own_rate * rule.decoupled_decay
            if rule.family == "Adam":
                move = _averaged(slots[MOMENTUM], g, rule.momentum) / divisor
                move *= own_rate
                w -= move
                continue
            within, after = (1.0, own_rate) if rule.form == "torch" else (own_rate, 1.0)
            move = g * (within / divisor)
            if rule.momentum:
                m, is_first = (
                    slots[MOMENTUM],
                    not (self.steps or group.state),
                )  # torch does not dampen that one
                m *= rule.momentum
                m += move if is_first or not rule.dampening else (1 - rule.dampening) * move
                move = move + rule.momentum * m if rule.nesterov else m
            w -= after * move
        self.steps += 1

    def _observed(self, gradient: Array) -> Iterator[tuple[_Stretch, Array, dict[str, Array], Array | float]]:
        """Yield each stretch with its clipped gradient, its slots and P. This updates the second moments."""
        gradient = _clipped(gradient, self.rule, self.layout)
        for stretch in self.stretches:
            span, group, _ = stretch
            g, slots = gradient[span], {slot: values[span] for slot, values in self.slots.items()}
            yield (
                stretch,
                g,
                slots,
                _preconditioner(group.rule, (group.steps or 0) + self.steps + 1, g, slots),
            )


def _preconditioner(rule: UpdateRule, t: int, g: Array, slots: dict[str, Array]) -> Array | float:
    if rule.family == "SGD":
        return 1.0
    v = _averaged(slots[SECOND_MOMENT], np.square(g), rule.rho)
    if rule.family == "Adam":
        if rule.amsgrad:
            v = np.maximum(slots[MAX_SECOND_MOMENT], v, out=slots[MAX_SECOND_MOMENT])
        correction, divisor = (1 - rule.rho**t) ** 0.5, np.sqrt(v)
        divisor += rule.epsilon * (correction if rule.form == "torch" else 1)
        divisor *= (1 - rule.momentum**t) / correction
        return divisor
    if rule.centered:
        v = np.maximum(v - np.square(_averaged(slots[MEAN_GRADIENT], g, rule.rho)), 0)
    is_within = rule.form == "keras" or (rule.form == "keras-legacy" and rule.momentum)
    return np.sqrt(v + rule.epsilon) if is_within else np.sqrt(v) + rule.epsilon


def _averaged(average: Array, latest: Array, decay: float) -> Array:
    """Return the running average, moved in place to  decay * average + (1 - decay) * latest."""
    average *= decay
    average += (1 - decay) * latest
    return average


def _clipped(gradient: Array, rule: UpdateRule, layout: Layout) -> Array:
    """Return it as Keras clips it. Only the legacy classes bound both the values and a norm."""
    if rule.clipvalue:
        gradient = np.clip(gradient, -rule.clipvalue, rule.clipvalue)
    if most := rule.clipnorm or rule.global_clipnorm:
        parts = [gradient[tensor.span] for tensor in layout.tensors] if rule.clipnorm else [gradient]
        gradient = np.concatenate([part * (most / max(float(np.linalg.norm(part)), most)) for part in parts])
    return gradient
