import numpy as np
import pytest

from hesscli.linalg import inverses
from hesscli.linalg.inverses import inverse_residual, sequential_inverse, symmetric_inverse
from tests.linalg.test_extremes import planted

MATRIX = planted(np.r_[np.linspace(1, 5, 290), -np.ones(11)])


def test_blocks_give_lapacks_inverse(monkeypatch):
    monkeypatch.setattr(inverses, "_PIVOTED_ROWS", 40)
    inverses._invert_by_blocks(inverse := MATRIX.copy())
    assert np.abs(inverse - np.linalg.inv(MATRIX)).max() < 1e-12


@pytest.mark.parametrize("faint", [0, 1e-13])
def test_a_leading_block_that_is_singular_or_nearly_so_does_no_harm(faint, monkeypatch):
    monkeypatch.setattr(inverses, "_PIVOTED_ROWS", 40)
    matrix = np.block([[faint * MATRIX @ MATRIX, MATRIX], [MATRIX, MATRIX]])
    assert np.abs(symmetric_inverse(matrix) @ matrix - np.eye(602)).max() < 1e-11


@pytest.mark.parametrize("count", [0, 50, 400])
def test_updates_that_wait_give_the_same_inverse(count):
    vectors = np.random.default_rng(0).normal(size=(count, 300))
    batches = ((some, np.ones(len(some))) for some in np.array_split(vectors, 9))
    truth = np.linalg.inv(2 * np.eye(300) + vectors.T @ vectors)
    assert np.abs(sequential_inverse(np.full(300, 2.0), batches) - truth).max() < 1e-12


def test_the_residual_finds_one_wrong_entry():
    inverse = np.linalg.inv(MATRIX)
    inverse[7, 200] += 1e-6
    assert inverse_residual(inverse, MATRIX) == pytest.approx(np.abs(inverse @ MATRIX - np.eye(301)).max())
