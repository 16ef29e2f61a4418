"""Weights that are used whole, sliced and transposed, against plain NumPy functions of them."""

from dataclasses import replace

import numpy as np
import pytest

from hesscli.analysis import planner
from hesscli.analysis.approximations import approximations_of
from hesscli.analysis.curvature import Ends
from hesscli.analysis.spectrum import Wanted, spectrum_of
from hesscli.analysis.symmetries import symmetries
from hesscli.engine.diagonal import exact_diagonal
from hesscli.engine.diagonal_approximation import approximate_diagonal
from hesscli.engine.differences.directions import gradients_at
from hesscli.engine.differences.four_pass import four_pass_hessian
from hesscli.engine.differences.gradient import gradient_difference_hessian
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.exact.matrix import layers_by_driver
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Hessian
from hesscli.engine.products import hessian_product
from hesscli.ensemble.stack import NotAStackError, regression_stack
from hesscli.errors import LimitError
from hesscli.gate.settings import Settings
from hesscli.gate.trial import _amplifications
from hesscli.gate.verdict import judge
from hesscli.loaders.matrices import Order, read_supplied
from hesscli.network.activations import RELU, TANH
from hesscli.network.construction import NetworkBuilder, Parameter
from hesscli.network.records import Dataset, LossSpec, Penalty
from tests.networks import output_jacobians, relative_error
from tests.random_graphs import RandomGraph

ROWS, L2 = 6, 0.01


class Plain:
    """The operations of the models below, on arrays."""

    tanh = staticmethod(np.tanh)

    def dense(self, x, kernel, bias=None):
        return x @ kernel + (0 if bias is None else bias)

    def lookup(self, ids, table):
        return table[ids.astype(int)]


class Built:
    """The same, on tensors and positions."""

    def __init__(self, builder):
        self.builder = builder

    def tanh(self, x):
        return self.builder.apply(TANH, x)

    def dense(self, x, kernel, bias=None):
        return self.builder.affine(self.builder.weights(kernel, bias=bias), x)

    def lookup(self, ids, table):
        return self.builder.lookup(self.builder.weights(table), ids)


def autoencoder(on, x, k, a, b):
    return on.dense(on.tanh(on.dense(x, k, a)), k.T, b)


def unbiased_autoencoder(on, x, k):
    return on.dense(on.tanh(on.dense(x, k)), k.T)


def language_model(on, x, table, k, b):
    return on.dense(on.tanh(on.dense(on.lookup(x, table), k, b)), table.T)


def table_as_kernel(on, x, table):
    return on.dense(on.tanh(on.lookup(x, table)), table)


def fused(on, x, k, b):
    hidden = on.tanh(on.dense(on.tanh(on.dense(x, k[:, :3], b[:3])), k[:, 3:], b[3:]))
    return on.dense(hidden, k, b)


def two_biases(on, x, k, a, b):
    return on.dense(on.tanh(on.dense(x, k, a)), k, b)


def repeated_entries(on, x, k, b):
    return on.tanh(on.dense(x, k[[0, 0, 1]], b[[0, 0]]))


# The model, and the shapes of its arrays. Each array is a layer; one named `frozen...` is not trained.
MODELS = {
    "autoencoder": (autoencoder, {"k": (3, 2), "a": (2,), "b": (3,)}),
    "square autoencoder": (unbiased_autoencoder, {"k": (3, 3)}),
    "language model": (language_model, {"table": (4, 2), "k": (2, 2), "b": (2,)}),
    "table as kernel": (table_as_kernel, {"table": (4, 4)}),
    "fused kernel": (fused, {"k": (3, 6), "b": (6,)}),
    "two biases": (two_biases, {"k": (3, 3), "a": (3,), "b": (3,)}),
    "repeated entries": (repeated_entries, {"k": (2, 2), "b": (1,)}),
    "frozen kernel": (autoencoder, {"frozen": (3, 2), "a": (2,), "b": (3,)}),
    "frozen bias": (two_biases, {"k": (3, 3), "frozen": (3,), "b": (3,)}),
}


class Case:
    def __init__(self, name, scale=1):
        rng, (self.model, shapes) = np.random.default_rng(0), MODELS[name]
        self.arrays = {layer: rng.normal(size=shape) / 2 for layer, shape in shapes.items()}
        self.x = rng.integers(4, size=(ROWS, 3)) if "table" in shapes else scale * rng.normal(size=(ROWS, 3))
        builder = NetworkBuilder(
            [
                Parameter(layer, "w", values, layer != "frozen", Penalty(0, 0 if layer == "frozen" else L2))
                for layer, values in self.arrays.items()
            ]
        )
        y = self.model(Built(builder), builder.input((3,)), *(builder.positions[n]["w"] for n in shapes))
        self.network, self.y = builder.network(["x"], {"y": y}), rng.normal(size=(ROWS, *y.shape))
        self.objective = Objective(self.network, Dataset((self.x,), (self.y,)), (LossSpec("sse"),))

    def output(self, weights):
        arrays = self.arrays | {tensor.layer: tensor.of(weights) for tensor in self.network.layout.tensors}
        return self.model(Plain(), self.x, *arrays.values())

    def loss(self, weights):
        return np.sum((self.output(weights) - self.y) ** 2) / 2 + L2 * np.sum(weights**2)

    def hessian(self, step=1e-5):
        weights = self.network.weights
        shifts = step * np.eye(len(weights))
        gradients = [[derivative(self.loss, weights + sign * s) for s in shifts] for sign in (1, -1)]
        return np.subtract(*gradients) / (2 * step)


def derivative(function, weights):
    """By complex steps, which subtract nothing: (W, ...)."""
    return np.array([function(weights + 1e-30j * unit).imag / 1e-30 for unit in np.eye(len(weights))])


every_model = pytest.mark.parametrize("case", [Case(name) for name in MODELS], ids=list(MODELS))


@every_model
def test_the_loss_its_gradient_and_the_jacobians(case):
    network, found = case.network, evaluate(case.objective)
    assert found.loss == pytest.approx(case.loss(network.weights), rel=1e-13)
    assert relative_error(found.gradient, derivative(case.loss, network.weights)) < 1e-13
    shift = np.linspace(-0.1, 0.1, len(network.weights))
    shifted = gradients_at(case.objective, shift[None])[0]
    assert relative_error(shifted, derivative(case.loss, network.weights + shift)) < 1e-13
    jacobians = output_jacobians(network, [case.x])[1]
    expected = np.moveaxis(derivative(case.output, network.weights), 0, -1)
    assert relative_error(jacobians, expected.reshape(jacobians.shape)) < 1e-13


@every_model
def test_every_way_to_the_hessian(case):
    objective, expected = case.objective, case.hessian()
    steps = np.linspace(1, 2, objective.size)
    assert relative_error(hessian_product(objective, np.eye(objective.size)), expected) < 1e-8
    assert relative_error(exact_hessian(objective), expected) < 1e-8
    assert relative_error(gradient_difference_hessian(objective, 1e-5 * steps), expected) < 1e-8
    assert relative_error(four_pass_hessian(objective, 1e-4 * steps), expected) < 1e-6
    diagonal, known = exact_diagonal(objective)
    np.testing.assert_allclose(diagonal[known], expected.diagonal()[known], rtol=1e-7)


@every_model
def test_a_restricted_objective_has_one_diagonal_block(case):
    expected = case.hessian()
    for layer, span in case.network.layout.layer_spans().items():
        part = case.objective.restricted([layer])
        assert relative_error(exact_hessian(part), expected[span, span]) < 1e-8
        assert relative_error(hessian_product(part, np.eye(part.size)), expected[span, span]) < 1e-8


@every_model
def test_the_gate_passes_a_right_hessian_and_fails_a_wrong_one(case):
    objective, right = case.objective, case.hessian()
    wrong, orders = right.copy(), [Order("ours", np.arange(objective.size))]
    wrong[0, 0] += 1e-3 * np.abs(right).max()

    def failure(*sources):
        supplied = [read_supplied(source, "matrix", objective.size) for source in sources]
        return judge(objective, None, Settings(), supplied, orders).failure

    assert failure() is failure(right) is failure(right.dot) is None
    assert failure(wrong).cause == failure(wrong.dot).cause == "fault"


@every_model
def test_the_spectrum_and_the_approximations(case):
    objective, expected, evaluation = case.objective, case.hessian(), evaluate(case.objective)
    for route in ("matrix", "products"):
        found = spectrum_of(Hessian(objective), evaluation, Wanted(Ends(route=route)))
        assert found.top.values[0] == pytest.approx(np.linalg.eigvalsh(expected)[-1], rel=1e-7)
        assert found.curvature.trace == pytest.approx(np.trace(expected), rel=1e-7)
    found = approximations_of(objective, evaluation, alpha=None, prune=1)
    assert relative_error(found.exact_diagonal, expected.diagonal()) < 1e-8
    assert found.matrices.inverse_residual < 1e-10


def test_a_frozen_entry_does_not_widen_the_allowance_of_the_last_tensor():
    trained = Case("autoencoder").objective
    np.testing.assert_allclose(_amplifications(trained.restricted(["a", "b"])), _amplifications(trained)[1:])


def bias_of_a_classifier(inputs, classes):
    """A softmax's loss on a frozen kernel, at the bias that minimises it."""
    kernel, bias = np.zeros((inputs, classes)), np.zeros(classes)
    builder = NetworkBuilder([Parameter("k", "w", kernel, False), Parameter("b", "w", bias)])
    y = Built(builder).dense(builder.input((inputs,)), *(builder.positions[name]["w"] for name in "kb"))
    data = Dataset((np.ones((classes, inputs)),), (np.eye(classes),))
    loss = LossSpec("categorical_crossentropy", options={"from_logits": True})
    return Objective(builder.network(["x"], {"y": y}), data, (loss,))


def test_the_bias_under_a_softmax_can_be_shifted_beside_a_frozen_kernel():
    objective = bias_of_a_classifier(2, 3)
    verdict = spectrum_of(Hessian(objective), evaluate(objective), Wanted()).curvature.verdict
    assert verdict.kind == "minimum" and "apart from 1 direction" in verdict.detail


def test_a_large_frozen_kernel_is_never_untied():
    objective = bias_of_a_classifier(50_000, 10)
    assert Hessian(objective).dense_cost > planner.MAX_FLOPS
    found = judge(objective, None, Settings())
    assert found.failure is found.matrix is None
    with pytest.raises(LimitError, match="do not fit"):
        judge(objective, None, Settings(full=True))


def test_the_diagonal_approximation_adds_up_the_uses():
    case = Case("square autoencoder")
    k, x = case.arrays["k"], case.x
    h = np.tanh(x @ k)
    at_hidden = (1 - h**2) ** 2 * (k**2).sum(0) - 2 * h * (1 - h**2) * ((h @ k.T - case.y) @ k)
    expected = (x**2).T @ at_hidden + (h**2).sum(0) + 2 * L2
    assert relative_error(approximate_diagonal(case.objective), expected.ravel()) < 1e-13


def test_the_scale_of_a_tied_weight_is_taken_over_all_its_inputs():
    case = Case("square autoencoder", scale=100)
    squares = (case.x**2).mean(0)[:, None] + (np.tanh(case.x @ case.arrays["k"]) ** 2).mean(0)
    np.testing.assert_allclose(case.objective.without_penalties().scales, np.sqrt(squares / 2).ravel())


def test_no_weight_is_repeated_for_every_sample():
    builder = NetworkBuilder([Parameter("table", "w", np.ones((1000, 50)))])
    y = unbiased_autoencoder(Built(builder), builder.input((1000,)), builder.positions["table"]["w"])
    assert builder.network(["x"], {"y": y}).graph.values_per_sample == 2100


def test_a_tie_removes_the_symmetry_of_a_relu_unit_and_is_no_stack():
    case = Case("square autoencoder")
    graph = case.network.graph
    nodes = tuple(replace(node, op=RELU) if node.op is TANH else node for node in graph.nodes)
    network = replace(case.network, graph=replace(graph, nodes=nodes))
    assert not list(symmetries(replace(case.objective, network=network).without_penalties()))
    with pytest.raises(NotAStackError, match="tied"):
        regression_stack(case.objective)


RANDOM = [replace(RandomGraph(seed, tied=True).objective(5), linearised=seed % 5 == 4) for seed in range(60)]


@pytest.mark.parametrize("objective", RANDOM)
def test_random_ties(objective):
    found, expected = exact_hessian(objective), hessian_product(objective, np.eye(objective.size))
    assert relative_error(found, expected) < 1e-12
    assert np.array_equal(found, found.T)
    diagonal, known = exact_diagonal(objective)
    assert np.abs(diagonal - expected.diagonal())[known].max(initial=0) < 1e-12 * np.abs(expected).max()
    if objective.size < 60 and not objective.linearised:
        assert relative_error(gradient_difference_hessian(objective, 1e-5), expected) < 1e-7
        assert relative_error(four_pass_hessian(objective, 1e-4), expected) < 1e-5


def test_random_ties_reach_every_driver():
    tied = [layers_by_driver(objective) for objective in RANDOM if objective.shard.graph.tied]
    assert len(tied) > 30
    assert all(any(layers) for layers in zip(*tied, strict=True))
