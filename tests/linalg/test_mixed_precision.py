from contextlib import suppress

import numpy as np
import pytest

from hesscli.linalg.extremes import extreme_eigenpairs
from hesscli.linalg.mixed_precision import PrecisionLost, lehmann_errors, mixed_extremes
from tests.linalg.test_extremes import BULK, SPECTRA, planted


def solve(values, top, bottom, most=2000, seed=0, rough=None, calls=None):
    """`rough` is the spectrum as float32 sees it, and `calls` takes each call's dtype and count."""
    values, calls = np.asarray(values, float), [] if calls is None else calls
    rounded = np.asarray(values if rough is None else rough, "f4")

    def single(vector):
        calls.append(("f4", 1))
        return (vector.astype("f4") * rounded).astype(float)

    def double(vectors):
        calls.append(("f8", len(vectors)))
        return vectors * values

    return mixed_extremes(single, double, len(values), top, bottom, most, seed)


def assert_true(found, values):
    ascending = np.sort(values)
    for pairs, truth in ((found.top, ascending[::-1]), (found.bottom, ascending)):
        residuals = np.linalg.norm(pairs.vectors * (values - pairs.values[:, None]), axis=1)
        assert pairs.residuals == pytest.approx(residuals, abs=1e-13 * np.abs(values).max())
        errors, promised = np.abs(pairs.values - truth[: len(pairs)]), 1e-8 * np.abs(values).max()
        assert (errors <= pairs.errors)[pairs.converged].all()
        assert (pairs.errors <= np.minimum(promised, 1e-6 * np.abs(pairs.values)))[pairs.converged].all()
    assert found.smallest.low <= ascending[0] <= found.smallest.high
    assert found.largest.low <= ascending[-1] <= found.largest.high
    assert found.signs.negative <= (values < 0).sum() and found.signs.positive <= (values > 0).sum()


@pytest.mark.parametrize(
    "name", ["outliers", "by value, not by magnitude", "negative definite", "no gaps, so it restarts"]
)
def test_distinct_values_get_float64s_digits(name):
    values = np.asarray(SPECTRA[name], float)
    found = solve(values, 5, 3)
    assert found.converged
    assert_true(found, values)


@pytest.mark.parametrize(
    "name", ["two weights", "repeated", "low rank", "singular and positive", "identity", "zero", "tiny"]
)
def test_what_float32_cannot_establish_is_left_to_float64_before_any_of_its_products(name):
    calls = []
    with pytest.raises(PrecisionLost):
        solve(SPECTRA[name], 5, 3, calls=calls)
    assert {dtype for dtype, _ in calls} == {"f4"}


@pytest.mark.parametrize("distance", [0, *np.geomspace(1e-9, 1e-2, 8)])
def test_a_close_neighbour_of_any_value_spoils_no_digit(distance):
    outliers, found = np.array([9.0, 7, 5, -1]), []
    for seed, twin in enumerate(np.tile(outliers, 3)):
        values = np.r_[outliers, twin * (1 - distance), BULK]
        with suppress(PrecisionLost):
            found.append(solve(values, 3, 1, seed=seed))
            assert_true(found[-1], values)
    assert distance < 1e-3 or len(found) == 12


@pytest.mark.parametrize("most", [2, 8, 14, 20, 30])
def test_too_few_products_give_true_bounds(most):
    values = np.r_[3, 2, np.linspace(-1, 1, 500)]
    found = solve(values, 2, 1, most)
    assert not found.converged
    assert_true(found, values)


def test_an_error_of_float32_reaches_no_value_and_a_large_one_is_noticed():
    values = np.asarray(SPECTRA["outliers"], float)
    assert_true(solve(values, 5, 1, rough=values * (1 + 1e-5)), values)
    with pytest.raises(PrecisionLost):
        solve(values, 5, 1, rough=values * 1.01)


def test_float64_gives_one_call_and_float32_no_more_products_than_float64_would():
    values = np.r_[np.geomspace(10, 1, 20), np.random.default_rng(0).normal(size=20_000) / 50]
    calls, plain = [], []
    assert solve(values, 5, 0, calls=calls).converged
    extreme_eigenpairs(lambda v: plain.append(1) or v * values, len(values), 5, 0, 500)
    assert calls == [("f4", 1)] * (len(calls) - 1) + [("f8", 5)]
    assert len(calls) <= len(plain)


@pytest.mark.parametrize("seed", range(5))
def test_lehmanns_bounds_hold_a_cluster_and_are_nearly_reached(seed):
    rng, truth = np.random.default_rng(seed), np.array([3, 2, 2 - 1e-9, *np.linspace(1, 0.9, 20)])
    matrix = planted(truth, seed)
    near = np.linalg.qr(np.linalg.eigh(matrix).eigenvectors[:, -3:] + 1e-4 * rng.normal(size=(23, 3)))[0]
    values, rotation = np.linalg.eigh(near.T @ matrix @ near)
    values, vectors = values[::-1], near @ rotation[:, ::-1]
    left = matrix @ vectors - vectors * values
    shares = (truth[:3] - values) / lehmann_errors(values, left.T @ left, 1.0)
    assert (shares <= 1).all() and (shares > 0.5).all()
