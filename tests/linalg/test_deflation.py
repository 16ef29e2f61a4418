import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.engine.operators import GaussNewton, Hessian
from hesscli.linalg import dense
from hesscli.linalg.deflation import LowRankBlock, deflated
from hesscli.network.records import Penalty
from tests.spectrum.problems import random_problem


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(dense, "_THREADED_ROWS", 0)


def with_block(span, rank, shift):
    rng = np.random.default_rng(0)
    matrix, factor = rng.normal(size=(120, 120)), rng.normal(size=(span.stop - span.start, rank))
    matrix += matrix.T.copy()
    matrix[span, span] = factor * rng.normal(size=rank) @ factor.T + shift * np.eye(len(factor))
    return matrix


@pytest.mark.parametrize("shift", [0, 0.3])
@pytest.mark.parametrize("span", [slice(0, 120), slice(0, 100), slice(7, 109)])
def test_a_block_of_low_rank_leaves_every_eigenvalue(span, shift):
    matrix, block = with_block(span, 12, shift), LowRankBlock(span, 12, shift)
    matrix[[3, 50]] = matrix[:, [3, 50]] = 0
    assert shift or len(deflated(matrix, block)) <= 63
    found = dense.dense_extremes(matrix, np.ones(120), block=block).eigenvalues
    assert found == pytest.approx(np.linalg.eigvalsh(matrix), abs=1e-11)


def test_one_faint_direction_too_many_is_noticed():
    span, matrix = slice(0, 100), with_block(slice(0, 100), 23, 0)
    assert deflated(matrix, LowRankBlock(span, 14)) is not None
    matrix[span, span] += 1e-10 * with_block(span, 30, 0)[span, span]
    assert deflated(matrix, LowRankBlock(span, 14)) is None


@pytest.mark.parametrize(("hidden", "l2"), [("relu", 0), ("relu", 0.01), ("tanh", 0)])
def test_a_network_is_deflated_only_where_that_is_right(hidden, l2):
    plain = random_problem((1, 20, 20, 2), hidden, rows=5)
    plain.model.layers[1].penalties["kernel"] = Penalty(l2=l2)
    problem = hesscli.load(plain.model, data=(plain.data.inputs[0], plain.data.targets[0]))
    for kind in (Hessian, GaussNewton):
        operator = kind(problem.objective())
        is_deflated = deflated(operator.dense(), planner.low_rank_block(operator)) is not None
        assert is_deflated == (hidden == "relu" or kind is GaussNewton)
    found = hesscli.exact(problem)
    assert found.eigenvalues == pytest.approx(np.linalg.eigvalsh(found.hessian), abs=1e-12)
