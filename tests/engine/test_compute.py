"""`Compute` sets the arithmetic of values, gradients and products, and never that of the whole matrix."""

from dataclasses import replace

import numpy as np
import pytest

from hesscli.engine.compute import Compute
from hesscli.engine.differences.directions import gradient_differences
from hesscli.engine.differences.four_pass import four_pass_hessian
from hesscli.engine.differences.gradient import gradient_difference_hessian
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.products import hessian_product
from tests.networks import dense_objective, relative_error

# Those whose every op and loss keeps float32.
NETWORKS = [("tanh", "linear", "mse"), ("softplus", "sigmoid", "binary_crossentropy")]


def in_both(hidden="tanh", final="linear", loss="mse"):
    double = dense_objective((4, 6, 5, 3), hidden, final, loss)
    return replace(double, compute=Compute(np.float32, chunk_rows=7)), double


@pytest.mark.parametrize("network", NETWORKS)
def test_float32_reaches_every_value_and_cotangent(network):
    chunk = in_both(*network)[0].shard.chunk(slice(0, 5))
    states = chunk.differentiated.states.values()
    arrays = [state.output for state in states] + [s.cotangent for s in states if s.cotangent is not None]
    assert {array.dtype for array in arrays} == {np.dtype(np.float32)}


@pytest.mark.parametrize("network", NETWORKS)
def test_gradients_and_products_have_float32s_error(network):
    single, double = in_both(*network)
    directions = np.random.default_rng(0).normal(size=(2, double.size))
    for of in (lambda objective: evaluate(objective).gradient, lambda o: hessian_product(o, directions)):
        assert of(single).dtype == np.float32
        assert 1e-9 < relative_error(of(single), of(double)) < 1e-5


@pytest.mark.parametrize(
    "method",
    [
        exact_hessian,
        lambda objective: four_pass_hessian(objective, 1e-2),
        lambda objective: gradient_difference_hessian(objective, 1e-3),
        lambda objective: gradient_differences(objective, 1e-3 * np.eye(objective.size)),
    ],
)
def test_the_matrix_and_the_differences_stay_in_float64(method):
    single, double = in_both()
    assert relative_error(method(single), method(double)) < 1e-10
