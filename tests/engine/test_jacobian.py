import numpy as np
import pytest

from hesscli.engine.evaluation import predict
from hesscli.engine.jacobian import NodeValues, outer_product_factors
from hesscli.engine.operators import GaussNewton
from tests.engine.test_optimised import Convnet
from tests.networks import dense_objective, output_jacobians, relative_error
from tests.random_graphs import RandomGraph


def test_jacobians_match_differences_of_the_predictions():
    objective = dense_objective([3, 4, 2], final="softmax", rows=7)
    network, inputs = objective.network, objective.data.inputs
    values, jacobians = output_jacobians(network, inputs)
    step = 1e-6 * np.random.default_rng(0).normal(size=objective.size)
    ahead, behind = (predict(objective.at(network.weights + s).network, inputs)[0] for s in (step, -step))
    assert relative_error(values, predict(network, inputs)[0]) < 1e-15
    assert relative_error(jacobians @ step, (ahead - behind) / 2) < 1e-8


@pytest.mark.parametrize(
    ("final", "loss"),
    [
        ("linear", "mse"),
        ("sigmoid", "binary_crossentropy"),
        ("softmax", "categorical_crossentropy"),
        ("linear", "msle"),
    ],
)
def test_the_factors_add_up_to_the_gauss_newton_matrix(final, loss):
    objective = dense_objective([3, 4, 3], final=final, loss=loss, chunk_rows=7)
    total = sum(vectors.T * signs @ vectors for vectors, signs in outer_product_factors(objective.shard))
    assert relative_error(total, GaussNewton(objective).dense()) < 1e-13


@pytest.mark.parametrize("seed", range(30))
def test_any_graph_has_the_gauss_newton_products_and_the_tangents_of_its_jacobians(seed):
    objective = (Convnet(seed) if seed % 3 else RandomGraph(seed, tied=True)).objective()
    network, inputs = objective.network, objective.data.inputs
    directions = np.random.default_rng(0).normal(size=(2, objective.size))
    found = sum(directions @ b.T * signs @ b for b, signs in outer_product_factors(objective.shard))
    expected = GaussNewton(objective).matmat(directions)
    assert relative_error(found + network.penalty.curvature * directions, expected) < 1e-12
    tangents = NodeValues(network, inputs, [network.outputs[0].node]).forward(directions)[1]
    assert tangents == pytest.approx(
        np.einsum("nvw,sw->snv", output_jacobians(network, inputs)[1], directions)
    )
