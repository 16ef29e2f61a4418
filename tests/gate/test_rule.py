"""The verdict on the exact Hessian: no false alarm, and no fault let through."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.engine.exact import exact_hessian
from hesscli.gate import plan, verdict
from hesscli.gate.blocks import BlockStatus
from hesscli.gate.steps import StepSweep, spot_check
from hesscli.network import activations, losses
from hesscli.network.ops.base import Bilinear
from hesscli.network.ops.softmax import Softmax
from hesscli.network.records import Layer, LossSpec, dense_stack
from tests.gate.hard_networks import (
    findings_for,
    hard_objective,
    planted_engine_errors,
    planted_errors,
    treacherous_objectives,
)
from tests.loaders.saved_by_keras import REFERENCE
from tests.networks import dense_objective, objective_of
from tests.small_models import preceded_by, stack

# Each of these once misled a simpler rule: by round-off, a second plateau, or terms that cancel exactly.
TREACHEROUS = treacherous_objectives()
MOSTLY_HIDDEN = "far flank of log cosh"  # round-off hides 21 of its 36 blocks


def reference(name, **options):
    case = next(case for case in REFERENCE if case.name == name)
    return hesscli.load(next(case.glob("model.*")), data=case / "data.npz", **options)


@pytest.mark.parametrize("seed", range(12))
def test_no_false_alarm_on_hard_networks(seed):
    assert findings_for(hard_objective(seed)).failure is None


@pytest.mark.parametrize("name", TREACHEROUS)
def test_no_false_alarm_on_treacherous_networks(name):
    failure = findings_for(TREACHEROUS[name]).failure
    assert (failure and failure.cause) == ("inconclusive" if name == MOSTLY_HIDDEN else None)


def test_saturation_throughout_is_inconclusive_and_not_wrong():
    layers = [(np.array([[400.0, -400.0]]), np.zeros(2), "softmax")]
    model = dense_stack(layers, LossSpec("sparse_categorical_crossentropy"))
    findings = findings_for(objective_of(model, [np.array([[0.05], [0.06]])], [np.array([1, 1])]), budget=1e6)
    assert not findings.blocks.is_wrong
    assert findings.failure.cause == "inconclusive"


@pytest.mark.parametrize("plant", [planted_errors, planted_engine_errors])
def test_planted_errors_are_located_or_listed(plant):
    fates = Counter(fate for seed in range(8) for fate in plant(hard_objective(seed)))
    assert set(fates) <= {"located", "unresolved"}
    assert fates["located"] >= 0.9 * fates.total()


@pytest.mark.parametrize("name", ["dense-iris-k3", "dense-batchnorm-k2", "dense-relu-k3"])
def test_planted_errors_are_always_located_on_trained_models(name):
    assert set(planted_errors(reference(name, rows=40).objective())) == {"located"}


def test_the_small_blocks_of_a_deep_model_are_judged_in_float32_too():
    objective = reference("dense-activations-k2").objective()
    assert set(planted_errors(objective, np.float32, first=16)) == {"located"}


def corrupted(rule):
    return lambda *arguments: None if (found := rule(*arguments)) is None else 1.001 * found


@pytest.mark.parametrize("method", ["gradient", "four-pass"])
@pytest.mark.parametrize("most_weights", [1000, 0], ids=["matrix", "products"])
def test_a_corrupt_second_derivative_of_tanh_fails(monkeypatch, method, most_weights):
    monkeypatch.setattr(plan, "MAX_WEIGHTS", most_weights)
    tanh = activations.ACTIVATIONS["tanh"]
    monkeypatch.setitem(
        activations.ACTIVATIONS, "tanh", replace(tanh, second_derivative=corrupted(tanh.second_derivative))
    )
    findings = findings_for(dense_objective([12, 20, 2]), method=(method,), budget=1e9)
    assert findings.forms_exact == bool(most_weights)
    assert findings.failure.cause == "fault"
    assert set(findings.worst_block) <= {0, 1}


@pytest.mark.parametrize(("op", "name"), [(Softmax, "sequence-attention-k3"), (Bilinear, "sequence-lstm-k3")])
def test_a_corrupt_curvature_rule_fails(monkeypatch, op, name):
    monkeypatch.setattr(op, "curvature", corrupted(op.curvature))
    assert hesscli.check(reference(name, rows=3), budget=5e9).models[0].cause == "fault"


def test_four_pass_alone_sees_a_gradient_and_a_matrix_that_are_wrong_together(monkeypatch):
    mse = losses.WITHOUT_OPTIONS["mse"]
    scaled = replace(
        mse, derivative=corrupted(mse.derivative), second_derivative=corrupted(mse.second_derivative)
    )
    monkeypatch.setitem(losses.WITHOUT_OPTIONS, "mse", scaled)
    outcomes = findings_for(dense_objective([3, 4, 2])).outcomes
    assert {outcome.test: outcome.cause for outcome in outcomes} == {"four-pass": "fault", "gradient": None}


def test_the_formed_matrix_is_what_is_tested_down_to_one_entry(monkeypatch):
    def slightly_wrong(objective):
        matrix = exact_hessian(objective)
        matrix[7, 50] += 1.5e-5 * np.abs(matrix[:240, :240]).max()
        return matrix

    monkeypatch.setattr(verdict, "exact_hessian", slightly_wrong)
    findings = findings_for(dense_objective([12, 20, 2], rows=5), method=("gradient",), full=True)
    assert (findings.failure.cause, findings.worst_entry) == ("fault", (7, 50))


def test_a_right_user_is_not_blamed_for_a_fault_of_ours(monkeypatch):
    objective = dense_objective([3, 4, 2])
    monkeypatch.setattr(verdict, "exact_hessian", corrupted(exact_hessian))
    assert findings_for(objective, exact_hessian(objective)).failure.test == "gradient"


def test_directions_across_tensors_still_catch_a_fault(monkeypatch):
    objective = dense_objective([3] * 13, rows=50)
    findings = findings_for(objective, budget=5e8)
    assert findings.failure.cause == "inconclusive"
    assert findings.plan.rows < 50
    assert findings.plan.groups < 24
    tanh = activations.ACTIVATIONS["tanh"]
    monkeypatch.setitem(
        activations.ACTIVATIONS, "tanh", replace(tanh, second_derivative=corrupted(tanh.second_derivative))
    )
    assert findings_for(dense_objective([3] * 13, rows=50), budget=5e8).failure.cause == "fault"


def test_a_row_past_the_budget_is_cropped():
    rng = np.random.default_rng(0)
    convolution = Layer(
        "conv", "Conv1D", {"activation": "tanh"}, {"kernel": rng.normal(size=(3, 2, 4)), "bias": np.ones(4)}
    )
    model = preceded_by(stack(loss="sparse_categorical_crossentropy"), (4000, 2), convolution)
    data = rng.normal(size=(2, 4000, 2)), rng.integers(3, size=(2, 3998))
    (found,) = hesscli.check(model, data=data, budget=5e8).models
    assert found.passed
    assert found.findings.cropped_to[0][0] < 500


def test_a_last_digit_of_round_off_leaves_a_zero_block_zero():
    steps = np.array([1e-4, 1e-5, 1e-6])

    @np.errstate(all="ignore")  # as in the gate, where a zero block divides
    def status(*changes):
        values, round_off = np.array(changes)[:, None] / steps[:, None], 2e-16 / steps[:, None]
        sweep = StepSweep(steps, values, round_off, np.zeros(1), np.zeros(1, int))
        return sweep.results(1e-5, 1e-14).statuses[0]

    assert status(0, 1e-16, 1e-16) == BlockStatus.ZERO
    assert status(1e-14, 1e-15, 0) != BlockStatus.ZERO


def test_a_zero_hessian_is_reported_as_zero():
    findings = findings_for(dense_objective([3, 1], loss="mae"))
    assert findings.failure is None
    assert len(findings.blocks.having(BlockStatus.ZERO)) == 3


@pytest.mark.parametrize("row", [[0.0, 0.0], [5e-5, 0.0]], ids=["on the kink", "half a step from it"])
def test_relu_kinks_are_held_and_counted(row):
    layers = [(np.eye(2), np.zeros(2), "relu"), (np.array([[1.0], [-2.0]]), np.ones(1), "linear")]
    x, y = np.array([row, [1, 2], [2, -1]]), np.array([[3.0], [1], [0]])
    findings = findings_for(objective_of(dense_stack(layers, LossSpec("mse")), [x], [y]), eps=1e-4)
    assert findings.failure is None
    assert findings.crossings == 2
    assert max(discrepancy.relative for discrepancy in findings.discrepancies) < 1e-6


def test_max_pooling_over_equal_values_is_held_and_counted():
    convolution = Layer("conv", "Conv1D", {}, {"kernel": np.ones((1, 2, 1)), "bias": np.zeros(1)})
    layers = convolution, Layer("pool", "MaxPooling1D", {"pool_size": 2}), Layer("flatten", "Flatten")
    model = preceded_by(stack((1, 2), "linear", "mse"), (2, 2), *layers)
    (found,) = hesscli.check(model, data=(np.eye(2)[None], np.ones((1, 2))), eps=1e-4).models
    assert found.passed
    assert found.findings.crossings == 1


def test_the_spot_check_tells_right_from_wrong_on_unscaled_inputs():
    objective = dense_objective([3, 4, 2])
    objective = replace(objective, data=replace(objective.data, inputs=(1e4 * objective.data.inputs[0],)))
    objective = objective.at(
        np.concatenate([objective.network.weights[:12] / 1e4, objective.network.weights[12:]])
    )
    assert spot_check(objective).max_relative_discrepancy < 1e-6
    assert spot_check(objective, 1.001 * exact_hessian(objective)).max_relative_discrepancy > 9e-4
