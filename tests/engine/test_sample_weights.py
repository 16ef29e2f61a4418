"""A row with the weight k is that row k times, in every command. Keras's own numbers are in tests/layers."""

from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.engine.differences.directions import count_crossings
from hesscli.engine.evaluation import evaluate, loss_floor
from hesscli.gate.plan import _middle
from hesscli.network.records import LossSpec, dense_stack
from tests.networks import dense_objective, relative_error

COUNTS = np.array([0, 3, 1, 0, 2, 1, 4, 1, 0, 2, 1, 1])


def problem_of(x, y, loss, weights=None, hidden="tanh", reduction="mean_with_sample_weight"):
    rng = np.random.default_rng(1)
    layers = [
        (rng.normal(size=(2, 3)), np.zeros(3), hidden),
        (rng.normal(size=(3, 2)), rng.normal(size=2), "linear"),
    ]
    data = (x, y) if weights is None else (x, y, weights)
    return hesscli.load(dense_stack(layers, LossSpec(loss, reduction=reduction)), data=data)


def weighted_and_repeated(loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 2)) * [1, 30]
    y = rng.normal(size=(12, 2)) if loss == "mse" else rng.integers(2, size=12)
    x[COUNTS == 0] *= 1e6
    return problem_of(x, y, loss, COUNTS), problem_of(x.repeat(COUNTS, 0), y.repeat(COUNTS, 0), loss)


@pytest.mark.parametrize("loss", ["mse", "sparse_categorical_crossentropy"])
def test_matrices_scales_and_accuracy(loss):
    weighted, repeated = weighted_and_repeated(loss)
    found, expected = hesscli.exact(weighted), hesscli.exact(repeated)
    assert relative_error(found.hessian, expected.hessian) < 1e-13
    assert found.setting.loss == pytest.approx(expected.setting.loss, rel=1e-13)
    assert found.setting.weighted_accuracy == pytest.approx(expected.setting.accuracy)
    np.testing.assert_allclose(weighted.objective().scales, repeated.objective().scales, rtol=1e-12)
    found, expected = hesscli.approx(weighted, alpha=0.1), hesscli.approx(repeated, alpha=0.1)
    assert relative_error(found.diagonal, expected.diagonal) < 1e-13
    assert relative_error(found.matrices.inverse, expected.matrices.inverse) < 1e-9


def test_the_plain_accuracy_takes_no_account_of_the_weights():
    weighted, _ = weighted_and_repeated("sparse_categorical_crossentropy")
    plain = replace(weighted, data=replace(weighted.data, sample_weights={}))
    setting = hesscli.info(weighted).setting
    assert setting.accuracy == hesscli.info(plain).setting.accuracy != setting.weighted_accuracy


def test_both_posteriors():
    found, expected = (hesscli.posterior(p, alpha=2, sweeps=60) for p in weighted_and_repeated("mse"))
    np.testing.assert_allclose(found.variance, expected.variance, rtol=1e-3)
    assert found.noise_std == pytest.approx(expected.noise_std, rel=1e-4)
    assert found.costs[-1] == pytest.approx(expected.costs[-1], rel=1e-6)
    assert found.laplace.gaussian.log_evidence == pytest.approx(expected.laplace.gaussian.log_evidence)
    assert len(found.own_rows.error_bars[0].mean) == np.count_nonzero(COUNTS)
    assert found.sample_weight_caution is None


def test_the_posterior_cautions_against_weights_that_sum_to_one():
    weighted, _ = weighted_and_repeated("mse")
    shares = replace(weighted, data=replace(weighted.data, sample_weights={0: COUNTS / COUNTS.sum()}))
    assert any("average 0.111" in text for text in hesscli.posterior(shares, sweeps=1).cautions)


def test_the_floor_is_weighted():
    y = np.random.default_rng(0).dirichlet([1, 1], 12)
    problem = problem_of(np.ones((12, 2)), y, "categorical_crossentropy", COUNTS, reduction="sum")
    assert loss_floor(problem.objective()) == pytest.approx(-COUNTS @ (y * np.log(y)).sum(1))


def test_a_row_without_weight_rests_on_no_kink():
    x = np.random.default_rng(0).normal(size=(12, 2)) * (COUNTS > 0)[:, None]
    nudges = np.outer([1e-9, -1e-9], np.ones(17))
    weighted, plain = (problem_of(x, x, "mse", u, "relu").objective() for u in (COUNTS, None))
    assert (count_crossings(weighted, nudges), count_crossings(plain, nudges)) == (0, 9)


def test_the_gate_samples_rows_that_have_weight_and_names_a_matrix_that_ignores_them():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(4000, 2)), np.isin(np.arange(4000), [7, 3000])
    weighted = problem_of(x, np.sin(x), "mse", weights)
    (found,) = hesscli.check(weighted, budget=3e8).to_dict()["models"]
    assert found["coverage"]["rows"] < 400 and len(found["blocks"]["confirmed"]) == 10
    against = hesscli.exact(problem_of(x, np.sin(x), "mse")).hessian
    assert hesscli.check(weighted, against=against).to_dict()["models"][0]["cause"] == "sample-weights"


def test_the_gate_crops_weights_by_step_and_keeps_those_by_row():
    by_step = np.arange(16).reshape(2, 8)
    np.testing.assert_array_equal(_middle(by_step, (8, 3), (4, 3)), by_step[:, 2:6])
    assert _middle(np.ones(2), (8, 3), (4, 3)).shape == (2,)
    assert _middle(np.ones((2, 1)), (8, 3), (4, 3)).shape == (2, 1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "mean_with_sample_weight"])
def test_weights_that_are_all_zero_give_no_loss(reduction):
    objective = dense_objective([3, 2], rows=5)
    data = replace(objective.data, sample_weights={0: np.zeros(5)})
    evaluation = evaluate(replace(objective, data=data, losses=(LossSpec("mse", reduction=reduction),)))
    assert evaluation.loss == evaluation.gradient_norm == 0
