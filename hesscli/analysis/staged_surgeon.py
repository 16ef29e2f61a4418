"""Optimal brain surgeon at any size (Hassibi and Stork): weights go in stages, and the rest are repaired.

G and g are the Gauss-Newton matrix and the gradient of `distillation`, at the stage's weights w and on its
rows. The stage removes the set Q of least saliency (G_qq + delta_q / 3) w_q^2, and moves the kept set K by

    (G_KK + delta) step = G_KQ w_Q - g_K

g is zero at first. Later it takes back what earlier stages lost through their sampled rows and their
quadratic model. Conjugate gradients solve this from products in float32, so that no matrix is formed.

The constants come from dense, convolutional, recurrent and attention networks of 2,000 to 100,000 weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil, log
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis.sparsity import sparsity_of, survivors
from hesscli.arrays import Array
from hesscli.engine.cost import hvp_cost
from hesscli.engine.distillation import distillation
from hesscli.engine.evaluation import evaluate, loss_at
from hesscli.engine.gauss_newton_diagonal import gauss_newton_diagonal
from hesscli.engine.objective import Objective
from hesscli.engine.operators import GaussNewton

# Every run passes through these, so that a point of the curve is what a run to that sparsity gives.
CURVE = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)

VECTORS = 27  # as long as the weights, in float64, at the peak: measured on 784-512-512-10

_KEPT_PER_STAGE = 0.83  # at the least. That makes 14 stages to 90%; the gain from more levels off near 16.
_FINAL_REPAIRS = 2  # stages that remove nothing
_DAMPING = 0.03  # delta, over the usual diagonal. From 0.01 to 0.1 does about as well.
_MEMORY = 0.7  # the earlier stages' share in the running mean of the diagonal, which evens out its noise
_STEP_LENGTHS = (1.0, 0.5, 0.25)
_ITERATIONS, _FEW_ROWS = 20, 256  # on fewer rows than this, the second half of the iterations only overfits
_TOLERANCE = 1e-3  # of the residual, relative to its start


class _Stage(NamedTuple):
    number: int
    weights: Array
    diagonal: Array | None  # of G, as a running mean


@dataclass(frozen=True, eq=False)
class StagedSurgeon:
    objective: Objective
    prunable: Array  # a mask, (W,)
    rows: int  # in each stage. If the data have more, each stage draws its own.
    seed: int

    def schedule(self, target: float) -> list[float]:
        """Return the sparsity after each stage that removes weights. With zeros enough, none does."""
        start = sparsity_of(self.objective.network.weights, self.prunable)
        marks = sorted({start, *(mark for mark in (*CURVE, target) if start < mark <= target)})
        stages = []
        for low, high in pairwise(marks):
            count = ceil(log((1 - high) / (1 - low), _KEPT_PER_STAGE))
            stages += [*(1 - np.geomspace(1 - low, 1 - high, count + 1)[1:-1]).tolist(), high]
        return stages

    def run(self, target: float, on_curve: Callable[[float, Array], object] | None = None) -> Array:
        """Return the weights (W,) at the target sparsity. `on_curve` gets those at each point of `CURVE`."""
        schedule = self.schedule(target)
        stops = [mark for mark in schedule if mark == target or (on_curve and mark in CURVE)]
        stage = final = _Stage(0, self.objective.network.weights, None)
        count, share = len(schedule) + _FINAL_REPAIRS * len(stops), self.rows / len(self.objective.data)
        flops = count * _ITERATIONS * share * hvp_cost(self.objective.varied(dtype=np.float32))
        with progress.task("Pruning", count, flops=flops) as advance:
            for sparsity in schedule:
                stage = final = self._after(stage, sparsity)
                advance(1)
                for _ in range(_FINAL_REPAIRS if sparsity in stops else 0):
                    final = self._after(final, sparsity)
                    advance(1)
                if on_curve and sparsity in stops:
                    on_curve(sparsity, final.weights)
        return final.weights

    def _after(self, stage: _Stage, sparsity: float) -> _Stage:
        """Return the next stage, which has this sparsity."""
        weights, rng = stage.weights, np.random.default_rng([self.seed, stage.number])
        distance = self._distance(rng).at(weights)
        curvature = GaussNewton(distance.varied(dtype=np.float32))
        gradient = evaluate(distance).gradient
        diagonal = gauss_newton_diagonal(curvature.objective, int(rng.integers(1 << 32)))
        if stage.diagonal is not None:
            diagonal += _MEMORY * (stage.diagonal - diagonal)
        damping = _DAMPING * self._usual_diagonal(diagonal, ~self.prunable | (weights != 0))
        kept = survivors(weights, self.prunable, (diagonal + damping / 3) * weights**2, sparsity)
        cut = np.where(kept, weights, 0.0)
        step = _conjugate_gradients(
            lambda v: kept * curvature.matmat(v) + damping * v,
            kept * (curvature.matmat(weights - cut) - gradient),
            diagonal + damping,
            _ITERATIONS if self.rows >= _FEW_ROWS else _ITERATIONS // 2,
        )
        unrepaired = loss_at(distance, cut)
        trials = (cut + length * step for length in _STEP_LENGTHS)
        repaired = next((trial for trial in trials if loss_at(distance, trial) < unrepaired), cut)
        return _Stage(stage.number + 1, repaired, diagonal)

    def _distance(self, rng: np.random.Generator) -> Objective:
        """Return the distillation loss on one stage's rows."""
        data = self.objective.data
        if len(data) <= self.rows:
            return self._distance_on_all_rows
        counted = np.flatnonzero(data.has_weight())
        chosen = np.sort(rng.choice(counted, min(self.rows, len(counted)), replace=False))
        return distillation(replace(self.objective, data=data.take(chosen)))

    @cached_property
    def _distance_on_all_rows(self) -> Objective:
        return distillation(self.objective)

    def _usual_diagonal(self, diagonal: Array, alive: Array) -> Array:
        """Return for each weight the geometric mean of its tensor's mean diagonal and the whole's, (W,).

        The whole's alone keeps the useless rows of a table. Both are taken in units in which every input has
        size 1, so that one raw column does not drown the others.
        """
        squares = self.objective.scales**2
        scaled = diagonal / squares
        whole, usual = scaled[alive].mean() or 1.0, squares.copy()
        for tensor in self.objective.network.layout.tensors:
            own = scaled[tensor.span].sum(where=alive[tensor.span]) / max(alive[tensor.span].sum(), 1)
            usual[tensor.span] *= np.sqrt(whole * max(own, whole / 1000))  # some have no curvature at all
        return usual


def _conjugate_gradients(
    matvec: Callable[[Array], Array], right: Array, diagonal: Array, iterations: int
) -> Array:
    """Return x (W,) on the way to A x = right, for a positive definite A that its diagonal preconditions."""
    solution, residual, direction = np.zeros_like(right), right.copy(), right / diagonal
    size = first = residual @ direction
    for _ in range(iterations):
        if size <= _TOLERANCE**2 * first:
            break
        image = matvec(direction)
        length = size / (direction @ image)
        solution += length * direction
        residual -= length * image
        preconditioned = residual / diagonal
        size, previous = residual @ preconditioned, size
        direction = preconditioned + size / previous * direction
    return solution
