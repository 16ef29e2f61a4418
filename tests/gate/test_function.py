"""A user's own Hessian-vector product, which `check` verifies without any matrix."""

import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

import hesscli
from hesscli.analysis import planner
from hesscli.engine.operators import GaussNewton
from hesscli.errors import InputError, LimitError
from hesscli.network.records import LossSpec, dense_stack
from tests.gate.hard_networks import findings_for, with_block_scaled
from tests.gate.plain_backprop import derivatives, random_case
from tests.gate.test_against import ORDERS, PENALISED, PLAIN, H, block_diagonal, changed, in_order
from tests.networks import objective_of


def times(matrix):
    return lambda v: matrix @ v.astype(matrix.dtype)


class Tensor:
    """As torch's, it is no array while it belongs to a graph."""

    def __init__(self, values, in_graph=True):
        self.values, self.in_graph = values, in_graph

    def detach(self):
        return Tensor(self.values, in_graph=False)

    def __array__(self, dtype=None, copy=None):
        if self.in_graph:
            raise RuntimeError("detach it first")
        return self.values


def in_place(v):
    v[:] = H @ v
    return v


BUFFER = np.empty(len(H))
RIGHT = {
    "float64": times(H),
    "float32": times(H.astype(np.float32)),
    "operator": aslinearoperator(H),
    "list": lambda v: list(H @ v),
    "column": lambda v: H @ v[:, None],
    "tensor": lambda v: Tensor(H @ v),
    "in place": in_place,
    "one buffer": lambda v: np.matmul(H, v, out=BUFFER),
}


@pytest.mark.parametrize("form", RIGHT)
def test_a_right_function_passes_in_every_form(form):
    found = PLAIN.check(RIGHT[form])
    assert (found.passed, found.unresolved_blocks, found.findings.matrix) == (True, 0, None)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("cause", "matrix"),
    [
        ("factor", 7 * PENALISED.hessian),
        ("gauss-newton", GaussNewton(PENALISED.objective).dense()),
        ("penalty", H),
        ("cross-layer", block_diagonal(PENALISED.hessian)),
        ("not-finite", changed((26, 1), np.nan)),
        ("fault", np.zeros(H.shape)),
        *(("order", in_order(PENALISED.hessian, name)) for name in ORDERS),
    ],
)
def test_each_cause_is_named(cause, matrix, dtype):
    assert PENALISED.check(times(matrix.astype(dtype))).cause == cause


def test_float16_is_too_coarse():
    assert PLAIN.check(lambda v: (H @ v).astype(np.float16)).cause == "precision"


@pytest.mark.parametrize("block", [(0, 0), (1, 2), (3, 3)])
def test_a_small_error_is_located(block):
    layout = PLAIN.problem.layout
    found = PLAIN.check(times(with_block_scaled(H, layout, block)))
    assert (found.cause, set(found.worst_block)) == ("fault", {layout.tensors[k].label for k in block})


def test_the_torch_order_can_be_asked_for():
    assert PLAIN.check(times(in_order(H, "PyTorch stores")), against_order="torch").passed
    assert PLAIN.check(times(H), against_order="torch").cause == "order"


@pytest.mark.parametrize(
    "function",
    [lambda v: H @ abs(v), lambda v: H @ np.r_[v[:12], v[12:] * (not v[:12].any())]],
    ids=["right on unit vectors", "right within one layer"],
)
def test_a_function_that_is_not_linear_fails(function):
    assert PLAIN.check(function).cause == "fault"


@pytest.mark.parametrize(
    ("product", "words"),
    [
        (np.ones(5), "size 5, but .* 27"),
        (H, "27 x 27"),
        (None, "not real numbers"),
        ([[1], [1, 2]], "one array"),
    ],
)
def test_an_unusable_product_is_refused(product, words):
    with pytest.raises(InputError, match=f"your function's product .*{words}"):
        PLAIN.check(lambda _: product)


@pytest.mark.parametrize("good_calls", [0, 3])
def test_its_own_exception_passes_through(good_calls):
    error, calls = ValueError("mine"), iter(range(good_calls + 1))

    def function(v):
        if next(calls) == good_calls:
            raise error
        return H @ v

    with pytest.raises(ValueError, match="mine") as raised:
        PLAIN.check(function)
    assert raised.value is error


@pytest.mark.parametrize("seed", range(8))
def test_right_code_is_never_at_fault(seed):
    layers, x, y, loss = random_case(seed)
    objective = objective_of(dense_stack(layers, LossSpec(loss)), [x], [y])
    for dtype, allowed in ((np.float64, {None}), (np.float32, {None, "precision"})):
        with np.errstate(all="ignore"):
            function = times(derivatives(layers, x, y, dtype)[1])
        assert findings_for(objective, function, budget=1e9).outcomes[0].cause in allowed


def test_blocks_that_saturation_rounds_to_zero_were_not_left_out():
    layers = [(np.ones((1, 1)), np.full(1, 43.0), "tanh"), (np.ones((1, 1)), np.zeros(1), "linear")]
    x, y = np.linspace(-1, 1, 5)[:, None], np.full((5, 1), 0.999)
    objective = objective_of(dense_stack(layers, LossSpec("mse")), [x], [y])
    function = times(derivatives(layers, x, y, np.float32)[1])
    assert findings_for(objective, function, budget=1e9).outcomes[0].cause == "precision"


def test_a_hundred_thousand_weights(monkeypatch):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 500)), rng.normal(size=(6, 1))
    first, second = rng.normal(size=(500, 200)) / 22, rng.normal(size=(200, 1)) / 14
    model = dense_stack([(first, None, "tanh"), (second, None, "linear")], LossSpec("mse"))
    problem, z = hesscli.load(model, data=(x, y)), np.tanh(x @ first)

    def pearlmutter(v, curvature=-2):
        r_first, r_second = v[: first.size].reshape(first.shape), v[first.size :, None]
        d, r_z = (z @ second - y) / 3, (1 - z * z) * (x @ r_first)
        r_d = (r_z @ second + z @ r_second) / 3
        r_hidden = (1 - z * z) * (r_d @ second.T + d @ r_second.T) + curvature * z * r_z * (d @ second.T)
        return np.r_[(x.T @ r_hidden).ravel(), (z.T @ r_d + r_z.T @ d).ravel()]

    (right,) = hesscli.check(problem, against=pearlmutter).models
    assert (problem.layout.size, right.passed, right.unresolved_blocks) == (100_200, True, 0)
    (wrong,) = hesscli.check(problem, against=lambda v: pearlmutter(v, curvature=-2.01)).models
    assert (wrong.cause, wrong.worst_block) == ("fault", ("dense/kernel", "dense/kernel"))
    monkeypatch.setattr(planner, "fits_in_memory", lambda values: values < 1e6)
    with pytest.raises(LimitError, match="products"):
        hesscli.check(problem, against=pearlmutter)
