"""The search for extreme eigenvalues: by float32 products where they pay and suffice, or else by float64."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.arrays import Array
from hesscli.engine.operators import CurvatureOperator
from hesscli.errors import InputError, LimitError
from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.eigenpairs import Extremes
from hesscli.linalg.extremes import basis_length, extreme_eigenpairs
from hesscli.linalg.mixed_precision import PrecisionLost, mixed_extremes
from hesscli.linalg.scaled_search import with_scales

Precision = Literal["auto", "float32", "float64"]

_HELD_VECTORS = (
    10  # beside the search's own: the weights, penalties, gradient and matrices, and their tangents
)


@dataclass
class SearchCost:
    """The products that have been taken."""

    products: int = 0
    float32_products: int = 0  # among them
    flops: float = 0.0
    first: tuple[Array, Array] | None = None  # a random unit vector, and its product in its own dtype

    def matmat(self, operator: CurvatureOperator, advance: progress.Advance, directions: Array) -> Array:
        """Return the operator's products as float64, and count them."""
        count, images = directions.size // operator.size, operator.matmat(directions)
        self.first = self.first or (directions.copy(), images.copy())
        self.products += count
        self.float32_products += count * (operator.objective.compute.dtype == np.float32)
        self.flops += count * operator.product_cost
        advance(count)
        return images.astype(np.float64, copy=False)


def search(
    operator: CurvatureOperator,
    top: int,
    bottom: int,
    most: int,
    precision: Precision,
    seed: int,
    cost: SearchCost,
) -> tuple[Extremes, CurvatureOperator | None]:
    """Return both ends, and the float32 operator if it found them. The products are added to `cost`."""
    size, count = operator.size, top + bottom
    if not planner.fits_in_memory((basis_length(size, count) + 4 * count + _HELD_VECTORS) * size):
        raise LimitError(f"{count:,} eigenvectors of {size:,} weights do not fit in memory; ask for fewer")
    wants_single = precision == "float32" or (precision == "auto" and planner.gains_from_float32(operator))
    single = operator.in_float32() if wants_single and count else None
    found, usual = None, min(planner.usual_products(top, bottom), most) if count else 1
    with progress.task("Eigenvalues", most, usual, usual * (single or operator).product_cost) as advance:
        double = partial(cost.matmat, operator, advance)
        if single is not None:
            with suppress(PrecisionLost, InputError):  # the second is an overflow
                found = mixed_extremes(
                    partial(cost.matmat, single, advance), double, size, top, bottom, most, seed
                )
        if found is None:
            single = cost.first = None
            found = extreme_eigenpairs(double, size, top, bottom, most, seed)
        if single is None or not found.converged:  # what float32 can resolve is far above any round-off
            found = with_scales(found, double, operator.scales, most, seed)
        if bottom and size <= planner.affordable_products(operator, planner.NEGLIGIBLE_FLOPS, 0, most):
            # A product for each weight costs next to nothing here, and makes the counts exact.
            whole = dense_extremes(double(np.eye(size)), operator.scales, top, bottom)
            found = whole._replace(top=found.top, bottom=found.bottom) if found.converged else whole
    return found, single
