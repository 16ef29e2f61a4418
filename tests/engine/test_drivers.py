"""The three drivers against plain Hessian products, on random graphs of every op."""

from dataclasses import replace

import numpy as np
import pytest

from hesscli.engine.compute import Compute
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import dead_units, exact_hessian, matrix
from hesscli.engine.products import hessian_product
from hesscli.errors import InputError
from tests.networks import dense_objective, relative_error
from tests.random_graphs import RandomGraph

# Tiny budgets send small graphs through the splitting that large ones need.
IN_PIECES = Compute(threads=3, batch_values=100, chunk_values=300, workspace_values=1 << 14, tile_rows=5)


def by_products(objective):
    return hessian_product(objective, np.eye(objective.size))


@pytest.mark.parametrize("compute", [Compute(), IN_PIECES], ids=["whole", "in pieces"])
@pytest.mark.parametrize("seed", range(60))
def test_the_matrix_equals_its_products(seed, compute):
    objective = replace(RandomGraph(seed).objective(), linearised=seed % 5 == 4)
    expected, objective = by_products(objective), replace(objective, compute=compute)
    found = exact_hessian(objective)
    assert relative_error(found, expected) < 1e-12
    assert np.array_equal(found, found.T)
    diagonal, known = exact_diagonal(objective)
    assert np.abs(diagonal - np.diag(expected))[known].max(initial=0) < 1e-12 * np.abs(expected).max()


@pytest.mark.parametrize("compute", [Compute(), IN_PIECES], ids=["whole", "in pieces"])
def test_the_random_graphs_reach_every_driver(compute):
    objectives = (replace(RandomGraph(seed).objective(), compute=compute) for seed in range(60))
    counts = np.sum([list(map(bool, matrix.layers_by_driver(objective))) for objective in objectives], 0)
    assert counts.min() >= 3


@pytest.mark.parametrize("seed", range(20))
def test_products_equal_differences_of_the_gradient(seed):
    objective, step = RandomGraph(seed).objective(), 1e-7
    weights, direction = objective.network.weights, np.random.default_rng(seed).normal(size=objective.size)
    above, below = (evaluate(objective.at(weights + sign * step * direction)) for sign in (1, -1))
    assert (
        relative_error((above.gradient - below.gradient) / (2 * step), hessian_product(objective, direction))
        < 1e-6
    )


@pytest.mark.parametrize("chunk_rows", [1, 3])
@pytest.mark.parametrize("seed", range(8))
def test_chunks_do_not_change_the_matrix(seed, chunk_rows):
    objective = RandomGraph(seed).objective()
    chunked = replace(objective, compute=Compute(chunk_rows=chunk_rows))
    assert relative_error(exact_hessian(chunked), exact_hessian(objective)) < 1e-13


@pytest.mark.parametrize("sizes", [(40, 2), (50, 3, 30, 1), (2, 30, 9, 9, 2), (30, 20, 20, 3)])
def test_dense_shapes_on_threads(sizes):
    objective = dense_objective(sizes, rows=600)
    found, probes = exact_hessian(objective), np.random.default_rng(0).normal(size=(3, objective.size))
    assert relative_error(probes @ found, hessian_product(objective, probes)) < 1e-13
    assert relative_error(exact_diagonal(objective)[0], np.diag(found)) < 1e-13
    assert np.array_equal(found, exact_hessian(objective))


def test_dead_units_and_zero_columns_are_left_out_and_change_nothing():
    objective = dense_objective((6, 8, 7, 3), "relu", rows=30, chunk_rows=10, always_prune=True)
    objective.data.inputs[0][:, [1, 4]] = 0
    _, first_bias, _, second_bias, _, _ = objective.network.layout.tensors
    weights = objective.network.weights
    first_bias.of(weights)[:] = [-50, 1, 1, -50, -50, 1, 1, 1]
    second_bias.of(weights)[:] = [5, 5, -50, 5, 5, 5, 5]
    kept = [m.positions.shape for m in dead_units.without_dead_units(objective.shard).graph.matrices]
    assert kept == [(5, 1, 5), (6, 1, 6), (7, 1, 3)]
    assert relative_error(exact_hessian(objective), by_products(objective)) < 1e-13


def test_a_matrix_that_overflows_is_refused():
    objective = dense_objective((2, 3, 1), "relu")
    objective.data.inputs[0][0] = 1e200
    with pytest.raises(InputError, match="not finite"):
        exact_hessian(objective)


@pytest.mark.parametrize("seed", range(60))
def test_pruning_changes_nothing_on_any_graph(seed):
    objective = replace(RandomGraph(seed).objective(), compute=Compute(always_prune=True))
    for rows in objective.data.inputs:
        rows[..., 0] = 0
    assert relative_error(exact_hessian(objective), by_products(objective)) < 1e-12
