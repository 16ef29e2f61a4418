import numpy as np
import pytest

from hesscli.engine.evaluation import predict
from hesscli.engine.jacobian import outer_product_factors, output_jacobians
from hesscli.engine.operators import GaussNewton
from tests.networks import dense_objective, relative_error


def test_jacobians_match_differences_of_the_predictions():
    objective = dense_objective([3, 4, 2], final="softmax", rows=7)
    network, inputs = objective.network, objective.data.inputs
    values, jacobians = map(
        np.concatenate, zip(*output_jacobians(network, inputs, network.outputs[0].node), strict=True)
    )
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
