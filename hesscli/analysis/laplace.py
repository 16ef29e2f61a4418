"""The Laplace approximation (Bishop 5.7): a Gaussian posterior from the curvature at the weights.

With the likelihood's error E, its Hessian H, and a prior N(0, 1/alpha) on each of the W weights:

    A = alpha I + beta H
    ln evidence = ln p(targets | w) - alpha |w|^2 / 2 + W ln(alpha) / 2 - ln|A| / 2
    gamma = sum_i beta h_i / (alpha + beta h_i)      the effective number of weights
    variance of an output = b^T A^-1 b               for b = d output / dw

All of it assumes that w is a minimum of beta E + alpha |w|^2 / 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.likelihood import Likelihood
from hesscli.analysis.precisions import AlphaSource, Evidence, UndefinedError
from hesscli.arrays import Array
from hesscli.engine.evaluation import evaluate
from hesscli.engine.jacobian import output_jacobians
from hesscli.engine.objective import Objective
from hesscli.engine.operators import GaussNewton, Hessian
from hesscli.linalg.dense import dense_extremes
from hesscli.network.graph import Network

# Up to this many weights, NumPy's wasted work and copies cost less than importing SciPy.
_SMALL = 1200
_MAX_GAMMA_ERROR = 0.1  # in weights, between the eigenvalues' figure and the inverse's
_LOST = "the Hessian's round-off outweighs the prior; rescale the inputs, or give a larger alpha"


@dataclass(frozen=True, eq=False)
class Gaussian:
    matrix: str  # "exact" or "gauss-newton"
    alpha: float
    alpha_source: AlphaSource
    beta: float
    log_evidence: float
    effective_weights: float
    gradient_norm: float  # of beta E + alpha |w|^2 / 2
    newton_gain: float  # g^T A^-1 g / 2: the nats by which a Newton step would lower that
    root: Array  # (W, W), with A^-1 = root^T root

    @cached_property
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


def too_large(objective: Objective) -> str | None:
    """Return why this network can have no Laplace approximation here, if so."""
    size = objective.size
    if planner.matrix_cost(Hessian(objective), planner.EIGENVALUES) < np.inf:
        return None
    return (
        f"the Hessian of {size:,} weights takes {8e-9 * size**2:,.1f} GB, which does not fit in memory; "
        "choose fewer with --layers"
    )


def laplace(likelihood: Likelihood, alpha: float | None = None) -> Laplace:
    """At the objective's weights. An alpha or beta that is not given maximises the evidence there."""
    objective = likelihood.objective
    matrix = Hessian(objective).dense()
    evidence = Evidence(likelihood, evaluate(objective), dense_extremes(matrix, objective.scales), alpha)
    negative = evidence.spectrum.signs.negative
    exact, undefined = None, None
    try:
        exact = _gaussian("exact", matrix, evidence)
    except UndefinedError as error:
        undefined = str(error)
    del matrix
    stand_in = _gauss_newton(evidence) if undefined and negative else None
    return Laplace(likelihood, evidence.eigenvalues, negative, exact, undefined, stand_in)


def _gauss_newton(evidence: Evidence) -> Gaussian | None:
    objective = evidence.likelihood.objective
    matrix = GaussNewton(objective).dense()
    try:
        return _gaussian(
            "gauss-newton", matrix, replace(evidence, spectrum=dense_extremes(matrix, objective.scales))
        )
    except UndefinedError:
        return None


def _gaussian(name: str, matrix: Array, evidence: Evidence) -> Gaussian:
    """It uses up the matrix."""
    (alpha, beta, alpha_source), weights = evidence.precisions(), evidence.weights
    matrix *= beta
    matrix[np.diag_indices_from(matrix)] += alpha
    try:
        root = _inverse_root(matrix)
    except np.linalg.LinAlgError:
        raise UndefinedError(_LOST) from None
    # gamma = W - alpha tr(A^-1), unless round-off among raw columns has stood in for the prior.
    gamma = evidence.effective_weights(alpha / beta)
    mismatch = len(root) - alpha * np.einsum("ij,ij->", root, root) - gamma
    if not abs(mismatch) <= _MAX_GAMMA_ERROR * max(1.0, -gamma):
        raise UndefinedError(_LOST)
    gradient = beta * evidence.evaluation.gradient + alpha * weights
    # The weights' prior density at w, times the volume (2 pi)^(W/2) |A|^(-1/2) of the posterior.
    occam = np.log(np.sqrt(alpha) * np.diagonal(root)).sum() - alpha * (weights @ weights) / 2
    return Gaussian(
        matrix=name,
        alpha=alpha,
        alpha_source=alpha_source,
        beta=beta,
        log_evidence=float(evidence.likelihood.log_probability(evidence.evaluation.loss, beta) + occam),
        effective_weights=gamma,
        gradient_norm=float(np.linalg.norm(gradient)),
        newton_gain=float(np.square(root @ gradient).sum() / 2),
        root=root,
    )


def _inverse_root(matrix: Array) -> Array:
    """L^-1 for the Cholesky factor L. A large matrix is overwritten."""
    if len(matrix) <= _SMALL:
        lower = np.linalg.cholesky(matrix)
        sizes = np.sqrt(np.diagonal(matrix))  # rows of one size, or pivoting would mix large with small
        return np.linalg.inv(lower / sizes[:, None]) / sizes
    from scipy.linalg import cholesky, lapack

    with progress.task("Inverse", 1):
        lower = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]
