"""The sampled diagonal of the Gauss-Newton matrix, and the distillation loss that pruning takes it of."""

from dataclasses import replace

import numpy as np
import pytest

from hesscli.engine.distillation import distillation
from hesscli.engine.evaluation import evaluate, loss_at, predict
from hesscli.engine.gauss_newton_diagonal import gauss_newton_diagonal
from hesscli.engine.operators import GaussNewton
from tests.loaders.saved_by_keras import FIXTURES
from tests.networks import dense_objective, relative_error
from tests.pt2 import fixtures as pt2
from tests.random_graphs import RandomGraph
from tests.spectrum.problems import reference


def assert_unbiased(objective, draws):
    curvature = GaussNewton(objective.without_penalties())
    expected = curvature.dense().diagonal()
    found = np.array([gauss_newton_diagonal(curvature.objective, seed) for seed in range(draws)])
    noise = np.linalg.norm(found.std(0)) / np.sqrt(draws)
    assert np.linalg.norm(found.mean(0) - expected) <= 3 * noise + 1e-12
    assert noise <= 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("final", "loss"), [("softmax", "sparse_categorical_crossentropy"), ("linear", "mse")]
)
def test_it_is_exact_for_a_dense_stack(final, loss):
    curvature = GaussNewton(dense_objective((4, 6, 5, 3), final=final, loss=loss, chunk_rows=7))
    expected = curvature.dense().diagonal()
    assert relative_error(gauss_newton_diagonal(curvature.objective, 0), expected) < 1e-12
    assert (
        relative_error(gauss_newton_diagonal(curvature.objective.varied(dtype=np.float32), 0), expected)
        < 1e-5
    )


@pytest.mark.parametrize("seed", range(6))
def test_it_is_unbiased_on_any_graph(seed):
    assert_unbiased(distillation(RandomGraph(seed, tied=True).objective(rows=40)), draws=12)


@pytest.mark.parametrize("case", ["conv-maxpool-k2", "sequence-masked-k3", "dense-batchnorm-k2"])
def test_it_is_unbiased_on_keras_layers(case):
    assert_unbiased(distillation(reference(FIXTURES / "reference" / case)[0].objective()), draws=16)


@pytest.mark.parametrize("case", ["class_token", "embeddings"])
def test_it_is_unbiased_where_all_the_rows_share_a_use(case):
    assert_unbiased(distillation(pt2.problem(case).objective()), draws=12)


@pytest.mark.parametrize(
    ("final", "loss"),
    [("softmax", "categorical_crossentropy"), ("sigmoid", "binary_crossentropy"), ("tanh", "mae")],
)
def test_distillation_is_least_at_the_first_weights(final, loss):
    distance = distillation(dense_objective((4, 5, 3), final=final, loss=loss))
    assert evaluate(distance).gradient_norm < 1e-14
    eigenvalues = np.linalg.eigvalsh(GaussNewton(distance).dense())
    assert eigenvalues[0] > -1e-12 and eigenvalues[-1] > 0.01


def test_distillation_weighs_the_rows_as_the_loss_does():
    objective, weights = dense_objective((3, 4, 2), loss="mae", rows=6), np.arange(6.0)
    objective = replace(objective, data=replace(objective.data, sample_weights={0: weights}))
    moved = objective.at(objective.network.weights * 1.1)
    (before,), (after,) = (predict(each.network, each.data.inputs) for each in (objective, moved))
    expected = np.mean(weights * np.mean((after - before) ** 2, axis=1))
    assert loss_at(distillation(objective), moved.network.weights) == pytest.approx(expected)
