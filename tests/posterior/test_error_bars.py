"""What predictions say far from the data, and that the verdict tells one story."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

import hesscli
from hesscli.analysis import structures
from hesscli.analysis.readout import Readout
from hesscli.engine.evaluation import predict
from hesscli.network.records import Call, Layer, Ref
from hesscli.report.posterior import document
from tests.commands import run, run_json
from tests.engine.test_kronecker import SPARSE
from tests.ensemble.problems import chain, dense
from tests.posterior.trained import overfitted_regression, softmax_regression
from tests.pt2 import fixtures as pt2
from tests.small_models import token_model
from tests.spectrum.problems import problem_of, random_problem, saved

ALPHA = 0.5


def sampled_logits(problem, x):
    """A softmax regression's logits, drawn by its textbook Hessian: (draws, rows, classes)."""
    weights, design = (
        problem.weights.reshape(3, -1),
        np.c_[problem.data.inputs[0], np.ones(len(problem.data))],
    )
    precision = ALPHA * np.eye(weights.size)
    for row, p in zip(design, softmax(design @ weights, axis=1), strict=True):
        precision += np.kron(np.outer(row, row), np.diag(p) - np.outer(p, p))
    draws = np.random.default_rng(0).multivariate_normal(weights.ravel(), np.linalg.inv(precision), 100_000)
    return np.c_[x, np.ones(len(x))] @ draws.reshape(-1, *weights.shape)


FAR = np.array([[0.3, 0.1], [1.5, 1.0], [40, 25], [400, 250], [-60, 90]])


@pytest.mark.parametrize("ending", ["softmax", "linear", "log_softmax", "reshaped"])
def test_a_classifiers_error_bars_are_those_of_sampling_its_posterior_however_far_the_row(ending):
    problem = softmax_regression()
    logits = sampled_logits(problem, FAR)
    (layer,), data = problem.model.layers, (problem.data.inputs[0], problem.data.targets[0])
    layers = [replace(layer, options={"activation": ending})]
    if ending == "reshaped":
        layers, data = (
            [layer, Layer("shape", "Reshape", {"target_shape": [1, 3]})],
            (data[0], data[1][:, None]),
        )
    model = chain(2, *layers, loss=SPARSE)
    (bars,) = hesscli.posterior(model, data=data, alpha=ALPHA, predict=FAR).new_rows.error_bars
    assert bars.output_std == pytest.approx(logits.std(0), rel=0.01)
    assert bars.mean == pytest.approx(predict(hesscli.load(model).network, [FAR])[0].reshape(5, 3))
    assert bars.probabilities == pytest.approx(softmax(logits.mean(0), axis=1), abs=0.01)
    assert bars.probability_std == pytest.approx(softmax(logits, axis=2).std(0), abs=0.04)
    assert bars.probabilities[3].max() > 1 - 1e-9 and bars.probability_std[3].max() > 0.2
    if ending in ("softmax", "reshaped"):
        assert np.array_equal(bars.std, bars.probability_std)


@pytest.mark.parametrize(("final", "margin"), [("sigmoid", [36.0]), ("softmax", [36.0, 0])])
def test_a_change_of_class_too_rare_for_the_draws_still_counts(final, margin):
    network = hesscli.load(chain(2, dense("a", np.random.default_rng(0), 2, len(margin), final))).network
    variance = 100 / len(margin)  # so that the margin's is 100
    found = Readout.of(network, 0, None).variances(
        np.array([margin]), variance * np.eye(len(margin))[None], 0
    )
    z = np.linspace(-9, 9, 4001)
    truth = np.sum(expit(-36 - 10 * z) ** 2 * np.exp(-z * z / 2)) / np.sum(np.exp(-z * z / 2))
    assert found.ravel() == pytest.approx([truth] * len(margin), rel=0.3)


def test_a_mean_of_softmaxes_is_not_linearised_either():
    rng = np.random.default_rng(0)
    model = chain(
        2,
        dense("a", rng, 2, 3, "softmax"),
        dense("b", rng, 2, 3, "softmax"),
        Layer("mean", "Average"),
        loss=SPARSE,
    )
    calls = (model.calls[0], Call("b", "b", (Ref("input"),)), Call("mean", "mean", ([Ref("a"), Ref("b")],)))
    problem = hesscli.load(replace(model, calls=calls), data=(rng.normal(size=(9, 2)), np.arange(9) % 3))
    result = hesscli.posterior(problem, structure="kronecker", alpha=1, predict=1e4 * FAR)
    (bars,) = result.new_rows.error_bars
    assert bars.output_std.shape == (5, 6) and bars.weight_std.max(1).min() > 0.1
    assert "Likeliest class" in str(result)
    with pytest.raises(hesscli.InputError, match="to end in logits"):
        hesscli.posterior(problem, validate=(FAR, np.arange(5) % 3))


@pytest.mark.parametrize(("final", "loss"), [("softmax", "categorical_crossentropy"), ("linear", "mse")])
def test_outputs_too_many_to_take_one_by_one_are_drawn_and_called_estimates(final, loss, monkeypatch):
    problem = random_problem((4, 6, 5), final=final, loss=loss)
    settings = {"structure": "kronecker", "alpha": 3, "predict": problem.data.inputs[0], "sweeps": 1}
    exact = hesscli.posterior(problem, **settings).new_rows.error_bars[0]
    monkeypatch.setattr(structures.LaplacePlan, "draws", lambda *_: 4000)
    result = hesscli.posterior(problem, **settings)
    drawn = result.new_rows.error_bars[0]
    assert (exact.draws, drawn.draws) == (None, 4000) and "estimates, from 4000 draws" in " ".join(
        str(result).split()
    )
    assert drawn.mean == pytest.approx(exact.mean)
    assert drawn.output_std == pytest.approx(exact.output_std, rel=0.06)
    assert drawn.weight_std == pytest.approx(exact.weight_std, rel=0.06, abs=0.03)  # both are sampled


def test_new_and_held_out_sequences_may_have_another_length():
    rng = np.random.default_rng(0)
    problem = hesscli.load(token_model(), data=(rng.integers(7, size=(20, 3)), np.arange(20) % 3))
    new, held_out = rng.integers(7, size=(4, 3)), (rng.integers(7, size=(30, 5)), np.arange(30) % 3)
    once, twice = (
        hesscli.posterior(problem, structure="kronecker", validate=held_out, predict=x).new_rows.error_bars[0]
        for x in (new, np.tile(new, 2))
    )
    assert twice.output_std == pytest.approx(once.output_std)  # the model takes the mean of the steps


def test_the_table_of_a_classifier_names_each_rows_class(tmp_path):
    np.save(tmp_path / "new.npy", FAR)
    words = ("posterior", saved(softmax_regression(), tmp_path / "m.h5"), "--predict", tmp_path / "new.npy")
    shown = run(*words, "--classes", "0,1,2").stdout
    assert "Logit std" in shown and "the network's own" in " ".join(shown.split())
    assert np.shape(run_json(*words)["predictions"][0]["output_std"]) == (5, 3)


def test_a_class_without_a_name_is_shown_as_its_label():
    problem = softmax_regression()
    labels = predict(problem.network, [FAR])[0].argmax(1)
    table = str(hesscli.posterior(problem, predict=FAR)).split("Likeliest class")[1].splitlines()[1:6]
    assert [line.split()[1] for line in table] == list(map(str, labels))


def test_the_plot_of_a_few_new_rows_numbers_them_as_the_table_does():
    result = hesscli.posterior(softmax_regression(), predict=FAR[::-1])
    [series] = document(result).sections[-1].parts[-1].series
    assert series.x.tolist() == [1, 2, 3, 4, 5]
    assert series.y.tolist() == result.new_rows.error_bars[0].output_mean.max(1).tolist()


@pytest.mark.parametrize(
    ("count", "unusual", "headline"),
    [
        (2, [], "effective weights"),
        (3, [2], "Distrust row 3"),
        (5, [2, 3, 4], "Distrust 3 of the 5 new rows"),
    ],
)
def test_the_verdict_names_the_new_rows_that_are_far_from_the_data(count, unusual, headline):
    result = hesscli.posterior(softmax_regression(), predict=FAR[:count])
    assert result.to_dict()["unusual_rows"] == unusual and headline in result.verdict.headline
    assert str(result).count("  unusual\n") == len(unusual)


def test_no_fitted_row_is_far_from_the_data_however_long_their_tail():
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=(3000, 4))
    y = x.sum(1, keepdims=True) + rng.normal(size=(3000, 1))
    problem = problem_of([(np.ones((4, 1)), np.zeros(1), "linear")], x, y)
    result = hesscli.posterior(problem, predict=np.r_[x, 3 * x.max(0, keepdims=True)], sweeps=1)
    assert result.unusual_rows.tolist() == [3000]


def test_an_overfitted_regressions_own_rows_are_no_yardstick_for_new_ones():
    problem, x, y = overfitted_regression()
    new = np.r_[x[:50], 30 * x[50:51]]
    assert hesscli.posterior(problem, predict=new, sweeps=1).unusual_rows is None
    result = hesscli.posterior(problem, predict=new, validate=(x[100:400], y[100:400]), sweeps=1)
    assert result.unusual_rows.tolist() == [50]


def noise_of(bars):
    return np.sqrt(np.mean(bars.std**2 - bars.weight_std**2))


def test_the_verdicts_noise_is_that_of_the_predictions_where_ensemble_learning_takes_all_for_noise():
    problem, x, _ = overfitted_regression()
    result = hesscli.posterior(problem, predict=x[:5])
    assert result.ensemble.run.noise_std > problem.data.targets[0].std()
    assert result.leading == "laplace" and result.laplace.gaussian.log_evidence > result.ensemble.log_evidence
    assert result.noise_std == pytest.approx(noise_of(result.new_rows.error_bars[0]))
    assert f"noise std is {result.noise_std:.3g}" in result.verdict.detail
    assert any("--validate" in text for text in result.cautions)


def test_ensemble_learning_leads_where_its_evidence_is_the_higher():
    """It has a noise for each column, and Laplace's method one for both."""
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(200, 2)), rng.normal(size=(2, 2))
    problem = problem_of([(kernel, None, "linear")], x, x @ kernel + [1, 0.01] * rng.normal(size=(200, 2)))
    result = hesscli.posterior(problem, predict=x[:5])
    assert result.leading == result.new_rows.error_bars[0].method == "ensemble"
    assert result.noise_std == pytest.approx(noise_of(result.new_rows.error_bars[0]))
    assert str(result).index("mean-field variational inference") < str(result).index("Laplace approximation")


def change_from_replacing(problem, units):
    """The sum of the outputs' squared changes, when some hidden units of a ReLU network take their means."""
    first, last = (layer.weights for layer in problem.model.layers)
    hidden = np.maximum(problem.data.inputs[0] @ first["kernel"] + first["bias"], 0)
    return np.sum(((hidden - hidden.mean(0))[:, units] @ last["kernel"][units]) ** 2)


def test_units_that_are_each_negligible_are_not_all_called_off():
    rng = np.random.default_rng(0)
    x, share = rng.normal(size=(200, 1)), np.linspace(0.5, 1.5, 30)[:, None] * 0.003
    layers = [(np.ones((1, 30)), np.zeros(30), "relu"), (share, np.zeros(1), "linear")]
    problem = problem_of(layers, x, share.sum() * np.maximum(x, 0) + 0.1 * rng.normal(size=(200, 1)))
    result = hesscli.posterior(problem, sweeps=30)
    off, error = result.ensemble.run.switched_off["dense"], result.setting.loss
    assert max(change_from_replacing(problem, [unit]) for unit in range(30)) < error
    assert (
        change_from_replacing(problem, off) < error < change_from_replacing(problem, np.arange(len(off) + 1))
    )
    assert 0 < len(off) < 10


def test_a_noise_far_above_the_errors_excuses_no_unit():
    problem, _, _ = overfitted_regression()
    result = hesscli.posterior(problem, laplace=False)
    assert change_from_replacing(problem, result.ensemble.run.switched_off["dense"]) <= result.setting.loss


def test_an_output_of_several_axes_is_labelled_by_each():
    problem = pt2.problem("segmentation")
    result = hesscli.posterior(problem, structure="last-layer", predict=problem.data.inputs[0][:1])
    output = problem.network.outputs[0]
    assert len(output.shape) > 1 and f"{output.name}{[0] * (len(output.shape) - 1) + [1]}" in str(result)
