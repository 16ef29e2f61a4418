"""The Gaussian likelihood of a network that predicts its own noise: K means, and then their K spreads."""

from dataclasses import dataclass
from math import log
from typing import Any, Literal

import numpy as np

from hesscli.arrays import Array
from hesscli.network.losses.base import Loss, TimesCurvature

Spread = Literal["variance", "log_variance", "std", "log_std"]
MIN_VARIANCE = 1e-6  # torch's, for GaussianNLLLoss


@dataclass(frozen=True)
class GaussianLikelihood(Loss):
    """The mean over K of (l + r^2 e^-l) / 2, for the error r and the log-variance l(s) at the spread s.

    As in torch it lacks the constant log(2 pi) / 2. M is indefinite wherever r is not 0.
    """

    spread: Spread
    expected: bool = False  # M is then its mean over the predicted noise: the Fisher information
    noise = "predicted"
    summed = False
    values_per_target = 2

    def variance(self, spread: Array) -> Array:
        return np.exp(self._log_variance(spread, self._is_above_floor(spread))[0])

    def best_prediction(self, a: Array, y: Array) -> Array:
        """Return the right means at the same spreads, since the loss has no floor as those shrink."""
        return np.concatenate([y, self._halves(a, y)[1]])

    def branch(self, a: Array, y: Array) -> Array | None:
        return self._is_above_floor(self._halves(a, y)[1])

    def value(self, a: Array, y: Array, branch: Any) -> Array:
        mean, spread = self._halves(a, y)
        level, _, _ = self._log_variance(spread, branch)
        return (level + np.square(mean - y) * np.exp(-level)).mean(-y.ndim) / 2

    def gradient(self, a: Array, y: Array, branch: Any) -> Array:
        mean, spread = self._halves(a, y)
        level, slope, _ = self._log_variance(spread, branch)
        pull = (mean - y) * np.exp(-level)
        return np.concatenate([pull, slope * (1 - (mean - y) * pull) / 2], -y.ndim) / len(y)

    def curvature(self, a: Array, y: Array, branch: Any, weight: Array) -> TimesCurvature:
        mean, spread = self._halves(a, y)
        level, slope, bend = self._log_variance(spread, branch)
        precision, scale = np.exp(-level), weight / len(y)
        error = 0 if self.expected else mean - y
        misfit = 1 if self.expected else np.square(mean - y) * precision
        of_means, mixed = scale * precision, -scale * slope * error * precision
        of_spreads = scale * (slope * slope * misfit + bend * (1 - misfit)) / 2

        def times_curvature(t: Array) -> Array:
            to_mean, to_spread = self._halves(t, y)
            parts = [of_means * to_mean + mixed * to_spread, mixed * to_mean + of_spreads * to_spread]
            return np.concatenate(parts, -y.ndim)

        return times_curvature

    def _halves(self, a: Array, y: Array) -> list[Array]:
        return np.split(a, 2, a.ndim - y.ndim)

    def _is_above_floor(self, spread: Array) -> Array | None:
        return spread >= MIN_VARIANCE if self.spread == "variance" else None

    def _log_variance(self, s: Array, is_above: Any) -> tuple[Array, Array | int, Array | int]:
        """Return l, l' and l''. A negative variance gives NaN, and a negative std counts by its square."""
        if self.spread == "variance":
            kept = np.where(is_above, s, 1)
            level = np.where(is_above | (s >= 0), np.where(is_above, np.log(kept), log(MIN_VARIANCE)), np.nan)
            return level, is_above / kept, -(is_above / np.square(kept))
        if self.spread == "std":
            return 2 * np.log(np.abs(s)), 2 / s, -2 / np.square(s)
        factor = 2 if self.spread == "log_std" else 1
        return factor * s, factor, 0
