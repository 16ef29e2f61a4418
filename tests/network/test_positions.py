"""Matrices that are held as strides, and reshapes that move nothing, against NumPy's own indexing."""

import numpy as np
import pytest

from hesscli.engine.evaluation import predict
from hesscli.network.construction import NetworkBuilder, Parameter
from hesscli.network.positions import StridedPositions
from hesscli.network.views import view

VIEWS = {
    "as stored": lambda k, b: ([k.reshape(-1, 4)], b),
    "transposed": lambda k, b: ([k.reshape(4, 6).T], b),
    "permuted and mirrored": lambda k, b: ([k.reshape(4, 2, 3).transpose(2, 1, 0)[::-1]], b[::-1]),
    "sliced, and overlapping": lambda k, b: ([k[:, ::2].T, k[:, :2].T], None),
    "one weight": lambda k, b: ([k[1:2, 2:3]], b[:1]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_strides_read_and_add_where_the_indices_would(name):
    rng = np.random.default_rng(0)
    builder = NetworkBuilder([Parameter("a", "k", np.zeros((4, 6))), Parameter("a", "b", np.zeros(4))])
    kernels, bias = VIEWS[name](*builder.positions["a"].values())
    shape = builder.weights(*kernels, bias=bias).shape
    indices = np.concatenate([part.ravel() for part in (*kernels, bias) if part is not None]).reshape(shape)
    (matrix,) = builder.graph().matrices
    assert isinstance(matrix.places, StridedPositions) and (matrix.span is None) == (name != "as stored")
    assert np.array_equal(matrix.positions, indices)
    directions, values = rng.normal(size=(2, 28)), rng.normal(size=(2, *shape))
    assert np.array_equal(matrix.tangent(directions), directions[:, indices])
    expected = directions.copy()
    np.add.at(expected, (slice(None), indices), values)
    matrix.add_into(directions, values)
    np.testing.assert_allclose(directions, expected)


@pytest.mark.parametrize("seed", range(20))
def test_a_view_is_numpys_reshape_after_any_transposition(seed):
    rng, builder = np.random.default_rng(seed), NetworkBuilder([])
    expected = rows = rng.normal(size=(2, 2, 3, 4))
    x = builder.input(rows.shape[1:])
    for _ in range(3):
        order = rng.permutation(len(x.shape)).tolist()
        factors = np.split(rng.permutation([2, 2, 2, 3]), np.sort(rng.integers(5, size=3)))
        shape = tuple(int(np.prod(each)) for each in factors)
        x = view(builder, builder.transpose(x, order), shape)
        expected = expected.transpose(0, *(axis + 1 for axis in order)).reshape(2, *shape)
    assert np.array_equal(predict(builder.network(["x"], {"y": x}), [rows])[0], expected)


def test_splitting_and_joining_neighbours_adds_no_node():
    builder = NetworkBuilder([])
    x = builder.transpose(builder.input((5, 4, 6)), [2, 0, 1])
    assert view(builder, view(builder, x, (2, 3, 20)), (6, 1, 5, 4)).node == x.node
