from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.analysis.curvature import Ends
from hesscli.analysis.spectrum import Wanted, spectrum_of
from hesscli.analysis.symmetries import symmetries
from hesscli.engine.evaluation import evaluate
from hesscli.engine.operators import Formed, GaussNewton, Hessian
from hesscli.network.graph import WeightPenalty
from tests.spectrum.problems import even_saddle, least_squares, problem_of, random_problem

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = X @ RNG.normal(size=(3, 2)) + RNG.normal(size=(60, 2)) / 10


def summary(objective, kind=Hessian, **ends):
    wanted = Wanted(Ends(**ends or {"route": "matrix"}), layers=False)
    return spectrum_of(kind(objective), evaluate(objective), wanted).curvature


def count_symmetries(objective):
    return sum(len(directions.values) for directions in symmetries(objective))


def newton(objective, steps=25):
    for _ in range(steps):
        step = np.linalg.pinv(GaussNewton(objective).dense(), 1e-10) @ evaluate(objective).gradient
        objective = objective.at(objective.network.weights - step)
    return objective


@pytest.mark.parametrize("input_scale", [1e-3, 1, 1e4])
@pytest.mark.parametrize("target_scale", [1e-6, 1, 1e6])
def test_scale_changes_no_verdict(input_scale, target_scale):
    objective = least_squares(X * input_scale, Y * target_scale, np.float32).objective()
    assert summary(objective).verdict.kind == "minimum"
    assert summary(objective.at(objective.network.weights * 1.1)).verdict.kind == "not stationary"


def test_a_slope_along_a_weak_direction_is_not_hidden_by_a_sharp_one():
    objective = least_squares(X * [1e4, 1, 1], Y).objective()
    moved = objective.at(objective.network.weights + 0.3 * np.eye(objective.size)[2])
    assert summary(moved).verdict.kind == "not stationary"


@pytest.mark.parametrize("sizes", [(3, 2), (3, 8, 2), (3, 16, 16, 2)])
@pytest.mark.parametrize(("x", "y"), [(X, 2e5 * (Y + 5)), (X, 1e8 * (Y + 5)), (X / 1e3, Y - Y.mean(0))])
def test_an_untrained_network_is_not_stationary_however_far_it_has_to_go(sizes, x, y):
    model = random_problem(sizes, final="linear", loss="mse").model
    assert summary(hesscli.load(model, data=(x, y)).objective()).verdict.kind == "not stationary"


def test_a_gradient_spread_evenly_over_both_signs_of_curvature_does_not_hide_a_saddle():
    objective = even_saddle().objective().at(np.array([1e-6, 0]))
    assert summary(objective).verdict.kind == "saddle"


def test_a_perfect_fit_saved_in_float32_is_a_minimum():
    assert (
        summary(least_squares(X, X @ [[0.3], [0.7], [-1.1]], np.float32).objective()).verdict.kind
        == "minimum"
    )


@pytest.mark.parametrize("route", ["matrix", "products"])
def test_a_saddle_as_negative_as_it_is_positive(route):
    result = hesscli.spectrum(even_saddle(), top=1, bottom=1, route=route)
    assert np.allclose([*result.top.values, *result.bottom.values], [2, -2])
    assert result.curvature.verdict.kind == "saddle"


def test_negative_curvature_is_named_away_from_a_stationary_point():
    found = summary(random_problem().objective())
    assert found.verdict.kind == "not stationary"
    assert f"saddle-shaped, curving down in {found.signs.negative} directions" in found.verdict.sentence


def test_a_duplicated_and_a_constant_column_lower_the_rank():
    found = summary(least_squares(np.c_[X, X[:, 0], np.full(60, 3)], Y[:, :1]).objective())
    assert (found.signs.negative, found.signs.zero, found.signs.positive) == (0, 2, 4)
    assert found.condition.low == found.condition.high == found.eigenvalues[-1] / found.eigenvalues[2]
    assert found.verdict.kind == "flat"


def test_a_softmax_is_singular_and_can_still_be_at_a_minimum():
    objective = newton(random_problem((3, 3), rows=80).objective())
    found = summary(objective)
    assert (found.signs.zero, found.verdict.kind) == (4, "minimum")
    assert found.condition.high < 100


def test_the_scaling_of_a_relu_unit_makes_no_saddle():
    x = np.abs(X)
    objective = newton(
        problem_of(
            [(np.ones((3, 1)), None, "relu"), ([[1]], None, "linear")], x, x @ [[1], [2], [3]] + Y[:, :1]
        ).objective()
    )
    kinds, negatives = set(), 0
    for nudge in (1 - 1e-4, 1 + 1e-4):
        found = summary(objective.at(objective.network.weights * nudge))
        kinds.add(found.verdict.kind)
        negatives += found.signs.negative
    assert negatives == 1
    assert kinds == {"minimum"}


def test_a_deep_network_of_zeros_is_flat_and_no_minimum():
    layers = [(np.zeros(shape), np.zeros(shape[1]), "tanh") for shape in [(3, 2), (2, 2), (2, 2)]]
    assert summary(problem_of(layers, X, Y - Y.mean(0)).objective()).verdict.kind == "flat"


def test_a_zero_matrix_has_no_condition_number():
    found = summary(problem_of([(np.ones((3, 2)), None, "linear")], X, Y, "mae").objective())
    assert (found.signs.zero, found.condition, found.verdict.kind) == (6, None, "not stationary")


def test_a_dead_unit_gives_zero_eigenvalues():
    layers = [(np.ones((3, 2)), np.array([0.0, -100]), "relu"), (np.ones((2, 2)), None, "linear")]
    assert np.count_nonzero(summary(problem_of(layers, X, Y).objective()).eigenvalues == 0) >= 3 + 1 + 2


def test_a_weight_penalty_breaks_the_symmetries():
    objective = random_problem((4, 6, 3), "relu").objective()
    penalty = WeightPenalty(np.zeros(objective.size), np.ones(objective.size))
    assert count_symmetries(objective) == 6 + 7
    assert count_symmetries(replace(objective, network=replace(objective.network, penalty=penalty))) == 0


@pytest.mark.parametrize("budget", [6, 20, 500])
@pytest.mark.parametrize("seed", range(3))
def test_what_products_establish_is_true(seed, budget, monkeypatch):
    monkeypatch.setattr(planner, "NEGLIGIBLE_FLOPS", 0)  # too little for a product to each weight
    objective = random_problem((8, 20, 4), seed=seed).objective()
    found, truth = summary(objective, max_products=budget), summary(objective)
    assert found.converged == (budget == 500)
    for name in ("smallest", "largest", "condition"):
        bounds = getattr(found, name)
        assert bounds.low - 1e-12 <= getattr(truth, name).low <= bounds.high + 1e-12
    assert not found.signs.exact
    assert found.signs.negative <= truth.signs.negative and found.signs.positive <= truth.signs.positive
    assert found.trace == pytest.approx(truth.trace, rel=1e-12)


def test_products_establish_a_minimum_only_if_they_reach_the_bottom(monkeypatch):
    x = np.random.default_rng(1).normal(size=(900, 300))
    objective = least_squares(x, np.sin(x[:, :1])).objective()
    monkeypatch.setattr(planner, "NEGLIGIBLE_FLOPS", 0)
    found = summary(objective, route="products")
    assert not found.complete and found.verdict.kind == "minimum"
    assert found.condition.low <= summary(objective).condition.high <= found.condition.high
    assert found.condition.high < 1.001 * found.condition.low
    assert (
        hesscli.spectrum(least_squares(x, np.sin(x[:, :1])), products=8).curvature.verdict.kind == "undecided"
    )
    monkeypatch.setattr(planner, "search_budget", lambda *_: 8)
    assert summary(objective, seed=0).complete


def test_a_large_matrix_gives_its_ends_unless_all_are_asked_for(monkeypatch):
    monkeypatch.setattr(planner, "NEGLIGIBLE_FLOPS", 0)
    objective = random_problem((8, 20, 4)).objective()
    formed = Formed(Hessian(objective))
    ends, whole = (summary(objective, lambda _: formed, route=route) for route in ("products", "matrix"))
    assert whole.complete and not ends.complete
    assert np.allclose(ends.eigenvalues, whole.eigenvalues[[0, -5, -4, -3, -2, -1]], rtol=0, atol=1e-9)


def test_the_matrix_must_leave_room_in_memory(monkeypatch):
    monkeypatch.setattr("hesscli.memory.total_bytes", lambda: 8 << 30)
    small, large = (planner.FORMING.copies * size**2 for size in (20_000, 25_000))
    assert planner.fits_in_memory(small) and not planner.fits_in_memory(large)
