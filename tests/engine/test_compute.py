"""`Compute` sets the arithmetic of products, and of nothing else."""

from dataclasses import replace

import numpy as np
import pytest

from hesscli import memory
from hesscli.engine.compute import Compute
from hesscli.engine.differences.directions import gradient_differences
from hesscli.engine.differences.four_pass import four_pass_hessian
from hesscli.engine.differences.gradient import gradient_difference_hessian
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.products import hessian_product
from hesscli.network.records import LossSpec, dense_stack
from tests.networks import dense_objective, objective_of, relative_error
from tests.random_graphs import RandomGraph


def in_both(hidden="tanh", final="linear", loss="mse"):
    double = dense_objective((4, 6, 5, 3), hidden, final, loss)
    return replace(double, compute=Compute(np.float32, chunk_rows=7)), double


@pytest.mark.parametrize("seed", range(12))
def test_products_have_float32s_error(seed):
    double = RandomGraph(seed).objective()
    directions = np.random.default_rng(0).normal(size=(2, double.size))
    single = hessian_product(double.varied(dtype=np.float32), directions)
    assert single.dtype == np.float32
    assert 1e-9 < relative_error(single, hessian_product(double, directions)) < 1e-5


def test_float32_takes_its_branches_from_float64():
    """The unit's input is 1e-9, and is 0 in float32, where the ReLU would be off and the products zero."""
    layers = [(np.array([[1.0], [-1.0]]), None, "relu"), (np.array([[1.0]]), None, "linear")]
    double = objective_of(
        dense_stack(layers, LossSpec("mse")), [np.array([[1 + 1e-9, 1]])], [np.ones((1, 1))]
    )
    expected = [[2, 2, -2], [2, 2, -2], [-2, -2, 0]]
    np.testing.assert_allclose(
        hessian_product(double.varied(dtype=np.float32), np.eye(3)), expected, atol=1e-6
    )


@pytest.mark.parametrize(
    "method",
    [
        exact_hessian,
        lambda objective: evaluate(objective).gradient,
        lambda objective: four_pass_hessian(objective, 1e-2),
        lambda objective: gradient_difference_hessian(objective, 1e-3),
        lambda objective: gradient_differences(objective, 1e-3 * np.eye(objective.size)),
    ],
)
def test_the_matrix_the_gradient_and_the_differences_stay_in_float64(method):
    single, double = in_both()
    assert relative_error(method(single), method(double)) < 1e-10


def test_threads_and_kept_passes_leave_room_in_a_small_memory(monkeypatch):
    monkeypatch.setattr(memory, "total_bytes", lambda: 8e9)
    compute = Compute(threads=8)
    assert [compute.workers_for(values) for values in (10**6, 2 * 10**7, 5 * 10**8)] == [8, 3, 1]
    assert compute.can_keep(1.9e9, weights=10**6) and not compute.can_keep(2.1e9, weights=10**6)
    assert not compute.can_keep(1.9e9, weights=12 * 10**6)
