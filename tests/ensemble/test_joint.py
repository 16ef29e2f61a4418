"""The decoder's Gauss-Newton step, and the sweeps that are made of it."""

from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.engine.compute import Compute
from hesscli.ensemble import candidates, joint, unsupervised
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.gauss_newton import ReducedSystem
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.updates import Schedule, learn
from tests.commands import run
from tests.ensemble.test_decoder import only_pass, random_ensemble
from tests.networks import relative_error


def shapes(seed, rows=120):
    """Radius, perimeter and area nearly fix one another, so the cost has a long and narrow valley."""
    rng = np.random.default_rng(seed)
    radius, other = np.exp(0.25 * rng.normal(size=rows)), rng.normal(size=rows)
    clean = np.c_[radius, radius * (1 + 0.05 * other), radius**2, other, radius + other]
    return clean + rng.normal(size=clean.shape) * [0.003, 0.003, 0.003, 0.3, 0.3]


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


def test_a_flag_is_not_fitted_exactly_and_the_report_says_so(tmp_path):
    rng = np.random.default_rng(0)
    source = rng.normal(size=(100, 1))
    rows = np.c_[source * [1, -1, 2] + 0.1 * rng.normal(size=(100, 3)), source > 0]
    factors = hesscli.factor(rows, sources=1, hidden=3, restarts=1).factors
    assert factors.run.converged and factors.run.moments_hold
    assert factors.run.noise_stds[:3] == pytest.approx([0.1, 0.1, 0.1], rel=0.25)
    assert factors.run.noise_stds[3] == pytest.approx(rows[:, 3].std() / 2)
    assert factors.noise_at_floor.tolist() == [False, False, False, True]
    np.save(tmp_path / "rows.npy", np.c_[np.ones(100), rows])
    shown = run("factor", tmp_path / "rows.npy", "--sources", 1, "--hidden", 3, "--restarts", 1).stdout
    assert shown.count("(floor)") == 1 and "The noise of column 5 is not learned" in " ".join(shown.split())


def test_one_huge_draw_counts_against_a_cost(monkeypatch):
    monkeypatch.setattr(Ensemble, "sampled_cost", lambda self, *_: (self.cost + 1e12, 1e12))
    assert unsupervised._bias(random_ensemble(np.random.default_rng(0), 0.1), 0) > 1e10


def test_a_decoder_too_wide_for_joint_sweeps_learns_by_plain_ones():
    result = hesscli.factor(shapes(0, 40)[:, :3], sources=1, hidden=40, restarts=1, sweeps=200)
    assert np.diff(result.costs).max() <= 0
    assert result.factors.restart_costs[0] < result.factors.costs_by_sources[0]
