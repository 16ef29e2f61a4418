"""What pruning costs, as measured beside pruning by magnitude, and which of the two to keep."""

from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Literal, NamedTuple

import numpy as np

from hesscli.analysis.sparsity import sparsity_of, survivors
from hesscli.arrays import Array
from hesscli.engine.evaluation import Score, loss_floor, score
from hesscli.engine.objective import Objective, require_finite

# Harmless: no accuracy falls by more than a point, and the loss rises by at most a tenth of its height above
# its floor. A classifier's may rise by a little more, since on its training rows that height is next to none.
_ACCURACY_FALL, _LOSS_RISE, _CLASSIFIER_RISE = 0.01, 0.1, 0.02

Method = Literal["surgeon", "magnitude"]


class PrunedScores(NamedTuple):
    target: float  # the sparsity that was asked for
    sparsity: float  # as counted
    method: Method  # whose weights are kept
    surgeon: Score
    magnitude: Score
    is_harmless: bool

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
        has_lost = not isfinite(ours.loss) or (is_as_right and theirs.loss < ours.loss)
        kept, after = (by_magnitude, theirs) if has_lost else (repaired, ours)
        method: Method = "magnitude" if has_lost else "surgeon"
        sparsity = sparsity_of(kept, self.prunable)
        return PrunedScores(target, sparsity, method, ours, theirs, self._is_harmless(after)), kept

    def measured_again(self, scores: PrunedScores, weights: Array) -> PrunedScores:
        """Return the scores once the weights that were kept have been rounded to these."""
        after = score(self.objective.at(weights))
        ours, theirs = (after, scores.magnitude) if scores.method == "surgeon" else (scores.surgeon, after)
        sparsity = sparsity_of(weights, self.prunable)
        return PrunedScores(scores.target, sparsity, scores.method, ours, theirs, self._is_harmless(after))

    def _is_harmless(self, after: Score) -> bool:
        before = self.before
        allowed = _LOSS_RISE * self._height + (_CLASSIFIER_RISE if before.accuracy else 0)
        falls = (share - after.accuracy[name] for name, share in before.accuracy.items())
        return after.loss - before.loss <= allowed and all(round(fall, 9) <= _ACCURACY_FALL for fall in falls)

    @cached_property
    def _height(self) -> float:
        return max(self.before.loss - loss_floor(self.objective), 0.0)
