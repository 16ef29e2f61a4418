"""The Laplace approximation (Bishop 5.7): a Gaussian posterior from the curvature at the weights.

With the likelihood's error E, its Hessian H, and a prior N(0, 1/alpha) on each of the W weights:

    A = alpha I + beta H
    ln evidence = ln p(targets | w) - alpha |w|^2 / 2 + W ln(alpha) / 2 - ln|A| / 2
    gamma = sum_i beta h_i / (alpha + beta h_i)      the effective number of weights
    variance of an output = b^T A^-1 b               for b = d output / dw

All of it assumes that w is a minimum of beta E + alpha |w|^2 / 2. structures.py lists what stands in for H.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.covariance import Covariance, FullCovariance, GramCovariance, KroneckerCovariance
from hesscli.analysis.likelihood import Likelihood, likelihood_of, training_column_factors, with_fisher
from hesscli.analysis.precisions import AlphaSource, Evidence, UndefinedError
from hesscli.analysis.predictive import Predictive
from hesscli.analysis.structures import Form, LaplacePlan
from hesscli.analysis.validation import Validation, require_checkable, validated
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import evaluate
from hesscli.engine.objective import Objective
from hesscli.engine.operators import GaussNewton, Hessian, Kronecker
from hesscli.engine.quadratic_forms import quadratic_forms
from hesscli.errors import InputError
from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.eigenpairs import zero_tolerance
from hesscli.network.layout import Layout
from hesscli.spelling import flag
from hesscli.text import number

MatrixName = Literal["exact", "gauss-newton", "kronecker"]

_MAX_GAMMA_ERROR = 0.1  # in weights, between the eigenvalues' figure and the inverse's
_OVERFITTED = 1 / 3  # effective weights for each target. Past it, one std covered over 90% of held-out rows.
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
    matrix: MatrixName
    alpha: float
    alpha_source: AlphaSource
    beta: float
    log_evidence: float
    effective_weights: float
    gradient_norm: float  # of beta E + alpha |w|^2 / 2
    newton_gain: float  # g^T A^-1 g / 2: the nats by which a Newton step would lower that, or at least
    variance: Array  # (W,): the diagonal of A^-1, and 0 for the layers that are held
    layers: tuple[LaplaceLayer, ...]
    predictive: Predictive

    @property
    def is_at_minimum(self) -> bool:
        return not self.newton_gain > _HARMLESS_GAIN


@short_repr
@dataclass(frozen=True, eq=False)
class Laplace:
    likelihood: Likelihood
    plan: LaplacePlan
    eigenvalues: Array  # ascending, of the matrix that the plan's form names
    negative: int | None  # how many lie below zero by more than round-off; None unless that is the exact H
    undefined: str | None  # why that matrix gives no Gaussian
    gaussian: (
        Gaussian | None
    )  # from it, or else from Gauss-Newton's where negative eigenvalues were the cause
    notes: tuple[str, ...] = ()  # on the Kronecker factors
    validation: Validation | None = None
    is_noise_given: bool = False

    @property
    def exact(self) -> Gaussian | None:
        return self.gaussian if self.gaussian and self.gaussian.matrix == "exact" else None

    @property
    def gauss_newton(self) -> Gaussian | None:
        """The Gaussian, if it stands in for an undefined one."""
        return self.gaussian if self.undefined else None

    @property
    def stand_in(self) -> str:
        """The name of `gauss_newton`'s matrix."""
        return "Fisher matrix" if self.likelihood.predicted_noise else "Gauss-Newton matrix"

    @property
    def noise_std(self) -> float | None:
        """The root mean square over the outputs whose loss is a squared error."""
        outputs = self.likelihood.relative_precisions
        if self.gaussian is None or not outputs:
            return None
        return float(np.sqrt(np.mean([self.gaussian.predictive.noise[index] for index in outputs])))

    @property
    def is_overfitted(self) -> bool:
        """Whether the evidence alone set a regression's error bars, from too few targets for the noise."""
        if (
            not (self.gaussian and self.likelihood.relative_precisions)
            or self.validation
            or self.is_noise_given
        ):
            return False
        return self.gaussian.effective_weights > _OVERFITTED * self.likelihood.targets

    def cautions(self) -> Iterator[str]:
        """Yield a sentence for each assumption that fails, the gravest first."""
        gaussian, likelihood = self.gaussian, self.likelihood
        if gaussian is None:
            yield f"Laplace's evidence is undefined: {self.undefined}."
        elif self.is_overfitted:
            yield (
                f"With so many effective weights for {likelihood.targets:,.0f} targets, the model may be"
                f" fitting the noise; tune the error bars on held-out rows, with {flag('validate')}."
            )
        if self.plan.layers and likelihood.relative_precisions:
            where = "away from the data" if self.validation else "on new rows"
            yield f"For regression, the last layer alone gives error bars that are too narrow {where}."
        if names := " and ".join(likelihood.unnormalised):
            remedy = f"{flag('loss', 'mse')} assumes Gaussian noise instead"
            yield f"The loss {names} is not a normalised likelihood; {remedy}."
        if gaussian and not (gaussian.is_at_minimum or self.validation):
            gain, about = (
                number(gaussian.newton_gain, 3),
                "at least" if gaussian.matrix == "kronecker" else "about",
            )
            yield f"Laplace assumes a minimum, and these weights are {about} {gain} nats above one."
        if self.gauss_newton:
            remedy = f"its figures use the {self.stand_in}"
            yield f"Laplace's evidence is undefined for the exact Hessian, so {remedy}."


class _Decomposition(NamedTuple):
    name: MatrixName
    eigenvalues: Array
    zero_tolerance: float
    held: Covariance | Array  # the second is a matrix that is still to be inverted
    notes: tuple[str, ...] = ()


def laplace(
    objective: Objective,
    plan: LaplacePlan,
    alpha: float | None = None,
    beta: float | None = None,
    held_out: Objective | None = None,
    seed: int = 0,
) -> Laplace:
    """Return the posterior at the objective's weights.

    A precision that is not given predicts the `held_out` rows best, or without them maximises the evidence.
    """
    whole = objective.network.layout
    objective, likelihood = likelihood_of(
        objective.restricted(plan.layers) if plan.layers else objective, beta
    )
    if held_out is not None:
        require_checkable(held_out, likelihood)
    evaluation = evaluate(objective)
    factors = {} if beta else training_column_factors(objective, likelihood)

    def attempt(curvature: _Decomposition) -> Laplace:
        evidence = Evidence(
            objective, likelihood, evaluation, curvature.eigenvalues, curvature.zero_tolerance, alpha
        )
        negative = evidence.negative if curvature.name == "exact" else None
        found = Laplace(
            likelihood,
            plan,
            np.sort(curvature.eigenvalues),
            negative,
            None,
            None,
            curvature.notes,
            is_noise_given=bool(beta),
        )
        try:
            prior, noise, source = evidence.precisions() if held_out is None else _first_precisions(evidence)
            predictive = _predictive(curvature.held, plan, likelihood, prior, noise, seed)
            predictive = replace(predictive, column_factors=factors)
            if held_out is not None:
                predictive, validation = validated(predictive, held_out, alpha, beta, evidence.least_ratio)
                found = replace(found, validation=validation)
            return replace(found, gaussian=_gaussian(curvature.name, predictive, source, evidence, whole))
        except UndefinedError as error:
            if held_out is not None:
                raise InputError(f"there is no posterior to validate: {error}") from None
            if curvature.name != "exact" and evidence.negative:
                return replace(
                    found, undefined="the loss is not convex in the outputs", negative=evidence.negative
                )
            return replace(found, undefined=str(error))

    found = attempt(_curvature(objective, plan.form))
    if not (found.undefined and found.negative):
        return found
    outer = attempt(_matrix("gauss-newton", GaussNewton(with_fisher(objective))))
    if outer.negative:
        return replace(
            found, undefined=f"{found.undefined}. The Gauss-Newton matrix fails too, since {outer.undefined}"
        )
    return replace(found, gaussian=outer.gaussian)


def _curvature(objective: Objective, form: Form) -> _Decomposition:
    if form == "hessian":
        return _matrix("exact", Hessian(objective))
    convex = with_fisher(objective)
    if form == "kronecker":
        factors = Kronecker(convex).factors
        factored = KroneckerCovariance(factors)
        return _Decomposition("kronecker", factored.eigenvalues, 0.0, factored, factors.notes)
    if form == "gram":
        gram = GramCovariance(convex)
        tolerance = zero_tolerance(len(gram.values), gram.values.max(initial=0))
        return _Decomposition("gauss-newton", gram.eigenvalues, tolerance, gram)
    found = dense_extremes(GaussNewton(convex).dense(), objective.scales, top=objective.size)
    values = np.where(np.abs(found.top.values) > found.zero_tolerance, found.top.values, 0.0)
    return _Decomposition(
        "gauss-newton", values, found.zero_tolerance, FullCovariance(found.top.vectors, values)
    )


def _matrix(name: MatrixName, operator: Hessian) -> _Decomposition:
    matrix = operator.dense()
    found = dense_extremes(matrix, operator.scales, block=planner.low_rank_block(operator))
    return _Decomposition(name, np.asarray(found.eigenvalues), found.zero_tolerance, matrix)


def _first_precisions(evidence: Evidence) -> tuple[float, float, AlphaSource]:
    """Return the alpha that tuning starts from, the beta of the training errors, and alpha's final source."""
    likelihood, errors = evidence.likelihood, max(2 * evidence.evaluation.loss, np.finfo(float).eps ** 2)
    alpha = as_wide_as_the_weights = evidence.eigenvalues.size / (evidence.squared_weights or 1.0)
    with suppress(UndefinedError):
        alpha = evidence.precisions()[0]
    if not likelihood.observations:  # a saturated classifier has next to no curvature, and so no alpha
        alpha = max(alpha, as_wide_as_the_weights / 1000)
    beta = likelihood.beta or likelihood.observations / errors
    return (evidence.alpha, beta, "given") if evidence.alpha else (alpha, beta, "validation")


def _predictive(
    held: Covariance | Array, plan: LaplacePlan, likelihood: Likelihood, alpha: float, beta: float, seed: int
) -> Predictive:
    """Return the posterior at these precisions. A matrix is overwritten."""
    try:
        covariance = held if isinstance(held, Covariance) else FullCovariance.at(held, alpha / beta)
    except np.linalg.LinAlgError:
        raise UndefinedError(_LOST) from None
    return Predictive(covariance, plan, likelihood, alpha, beta, likelihood.noise(beta), False, seed)


def _gaussian(
    name: MatrixName, predictive: Predictive, source: AlphaSource, evidence: Evidence, whole: Layout
) -> Gaussian:
    """Return the posterior's figures, or raise `UndefinedError`. `whole` has the held layers too."""
    alpha, beta, network = predictive.alpha, predictive.beta, evidence.objective.network
    if (ratio := alpha / beta) <= evidence.least_ratio:
        raise UndefinedError(_LOST)
    # gamma = W - alpha tr(A^-1), unless round-off among raw columns has stood in for the prior.
    variance = predictive.covariance.diagonal(ratio).clip(min=0) / beta
    gamma = evidence.effective_weights(ratio)
    if not abs(len(variance) - alpha * variance.sum() - gamma) <= _MAX_GAMMA_ERROR * max(1.0, -gamma):
        raise UndefinedError(_LOST)
    gradient = beta * evidence.evaluation.gradient + alpha * network.weights
    # The weights' prior density at w, times the volume (2 pi)^(W/2) |A|^(-1/2) of the posterior.
    occam = -(np.log1p(evidence.eigenvalues / ratio).sum() + alpha * evidence.squared_weights) / 2
    variances = {layer: variance[span] for layer, span in network.layout.layer_spans().items()}
    every = [
        variances.get(layer, np.zeros(span.stop - span.start)) for layer, span in whole.layer_spans().items()
    ]
    return Gaussian(
        matrix=name,
        alpha=alpha,
        alpha_source=source,
        beta=beta,
        log_evidence=float(evidence.likelihood.log_probability(evidence.evaluation.loss, beta) + occam),
        effective_weights=gamma,
        gradient_norm=float(np.linalg.norm(gradient)),
        newton_gain=_newton_gain(predictive.covariance, evidence.objective, gradient, ratio) / beta,
        variance=np.concatenate(every),
        layers=tuple(
            LaplaceLayer(layer, len(v), float(np.median(np.sqrt(v))), float(np.sum(1 - alpha * v)))
            for layer, v in variances.items()
        ),
        predictive=predictive,
    )


def _newton_gain(covariance: Covariance, objective: Objective, gradient: Array, ratio: float) -> float:
    """Return g^T C g / 2. Kronecker factors can overstate that many times, so their step gets G's own."""
    if not isinstance(covariance, KroneckerCovariance):
        return covariance.quadratic_form(gradient, ratio) / 2
    step = covariance.times(gradient, ratio)
    linearised = objective.varied(linearised=True)
    curvature = quadratic_forms(linearised, [slice(0, len(step))], step)[0] + ratio * (step @ step)
    return float((gradient @ step) / curvature * (gradient @ step) / 2) if curvature > 0 else 0.0
