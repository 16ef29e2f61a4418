"""What pruning costs, as measured beside pruning by magnitude, and which of the two to keep."""

from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Literal, NamedTuple

import numpy as np

from hesscli.analysis.sparsity import sparsity_of, survivors
from hesscli.arrays import Array
from hesscli.engine.evaluation import Score, output_floors, score
from hesscli.engine.objective import Objective, require_finite

# Harmless to an output: its accuracy falls by at most a point, and its loss rises by at most a tenth of its
# height above its floor. A classifier's may rise by a little more, since on its training rows that height is
# next to none. Penalties never count: they can fall by more than the predictions lose.
_ACCURACY_FALL, _LOSS_RISE, _CLASSIFIER_RISE = 0.01, 0.1, 0.02

Method = Literal["surgeon", "magnitude"]


class PrunedScores(NamedTuple):
    target: float  # the sparsity that was asked for
    sparsity: float  # as counted
    method: Method  # whose weights are kept
    surgeon: Score
    magnitude: Score
    harmed: tuple[str, ...]  # the outputs to which the weights that are kept do harm

    @property
    def is_harmless(self) -> bool:
        return not self.harmed

    @property
    def after(self) -> Score:
        return self.magnitude if self.method == "magnitude" else self.surgeon


@dataclass(frozen=True, eq=False)
class PruningJudge:
    objective: Objective  # at the saved weights, on the rows that measure
    prunable: Array  # a mask, (W,)

    @cached_property
    def before(self) -> Score:
        require_finite((found := score(self.objective)).loss, "loss")
        return found

    def by_magnitude(self, sparsity: float) -> Array:
        """Return the saved weights (W,) without the smallest, ranked across all the layers."""
        weights = self.objective.network.weights
        return np.where(survivors(weights, self.prunable, np.abs(weights), sparsity), weights, 0.0)

    def compared(self, target: float, repaired: Array) -> tuple[PrunedScores, Array]:
        """Return both methods' scores, and the weights (W,) to keep: the surgeon's, unless all worse."""
        by_magnitude = self.by_magnitude(target)
        ours, theirs = (score(self.objective.at(weights)) for weights in (repaired, by_magnitude))
        is_as_right = all(share >= ours.accuracy[name] for name, share in theirs.accuracy.items())
        has_lost = not isfinite(ours.loss) or (
            is_as_right and theirs.unpenalised_loss < ours.unpenalised_loss
        )
        kept, after = (by_magnitude, theirs) if has_lost else (repaired, ours)
        method: Method = "magnitude" if has_lost else "surgeon"
        sparsity = sparsity_of(kept, self.prunable)
        return PrunedScores(target, sparsity, method, ours, theirs, self._harmed(after)), kept

    def measured_again(self, scores: PrunedScores, weights: Array) -> PrunedScores:
        """Return the scores once the weights that were kept have been rounded to these."""
        after = score(self.objective.at(weights))
        ours, theirs = (after, scores.magnitude) if scores.method == "surgeon" else (scores.surgeon, after)
        sparsity = sparsity_of(weights, self.prunable)
        return PrunedScores(scores.target, sparsity, scores.method, ours, theirs, self._harmed(after))

    def _harmed(self, after: Score) -> tuple[str, ...]:
        before = self.before

        def is_harmless(name: str) -> bool:
            loss, fall = (
                before.output_losses[name],
                before.accuracy.get(name, 0) - after.accuracy.get(name, 0),
            )
            allowed = _LOSS_RISE * max(loss - self._floors[name], 0.0)
            allowed += _CLASSIFIER_RISE if name in before.accuracy else 0
            return after.output_losses[name] - loss <= allowed and round(fall, 9) <= _ACCURACY_FALL

        return tuple(name for name in before.output_losses if not is_harmless(name))

    @cached_property
    def _floors(self) -> dict[str, float]:
        return output_floors(self.objective)
