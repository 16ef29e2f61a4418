"""The moments, the cost and its gradient, against differences, integration and sampling."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from hesscli.engine.compute import Compute
from hesscli.ensemble import supervised
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.priors import scale_prior, vector_prior
from hesscli.ensemble.rules import gauss_hermite
from hesscli.ensemble.stack import regression_stack
from hesscli.ensemble.updates import Schedule, learn
from hesscli.network.activations import ACTIVATIONS
from hesscli.network.records import LossSpec, dense_stack
from tests.ensemble import problems
from tests.networks import objective_of, relative_error

ROWS = 9


def random_model(rng, sizes, hidden, final="linear", bias=True):
    activations = [hidden] * (len(sizes) - 2) + [final]
    layers = [
        (rng.normal(size=shape), rng.normal(size=shape[1]) if bias else None, activation)
        for shape, activation in zip(pairwise(sizes), activations, strict=True)
    ]
    return dense_stack(layers, LossSpec("mse"))


def with_known_inputs(model, rng, rule="gauss-hermite"):
    x, y = (rng.normal(size=(ROWS, size)) for size in (model.inputs[0].shape[0], 2))
    x[0] = 0
    objective = objective_of(model, [x], [y])
    stack = regression_stack(objective)
    return widened(
        supervised.starting_ensemble(objective, stack, supervised.PosteriorSettings(rule=rule)), rng
    )


def widened(ensemble, rng):
    mean = ensemble.unknowns.mean
    return ensemble.at(Gaussians(mean, rng.uniform(0.01, 0.1, mean.size)))


def assert_gradient_matches_differences(ensemble, rng, step=1e-6):
    mean, variance = ensemble.unknowns
    _, gradient = ensemble.at_with_gradient(ensemble.unknowns)
    along_mean, along_variance = rng.normal(size=(2, mean.size)) * [np.ones(mean.size), variance]
    for d_mean, d_variance in ((along_mean, 0 * variance), (0 * mean, along_variance)):
        up, down = (
            ensemble.at(Gaussians(mean + h * d_mean, variance + h * d_variance)) for h in (step, -step)
        )
        expected = gradient.mean @ d_mean + (gradient.variance - 1 / (2 * variance)) @ d_variance
        assert (up.cost - down.cost) / (2 * step) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("rule", ["gauss-hermite", "taylor"])
@pytest.mark.parametrize("sizes", [(3, 2), (3, 4, 2), (3, 4, 5, 2)])
def test_gradient_of_a_tanh_stack(rule, sizes):
    rng = np.random.default_rng(0)
    assert_gradient_matches_differences(with_known_inputs(random_model(rng, sizes, "tanh"), rng, rule), rng)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "sigmoid", "elu", "gelu", "softplus", "relu6"])
@pytest.mark.parametrize("bias", [True, False])
def test_gradient_with_other_activations_also_at_the_output(activation, bias):
    rng = np.random.default_rng(1)
    model = random_model(rng, (3, 4, 5, 2), activation, activation, bias)
    assert_gradient_matches_differences(with_known_inputs(model, rng), rng)


def test_gradient_through_normalisation_and_a_frozen_layer():
    rng = np.random.default_rng(2)
    model = problems.chain(
        3,
        problems.dense("a", rng, 3, 4, "tanh"),
        problems.batch_normalisation("norm", rng, 4),
        replace(problems.dense("b", rng, 4, 4, "tanh"), trainable=False),
        problems.dense("c", rng, 4, 2),
    )
    assert_gradient_matches_differences(with_known_inputs(model, rng), rng)


@pytest.mark.parametrize(
    ("activation", "tolerance"), [("relu", 1e-8), ("leaky_relu", 1e-8), ("tanh", 0.01), ("softplus", 1e-6)]
)
def test_moments_of_an_activation_against_integration(activation, tolerance):
    function, mean, variance = ACTIVATIONS[activation], np.array([[-30, -1, -0.2, 0, 0.7, 40]]), 0.2
    grid = np.linspace(-9, 9, 100_001)
    weights = np.exp(-(grid**2) / 2) / np.exp(-(grid**2) / 2).sum()
    y = mean.T + np.sqrt(variance) * grid
    values = function.value(y, function.branch([y]))
    found_mean, found_variance, _ = gauss_hermite(function, mean, np.full(mean.shape, variance))
    assert found_mean[0] == pytest.approx(values @ weights, abs=tolerance)
    assert found_variance[0] == pytest.approx(values**2 @ weights - (values @ weights) ** 2, abs=tolerance)


def assert_chunks_change_nothing(whole):
    chunked = replace(whole, observations=replace(whole.observations, compute=Compute(chunk_rows=2)))

    def measured(ensemble):
        moved, gradient = ensemble.at_with_gradient(ensemble.unknowns)
        return np.concatenate([[moved.cost], *gradient])

    assert relative_error(measured(chunked), measured(whole)) < 1e-13


def test_chunks_change_nothing():
    rng = np.random.default_rng(3)
    assert_chunks_change_nothing(with_known_inputs(random_model(rng, (3, 4, 2), "tanh"), rng))


def log_density(x, mean, std):
    return -(((x - mean) / std) ** 2) / 2 - np.log(std * np.sqrt(2 * np.pi))


def test_the_cost_is_the_expectation_of_log_q_over_p():
    """Every unknown is drawn, hyperparameters included, and the network is written out by hand."""
    problem, rng, draws = problems.sine(1), np.random.default_rng(0), 4000
    objective = objective_of(problem.model, [problem.x], [problem.y])
    stack = regression_stack(objective)
    start = supervised.starting_ensemble(objective, stack, supervised.PosteriorSettings(fit=True))
    ensemble = learn(start, Schedule(200, hold_hyperparameters=20), lambda _: None).ensemble
    total = np.zeros(draws)

    def drawn(mean, variance):
        values = mean + np.sqrt(variance) * rng.normal(size=(draws, *mean.shape))
        total[:] += log_density(values, mean, np.sqrt(variance)).sum(1)
        return values

    def explain(children, prior):
        location, log_std = (hyperparameter(part)[..., None] for part in (prior.location, prior.log_std))
        total[:] -= log_density(children, location, np.exp(log_std)).sum((1, 2))

    def hyperparameter(part):
        if part.prior is None:
            return part.mean
        explain((values := drawn(part.mean, part.variance))[:, None], part.prior)
        return values

    w = drawn(*ensemble.unknowns)
    for positions, prior in ensemble.groups:
        explain(w[:, positions], prior)
    hidden = np.tanh(problem.x * w[:, None, :6] + w[:, None, 6:12])
    explain((problem.y - hidden @ w[:, 12:18, None] - w[:, None, 18:]).mT, ensemble.noise)
    assert total.std() / np.sqrt(draws) < 0.3
    assert total.mean() == pytest.approx(ensemble.cost, abs=3)


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: scale_prior(np.ones(4)), (4, 6)), (lambda: vector_prior(np.zeros(9)), (1, 9))],
)
def test_hyperparameters_reach_a_minimum_of_the_cost(make, shape):
    rng = np.random.default_rng(4)
    spreads = 10.0 ** np.arange(shape[0])[:, None]
    children, prior = Gaussians(3 + spreads * rng.normal(size=shape), np.full(shape, 0.01)), make()
    costs = [prior.cost(children)]
    for _ in range(100):
        prior = prior.updated(children)
        costs.append(prior.cost(children))
    assert np.diff(costs).max() < 1e-9
    for name in ("location", "log_std"):
        part = getattr(prior, name)
        for factor in (0.99, 1.01) if part.prior else ():
            for nudged in (
                replace(part, mean=part.mean * factor),
                replace(part, variance=part.variance * factor),
            ):
                assert replace(prior, **{name: nudged}).cost(children) > costs[-1]
