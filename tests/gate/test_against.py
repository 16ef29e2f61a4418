"""A user's own matrix or gradient: each cause is planted, and its diagnosis read."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

import hesscli
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.operators import GaussNewton
from hesscli.errors import InputError
from hesscli.loaders.matrices import weight_orders
from hesscli.network.layout import Layout
from hesscli.network.records import LossSpec, Penalty, dense_stack
from tests.gate.hard_networks import with_block_scaled
from tests.small_models import stack

ROWS, OUTPUTS = 7, 3
KERNELS = np.arange(8).reshape(2, 4), 12 + np.arange(12).reshape(4, 3)
BIASES = 8 + np.arange(4), 24 + np.arange(3)
ORDERS = {
    "PyTorch stores": [KERNELS[0].T, BIASES[0], KERNELS[1].T, BIASES[1]],
    "each layer's bias first": [BIASES[0], KERNELS[0], BIASES[1], KERNELS[1]],
    "all the biases first": [*BIASES, *KERNELS],
    "all the biases last": [KERNELS[0].T, KERNELS[1].T, *BIASES],
    "and then its bias": [np.column_stack([k.T, b]) for k, b in zip(KERNELS, BIASES, strict=True)],
}


def in_order(values, name):
    order = np.concatenate([part.ravel() for part in ORDERS[name]])
    return values[np.ix_(*[order] * values.ndim)]


class Network:
    def __init__(self, penalty=None):
        model, rng = stack((2, 4, OUTPUTS), "linear", "mse"), np.random.default_rng(1)
        layers = tuple(replace(layer, penalties={"kernel": penalty or Penalty()}) for layer in model.layers)
        data = rng.normal(size=(ROWS, 2)), rng.normal(size=(ROWS, OUTPUTS))
        self.problem = hesscli.load(replace(model, layers=layers), data=data)
        self.objective = self.problem.objective()
        self.hessian, self.gradient = exact_hessian(self.objective), evaluate(self.objective).gradient

    def check(self, against=None, **options):
        return hesscli.check(self.problem, against=against, budget=1e9, **options).models[0]


PLAIN, PENALISED = Network(), Network(Penalty(l2=0.01))
H = PLAIN.hessian


def changed(entry, value):
    matrix = H.copy()
    matrix[entry] = value
    return matrix


def save_hdf5(path, matrix):
    with h5py.File(path, "w") as file:
        file["weights"], file["results/hessian"] = np.ones(len(matrix)), matrix


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("H.npy", np.save),
        ("float32.npy", lambda path, matrix: np.save(path, matrix.astype(np.float32))),
        ("H.npz", lambda path, matrix: np.savez(path, matrix[0], matrix)),
        ("H.h5", save_hdf5),
        ("H.txt", np.savetxt),
        ("H.txt.gz", np.savetxt),
        ("H.csv", lambda path, matrix: np.savetxt(path, matrix, "%g", ",", "\r\n", header="my Hessian")),
        ("decimals.txt", lambda path, matrix: np.savetxt(path, matrix, "%.6f")),
    ],
)
def test_a_right_matrix_passes_and_a_wrong_one_fails_in_every_form(tmp_path, name, save):
    save(tmp_path / name, H)
    assert PLAIN.check(tmp_path / name).passed
    save(tmp_path / name, with_block_scaled(H, PLAIN.problem.layout, (1, 2)))
    found = PLAIN.check(tmp_path / name)
    assert (found.cause, found.factor, found.worst_block) == ("fault", None, ("dense/bias", "dense_1/kernel"))


@pytest.mark.parametrize("format", ["%.2f", "%.3e"])
def test_too_few_digits_neither_pass_nor_count_as_a_fault(tmp_path, format):
    np.savetxt(tmp_path / "H.txt", H, format)
    assert PLAIN.check(tmp_path / "H.txt").cause == "precision"
    assert PLAIN.check(tmp_path / "H.txt", tol=0.2).passed  # the smallest block is near 0.05
    np.savetxt(tmp_path / "H.txt", 2 * H, format)
    assert PLAIN.check(tmp_path / "H.txt").cause == "factor"


def problem_of(layers, x, y):
    return hesscli.load(dense_stack(layers, LossSpec("mse")), data=(x, y))


def cause_for(problem, against=None, **options):
    return hesscli.check(problem, against=against, budget=1e9, **options).models[0].cause


def test_round_numbers_printed_in_full_are_not_taken_for_coarse_ones(tmp_path):
    problem = problem_of([(np.ones((1, 1)), np.zeros(1), "linear")], np.ones((1, 1)), np.zeros((1, 1)))
    np.savetxt(tmp_path / "H.txt", np.full((2, 2), 3.0))
    assert cause_for(problem, tmp_path / "H.txt") == "factor"


def test_unscaled_inputs_do_not_excuse_a_fault_in_a_float32_matrix():
    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(size=(2, 3)) / 1e4, np.zeros(3), "tanh"),
        (rng.normal(size=(3, 1)), np.ones(1), "linear"),
    ]
    problem = problem_of(layers, 1e4 * rng.normal(size=(20, 2)), rng.normal(size=(20, 1)))
    right = exact_hessian(problem.objective()).astype(np.float32)
    assert cause_for(problem, right) is None
    assert cause_for(problem, with_block_scaled(right, problem.layout, (2, 2))) == "fault"


@pytest.mark.parametrize("offset", [0, 1e-5])
@pytest.mark.parametrize("format", ["%.18e", "%.8e", "%g"])
def test_float32_round_off_in_a_block_that_cancels_is_no_fault(tmp_path, offset, format):
    """On centred inputs, a linear model's kernel and bias have next to no curvature between them."""
    x = np.random.default_rng(0).normal(size=(50, 3))
    x += offset - x.mean(0)
    problem = problem_of([(np.ones((3, 1)), np.zeros(1), "linear")], x, x[:, :1])
    design = np.column_stack([x, np.ones(50)]).astype(np.float32)
    for factor, cause in ((2, None), (1, "factor")):
        np.savetxt(tmp_path / "H.txt", factor * design.T @ design / 50, format)
        assert cause_for(problem, tmp_path / "H.txt") == cause


def test_no_cause_is_fitted_to_a_gradient_that_is_all_round_off():
    x = np.random.default_rng(0).normal(size=(9, 1))
    problem = problem_of([(np.full((1, 1), 3.0), np.ones(1), "linear")], x, 3 * x + 1 + 1e-12)
    gradient = 1e9 * evaluate(problem.objective()).gradient.astype(np.float32)
    assert cause_for(problem, against_gradient=gradient) == "fault"


def test_a_matrix_that_underflows_float32_is_too_coarse_and_not_wrong():
    problem = problem_of([(np.ones((1, 1)), None, "linear")], np.full((1, 1), 1e-30), np.zeros((1, 1)))
    assert cause_for(problem, exact_hessian(problem.objective()).astype(np.float32)) == "precision"


def test_float16_is_too_coarse():
    assert PLAIN.check(H.astype(np.float16)).cause == "precision"


@pytest.mark.parametrize("entry", [(3, 20), (20, 3), (5, 5)])
def test_one_wrong_entry_is_named_in_either_triangle(entry):
    found = PLAIN.check(changed(entry, H[entry] + 1e-4))
    assert found.cause == "fault"
    assert found.worst_entry == tuple(map(PLAIN.problem.layout.label, entry))
    assert found.max_discrepancy == pytest.approx(1e-4)


def test_asymmetry_is_reported_and_never_averaged_away():
    skew = changed((3, 20), H[3, 20] + 0.01)
    skew[20, 3] -= 0.01
    found = PLAIN.check(skew)
    assert not found.passed
    assert "asymmetric, by up to 0.02" in found.message
    assert found.findings.asymmetries[0].absolute == pytest.approx(0.02)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_never_passes(value):
    found = PLAIN.check(changed((26, 1), value), tol=0.9)
    assert (found.cause, found.worst_entry) == ("not-finite", ("dense_1/bias[2]", "dense/kernel[0,1]"))


def test_zeros_are_a_fault_and_not_a_factor():
    assert PLAIN.check(np.zeros(H.shape)).cause == "fault"


@pytest.mark.parametrize(
    ("factor", "meaning"),
    [
        (ROWS, "sum over the 7 rows"),
        (0.5, "1/2"),
        (OUTPUTS, "3 outputs"),
        (10.5, "1/2"),
        (-1, "sign"),
        (1.03, "1.03"),
    ],
)
def test_a_constant_factor_is_given_and_explained(factor, meaning):
    found = PLAIN.check(factor * H)
    assert (found.cause, found.factor) == ("factor", pytest.approx(factor))
    assert meaning in found.message


def test_a_cause_that_explains_all_but_one_entry_is_not_offered():
    assert PLAIN.check(2 * changed((3, 20), 0)).cause == "fault"


def block_diagonal(matrix):
    layer = np.arange(len(matrix)) >= 12
    return matrix * (layer[:, None] == layer)


@pytest.mark.parametrize(
    ("cause", "matrix"),
    [
        ("gauss-newton", GaussNewton(PENALISED.objective).dense()),
        ("gauss-newton", ROWS * GaussNewton(PLAIN.objective).dense()),
        ("cross-layer", block_diagonal(PENALISED.hessian)),
        ("diagonal", np.diag(np.diag(PENALISED.hessian))),
        ("triangle", np.tril(PENALISED.hessian)),
        ("penalty", H),
        ("penalty", (H + PENALISED.hessian) / 2),
        ("factor", PENALISED.hessian + (ROWS - 1) * H),
    ],
)
def test_missing_terms_are_named(cause, matrix):
    assert PENALISED.check(matrix).cause == cause


@pytest.mark.parametrize("name", ORDERS)
def test_another_weight_order_is_named(name):
    found = PLAIN.check(2 * in_order(H, name))
    assert (found.cause, found.factor) == ("order", pytest.approx(2))
    assert name in found.message


def test_the_torch_order_can_be_asked_for():
    matrix, gradient = (in_order(values, "PyTorch stores") for values in (H, PLAIN.gradient))
    assert PLAIN.check(matrix, against_gradient=gradient, against_order="torch").passed
    assert PLAIN.check(H, against_order="torch").cause == "order"


def test_torch_puts_a_convolutions_window_last_and_leaves_embeddings_alone():
    layout = Layout.of([("conv", "kernel", (2, 3, 4, 5)), ("words", "embeddings", (3, 2))])
    places = weight_orders(layout, {"conv": "Conv2D", "words": "Embedding"}, "torch")[0].places
    assert places[:120].reshape(2, 3, 4, 5)[1, 2, 0, 3] == np.arange(120).reshape(5, 4, 2, 3)[3, 0, 1, 2]
    assert places[120:].tolist() == list(range(120, 126))


@pytest.mark.parametrize(
    ("cause", "gradient"),
    [
        (None, PENALISED.gradient.astype(np.float32)[:, None]),
        ("factor", PENALISED.gradient / 2),
        ("penalty", PLAIN.gradient),
        ("order", in_order(PENALISED.gradient, "PyTorch stores")),
        ("fault", PENALISED.gradient * np.where(np.arange(27) < 24, 1, 1.001)),
        ("not-finite", PENALISED.gradient * np.nan),
    ],
)
def test_a_gradient_is_judged_in_the_same_way(cause, gradient):
    assert PENALISED.check(against_gradient=gradient).cause == cause


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 2\n3 4\n", "2 x 2, but the model's 27 trainable weights need 27 x 27"),
        ("a,b\n1,2\n", "'a'.*heading"),
        ("1 2\n3\n", "from 2 to 1"),
        ("# nothing\n", "no numbers"),
    ],
)
def test_unusable_text_is_refused_by_its_cause(tmp_path, text, words):
    (tmp_path / "H.txt").write_text(text)
    with pytest.raises(InputError, match=words):
        PLAIN.check(tmp_path / "H.txt")


def test_two_matrices_in_one_file_are_not_guessed_between(tmp_path):
    np.savez(tmp_path / "both.npz", first=H, second=2 * H)
    with pytest.raises(InputError, match=r"'first'.*'second'.*'hessian'"):
        PLAIN.check(tmp_path / "both.npz")
