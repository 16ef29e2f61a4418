"""Differences at a ladder of steps, each with an error bar that needs no knowledge of the answer."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.network.layout import Layout

GRADIENT_STEPS = 10.0 ** -np.arange(12)
LIKELY = slice(4, 7)  # the steps that suit inputs and weights of about unit size
BARS_TO_BE_WRONG = 10
NEGLIGIBLE = 1e-14  # of the largest value anywhere: a miss below it proves nothing


class Status(IntEnum):
    """Of a block. Where readings differ, the highest holds."""

    UNRESOLVED = 0
    ZERO = 1
    CONFIRMED = 2
    WRONG = 3


def probe(rng: np.random.Generator, size: int) -> Array:
    """A direction with random signs and no small entry, so that every weight takes part."""
    return rng.choice([-1.0, 1.0], size) * rng.uniform(0.5, 1, size)


def changes_to_neighbours(values: Array) -> Array:
    """For values (steps, ...): each one's larger change to the step before or after it."""
    changes = nan_as_inf(np.abs(np.diff(values, axis=0)))
    return np.maximum(np.concatenate([changes[:1], changes]), np.concatenate([changes, changes[-1:]]))


def nan_as_inf(values: Array) -> Array:
    """An error that overflowed must compare as larger than any other."""
    return np.where(np.isnan(values), np.inf, values)


def tensor_starts(layout: Layout) -> Indices:
    return np.array([tensor.start for tensor in layout.tensors])


def floor_under(largest: float) -> float:
    return max(NEGLIGIBLE * largest, float(np.finfo(float).tiny))


@dataclass(frozen=True, eq=False)
class Ladder:
    """n numbers as a matrix gives them, and as differences do at S steps that fall tenfold.

    The numbers lie in runs, one for each block. The derived arrays are (S, runs), or (runs,) at one step.
    """

    steps: Array  # (S,)
    values: Array  # (S, n)
    round_off: Array  # (S, n)
    expected: Array  # (n,)
    starts: Indices

    @cached_property
    def misses(self) -> Array:
        return self._largest(self.values - self.expected)

    @cached_property
    def bars(self) -> Array:
        bars = changes_to_neighbours(self.values) + self.round_off
        # Only the next step shows the largest one's truncation, and its round-off could mask that.
        bars[0] += self.round_off[1]
        return self._largest(bars)

    @cached_property
    def sizes(self) -> Array:
        return self._largest(self.values)

    @cached_property
    def scales(self) -> Array:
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
        return self.misses.min(0) <= tolerance * self.scales

    def statuses(self, tolerance: float, floor: Array | float) -> Array:
        miss, bar = self.at_best(self.misses), self.at_best(self.bars)
        allowed = tolerance * np.maximum(self.scales, self.at_best(self.sizes)) + BARS_TO_BE_WRONG * bar
        wrong = (miss > np.maximum(allowed, floor)) & ~self.agrees(tolerance)
        confirmed = (self.doubts <= tolerance * self.scales) & (self.scales > 0)
        zero = (self.scales == 0) & (self.sizes[-1] == 0) & ((self.sizes == 0) | np.isinf(self.sizes)).all(0)
        return np.select([wrong, confirmed, zero], [Status.WRONG, Status.CONFIRMED, Status.ZERO], 0)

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
