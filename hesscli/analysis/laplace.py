"""The Laplace approximation (Bishop 5.7): a Gaussian posterior from the curvature at the weights.

With the likelihood's error E, its Hessian H, and a prior N(0, 1/alpha) on each of the W weights:

    A = alpha I + beta H
    ln evidence = ln p(targets | w) - alpha |w|^2 / 2 + W ln(alpha) / 2 - ln|A| / 2
    gamma = sum_i beta h_i / (alpha + beta h_i)      the effective number of weights
    variance of an output = b^T A^-1 b               for b = d output / dw

All of it assumes that w is a minimum of beta E + alpha |w|^2 / 2.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.likelihood import Likelihood, likelihood_of, with_fisher
from hesscli.analysis.precisions import AlphaSource, Evidence, UndefinedError
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import evaluate
from hesscli.engine.jacobian import NodeValues
from hesscli.engine.objective import Objective
from hesscli.engine.operators import CurvatureOperator, GaussNewton, Hessian
from hesscli.engine.sample_gradients import SampleGradients
from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.eigenpairs import Extremes
from hesscli.network.graph import Network
from hesscli.spelling import flag
from hesscli.text import number

# Up to this many weights, NumPy's wasted work and copies cost less than the 0.14 s of importing SciPy.
_SMALL = 1200
_MAX_GAMMA_ERROR = 0.1  # in weights, between the eigenvalues' figure and the inverse's
_HARMLESS_GAIN = 1.0  # nats: about what the approximation itself is good to
_LOST = "the Hessian's round-off outweighs the prior; rescale the inputs, or give a larger alpha"


class LaplaceLayer(NamedTuple):
    name: str
    weights: int
    posterior_std: float  # the median
    effective_weights: float  # its share of gamma: the sum of 1 - alpha (A^-1)_ii


@short_repr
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
    variance: Array  # (W,): the diagonal of A^-1
    layers: tuple[LaplaceLayer, ...]

    @property
    def is_at_minimum(self) -> bool:
        return not self.newton_gain > _HARMLESS_GAIN

    def predict(self, network: Network, inputs: Sequence[Array], output: int) -> tuple[Array, Array]:
        """Return an output's values and their variances due to the weights, both (N, values a row)."""
        means, variances = [], []
        values_of = NodeValues(network, inputs, [network.outputs[output].node])
        for values, jacobians in values_of.backward(
            SampleGradients.jacobians, 2 * len(self.root) * values_of.size
        ):
            whitened = jacobians.reshape(values.size, -1) @ self.root.T
            means.append(values)
            variances.append(np.einsum("ij,ij->i", whitened, whitened).reshape(values.shape))
        return np.concatenate(means), np.concatenate(variances)


@short_repr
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
    def stand_in(self) -> str:
        """The name of `gauss_newton`'s matrix."""
        return "Fisher matrix" if self.likelihood.predicted_noise else "Gauss-Newton matrix"

    @property
    def noise_std(self) -> float | None:
        """The root mean square over the outputs whose loss is a squared error."""
        relative = np.array([*self.likelihood.relative_precisions.values()])
        if self.gaussian is None or not relative.size:
            return None
        return float(np.sqrt(np.mean(1 / (self.gaussian.beta * relative))))

    def cautions(self) -> Iterator[str]:
        """Yield a sentence for each assumption that fails."""
        if self.gauss_newton:
            remedy = f"its figures use the {self.stand_in}"
            yield f"Laplace's evidence is undefined for the exact Hessian, so {remedy}."
        elif self.undefined:
            yield f"Laplace's evidence is undefined: {self.undefined}."
        if self.gaussian and not self.gaussian.is_at_minimum:
            gain = number(self.gaussian.newton_gain, 3)
            yield f"Laplace assumes a minimum, and these weights are about {gain} nats above one."
        if names := " and ".join(self.likelihood.unnormalised):
            remedy = f"{flag('loss', 'mse')} assumes Gaussian noise instead"
            yield f"The loss {names} is not a normalised likelihood; {remedy}."


def too_large(objective: Objective) -> str | None:
    """Return why this network can have no Laplace approximation here, if so."""
    size = objective.size
    if planner.matrix_cost(Hessian(objective), planner.EIGENVALUES) < np.inf:
        return None
    return (
        f"the Hessian of {size:,} weights takes {8e-9 * size**2:,.1f} GB, which does not fit in memory; "
        f"choose fewer with {flag('layers')}"
    )


def laplace(objective: Objective, alpha: float | None = None, beta: float | None = None) -> Laplace:
    """Return the posterior at the objective's weights. A precision not given maximises the evidence there."""
    objective, likelihood = likelihood_of(objective, beta)
    evaluation = evaluate(objective)

    def attempt(name: str, operator: CurvatureOperator) -> tuple[Extremes, Gaussian | None, str | None]:
        matrix = operator.dense()
        spectrum = dense_extremes(matrix, objective.scales)
        evidence = Evidence(objective, likelihood, evaluation, spectrum, alpha)
        try:
            return spectrum, _gaussian(name, matrix, evidence), None
        except UndefinedError as error:
            return spectrum, None, str(error)

    spectrum, exact, undefined = attempt("exact", Hessian(objective))
    negative = spectrum.signs.negative
    stand_in = None
    if undefined and negative:
        outer, stand_in, _ = attempt("gauss-newton", GaussNewton(with_fisher(objective)))
        if stand_in is None and outer.signs.negative:
            undefined += ". Nor will Gauss-Newton's matrix do, since the loss is not convex in the outputs"
    return Laplace(likelihood, np.asarray(spectrum.eigenvalues), negative, exact, undefined, stand_in)


def _gaussian(name: str, matrix: Array, evidence: Evidence) -> Gaussian:
    """Return the posterior for the (W, W) matrix H, which is overwritten, or raise `UndefinedError`."""
    (alpha, beta, alpha_source), network = evidence.precisions(), evidence.objective.network
    matrix *= beta
    matrix[np.diag_indices_from(matrix)] += alpha
    try:
        root = _inverse_root(matrix)
    except np.linalg.LinAlgError:
        raise UndefinedError(_LOST) from None
    # gamma = W - alpha tr(A^-1), unless round-off among raw columns has stood in for the prior.
    gamma, variance = evidence.effective_weights(alpha / beta), np.einsum("ij,ij->j", root, root)
    if not abs(len(root) - alpha * variance.sum() - gamma) <= _MAX_GAMMA_ERROR * max(1.0, -gamma):
        raise UndefinedError(_LOST)
    gradient = beta * evidence.evaluation.gradient + alpha * network.weights
    # The weights' prior density at w, times the volume (2 pi)^(W/2) |A|^(-1/2) of the posterior.
    occam = np.log(np.sqrt(alpha) * np.diagonal(root)).sum() - alpha * evidence.squared_weights / 2
    variances = {layer: variance[span] for layer, span in network.layout.layer_spans().items()}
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
        variance=variance,
        layers=tuple(
            LaplaceLayer(layer, len(v), float(np.median(np.sqrt(v))), float(np.sum(1 - alpha * v)))
            for layer, v in variances.items()
        ),
    )


def _inverse_root(matrix: Array) -> Array:
    """Return L^-1, (W, W), for the Cholesky factor L. A large matrix is overwritten."""
    if len(matrix) <= _SMALL:
        lower = np.linalg.cholesky(matrix)
        sizes = np.sqrt(np.diagonal(matrix))  # rows of one size, or pivoting would mix large with small
        return np.linalg.inv(lower / sizes[:, None]) / sizes
    from scipy.linalg import cholesky, lapack

    with progress.task("Inverse", 1):
        lower = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]
