import numpy as np
import pytest

from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.loaders.keras.layers.activation import KERAS_2_ACTIVATIONS
from hesscli.network.activations import ACTIVATIONS, FUNCTIONS, ONE_MINUS_SIGMOID, root
from hesscli.network.records import Layer, LossSpec, dense_stack
from tests.layers.small_models import chain
from tests.networks import objective_of

EVERY = [
    *ACTIVATIONS.values(),
    *KERAS_2_ACTIVATIONS.values(),
    FUNCTIONS["approximate gelu"],
    ONE_MINUS_SIGMOID,
]
every_function = pytest.mark.parametrize("f", EVERY, ids=lambda f: f.name)


def rules(f, x, held_at=None):
    """f, f' and f'' at x, on the branches of `held_at`."""
    branch = f.branch([x if held_at is None else held_at])
    return (
        f.value(x, branch),
        f.derivative(x, branch).astype(float),
        np.zeros(x.shape) if f.second_derivative is None else f.second_derivative(x, branch),
    )


@every_function
def test_each_rule_is_the_derivative_of_the_last_even_across_a_kink(f):
    x, step = np.arange(-14, 15) / 2, 1e-5  # every kink is among these
    _, first, second = rules(f, x)
    above, below = rules(f, x + step, held_at=x), rules(f, x - step, held_at=x)
    np.testing.assert_allclose((above[0] - below[0]) / (2 * step), first, rtol=1e-8, atol=1e-9)
    np.testing.assert_allclose((above[1] - below[1]) / (2 * step), second, rtol=1e-8, atol=1e-9)


@every_function
def test_huge_inputs_give_finite_results_without_a_warning(f):
    x = np.array(
        [-1e100, -1e4, -750.0, -40.0, 40.0, 600.0, *([] if f.name == "exponential" else [750.0, 1e100])]
    )
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert np.isfinite(rules(f, x)).all()


TAIL = np.exp(-40.0)


@pytest.mark.parametrize(
    ("name", "x", "first", "second"),
    [
        ("softplus", 40, 1, 4.248354255291589e-18),
        ("sigmoid", 40, TAIL, -TAIL),
        ("tanh", 20, 4 * TAIL, -8 * TAIL),
        ("log_sigmoid", 40, TAIL, -TAIL),
        ("elu", -40, TAIL, TAIL),
        ("silu", 40, 1, -38 * TAIL),
        ("silu", -40, -39 * TAIL, -38 * TAIL),
        ("mish", -40, -39 * TAIL, -38 * TAIL),
        ("mish", 20, 1, -152 * TAIL),
        ("gelu", 10, 1, -98 * np.exp(-50) / np.sqrt(2 * np.pi)),
        ("softsign", 1e9, 1e-18, -2e-27),
        ("squareplus", -1e9, 1e-18, 2e-27),
    ],
)
def test_saturated_derivatives_keep_their_digits(name, x, first, second):
    found = rules(ACTIVATIONS[name], np.array([float(x)]))
    np.testing.assert_allclose(np.ravel(found[1:]), [first, second], rtol=1e-7)


def test_the_hessian_of_a_two_weight_elu_network():
    layers = [(np.array([[-1.0]]), None, "elu"), (np.array([[2.0]]), None, "linear")]
    objective = objective_of(dense_stack(layers, LossSpec("mse")), [np.ones((1, 1))], [np.ones((1, 1))])
    np.testing.assert_allclose(
        exact_hessian(objective), [[-2.249189, -2.596112], [-2.596112, 0.799153]], atol=1e-6
    )


@pytest.mark.parametrize(
    ("final", "loss"),
    [
        ("softmax", "categorical_crossentropy"),
        ("softmax", "mse"),
        ("sigmoid", "binary_crossentropy"),
        ("sigmoid", "mse"),
        ("softplus", "mse"),
    ],
)
def test_large_logits_give_a_finite_hessian(final, loss):
    model = dense_stack([(np.array([[1e4, -1e4, 0.0]]), np.zeros(3), final)], LossSpec(loss))
    objective = objective_of(model, [np.array([[1.0], [-1.0], [0.004]])], [np.eye(3)[[1, 1, 0]]])
    matrix = exact_hessian(objective)
    assert np.isfinite(evaluate(objective).loss) and np.isfinite(matrix).all() and matrix.any()


def test_a_saturated_update_gate_still_passes_its_small_gradient():
    """h = (1 - sigmoid(40)) tanh(b), so E = (h - 1)^2 has dE/db = -2 e^-40 at b = 0."""
    arrays = {
        "kernel": np.zeros((1, 3)),
        "recurrent_kernel": np.zeros((1, 3)),
        "bias": np.array([40.0, 0, 0]),
    }
    model = chain(Layer("gru", "GRU", {"reset_after": False}, arrays))
    gradient = evaluate(objective_of(model, [np.zeros((1, 1, 1))], [np.ones((1, 1))])).gradient
    np.testing.assert_allclose(gradient[-1], -2 * TAIL, rtol=1e-12)


def test_a_norm_is_flat_at_zero():
    x, norm = np.array([0.0, 4.0]), root(2)
    rules = (norm.value, norm.derivative, norm.second_derivative)
    assert [rule(x, norm.branch([x])).tolist() for rule in rules] == [[0, 2], [0, 1 / 4], [0, -1 / 32]]
