"""The weights that are cheapest to set to zero, with the change in loss that is predicted and that occurs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import Evaluation, loss_at
from hesscli.engine.objective import Objective


class Removal(NamedTuple):
    label: str
    position: int
    weight: float
    saliency: float  # the change in loss that the method predicts, taking the gradient to be zero
    with_slope: float  # the same, plus gradient . step
    actual: float


@short_repr
@dataclass(frozen=True, eq=False)
class Pruning:
    saliencies: Array  # (W,)
    cheapest: tuple[Removal, ...]  # each removed alone
    together: float  # the change in loss when they are all removed at once


def brain_damage(objective: Objective, evaluation: Evaluation, diagonal: Array, count: int) -> Pruning:
    """Return the saliencies H_qq w_q^2 / 2 of zeroing one weight alone (LeCun, Denker and Solla)."""
    weights = objective.network.weights

    def step(chosen: list[int]) -> Array:
        return -weights * np.isin(np.arange(weights.size), chosen)

    return _tried(objective, evaluation, diagonal * weights**2 / 2, count, step)


def brain_surgeon(objective: Objective, evaluation: Evaluation, inverse: Array, count: int) -> Pruning:
    """Return saliencies w_q^2 / (2 P_qq) of steps -w_q P[q] / P_qq, with P the inverse (Hassibi et al.)."""
    weights = objective.network.weights

    def step(chosen: list[int]) -> Array:
        return -np.linalg.solve(inverse[np.ix_(chosen, chosen)], weights[chosen]) @ inverse[chosen]

    return _tried(objective, evaluation, weights**2 / (2 * np.diagonal(inverse)), count, step)


def _tried(
    objective: Objective,
    evaluation: Evaluation,
    saliencies: Array,
    count: int,
    step_for: Callable[[list[int]], Array],
) -> Pruning:
    """Return the `count` removals of least |saliency|: a large negative one only shows this is no minimum."""
    weights, layout = objective.network.weights, objective.network.layout
    remaining = np.flatnonzero(weights)
    chosen = remaining[np.argsort(np.abs(saliencies[remaining]), kind="stable")[:count]].tolist()
    removals = []
    with progress.task("Pruning", len(chosen)) as advance:
        before = loss_at(objective, weights)  # summed as the others are, so that no change gives exactly 0
        for q in chosen:
            step, saliency = step_for([q]), float(saliencies[q])
            with_slope = saliency + float(evaluation.gradient @ step)
            actual = loss_at(objective, weights + step) - before
            removals.append(Removal(layout.label(q), q, float(weights[q]), saliency, with_slope, actual))
            advance(1)
        together = loss_at(objective, weights + step_for(chosen)) - before if chosen else 0.0
    return Pruning(saliencies, tuple(removals), together)
