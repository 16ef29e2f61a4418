"""The exact diagonal, without the matrix."""

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective


def exact_diagonal(objective: Objective, gauss_newton: bool = False) -> tuple[Array, Array]:
    """The diagonal (W,), and a mask of the entries that are known: those of weights used once a sample."""
    return np.diag(exact_hessian(objective, gauss_newton)).copy(), np.ones(objective.size, bool)
