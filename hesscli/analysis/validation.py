"""The prior and the noise that predict held-out rows best, and their scores on rows that did not tune them.

The rows are dealt at random into folds. Each is predicted with what the others chose, and those predictions
are scored. The posterior that is returned is tuned on all the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.likelihood import Likelihood, Link, Observed, column_factors, likelihood_of, observed
from hesscli.analysis.predictive import Predictive
from hesscli.analysis.readout import Readout, probit
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import loss_at
from hesscli.engine.jacobian import loss_values
from hesscli.engine.objective import Objective, require_finite
from hesscli.errors import InputError, LimitError
from hesscli.network.activations import sigmoid, softplus
from hesscli.network.ops.softmax import log_softmax, softmax
from hesscli.spelling import flag, option
from hesscli.text import counted, number

MIN_ROWS = 500  # that are used however long they take: a coverage to two points
FOLDS = 5  # with two, a few confident errors in one half moved a classifier's NLL by a sixth between seeds
FEW_ROWS = 100  # with fewer, a coverage or an accuracy is not known to within five points

_ONE_STD = 2 * NormalDist().cdf(1) - 1  # the share of a Gaussian that lies within one standard deviation
# Quarter decades of alpha / beta, from about the evidence's. Held-out rows choose up to 1,000 times that.
_RATIOS = 10 ** np.arange(-1, 7.1, 0.25)
_NOISE_SHARES = 10 ** np.linspace(-3, 0.2, len(_RATIOS))  # of the squared error, where alpha is given
# The likelihood hardly tells narrow priors apart, though they give far rows quite different error bars. So
# of those within one standard error of the best, which is half a nat, the nearest to the evidence's is taken.
_TIE = 0.5
_TUNING_NATS = 2.0  # what fitting two precisions costs on all the other rows together (Akaike), even if right
_NOISE_STEPS = 30  # of a fixed point that converges in one where the noise outweighs the weights
_MAX_VARIANCES = 1 << 24  # 128 MB, over the rows, values and priors
_BINS = 10  # of the confidence, as is usual for the expected calibration error
_LEVELS = np.arange(1, 10) / 10  # of the central intervals in a regression's reliability diagram


@short_repr
class Calibration(NamedTuple):
    """How one way of predicting did on one output."""

    nll: float  # in nats for each target
    ece: float | None  # for a classifier: the mean gap between confidence and accuracy
    coverage: float | None  # for a regression: the share of the targets within one std
    claimed: Array  # this and the next are the reliability diagram: confidences, or intervals' probabilities
    found: Array  # the accuracy or the coverage at each
    counts: Array  # of the targets behind each


class OutputScore(NamedTuple):
    output: str
    tuned: Calibration
    plain: (
        Calibration  # the network's own probabilities, or its outputs with the noise of its training errors
    )


@dataclass(frozen=True)
class Validation:
    rows: int  # that were used
    outputs: tuple[OutputScore, ...]
    gain_error: float  # half the 95% interval of plain_nll - nll

    @property
    def nll(self) -> float:
        return sum(score.tuned.nll for score in self.outputs)

    @property
    def plain_nll(self) -> float:
        return sum(score.plain.nll for score in self.outputs)

    def finding(self) -> tuple[str, list[str]]:
        """Return a headline, and the sentences after it."""
        gain, rows = self.plain_nll - self.nll, counted(self.rows, "held-out row")
        doubt = "" if abs(gain) > self.gain_error else ", a difference that may be chance"
        sentences = [
            f"The NLL is {number(self.nll)}, against the plain network's {number(self.plain_nll)}{doubt}."
        ]
        for output, tuned, plain in self.outputs:
            whose = f" of {output}" if len(self.outputs) > 1 else ""
            if tuned.coverage is None:
                sentences.append(f"The calibration error{whose} is {tuned.ece:.1%}, against {plain.ece:.1%}.")
            else:
                share = f"{tuned.coverage:.0%} of the targets{whose}"
                sentences.append(f"{share} lie within one std, where {_ONE_STD:.0%} should.")
        return f"Error bars tuned and scored on {rows}", sentences

    def cautions(self) -> Iterator[str]:
        """Yield a sentence for each reason to distrust the tuned error bars."""
        if self.rows < FEW_ROWS:
            yield f"{self.rows} held-out rows are too few to tune or to check error bars well."
        if self.nll - self.plain_nll > self.gain_error + _TUNING_NATS / self.rows:
            yield "The plain network predicts the held-out rows better."
        limit = 3 * np.sqrt(_ONE_STD * (1 - _ONE_STD) / self.rows)  # standard errors of a coverage
        for output, tuned, _ in self.outputs:
            if tuned.coverage is not None and abs(tuned.coverage - _ONE_STD) > limit:
                yield (
                    f"The errors of {output} do not match its error bars; {flag('html')} plots the"
                    " calibration."
                )


class _HeldOutOutput(NamedTuple):
    """One scored output. Its arrays are (N, positions, channels)."""

    place: int  # among the network's outputs
    link: Link | None  # None for a regression
    observed: Observed
    values: Array  # the logits, or the means
    variances: Array  # due to the weights at beta = 1, with a last axis for the priors
    noise_shape: Array  # what the network predicts of the noise's variance, or 1

    def nats(self, values: Array, variances: Array) -> Array:
        """Return -ln p of each row, (N, R), for arrays (..., R). A regression's variances hold the noise."""
        targets, weights = self.observed.targets[..., None], self.observed.weights
        if self.link is None:
            terms = (np.log(2 * np.pi * variances) + np.square(targets - values) / variances) / 2
        elif self.link == "softmax":
            terms = -targets * log_softmax(probit(values, variances), -2)
        else:
            terms = softplus(logits := probit(values, variances)) - targets * logits
        return np.einsum("npkr,np->nr", terms, weights)

    def mean(self, x: Array, rows: Array) -> Array:
        """Return the weighted mean (R,) of x (N, P, K, R) over some rows."""
        weights = self.observed.weights[rows]
        return np.einsum("npkr,np->r", x[rows], weights) / (weights.sum() * x.shape[2] or 1.0)

    @property
    def squared_errors(self) -> Array:
        """(N, P, K, 1), and never 0, which would make the noise 0."""
        floor = np.finfo(float).eps * (np.abs(self.observed.targets).max() or 1.0)
        return (np.square(self.observed.targets - self.values) + floor**2)[..., None]


def require_checkable(objective: Objective, likelihood: Likelihood) -> None:
    """Refuse an output whose held-out likelihood cannot be given."""
    if names := " and ".join(likelihood.unnormalised):
        raise InputError(
            f"{option('validate')} scores a likelihood, and the loss {names} is not one; name one, such as"
            f" {option('loss', 'mse')} for Gaussian noise"
        )
    for index in likelihood.classifiers:
        if Readout.of(objective.network, index, likelihood.links.get(index)).link is None:
            name = objective.network.outputs[index].name
            endings = "logits, a sigmoid, or a softmax over its last axis"
            raise InputError(f"{option('validate')} needs {name!r} to end in {endings}")


def validated(
    start: Predictive, held_out: Objective, alpha: float | None, beta: float | None, least_ratio: float
) -> tuple[Predictive, Validation]:
    """Return `start` with the precisions that are not given tuned, and its scores.

    It comes with the evidence's prior, and the noise of the training errors. alpha / beta must exceed
    `least_ratio`.
    """
    rows = np.random.default_rng(start.seed).permutation(len(held_out.data))[
        : _affordable_rows(start, held_out)
    ]
    held_out = replace(held_out, data=held_out.data.take(rows))
    network, inputs, targets = held_out.network, held_out.data.inputs, observed(held_out)

    def output(index: int) -> _HeldOutOutput:
        readout, shape = start.readout(network, index), targets[index].targets.shape
        link = None if index in start.noise else readout.link
        node = readout.output if link is None else readout.tail.inputs[0]
        found = start.of_means(index, start.trial_variances(network, inputs, node, ratios)).reshape(
            *shape, -1
        )
        require_finite(found, "error bar")
        is_predicted = index in start.likelihood.predicted_noise
        noise = (
            start.predicted_noise(network, inputs, index).reshape(shape) if is_predicted else np.ones(shape)
        )
        return _HeldOutOutput(index, link, targets[index], found[..., 0], found[..., 1:], noise)

    ratios, everything = _ratios(start, held_out, alpha is None, least_ratio), np.arange(len(rows))
    outputs = [output(index) for index in targets]
    tuned = partial(_tuned, start, outputs, ratios, alpha, beta)
    folds = np.array_split(everything, min(FOLDS, len(rows)))
    scores, gains = [], np.zeros(len(rows))
    opposites = [tuned(np.delete(everything, fold)) for fold in folds]
    for one in outputs:
        parts = [
            other.moments(network, [x[fold] for x in inputs], one.place)
            for other, fold in zip(opposites, folds, strict=True)
        ]
        pairs = (
            (m.mean, m.variance + m.noise) if one.link is None else (m.logits, m.logit_variance)
            for m in parts
        )
        values, variances = (
            np.concatenate(part).reshape(one.values.shape) for part in zip(*pairs, strict=True)
        )
        found, nats = _scored(one, values, variances)
        noise = start.noise.get(one.place, 0.0) * start.column_factors.get(one.place, 1.0)
        plain, plain_nats = _scored(one, one.values, noise * one.noise_shape)
        scores.append(OutputScore(network.outputs[one.place].name, found, plain))
        gains += plain_nats - nats
    error = 2 * float(gains.std(ddof=1)) * len(rows) ** 0.5
    return tuned(everything), Validation(len(rows), tuple(scores), error)


def _ratios(start: Predictive, held_out: Objective, is_alpha_free: bool, least: float) -> Array:
    """Return the values of alpha / beta to try, ascending."""
    ratio, shares = start.alpha / start.beta, np.ones(1)
    if start.likelihood.beta is None:  # the training errors may be far too small to place the noise
        errors, likelihood = likelihood_of(held_out)
        squared = 2 * loss_at(errors, errors.network.weights) / (likelihood.observations or 1.0)
        ratio, shares = start.alpha * max(squared, 1 / start.beta / 100) / 100, 100 * _NOISE_SHARES
    return max(ratio, 100 * least) * _RATIOS if is_alpha_free else ratio * shares


def _affordable_rows(start: Predictive, held_out: Objective) -> int:
    values, plan = loss_values(held_out.shard), start.plan
    each = (
        plan.error_bar_cost(MIN_ROWS, values, len(_RATIOS)) + plan.error_bar_cost(MIN_ROWS, values)
    ) / MIN_ROWS
    by_cost = max(MIN_ROWS, int(planner.MAX_FLOPS / 2 / each))
    rows = min(len(held_out.data), by_cost, max(MIN_ROWS // 10, _MAX_VARIANCES // (values * len(_RATIOS))))
    if not planner.fits_in_memory(5 * rows * values * len(_RATIOS)):
        raise LimitError(f"{option('validate')} on {values:,} values a row does not fit in memory")
    return rows


def _tuned(
    start: Predictive,
    outputs: list[_HeldOutOutput],
    ratios: Array,
    alpha: float | None,
    beta: float | None,
    rows: Array,
) -> Predictive:
    """Return the posterior that some of the rows choose."""
    betas, noises, nats = np.full(len(ratios), start.beta), {}, np.zeros(len(ratios))
    factors = {}  # by output, (K, R)
    for one in outputs:
        noise, shape = np.full(len(ratios), start.noise.get(one.place, 0.0)), one.noise_shape[..., None]
        if start.likelihood.beta is None:  # one squared error, whose variance is (1 + v) / beta
            noise = (
                one.mean(one.squared_errors / (1 + one.variances), rows) if alpha is None else ratios / alpha
            )
            betas = 1 / noise
        elif one.link is None and beta is None:
            errors = one.squared_errors
            noise = one.mean(errors / shape, rows)
            for _ in range(_NOISE_STEPS):  # until the likelihood's slope is zero
                precisions = 1 / (noise * shape + one.variances / betas)
                noise = (
                    noise
                    * one.mean(errors * shape * precisions**2, rows)
                    / one.mean(shape * precisions, rows)
                )
        variances = one.variances / betas + noise * shape
        if one.place in start.column_factors:  # the training rows' stand, unless these rows show otherwise
            own, weights = start.column_factors[one.place][:, None], one.observed.weights[rows]
            squares = np.einsum("npkr,np->kr", (one.squared_errors / variances)[rows], weights)
            corrected = own * column_factors(squares / own, int(np.count_nonzero(weights)))
            factors[one.place] = corrected / corrected.mean(0)
            variances *= factors[one.place]
        nats += one.nats(one.values[..., None], variances)[rows].sum(0)
        noises[one.place] = noise
    are_tied = nats <= nats.min() + (_TIE if alpha is None else 0)
    best = int(np.where(are_tied, np.abs(np.log(ratios * betas / start.alpha)), np.inf).argmin())
    return replace(
        start,
        alpha=alpha or float(ratios[best] * betas[best]),
        beta=float(betas[best]),
        noise={index: float(noises[index][best]) for index in start.noise},
        is_tuned=True,
        column_factors={index: found[:, best] for index, found in factors.items()},
    )


def _scored(one: _HeldOutOutput, values: Array, variances: Array) -> tuple[Calibration, Array]:
    """Return the scores of some predictions, (N, P, K), and each row's share of the NLL, (N,)."""
    targets, weights = one.observed
    if one.link != "softmax":  # each value is a target of its own
        weights = np.broadcast_to(weights[..., None], targets.shape)
    total = weights.sum() or 1.0
    nats = one.nats(values[..., None], variances[..., None])[:, 0] / total
    if one.link is None:
        distances = np.abs(targets - values) / np.sqrt(variances)
        widths = [1, *(NormalDist().inv_cdf((1 + level) / 2) for level in _LEVELS)]
        coverage, *found = (float(weights[distances <= width].sum() / total) for width in widths)
        counts = np.full(len(found), np.count_nonzero(weights))
        return Calibration(float(nats.sum()), None, coverage, _LEVELS, np.array(found), counts), nats
    logits = probit(values, variances)
    if one.link == "softmax":
        confidence = softmax(logits, -1).max(-1)
        right = np.take_along_axis(targets, logits.argmax(-1)[..., None], -1)[..., 0]
    else:
        confidence, right = sigmoid(np.abs(logits)), np.where(logits > 0, targets, 1 - targets)
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(np.intp).ravel()
    counts, sums, claimed, hits = (
        np.bincount(bins, x.ravel()) for x in (weights > 0, weights, weights * confidence, weights * right)
    )
    ece, used = float(np.abs(claimed - hits).sum() / total), counts > 0
    diagram = claimed[used] / sums[used], hits[used] / sums[used], counts[used].astype(np.intp)
    return Calibration(float(nats.sum()), ece, None, *diagram), nats
