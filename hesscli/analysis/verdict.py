"""What kind of point the weights are at. No rule here changes when the loss is multiplied by a constant."""

from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from hesscli.analysis.symmetries import count_symmetries
from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.linalg.eigenpairs import Bounds, zero_tolerance
from hesscli.linalg.quadrature import coefficients, gauss_rule

Kind = Literal["minimum", "saddle", "flat", "not stationary", "undecided"]

_NEGLIGIBLE_FALL = 1e-3  # of the loss
_WEIGHT_PRECISION = 1e-5  # relative: about what training in float32 can settle a weight to
_NEAR = 0.01  # of the weights' norm
_REACH = 1e8  # times the weights' norm: a slope that needs a longer step to matter is round-off
_MOST_PRODUCTS = 30


class Verdict(NamedTuple):
    kind: Kind  # "undecided" only from products, at a stationary point whose lowest eigenvalue is not known
    sentence: str


class Signs(NamedTuple):
    """How many eigenvalues have each sign: at least so many, unless `exact`."""

    negative: int
    zero: int
    positive: int
    exact: bool


def judge(
    objective: Objective, evaluation: Evaluation, diagonal: Array, norm: float, smallest: Bounds, signs: Signs
) -> Verdict:
    """`norm` is the largest magnitude of an eigenvalue."""
    downward = f"{'' if signs.exact else 'at least '}{_directions(signs.negative)}"
    if not is_stationary(objective, evaluation, diagonal, norm):
        if signs.negative:
            shape = f"{'is saddle-shaped, curving' if signs.positive else 'curves'} down in {downward}"
        else:
            shape = "nowhere curves down" if signs.exact else "no downward curvature was found"
        return Verdict("not stationary", f"Not at a stationary point: the loss still slopes, and {shape}.")

    # Along a valley of equal loss, a gradient g leaves a curvature of about |g| / |w| of either sign.
    slack = evaluation.gradient_norm * np.sqrt(objective.size) / _length(objective)
    if signs.negative and smallest.high < -slack:
        top = "" if signs.positive or not signs.exact else ", and up in none"
        return Verdict("saddle", f"A saddle: the loss is stationary, and curves down in {downward}{top}.")
    if not signs.exact:
        if smallest.low < -max(slack, 1e-7 * norm):
            return Verdict("undecided", "Undecided: stationary, but the lowest eigenvalue is not known.")
        return Verdict("flat", "Flat, or a minimum: stationary, with a lowest curvature of about zero.")
    level = signs.zero + signs.negative
    if level == 0:
        return Verdict("minimum", "A minimum: the loss is stationary, and curves up in every direction.")
    if signs.positive and level <= count_symmetries(objective):
        rest = f"apart from {_directions(level)} that the model's symmetries leave level"
        return Verdict("minimum", f"A minimum: the loss is stationary and curves up, {rest}.")
    return Verdict("flat", f"Flat: stationary, but in {_directions(level)} too level to tell up from down.")


def is_stationary(objective: Objective, evaluation: Evaluation, diagonal: Array, norm: float) -> bool:
    """Whether a Newton step may be short, and promises a negligible fall,  g^T (|H| + damping)^-1 g / 2.

    A small gradient alone would say nothing, since it scales with the loss and with the inputs.
    """
    # A perfect fit has no loss to take a share of. There the weights' own precision sets the floor.
    floor = np.abs(diagonal) @ np.square(_WEIGHT_PRECISION * objective.network.weights) / 2
    negligible = max(_NEGLIGIBLE_FALL * abs(evaluation.loss), floor)
    # Only enough that round-off, in the curvature or in the gradient, promises nothing.
    damping = max(zero_tolerance(objective.size, norm), negligible / (_REACH * _length(objective)) ** 2)
    slope = evaluation.gradient_norm**2 / 2
    if slope <= negligible * damping:
        return True
    # The step is at least |g| / norm long, and promises at least slope / norm.
    is_far = evaluation.gradient_norm > _NEAR * _length(objective) * norm
    if is_far or slope > negligible * (norm + damping):
        return False
    steps = coefficients(partial(hessian_product, objective), evaluation.gradient)
    found, fell = [], False
    for alpha, beta in islice(steps, _MOST_PRODUCTS):
        found.append((alpha, beta))
        nodes, weights = gauss_rule(found)  # of the best step within the directions met so far
        falls = float(slope * weights @ (1 / (np.abs(nodes) + damping))) > negligible
        # Between a negative and a positive eigenvalue a node can land on zero, but not twice running.
        if falls and (fell or beta == 0):
            return False
        fell = falls
    return True


def _length(objective: Objective) -> float:
    """The weights' norm, with a floor for a network that is all but zero."""
    return max(float(np.linalg.norm(objective.network.weights)), 1.0)


def _directions(count: int) -> str:
    return f"{count:,} direction{'s' * (count != 1)}"
