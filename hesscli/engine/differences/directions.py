"""Bishop's two difference formulas along any directions, and the round-off that limits them."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.differences.shifted import gradients_at, losses_at
from hesscli.engine.objective import Objective

_NUDGE = 1e-11  # of each weight: many units in its last place, yet too little to show any curvature
_SHIFT_VALUES = 1 << 22  # in one array of shifts


def gradient_differences(objective: Objective, shifts: Array) -> Array:
    """[g(w + s) - g(w - s)] / 2, which is about H s (5.91), for shifts (B, W): (B, W)."""
    differences = np.empty(shifts.shape)
    for some in _slices(shifts, 2):
        plus, minus = np.split(gradients_at(objective, np.concatenate([shifts[some], -shifts[some]])), 2)
        differences[some] = (plus - minus) / 2
    return differences


def four_pass_differences(objective: Objective, first: Array, second: Array) -> Array:
    """[E(+,+) - E(+,-) - E(-,+) + E(-,-)] / 4, which is about r^T H s (5.90), for r and s (B, W): (B,)."""
    differences = np.empty(len(first))
    for some in _slices(first, 4):
        r, s = first[some], second[some]
        corners = losses_at(objective, np.concatenate([r + s, r - s, s - r, -r - s]))
        differences[some] = mixed_difference(corners.reshape(2, 2, -1))
    return differences


def mixed_difference(corners: Array) -> Array:
    """The numerator of 5.90 over 4, from losses (2, 2, ...) with the signs in the order +, -."""
    return ((corners[0, 0] - corners[0, 1]) - (corners[1, 0] - corners[1, 1])) / 4


@dataclass(frozen=True)
class RoundOff:
    loss: float
    gradient: Array  # (W,)


def measure_round_off(objective: Objective, rng: np.random.Generator, nudges: int = 7) -> RoundOff:
    """The largest mixed second difference over pairs of tiny nudges, where a smooth function has none."""
    weights = objective.network.weights

    def values_at(shifts: Array) -> Array:
        return np.column_stack([losses_at(objective, shifts), gradients_at(objective, shifts)])

    singles = _NUDGE * weights * rng.normal(size=(nudges, weights.size))
    unmoved, *moved = values_at(np.vstack([np.zeros(weights.size), singles]))
    changes = np.array(moved) - unmoved
    noise = np.zeros(unmoved.shape)
    pairs = np.array(list(combinations(range(nudges), 2)))
    for a, b in (some.T for some in np.array_split(pairs, min(len(pairs), len(_slices(singles, 3))))):
        second_differences = values_at(singles[a] + singles[b]) - unmoved - changes[a] - changes[b]
        noise = np.maximum(noise, np.abs(second_differences).max(0))
    noise += np.spacing(np.abs(unmoved))
    return RoundOff(float(noise[0]), noise[1:])


def _slices(shifts: Array, copies: int) -> list[slice]:
    count = max(1, _SHIFT_VALUES // (copies * shifts.shape[1]))
    return [slice(start, start + count) for start in range(0, len(shifts), count)]
