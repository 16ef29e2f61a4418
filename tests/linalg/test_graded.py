"""Matrices S A S whose scales span eleven decades, against exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.extremes import extreme_eigenpairs
from hesscli.linalg.scaled_search import with_scales


def scaled_extremes(matvec, scales, top, bottom, most):
    return with_scales(extreme_eigenpairs(matvec, scales.size, top, bottom, most), matvec, scales, most)


def graded(seed):
    """Small integers times powers of two, so that the matrix and its rank are exact."""
    rng = np.random.default_rng(seed)
    size = rng.integers(4, 11)
    factor = rng.integers(-9, 10, (size, size if seed % 2 else size - 2))
    signs = np.ones(factor.shape[1]) if seed % 3 == 0 else rng.choice([-1, 1, 1], factor.shape[1])
    scales = 2.0 ** np.r_[-13, 23, rng.integers(-13, 24, size - 2)]
    counts = (signs < 0).sum(), size - len(signs), (signs > 0).sum()
    return (factor * signs @ factor.T) * np.outer(scales, scales), scales, counts


def count_below(matrix, level):
    """The negative pivots of H - level I (Sylvester)."""
    rows = np.array([[Fraction(x) for x in row] for row in matrix]) - Fraction(level) * np.eye(
        len(matrix), dtype=int
    )
    count = 0
    while len(rows):
        count += rows[0, 0] < 0
        rows = rows[1:, 1:] - np.outer(rows[1:, 0], rows[0, 1:]) / rows[0, 0]
    return count


@pytest.mark.parametrize("seed", range(18))
def test_every_eigenvalue_of_a_graded_matrix_has_six_digits(seed):
    matrix, scales, counts = graded(seed)
    found = dense_extremes(matrix, scales, top=len(matrix))
    assert found.signs == (*counts, True)
    for rank, value in enumerate(found.eigenvalues):
        if value:
            below, above = (count_below(matrix, value + side * 1e-6 * abs(value)) for side in (-1, 1))
            assert below <= rank < above
    assert np.allclose(found.top.vectors @ found.top.vectors.T, np.eye(len(matrix)), atol=1e-6)


@pytest.mark.parametrize("most", [4, 2000])
@pytest.mark.parametrize("seed", range(18))
def test_what_products_claim_of_a_graded_matrix_is_true(seed, most):
    matrix, scales, _ = graded(seed)
    truth, found = dense_extremes(matrix, scales), scaled_extremes(matrix.__matmul__, scales, 3, 1, most)
    for name in ("smallest", "largest", "condition"):
        (low, high), value = getattr(found, name), getattr(truth, name).low
        assert low - 1e-6 * abs(value) <= value <= high + 1e-6 * abs(value)
    for pairs, values in ((found.top, truth.eigenvalues[::-1][:3]), (found.bottom, truth.eigenvalues[:1])):
        assert pairs.values[pairs.converged] == pytest.approx(values[pairs.converged], rel=1e-4, abs=0)
    assert most == 4 or found.bottom.converged.all()


def test_an_outlier_does_not_make_the_rest_look_converged():
    values = np.r_[1e9, 1e9, 2, 2, np.linspace(-0.25, 1, 3000)]
    found = extreme_eigenpairs(lambda v: v * values, len(values), 4, 1, 3000)
    assert found.converged
    assert np.r_[found.top.values, found.bottom.values] == pytest.approx(values[:5], rel=1e-4)
    assert not extreme_eigenpairs(lambda v: v * values, len(values), 4, 1, 6).converged


def test_a_large_matrix_that_has_its_printed_digits_is_not_solved_again(monkeypatch):
    """As with raw pixels. Mending takes seven times as long, and three times the memory."""
    monkeypatch.delattr("hesscli.linalg.graded._mend")
    rng = np.random.default_rng(0)
    scales = np.repeat([1, 300.0], 260)
    factor = scales[:, None] * np.linalg.qr(rng.normal(size=(520, 520)))[0] * np.geomspace(1, 2e-3, 520)
    truth = np.linalg.svd(factor, compute_uv=False)[::-1] ** 2
    assert truth[0] < 1e-8 * truth[-1]
    assert dense_extremes(factor @ factor.T, scales).eigenvalues == pytest.approx(truth, rel=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_a_lowest_eigenvalue_near_the_round_off_of_a_large_scale_is_within_its_bounds(seed):
    """The lowest is -1e7 among weights of scale 1e9, while A's own lowest lies among those of scale 1."""
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    matrix, scales = np.diag([0, 0, 0, 0, -1, 1.0]), np.array([1e9] * 4 + [1, 1])
    matrix[:4, :4] = turn * [1e18, 3e17, -1e7, -9.5e6] @ turn.T
    low, high = scaled_extremes(matrix.__matmul__, scales, 1, 1, 2000).smallest
    assert low - 500 <= -1e7 <= high + 500  # the entries themselves are rounded to 1e18 eps
