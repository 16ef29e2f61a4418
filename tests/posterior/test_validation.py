"""Error bars that are tuned and checked on held-out rows."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

import hesscli
from hesscli.analysis import structures, validation
from hesscli.engine.evaluation import predict
from hesscli.network.records import LossSpec
from tests.commands import run, run_json
from tests.posterior.trained import overfitted_classifier, overfitted_regression
from tests.small_models import stack, two_heads
from tests.spectrum.problems import problem_of, saved


def label_probabilities(probabilities, labels):
    if probabilities.shape[1] == 1:
        probabilities = np.c_[1 - probabilities, probabilities]
    return probabilities, probabilities[np.arange(len(labels)), labels]


def scores(probabilities, labels):
    """The NLL and the expected calibration error."""
    every, own = label_probabilities(probabilities, labels)
    gaps, bins = every.max(1) - (every.argmax(1) == labels), np.minimum(10 * every.max(1), 9).astype(int)
    return -np.log(own).mean(), sum(abs(gaps[bins == k].sum()) for k in range(10)) / len(labels)


@pytest.mark.parametrize("structure", ["full", "kronecker", "last-layer"])
def test_an_overfitted_regression_covers_fresh_rows_as_a_gaussian_should(structure):
    problem, x, y = overfitted_regression()
    settings = {"structure": structure, "sweeps": 1, "predict": np.r_[x[1000:], 5 * x[1000:]]}
    result = hesscli.posterior(problem, validate=(x[:1000], y[:1000]), **settings)
    bars, (score,) = result.new_rows.error_bars[0], result.validation.outputs
    assert 0.62 < score.tuned.coverage < 0.76 and score.plain.coverage < 0.3
    assert 0.62 < np.mean(np.abs(bars.mean[:1000] - y[1000:]) <= bars.std[:1000]) < 0.76
    assert bars.output_std[1000:].mean() > 2 * bars.output_std[:1000].mean()
    assert result.noise_std**2 == pytest.approx(np.mean(bars.std**2 - bars.weight_std**2))
    assert result.variance is result.laplace.gaussian.variance
    errors = y[:1000] - predict(problem.network, [x[:1000]])[0]
    assert score.plain.nll == pytest.approx(-norm.logpdf(errors, scale=result.setting.loss**0.5).mean())


@pytest.mark.parametrize("structure", ["full", "kronecker"])
@pytest.mark.parametrize("final", ["softmax", "sigmoid"])
def test_a_classifier_keeps_its_own_probabilities_until_held_out_rows_improve_them(final, structure):
    problem, x, y = overfitted_classifier(final)
    own = predict(problem.network, [x])[0]
    plain = hesscli.posterior(problem, structure=structure, predict=x).new_rows.error_bars[0]
    assert plain.mean == pytest.approx(own)
    result = hesscli.posterior(problem, structure=structure, validate=(x[:400], y[:400]), predict=x[400:])
    fresh = scores(result.new_rows.error_bars[0].mean, y[400:])[0]
    assert max(fresh, result.validation.nll) < 0.7 < result.validation.plain_nll / 2
    assert result.verdict.headline.startswith("Error bars tuned") and not result.cautions


@pytest.mark.parametrize("final", ["softmax", "sigmoid"])
def test_each_fold_is_scored_with_the_prior_that_the_others_chose(final):
    problem, x, y = overfitted_classifier(final)
    problem = problem.at(problem.weights / 2)  # so that no plain probability rounds to 1
    (score,) = hesscli.posterior(problem, validate=(x[:60], y[:60])).validation.outputs
    folds = np.split(order := np.random.default_rng(0).permutation(60), 5)
    crossed = [
        hesscli.posterior(problem, validate=(np.delete(x[:60], k, 0), np.delete(y[:60], k)), predict=x[k])
        for k in folds
    ]
    probabilities = np.concatenate([result.new_rows.error_bars[0].mean for result in crossed])
    assert score.tuned[:2] == pytest.approx(scores(probabilities, y[order]))
    assert score.plain[:2] == pytest.approx(scores(predict(problem.network, [x[:60]])[0], y[:60]))


def test_a_network_that_fits_its_rows_to_round_off_is_still_tuned():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(620, 30))
    y = x[:, :1] + 0.5 * rng.normal(size=(620, 1))
    problem = problem_of([(np.linalg.lstsq(x[:20], y[:20])[0], None, "linear")], x[:20], y[:20])
    result = hesscli.posterior(problem, validate=(x[20:], y[20:]), sweeps=1)
    assert 0.62 < result.validation.outputs[0].tuned.coverage < 0.76 and result.noise_std > 0.01
    problem, x, y = overfitted_classifier()
    saturated = hesscli.posterior(problem.at(3 * problem.weights), validate=(x, y))
    assert saturated.setting.loss < 1e-12 and saturated.validation.nll < 0.7


def test_tuning_by_draws_of_the_weights_does_as_well(monkeypatch):
    problem, x, y = overfitted_classifier()
    exact = hesscli.posterior(problem, structure="kronecker", validate=(x[:200], y[:200])).validation
    monkeypatch.setattr(
        structures.LaplacePlan, "draws", lambda _, rows, values, ratios=1: 16 if ratios > 1 else 64
    )
    drawn = hesscli.posterior(problem, structure="kronecker", validate=(x[:200], y[:200])).validation
    assert drawn.nll == pytest.approx(exact.nll, rel=0.05) and drawn.nll != exact.nll


@pytest.mark.parametrize("given", [{"alpha": 500.0}, {"beta": 2.0}, {"alpha": 500.0, "beta": 2.0}])
def test_a_given_precision_is_kept_and_the_other_is_tuned(given):
    problem, x, y = overfitted_regression()
    result = hesscli.posterior(problem, validate=(x[:600], y[:600]), sweeps=1, **given)
    found = result.laplace.gaussian
    assert {name: getattr(found, name) for name in given} == given
    assert (0.62 < result.validation.outputs[0].tuned.coverage < 0.76) == (len(given) == 1)
    assert any("do not match" in text for text in result.cautions) == (len(given) == 2)


def test_each_of_several_outputs_is_tuned_and_scored():
    rng, model = np.random.default_rng(0), two_heads()

    def rows(count, noise):
        left, right = rng.normal(size=(count, 2)), rng.normal(size=(count, 3))
        kind, size = predict(hesscli.load(model).network, [left, right])
        return {"left": left, "right": right, "kind": kind.argmax(1), "size": rng.normal(size, noise)}

    result = hesscli.posterior(model, data=rows(100, 0.1), validate=rows(600, 0.5))
    kind, size = result.validation.outputs
    assert result.noise_std == pytest.approx(0.5, rel=0.15) and 0.62 < size.tuned.coverage < 0.76
    keys = result.to_dict()["validation"]
    assert (keys["nll"], keys["ece"], keys["coverage"]) == (
        kind.tuned.nll + size.tuned.nll,
        kind.tuned.ece,
        size.tuned.coverage,
    )


@pytest.mark.parametrize("is_tuned", [False, True])
def test_columns_with_other_noises_are_each_covered(is_tuned):
    rng, noises = np.random.default_rng(0), np.array([1, 0.3, 0.01])
    x = rng.normal(size=(2600, 4))
    y = x[:, :3] + noises * rng.normal(size=(2600, 3))
    problem = problem_of([(np.linalg.lstsq(x[:300], y[:300])[0], None, "linear")], x[:300], y[:300])
    held_out = (x[300:600], y[300:600]) if is_tuned else None
    result = hesscli.posterior(problem, structure="full", validate=held_out, predict=x[600:], sweeps=1)
    bars = result.new_rows.error_bars[0]
    assert np.mean(np.abs(bars.mean - y[600:]) <= bars.std, 0) == pytest.approx([0.68] * 3, abs=0.06)
    assert result.noise_std**2 == pytest.approx(np.mean(bars.std**2 - bars.weight_std**2))


def test_where_the_rows_cannot_tell_priors_apart_the_evidences_is_kept():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 3))
    y = x.sum(1, keepdims=True) + rng.normal(size=(600, 1))
    problem = problem_of([(np.linalg.lstsq(x[:400], y[:400])[0], None, "linear")], x[:400], y[:400])
    plain, tuned = (hesscli.posterior(problem, validate=v, sweeps=1) for v in (None, (x[400:], y[400:])))
    assert tuned.laplace.gaussian.alpha == pytest.approx(plain.laplace.gaussian.alpha, rel=0.35)
    assert tuned.cautions and tuned.verdict.tone == "good"  # the unfinished method gave none of its figures


def test_without_held_out_rows_an_overfitted_regression_is_undecided():
    result = hesscli.posterior(overfitted_regression()[0], sweeps=1)
    assert result.verdict.headline.startswith("Undecided how wide") and "held-out" in result.cautions[0]


def test_a_noise_that_the_network_predicts_is_scaled():
    rng, model = np.random.default_rng(0), stack((2, 4), "linear", "gaussian_nll_log_std")
    x = rng.normal(size=(1200, 2))
    means, log_stds = np.split(predict(hesscli.load(model).network, [x])[0], 2, 1)
    y = rng.normal(means, np.exp(log_stds) * np.repeat([1, 3], 600)[:, None])
    result = hesscli.posterior(model, data=(x[:600], y[:600]), validate=(x[600:], y[600:]), predict=x[:5])
    assert result.new_rows.error_bars[0].std == pytest.approx(3 * np.exp(log_stds[:5]), rel=0.15)
    assert 0.62 < result.validation.outputs[0].tuned.coverage < 0.76


def test_a_held_out_rows_sample_weight_counts_and_label_smoothing_does_not():
    problem, x, y = overfitted_classifier()
    (output,), weights = problem.model.outputs, np.arange(60) % 4
    smoothed = replace(output, loss=LossSpec("categorical_crossentropy", {"label_smoothing": 0.1}))
    data = problem.data.inputs[0], problem.data.targets[0]
    found = hesscli.posterior(
        replace(problem.model, outputs=(smoothed,)), data=data, validate=(x[:60], y[:60], weights)
    )
    own = label_probabilities(predict(problem.network, [x[:60]])[0], y[:60])[1]
    assert found.validation.plain_nll == pytest.approx(np.average(-np.log(own), weights=weights))
    assert found.validation.rows == 45 and "too few" in found.cautions[0]


def test_held_out_rows_are_prepared_as_the_training_rows_were(tmp_path):
    problem, x, y = overfitted_regression()
    raw = 50 + 10 * np.c_[np.r_[problem.data.inputs[0], x[:300]], np.r_[problem.data.targets[0], y[:300]]]
    scaled = (raw - raw[:60].mean(0)) / raw[:60].std(0)
    np.savetxt(tmp_path / "train.csv", raw[:60], delimiter=",", header="a,b,c,d,e,f,y", comments="")
    np.savetxt(tmp_path / "val.csv", raw[60:, ::-1], delimiter=",", header="y,f,e,d,c,b,a", comments="")
    settings = {"target": "y", "standardize": True, "scale_target": True, "predict": tmp_path / "val.csv"}
    found = hesscli.posterior(
        problem.model, data=tmp_path / "train.csv", validate=tmp_path / "val.csv", sweeps=1, **settings
    )
    pairs = [(rows[:, :6], rows[:, 6:]) for rows in (scaled[:60], scaled[60:])]
    expected = hesscli.posterior(
        problem.model, data=pairs[0], validate=pairs[1], predict=pairs[1][0], sweeps=1
    )
    assert found.validation.nll == pytest.approx(expected.validation.nll)
    bars, unit = found.new_rows.error_bars[0], raw[:60, 6].std()
    assert bars.output_std == pytest.approx(unit * expected.new_rows.error_bars[0].output_std)
    assert f"or {unit * found.noise_std:.3g} in" in found.verdict.detail


def test_rows_too_many_to_afford_are_sampled_and_counted(monkeypatch):
    problem, x, y = overfitted_classifier()
    monkeypatch.setattr(validation, "_MAX_VARIANCES", 0)
    result = pickle.loads(pickle.dumps(hesscli.posterior(problem, validate=(x, y))))
    assert result.validation.rows == 50 and "a sample of 50 of 800 held-out rows" in str(result)


def test_the_command_reports_both_predictions_and_draws_the_reliability_diagram(tmp_path):
    problem, x, y = overfitted_classifier()
    np.savez(tmp_path / "val.npz", x=x, y=y)
    words = ("posterior", saved(problem, tmp_path / "m.h5"), "--validate", tmp_path / "val.npz")
    keys = run_json(*words, "--html", tmp_path / "page.html")["validation"]
    assert keys["nll"] < keys["plain_nll"] - keys["gain_error"] and keys["ece"] < keys["plain_ece"] / 2
    assert keys["coverage"] is None and "Reliability of" in (tmp_path / "page.html").read_text()
    assert max(map(len, run(*words).stdout.splitlines())) <= 80


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--validate", "m.h5"], "training rows again"),
        (["--data", "val.npz", "--rows", 5, "--validate", "val.npz"], "training rows again"),
        (["--validate", "x.npy"], "have no targets"),
        (["--validate", "one.npz"], "two rows"),
        (["--validate", "val.npz", "--loss", "mae"], "the loss mae is not one"),
        (["--validate", "val.npz", "--no-laplace"], "drop --no-laplace"),
        (["--validate", "val.npz", "--save", "val.npz"], "it is an input"),
        (["--structure", "diagonal"], "is not one of"),
    ],
)
def test_wrong_usage(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(9, 1))
    saved(problem_of([([[1.0]], None, "linear")], x, x**2), "m.h5")
    np.save("x.npy", x + 1), np.savez("val.npz", x=x + 1, y=x), np.savez("one.npz", x=x[:1], y=x[:1])
    result = run("posterior", "m.h5", *words)
    assert result.exit_code == 2 and message in result.stderr and result.stderr.count("\n") == 1
