"""The prior's precision alpha and the noise's precision beta, for a Laplace approximation at fixed weights.

Everything depends on the ratio alpha / beta, which must exceed minus the Hessian's lowest eigenvalue.
MacKay's re-estimates can step outside that range, so their fixed point is found by bisection within it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from hesscli.analysis.likelihood import Likelihood
from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.objective import Objective

# "evidence": alpha maximises it. "stationary": the weights are a stationary point under this alpha.
AlphaSource = Literal["given", "evidence", "stationary", "validation"]

_SEARCHED_POWERS = (-8, 12)  # of ten: from so far below round-off to so far above the largest eigenvalue
_POWER_STEP = 1 / 8  # peaks closer than a third in the ratio are taken as one
_BISECTIONS = 50  # to float64's last digit. Importing SciPy's `brentq` would add 0.25 s to a run of 0.35.
_MAX_EIGENVALUES, _BINS_A_DECADE = 20_000, 200  # past the first, a search bins them: gamma to 1e-5 of itself
_BALANCED = 0.1  # the share of the gradient that a prior may leave, and still be the one trained with


class UndefinedError(Exception):
    """No precisions give a Gaussian. The message says why."""


@dataclass(frozen=True, eq=False)
class Evidence:
    """The evidence as a function of whichever precisions are not given."""

    objective: Objective  # the likelihood's error E
    likelihood: Likelihood
    evaluation: Evaluation  # of E
    eigenvalues: Array  # h, of its Hessian: (W,)
    zero_tolerance: float  # an eigenvalue of at most this magnitude is round-off; 0 if all such are 0
    alpha: float | None

    @property
    def negative(self) -> int:
        return int(np.count_nonzero(self.eigenvalues < -self.zero_tolerance))

    @cached_property
    def least_ratio(self) -> float:
        return max(self.zero_tolerance - float(self.eigenvalues.min()), 0.0)

    def effective_weights(self, ratio: float) -> float:
        return float(np.sum(self.eigenvalues / (ratio + self.eigenvalues)))

    def precisions(self) -> tuple[float, float, AlphaSource]:
        """Return alpha, beta and how alpha was found, or raise `UndefinedError`."""
        alpha, beta, least = self.alpha, self.likelihood.beta, self.least_ratio
        negative = self.negative
        if alpha is not None and beta is not None:
            if alpha / beta > least:
                return alpha, beta, "given"
            cause = "negative eigenvalues outweigh" if negative else "the Hessian's round-off outweighs"
            raise UndefinedError(f"{cause} the prior; alpha must exceed {least * beta:.3g}")
        if ratio := self._peak():
            return *self._pair(ratio), "evidence" if alpha is None else "given"
        if alpha is None and (ratio := self._balance()):
            return *self._pair(ratio), "stationary"
        free = " and ".join(name for name, given in (("alpha", alpha), ("beta", beta)) if given is None)
        if not negative:
            raise UndefinedError(f"it has no maximum in {free} at these weights")
        raise UndefinedError(
            f"negative eigenvalues leave it no maximum in {free}; "
            f"a Gaussian exists only where alpha / beta exceeds {least:.3g}"
        )

    def _peak(self) -> float | None:
        """Return the largest ratio at a maximum. The pole where A turns singular is none."""
        sizes = np.abs(self._binned[0])
        norms = [self.zero_tolerance or sizes[sizes > 0].min(initial=1e-12), sizes.max(initial=0) or 1.0]
        first, last = np.log10(norms) + _SEARCHED_POWERS
        ratios = self.least_ratio + 10 ** np.arange(first, last + _POWER_STEP / 2, _POWER_STEP)
        with np.errstate(all="ignore"):  # zero weights that fit exactly make beta infinite
            rising = np.array([self._rises(ratio) for ratio in ratios])
        peaks = np.flatnonzero(rising[:-1] & ~rising[1:])
        if not peaks.size:
            return None
        low, high = ratios[peaks[-1] : peaks[-1] + 2]
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self._rises(middle) else (low, middle)
        return float(high)

    def _balance(self) -> float | None:
        """Return the ratio at which the prior's gradient cancels the error's, as after weight decay."""
        scales = self.objective.scales
        gradient, weights = self.evaluation.gradient / scales, self.objective.network.weights / scales
        ratio = -float(gradient @ weights) / (float(weights @ weights) or 1.0)
        is_balanced = np.linalg.norm(gradient + ratio * weights) < _BALANCED * np.linalg.norm(gradient)
        return ratio if is_balanced and ratio > self.least_ratio else None

    def _pair(self, ratio: float) -> tuple[float, float]:
        """Return alpha and beta in this ratio. If both are free, beta (2 E + ratio |w|^2) = n is best."""
        beta = self.likelihood.beta
        if self.alpha is not None:
            return self.alpha, self.alpha / ratio
        if beta is None:
            beta = self.likelihood.observations / (2 * self.evaluation.loss + ratio * self.squared_weights)
        return ratio * beta, beta

    def _rises(self, ratio: float) -> bool:
        """Return whether the evidence rises with the ratio.

        It is level where alpha |w|^2 = gamma or, for beta alone, where 2 beta E = n - gamma.
        """
        (alpha, beta), (values, counts) = self._pair(ratio), self._binned
        gamma = float(counts @ (values / (ratio + values)))
        if self.alpha is None:
            return gamma > alpha * self.squared_weights
        return 2 * beta * self.evaluation.loss > self.likelihood.observations - gamma

    @cached_property
    def squared_weights(self) -> float:
        weights = self.objective.network.weights
        return float(weights @ weights)

    @cached_property
    def _binned(self) -> tuple[Array, Array]:
        """The eigenvalues that are not zero, or the means of those in each bin, with their counts."""
        values = self.eigenvalues[self.eigenvalues != 0]
        if len(values) <= _MAX_EIGENVALUES or values.min() < 0:
            return values, np.ones(len(values))
        bins = (_BINS_A_DECADE * (np.log10(values) - np.log10(values.min()))).astype(np.intp)
        counts, sums = np.bincount(bins), np.bincount(bins, values)
        return sums[counts > 0] / counts[counts > 0], counts[counts > 0]
