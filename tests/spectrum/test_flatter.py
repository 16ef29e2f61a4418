"""The scale-free Hessian, the empirical Fisher, and which of several models is flatter."""

from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.analysis.flatness import compare_flatness
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.operators import EmpiricalFisher, ScaleFree
from hesscli.linalg.eigenpairs import Bounds
from tests.engine.test_optimised import Convnet
from tests.engine.test_sample_weights import weighted_and_repeated
from tests.networks import dense_objective, relative_error
from tests.random_graphs import RandomGraph
from tests.spectrum.problems import random_problem


def row_gradients(objective):
    """(N, W), each from the loss of a data set of that one row."""
    bare = replace(
        objective, network=replace(objective.network, penalty=objective.without_penalties().network.penalty)
    )
    rows = (objective.data.take(slice(n, n + 1)) for n in range(len(objective.data)))
    return np.array([evaluate(replace(bare, data=row)).gradient for row in rows])


@pytest.mark.parametrize(
    ("kind", "seed"), [*((RandomGraph, n) for n in range(12)), *((Convnet, n) for n in range(4))]
)
def test_the_fisher_is_the_mean_of_the_rows_outer_products(kind, seed):
    """These have several outputs, outputs at many positions, penalties, and every rewritten convolution."""
    objective = kind(seed).objective()
    gradients, penalty = row_gradients(objective), objective.network.penalty.curvature
    directions, fisher = np.random.default_rng(0).normal(size=(3, objective.size)), EmpiricalFisher(objective)
    expected = directions @ gradients.T @ gradients / len(gradients) + penalty * directions
    assert relative_error(fisher.matmat(directions), expected) < 1e-12
    single = fisher.in_float32().matmat(directions)
    assert single.dtype == np.float32 and relative_error(single, expected) < 1e-5
    diagonal, known = fisher.diagonal()
    np.testing.assert_allclose(diagonal[known], (np.mean(gradients**2, 0) + penalty)[known], 1e-10, 1e-14)


def test_the_fisher_of_a_summed_loss_is_a_sum():
    objective = dense_objective((3, 4, 2), loss="sse")
    gradients = row_gradients(objective)
    assert relative_error(EmpiricalFisher(objective).dense(), gradients.T @ gradients) < 1e-12


@pytest.mark.parametrize("matrix", ["scale-free", "empirical-fisher"])
def test_a_sample_weight_counts_as_that_many_rows(matrix):
    found, expected = (hesscli.spectrum(p, matrix=matrix) for p in weighted_and_repeated("mse"))
    np.testing.assert_allclose(found.top.values, expected.top.values, 1e-10)
    np.testing.assert_allclose(found.diagonal.values, expected.diagonal.values, 1e-10)


@pytest.mark.parametrize("matrix", ["scale-free", "empirical-fisher"])
@pytest.mark.parametrize(("route", "precision"), [("matrix", "auto"), ("products", "float32")])
def test_eigenvalues_trace_and_layers(matrix, route, precision):
    problem = random_problem()
    gradients, sizes = row_gradients(problem.objective()), np.abs(problem.weights)
    fisher, scale_free = gradients.T @ gradients / 30, hesscli.exact(problem).hessian * np.outer(sizes, sizes)
    expected = scale_free if matrix == "scale-free" else fisher
    result = hesscli.spectrum(problem, top=2, matrix=matrix, route=route, precision=precision, figures=True)
    found = result.to_dict()
    assert found["top"] == pytest.approx(np.linalg.eigvalsh(expected)[:-3:-1], rel=1e-7)
    assert found["trace"] == pytest.approx(np.trace(expected))
    assert found["layers"][1]["largest"] == pytest.approx(np.linalg.eigvalsh(expected[30:, 30:])[-1])
    assert (found["float32_products"] > 0) == (precision == "float32")
    assert found["stable_step"] is found["verdict"] is result.profile is None


def test_the_scale_free_quotients_of_layers():
    objective = random_problem().objective()
    vector, span = np.random.default_rng(0).normal(size=objective.size), slice(30, None)
    moved = (np.abs(objective.network.weights) * vector)[span]
    expected = moved @ exact_hessian(objective)[span, span] @ moved
    assert ScaleFree(objective).block_quotients([slice(30, objective.size)], vector) == pytest.approx(
        [expected]
    )


def test_only_the_scale_free_hessian_takes_two_forms_of_one_function_as_equally_flat():
    problem = random_problem(hidden="relu")
    twin = problem.at(problem.weights * np.repeat([7, 1 / 7, 1], [30, 18, 3]))
    plain, free = (hesscli.spectrum([twin, problem], top=1, matrix=m) for m in ("hessian", "scale-free"))
    assert plain.checkpoints[0].top > 5 * plain.top.values
    assert plain.to_dict()["flatness"]["flattest"] == 1
    assert "model 2 is flatter, by top eigenvalue and trace" in repr(plain) and "scale-free" in str(plain)
    assert free.checkpoints[0].top == pytest.approx(free.top.values, rel=1e-12)
    assert free.flatness.flattest is None and "No difference shown" in repr(free)


@pytest.mark.parametrize(
    ("tops", "traces", "flattest"),
    [
        ([(1, 1), (2, 2)], [(5, 0), (6, 0)], 0),
        ([(1, 1), (2, 2)], [(6, 0), (5, 0)], None),  # they disagree
        ([(1, 1), (2, 2)], [(6, 0.6), (5, 0.6)], 0),  # the traces say nothing against it
        ([(1, 2.5), (2, 2)], [(5, 0.6), (6, 0.6)], None),  # a search that did not converge
        ([(1, 1), (1.0001, 1.0001)], [(None, 3), (5, 0)], None),
        ([(3, 3), (1, 1), (1, 1)], [(4, 0), (5, 0), (6, 0)], None),  # the lowest trace has the highest top
        ([(3, 3), (1, 1), (1, 1)], [(9, 0), (6, 0.4), (5, 0.4)], 2),
    ],
)
def test_a_difference_needs_the_error_bars_support(tops, traces, flattest):
    curvature = hesscli.spectrum(random_problem()).curvature
    curvatures = [
        replace(curvature, largest=Bounds(*top), trace=trace, trace_error=error)
        for top, (trace, error) in zip(tops, traces, strict=True)
    ]
    assert compare_flatness(curvatures, ["top", "trace"]).flattest == flattest


def test_models_of_other_losses_are_not_compared():
    result = hesscli.spectrum([random_problem(), random_problem(loss="mse")], top=1)
    assert result.flatness.flattest is None and "Not compared" in repr(result)
