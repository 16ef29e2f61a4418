"""Measures a ladder for each method: the likely steps first, and the others only if those leave a doubt."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hesscli.analysis.gate.ladder import GRADIENT_STEPS, LIKELY, Ladder, tensor_starts
from hesscli.arrays import Array
from hesscli.engine.differences.directions import RoundOff, four_pass_differences, gradient_differences
from hesscli.engine.objective import Objective

IsSettled = Callable[[Ladder], bool] | None  # None: measure every step

_LIKELY_FOR_FOUR_PASS = slice(3, 5)


def gradient_ladder(
    objective: Objective, round_off: RoundOff, direction: Array, product: Array, is_settled: IsSettled
) -> Ladder:
    """H v, in a run for each tensor."""
    steps = GRADIENT_STEPS[:, None]

    def measure(rungs: Sequence[int]) -> Array:
        return gradient_differences(objective, steps[rungs] * direction) / steps[rungs]

    starts = tensor_starts(objective.network.layout)
    unmeasured = Ladder(GRADIENT_STEPS, np.empty(0), round_off.gradient / steps, product, starts)
    return _climb(unmeasured, measure, LIKELY, is_settled)


def four_pass_ladder(
    objective: Objective,
    round_off: RoundOff,
    directions: Array,
    steps: Array,
    expected: float,
    is_settled: IsSettled,
) -> Ladder:
    """u^T H v, for directions (2, W) and their steps (2, S)."""
    (u, v), (first, second) = directions, steps[..., None]

    def measure(rungs: Sequence[int]) -> Array:
        differences = four_pass_differences(objective, first[rungs] * u, second[rungs] * v)
        return differences[:, None] / (first * second)[rungs]

    noise = round_off.loss / (first * second)
    unmeasured = Ladder(steps[0], np.empty(0), noise, np.array([expected]), np.zeros(1, np.intp))
    return _climb(unmeasured, measure, _LIKELY_FOR_FOUR_PASS, is_settled)


def _climb(
    whole: Ladder, measure: Callable[[Sequence[int]], Array], likely: slice, is_settled: IsSettled
) -> Ladder:
    rungs = list(range(len(whole.steps)))
    if is_settled is None:
        return replace(whole, values=measure(rungs))
    part = replace(
        whole, steps=whole.steps[likely], values=measure(rungs[likely]), round_off=whole.round_off[likely]
    )
    if is_settled(part):
        return part
    del rungs[likely]
    return replace(whole, values=np.insert(measure(rungs), likely.start, part.values, axis=0))
