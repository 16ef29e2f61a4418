"""Each structure of Laplace's method against its matrix, inverted whole, and the choice among them."""

from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner, precisions, structures
from hesscli.analysis.laplace import laplace
from hesscli.analysis.likelihood import likelihood_of
from hesscli.analysis.structures import plan_laplace
from hesscli.engine import kronecker
from hesscli.engine.operators import GaussNewton, Kronecker
from hesscli.network.records import Layer
from tests.commands import run, run_json
from tests.engine.test_kronecker import SPARSE, masked_sequences
from tests.engine.test_optimised import Convnet
from tests.ensemble.problems import batch_normalisation, chain, closed_form, dense
from tests.loaders.saved_by_keras import REFERENCE
from tests.network.test_ties import Case
from tests.networks import dense_objective, output_jacobians, relative_error
from tests.spectrum.problems import problem_of, random_problem, reference, saved

ALPHA, BETA = 0.7, 3.0
OBJECTIVES = {
    "dense": lambda: dense_objective([5, 6, 3], rows=8),
    "sequences": lambda: masked_sequences(2),
    "tied": lambda: Case("language model").objective,
    "frozen rows": lambda: Case("frozen kernel").objective,
    "table as kernel": lambda: Case("table as kernel").objective,
    **{f"convnet {seed}": lambda seed=seed: Convnet(seed).objective() for seed in (1, 4, 9)},
}


def fitted(objective, form):
    """The Gaussian in one form, and the covariance that it should hold."""
    plan = plan_laplace(objective, "kronecker", False, 0)._replace(form=form)
    operator = Kronecker if form == "kronecker" else GaussNewton
    precision = BETA * operator(likelihood_of(objective)[0]).dense() + ALPHA * np.eye(objective.size)
    return laplace(objective, plan, ALPHA, BETA).gaussian, np.linalg.inv(precision)


def output_variances(objective, covariance):
    jacobians = output_jacobians(objective.network, objective.data.inputs)[1]
    return np.einsum("nvw,nvw->nv", jacobians @ covariance, jacobians)


@pytest.mark.parametrize("form", ["dense", "gram", "kronecker"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_form_is_the_inverse_of_its_matrix(name, form):
    objective = OBJECTIVES[name]()
    gaussian, covariance = fitted(objective, form)
    network, inputs, predictive = objective.network, objective.data.inputs, gaussian.predictive
    assert relative_error(gaussian.variance, covariance.diagonal()) < 1e-9
    assert gaussian.effective_weights == pytest.approx(objective.size - ALPHA * np.trace(covariance))
    expected = output_variances(objective, covariance)
    assert relative_error(predictive.moments(network, inputs, 0).variance, expected) < 1e-9
    tried = predictive.trial_variances(network, inputs, network.outputs[0].node, np.array([1, ALPHA / BETA]))
    assert relative_error(tried[..., 2] / BETA, expected) < 1e-9
    root = predictive.covariance.draws(np.eye(objective.size), ALPHA / BETA)
    assert relative_error(root.T @ root / BETA, covariance) < 1e-9


@pytest.mark.parametrize("folder", REFERENCE, ids=lambda folder: folder.name)
def test_kronecker_error_bars_through_every_kind_of_layer(folder):
    objective = reference(folder)[0].objective()
    plan, network = plan_laplace(objective, "kronecker", False, 0), objective.network
    predictive = laplace(objective, plan, ALPHA, 1.0).gaussian.predictive
    precision = Kronecker(likelihood_of(objective, 1.0)[0]).dense() + ALPHA * np.eye(objective.size)
    found = predictive.trial_variances(
        network, objective.data.inputs, network.outputs[0].node, np.array([ALPHA])
    )
    assert relative_error(found[..., 1], output_variances(objective, np.linalg.inv(precision))) < 1e-9


def test_factors_that_are_cut_into_blocks_still_invert(monkeypatch):
    monkeypatch.setattr(kronecker, "MAX_SIDE", 4)
    objective = OBJECTIVES["dense"]()
    gaussian, covariance = fitted(objective, "kronecker")
    found = gaussian.predictive.moments(objective.network, objective.data.inputs, 0)
    assert relative_error(found.variance, output_variances(objective, covariance)) < 1e-12


@pytest.mark.parametrize("column", [1, 1e7])
@pytest.mark.parametrize("structure", ["full", "kronecker", "last-layer"])
def test_a_linear_model_has_one_posterior_in_every_structure_even_beside_a_raw_column(structure, column):
    rng, scales = np.random.default_rng(0), np.array([1, column, 1, 1])
    x = rng.normal(size=(60, 4))
    y = x @ rng.normal(size=(4, 2)) + 0.1 * rng.normal(size=(60, 2))
    w, design = closed_form(x, y).mean.reshape(5, 2), np.c_[x, np.ones(60)]
    problem = problem_of([(w[:4] / scales[:, None], w[4], "linear")], x * scales, y)
    result = hesscli.posterior(problem, structure=structure, predict=x[:5] * scales, sweeps=1)
    found = result.laplace.gaussian
    prior = found.alpha / np.r_[scales, 1] ** 2  # of the weights of x itself
    covariance = np.linalg.inv(found.beta * design.T @ design + np.diag(prior))
    assert found.effective_weights == pytest.approx(2 * (5 - prior @ covariance.diagonal()))
    assert found.alpha * np.sum(problem.weights**2) == pytest.approx(found.effective_weights)
    expected = np.einsum("ni,ij,nj->n", design[:5], covariance, design[:5])
    assert result.new_rows.error_bars[0].output_std[:, 0] ** 2 == pytest.approx(expected)


def test_the_newton_gain_of_kronecker_factors_is_a_lower_bound():
    objective = Convnet(4).objective()
    least, whole = (fitted(objective, form)[0].newton_gain for form in ("kronecker", "dense"))
    assert whole / 10 < least <= whole


def test_binned_eigenvalues_give_the_same_prior(monkeypatch):
    problem = random_problem((20, 30, 3), rows=100)
    exact = hesscli.posterior(problem, structure="kronecker").laplace.gaussian.alpha
    monkeypatch.setattr(precisions, "_MAX_EIGENVALUES", 0)
    binned = hesscli.posterior(problem, structure="kronecker").laplace.gaussian.alpha
    assert binned == pytest.approx(exact, rel=1e-5) and binned != exact


def test_the_last_layer_is_the_posterior_of_that_layer_with_the_others_held():
    rng = np.random.default_rng(0)
    layers = dense("a", rng, 3, 4, "tanh"), dense("b", rng, 4, 3), batch_normalisation("norm", rng, 3)
    problem = hesscli.load(chain(3, *layers, loss=SPARSE), data=(rng.normal(size=(40, 3)), np.arange(40) % 3))
    found = hesscli.posterior(problem, structure="last-layer", alpha=50)
    chosen = hesscli.posterior(problem, layers="b,norm", alpha=50)
    assert found.variance == pytest.approx(np.r_[np.zeros(16), chosen.variance])
    assert found.own_rows.error_bars[0].output_std == pytest.approx(chosen.own_rows.error_bars[0].output_std)
    assert "last-layer (b, norm)" in str(found) and "among 21" in found.verdict.headline


def convnet(rows):
    """The MNIST example of Keras: 34,826 weights."""
    rng, layers = np.random.default_rng(0), []
    for index, shape in enumerate([(3, 3, 1, 32), (3, 3, 32, 64)]):
        weights = {"kernel": rng.normal(size=shape) / np.sqrt(9 * shape[2]), "bias": np.zeros(shape[3])}
        layers += [
            Layer(f"conv{index}", "Conv2D", {"activation": "relu"}, weights),
            Layer(f"pool{index}", "MaxPooling2D"),
        ]
    head = Layer("flat", "Flatten"), dense("head", rng, 1600, 10, "softmax")
    data = rng.random((rows, 28, 28, 1)), np.arange(rows) % 10
    return hesscli.load(chain((28, 28, 1), *layers, *head, loss=SPARSE), data=data).objective()


def test_a_convnet_whose_matrix_fits_in_memory_but_takes_an_hour_gets_a_quick_structure(monkeypatch):
    monkeypatch.setattr(planner, "fits_in_memory", lambda _: True)
    objective = convnet(256)
    plan = plan_laplace(objective, None, False, 0)
    assert plan.structure == "kronecker" and plan.cost < planner.MAX_FLOPS / 30
    assert plan_laplace(objective, "full", False, 0).form == "gram"
    assert plan_laplace(objective, None, False, 10**6).structure == "last-layer"
    assert (
        plan_laplace(replace(objective, data=objective.data.take(slice(20))), None, False, 0).form == "gram"
    )


def test_a_regression_never_falls_back_on_its_last_layer():
    assert (
        plan_laplace(dense_objective([100, 100, 1], rows=9000), None, False, 10**9).structure == "kronecker"
    )


def test_the_report_names_the_structure_that_the_planner_chose(monkeypatch, tmp_path):
    path = saved(random_problem(), tmp_path / "model.h5")
    assert run_json("posterior", path)["structure"] == "full"
    monkeypatch.setattr(planner, "matrix_cost", lambda *_: np.inf)
    monkeypatch.setattr(structures, "_MAX_GRAM_VALUES", 0)
    assert run_json("posterior", path)["laplace"]["matrix"] == "kronecker"
    assert "kronecker, chosen for the model's size" in run("posterior", path).stdout
    refused = run("posterior", path, "--structure", "full")
    assert refused.exit_code == 2 and "does not fit in memory" in refused.stderr


def test_ensemble_learning_is_left_out_where_it_would_take_long_unless_it_is_asked_for(monkeypatch):
    problem = random_problem(final="linear", loss="mse")
    monkeypatch.setattr(planner, "MAX_FLOPS", 1e6)
    result = hesscli.posterior(problem)
    assert result.ensemble is None and "--sweeps" in result.why_no_ensemble and result.noise_std
    assert len(hesscli.posterior(problem, sweeps=3).costs) == 3
    assert len(hesscli.posterior(problem, fit=True).costs) == 40
