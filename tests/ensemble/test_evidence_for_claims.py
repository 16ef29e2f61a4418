"""What `posterior` and `approx` say holds beside collinear inputs, raw columns and diverged weights."""

import numpy as np
import pytest

import hesscli
from hesscli.analysis import approximations, planner
from tests.commands import run, run_json
from tests.ensemble.problems import closed_form
from tests.spectrum.problems import problem_of, saved


def collinear(seed, scales=1.0):
    """The first two weights have a marginal deviation near 0.9, and a mean-field one of 0.017."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(300, 3))
    x[:, 1] = x[:, 0] + 0.02 * x[:, 1]
    y = x.sum(1, keepdims=True) + 0.3 * rng.normal(size=(300, 1))
    w = np.linalg.lstsq(np.c_[x, np.ones(300)], y)[0]
    return problem_of([(w[:3] / np.reshape(scales, (-1, 1)), w[3], "linear")], x * scales, y)


def rescaled(problem, scales):
    """The same function of columns in other units."""
    layers = [(*layer.weights.values(), layer.options["activation"]) for layer in problem.model.layers]
    layers[0] = (layers[0][0] / scales[:, None], *layers[0][1:])
    return problem_of(layers, problem.data.inputs[0] * scales, problem.data.targets[0])


def noisy_regression(seed):
    rng = np.random.default_rng(seed)
    layers = [
        (rng.normal(size=(3, 4)) / 2, rng.normal(size=4), "tanh"),
        (rng.normal(size=(4, 1)), np.ones(1), "linear"),
    ]
    return problem_of(layers, rng.normal(size=(30, 3)), rng.normal(size=(30, 1)))


@pytest.mark.parametrize("scales", [1.0, [1e7, 1e7, 1], [1, 1, 1e-4]])
@pytest.mark.parametrize("seed", range(3))
def test_collinear_weights_are_not_well_determined(seed, scales):
    ensemble = hesscli.posterior(collinear(seed, np.array(scales))).ensemble
    assert ensemble.conditionally_determined[:3].all()
    assert ensemble.well_determined[:3].tolist() == [False, False, True]


@pytest.mark.parametrize("words", [["--no-laplace"], ["--sweeps", 3]])
def test_without_marginal_variances_or_a_finished_run_no_weight_is_called_well_determined(words, tmp_path):
    path = saved(collinear(0), tmp_path / "model.h5")
    assert run_json("posterior", path, *words)["ensemble"]["well_determined"] is None
    assert "Undecided how many" in run("posterior", path, *words).stdout


def test_a_raw_column_hides_no_effective_weight():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 4))
    y = x.sum(1, keepdims=True) + 0.1 * rng.normal(size=(200, 1))
    scales = np.array([1, 1e7, 1, 1])
    w = closed_form(x, y).mean
    problem = problem_of([((w[:4] / scales)[:, None], w[4:], "linear")], x * scales, y)
    found = hesscli.posterior(problem).laplace.exact
    design = np.c_[x, np.ones(200)]
    prior = found.alpha / np.r_[scales, 1] ** 2  # of the weights of x itself
    variance = np.diag(np.linalg.inv(found.beta * design.T @ design + np.diag(prior)))
    assert found.beta == pytest.approx((200 - found.effective_weights) / np.sum((design @ w - y.T) ** 2))
    assert found.effective_weights == pytest.approx(5 - prior @ variance)
    assert found.variance * np.r_[scales, 1] ** 2 == pytest.approx(variance)


def test_round_off_between_equal_raw_columns_does_not_stand_in_for_the_prior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))[:, [0, 0, 1]] * [1e9, 3e9, 1]
    problem = problem_of([([[1e-9], [0], [1]], None, "linear")], x, rng.normal(size=(200, 1)))
    assert "round-off" in hesscli.posterior(problem, alpha=1, beta=1).laplace.undefined


@pytest.mark.parametrize("seed", range(3))
def test_a_raw_column_hides_no_negative_eigenvalue(seed):
    problem = noisy_regression(seed)
    plain, raw = (
        hesscli.posterior(one, sweeps=1).laplace
        for one in (problem, rescaled(problem, np.array([1e7, 1, 1])))
    )
    assert raw.negative == plain.negative > 0


@pytest.mark.parametrize("affordable", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_the_columns_units_change_no_error_or_rank(seed, affordable, monkeypatch):
    monkeypatch.setattr(planner, "fits_in_memory", lambda _: affordable)
    problem = noisy_regression(seed)
    one, other = (hesscli.approx(rescaled(problem, np.array(s))) for s in ([1e7, 1, 1], [1, 1e-4, 50]))
    for name, error in one.errors.items():
        assert error.value == pytest.approx(other.errors[name].value, abs=1e-9)
    if affordable:
        assert one.matrices.alpha == pytest.approx(other.matrices.alpha)
        assert one.surgeon.saliencies == pytest.approx(other.surgeon.saliencies)


def test_an_estimate_whose_error_bar_spans_the_limit_is_not_called_close(monkeypatch, tmp_path):
    errors = {
        "outer_product": approximations.RelativeError(0.09, 0.03),
        "diagonal": approximations.RelativeError(0.8, 0.1),
    }
    monkeypatch.setattr(planner, "fits_in_memory", lambda _: False)
    monkeypatch.setattr(approximations, "_probed_errors", lambda *_: errors)
    assert "Undecided" in run("approx", saved(noisy_regression(0), tmp_path / "model.h5")).stdout


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("command", ["approx", "posterior"])
@pytest.mark.parametrize("weight", [1e30, 1e100, 1e150, 1e300])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_diverged_weight_gets_a_report_or_one_line(command, weight, layer, tmp_path):
    problem = noisy_regression(0)
    problem.model.layers[layer].weights["kernel"][0, 0] = weight
    result = run(command, saved(problem, tmp_path / "model.h5"))
    assert (result.exit_code, result.stderr.count("\n")) == ((0, 0) if weight == 1e30 else (2, 1))
