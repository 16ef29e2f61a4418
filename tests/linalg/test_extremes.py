import numpy as np
import pytest
from scipy.sparse.linalg import eigsh

from hesscli.linalg import dense, extremes
from hesscli.linalg.extremes import extreme_eigenpairs, largest_eigenpair
from hesscli.linalg.stochastic import diagonal_samples


def planted(values, seed=0):
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2))[0]
    matrix = rotation * values @ rotation.T
    return (matrix + matrix.T) / 2


def solve(values, top, bottom, most=2000, seed=0):
    """A diagonal matrix is as hard as any other for a Gaussian start."""
    values = np.asarray(values, float)
    return extreme_eigenpairs(lambda v: v * values, len(values), top, bottom, most, seed)


BULK = np.linspace(-0.1, 0.3, 300)
SPECTRA = {
    "two weights": [1.0, -2.0],
    "outliers": [9, 7, 5, 3, 2, -1, -0.7, -0.5, *BULK],
    "by value, not by magnitude": [-50, -40, -30, 1, 0.9, 0.8, 0.7, 0.6, *BULK],
    "repeated": [5, 5, 5, 2, 2, 1, -3, -3, -3, -3, *BULK],
    "nearly repeated": [5, 5 - 1e-7, 5 - 1e-10, 2, 2 - 1e-5, -3, -3 + 1e-9, -1, *BULK],
    "low rank": [3, 1, *np.zeros(400)],
    "singular and positive": [*np.geomspace(1e-3, 1, 40), *np.zeros(300)],
    "a faint negative one under a null space": [1, 0.5, -1e-6, *np.zeros(100_000)],
    "identity": np.ones(200),
    "zero": np.zeros(200),
    "negative definite": -np.geomspace(1, 20, 200),
    "no gaps, so it restarts": np.linspace(-1, 1, 1500),
    "tiny": 1e-200 * np.r_[3, 3, 2, -1, BULK],
    "huge": 1e200 * np.r_[3, 3, 2, -1, BULK],
}


@pytest.mark.parametrize("name", SPECTRA)
def test_planted_spectra(name):
    values = np.asarray(SPECTRA[name], float)
    top, bottom = min(5, len(values)), min(3, len(values))
    found, truth, slack = solve(values, top, bottom), np.sort(values), 1e-8 * np.abs(values).max()
    assert found.converged
    assert np.abs(found.top.values - truth[::-1][:top]).max() <= slack
    assert np.abs(found.bottom.values - truth[:bottom]).max() <= slack
    for pairs in (found.top, found.bottom):
        assert np.allclose(pairs.vectors @ pairs.vectors.T, np.eye(len(pairs)), atol=1e-9)
        residuals = np.hypot.reduce(pairs.vectors * (values - pairs.values[:, None]), axis=1)
        assert np.abs(residuals - pairs.residuals).max() <= slack


@pytest.mark.parametrize("name", ["outliers", "by value, not by magnitude", "negative definite"])
def test_scipy_finds_the_same_pairs_where_none_is_repeated(name):
    matrix = planted(np.asarray(SPECTRA[name], float))
    found = extreme_eigenpairs(matrix.__matmul__, len(matrix), 5, 3, 2000)
    for ours, which, inwards in ((found.top, "LA", -1), (found.bottom, "SA", 1)):
        values, columns = eigsh(matrix, len(ours), which=which, v0=np.ones(len(matrix)))
        assert np.abs(ours.values - values[::inwards]).max() < 1e-11
        assert np.allclose(np.abs(ours.vectors @ columns[:, ::inwards]), np.eye(len(ours)), atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_random_multiplicities(seed):
    rng = np.random.default_rng(seed)
    distinct = rng.standard_t(2, size=rng.integers(1, 60))
    values = np.r_[np.repeat(distinct, rng.integers(1, 4, len(distinct))), np.zeros(rng.integers(1, 50))]
    top, bottom = rng.integers(1, min(len(values), 8) + 1, size=2)
    found, truth = solve(values, top, bottom, seed=seed), np.sort(values)
    assert found.converged
    errors = np.r_[found.top.values - truth[::-1][:top], found.bottom.values - truth[:bottom]]
    assert np.abs(errors).max() <= 1e-8 * np.abs(values).max()


def test_a_short_basis_restarts_to_the_same_values(monkeypatch):
    monkeypatch.setattr(extremes, "_BASIS_BYTES", 0)
    found = solve(SPECTRA["repeated"], 6, 2)
    assert found.converged
    assert np.allclose([*found.top.values, *found.bottom.values], [5, 5, 5, 2, 2, 1, -3, -3], atol=1e-8)


@pytest.mark.parametrize("most", [3, 10, 40])
def test_too_few_products_give_bounds_and_no_claim(most):
    values = np.r_[1, np.geomspace(1e-9, 0.5, 3000)]
    found = solve(values, 1, 1, most)
    assert not found.converged
    assert found.smallest.low <= values.min() <= found.smallest.high
    assert found.largest.low - 1e-14 <= 1 <= found.largest.high + 1e-14
    assert most < 40 or found.smallest.low > -0.05


def test_outliers_take_few_products():
    values, calls = np.r_[np.geomspace(10, 1, 10), np.random.default_rng(0).normal(size=20_000) / 50], []
    found = extreme_eigenpairs(lambda v: calls.append(1) or v * values, len(values), 5, 0, 500)
    assert found.converged
    assert len(calls) <= 26


def test_every_ritz_pair_deflates_the_diagonal():
    """The top two have converged only when the other ten non-zero eigenvalues are in the basis too."""
    matrix = planted(np.r_[np.linspace(-1, 1, 12), np.zeros(100)])
    low_rank = extreme_eigenpairs(matrix.__matmul__, 112, 2, 0, 100).low_rank
    samples = next(diagonal_samples(lambda signs: signs @ matrix, np.ones(112, bool), low_rank, 0))
    assert np.abs(samples - matrix.diagonal()).max() < 1e-10
    direction, columns = low_rank.top_direction(slice(40)), np.linalg.eigh(matrix[:40, :40]).eigenvectors
    assert abs(direction @ columns[:, -1]) == pytest.approx(np.linalg.norm(direction))


def test_a_guess_gives_a_lower_bound_of_the_largest():
    values = np.r_[2, 1, BULK]
    found, _ = largest_eigenpair(lambda v: v * values, np.exp(values), 1e-3, 20)
    assert 2 - 1e-5 < found.values[0] <= 2


@pytest.mark.parametrize("dead", [0, 5, 400])
def test_large_matrices_are_solved_in_place_and_restored(dead, monkeypatch):
    monkeypatch.setattr(dense, "_COPIED_ROWS", 0)
    monkeypatch.setattr(dense, "_COPIED_LIVE_ROWS", 0)
    matrix = np.pad(planted(BULK), (dead, 0))
    before = matrix.copy()
    assert np.allclose(
        dense.dense_extremes(matrix, np.ones(len(matrix))).eigenvalues,
        np.sort(np.r_[BULK, np.zeros(dead)]),
        atol=1e-14,
    )
    assert (matrix == before).all()


def test_zero_rows_have_eigenvectors_but_a_zero_diagonal_is_not_a_zero_row():
    matrix = np.array([[0, 0, 2], [0, 0, 0], [2, 0, 0.0]])
    found = dense.dense_extremes(matrix, np.ones(3), 3, 1)
    assert np.allclose(found.top.values, [2, 0, -2])
    assert np.allclose(found.top.vectors @ found.top.vectors.T, np.eye(3))
    assert found.top.residuals.max() < 1e-15
    assert (dense.dense_extremes(np.zeros((2, 2)), np.ones(2), 1, 1).eigenvalues == 0).all()
