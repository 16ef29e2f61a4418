"""Faults that Hessian tools are prone to, tried on whole files through the commands.

The others sit with the code that they try: kinks, steps and empty gates in gate/, labels and reductions in
data/, second derivatives and unused weights in layers/, saddles and singular matrices in spectrum/.
"""

import tracemalloc

import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.engine.exact import exact_hessian
from hesscli.network.records import Layer
from tests.cli.models import write_model
from tests.commands import run, run_json
from tests.small_models import preceded_by, stack


@pytest.mark.parametrize("size", [800, 1e8])
@pytest.mark.parametrize(
    ("activation", "loss"),
    [
        ("softmax", "categorical_crossentropy"),
        ("sigmoid", "binary_crossentropy"),
        ("softmax", "mse"),
        ("sigmoid", "mse"),
        ("softplus", "mse"),
    ],
)
def test_logits_that_overflow_exp_give_finite_results_and_no_warning(tmp_path, activation, loss, size):
    layers = [(np.array([[size, -size]]), np.zeros(2), activation)]
    path = write_model(tmp_path / "m.h5", layers, [[1.0], [-1], [1]], np.eye(2)[[0, 0, 1]], loss)
    result = hesscli.exact(path)
    assert np.isfinite([result.setting.loss, *result.gradient, *result.hessian.flat]).all()


def test_softplus_at_40_keeps_its_curvature(tmp_path):
    """Above its target, the absolute error has the activation's own second derivative."""
    path = write_model(tmp_path / "m.h5", [([[40.0]], None, "softplus")], [[1.0]], [[0.0]], "mae")
    assert run_json("exact", path)["eigenvalues"] == [pytest.approx(4.248e-18, rel=1e-3, abs=0)]


def test_the_stored_precision_changes_nothing(tmp_path):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float16) for shape in [(3, 4), (4, 1), (9, 3), (9, 1)]]

    def hessian(dtype):
        first, second, x, y = (array.astype(dtype) for array in arrays)
        path = write_model(tmp_path / "m.h5", [(first, None, "tanh"), (second, None, "linear")], x, y)
        return hesscli.exact(path).hessian

    assert np.array_equal(hessian(np.float16), hessian(np.float64))
    assert np.array_equal(hessian(np.float32), hessian(np.float64))


def test_a_negative_trace_keeps_its_sign_and_its_estimate_has_an_error_bar(tmp_path, monkeypatch):
    """The output is exp(w . x) at w = 0, far below its target. Each row uses w four times."""
    x = np.random.default_rng(0).normal(size=(6, 4, 2))
    shared = [(np.zeros((2, 1)), None, "exponential")]
    path = write_model(tmp_path / "m.h5", shared, x, np.full((6, 4, 1), 10.0))
    expected = 2 * (2 - 10) * np.mean(np.sum(x**2, axis=-1))
    assert run_json("exact", path)["trace"] == pytest.approx(expected)

    monkeypatch.setattr(planner, "cheapest", lambda *_: set())
    words = ("spectrum", path, "--route", "products", "--top", 1, "--probes", 8)
    found = run_json(*words)
    assert 0 < found["trace_error"] < -found["trace"]
    assert abs(found["trace"] - expected) < 2 * found["trace_error"]
    assert "(estimate)" in run(*words).stdout


def peak_bytes(model, x, y):
    """Beyond the data, and after a first run, so that what a process sets up once is not counted."""
    exact_hessian(hesscli.load(model, data=(x[:1], y[:1])).objective())
    objective = hesscli.load(model, data=(x, y)).objective()
    tracemalloc.start()
    try:
        exact_hessian(objective)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_hundred_times_the_rows_take_the_same_memory():
    model = stack((2, 2, 1), "linear", "mse")
    few, many = (peak_bytes(model, np.ones((rows, 2)), np.ones(rows)) for rows in (5_000, 500_000))
    assert many - few < 4 * 500_000  # half of one float64 for each row


def test_huge_activations_are_never_held_for_all_the_rows():
    """Four weights, behind which each row of 100 values grows to 100,000."""
    layers = (
        Layer("scale", "Dense", {"activation": "tanh"}, {"kernel": np.ones((1, 1)), "bias": np.zeros(1)}),
        Layer("repeat", "UpSampling1D", {"size": 1000}),
        Layer("bend", "Activation", {"activation": "softsign"}),
        Layer("pool", "GlobalAveragePooling1D"),
    )
    model = preceded_by(stack((1, 1), "linear", "mse"), (100, 1), *layers)
    few, many = (peak_bytes(model, np.ones((rows, 100, 1)), np.ones(rows)) for rows in (8, 32))
    assert many < 1.5 * few
