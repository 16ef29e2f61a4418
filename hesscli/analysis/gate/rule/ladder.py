"""Differences at a ladder of steps, each with an error bar that needs no knowledge of the answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hesscli.analysis.gate.blocks import BARS_TO_BE_WRONG, Status, tensor_starts
from hesscli.analysis.gate.outcomes import nan_as_inf
from hesscli.arrays import Array, Indices
from hesscli.engine.differences.directions import RoundOff, four_pass_differences, gradient_differences
from hesscli.engine.objective import Objective

GRADIENT_STEPS = 10.0 ** -np.arange(12)
LIKELY = slice(4, 7)  # the steps that suit inputs and weights of about unit size
FOUR_PASS_RUNGS = 6
_LIKELY_FOR_FOUR_PASS = slice(3, 5)


def random_direction(rng: np.random.Generator, size: int) -> Array:
    """Random signs and no small entry, so that every weight takes part."""
    return rng.choice([-1.0, 1.0], size) * rng.uniform(0.5, 1, size)


def changes_to_neighbours(values: Array) -> Array:
    """For values (steps, ...): each one's larger change to the step before or after it."""
    changes = nan_as_inf(np.abs(np.diff(values, axis=0)))
    return np.maximum(np.concatenate([changes[:1], changes]), np.concatenate([changes, changes[-1:]]))


@dataclass(frozen=True, eq=False)
class Ladder:
    """n numbers as a matrix gives them, and as differences do at S steps that fall tenfold.

    The numbers lie in runs, one for each block. The derived arrays are (S, runs), or (runs,) at one step.
    """

    steps: Array  # (S,)
    values: Array  # (S, n), from the differences
    round_off: Array  # (S, n)
    expected: Array  # (n,), from the matrix
    starts: Indices  # of the runs

    @cached_property
    def misses(self) -> Array:
        """How far the differences are from the matrix."""
        return self._largest(self.values - self.expected)

    @cached_property
    def bars(self) -> Array:
        """The error bars: the change to the neighbouring steps, plus the round-off."""
        bars = changes_to_neighbours(self.values) + self.round_off
        # Only the next step shows the largest one's truncation, and its round-off could mask that.
        bars[0] += self.round_off[1]
        return self._largest(bars)

    @cached_property
    def sizes(self) -> Array:
        """The largest value by the differences."""
        return self._largest(self.values)

    @cached_property
    def scales(self) -> Array:
        """The largest value by the matrix."""
        return self._largest(self.expected)

    @cached_property
    def best(self) -> Indices:
        """For each run, the step whose bar is least beside its value."""
        return np.where(self.overruled, np.inf, nan_as_inf(self.bars / self.sizes)).argmin(0)

    @cached_property
    def overruled(self) -> Array:
        """Steps that look steady, but whose miss other steps show to be far too large.

        Large steps can be steady at another curvature, as on the flanks of log cosh; then smaller ones close
        on the matrix. Small steps can be steady because saturated terms round their change away.
        """
        reached = self.misses + BARS_TO_BE_WRONG * self._largest(self.round_off)
        by_smaller_steps = np.minimum.accumulate(reached[::-1])[::-1]
        return self.misses > np.minimum(by_smaller_steps, 2 * self.doubts) + BARS_TO_BE_WRONG * self.bars

    @cached_property
    def doubts(self) -> Array:
        """How far the matrix may be from the truth, for all that these steps show."""
        return (self.misses + self.bars).min(0)

    def at_best(self, by_step: Array) -> Array:
        return by_step[self.best, np.arange(len(self.starts))]

    def agrees(self, tolerance: float) -> Array:
        """At any step, however large its error bar."""
        return self.misses.min(0) <= tolerance * self.scales

    def statuses(self, tolerance: float, floor: Array | float) -> Array:
        """No miss under `floor` makes a run wrong. A step that overflowed does not stop one being zero."""
        miss, bar = self.at_best(self.misses), self.at_best(self.bars)
        allowed = tolerance * np.maximum(self.scales, self.at_best(self.sizes)) + BARS_TO_BE_WRONG * bar
        wrong = (miss > np.maximum(allowed, floor)) & ~self.agrees(tolerance)
        confirmed = (self.doubts <= tolerance * self.scales) & (self.scales > 0)
        zero = (self.scales == 0) & (self.sizes[-1] == 0) & ((self.sizes == 0) | np.isinf(self.sizes)).all(0)
        return np.select(
            [wrong, confirmed, zero], [Status.WRONG, Status.CONFIRMED, Status.ZERO], Status.UNRESOLVED
        )

    def suited_step(self, enough: float) -> float | None:
        """The smallest step whose relative bar is within `enough`, else the best. None if all is noise."""
        errors = np.where(self.overruled.any(1), np.inf, nan_as_inf(self.bars.max(1) / self.sizes.max(1)))
        return float(self.steps[errors <= max(enough, errors.min())].min()) if errors.min() < 1 else None

    def truncation_near(self, step: float) -> float:
        """T in truncation = T step^2, from the change that the next larger step makes."""
        above = max(0, int(np.flatnonzero(self.steps == step)[0]) - 1)
        return float(np.abs(self.values[above] - self.values[above + 1]).max() / self.steps[above] ** 2)

    def _largest(self, values: Array) -> Array:
        return nan_as_inf(np.maximum.reduceat(np.abs(values), self.starts, axis=-1))


IsSettled = Callable[[Ladder], bool] | None  # None: measure every step


def gradient_ladder(
    objective: Objective,
    round_off: RoundOff,
    scales: Array,
    direction: Array,
    product: Array,
    is_settled: IsSettled,
) -> Ladder:
    """(H v) / s, in a run for each tensor, for v (W,) in the weights' own units and `scales` s (W,)."""
    steps = GRADIENT_STEPS[:, None]

    def measure(rungs: Sequence[int]) -> Array:
        return gradient_differences(objective, steps[rungs] * direction) / steps[rungs] / scales

    starts = tensor_starts(objective.network.layout)
    unmeasured = Ladder(GRADIENT_STEPS, np.empty(0), round_off.gradient / scales / steps, product, starts)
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
    """Measure the likely steps first, and the others only if those leave a doubt."""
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
