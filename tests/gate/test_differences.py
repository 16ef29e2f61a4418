"""Both difference methods against the exact Hessian, and against plain loops without their shortcuts."""

from dataclasses import replace

import numpy as np
import pytest

from hesscli.engine.compute import Compute
from hesscli.engine.differences.directions import four_pass_differences, gradient_differences
from hesscli.engine.differences.four_pass import four_pass_hessian
from hesscli.engine.differences.gradient import gradient_difference_hessian
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.network.graph import WeightPenalty
from hesscli.network.ops.base import Elementwise
from tests.networks import dense_objective, relative_error
from tests.random_graphs import RandomGraph


def small_graphs(count, most_weights=70):
    objectives = (RandomGraph(seed).objective(rows=5) for seed in range(1000))
    small = (objective for objective in objectives if objective.size <= most_weights)
    return [next(small) for _ in range(count)]


@pytest.mark.parametrize("objective", small_graphs(20))
def test_the_three_methods_agree_on_random_graphs(objective):
    exact = exact_hessian(objective)
    assert relative_error(gradient_difference_hessian(objective, 1e-5), exact) < 1e-7
    assert relative_error(four_pass_hessian(objective, 1e-4), exact) < 1e-5


@pytest.mark.parametrize("objective", small_graphs(4, 40))
def test_splitting_the_work_changes_nothing(objective):
    steps = np.random.default_rng(0).uniform(0.01, 0.1, objective.size)
    methods = (four_pass_hessian, gradient_difference_hessian)
    whole = [method(objective, steps) for method in methods]
    in_pieces = replace(objective, compute=Compute(threads=3, chunk_rows=3, batch_values=100))
    for method, expected in zip(methods, whole, strict=True):
        assert relative_error(method(in_pieces, steps), expected) < 1e-9


def test_they_are_true_differences_at_a_step_far_too_large():
    """Any derivative rule in a shortcut would lose the truncation error, which here is several percent."""
    objective, step = dense_objective([2, 3, 2, 2], final="softmax", loss="categorical_crossentropy"), 0.4
    weights, shifts = objective.network.weights, step * np.eye(objective.size)

    def at(shift):
        return evaluate(objective.at(weights + shift))

    looped = np.array([(at(s).gradient - at(-s).gradient) / (2 * step) for s in shifts])
    assert relative_error(gradient_difference_hessian(objective, step), looped) < 1e-12
    assert relative_error(looped.T, looped) > 1e-3

    some = shifts[::2]
    corners = [
        [at(r + s).loss - at(r - s).loss - at(s - r).loss + at(-r - s).loss for s in some] for r in some
    ]
    looped = np.array(corners) / (4 * step**2)
    assert relative_error(four_pass_hessian(objective, step)[::2, ::2], looped) < 1e-12
    assert relative_error(looped, exact_hessian(objective)[::2, ::2]) > 1e-2


@pytest.mark.parametrize("objective", small_graphs(12, 50)[4:])
def test_shortcuts_equal_whole_passes_on_held_branches(objective):
    size, step = objective.size, 0.2
    shifts = step * np.eye(size)
    plain = gradient_differences(objective, shifts) / step
    assert relative_error(gradient_difference_hessian(objective, step), plain) < 1e-10
    plain = four_pass_differences(objective, np.repeat(shifts, size, 0), np.tile(shifts, (size, 1))) / step**2
    assert relative_error(four_pass_hessian(objective, step), plain.reshape(size, size)) < 1e-10


def test_gradient_differences_use_no_second_order_rule(monkeypatch):
    objective = dense_objective([3, 4, 2])
    exact = exact_hessian(objective)
    monkeypatch.setattr(Elementwise, "curvature", None)
    assert relative_error(gradient_difference_hessian(objective, 1e-5), exact) < 1e-8


@pytest.mark.parametrize("method", [four_pass_hessian, gradient_difference_hessian])
def test_an_l1_penalty_is_held_on_its_branch(method):
    objective = dense_objective([2, 3, 1])
    weights, ones = objective.network.weights.copy(), np.ones(objective.size)
    weights[:2] = 0, 5e-5
    network = replace(objective.network, weights=weights, penalty=WeightPenalty(ones, ones / 4))
    objective = replace(objective, network=network)
    assert relative_error(method(objective, 1e-4), exact_hessian(objective)) < 1e-6
