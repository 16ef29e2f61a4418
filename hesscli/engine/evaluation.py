"""The loss, its gradient, the accuracy and the predictions at the saved weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hesscli.arrays import Array, on_host
from hesscli.engine.chunks import Chunk, Shard, TermState
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.optimised.replay import direct_shard
from hesscli.engine.passes import Trace, cotangent_terms, pull_back
from hesscli.errors import InputError
from hesscli.network.graph import Network, from_stored
from hesscli.network.layout import Layout
from hesscli.network.loss_choice import CLASSIFYING, GAUSSIANS, HINGES, OF_LABELS, final_activation
from hesscli.network.losses import GaussianLikelihood, Hinge
from hesscli.network.ops.base import sum_present
from hesscli.network.records import Dataset

# Saliencies, Newton steps and the evidence multiply up to six such sizes, and a float ends at 1e308.
_MAX_SIZE = 1e40


@dataclass(frozen=True)
class Evaluation:
    loss: float  # penalties included
    weight_penalty: float
    decay_penalty: float  # the part of that which is weight decay
    gradient: Array  # (W,)
    accuracy: dict[str, float]  # for each output that is a classifier with hard labels, as Keras's `metrics`
    weighted_accuracy: dict[str, float]  # for those with sample weights, as its `weighted_metrics`

    @property
    def gradient_norm(self) -> float:
        return float(np.hypot.reduce(self.gradient, initial=0))


class Score(NamedTuple):
    loss: float  # as in `Evaluation`, as is the next
    accuracy: dict[str, float]
    output_losses: dict[str, float]  # each output's part of the loss, with its loss weight

    @property
    def unpenalised_loss(self) -> float:
        return sum(self.output_losses.values())


@np.errstate(all="ignore")
def evaluate(objective: Objective) -> Evaluation:
    """Return the loss, its gradient (W,) and the accuracies, from one pass. Refuse any that overflows."""
    network = objective.network
    thresholds = _classifiers(objective)
    gradient, loss, counts = objective.total(_gradient_and, partial(_loss_and_hits, thresholds, _loss))
    signs = np.sign(network.weights)
    penalty = float(network.penalty.value(network.weights, signs))
    decay = float(network.penalty.decay.value(network.weights, signs)) if network.penalty.decay else 0.0
    gradient += network.penalty.gradient(network.weights, signs)
    require_finite(loss + penalty, "loss")
    require_finite(gradient, "gradient")
    accuracy, weighted = _accuracies(network, thresholds, counts)
    return Evaluation(float(loss + penalty), penalty, decay, gradient, accuracy, weighted)


@np.errstate(all="ignore")
def score(objective: Objective) -> Score:
    """Return the loss and the accuracies without the gradient. The loss may be infinite or NaN."""
    network, thresholds = objective.network, _classifiers(objective)
    losses, counts = objective.total(_on_first_passes, partial(_loss_and_hits, thresholds, _term_losses))
    penalty = network.penalty.value(network.weights, np.sign(network.weights))
    accuracy = _accuracies(network, thresholds, counts)[0]
    return Score(float(losses.sum() + penalty), accuracy, _by_output(objective, losses))


def _by_output(objective: Objective, values: Array) -> dict[str, float]:
    """Return by name the values of the outputs' terms, which come before any penalty's."""
    names = (objective.network.outputs[index].name for index in objective.chosen_losses)
    return dict(zip(names, values.tolist(), strict=False))


def _accuracies(network: Network, outputs: Iterable[int], counts: Array) -> tuple[dict[str, float], ...]:
    """Return the plain and the weighted accuracies by name, from each of these outputs' `_hits`."""
    accuracy, weighted = {}, {}
    for index, (hits, count, weighted_hits, total, soft) in zip(outputs, counts, strict=True):
        name = network.outputs[index].name
        if count and not soft:
            accuracy[name] = float(hits / count)
        if total and not soft:
            weighted[name] = float(weighted_hits / total)
    return accuracy, weighted


def loss_at(objective: Objective, weights: Array) -> float:
    """Return the true loss there, with no op held on its branch. It may be infinite or NaN."""
    penalty = objective.network.penalty.value(weights, np.sign(weights))
    loss = objective.at(weights).total(_sum_of_terms, _loss)
    return float(loss + penalty)


def loss_floor(objective: Objective) -> float:
    """Return the part of the loss that perfect predictions would leave, with the frozen weights' penalty."""
    return sum(output_floors(objective).values()) + objective.network.penalty.constant


def output_floors(objective: Objective) -> dict[str, float]:
    """Return each output's part of the loss under perfect predictions."""
    return _by_output(objective, objective.total(_sum_of_terms, _floors))


def _gradient_and(shard: Shard, work: Callable[[Chunk], tuple[Array, ...]]) -> tuple[Array, ...]:
    """Return the gradient (W,), and the sums of `work` on the same passes."""
    direct, gradient = direct_shard(shard, summed=True), np.zeros(shard.weights.size)
    sums = direct.differentiate(work)
    for matrix, term in direct.gradient_terms().items():
        direct.graph.matrices[matrix].add_into(gradient, on_host(term))
    return gradient, *map(on_host, sums)


def _on_first_passes(shard: Shard, work: Callable[[Chunk], tuple[Array, ...]]) -> tuple[Array, ...]:
    return tuple(map(on_host, direct_shard(shard, summed=True).sum(work, "Loss")))


def _sum_of_terms(shard: Shard, work: Callable[[Sequence[TermState]], Array]) -> Array:
    """Return the sum of `work` on each chunk's loss terms, which need no new pass where a record was kept."""
    direct = direct_shard(shard, summed=True)
    return on_host(direct.sum_rows(lambda rows: work(direct.term_states(rows)), "Loss"))


def _loss(terms: Sequence[TermState]) -> Array:
    return sum_present([state.value(state.prediction) for state in terms])


def _term_losses(terms: Sequence[TermState]) -> Array:
    return np.stack([state.value(state.prediction) for state in terms])


def _floors(terms: Sequence[TermState]) -> Array:
    states = [state for state in terms if state.term.output is not None]
    best = [replace(s, prediction=s.term.formula.best_prediction(s.prediction, s.target)) for s in states]
    return _term_losses(best)


def add_gradient(gradient: Array, trace: Trace, initial: Sequence[tuple[int, Array]]) -> None:
    """Pull the initial cotangents back to the weights, and add the result to (..., W)."""
    graph = trace.graph
    for matrix, term in cotangent_terms(trace, pull_back(trace, initial, graph.use_steps), graph.use_steps):
        graph.matrices[matrix].add_into(gradient, term)


def predict(network: Network, inputs: Sequence[Array]) -> list[Array]:
    """Return each output, as (N, *shape) in Keras's order."""
    graph = network.graph.pruned(output.node for output in network.outputs)
    shard = Shard(graph, network.weights, Dataset(tuple(inputs), ()), ())
    chunks = shard.map(
        lambda chunk: [from_stored(chunk.trace.value(y.node), y.shape) for y in network.outputs],
        "Predictions",
    )
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def _classifiers(objective: Objective) -> dict[int, float | None]:
    """Return, by output, the threshold between two classes, or None where the largest entry is the class."""
    found: dict[int, float | None] = {}
    for index, loss in objective.chosen_losses.items():
        output = objective.network.outputs[index]
        final = final_activation(objective.network.graph, output)
        if loss.name in GAUSSIANS:
            continue
        is_one_of_several = loss.name in CLASSIFYING and loss.name not in OF_LABELS and loss.channels > 1
        if is_one_of_several or loss.formula.noise == "categorical" or final == "softmax":
            found[index] = None
        elif loss.name in OF_LABELS or loss.formula.noise == "bernoulli" or final == "sigmoid":
            found[index] = 0.0 if loss.from_logits or loss.node != output.node else 0.5
        elif loss.name in HINGES:
            found[index] = 0.0
    return found


def _loss_and_hits(
    thresholds: dict[int, float | None], loss: Callable[[Sequence[TermState]], Array], chunk: Chunk
) -> tuple[Array, ...]:
    by_output = {state.term.output: state for state in chunk.terms}
    hits = [_hits(by_output[output], threshold) for output, threshold in thresholds.items()]
    return loss(chunk.terms), np.array(hits)


def _hits(state: TermState, threshold: float | None) -> Array:
    """Return the counts of right answers and of all answers, both again weighted, and of soft targets."""
    term = state.term
    floor = term.smoothing / term.classes
    is_hot = state.target == (1 - term.smoothing) + floor
    is_sign = isinstance(term.formula, Hinge) and state.target == -1
    soft = np.count_nonzero(~(is_hot | is_sign | (state.target == floor)))
    if threshold is None:
        soft += np.count_nonzero(is_hot.sum(0) > 1)  # several labels at once have no largest
        right = state.prediction.argmax(0) == state.target.argmax(0)
    else:
        right = (state.prediction > threshold) == (state.target > 0.5)
    counted = np.broadcast_to(state.mask != 0, right.shape)
    sums: list[Any] = [np.count_nonzero(right & counted), np.count_nonzero(counted), 0, 0, soft]
    if state.sample_weights is not None:
        sums[2:4] = ((x * state.sample_weights).sum(dtype=np.float64) for x in (right & counted, counted))
    return np.array([float(x) for x in sums])


def require_variances(objective: Objective) -> None:
    """Refuse a Gaussian likelihood of negative variances, as torch does: they are some other spread."""
    formulas = [loss.formula for loss in objective.chosen_losses.values()]
    if GaussianLikelihood("variance") in formulas and np.isnan(loss_at(objective, objective.network.weights)):
        variance, *others = GAUSSIANS
        raise InputError(f"{variance} takes variances, and some are negative; try {' or '.join(others)}")


def require_not_diverged(weights: Array, layout: Layout, evaluation: Evaluation) -> None:
    """Refuse a network that is too far gone for analyses that multiply its curvature by its weights."""
    largest = int(np.abs(weights).argmax())
    weight = f"{layout.label(largest)} is {weights[largest]:.3g}"
    if abs(weights[largest]) > _MAX_SIZE:
        raise InputError(f"the weights have diverged: {weight}; use an earlier checkpoint")
    if max(abs(evaluation.loss), evaluation.gradient_norm) > _MAX_SIZE**2:
        raise InputError(
            f"the loss ({evaluation.loss:.3g}) or its gradient is too large to work with; "
            f"check the data's scale, and whether the weights have diverged (the largest, {weight})"
        )
