"""What kind of point the weights are at.

No rule here changes when the loss is multiplied by a constant or has one added, or when an input column is
rescaled with its weights. Weights, gradient and Hessian are taken as w s, g / s and H / (s s^T).
"""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from hesscli.analysis.decay import slopes_from_decay
from hesscli.analysis.scaled_hessian import ScaledHessian
from hesscli.analysis.symmetries import symmetries
from hesscli.arrays import Array
from hesscli.engine.differences.directions import count_crossings, losses_at
from hesscli.engine.evaluation import Evaluation, loss_at, loss_floor
from hesscli.engine.objective import Objective
from hesscli.linalg.eigenpairs import Extremes, Signs, zero_tolerance
from hesscli.linalg.quadrature import safe_norm
from hesscli.text import counted

Kind = Literal["minimum", "saddle", "flat", "not stationary", "undecided"]
NOT_STATIONARY = "Not at a stationary point"  # a headline

_NEGLIGIBLE_FALL = 1e-3  # of the loss above its floor
_WEIGHT_PRECISION = 1e-5  # relative: about what training in float32 can settle a weight to
_ON_A_KINK = 1e-11  # a distance that only round-off explains, relative to the weights
_NEAR = 0.01  # of the weights' norm
_REACH = 1e8  # times the weights' norm: a slope that needs a longer step to matter is round-off
_NEARLY_ALL = 0.85  # of the weights. Behind one dead layer, only the last biases are left.


class CurvatureVerdict(NamedTuple):
    kind: Kind
    headline: str
    detail: str

    @property
    def sentence(self) -> str:
        return f"{self.headline}: {self.detail}"


_KINKED = CurvatureVerdict(
    "undecided",
    "Undecided",
    "the weights rest on a kink, such as a ReLU's, where derivatives cannot tell whether it is a minimum.",
)


@np.errstate(all="ignore")  # a diverged network's squares may overflow, and then compare as they should
def judge(
    evaluation: Evaluation, hessian: ScaledHessian, found: Extremes, sample: tuple[Array, Array] | None
) -> CurvatureVerdict:
    """Return the verdict. A positive one is given only by tests that finished.

    `sample` is a random unit vector with its product, if the search took one. Most trained networks then need
    no further product, and no input scales.
    """
    objective = hessian.operator.objective
    verdict = _Point(evaluation, hessian, found).verdict()
    if verdict.kind == "not stationary":
        causes = slopes_from_decay(objective, evaluation.gradient)
        verdict = verdict._replace(detail=" ".join([verdict.detail, *causes]))
    dead = _count_dead(hessian, sample)
    if dead < _NEARLY_ALL * objective.size:
        return verdict
    detail = (
        f"on these rows, {dead:,} of {objective.size:,} have none. Dead or saturated units do that, and so"
        " do unused inputs and losses such as mae."
    )
    return CurvatureVerdict(
        verdict.kind, "Nearly every weight has no curvature", f"{detail} {verdict.sentence}"
    )


def _count_dead(hessian: ScaledHessian, sample: tuple[Array, Array] | None) -> int:
    """Return how many weights get no curvature from the data. Short of nearly all, it may be too few."""
    curvature, size = hessian.operator.objective.network.penalty.curvature, hessian.operator.size

    def count(image: Array, from_penalty: Array, tolerance: float) -> int:
        rounding = 4 * np.finfo(image.dtype).eps * np.abs(from_penalty)
        return int((np.abs(image - from_penalty) <= tolerance + rounding).sum())

    def negligible(image: Array, unit: float) -> float:
        """A loss's own curvature is about 1, so a diverged row does not make the others dead."""
        return zero_tolerance(1, min(float(np.abs(image).max()), unit))

    if sample is not None:  # in the weights' own units, a faint row may only belong to a small column
        probe, image = sample
        zero, faint = (count(image, curvature * probe, level) for level in (0, negligible(image, size**-0.5)))
        if not zero < _NEARLY_ALL * size <= faint:
            return zero
    image = hessian.probe_image
    return count(image, curvature / hessian.scales**2 * hessian.probe, negligible(image, 1))


class _Point:
    """The saved weights with their gradient and curvature. All but the `raw_gradient` are in scaled units."""

    def __init__(self, evaluation: Evaluation, hessian: ScaledHessian, found: Extremes) -> None:
        objective = hessian.operator.objective
        self.objective, self.hessian, self.found, self.loss = objective, hessian, found, evaluation.loss
        weights, l1, gradient = objective.network.weights, objective.network.penalty.l1, evaluation.gradient
        # An L1 penalty holds a weight at zero against any slope up to its own: take the least subgradient.
        self.raw_gradient = gradient - (weights == 0) * gradient.clip(-l1, l1)
        self.share_of_loss = _NEGLIGIBLE_FALL * abs(self.loss - loss_floor(objective))

    @cached_property
    def gradient(self) -> Array:
        return self.raw_gradient / self.hessian.scales

    @cached_property
    def slope(self) -> np.float64:
        return np.float64(safe_norm(self.gradient))

    @cached_property
    def radius(self) -> np.float64:
        """The weights' norm, or 1."""
        return np.float64(max(safe_norm(self.objective.network.weights * self.hessian.scales), 1.0))

    @cached_property
    def frobenius_norm(self) -> float:
        """An estimate."""
        return safe_norm(self.hessian.probe_image)

    @cached_property
    def least_fall(self) -> float:
        """A lower bound on what a Newton step promises in the weights' own units, which needs no product.

        That is  g^T |H|^-1 g / 2,  where beside the top eigenvectors |H| is at most the last of their values,
        or the magnitude of the lowest.
        """
        top, rest = self.found.top, self.found.norm.high
        if not (len(top) and top.converged.all() and top.values[-1] > self.found.zero_tolerance):
            return float(np.square(safe_norm(self.raw_gradient) / np.sqrt(2 * rest)))
        along, rest = top.vectors @ self.raw_gradient, max(top.values[-1], -self.found.smallest.low)
        across = safe_norm(self.raw_gradient - along @ top.vectors)
        return float(np.square(np.append(along, across) / np.sqrt(2 * np.append(top.values, rest))).sum())

    def verdict(self) -> CurvatureVerdict:
        shape = _shape(self.found.signs)
        sloping = CurvatureVerdict("not stationary", NOT_STATIONARY, f"the loss still slopes, and {shape}.")
        if self._plainly_slopes():
            return sloping
        falls = self._newton_step_falls(self._negligible_fall())
        if falls is None:
            detail = f"the search for a lower loss ran out of Hessian-vector products. The loss {shape}."
            return CurvatureVerdict("undecided", "Undecided", detail)
        if not falls:
            return self._at_stationary_point()
        return _KINKED if self._is_stopped_by_kink() else sloping

    def _plainly_slopes(self) -> bool:
        """Return whether the search's findings and one loss show it, with no need of the input scales.

        Moving the weights' last digits downhill must gain half of what the gradient says: no kink stops it.
        """
        weights = self.objective.network.weights
        step = -_WEIGHT_PRECISION * np.abs(weights) * np.sign(self.raw_gradient)
        negligible = max(
            self.share_of_loss, self.found.norm.high * _WEIGHT_PRECISION**2 * (weights @ weights) / 2
        )
        expected = -step @ self.raw_gradient
        if not (self.least_fall > negligible and expected / _WEIGHT_PRECISION * _REACH > negligible):
            return False
        return bool(self.loss - loss_at(self.objective, weights + step) > expected / 2)

    def _negligible_fall(self) -> float:
        """Return a share of the loss, or near a perfect fit what the weights' own precision costs."""
        share = self.share_of_loss
        errors = _WEIGHT_PRECISION * self.objective.network.weights * np.sign(self.hessian.probe)
        if self.frobenius_norm * np.square(errors * self.hessian.scales).sum() / 2 <= share:
            return share
        return max(share, np.abs(errors) @ np.abs(self.hessian.operator.matmat(errors)) / 2)

    def _newton_step_falls(self, negligible: float) -> bool | None:
        """Return whether a Newton step is long, or promises more than a negligible fall.

        It promises  g^T (|H| + damping)^-1 g / 2.  The gradient alone would say nothing, since it scales
        with the loss.
        """
        if self.slope * _REACH * self.radius <= negligible:
            return False
        if self.least_fall > negligible:
            return True
        # Along the gradient alone it promises |g|^3 / (2 |H g|), which settles most points with one product.
        curvature = safe_norm(self.hessian.matvec(self.gradient / self.slope))
        if self.slope > np.sqrt(2 * negligible) * np.sqrt(curvature + zero_tolerance(1, self.frobenius_norm)):
            return True
        # Only enough that round-off, in the curvature or in the gradient, promises nothing.
        damping = max(self.hessian.zero_tolerance, negligible / (_REACH * self.radius) ** 2)
        limit = 2 * negligible / self.slope / self.slope
        if limit * damping >= 1:
            return False
        if self.slope > _NEAR * self.radius * self.hessian.norm:
            return True
        return self.hessian.inverse_form_exceeds(self.gradient / self.slope, damping, limit)

    def _is_stopped_by_kink(self) -> bool:
        """Return whether a step down the slope, of the weights' precision, gains only with the kinks held."""
        objective = self.objective
        step = -_WEIGHT_PRECISION * self.radius * (self.gradient / self.slope) / self.hessian.scales
        moved = loss_at(objective, objective.network.weights + step)
        if not moved >= self.loss:
            return False
        held = losses_at(objective, step[None])[0]
        return bool(held < self.loss and count_crossings(objective, step[None]))

    def _is_on_kink(self, objective: Objective) -> bool:
        nudge = _ON_A_KINK * self.radius / np.sqrt(objective.size) * self.hessian.probe / self.hessian.scales
        return count_crossings(objective, np.array([nudge, -nudge])) > 0

    def _at_stationary_point(self) -> CurvatureVerdict:
        objective, hessian, signs = self.objective, self.hessian, self.found.signs
        if self._is_on_kink(objective.without_penalties()):  # a penalty's is convex, and spoils no minimum
            return _KINKED
        if signs.positive == objective.size:
            return CurvatureVerdict(
                "minimum", "A minimum", "the loss is stationary, and curves up in every direction."
            )

        # Along a valley of equal loss, a gradient g leaves a curvature of about |g| / |w| of either sign.
        slack = max(self.slope * np.sqrt(objective.size) / self.radius, hessian.zero_tolerance)
        is_level_or_up = not hessian.norm or (signs.exact and not signs.negative) or hessian.is_above(-slack)
        if is_level_or_up is False:
            if self._is_on_kink(objective):
                return _KINKED
            top = "" if signs.positive or not signs.exact else ", and up in none"
            return CurvatureVerdict(
                "saddle", "A saddle", f"the loss is stationary, and curves {_downward(signs)}{top}."
            )

        level = list(symmetries(objective))
        count = sum(len(directions.values) for directions in level)
        may_curve_up = signs.zero <= count and bool(hessian.norm)
        if curves_up := may_curve_up and hessian.is_above(hessian.zero_tolerance, level):
            rest = f", apart from {counted(count, 'direction')} that the model's symmetries leave level"
            detail = f"the loss is stationary and curves up{rest if count else ''}."
            return CurvatureVerdict("minimum", "A minimum", detail)
        if curves_up is None or is_level_or_up is None:
            return CurvatureVerdict(
                "undecided", "Undecided", "stationary, but the search for the lowest curvature ran out."
            )
        some = counted(max(signs.zero + signs.negative, 1), "direction") if signs.exact else "some directions"
        return CurvatureVerdict("flat", "Flat", f"stationary, but in {some} too level to tell up from down.")


def _shape(signs: Signs) -> str:
    """Return the end of the sentence "The loss ..."."""
    if signs.negative:
        return f"{'is saddle-shaped, curving' if signs.positive else 'curves'} {_downward(signs)}"
    return "curves down in no direction" if signs.exact else "was not found to curve down"


def _downward(signs: Signs) -> str:
    is_exact = signs.exact and signs.negative
    return f"down in {'' if is_exact else 'at least '}{counted(max(signs.negative, 1), 'direction')}"
