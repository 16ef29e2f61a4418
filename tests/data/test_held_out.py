"""Held-out rows get the training rows' columns, scaling and classes."""

import numpy as np
import pytest

import hesscli
from hesscli.api.held_out import held_out_rows
from hesscli.engine.evaluation import evaluate
from hesscli.errors import InputError
from tests.small_models import cross_entropy_of_stack, labelled_rows, stack

X, Y = labelled_rows()
X_NEW, Y_NEW = X[Y > 0][:8] + 1, Y[Y > 0][:8]  # with other statistics, and without the first class
EXPECTED = cross_entropy_of_stack(stack(), (X_NEW - X.mean(0)) / X.std(0), Y_NEW)
KINDS = np.array(["ash", "birch", "cedar"])


def table(path, x, y, order):
    cells = np.c_[np.array(["a", "b", "c", "d", "kind"]), np.c_[x, KINDS[y]].T].T
    np.savetxt(path, cells[:, order], "%s", ",")
    return path


def test_a_table_follows_the_training_table(tmp_path):
    training = table(tmp_path / "train.csv", X, Y, [0, 1, 2, 3, 4])
    problem = hesscli.load(stack(), data=training, target="kind", standardize=True, rows=10)
    held_out = problem.held_out(table(tmp_path / "new.csv", X_NEW, Y_NEW, [4, 2, 0, 3, 1]))
    assert held_out.evaluation().loss == pytest.approx(EXPECTED)
    assert held_out.files == (training, tmp_path / "new.csv")
    with pytest.raises(InputError, match="kind"):
        problem.held_out(table(tmp_path / "bare.csv", X_NEW, Y_NEW, [0, 1, 2, 3]))


def test_arrays_and_splits_are_scaled_as_the_training_rows(tmp_path):
    np.savez(splits := tmp_path / "all.npz", x_train=X, y_train=Y, x_test=X_NEW, y_test=Y_NEW)
    problem = hesscli.load(stack(), data=splits, split="train", standardize=True)
    for rows in (splits, (X_NEW, Y_NEW)):
        assert problem.held_out(rows).evaluation().loss == pytest.approx(EXPECTED)
    with pytest.raises(InputError, match="have no targets"):
        problem.held_out(X_NEW)


def test_rows_for_a_packed_model_are_scaled_once(tmp_path):
    packed = hesscli.pack(stack(), data=(50 * X, Y), standardize=True, output=tmp_path / "packed.h5").output
    for x in (50 * X_NEW, (X_NEW - X.mean(0)) / X.std(0)):
        assert hesscli.load(packed).held_out((x, Y_NEW)).evaluation().loss == pytest.approx(EXPECTED)


def test_training_rows_among_the_held_out_ones_are_left_out():
    problem = hesscli.load(stack(), data=(X.astype(np.float32), Y), standardize=True)
    x, y = np.r_[X[::-2].astype(np.float32).astype(float), X_NEW], np.r_[Y[::-2], Y_NEW]
    found = held_out_rows(problem, (x, y))
    assert found.source[1:3] == (len(X_NEW), len(X[::2])) and "Left out" in found.source.notes[-1]
    assert evaluate(found.objective).loss == pytest.approx(EXPECTED)


def test_discrete_rows_that_repeat_by_chance_are_kept():
    rng = np.random.default_rng(0)
    x, y = rng.integers(3, size=(600, 4)), rng.integers(3, size=600)
    problem = hesscli.load(stack(), data=(x[:300], y[:300]))
    assert held_out_rows(problem, (x[300:], y[300:])).source.rows == 300
    with pytest.raises(InputError, match="training rows again"):
        held_out_rows(problem, (x[:200], y[:200]))
