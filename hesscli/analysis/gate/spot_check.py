"""A quick look at whether a Hessian agrees with differences of the gradient. It gives no verdict."""

from dataclasses import dataclass

import numpy as np

from hesscli.analysis.gate.outcomes import nan_as_inf
from hesscli.analysis.gate.rule.ladder import GRADIENT_STEPS, LIKELY, changes_to_neighbours, random_direction
from hesscli.arrays import Array
from hesscli.engine.differences.directions import gradient_differences
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product

_SETTLED = 1e-6  # of the product: how closely neighbouring steps must agree for no others to be tried


@dataclass(frozen=True)
class SpotCheck:
    directions: int
    max_discrepancy: float  # the largest entry of |H v - differences|, for unit vectors v
    max_relative_discrepancy: float  # over the largest entry of H v


@np.errstate(all="ignore")
def spot_check(objective: Objective, matrix: Array | None = None, seed: int = 0, count: int = 2) -> SpotCheck:
    """Test `matrix`, or else the engine's products, along seeded directions, at steps that suit the data."""
    rng = np.random.default_rng(seed)
    directions = np.array([random_direction(rng, objective.size) for _ in range(count)])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    products = hessian_product(objective, directions) if matrix is None else directions @ matrix
    differences = np.array([_steadiest_difference(objective, direction) for direction in directions])
    miss, largest = float(np.abs(products - differences).max()), float(np.abs(products).max())
    return SpotCheck(count, miss, miss / (largest or miss or 1))


def _steadiest_difference(objective: Objective, direction: Array) -> Array:
    for steps in (GRADIENT_STEPS[LIKELY, None], GRADIENT_STEPS[:, None]):
        values = gradient_differences(objective, steps * direction) / steps
        changes, sizes = changes_to_neighbours(values).max(1), np.abs(values).max(1)
        unsteadiness = nan_as_inf(changes / sizes)
        if unsteadiness.min() <= _SETTLED:
            break
    return values[unsteadiness.argmin()]
