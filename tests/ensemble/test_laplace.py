"""The Laplace approximation, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.analysis import covariance
from hesscli.network.records import Call, Input, LossSpec, Model, Output, Penalty, Ref, dense_stack
from tests.commands import run, run_json
from tests.ensemble import problems
from tests.ensemble.acceptance import saved
from tests.ensemble.problems import ALPHA, BETA, closed_form
from tests.networks import relative_error


def linear_model(weights, outputs, loss="mse", activation="linear"):
    matrix = weights.reshape(-1, outputs)
    return dense_stack([(matrix[:-1], matrix[-1], activation)], LossSpec(loss))


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


@pytest.mark.parametrize("loss", [{}, {"loss": "sse"}, {"reduction": "sum"}])
@pytest.mark.parametrize("small", [1200, 0])
def test_a_linear_model_with_two_outputs_however_its_loss_is_reduced(loss, small, monkeypatch):
    monkeypatch.setattr(covariance, "_SMALL", small)
    _, x, y, _ = problems.linear(0, 0.5, outputs=2)
    exact, new = closed_form(x, y), np.random.default_rng(1).normal(size=(4, 5))
    model = linear_model(exact.mean, 2)
    result = hesscli.posterior(model, data=(x, y), alpha=ALPHA, beta=BETA, predict=new, **loss)
    found, bars = result.laplace.exact, result.new_rows.error_bars[0]
    assert found.log_evidence == pytest.approx(exact.log_evidence, abs=1e-8)
    assert found.effective_weights == pytest.approx(12 - ALPHA * np.trace(exact.covariance))
    assert relative_error(found.variance, np.diag(exact.covariance)) < 1e-10
    assert found.gradient_norm < 1e-8
    variance = np.einsum("ni,ij,nj->n", with_ones(new), exact.covariance[::2, ::2], with_ones(new))
    assert bars.mean == pytest.approx(with_ones(new) @ exact.mean.reshape(6, 2))
    assert bars.std[:, 1] == pytest.approx(np.sqrt(variance + 1 / BETA))


def test_a_stored_penalty_gives_way_to_the_prior():
    _, x, y, _ = problems.linear(0)
    exact = closed_form(x, y)
    model = linear_model(exact.mean, 1)
    layer = replace(model.layers[0], penalties={"kernel": Penalty(0.1, 0.5)}, activity_penalty=Penalty(l2=1))
    result = hesscli.posterior(replace(model, layers=(layer,)), data=(x, y), alpha=ALPHA, beta=BETA)
    assert result.laplace.exact.log_evidence == pytest.approx(exact.log_evidence, abs=1e-8)
    assert result.ensemble.ratios == pytest.approx(1)


def test_away_from_the_minimum_the_newton_gain_is_what_the_evidence_lacks():
    model, x, y, _ = problems.linear(0)
    found = hesscli.posterior(model, data=(x, y), alpha=ALPHA, beta=BETA).laplace.exact
    assert found.newton_gain > 100
    assert found.log_evidence + found.newton_gain == pytest.approx(closed_form(x, y).log_evidence)


@pytest.mark.parametrize("given", [{}, {"alpha": 3.0}, {"beta": 20.0}])
def test_learned_precisions_are_mackays_fixed_point(given):
    _, x, y, _ = problems.linear(2, outputs=2)
    w = closed_form(x, y).mean
    found = hesscli.posterior(linear_model(w, 2), data=(x, y), **given).laplace.exact
    squares = np.sum((with_ones(x) @ w.reshape(6, 2) - y) ** 2)
    assert found.alpha == pytest.approx(given.get("alpha", found.effective_weights / (w @ w)))
    assert found.beta == pytest.approx(given.get("beta", (y.size - found.effective_weights) / squares))


def test_logistic_outputs_are_summed_over_rows_and_labels():
    rng = np.random.default_rng(0)
    x, y, w = rng.normal(size=(40, 3)), rng.integers(2, size=(40, 2)), rng.normal(size=8)
    model = linear_model(w, 2, "binary_crossentropy", "sigmoid")
    result = hesscli.posterior(model, data=(x, y), alpha=2.0)
    design = with_ones(x)
    p = 1 / (1 + np.exp(-design @ w.reshape(4, 2)))
    blocks = [2 * np.eye(4) + design.T * (q * (1 - q)) @ design for q in p.T]
    log_volume = sum(np.linalg.slogdet(block / 2)[1] for block in blocks) / 2
    expected = np.log(np.where(y, p, 1 - p)).sum() - w @ w - log_volume
    assert result.laplace.exact.log_evidence == pytest.approx(expected)
    assert result.variance[::2] == pytest.approx(np.diag(np.linalg.inv(blocks[0])))
    assert result.noise_std is None
    assert "binary_crossentropy" in result.why_no_ensemble


def test_two_heads_have_the_evidence_of_two_models():
    (_, x, y, _), layers = problems.linear(3), []
    targets = {"a": y, "b": y[::-1]}
    for name, target in targets.items():
        layers.append(replace(linear_model(closed_form(x, target).mean, 1).layers[0], name=name))
    model = Model(
        (Input("x", (5,)),),
        tuple(layers),
        tuple(Call(name, name, (Ref("x"),)) for name in targets),
        tuple(Output(name, Ref(name), LossSpec("mse", weight=0.3)) for name in targets),
    )
    result = hesscli.posterior(model, data={"x": x, **targets}, alpha=ALPHA, beta=BETA)
    expected = sum(closed_form(x, target).log_evidence for target in targets.values())
    assert result.laplace.exact.log_evidence == pytest.approx(expected)
    assert result.noise_std == pytest.approx(BETA**-0.5)
    assert "2 output layers" in result.why_no_ensemble


@pytest.fixture
def saddle(tmp_path):
    """f = a b x at a = b = 0, with x = y = 1 four times: the Hessian's eigenvalues are -4 and 4."""
    model = dense_stack([(np.zeros((1, 1)), None, "linear")] * 2, LossSpec("mse"))
    return saved(problems.Regression(model, np.ones((4, 1)), np.ones((4, 1)), None), tmp_path)


def test_a_negative_eigenvalue_that_the_prior_outweighs_is_counted_and_kept(saddle):
    found = run_json("posterior", saddle, "--alpha", 5, "--beta", 1)["laplace"]
    assert (found["negative_eigenvalues"], found["smallest_eigenvalue"]) == (1, pytest.approx(-4))
    assert found["effective_weights"] == pytest.approx(-4 / 1 + 4 / 9)
    assert found["log_evidence"] == pytest.approx(-2 - 2 * np.log(2 * np.pi) + np.log(5) - np.log(9) / 2)


def test_one_that_outweighs_the_prior_leaves_the_evidence_undefined(saddle):
    found = run_json("posterior", saddle, "--alpha", 3, "--beta", 1)["laplace"]
    assert (found["log_evidence"], found["effective_weights"], found["negative_eigenvalues"]) == (
        None,
        None,
        1,
    )
    assert "alpha must exceed 4" in found["undefined"]
    assert found["gauss_newton"]["variance"] == pytest.approx([1 / 3, 1 / 3])
    assert "undefined" in run("posterior", saddle, "--alpha", 3, "--beta", 1).stdout


def test_zero_weights_have_no_best_alpha(saddle):
    found = run_json("posterior", saddle)["laplace"]
    assert (found["log_evidence"], found["gauss_newton"]) == (None, None)
    assert "no maximum" in found["undefined"]


def test_without_a_peak_alpha_is_the_weight_decay_that_was_trained_with():
    model, x, y, _ = problems.sine(0)
    found = hesscli.posterior(model, data=(x, y)).laplace.exact
    assert found.alpha_source == "stationary"
    assert found.alpha / found.beta == pytest.approx(0.01, rel=0.02)
    assert found.newton_gain < 0.01
