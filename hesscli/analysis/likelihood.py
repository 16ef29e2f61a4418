"""A loss read as a likelihood: summed over every sample and output, and without penalties.

    -ln p(targets | w) = beta E(w) + constant

For squared error E is half the sum of squares, however the model reduces it, and beta is the noise
precision. For any other loss E is its plain sum, and beta is 1 unless it is given. A row with the
sample weight u counts as u rows.
"""

from dataclasses import dataclass, replace
from math import log, pi
from typing import Literal, NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk
from hesscli.engine.evaluation import evaluate
from hesscli.engine.jacobian import flattened
from hesscli.engine.objective import Objective
from hesscli.engine.optimised.replay import direct_shard
from hesscli.network.loss_choice import GAUSSIANS, OF_LABELS, ChosenLoss
from hesscli.network.records import Dataset, LossSpec
from hesscli.text import number

Link = Literal["softmax", "sigmoid"]

_USUAL_WEIGHTS = 2  # a mean weight within this factor of 1 changes a standard deviation by under a half
# Outputs wider than this are images or the like, whose pixels may be constant on every row that was seen.
_MAX_COLUMNS = 32
_MIN_COLUMN_TARGETS = 20  # which give a column's noise std to a sixth


@dataclass(frozen=True, eq=False)
class Likelihood:
    beta: float | None  # None where it is to be learned
    observations: float  # the count of values whose noise precision is beta
    targets: float  # the count of all the values that the loss reads, over every output
    constant: float  # the rest of -ln p
    # By output with Gaussian noise: its noise precision over beta.
    relative_precisions: dict[int, float]
    unnormalised: tuple[str, ...]  # losses that are not minus the log of a probability
    predicted_noise: dict[int, ChosenLoss]  # by output, the losses that read a spread beside each mean
    classifiers: tuple[int, ...]  # the outputs whose loss is a cross-entropy
    links: dict[int, Link]  # by output, what a loss applies to the logits that it reads

    def log_probability(self, error: float, beta: float) -> float:
        """Return ln p(targets | w), where E(w) = `error`."""
        return -beta * error + self.observations * log(beta / (2 * pi)) / 2 - self.constant

    def noise(self, beta: float) -> dict[int, float]:
        """Return by output the noise's variance, or the factor on a variance that the network predicts."""
        variances = {index: 1 / (beta * precision) for index, precision in self.relative_precisions.items()}
        return variances | dict.fromkeys(self.predicted_noise, 1.0)


class Observed(NamedTuple):
    targets: Array  # (N, positions, channels), with labels as one-hot vectors
    weights: Array  # (N, positions): the sample weight times the mask


def likelihood_of(objective: Objective, beta: float | None = None) -> tuple[Objective, Likelihood]:
    """Return E, and what makes it a likelihood.

    With several outputs no one beta suits all, so E holds each squared error's own precision. That is `beta`
    if it is given, and otherwise one over the output's mean squared error.
    """
    objective = objective.without_penalties()
    scored = {index: spec for index, spec in enumerate(objective.losses) if spec and spec.weight}
    noises = {index: objective.chosen_losses[index].formula.noise for index in scored}
    summed = {index: _summed(objective, index, spec) for index, spec in scored.items()}
    counts = {index: _count(objective, index) for index in scored if noises[index] == "gaussian"}
    unnormalised = tuple(sorted({spec.name for index, spec in scored.items() if noises[index] is None}))
    predicted = {index: objective.chosen_losses[index] for index in scored if noises[index] == "predicted"}
    constant = sum(_count(objective, index) for index in predicted) * log(2 * pi) / 2
    classifiers = tuple(index for index in scored if noises[index] in ("categorical", "bernoulli"))
    links: dict[int, Link] = {
        index: "sigmoid" if loss.name in OF_LABELS else "softmax"
        for index, loss in objective.chosen_losses.items()
        if loss.from_logits
    }
    targets = sum(_count(objective, index) for index in scored)
    found = Likelihood(beta or 1.0, 0, targets, constant, {}, unnormalised, predicted, classifiers, links)
    if not counts:
        return _with_losses(objective, summed), found
    if len(scored) == 1:
        ones, total = dict.fromkeys(counts, 1.0), sum(counts.values())
        return _with_losses(objective, summed), replace(
            found, beta=beta, observations=total, relative_precisions=ones
        )

    precisions = {}
    for index, count in counts.items():
        error = evaluate(_with_losses(objective, {index: summed[index]})).loss
        precisions[index] = beta or count / max(2 * error, np.finfo(np.float64).eps ** 2)
        summed[index] = replace(summed[index], weight=precisions[index])
    constant -= sum(counts[index] * log(precision / (2 * pi)) for index, precision in precisions.items()) / 2
    return _with_losses(objective, summed), replace(
        found, beta=1.0, constant=constant, relative_precisions=precisions
    )


def observed(objective: Objective) -> dict[int, Observed]:
    """Return the targets of each output that counts in the loss, without any smoothing of the labels."""

    def of_chunk(chunk: Chunk) -> dict[int, Observed]:
        found, rows = {}, objective.data.take(chunk.rows)
        for term in (state.term for state in chunk.terms):
            if term.output is not None and term.scale:
                state = replace(term, smoothing=0.0, scale=1.0).state(chunk.trace, rows)
                weights = flattened([np.broadcast_to(state.weight, (1, *state.target.shape[1:]))])
                found[term.output] = Observed(flattened([state.target]).reshape(*weights.shape, -1), weights)
        return found

    chunks = list(direct_shard(objective.shard).map(of_chunk, "Targets"))
    return {
        index: Observed(*map(np.concatenate, zip(*(chunk[index] for chunk in chunks), strict=True)))
        for index in chunks[0]
    }


def column_factors(squares: Array, count: float) -> Array:
    """Return each column's mean squared error over that of all, (K, ...), for sums over `count` targets each.

    They are all 1 unless they gain more likelihood than chance would, by the Bayesian information criterion.
    """
    if len(squares) > _MAX_COLUMNS or count < _MIN_COLUMN_TARGETS:
        return np.ones(squares.shape)
    squares = squares + np.finfo(float).eps * squares.mean(0) + np.finfo(float).tiny
    factors = squares / squares.mean(0)
    return np.where(-count * np.log(factors).sum(0) > (len(factors) - 1) * log(count), factors, 1.0)


def training_column_factors(objective: Objective, likelihood: Likelihood) -> dict[int, Array]:
    """Return the `column_factors` (K,) of the errors, by output with a squared error of a few columns."""
    outputs = [
        i for i in likelihood.relative_precisions if 1 < objective.chosen_losses[i].channels <= _MAX_COLUMNS
    ]

    def of_chunk(chunk: Chunk) -> dict[int, Array]:
        return {
            index: flattened([np.square(state.prediction - state.target) * state.weight])
            .reshape(-1, len(state.target))
            .sum(0)
            for state in chunk.terms
            if (index := state.term.output) is not None and index in outputs
        }

    sums = direct_shard(objective.shard).sum(of_chunk, "Errors") if outputs else {}
    return {i: column_factors(x, _count(objective, i) / len(x)) for i, x in sums.items()}


def sample_weight_caution(data: Dataset) -> str | None:
    """Return a sentence if some sample weights are not counts, and are far from averaging 1."""
    for weights in data.sample_weights.values():
        mean = weights.sum(dtype=np.float64) / max(np.count_nonzero(weights), 1)
        if (weights % 1).any() and not 1 / _USUAL_WEIGHTS <= mean <= _USUAL_WEIGHTS:
            return (
                f"Each row counts as many times as its sample weight, and those average {number(mean, 3)};"
                " if only their ratios are meant, divide them by that."
            )
    return None


def with_fisher(objective: Objective) -> Objective:
    """Return it with the Fisher information in place of a Gaussian likelihood's indefinite curvature."""
    if not any(spec and spec.name in GAUSSIANS for spec in objective.losses):
        return objective  # with the passes that it has kept
    losses = (
        replace(spec, options={**spec.options, "fisher": True}) if spec and spec.name in GAUSSIANS else spec
        for spec in objective.losses
    )
    return replace(objective, losses=tuple(losses))


def _summed(objective: Objective, index: int, spec: LossSpec) -> LossSpec:
    loss = objective.chosen_losses[index]
    return (
        LossSpec("sse")
        if loss.formula.noise == "gaussian"
        else replace(spec, weight=loss.averaged, reduction="sum")
    )


def _count(objective: Objective, index: int) -> float:
    """Return the count of an output's targets in all the rows, by their masks and sample weights."""
    (term,) = (term for term in objective.shard.terms if term.output == index)
    return objective.chosen_losses[index].channels * term.total


def _with_losses(objective: Objective, losses: dict[int, LossSpec]) -> Objective:
    return replace(objective, losses=tuple(losses.get(index) for index in range(len(objective.losses))))
