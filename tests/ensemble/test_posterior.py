"""`posterior` on models as users save them."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.engine.evaluation import predict
from hesscli.network.records import Call, Layer, Ref
from tests.commands import run, run_json
from tests.ensemble import problems
from tests.ensemble.acceptance import saved
from tests.ensemble.problems import batch_normalisation, chain, dense
from tests.networks import relative_error


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def sine():
    return problems.sine(0)


def fitted_rows(model, rng, noise=0.05, rows=120):
    x = rng.normal(size=(rows, *model.inputs[0].shape))
    network = hesscli.load(model).network
    (y,) = predict(network, [x])
    return x, y + noise * rng.normal(size=y.shape)


def test_by_default_the_means_stay_at_the_saved_weights(sine, tmp_path):
    report = run_json("posterior", saved(sine, tmp_path))
    assert report["mean"] == hesscli.load(sine.model).network.weights.tolist()
    assert report["ensemble"]["well_determined_ratios"] == pytest.approx([1, 1], abs=0.01)
    assert report["noise_std"] == pytest.approx(sine.noise.std(), rel=0.05)
    assert np.diff(report["costs"]).max() <= 0


def test_a_fit_converges_on_many_strongly_correlated_inputs(rng):
    x = rng.normal(size=(200, 20)) / 10 + rng.normal(size=(200, 1))
    y = x @ rng.normal(size=(20, 1)) + rng.normal(size=(200, 1)) / 10
    model = chain(20, dense("output", rng, 20, 1))
    result = hesscli.posterior(model, data=(x, y), fit=True, alpha=problems.ALPHA, beta=problems.BETA)
    assert np.abs(result.mean - problems.closed_form(x, y).mean).max() < 1e-6


def test_dropout_and_separate_activations_change_nothing(rng):
    first, last = dense("a", rng, 3, 4, "relu"), dense("b", rng, 4, 2)
    apart = (replace(first, options={}), Layer("relu", "ReLU"), Layer("drop", "Dropout"), last)
    data = fitted_rows(chain(3, first, last), rng)
    plain, spread = (hesscli.posterior(chain(3, *layers), data=data) for layers in ((first, last), apart))
    assert np.array_equal(plain.variance, spread.variance)


def test_each_output_has_its_own_noise_and_equation_28_allows_for_it(rng):
    model = chain(3, dense("a", rng, 3, 4, "tanh"), dense("b", rng, 4, 2, "sigmoid"))
    result = hesscli.posterior(model, data=fitted_rows(model, rng, noise=np.array([1e-3, 1e-5]), rows=400))
    assert result.ensemble.run.noise_stds == pytest.approx([1e-3, 1e-5], rel=0.15)
    assert result.ensemble.ratios == pytest.approx(1, abs=0.02)


def test_a_frozen_front_of_any_kind_only_supplies_features(rng):
    front = Layer(
        "conv", "Conv1D", {"activation": "tanh"}, {"kernel": rng.normal(size=(2, 1, 2)), "bias": np.ones(2)}
    )
    model = chain((3, 1), front, Layer("flat", "Flatten"), dense("head", rng, 4, 1))
    data = fitted_rows(model, rng)
    assert "layer 'flat' (Flatten)" in hesscli.posterior(model, data=data).why_no_ensemble
    result = hesscli.posterior(model, data=data, layers="head", predict=data[0][:3])
    assert result.ensemble.ratios == pytest.approx(np.ones(5), rel=1e-3)
    laplace, ensemble = result.new_rows.error_bars
    assert relative_error(ensemble.mean, laplace.mean) < 1e-12


def test_batch_normalisation_is_part_of_a_stack(rng):
    model = chain(3, dense("a", rng, 3, 4), batch_normalisation("norm", rng, 4), dense("b", rng, 4, 1))
    result = hesscli.posterior(model, data=fitted_rows(model, rng, noise=1e-3))
    assert np.median(result.ensemble.ratios) == pytest.approx(1, abs=0.01)


def test_other_graphs_are_named_and_still_get_laplace(rng):
    model = chain(2, dense("a", rng, 2, 2, "tanh"), Layer("sum", "Add"), dense("b", rng, 2, 1))
    joined = replace(
        model, calls=(model.calls[0], Call("sum", "sum", ([Ref("a"), Ref("input")],)), model.calls[2])
    )
    twice = replace(
        model, layers=model.layers[::2], calls=(model.calls[0], Call("sum", "a", (Ref("a"),)), model.calls[2])
    )
    for graph, reason in (
        (joined, "layer 'sum' (Add) merges"),
        (twice, "layer 'a' (Dense) uses its weights more"),
    ):
        result = hesscli.posterior(graph, data=fitted_rows(graph, rng))
        assert reason in result.why_no_ensemble
        assert result.costs.size == 0
        assert result.noise_std == pytest.approx(0.05, rel=0.2)


def test_a_softmax_is_named_even_under_squared_error(rng):
    model = chain(2, dense("a", rng, 2, 3, "softmax"))
    reason = hesscli.posterior(model, data=fitted_rows(model, rng)).why_no_ensemble
    assert "layer 'a' (Dense) applies a softmax" in reason


def test_a_fit_from_random_weights_does_not_take_the_signal_for_noise():
    problem, rng = problems.sine(1), np.random.default_rng(1)
    model = chain(1, dense("a", rng, 1, 6, "tanh"), dense("b", rng, 6, 1))
    result = hesscli.posterior(model, data=(problem.x, problem.y), fit=True, sweeps=150)
    assert result.noise_std == pytest.approx(0.1, rel=0.2)


def test_the_units_of_the_data_do_not_matter(sine):
    first, last = sine.model.layers
    layers = (
        replace(first, weights={**first.weights, "kernel": first.weights["kernel"] / 1e3}),
        replace(
            last, weights={"kernel": last.weights["kernel"] * 1e5, "bias": last.weights["bias"] * 1e5 + 3e6}
        ),
    )
    data = (sine.x * 1e3, sine.y * 1e5 + 3e6)
    result = hesscli.posterior(replace(sine.model, layers=layers), data=data, fit=True, sweeps=150)
    assert result.noise_std == pytest.approx(1e5 * sine.noise.std(), rel=0.07)


def test_an_exact_fit_stays_finite(rng):
    model = chain(2, dense("a", rng, 2, 3, "relu"), dense("b", rng, 3, 1))
    result = hesscli.posterior(model, data=fitted_rows(model, rng, noise=0), sweeps=100)
    assert np.isfinite(result.costs).all()
    assert result.noise_std < 1e-10


def test_dead_and_unread_units_are_switched_off(rng):
    first, last = dense("a", rng, 2, 4, "relu"), dense("b", rng, 4, 1)
    first.weights["bias"][:] = [1, -50, 1, 1]
    last.weights["kernel"][:, 0] = [1, 1, 1, 0]
    model = chain(2, first, last)
    result = hesscli.posterior(model, data=fitted_rows(model, rng))
    assert result.ensemble.run.switched_off["a"].tolist() == [1, 3]


def test_relu_units_cannot_hide_from_the_cost(rng):
    """A unit just beyond the reach of a quadrature would seem dead, and the sampled cost would soar."""
    x = rng.normal(size=(100, 2))
    model = chain(2, dense("a", rng, 2, 8, "relu"), dense("b", rng, 8, 1))
    y = np.abs(x[:, :1]) + 0.1 * rng.normal(size=(100, 1))
    assert hesscli.posterior(model, data=(x, y), fit=True, sweeps=200).ensemble.run.moments_hold


def test_a_saved_posterior_is_a_model_at_its_means(sine, tmp_path):
    path = tmp_path / "P.h5"
    report = run_json("posterior", saved(sine, tmp_path), "--fit", "--sweeps", 30, "--save", path)
    with h5py.File(path) as file:
        assert file["posterior/mean"][:].tolist() == report["mean"]
        assert file["posterior/variance"][:].tolist() == report["variance"]
    assert hesscli.load(path).network.weights.tolist() == report["mean"]
    assert run_json("exact", path)["samples"] == 200


def test_with_chosen_layers_the_saved_arrays_follow_the_files_weights(sine, tmp_path):
    report = run_json("posterior", saved(sine, tmp_path), "--layers", "dense", "--save", tmp_path / "P.h5")
    assert hesscli.load(tmp_path / "P.h5").network.weights.tolist() == report["mean"]


def test_error_bars_widen_away_from_the_data(sine, tmp_path):
    (tmp_path / "new.csv").write_text("x\n0.5\n4\n")
    words = ("posterior", saved(sine, tmp_path), "--predict", tmp_path / "new.csv")
    laplace, ensemble = run_json(*words)["predictions"]
    assert (laplace["method"], ensemble["method"]) == ("laplace", "ensemble")
    assert laplace["mean"][0][0] == pytest.approx(np.sin(1), abs=0.06)
    assert laplace["weight_std"][1][0] > 5 * laplace["weight_std"][0][0]
    shown = run(*words, "--html", tmp_path / "page.html").stdout
    assert "Predictions" in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert (tmp_path / "page.html").read_text().count("<img") == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--alpha", "0"], "--alpha takes a positive number"),
        (["--beta", "nan"], "--beta takes a positive number"),
        (["--sweeps", "0"], "--sweeps takes whole numbers"),
        (["--loss", "mae", "--no-laplace"], "the loss is mae"),
        (["--predict", "missing.csv"], "missing.csv"),
        (["--save", "MODEL"], "it is an input"),
    ],
)
def test_wrong_usage(sine, tmp_path, words, message):
    path = saved(sine, tmp_path)
    result = run("posterior", path, *(path if word == "MODEL" else word for word in words))
    assert result.exit_code == 2
    assert message in result.stderr


def test_taylor_is_for_tanh_alone(sine, rng):
    assert hesscli.posterior(sine.model, data=(sine.x, sine.y), moments="taylor").ensemble.run.converged
    model = chain(1, dense("a", rng, 1, 2, "relu"), dense("b", rng, 2, 1))
    with pytest.raises(hesscli.InputError, match="has relu"):
        hesscli.posterior(model, data=(sine.x, sine.y), moments="taylor")


def test_a_matrix_that_does_not_fit_leaves_ensemble_learning_alone(sine, monkeypatch):
    monkeypatch.setattr(planner, "fits_in_memory", lambda _: False)
    result = hesscli.posterior(sine.model, data=(sine.x, sine.y))
    assert (result.laplace, result.variance.size) == (None, 19)
    assert "--layers" in result.why_no_laplace
    with pytest.raises(hesscli.LimitError, match="does not fit"):
        hesscli.posterior(sine.model, data=(sine.x, sine.y), loss="huber")
