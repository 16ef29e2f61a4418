"""The Hessian and the Gauss-Newton matrix as SciPy operators, for its solvers and for one's own."""

from typing import Annotated, Literal, Unpack

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.problem import Problem
from hesscli.arrays import Array
from hesscli.engine.gpu import Device
from hesscli.engine.operators import CurvatureOperator, GaussNewton, Hessian
from hesscli.errors import InputError
from hesscli.keywords import OnDevice, with_options
from hesscli.options import Choice

ProductPrecision = Annotated[
    Literal["float64", "float32"], Choice("The arithmetic of the products; float32 is about twice as fast.")
]


@with_options
def hessian_operator(
    model: ModelSource,
    *,
    precision: ProductPrecision = "float64",
    device: OnDevice = "cpu",
    **options: Unpack[LoadOptions],
) -> LinearOperator:
    """Return the Hessian, (W, W), in the weights' order. It keeps the forward pass between products."""
    return _operator(as_problem(model, options), Hessian, precision, device)


@with_options
def gauss_newton_operator(
    model: ModelSource,
    *,
    precision: ProductPrecision = "float64",
    device: OnDevice = "cpu",
    **options: Unpack[LoadOptions],
) -> LinearOperator:
    """Return the sum of J^T M J over the rows, plus the weight penalty's curvature: (W, W)."""
    return _operator(as_problem(model, options), GaussNewton, precision, device)


def _operator(
    problem: Problem, kind: type[CurvatureOperator], precision: str, device: Device
) -> LinearOperator:
    dtype = np.dtype(precision).type
    operator = kind(problem.objective().on(device).varied(dtype=dtype))  # which owns the kept passes

    def times(columns: Array) -> Array:
        if np.iscomplexobj(columns):
            return times(columns.real) + 1j * times(columns.imag)
        directions = np.ascontiguousarray(columns.T, dtype)
        if not np.isfinite(directions).all():
            raise InputError("the operator was given a vector that is not finite")
        return operator.matmat(directions).T

    shape = (operator.size, operator.size)
    return LinearOperator(shape, matvec=times, rmatvec=times, matmat=times, rmatmat=times, dtype=dtype)
