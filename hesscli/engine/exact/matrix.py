"""The whole matrix."""

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product


def exact_hessian(objective: Objective, gauss_newton: bool = False) -> Array:
    """(W, W), exactly symmetric, with the weight penalty's curvature."""
    matrix = hessian_product(objective, np.eye(objective.size), gauss_newton)
    return (matrix + matrix.T) / 2
