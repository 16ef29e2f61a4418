"""Differences along a direction at many steps, each with an error bar that does not depend on the answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.engine.differences.directions import gradient_differences
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.gate.blocks import ERROR_BARS_TO_FAIL, BlockResults, block_statuses, nan_as_inf

STEPS = 10.0 ** -np.arange(12)
LIKELY_STEPS = slice(4, 7)  # around epsilon^(1/3), which suits inputs and weights of about unit size
_STEADY = 1e-6  # of the product: how closely a spot check's steps must agree for no others to be tried


@dataclass(frozen=True, eq=False)
class StepSweep:
    """n numbers as a matrix gives them, and as differences do at S steps that fall tenfold.

    The numbers lie in runs, one for each block. The derived arrays are (S, runs), or (runs,) at one step.
    """

    steps: Array  # (S,)
    values: Array  # (S, n), from the differences
    round_off: Array  # (S, n)
    expected: Array  # (n,), from the matrix
    starts: Indices  # of the runs

    def measured(
        self, difference: Callable[[Indices], Array], likely: slice, is_settled: Callable[["StepSweep"], bool]
    ) -> "StepSweep":
        """Return it with `values` from `difference(places)`: at the likely steps alone, if they settle it."""
        places = np.arange(len(self.steps))
        values = difference(places[likely])
        part = replace(self, steps=self.steps[likely], values=values, round_off=self.round_off[likely])
        if is_settled(part):
            return part
        return replace(self, values=np.insert(difference(np.delete(places, likely)), likely.start, values, 0))

    @cached_property
    def errors(self) -> Array:
        """How far the differences are from the matrix."""
        return self._largest(self.values - self.expected)

    @cached_property
    def error_bars(self) -> Array:
        """The change to the neighbouring steps, plus the round-off."""
        error_bars = _changes_to_neighbours(self.values) + self.round_off
        # Only the next step shows the largest one's truncation, and its round-off could mask that.
        error_bars[0] += self.round_off[1]
        return self._largest(error_bars)

    @cached_property
    def error_bounds(self) -> Array:
        """How far the matrix may be from the truth, for all that these steps show."""
        return (self.errors + self.error_bars).min(0)

    @cached_property
    def sizes(self) -> Array:
        """The largest value by the differences."""
        return self._largest(self.values)

    @cached_property
    def scales(self) -> Array:
        """The largest value by the matrix."""
        return self._largest(self.expected)

    @cached_property
    def overruled(self) -> Array:
        """Steps that look steady, but whose error other steps show to be far too large.

        Large steps can be steady at another curvature, as on the flanks of log cosh; then smaller ones close
        on the matrix. Small steps can be steady because saturated terms round their change away.
        """
        reached = self.errors + ERROR_BARS_TO_FAIL * self._largest(self.round_off)
        by_others = np.minimum(np.minimum.accumulate(reached[::-1])[::-1], 2 * self.error_bounds)
        return self.errors > by_others + ERROR_BARS_TO_FAIL * self.error_bars

    @cached_property
    def best(self) -> Indices:
        """For each run, the step whose error bar is least beside its value."""
        return np.where(self.overruled, np.inf, nan_as_inf(self.error_bars / self.sizes)).argmin(0)

    def agrees(self, tolerance: float) -> Array:
        """Return (runs,): whether any step agrees with the matrix, however large its error bar."""
        return self.errors.min(0) <= tolerance * self.scales

    def results(self, tolerance: float, floor: Array | float) -> BlockResults:
        """Return the verdict on each run. No error under `floor` makes one wrong."""
        at_best = self.best, np.arange(len(self.starts))
        error, scale = self.errors[at_best], np.maximum(self.scales, self.sizes[at_best])
        allowed = tolerance * scale + ERROR_BARS_TO_FAIL * self.error_bars[at_best]
        wrong = (error > np.maximum(allowed, floor)) & ~self.agrees(tolerance)
        confirmed = (self.error_bounds <= tolerance * self.scales) & (self.scales > 0)
        # Neither a step that overflowed, nor BLAS rounding two equal sums apart, stops a run being zero.
        says_nothing = (self.sizes <= self._largest(self.round_off)) | np.isinf(self.sizes)
        zero = (self.scales == 0) & (self.sizes == 0).any(0) & says_nothing.all(0)
        errors = np.where(error == 0, 0, np.minimum(nan_as_inf(error / scale), 2))
        return BlockResults(block_statuses(wrong, zero, confirmed), errors, self.error_bounds)

    def suited_step(self, enough: float) -> float | None:
        """Return the least step with a relative error bar within `enough`, or the best; None for noise."""
        relative = nan_as_inf(self.error_bars.max(1) / self.sizes.max(1))
        errors = np.where(self.overruled.any(1), np.inf, relative)
        return float(self.steps[errors <= max(enough, errors.min())].min()) if errors.min() < 1 else None

    def truncation_near(self, step: float) -> float:
        """Return T in truncation = T step^2, from the change that the next larger step makes."""
        above = max(0, int(np.flatnonzero(self.steps == step)[0]) - 1)
        return float(np.abs(self.values[above] - self.values[above + 1]).max() / self.steps[above] ** 2)

    def _largest(self, values: Array) -> Array:
        return nan_as_inf(np.maximum.reduceat(np.abs(values), self.starts, axis=-1))


def random_direction(rng: np.random.Generator, size: int) -> Array:
    """Return (size,) with random signs and no small entry, so that every weight takes part."""
    return rng.choice([-1.0, 1.0], size) * rng.uniform(0.5, 1, size)


def _changes_to_neighbours(values: Array) -> Array:
    """Return each step's larger change to the step before or after it, for values (steps, ...)."""
    changes = nan_as_inf(np.abs(np.diff(values, axis=0)))
    return np.maximum(np.concatenate([changes[:1], changes]), np.concatenate([changes, changes[-1:]]))


@dataclass(frozen=True)
class SpotCheck:
    """A quick look at whether a Hessian agrees with differences of the gradient. It gives no verdict."""

    directions: int
    max_discrepancy: float  # the largest entry of |H v - differences|, for unit vectors v
    max_relative_discrepancy: float  # over the largest entry of H v


@np.errstate(all="ignore")
def spot_check(objective: Objective, matrix: Array | None = None, seed: int = 0, count: int = 2) -> SpotCheck:
    """Return the error of `matrix`, or else of the products, along seeded directions at their best steps."""
    rng = np.random.default_rng(seed)
    directions = np.array([random_direction(rng, objective.size) for _ in range(count)])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    products = hessian_product(objective, directions) if matrix is None else directions @ matrix
    differences = np.array([_steadiest_difference(objective, direction) for direction in directions])
    error, largest = float(np.abs(products - differences).max()), float(np.abs(products).max())
    return SpotCheck(count, error, error / (largest or error or 1))


def _steadiest_difference(objective: Objective, direction: Array) -> Array:
    for steps in (STEPS[LIKELY_STEPS, None], STEPS[:, None]):
        values = gradient_differences(objective, steps * direction) / steps
        unsteadiness = nan_as_inf(_changes_to_neighbours(values).max(1) / np.abs(values).max(1))
        if unsteadiness.min() <= _STEADY:
            break
    return values[unsteadiness.argmin()]
