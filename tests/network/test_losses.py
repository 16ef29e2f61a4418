"""Loss objects: their curvature's root, their use in place of a name, and pickling."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.analysis.likelihood import likelihood_of
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.products import hessian_product
from hesscli.network import losses
from hesscli.network.activations import ACTIVATIONS, FUNCTIONS
from hesscli.network.loss_choice import GAUSSIANS
from hesscli.network.losses import ClippedSoftmaxCrossEntropy, clipped_sigmoid_cross_entropy, pytorch
from hesscli.network.records import LossSpec, Penalty, dense_stack
from tests.layers.keras_fixtures import MEMBERS, fixture
from tests.networks import dense_objective, relative_error

FOCAL = [
    losses.binary_focal(losses.sigmoid_cross_entropy(), True, 2.0, 0.25),
    losses.binary_focal(losses.clipped_binary_cross_entropy(0.0), False, 0.5, None),
    *(losses.CategoricalFocal(1.5, (0.25, 1, 2, 0.5), from_logits) for from_logits in (False, True)),
]
CURVED = [
    *map(losses.without_options, ("mse", "sse", "msle", "log_cosh", "poisson", "kl_divergence")),
    losses.huber(0.3),
    losses.sigmoid_cross_entropy(),
    losses.clipped_binary_cross_entropy(0.0),
    losses.SoftmaxCrossEntropy(),
    losses.ClippedCrossEntropy(clip_first=True),
    losses.ClippedCrossEntropy(clip_first=False),
    clipped_sigmoid_cross_entropy(1e-7),
    ClippedSoftmaxCrossEntropy(renormalises=False),
    losses.hinge(squared=True, converts_labels=True),
    losses.CosineSimilarity(1e-7),
    *FOCAL,
    pytorch.WeightedCrossEntropy((0.5, 1, 2, 3)),
    pytorch.SoftmaxDivergence(),
    pytorch.weighted_sigmoid_cross_entropy((2.0,), (0.5, 1, 2, 3)),
    pytorch.clamped_binary_cross_entropy((0.5, 1, 2, 3)),
    pytorch.poisson_of_log_rate(),
    *(losses.GaussianLikelihood(spread) for spread in GAUSSIANS.values()),
]
EVERY = [
    *CURVED,
    *map(losses.without_options, ("mae", "mape")),
    losses.activity_penalty(Penalty(0.1, 0.2)),
    ClippedSoftmaxCrossEntropy(renormalises=True),
    losses.hinge(squared=False, converts_labels=False),
    losses.CategoricalHinge(),
    pytorch.of_log_probabilities((0.5, 1, 2, 3), with_entropy=True),
]


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("loss", CURVED)
def test_the_root_gives_the_curvature_even_after_pickling(loss):
    rng = np.random.default_rng(0)
    a, y, t = rng.uniform(0.05, 0.95, size=(3, 4, 2, 5))
    y = y[:: loss.values_per_target]
    weight = rng.normal(size=(2, 5)) * (rng.random((2, 5)) < 0.8)
    roots, signs = pickled(loss).curvature_root(a, y, loss.branch(a, y), weight)
    found = np.einsum("rpn,rkpn,rjpn,jpn->kpn", signs, roots, roots, t)
    assert relative_error(found, loss.curvature(a, y, loss.branch(a, y), weight)(t)) < 1e-13


@pytest.mark.parametrize("loss", EVERY)
def test_every_rule_keeps_float32_and_takes_a_stack_of_predictions(loss):
    def results(dtype):
        a, y, t = np.random.default_rng(0).uniform(0.05, 0.95, size=(3, 4, 2, 5)).astype(dtype)
        a[0, 0, 0], y, weight = 0, y[:: loss.values_per_target], np.asarray(0.5, dtype)
        branch, stack = loss.branch(a, y), np.stack([a, a])
        found = [
            loss.value(stack, y, branch)[1],
            loss.gradient(stack, y, branch)[1],
            loss.best_prediction(a, y),
        ]
        np.testing.assert_allclose(found[1], loss.gradient(a, y, branch), rtol=1e-6)
        if times_curvature := loss.curvature(a, y, branch, weight):
            found += [times_curvature(t[None]), loss.curvature_root(a, y, branch, weight)[0][:0]]
        return found

    for single, double in zip(results(np.float32), results(np.float64), strict=True):
        assert single.dtype == np.float32
        np.testing.assert_allclose(single, double, rtol=0, atol=1e-4 * np.abs(double).max(initial=0))


@pytest.mark.parametrize("loss", FOCAL)
def test_the_floor_of_a_focal_loss_with_soft_targets_is_where_it_is_level(loss):
    y = np.random.default_rng(0).dirichlet(np.ones(4) * 3, 6).T
    best = loss.best_prediction(y, y)
    assert np.abs(loss.gradient(best, y, loss.branch(best, y))).max() < 1e-4


def test_the_root_of_a_saturated_softmax_keeps_its_digits():
    a, y = np.array([[-60.0], [0.0], [-2000.0]]), np.eye(3, 1)
    roots, signs = losses.SoftmaxCrossEntropy().curvature_root(a, y, None, np.array(1.0))
    expected = np.exp(-60) * np.array([[1, -1, 0], [-1, 1, 0], [0, 0, 0]])
    np.testing.assert_allclose(roots[..., 0].T @ roots[..., 0], expected, rtol=1e-13)
    assert signs.ravel().tolist() == [1, 0, 0]


@pytest.mark.parametrize("loss", ["binary_crossentropy", "sparse_categorical_crossentropy"])
def test_hiding_the_logits_keeps_the_gauss_newton_matrix_and_the_accuracy(loss):
    final = "sigmoid" if loss.startswith("binary") else "softmax"
    seen = dense_objective([3, 4, 3], final=final, loss=loss, linearised=True)
    outputs = (replace(seen.network.outputs[0], logits=None),)
    hidden = replace(seen, network=replace(seen.network, outputs=outputs))
    assert seen.chosen_losses[0].from_logits and not hidden.chosen_losses[0].from_logits
    assert relative_error(exact_hessian(hidden), exact_hessian(seen)) < 1e-13
    assert evaluate(hidden).accuracy == evaluate(seen).accuracy


def test_a_clipped_sigmoid_keeps_the_curvature_of_a_sure_and_wrong_answer_in_float32():
    loss, a, y = losses.clipped_sigmoid_cross_entropy(0.0), np.float32([[15.0]]), np.float32([[0.0]])
    curvature = loss.curvature(a, y, loss.branch(a, y), np.float32(1))(np.float32([[1.0]]))
    assert curvature.dtype == np.float32 and curvature.item() == pytest.approx(np.exp(-15), rel=1e-5)


class Quartic(losses.Loss):
    def value(self, a, y, branch):
        return ((a - y) ** 4).sum(-y.ndim)

    def gradient(self, a, y, branch):
        return 4 * (a - y) ** 3

    def curvature(self, a, y, branch, weight):
        return lambda t: 12 * weight * (a - y) ** 2 * t


def test_a_loss_object_serves_in_place_of_a_name():
    objective = replace(dense_objective([3, 1]), losses=(LossSpec(Quartic(), reduction="sum"),))
    z = np.column_stack([objective.data.inputs[0], np.ones(len(objective.data))])
    errors = z @ objective.network.weights - objective.data.targets[0][:, 0]
    assert relative_error(exact_hessian(objective), z.T * 12 * errors**2 @ z) < 1e-13
    assert likelihood_of(objective)[1].unnormalised == ("Quartic",)


def test_a_function_of_the_tables_unpickles_as_itself():
    assert all(pickled(function) is function for function in (*ACTIVATIONS.values(), *FUNCTIONS.values()))


@pytest.mark.parametrize("name", [name for name in MEMBERS if name.startswith(("keras-3.16", "keras-2.15"))])
def test_every_layer_and_loss_pickles(name):
    objective = fixture(name).objective()
    hessian_product(objective, np.ones(objective.size))  # its passes are now kept
    assert evaluate(pickled(objective)).loss == evaluate(objective).loss
    assert len(pickled(objective.shard.terms)) == len(objective.shard.terms)


def test_a_posterior_pickles():
    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(size=(1, 2)), np.zeros(2), "tanh"),
        (rng.normal(size=(2, 1)), np.zeros(1), "linear"),
    ]
    x = rng.normal(size=(20, 1))
    problem = hesscli.load(dense_stack(layers, LossSpec("mse")), data=(x, np.sin(x)))
    result = hesscli.posterior(problem)
    copy = pickled(result)
    assert copy.verdict == result.verdict
    np.testing.assert_array_equal(copy.variance, result.variance)
