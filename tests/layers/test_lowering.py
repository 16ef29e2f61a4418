from dataclasses import replace

import numpy as np
import pytest

from hesscli.engine.evaluation import evaluate, predict
from hesscli.engine.exact import exact_hessian
from hesscli.errors import InputError
from hesscli.loaders.keras.lowering import lower
from hesscli.network.records import Call, Ref
from tests.layers.keras_fixtures import fixture
from tests.layers.small_models import batch_normalization, chain, dense, embedding, layer, lstm
from tests.networks import objective_of, relative_error

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(11, 2)), RNG.normal(size=(11, 1))


def zero_rows(objective):
    matrix = exact_hessian(objective)
    return [objective.network.layout.label(row) for row in np.flatnonzero(~matrix.any(1))]


def test_a_dead_relu_unit_has_zero_rows():
    hidden = dense(2, 2, "hidden", activation="relu")
    hidden.weights["bias"][1] = -100
    found = zero_rows(objective_of(chain(hidden, dense(2, 1)), [X], [Y]))
    assert found == ["hidden/kernel[0,1]", "hidden/kernel[1,1]", "hidden/bias[1]", "dense/kernel[1,0]"]


def test_an_embedding_row_never_looked_up_has_zero_rows():
    objective = objective_of(chain(embedding(3), layer("Flatten"), dense(2, 1)), [2 * (X[:, :1] > 0)], [Y])
    assert zero_rows(objective) == ["embedding/embeddings[1,0]", "embedding/embeddings[1,1]"]


def test_a_frozen_layer_is_left_out():
    def hessian(trainable):
        first = dense(2, 3, "first", activation="tanh", trainable=trainable)
        return exact_hessian(objective_of(chain(first, dense(3, 1)), [X], [Y]))

    np.testing.assert_allclose(hessian(False), hessian(True)[9:, 9:], rtol=1e-13)


@pytest.mark.parametrize("chunk_rows", [7, 3, 1])
def test_order_and_chunks_change_nothing_through_dropout_and_batch_normalization(chunk_rows):
    model = chain(
        dense(2, 3, "first", activation="tanh"), layer("Dropout"), batch_normalization(3), dense(3, 1)
    )
    order = np.random.default_rng(chunk_rows).permutation(len(X))
    chunked = objective_of(model, [X[order]], [Y[order]], chunk_rows=chunk_rows)
    assert relative_error(exact_hessian(chunked), exact_hessian(objective_of(model, [X], [Y]))) < 1e-13


def test_a_masked_mean_is_over_all_the_rows_whatever_the_chunks():
    case = fixture("keras-3.16/masks_in_the_loss")
    assert evaluate(case.objective(chunk_rows=1)).loss == pytest.approx(case.expected["loss"], rel=1e-12)


def test_an_input_of_ids_knows_its_smallest_vocabulary():
    model = chain(
        layer("Reshape", target_shape=[2, 3]), layer("Flatten"), embedding(9), embedding(5, "small")
    )
    assert lower(model, [(6,)]).inputs[0].vocabulary.tolist() == [9] * 6
    shared = replace(model, calls=(*model.calls[:3], Call("small", "small", (Ref("input"),))))
    assert lower(shared, [(6,)]).inputs[0].vocabulary.tolist() == [5] * 6
    assert lower(chain(dense(2, 1)), [(2,)]).inputs[0].vocabulary is None


@pytest.mark.parametrize("bad", [-1, 3])
def test_ids_computed_from_an_input_are_checked_when_they_are_used(bad):
    model = chain(layer("Rescaling", scale=1), layer("Cropping1D", cropping=[0, 1]), embedding(3))
    network = lower(model, [(2, 1)])
    assert network.inputs[0].vocabulary is None
    assert predict(network, [np.array([[[2], [77.5]]])])[0].shape == (1, 1, 1, 2)
    with pytest.raises(InputError, match=f"ids from 0 to 2, not {bad}"):
        predict(network, [np.array([[[bad], [0]]])])


def test_an_lstm_step_is_one_use_of_one_matrix():
    graph = lower(chain(lstm()), [(1000, 2)]).graph
    assert [len(steps) for steps in graph.uses.values()] == [1000]
    assert len(graph.steps) <= 15 * 1000 + 2


@pytest.mark.parametrize("name", ["dense_layers", "recurrent", "convolution_2d", "multi_head_attention"])
def test_each_weight_is_in_exactly_one_matrix(name):
    network = fixture(f"keras-3.16/{name}").objective().network
    held = [matrix.positions.ravel() for matrix in network.graph.matrices if matrix.positions is not None]
    np.testing.assert_array_equal(np.sort(np.concatenate(held)), np.arange(network.layout.size))
