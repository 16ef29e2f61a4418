"""The exact method against Bishop's two-layer formulas, 5.93 to 5.95, written out without the engine."""

import numpy as np
import pytest

from hesscli.engine.exact import exact_hessian
from hesscli.engine.operators import GaussNewton, Hessian
from hesscli.network.records import LossSpec, dense_stack
from tests.networks import objective_of, relative_error


def two_layer_hessian(first, second, inputs, targets, final):
    """For a summed loss. `first` is (I + 1, J) and `second` is (J + 1, K), each with its bias last."""
    total = 0
    w, hidden = second[:-1], first.shape[1]
    for row, target in zip(inputs, targets, strict=True):
        x = np.append(row, 1)
        h = np.tanh(x @ first)
        z, dh, d2h = np.append(h, 1), 1 - h**2, -2 * h * (1 - h**2)
        a = z @ second
        y = {"linear": a, "sigmoid": 1 / (1 + np.exp(-a)), "softmax": np.exp(a) / np.exp(a).sum()}[final]
        m = {
            "linear": np.eye(len(y)),
            "sigmoid": np.diag(y * (1 - y)),
            "softmax": np.diag(y) - np.outer(y, y),
        }[final]
        delta = y - target
        late = np.kron(np.outer(z, z), m)
        early = np.kron(np.outer(x, x), np.diag(d2h * (w @ delta)) + np.outer(dh, dh) * (w @ m @ w.T))
        bracket = np.einsum("jm,k->jmk", np.eye(hidden, hidden + 1), delta) + np.einsum("m,jk->jmk", z, w @ m)
        mixed = np.einsum("i,j,jmk->ijmk", x, dh, bracket).reshape(first.size, second.size)
        total = total + np.block([[early, mixed], [mixed.T, late]])
    return total


@pytest.mark.parametrize("sizes", [(3, 4, 3), (1, 20, 2), (40, 2, 5)])
@pytest.mark.parametrize(
    ("final", "loss"),
    [("linear", "sse"), ("sigmoid", "binary_crossentropy"), ("softmax", "categorical_crossentropy")],
)
def test_two_layer_blocks(sizes, final, loss):
    rng = np.random.default_rng(1)
    inputs, hidden, outputs = sizes
    first, second = rng.normal(size=(inputs + 1, hidden)) / 2, rng.normal(size=(hidden + 1, outputs))
    x, y = rng.normal(size=(20, inputs)), np.eye(outputs)[rng.integers(outputs, size=20)]
    # Keras averages binary cross-entropy over the outputs, where Bishop sums.
    spec = LossSpec(loss, weight=outputs if final == "sigmoid" else 1, reduction="sum")
    model = dense_stack([(first[:-1], first[-1], "tanh"), (second[:-1], second[-1], final)], spec)
    found = exact_hessian(objective_of(model, [x], [y]))
    assert relative_error(found, two_layer_hessian(first, second, x, y, final)) < 1e-13


def test_a_linear_model_has_the_same_hessian_and_gauss_newton_matrix():
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(30, 4)), rng.normal(size=(30, 2))
    objective = objective_of(
        dense_stack([(rng.normal(size=(4, 2)), None, "linear")], LossSpec("sse")), [x], [y]
    )
    for kind in (Hessian, GaussNewton):
        assert relative_error(kind(objective).dense(), np.kron(x.T @ x, np.eye(2))) < 1e-14
