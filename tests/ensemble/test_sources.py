"""`factor` finds as many sources as the data have, and reports the model with that many."""

from pathlib import Path

import numpy as np
import pytest

import hesscli
from hesscli.ensemble.independence import columns_depend
from tests.commands import run, run_json
from tests.ensemble.problems import SOURCE_PROBLEMS

QUICK = {"hidden": 4, "restarts": 1, "sweeps": 300}


def mixed(rng, strengths, columns=6, rows=300):
    """Unit noise, and sources along orthogonal directions, each adding strength^2 to a column's variance."""
    directions = np.linalg.qr(rng.choice([-1.0, 1.0], size=(columns, len(strengths))))[0] * np.sqrt(columns)
    return rng.normal(size=(rows, len(strengths))) * strengths @ directions.T + rng.normal(
        size=(rows, columns)
    )


@pytest.mark.parametrize("distribution", ["normal", "uniform", "exponential"])
@pytest.mark.parametrize("shape", [(300, 6), (40, 3), (30, 40), (2000, 2), (50, 1)])
def test_no_sources_in_pure_noise(shape, distribution):
    rng = np.random.default_rng(0)
    rows = getattr(rng, distribution)(size=shape) * 10 ** rng.uniform(-4, 7, shape[1])
    result = hesscli.factor(rows)
    assert result.factors.decided and not result.factors.in_use.any()
    assert result.factors.run.noise_stds == pytest.approx(rows.std(0), rel=0.05)
    assert result.reconstruction_mse == pytest.approx(rows.var(0).mean())


def test_the_decoder_of_pure_noise_gives_the_means(tmp_path):
    np.save(tmp_path / "noise.npy", rows := 5 + np.random.default_rng(0).normal(size=(300, 6)))
    report = run_json("factor", tmp_path / "noise.npy", "--save", tmp_path / "decoder.h5")
    assert (report["sources_in_use"], report["noise_std"]) == (0, pytest.approx(1, abs=0.03))
    assert run_json("info", tmp_path / "decoder.h5")["loss"] == pytest.approx(rows.var(0).mean())
    assert "0 of 2 sources in use" in run("factor", tmp_path / "noise.npy").stdout


def test_the_cost_alone_finds_no_source_in_gaussian_noise(monkeypatch):
    monkeypatch.setattr("hesscli.ensemble.unsupervised.columns_depend", lambda *_: True)
    factors = hesscli.factor(np.random.default_rng(0).normal(size=(100, 4)), **QUICK).factors
    assert len(factors.costs_by_sources) == 3 and not factors.in_use.any()


@pytest.mark.parametrize(("strengths", "decades"), [([0.5], 0), ([3], 8), ([3, 0.7], 0)])
def test_weak_sources_are_found_and_spare_ones_are_not(strengths, decades):
    scales = np.logspace(0, decades, 6)
    result = hesscli.factor(mixed(np.random.default_rng(0), strengths) * scales, sources=3, **QUICK)
    assert result.factors.in_use.sum() == len(strengths)
    assert result.factors.run.noise_stds == pytest.approx(scales, rel=0.25)


def test_the_sample_helix_has_one_source():
    path = Path(__file__).parents[2] / "sample_models/helix.csv"
    report = run_json("factor", path, "--restarts", 1, "--sweeps", 250)
    assert (report["source_in_use"], report["noise_std"]) == ([True, False], pytest.approx(0.05, abs=0.015))


def test_the_sources_wait_until_the_decoder_can_follow_a_helix():
    """If they move sooner, they fold one turn onto another, and the noise comes out at 0.15 or more."""
    assert hesscli.factor(SOURCE_PROBLEMS["helix"].rows(1000), sources=1, restarts=1).noise_std < 0.08


def test_running_out_of_sweeps_decides_nothing():
    assert not hesscli.factor(mixed(np.random.default_rng(0), [3]), sweeps=10).factors.decided


def test_the_rank_test_keeps_its_level_and_sees_a_circle():
    rng = np.random.default_rng(0)
    assert sum(columns_depend(rng.poisson(2, size=(4, 60))) for _ in range(300)) <= 3
    angles = rng.uniform(0, 2 * np.pi, 60)
    assert columns_depend(np.array([np.sin(angles), np.cos(angles)]))


@pytest.mark.parametrize(("columns", "rows", "share"), [(10, 300, 0.02), (20, 1000, 0.01), (4, 6, None)])
def test_rare_flags_and_few_rows_do_not_depend_by_chance(columns, rows, share):
    tables = np.random.default_rng(0).random((20, columns, rows))
    tables = tables if share is None else 1.0 * (tables < share)
    assert not any(columns_depend(table[np.ptp(table, axis=1) > 0]) for table in tables)


def test_rare_flags_that_go_together_depend():
    flags = 1.0 * (np.random.default_rng(0).random((10, 300)) < 0.03)
    flags[1] = np.maximum(flags[0], flags[1])
    assert columns_depend(flags)


def test_pca_is_scaled_as_the_model_is():
    """Unscaled, its one component would copy the raw column, and the right model would look far worse."""
    rng = np.random.default_rng(0)
    rows = np.c_[mixed(rng, [5.0], columns=3, rows=150), 1e4 * rng.normal(size=150)]
    found = hesscli.factor(rows, sources=1, **QUICK)
    assert found.factors.in_use.all()
    assert found.reconstruction_mse == pytest.approx(found.pca_mse, rel=0.1)
