"""The decoder's own pass, its Gauss-Newton step, and the sweeps that are made of them."""

from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.engine.compute import Compute
from hesscli.ensemble import candidates, joint, unsupervised
from hesscli.ensemble.cost import Ensemble, Observations
from hesscli.ensemble.decoder import Decoder
from hesscli.ensemble.gauss_newton import ReducedSystem
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.updates import Schedule, learn
from tests.ensemble.test_cost import assert_gradient_matches_differences
from tests.networks import relative_error


def random_ensemble(rng, variance, rule="gauss-hermite", chunk_rows=5):
    """Three sources, four units, five columns and nine rows."""
    settings = candidates.FactorSettings(3, 4, rule=rule)
    start = next(candidates.with_sources(rng.normal(size=(5, 9)), 3, settings)).learned.ensemble
    observations = replace(start.observations, compute=Compute(chunk_rows=chunk_rows))
    start = replace(start, observations=observations, noise=candidates.scale_prior(rng.uniform(0.1, 1, 5)))
    size = len(start.unknowns.mean)
    return start.at(Gaussians(rng.normal(size=size), variance * rng.uniform(0.1, 1, size)))


def only_pass(ensemble):
    decoder = Decoder(ensemble.observations, ensemble.unknowns, ensemble.noise.precision)
    (passed,) = decoder.map(lambda passed, _: passed)
    return passed


def shapes(seed, rows=120):
    """Radius, perimeter and area nearly fix one another, so the cost has a long and narrow valley."""
    rng = np.random.default_rng(seed)
    radius, other = np.exp(0.25 * rng.normal(size=rows)), rng.normal(size=rows)
    clean = np.c_[radius, radius * (1 + 0.05 * other), radius**2, other, radius + other]
    return clean + rng.normal(size=clean.shape) * [0.003, 0.003, 0.003, 0.3, 0.3]


@pytest.mark.parametrize("rule", ["gauss-hermite", "taylor"])
@pytest.mark.parametrize("variance", [0.01, 0.5])
def test_the_decoders_gradient(rule, variance):
    rng = np.random.default_rng(0)
    assert_gradient_matches_differences(random_ensemble(rng, variance, rule), rng)


@pytest.mark.parametrize("rule", ["gauss-hermite", "taylor"])
def test_the_decoders_misfit_is_the_general_one_plus_the_allowance(rule):
    ensemble = random_ensemble(np.random.default_rng(1), 0.2, rule, chunk_rows=9)
    own, passed = ensemble.observations, only_pass(ensemble)
    general = Observations(own.stack, own.rule, own.weight_count, own.targets).misfit(ensemble.unknowns)
    mean, variance = passed.decoder.b
    assert ensemble.misfit == pytest.approx(general + passed.allowance.sum(1) @ (mean**2 + variance)[:-1])
    whole = ensemble.noise.precision @ (ensemble.misfit - 9 * variance[-1]) / 2
    assert passed.row_costs().sum() == pytest.approx(whole)


@pytest.mark.parametrize("damping", [0, 1e-12])
def test_the_step_is_newtons_where_the_decoder_fits_exactly(damping):
    """There the Gauss-Newton matrix is the Hessian, which is taken here from differences of the gradient."""
    start = random_ensemble(np.random.default_rng(2), 1e-12, chunk_rows=9)
    targets = start.observations.targets + only_pass(start).errors
    observations = replace(start.observations, targets=targets, compute=Compute(chunk_rows=5))
    ensemble, (mean, variance) = replace(start, observations=observations), start.unknowns

    def gradient(shift):
        return ensemble.at_with_gradient(Gaussians(mean + shift, variance))[1].mean

    hessian = np.array([gradient(shift) - gradient(-shift) for shift in 1e-5 * np.eye(mean.size)]) / 2e-5
    hessian += np.diag(damping / variance * (np.arange(mean.size) < observations.weight_count))
    expected = -np.linalg.solve(hessian, gradient(0))
    step, gain = ReducedSystem(ensemble, np.ones(9)).step(damping)
    assert relative_error(step, expected) < 1e-4
    assert gain == pytest.approx(-expected @ gradient(0) / 2, rel=1e-4)


@pytest.mark.parametrize(
    "update", [joint._rescaled, lambda start: joint._with_sources_updated(start).ensemble]
)
def test_an_update_lowers_the_cost_and_keeps_the_misfit_true(update):
    start = random_ensemble(np.random.default_rng(3), 0.2)
    moved = update(start)
    assert moved.cost < start.cost
    assert moved.misfit == pytest.approx(moved.observations.misfit(moved.unknowns))


def test_a_narrow_valley_is_followed_to_its_end():
    rows = shapes(0)
    targets = ((rows - rows.mean(0)) / rows.std(0)).T
    start = next(candidates.with_sources(targets, 2, candidates.FactorSettings(2, 5, sweeps=300)))
    ensemble, costs, settled = learn(
        start.learned.ensemble, start.schedule, lambda _: None, sweeps=start.sweeps
    )
    assert settled and np.diff(costs).max() <= 0
    assert ensemble.cost - learn(ensemble, Schedule(300), lambda _: None).ensemble.cost < 0.02
    assert ensemble.sampled_cost(np.random.default_rng(0))[0] == pytest.approx(ensemble.cost, abs=5)
    plain = learn(start.learned.ensemble, replace(start.schedule, sweeps=600), lambda _: None)
    assert ensemble.cost < plain.ensemble.cost - 10


def test_a_flag_is_not_fitted_exactly():
    rng = np.random.default_rng(0)
    source = rng.normal(size=(100, 1))
    rows = np.c_[source * [1, -1, 2] + 0.1 * rng.normal(size=(100, 3)), source > 0]
    run = hesscli.factor(rows, sources=1, hidden=3, restarts=1).factors.run
    assert run.converged and run.moments_hold
    assert run.noise_stds == pytest.approx([0.1, 0.1, 0.1, 0.25], rel=0.25)


def test_one_huge_draw_counts_against_a_cost(monkeypatch):
    monkeypatch.setattr(Ensemble, "sampled_cost", lambda self, *_: (self.cost + 1e12, 1e12))
    assert unsupervised._bias(random_ensemble(np.random.default_rng(0), 0.1), 0) > 1e10


def test_a_decoder_too_wide_for_joint_sweeps_learns_by_plain_ones():
    result = hesscli.factor(shapes(0, 40)[:, :3], sources=1, hidden=40, restarts=1, sweeps=200)
    assert np.diff(result.costs).max() <= 0
    assert result.factors.restart_costs[0] < result.factors.costs_by_sources[0]
