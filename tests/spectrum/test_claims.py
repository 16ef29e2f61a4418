"""Points at which a verdict is easy to get wrong, each with an answer known in closed form."""

import warnings

import numpy as np
import pytest
from scipy.optimize import linprog, minimize
from scipy.special import expit, softmax

import hesscli
from hesscli.analysis import planner
from hesscli.engine.evaluation import evaluate
from hesscli.engine.operators import Formed, Hessian
from hesscli.network.records import Layer, LossSpec, Penalty, dense_stack
from tests.commands import run, run_json
from tests.small_models import preceded_by
from tests.spectrum.problems import even_saddle, least_squares, problem_of, random_problem, saved
from tests.spectrum.test_verdict import newton, summary

ROUTES = ["matrix", "products"]


@pytest.fixture
def rng():
    return np.random.default_rng(11)


@pytest.fixture
def only_lanczos(monkeypatch):
    """As for a model too large for a product to each weight."""
    monkeypatch.setattr(planner, "NEGLIGIBLE_FLOPS", 0)


def kind(problem, route="matrix", **options):
    return hesscli.spectrum(problem, route=route, **options).curvature.verdict.kind


def penalised(layers, x, y, penalty, loss="mse"):
    model = dense_stack(layers, LossSpec(loss))
    for layer in model.layers:
        layer.penalties["kernel"] = penalty
    return hesscli.load(model, data=(x, y))


def ridge_saddle(rng, inputs, size):
    """One unit of three has learned the raw column. The others, at zero, could learn the second target."""
    rows, l2 = 200, 0.1
    x = np.linalg.qr(rng.normal(size=(rows, inputs)))[0] * np.sqrt(rows) * np.r_[size, np.ones(inputs - 1)]
    first, second = np.zeros((inputs, 3)), np.zeros((3, 2))
    first[0, 0] = second[0, 0] = np.sqrt(2 - 2 * l2 / size**2)
    layers = [(first, None, "linear"), (second, None, "linear")]
    return penalised(layers, x, x[:, :2] * [2, 0.5], Penalty(l2=l2)), 2 * l2 - 0.5


@pytest.mark.parametrize("size", [3e4, 1e7])
@pytest.mark.parametrize("route", ROUTES)
def test_a_raw_column_hides_no_saddle(rng, route, size, only_lanczos):
    problem, lowest = ridge_saddle(rng, 60, size)
    found = hesscli.spectrum(problem, route=route)
    assert found.curvature.verdict.kind == "saddle"
    assert found.curvature.smallest.low - 1e-7 <= lowest <= found.curvature.smallest.high + 1e-7
    assert found.bottom.converged[0] and found.bottom.values[0] == pytest.approx(lowest, rel=1e-4)
    assert hesscli.check(problem, min_eigenvalue=0).models[0].cause == "limit"


def test_nor_does_it_where_only_the_ends_of_the_matrix_are_found(rng, only_lanczos):
    objective = ridge_saddle(rng, 20, 1e7)[0].objective()
    found = summary(objective, lambda each: Formed(Hessian(each)), route="products")
    assert not found.complete and found.verdict.kind == "saddle"


@pytest.mark.parametrize("route", ROUTES)
def test_a_logistic_regression_is_a_minimum_only_at_its_optimum(rng, route, only_lanczos):
    z, units = np.c_[rng.normal(size=(400, 30)), np.ones(400)], np.r_[np.logspace(3, -3, 30), 1]
    y = rng.random(400) < expit(z @ rng.normal(size=31) / 2)

    def loss(w):
        return np.mean(np.logaddexp(0, z @ w) - y * (z @ w)), z.T @ (expit(z @ w) - y) / 400

    def fitted(free):
        bounds = [(None, None) if is_free else (0, 0) for is_free in free]
        w = minimize(loss, np.zeros(31), jac=True, bounds=bounds, tol=1e-14).x / units
        return problem_of([(w[:-1, None], w[-1:], "sigmoid")], (z * units)[:, :-1], y, "binary_crossentropy")

    assert kind(fitted(units > 0), route) == "minimum"
    assert kind(fitted(units > 0.003), route) == "not stationary"


def test_a_search_for_the_newton_step_that_runs_out_decides_nothing(rng):
    x = rng.normal(size=(200, 40)) @ (np.linalg.qr(rng.normal(size=(40, 40)))[0] * np.logspace(0, -4, 40)).T
    best = least_squares(x, rng.normal(size=(200, 1))).objective()
    values, vectors = np.linalg.eigh(2 * x.T @ x / 200)
    moved = best.network.weights[:-1] + 0.3 * vectors[:, 0] / np.sqrt(values[0]) + 1e-3 * vectors.sum(1)
    problem = problem_of([(moved[:, None], best.network.weights[-1:], "linear")], x, best.data.targets[0])
    assert kind(problem, "products", products=5) == "undecided"
    assert kind(problem, "products") == kind(problem) == "not stationary"


@pytest.mark.parametrize("route", ROUTES)
def test_the_condition_number_counts_a_raw_column(rng, route, only_lanczos):
    x = np.c_[1e7 * (1 + rng.normal(size=300) / 3), rng.normal(size=(300, 3))]
    problem = least_squares(x, rng.normal(size=(300, 1)))
    found = hesscli.spectrum(problem, route=route).curvature
    assert (found.verdict.kind, found.signs) == ("minimum", (0, 0, 5, True))
    assert found.condition == pytest.approx([np.linalg.cond(np.c_[x, np.ones(300)]) ** 2] * 2, rel=1e-3)
    assert hesscli.check(problem, max_condition=100).models[0].cause == "limit"


def test_a_negative_eigenvalue_is_counted_beside_one_of_1e14(rng):
    x = np.linalg.qr(rng.normal(size=(100, 2)))[0] * [1e8, 10]
    problem = problem_of(
        [([[1e-7, 0], [0, 0]], None, "linear"), ([[1], [0]], None, "linear")], x, x @ [[1e-7], [2]]
    )
    found = hesscli.exact(problem)
    assert found.curvature.signs.negative == 2
    assert found.eigenvalues[0] == pytest.approx(-4)
    assert hesscli.check(problem, min_eigenvalue=0).models[0].cause == "limit"


@pytest.mark.parametrize("route", ROUTES)
def test_a_negative_eigenvalue_is_counted_beside_raw_targets(rng, route, only_lanczos):
    x = np.linalg.qr(rng.normal(size=(100, 2)))[0] * 10
    layers = [([[1, 0], [0, 0]], None, "linear"), ([[1e7], [0]], None, "linear")]
    found = hesscli.spectrum(problem_of(layers, x, x @ [[1e7], [2]]), route=route).curvature
    assert found.signs.negative and found.smallest == pytest.approx((-4, -4), rel=1e-3)


def test_a_constant_in_the_loss_excuses_no_slope(rng):
    x = rng.normal(size=(300, 2))
    counts = rng.poisson(5000 * np.exp(x @ [[0.05], [0.05]]))
    layers = [(np.zeros((2, 1)), np.log([counts.mean()]), "exponential")]
    untrained = problem_of(layers, x, counts, "poisson")
    assert kind(untrained) == "not stationary"
    assert summary(newton(untrained.objective())).verdict.kind == "minimum"
    for final, loss, y in (
        ("softmax", "categorical_crossentropy", softmax(x / 50, axis=1)),
        ("sigmoid", "binary_crossentropy", expit(x / 50)),
    ):
        assert kind(problem_of([(np.zeros((2, 2)), None, final)], x, y, loss)) == "not stationary"


def test_on_a_kink_derivatives_decide_nothing(rng):
    x = rng.normal(size=(100, 1))
    layers = [(np.zeros((1, 3)), None, "relu"), (np.zeros((3, 1)), np.array([3 * x.mean()]), "linear")]
    verdict = hesscli.exact(penalised(layers, x, 3 * x, Penalty(l2=1e-3))).curvature.verdict
    assert verdict.kind == "undecided" and "kink" in verdict.sentence


def test_the_optimum_of_absolute_errors_is_not_said_to_slope(rng):
    x, y = rng.normal(size=(31, 2)), rng.normal(size=31)
    bounds = [(None, None)] * 2 + [(0, None)] * 62
    w = linprog(np.r_[0, 0, np.ones(62)], A_eq=np.c_[x, np.eye(31), -np.eye(31)], b_eq=y, bounds=bounds).x[:2]
    kinds = [kind(problem_of([(v[:, None], None, "linear")], x, y, "mae")) for v in (w.astype("f4"), 2 * w)]
    assert kinds == ["undecided", "not stationary"]


def test_the_lasso_has_a_minimum_with_weights_at_zero(rng):
    x = np.linalg.qr(rng.normal(size=(50, 3)))[0] * np.sqrt(50)
    y = x @ [[2], [0.1], [-1]]
    kinds = [
        kind(penalised([(np.array(w)[:, None], None, "linear")], x, y, Penalty(l1=0.5)))
        for w in ([1.75, 0, -0.75], [1.75, 0, 0])
    ]
    assert kinds == ["minimum", "not stationary"]


@pytest.mark.parametrize("route", ROUTES)
def test_only_symmetries_may_be_level_at_a_minimum(rng, route, only_lanczos):
    x, labels = rng.normal(size=(200, 5)), np.eye(3)[rng.integers(3, size=200)]
    for rows, expected in ((x, "minimum"), (np.c_[x, x[:, 0]], "flat")):
        layers = [(np.zeros((rows.shape[1], 3)), None, "softmax")]
        weights = newton(
            problem_of(layers, rows, labels, "categorical_crossentropy").objective()
        ).network.weights
        layers = [(weights.reshape(-1, 3), None, "softmax")]
        assert kind(problem_of(layers, rows, labels, "categorical_crossentropy"), route) == expected


def test_a_dead_network_is_named_first(rng, tmp_path):
    layers = [(np.ones((3, 8)), np.full(8, -50.0), "relu"), (np.ones((8, 1)), np.zeros(1), "linear")]
    path = saved(problem_of(layers, rng.normal(size=(20, 3)), np.ones((20, 1))), tmp_path / "dead.h5")
    for words in (["exact"], ["spectrum", "--route", "products"]):
        sentence = run_json(*words, path)["verdict_sentence"]
        assert sentence.startswith("Nearly every weight has no curvature") and "40 of 41" in sentence
    assert hesscli.exact(random_problem()).curvature.verdict.sentence.startswith("Not at a stationary point")


@pytest.mark.parametrize("weight", [1e30, 1e100, 1e150, 1e300])
@pytest.mark.parametrize("words", [["exact"], ["spectrum"], ["spectrum", "--route", "products"]])
def test_a_diverged_weight_is_reported_or_refused(rng, tmp_path, words, weight, only_lanczos):
    layers = [
        (rng.normal(size=(3, 4)), np.zeros(4), "tanh"),
        ([[weight], [1], [1], [1]], np.zeros(1), "linear"),
    ]
    path = saved(problem_of(layers, rng.normal(size=(30, 3)), rng.normal(size=(30, 1))), tmp_path / "m.h5")
    with warnings.catch_warnings(action="error"):
        result = run(*words, path)
    text = " ".join(result.stdout.replace("│", " ").split())
    assert ("Not at a stationary point" in text) if result.exit_code == 0 else result.exit_code == 2


def test_both_commands_blame_the_same_layer(tmp_path):
    def blame(problem):
        path = saved(problem, tmp_path / "m.h5")
        reports = [run_json("exact", path), run_json("spectrum", path, "--route", "products")]
        (found,) = {(report["sharpest_layer"], report["between_layers"]) for report in reports}
        return found, max(reports[0]["layers"], key=lambda layer: layer["largest"])["name"]

    for seed in range(4):
        (name, _), sharpest = blame(random_problem((4, 6, 6, 3), seed=seed))
        assert name == sharpest
    assert blame(even_saddle())[0] == (None, True)
    assert "lies between layers" in run("exact", tmp_path / "m.h5").stdout


def test_a_condition_number_that_measures_round_off_is_no_finding(tmp_path):
    x = np.linspace(-1, 1, 100)[:, None]
    layers = [
        (np.linspace(0.5, 2, 20)[None], np.linspace(-1, 1, 20), "tanh"),
        (np.ones((20, 1)), None, "linear"),
    ]
    path = saved(problem_of(layers, x, x), tmp_path / "m.h5")
    last = run_json("exact", path)["layers"][-1]
    assert last["rank"] < 20 and last["condition"] is None
    assert "worst in" not in run("exact", path).stdout


def in_units(family, point, seed, units):
    """A network of three input columns or channels. `units` rescales them, and their weights to match."""
    rng = np.random.default_rng(seed)
    hidden = ["tanh", "relu", "linear"][seed % 3] if point == "random" else "linear"
    x = rng.normal(size=(60, 3) if family == "dense" else (60, 4, 3)) + 0.5
    first = rng.normal(size=(3, 2) if family == "dense" else (2, 3, 2)) * (point != "saddle")
    last = rng.normal(size=(2 if family == "dense" else 6, 2)) * (point != "saddle")
    y = np.eye(2)[rng.integers(2, size=60)]

    def problem(first, last, units):
        loss, kernel = LossSpec("categorical_crossentropy"), first / units[:, None]
        if family == "dense":
            model = dense_stack([(kernel, None, hidden), (last, None, "softmax")], loss)
        else:
            layers = (
                Layer("conv", "Conv1D", {"activation": hidden, "use_bias": False}, {"kernel": kernel}),
                Layer("flat", "Flatten"),
            )
            model = preceded_by(dense_stack([(last, None, "softmax")], loss), (4, 3), *layers)
        return hesscli.load(model, data=(x * units, y))

    if point == "trained":
        objective = problem(first, last, np.ones(3)).objective()

        def loss(weights):
            found = evaluate(objective.at(weights))
            return found.loss, found.gradient

        weights = minimize(loss, objective.network.weights / 10, jac=True, method="BFGS", tol=1e-4).x
        first, last = weights[: first.size].reshape(first.shape), weights[first.size :].reshape(last.shape)
    return [problem(first, last, each) for each in (np.ones(3), units)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("point", ["random", "saddle", "trained"])
@pytest.mark.parametrize("family", ["dense", "convolutional"])
def test_rescaling_columns_changes_no_count_and_no_verdict(family, point, seed, monkeypatch):
    rng = np.random.default_rng([seed, 1])
    plain, rescaled = in_units(family, point, seed, rng.permutation([1e-4, 1e7, 10 ** rng.uniform(-4, 7)]))
    expected = hesscli.exact(plain).curvature
    assert (expected.verdict.kind == "not stationary") == (point == "random")
    for found in (hesscli.exact(rescaled), *(hesscli.spectrum(rescaled, route=route) for route in ROUTES)):
        assert (found.curvature.signs, found.curvature.verdict) == (expected.signs, expected.verdict)
    monkeypatch.setattr(planner, "NEGLIGIBLE_FLOPS", 0)  # Lanczos alone, whose counts are lower bounds
    searched = hesscli.spectrum(rescaled, route="products").curvature
    assert searched.verdict.kind == expected.verdict.kind
    assert bool(expected.signs.negative) <= searched.signs.negative <= expected.signs.negative
    assert searched.signs.positive <= expected.signs.positive


def test_curvature_lost_in_round_off_passes_no_limit_on_the_condition(rng):
    hour = 1.7e9 + 3600 * rng.random((200, 1))
    timestamps = problem_of([([[0.0]], np.zeros(1), "linear")], hour, rng.normal(size=(200, 1)))
    x, first, last = rng.normal(size=(200, 3)), rng.normal(size=(3, 2)), np.array([[1e8], [-2e8]])
    prices = problem_of([(first, None, "tanh"), (last, np.zeros(1), "linear")], x, np.tanh(x @ first) @ last)
    assert hesscli.exact(timestamps).curvature.condition.high == np.inf  # both are definite
    assert hesscli.exact(prices).curvature.condition.low > 1e15
    causes = [hesscli.check(problem, max_condition=1e6).models[0].cause for problem in (timestamps, prices)]
    assert causes == ["unestablished", "limit"]
