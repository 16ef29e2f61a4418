"""`check` claims no more than it tested, whatever the columns' units and the supplied arithmetic."""

from xml.etree import ElementTree

import numpy as np
import pytest

import hesscli
from hesscli.api import check as api
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.operators import GaussNewton
from hesscli.gate import plan, verdict
from hesscli.gate.blocks import BlockStatus
from hesscli.network.records import Layer, LossSpec, dense_stack
from tests.cli.models import random_model
from tests.commands import run, run_json
from tests.gate.hard_networks import findings_for
from tests.gate.plain_backprop import derivatives, random_case
from tests.networks import dense_objective, objective_of
from tests.small_models import preceded_by, stack


def linear(x, y, weights):
    bias = weights[x.shape[1]] if len(weights) > x.shape[1] else None
    return objective_of(dense_stack([(weights[: x.shape[1]], bias, "linear")], LossSpec("mse")), [x], [y])


def cause(objective, matrix=None, gradient=None, **settings):
    failure = findings_for(objective, matrix, gradient, budget=1e9, **settings).failure
    return failure and failure.cause


def beside_a_raw_column(size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 10)) * np.r_[size, np.ones(9)]
    return linear(x, rng.normal(size=(200, 1)), np.zeros((10, 1))), x.T @ x / 100


def rescaled(kind, seed, columns):
    """Return the same function for any `columns`, and what each weight is divided by to match them."""
    rng = np.random.default_rng(seed)
    if kind == "dense":
        model, x = stack((3, 4, 2), "linear", "mse"), rng.normal(size=(12, 3))
    else:
        weights = {"kernel": rng.normal(size=(2, 3, 2)) / 2, "bias": rng.normal(size=2)}
        layers = Layer("conv", "Conv1D", {"activation": "tanh"}, weights), Layer("flatten", "Flatten")
        model, x = preceded_by(stack((6, 2), "linear", "mse"), (4, 3), *layers), rng.normal(size=(12, 4, 3))
    objective = objective_of(model, [x * columns], [rng.normal(size=(12, 2))])
    divisors = np.ones(objective.size)
    objective.network.layout.tensors[0].of(divisors)[...] = columns[:, None]
    return objective.at(objective.network.weights / divisors), divisors


def submissions(objective, rng):
    """Return (matrix, gradient, dtype, the cause that it deserves)."""
    matrix, gradient = exact_hessian(objective), evaluate(objective).gradient
    flipped = np.where(np.arange(objective.size) == rng.integers(12), -1, 1)
    one_entry = matrix * np.where(np.diag(flipped) < 0, -1, 1)
    return [
        (matrix, gradient, np.float64, None),
        (matrix, gradient, np.float32, None),
        (one_entry, None, np.float64, "fault"),
        (one_entry, None, np.float32, "fault"),
        (None, gradient * flipped, np.float32, "fault"),
        (12 * matrix, None, np.float32, "factor"),
        (GaussNewton(objective).dense(), None, np.float64, "gauss-newton"),
    ]


@pytest.mark.parametrize("kind", ["dense", "convolution"])
@pytest.mark.parametrize("seed", range(3))
def test_rescaling_the_columns_changes_no_outcome(kind, seed):
    rng = np.random.default_rng(seed)
    columns = rng.permutation([1e-4, 1e7, 10 ** rng.uniform(-4, 7)])
    (plain, _), (raw, divisors) = rescaled(kind, seed, np.ones(3)), rescaled(kind, seed, columns)
    for matrix, gradient, dtype, deserved in submissions(plain, rng):
        blocks = []
        for objective, units in ((plain, np.ones(plain.size)), (raw, divisors)):
            found = findings_for(
                objective,
                None if matrix is None else (matrix * np.outer(units, units)).astype(dtype),
                None if gradient is None else (gradient * units).astype(dtype),
                budget=1e9,
            )
            assert (found.failure and found.failure.cause) == deserved
            blocks.append(found.comparisons[0].blocks.statuses.tolist())
        assert blocks[0] == blocks[1]


def test_wrong_entries_beside_a_raw_column_fail_and_are_printed_in_their_own_units():
    objective, right = beside_a_raw_column(1e3)
    wrong = right.copy()
    wrong[1:, 1:] *= -1
    assert cause(objective, right) is None
    found = findings_for(objective, wrong)
    assert found.failure.cause == "fault"
    assert found.discrepancies[0].absolute == pytest.approx(2 * right[1:, 1:].max())


def test_a_raw_column_hides_no_fault_in_our_own_matrix(monkeypatch):
    objective, wrong = beside_a_raw_column(1e7)
    wrong[1:, 1:] *= 1.001
    assert cause(objective) is None
    monkeypatch.setattr(verdict, "exact_hessian", lambda _: wrong)
    assert cause(objective) == "fault"


@pytest.mark.parametrize(("column", "right"), [(1e7, None), (1e-4, "precision")])
def test_fixed_decimals_are_judged_in_scaled_units(tmp_path, column, right):
    objective, matrix = beside_a_raw_column(column)
    np.savetxt(tmp_path / "H.txt", matrix, "%.6f")
    assert cause(objective, tmp_path / "H.txt") == right
    matrix[3, 3] *= 1.01
    np.savetxt(tmp_path / "H.txt", matrix, "%.6f")
    assert cause(objective, tmp_path / "H.txt") == "fault"


@pytest.mark.parametrize(("depth", "dtype"), [(14, np.float32), (24, np.float64)])
def test_a_matrix_without_its_first_layer_fails_however_small_that_is(depth, dtype):
    objective = dense_objective([4] * (depth + 1) + [1], hidden="sigmoid", rows=8)
    matrix = exact_hessian(objective).astype(dtype)
    assert findings_for(objective, matrix, budget=5e9).failure is None
    matrix[:20] = matrix[:, :20] = 0
    assert findings_for(objective, matrix, budget=5e9).failure.cause == "fault"


def test_a_confident_classifier_in_float32_is_imprecise_and_no_fault():
    targets = np.eye(3)[np.arange(150) % 3]
    x = targets + 0.02 * np.random.default_rng(0).normal(size=(150, 3))
    layers = [(13 * np.eye(3), np.zeros(3), "softmax")]
    objective = objective_of(dense_stack(layers, LossSpec("categorical_crossentropy")), [x], [targets])
    narrow, wide = (derivatives(layers, x, targets, dtype)[1] for dtype in (np.float32, np.float64))
    assert (cause(objective, narrow), cause(objective, wide)) == ("precision", None)
    wide[0, 0] *= 1.01
    assert cause(objective, wide) == "fault"  # float64 could not have lost that


@pytest.mark.parametrize("seed", [*range(10), 18, 123, 167])  # the last three saturate even float64
def test_right_code_is_never_at_fault(seed):
    layers, x, y, loss = random_case(seed)
    objective = objective_of(dense_stack(layers, LossSpec(loss)), [x], [y])
    for dtype in (np.float32, np.float64):
        with np.errstate(all="ignore"):
            gradient, matrix = derivatives(layers, x, y, dtype)
        comparisons = findings_for(objective, matrix, gradient, budget=1e9).comparisons
        causes = {each.outcome.cause for each in comparisons}
        assert causes <= ({None} if dtype is np.float64 and seed < 10 else {None, "precision"})


def test_a_right_gradient_at_a_minimum_passes_and_a_wrong_one_fails(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(80, 3)), rng.normal(size=(80, 1))
    design = np.c_[x, np.ones(80)]
    weights = np.linalg.lstsq(design, y)[0]
    objective, gradient = linear(x, y, weights), design.T @ (design @ weights - y)[:, 0] / 40
    found = findings_for(objective, gradient=gradient)
    assert found.failure is None
    assert "only to round-off" in found.outcomes[0].message
    assert cause(objective, gradient=gradient + 1e-9) == "fault"
    np.savetxt(tmp_path / "g.txt", np.zeros(4), "%.4f")
    assert cause(objective.at(weights.ravel() + 1e-6), gradient=tmp_path / "g.txt") == "precision"


def test_a_block_that_nobody_verified_is_not_said_to_agree():
    """Only the last row wakes the second unit, and differences are taken on a few others."""
    layers = [(np.eye(2), None, "relu"), (np.ones((2, 1)), None, "linear")]
    x = -np.ones((400, 2))
    x[-1] = 1
    objective = objective_of(dense_stack(layers, LossSpec("mse")), [x], [x[:, :1]])
    found = findings_for(objective, exact_hessian(objective), budget=1e7)
    assert found.plan.rows < 10
    assert (found.failure.cause, found.blocks.having(BlockStatus.CONFIRMED)) == ("inconclusive", [])


def test_what_is_zero_on_a_sample_of_the_rows_is_not_called_zero():
    rng = np.random.default_rng(0)
    layers = [(np.eye(2), np.full(2, -9.0), "relu"), (np.ones((2, 1)), np.zeros(1), "linear")]
    x = np.r_[rng.normal(size=(399, 2)), [[10, 11]]]  # only the last row wakes the hidden units
    problem = hesscli.load(dense_stack(layers, LossSpec("mse")), data=(x, rng.normal(size=(400, 1))))
    right = exact_hessian(problem.objective())
    (own,) = hesscli.check(problem, budget=1e8).models
    assert "1 confirmed, 9 zero on the rows" in own.message
    assert own.unresolved_blocks == 9
    (supplied,) = hesscli.check(problem, against=right, budget=1).models
    assert supplied.cause == "inconclusive"
    assert "--budget" in supplied.message
    assert "round-off" not in supplied.message
    assert hesscli.check(problem, against=right).models[0].unresolved_blocks == 0


def junit_texts(tmp_path, *words):
    assert run("check", *words, "--junit", tmp_path / "out.xml").exit_code == 0
    return [case.findtext("system-out") for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")]


def verdict_text(*words):
    return " ".join(run("check", *words).stdout.replace("│", "").split()).rpartition("Passed")[2]


def test_a_budget_that_confirms_nothing_is_inconclusive(tmp_path):
    words = random_model(tmp_path / "model.h5", (4, 8, 8, 1)), "--budget", "1e3"
    (found,) = run_json("check", *words, status=1)["models"]
    assert (found["blocks"]["confirmed"], found["unresolved_blocks"]) == ([], 21)
    coverage = [
        found["coverage"][key] for key in ("tensor_groups", "grouped_blocks", "exact_matrix", "matrix")
    ]
    assert coverage == [1, 21, False, None]
    assert found["cause"] == "inconclusive"
    assert "0 confirmed, 21 tested only in sums with others: --budget 1000 ran out" in found["message"]


def test_a_pass_that_rests_on_the_sample_of_the_matrix_says_so():
    model = stack((*[4] * 8, 3000), "linear", "mse")
    problem = hesscli.load(model, data=(np.ones((2, 4)), np.zeros((2, 3000))))
    (found,) = hesscli.check(problem, budget=1e8).models
    assert (found.passed, found.findings.blocks.count(BlockStatus.CONFIRMED)) == (True, 0)
    assert f"{found.findings.matrix.confirmed} confirmed in a sample of the matrix" in found.message


def test_a_pass_on_products_alone_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "MAX_WEIGHTS", 0)
    model = random_model(tmp_path / "model.h5")
    for text in (hesscli.check(model).summary, verdict_text(model), *junit_texts(tmp_path, model)):
        assert "only Hessian-vector products were tested" in text


def test_a_pass_on_made_up_rows_or_a_made_up_loss_says_so(tmp_path):
    bare, real = random_model(tmp_path / "bare.h5", rows=0), random_model(tmp_path / "real.h5")
    words = bare, "--synthetic", 5, "--max-eigenvalue", 99
    for text in (verdict_text(bare), verdict_text(bare, real), *junit_texts(tmp_path, *words)):
        assert "made-up" in text
    assert "made-up" not in verdict_text(real)
    data = np.ones((2, 4)), np.eye(3)[:2]
    assert "a made-up loss" in hesscli.check(stack(loss=None), data=data, budget=1e9).summary


def test_the_loss_is_left_out_where_one_row_is_huge_unless_a_limit_needs_it(monkeypatch, tmp_path):
    monkeypatch.setattr(api, "_MAX_ROW_VALUES", 1)
    model = random_model(tmp_path / "model.h5")
    (found,) = run_json("check", model)["models"]
    assert (found["loss"], "the loss is left out" in found["notes"][0]) == (None, True)
    assert hesscli.check(model, max_gradient_norm=0).models[0].cause == "limit"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_negated_gradient_fails_however_small_its_layer_is(dtype):
    objective = dense_objective([3] * 31 + [1], hidden="sigmoid", rows=8)
    gradient = evaluate(objective).gradient.astype(dtype)
    assert 0 < np.abs(gradient[:12]).max() < 1e-16 * np.abs(gradient).max()
    assert findings_for(objective, gradient=gradient, budget=1e8).outcomes[0].passed
    gradient[:12] *= -1
    assert findings_for(objective, gradient=gradient, budget=1e8).outcomes[0].cause == "fault"


def test_a_gradient_whose_signs_cancel_is_allowed_their_round_off():
    """No nudge of the weights shows the round-off of a sum of signs."""
    x, signs = np.random.default_rng(0).normal(size=(30, 2)), np.repeat([[1.0], [-1.0]], 15, axis=0)
    model = dense_stack([(np.zeros((2, 1)), np.zeros(1), "linear")], LossSpec("mae"))
    gradient = np.r_[-x.T @ signs[:, 0] / 30, 2e-16]
    assert cause(objective_of(model, [x], [signs]), gradient=gradient) is None
