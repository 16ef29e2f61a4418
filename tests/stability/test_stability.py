"""The ceiling, the safe rate and the verdict, against what is known of a quadratic loss."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.engine.updates import Updates
from hesscli.network.optimizer import MOMENTUM, SECOND_MOMENT, Optimizer, ParameterGroup, UpdateRule
from hesscli.network.records import LossSpec, dense_stack
from tests.commands import run, run_json
from tests.spectrum.problems import even_saddle, least_squares, random_problem
from tests.stability.saved_runs import loaded

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 3)) * [1, 2, 3], RNG.normal(size=(40, 1))
DESIGN = np.c_[X, np.ones(40)]
HESSIAN = 2 * DESIGN.T @ DESIGN / 40
TOP = np.linalg.eigvalsh(HESSIAN)[-1]
REFERENCE = Path(__file__).parents[1] / "fixtures/reference"


def trained_by(problem, *rules):
    """The problem with an optimiser long under way, and a rule for each of the kernel and the bias."""
    groups = []
    for rule, tensor in zip(rules * 2, problem.layout.tensors, strict=False):
        moments = {
            MOMENTUM: np.zeros(tensor.shape),
            SECOND_MOMENT: np.linspace(1, 4, tensor.size).reshape(tensor.shape),
        }
        groups.append(
            ParameterGroup(rule, (tensor.label,), 10**9, {slot: (moments[slot],) for slot in rule.slots})
        )
    return replace(
        problem, model=replace(problem.model, optimizer=Optimizer(rules[0].family, groups=tuple(groups)))
    )


@pytest.mark.parametrize(
    "rules",
    [
        [UpdateRule("SGD", "keras", 0.1)],
        [UpdateRule("SGD", "keras", 0.1, 0.9)],
        [UpdateRule("SGD", "keras", 0.1, 0.9, nesterov=True)],
        [UpdateRule("SGD", "torch", 0.1, 0.5, dampening=0.4, coupled_decay=3.0)],
        [UpdateRule("SGD", "torch", 0.1, 0.9), UpdateRule("SGD", "torch", 0.9, 0.2)],
        [UpdateRule("RMSprop", "torch", 0.1, 0.5, 1 - 1e-7, 1e-8)],
        [
            UpdateRule("Adam", "keras", 0.1, 0.8, 1 - 1e-7, 1e-8),
            UpdateRule("Adam", "keras", 0.03, 0.1, 1 - 1e-7, 1e-8),
        ],
    ],
)
def test_steps_on_a_quadratic_shrink_just_below_the_ceiling_and_grow_just_above(rules):
    problem = trained_by(least_squares(X, Y), *rules)
    limit, sizes = hesscli.stability(problem).rate_limit, []
    for factor in (0.98, 1.02):
        offset, updates = np.full(4, 1e-9), Updates(problem.model.optimizer.groups, problem.layout)
        for _ in range(500):
            updates.step(offset, HESSIAN @ offset + rules[0].coupled_decay * offset, factor * limit)
            if np.abs(offset).max() > 1e-6:  # before the second moment feels it
                break
        sizes.append(np.abs(offset).max())
    assert sizes[0] < 1e-9 and sizes[1] > 1e-6


def test_the_preconditioned_sharpness_and_its_layers(runs):
    problem = loaded(runs / "keras-3.16/rmsprop.keras")
    exact, (group,) = hesscli.exact(problem), problem.model.optimizer.groups
    squares = 0.9 * np.concatenate([v.ravel() for v in group.state[SECOND_MOMENT]]) + 0.1 * exact.gradient**2
    scales = (squares + 1e-3) ** -0.25
    values, vectors = np.linalg.eigh(exact.hessian * np.outer(scales, scales))
    result = hesscli.stability(problem)
    assert (result.preconditioned_sharpness, result.rate_limit) == pytest.approx((values[-1], 2 / values[-1]))
    shares = {layer.name: layer.share for layer in result.layers}
    assert shares[problem.layout.tensors[0].layer] == pytest.approx(np.sum(vectors[:12, -1] ** 2))


@pytest.mark.parametrize(("share", "verdict"), [(0.2, "safe"), (0.9, "marginal"), (1.5, "too high")])
def test_full_batches_spike_just_past_the_ceiling(share, verdict):
    problem = least_squares(X, Y)
    problem = trained_by(problem.at(problem.weights + 0.05), UpdateRule("SGD", "keras", share * 2 / TOP))
    result = hesscli.stability(problem, batch_size=40)
    assert result.verdict == verdict and result.rate_limit == pytest.approx(2 / TOP)
    sentence = result.to_dict()["verdict_sentence"]
    assert "batches of 40 rows" in sentence and ("lower" in sentence.lower()) == (verdict != "safe")
    assert 2 / 3 < result.simulation.highest_rate / result.rate_limit < 1.05
    assert result.safe_rate == result.simulation.highest_rate / 2
    assert all(
        run.spiked == (run.rate > result.simulation.highest_rate)
        for run in result.simulation.runs
        if run.rate != result.simulation.own.rate
    )
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_small_batches_need_a_lower_rate_and_the_safe_one_is_judged_safe():
    problem = trained_by(least_squares(X, Y), UpdateRule("SGD", "keras", 1e-4, 0.9))
    small, whole = (hesscli.stability(problem, batch_size=size) for size in (1, 40))
    assert small.rate_limit == whole.rate_limit > whole.safe_rate > 10 * small.safe_rate
    assert hesscli.stability(problem, batch_size=1, learning_rate=small.safe_rate).verdict == "safe"


def test_the_rate_of_a_schedule_that_has_ended_gets_no_verdict():
    result = hesscli.stability(trained_by(least_squares(X, Y), UpdateRule("SGD", "keras", 0.0)))
    assert result.verdict is None and result.safe_rate and "is 0" in result.to_dict()["verdict_sentence"]


def test_a_summed_loss_is_summed_over_a_batch():
    mean, summed = (
        hesscli.stability(least_squares(X, Y, reduction=name), optimizer="sgd", batch_size=8)
        for name in ("mean", "sum")
    )
    assert summed.rate_limit == pytest.approx(mean.rate_limit / 8)
    assert mean.verdict is mean.learning_rate is None and "is a safe rate" in repr(mean)


def test_a_spike_is_measured_from_the_floor_of_the_loss():
    """The cosine loss is near -1, where doubling it would mean nothing."""
    model = dense_stack([(np.eye(3) + 0.05, None, "linear")], LossSpec("cosine_similarity"))
    result = hesscli.stability(model, data=(X, X), optimizer="sgd", learning_rate=0.1)
    assert result.simulation.spike_level == pytest.approx(2 * result.setting.loss + 1)
    assert result.verdict == "safe"


def test_no_rate_is_recommended_where_none_can_double_the_loss():
    result = hesscli.stability(even_saddle(), optimizer="adam", learning_rate=1)
    assert (result.safe_rate, result.verdict) == (None, "undecided")


def test_a_loss_that_curves_up_nowhere_has_no_ceiling():
    result = hesscli.stability(least_squares(X, Y, loss="mae"), optimizer="sgd", learning_rate=1e-3)
    assert (
        result.rate_limit is None and result.verdict == "safe" and "curves up in no direction" in str(result)
    )


def test_float32_and_a_sample_of_the_rows_find_the_same_rate(monkeypatch):
    problem = random_problem(rows=600)
    expected = hesscli.stability(problem, optimizer="adam")
    monkeypatch.setattr(
        planner, "simulation_plan", lambda x, _: planner.SimulationPlan(len(x.data) // 3, 10, True)
    )
    result = hesscli.stability(problem, optimizer="adam")
    assert (expected.simulation.precision, result.simulation.precision) == ("float64", "float32")
    assert 1 / 1.5 <= result.safe_rate / expected.safe_rate <= 1.5 and "estimates from 200 rows" in " ".join(
        str(result).split()
    )

    # Float32 cannot tell the loss of a perfect fit from twice that.
    perfect = hesscli.stability(least_squares(X, X @ [[1.1], [2.3], [-0.7]], np.float32), optimizer="sgd")
    assert perfect.simulation.precision == "float64" and perfect.safe_rate


def test_a_spike_without_batch_statistics_decides_nothing():
    folder = REFERENCE / "dense-batchnorm-k2"
    found = run_json(
        "stability",
        folder / "model.h5",
        "--data",
        folder / "data.npz",
        "--optimizer",
        "sgd",
        "--learning-rate",
        100,
    )
    assert found["not_simulated"]["batch_statistics"] and found["verdict"] == "undecided"
    assert "without batch statistics" in found["verdict_sentence"]


@pytest.mark.parametrize(("bias", "verdict"), [(0.0, "safe"), (-100.0, "undecided")])
def test_a_model_whose_units_have_died_is_not_told_that_its_rate_is_safe(bias, verdict):
    layers = [(np.eye(3), np.full(3, bias), "relu"), (np.full((3, 1), 0.1), np.ones(1), "linear")]
    problem = hesscli.load(dense_stack(layers, LossSpec("mse")), data=(X, Y))
    result = hesscli.stability(trained_by(problem, *[UpdateRule("SGD", "keras", 1e-3)] * 2))
    assert result.verdict == verdict and ("collapsed" in repr(result)) == result.collapsed == bool(bias)


def test_checkpoints_give_a_row_each(runs):
    folder = runs / "keras-3.16"
    paths, flags = [folder / "untrained.keras", folder / "adamw.keras"], ("--data", folder / "data.npz")
    found = run_json("stability", *paths, *flags)
    assert [(row["optimizer"], row["steps"]) for row in found["checkpoints"]] == [("Adam", 0), ("AdamW", 4)]
    assert found["checkpoints"][0]["rate_limit"] == run_json("stability", paths[0], *flags)["rate_limit"]
    assert "edge of stability" in run("stability", *paths, *flags).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "holds no optimiser"),
        ({"optimizer": "lion"}, "not 'lion'"),
        ({"optimizer": "sgd", "momentum": 1}, "below 1"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(hesscli.InputError, match=message):
        hesscli.stability(random_problem(), **options)
