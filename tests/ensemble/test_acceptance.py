"""One draw of each problem. benchmarks/ensemble_survey.py runs many, and lets the source problems finish."""

import pytest

from tests.ensemble.acceptance import linear_figures, sine_figures, source_figures


def missed(figures):
    return [figure for figure in figures if not figure.holds]


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_a_linear_model_reaches_the_closed_form(tmp_path, correlation):
    assert not missed(linear_figures(0, tmp_path, correlation))


def test_sine_regression(tmp_path):
    assert not missed(sine_figures(0, tmp_path))


@pytest.mark.parametrize("name", ["coil", "helix", "generator"])
def test_sources_beat_principal_components(tmp_path, name):
    assert not missed(source_figures(0, tmp_path, name, ("--sweeps", 250, "--restarts", 1)))
