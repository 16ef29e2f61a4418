"""torch's losses by name, against their definitions. tests/live/ holds them to torch itself."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

import hesscli
from hesscli.loaders.keras.compiled import with_losses
from hesscli.loaders.keras.writer import Writer
from hesscli.network.records import dense_stack
from tests.commands import run_json

SAMPLES = Path(__file__).parents[2] / "sample_models"
RNG = np.random.default_rng(0)
X, KERNEL, Y, LABELS = RNG.normal(size=(9, 2)), RNG.normal(size=(2, 3)), RNG.random((9, 3)), np.arange(9) % 3
Z = X @ KERNEL
ERRORS, PICKED = abs(Z - Y), (np.arange(9), LABELS)
BINARY = -Y * np.log(expit(Z)) - (1 - Y) * np.log(expit(-Z))


def problem(activation, y, loss, **options):
    return hesscli.load(dense_stack([(KERNEL, None, activation)]), data=(X, y), loss=loss, **options)


@pytest.mark.parametrize(
    ("name", "activation", "y", "terms"),
    [
        ("CrossEntropyLoss", "linear", LABELS, -log_softmax(Z, 1)[PICKED]),
        ("F.cross_entropy", "softmax", LABELS, -log_softmax(softmax(Z, 1), 1)[PICKED]),
        ("nn.NLLLoss()", "log_softmax", LABELS, -log_softmax(Z, 1)[PICKED]),
        ("nll_loss", "tanh", LABELS, -np.tanh(Z)[PICKED]),
        ("torch.nn.MSELoss", "linear", Y, ERRORS**2),
        ("l1_loss", "linear", Y, ERRORS),
        ("HuberLoss", "linear", Y, np.where(ERRORS < 1, ERRORS**2 / 2, ERRORS - 0.5)),
        ("SmoothL1Loss", "linear", Y, np.where(ERRORS < 1, ERRORS**2 / 2, ERRORS - 0.5)),
        ("BCELoss", "sigmoid", Y, BINARY),
        ("BCELoss", "softmax", Y, -Y * log_softmax(Z, 1) - (1 - Y) * np.log1p(-softmax(Z, 1))),
        ("binary_cross_entropy_with_logits", "linear", Y, BINARY),
        ("KLDivLoss", "log_softmax", Y, Y * (np.log(Y) - log_softmax(Z, 1))),
        ("PoissonNLLLoss", "linear", Y, np.exp(Z) - Y * Z),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_name_is_the_mean_or_the_sum_of_all_its_terms(name, activation, y, terms):
    mean = problem(activation, y, name)
    assert hesscli.info(mean).setting.loss == pytest.approx(terms.mean(), rel=1e-13)
    assert hesscli.info(mean, reduction="sum").setting.loss == pytest.approx(terms.sum(), rel=1e-13)
    assert hesscli.check(mean).passed


def test_a_mean_leaves_out_ignored_labels_and_divides_by_the_class_weights():
    weights, labels = np.array([1, 5, 2])[LABELS[1:]], np.r_[-100, LABELS[1:]]
    found = hesscli.info(problem("linear", labels, "CrossEntropyLoss", class_weight="1,5,2")).setting.loss
    assert found == pytest.approx(np.average(-log_softmax(Z, 1)[PICKED][1:], weights=weights))


def test_the_gauss_newton_matrix_of_log_probabilities_is_that_of_their_logits():
    ours, usual = problem("log_softmax", LABELS, "NLLLoss"), problem("linear", LABELS, "CrossEntropyLoss")
    matrices = (hesscli.gauss_newton_operator(each) @ np.eye(6) for each in (ours, usual))
    np.testing.assert_allclose(*matrices, atol=1e-15)


def test_a_function_of_a_keras_user_is_not_taken_for_torchs():
    model = with_losses(
        dense_stack([(KERNEL, None, "linear")]), [()], {"loss": "mse_loss"}, Writer("2.15", (2, 15))
    )
    assert "'mse_loss' is a custom function" in model.loss_refusal


def test_the_sample_is_at_a_minimum_and_names_no_folder():
    flags = ["--data", SAMPLES / "iris.csv", "--target", "species", "--standardize", "--weight-decay", 0.01]
    result = run_json("exact", SAMPLES / "iris.pt2", *flags, "--loss", "CrossEntropyLoss")
    assert result["loss"] == pytest.approx(0.146143649611, rel=1e-11)  # as its maker prints
    assert result["verdict"] == "minimum"
    assert b".py" not in (SAMPLES / "iris.pt2").read_bytes()
