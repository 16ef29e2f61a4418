"""The Laplace approximation (Bishop 5.7): a Gaussian posterior from the curvature at the weights.

With the likelihood's error E, its Hessian H, and a prior N(0, 1/alpha) on each of the W weights:

    A = alpha I + beta H
    ln evidence = ln p(targets | w) - alpha |w|^2 / 2 + W ln(alpha) / 2 - ln|A| / 2
    gamma = sum_i beta h_i / (alpha + beta h_i)      the effective number of weights
    variance of an output = b^T A^-1 b               for b = d output / dw

All of it assumes that w is a minimum of beta E + alpha |w|^2 / 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hesscli import progress
from hesscli.analysis import effort
from hesscli.analysis.curvature import zero_tolerance
from hesscli.analysis.likelihood import Likelihood
from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation, evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.jacobian import output_jacobians
from hesscli.linalg.dense import all_eigenvalues
from hesscli.network.graph import Network

# Where alpha / beta is sought, in powers of ten of the largest eigenvalue.
_SEARCHED_POWERS = np.linspace(-20, 12, 257)
_BISECTIONS = 50
# Up to this many weights, NumPy's wasted work and copies cost less than importing SciPy.
_SMALL = 1200


class _UndefinedError(Exception):
    """There is no such Gaussian. The message says why."""


@dataclass(frozen=True, eq=False)
class Gaussian:
    matrix: str  # "exact" or "gauss-newton"
    alpha: float
    beta: float
    log_evidence: float
    effective_weights: float
    gradient_norm: float  # of beta E + alpha |w|^2 / 2
    newton_gain: float  # g^T A^-1 g / 2: the nats by which a Newton step would lower that
    root: Array  # (W, W), with A^-1 = root^T root

    @property
    def variance(self) -> Array:
        """The diagonal of A^-1."""
        return np.einsum("ij,ij->j", self.root, self.root)

    def predict(self, network: Network, inputs: Sequence[Array], output: int) -> tuple[Array, Array]:
        """An output's values and their variances due to the weights, both (N, values a row)."""
        means, variances = [], []
        for values, jacobians in output_jacobians(network, inputs, network.outputs[output].node):
            whitened = jacobians.reshape(values.size, -1) @ self.root.T
            means.append(values)
            variances.append(np.einsum("ij,ij->i", whitened, whitened).reshape(values.shape))
        return np.concatenate(means), np.concatenate(variances)


@dataclass(frozen=True, eq=False)
class Laplace:
    likelihood: Likelihood
    eigenvalues: Array  # of the exact H, ascending
    negative: int  # how many of them lie below zero by more than round-off
    exact: Gaussian | None
    undefined: str | None  # why `exact` is None
    gauss_newton: Gaussian | None  # tried only where negative eigenvalues leave `exact` undefined

    @property
    def gaussian(self) -> Gaussian | None:
        return self.exact or self.gauss_newton

    @property
    def noise_std(self) -> float | None:
        """The root mean square over the outputs whose loss is a squared error."""
        relative = np.array([*self.likelihood.relative_precisions.values()])
        if self.gaussian is None or not relative.size:
            return None
        return float(np.sqrt(np.mean(1 / (self.gaussian.beta * relative))))


def too_large(size: int) -> str | None:
    """Why a network of so many weights can have no Laplace approximation here."""
    if effort.matrix_fits(size):
        return None
    return (
        f"the Hessian of {size:,} weights takes {8e-9 * size**2:,.1f} GB, which does not fit in memory; "
        "choose fewer with --layers"
    )


def laplace(likelihood: Likelihood, alpha: float | None = None) -> Laplace:
    """At the objective's weights. An alpha or beta that is not given maximises the evidence there."""
    evaluation = evaluate(likelihood.objective)
    matrix = exact_hessian(likelihood.objective)
    values = all_eigenvalues(matrix)
    negative = int(np.count_nonzero(values < -_round_off(values)))
    try:
        exact = _gaussian("exact", matrix, _Evidence(likelihood, evaluation, values, alpha))
        return Laplace(likelihood, values, negative, exact, None, None)
    except _UndefinedError as error:
        reason = str(error)
    del matrix
    stand_in = _gauss_newton(likelihood, evaluation, alpha) if negative else None
    return Laplace(likelihood, values, negative, None, reason, stand_in)


@dataclass(frozen=True, eq=False)
class _Evidence:
    """The evidence as a function of the ratio alpha / beta, at fixed weights."""

    likelihood: Likelihood
    evaluation: Evaluation
    values: Array  # the eigenvalues h, ascending
    alpha: float | None

    @property
    def weights(self) -> Array:
        return self.likelihood.objective.network.weights

    def precisions(self, ratio: float) -> tuple[float, float]:
        """Alpha and beta. If both are free, the best pair has beta (2 E + ratio |w|^2) = n."""
        beta = self.likelihood.beta
        if beta is None and self.alpha is not None:
            return self.alpha, self.alpha / ratio
        if beta is None:
            beta = self.likelihood.observations / (
                2 * self.evaluation.loss + ratio * self.weights @ self.weights
            )
        return self.alpha or ratio * beta, beta

    def effective_weights(self, ratio: float) -> float:
        return float(np.sum(self.values / (ratio + self.values)))

    def rises(self, ratio: float) -> bool:
        """With the ratio. It is level where alpha |w|^2 = gamma, or for beta alone 2 beta E = n - gamma."""
        (alpha, beta), gamma = self.precisions(ratio), self.effective_weights(ratio)
        if self.alpha is None:
            return bool(gamma > alpha * (self.weights @ self.weights))
        return 2 * beta * self.evaluation.loss > self.likelihood.observations - gamma

    def ratio(self) -> float:
        """The given one, or that of the evidence's maximum among those that make A positive definite.

        MacKay's re-estimates would step outside that range. With a negative eigenvalue the evidence also
        grows without bound towards its edge, where A turns singular, so only a true peak is accepted.
        """
        tolerance = _round_off(self.values)
        least = max(tolerance - self.values[0], 0.0)
        is_negative = self.values[0] < -tolerance
        if self.alpha is not None and self.likelihood.beta is not None:
            if self.alpha / self.likelihood.beta > least:
                return self.alpha / self.likelihood.beta
            cause = "negative eigenvalues outweigh" if is_negative else "the Hessian's round-off outweighs"
            raise _UndefinedError(f"{cause} the prior; alpha must exceed {least * self.likelihood.beta:.3g}")
        ratios = least + (np.abs(self.values).max() or 1.0) * 10**_SEARCHED_POWERS
        with np.errstate(all="ignore"):  # zero weights that fit exactly make beta infinite
            rising = np.array([self.rises(ratio) for ratio in ratios])
        peaks = np.flatnonzero(rising[:-1] & ~rising[1:])
        if not peaks.size:
            cause = "negative eigenvalues leave the evidence with" if is_negative else "the evidence has"
            free = [
                name for name, given in (("alpha", self.alpha), ("beta", self.likelihood.beta)) if not given
            ]
            raise _UndefinedError(f"{cause} no maximum in {' and '.join(free)}")
        low, high = ratios[peaks[-1] : peaks[-1] + 2]
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.rises(middle) else (low, middle)
        return float(high)


def _gauss_newton(likelihood: Likelihood, evaluation: Evaluation, alpha: float | None) -> Gaussian | None:
    matrix = exact_hessian(likelihood.objective, gauss_newton=True)
    try:
        return _gaussian(
            "gauss-newton", matrix, _Evidence(likelihood, evaluation, all_eigenvalues(matrix), alpha)
        )
    except _UndefinedError:
        return None


def _gaussian(name: str, matrix: Array, evidence: _Evidence) -> Gaussian:
    """It uses up the matrix."""
    ratio, weights = evidence.ratio(), evidence.weights
    alpha, beta = evidence.precisions(ratio)
    matrix *= beta
    matrix[np.diag_indices_from(matrix)] += alpha
    root = _inverse_root(matrix)
    gradient = beta * evidence.evaluation.gradient + alpha * weights
    # The weights' prior density at w, times the volume (2 pi)^(W/2) |A|^(-1/2) of the posterior.
    occam = np.log(np.sqrt(alpha) * np.diagonal(root)).sum() - alpha * (weights @ weights) / 2
    return Gaussian(
        matrix=name,
        alpha=float(alpha),
        beta=float(beta),
        log_evidence=float(evidence.likelihood.log_probability(evidence.evaluation.loss, beta) + occam),
        effective_weights=evidence.effective_weights(ratio),
        gradient_norm=float(np.linalg.norm(gradient)),
        newton_gain=float(np.square(root @ gradient).sum() / 2),
        root=root,
    )


def _inverse_root(matrix: Array) -> Array:
    """L^-1 for the Cholesky factor L. A large matrix is overwritten."""
    if len(matrix) <= _SMALL:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    from scipy.linalg import cholesky, lapack

    with progress.task("Inverse", 1):
        lower = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]


def _round_off(values: Array) -> float:
    return zero_tolerance(len(values), float(np.abs(values).max()))
