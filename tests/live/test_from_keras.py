"""Live Keras models. Those with code of their own need the torch back end, which is the default here."""

import os
from importlib.util import find_spec

import numpy as np
import pytest

import hesscli
from tests.networks import relative_error

if find_spec("torch"):
    os.environ.setdefault("KERAS_BACKEND", "torch")
keras = pytest.importorskip("keras", "3")
layers, ops = keras.layers, keras.ops

from tests.live.keras_models import Gated, Twins, transformer  # noqa: E402

on_torch = pytest.mark.skipif(keras.backend.backend() != "torch", reason="it needs the torch back end")
RNG = np.random.default_rng(0)
X, LABELS, WEIGHTS = RNG.normal(size=(10, 4)).astype("float32"), RNG.integers(3, size=10), RNG.random(10)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def classifier(*middle, loss="sparse_categorical_crossentropy", **first):
    ends = layers.Dense(5, "tanh", name="first", **first), layers.Dense(3, "softmax", name="last")
    model = keras.Sequential([keras.Input((4,)), ends[0], *middle, ends[1]])
    model.compile(keras.optimizers.Adam(), loss)
    return model


def keras_loss(model, x, y, weights=None):
    return model.evaluate(x, y, sample_weight=weights, batch_size=99, verbose=0, return_dict=True)["loss"]


def test_built_in_layers_give_what_their_file_gives(tmp_path):
    model = classifier(layers.BatchNormalization(), layers.Dropout(0.5), kernel_regularizer="l2")
    model.fit(X, LABELS, verbose=0)

    def state():
        variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        return [ops.convert_to_numpy(v).tolist() for v in variables], model.get_compile_config()

    before = state()
    problem = hesscli.from_keras(model, data=(ops.convert_to_tensor(X), LABELS))
    assert state() == before
    model.save(tmp_path / "m.keras")
    live, saved = hesscli.exact(problem), hesscli.exact(tmp_path / "m.keras", data=(X, LABELS))
    np.testing.assert_array_equal(live.hessian, saved.hessian)
    assert live.layout == saved.layout
    assert "of the live model's own" in problem.notes[-1]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return tuple(array[4 * index : 4 * index + 4] for array in (X, LABELS, WEIGHTS))


def tf_data():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, LABELS, WEIGHTS))


@pytest.mark.parametrize(
    "data", [Batches, lambda: tf_data().batch(4), lambda: (Batches()[i] for i in range(3))]
)
def test_a_data_set_gives_its_rows_and_their_weights(data):
    model = classifier()
    loss = hesscli.info(hesscli.from_keras(model, data=data())).setting.loss
    assert loss == pytest.approx(keras_loss(model, X, LABELS, WEIGHTS), rel=1e-5)


def test_a_data_set_must_end_and_be_batched():
    for data, words in ((tf_data().batch(4).repeat(), "repeats without end"), (tf_data(), "batch it")):
        with pytest.raises(hesscli.InputError, match=words):
            hesscli.from_keras(classifier(), data=data)


def test_a_loss_object_replaces_the_compiled_one():
    loss, y = keras.losses.CategoricalCrossentropy(label_smoothing=0.2, reduction="sum"), np.eye(3)[LABELS]
    model = classifier()
    setting = hesscli.info(hesscli.from_keras(model, data=(X, y), loss=loss)).setting
    model.compile(loss=loss)
    assert (setting.loss, setting.loss_source) == (pytest.approx(keras_loss(model, X, y), rel=1e-5), "option")
    with pytest.raises(hesscli.UnsupportedError, match="the loss is a Python lambda"):
        hesscli.from_keras(model, data=(X, y), loss=lambda y, p: ops.mean(p))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_built_in_layer_that_was_changed_is_noticed(policy):
    middle = layers.Activation("tanh", dtype=policy)
    model = classifier(middle)
    assert policy.removeprefix("mixed_") in hesscli.from_keras(model).notes[-1]
    middle.call = lambda x: ops.tanh(x) + x - ops.stop_gradient(x)
    with pytest.raises(hesscli.UnsupportedError, match="the gradient for first/bias differs"):
        hesscli.from_keras(model)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="it needs another back end")
def test_other_back_ends_say_how_to_switch():
    with pytest.raises(hesscli.UnsupportedError, match=r"is a Lambda\. Such a model .* KERAS_BACKEND=torch"):
        hesscli.from_keras(classifier(layers.Lambda(lambda x: x * x)))


def assert_matches_keras(problem, model, x, y):
    """Hold the loss, the gradient and a Hessian product to those of Keras, in its float32."""
    import torch

    result, variables = hesscli.exact(problem), [v.value for v in model.trainable_weights]
    assert [t.shape for t in result.layout.tensors] == [v.shape for v in model.trainable_weights]
    direction = RNG.normal(size=result.layout.size)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # it has a second derivative
        loss = model.compute_loss(x, keras.tree.map_structure(ops.convert_to_tensor, y), model(x))
    gradient = torch.cat([g.ravel() for g in torch.autograd.grad(loss, variables, create_graph=True)])
    product = torch.cat(
        [h.ravel() for h in torch.autograd.grad(gradient @ torch.tensor(direction).float(), variables)]
    )
    assert result.setting.loss == pytest.approx(loss.item(), rel=1e-6)
    assert relative_error(result.gradient, gradient.detach().numpy()) < 1e-5
    assert relative_error(result.hessian @ direction, product.numpy()) < 1e-5


@on_torch
@pytest.mark.parametrize(("masked", "by_step"), [(False, False), (True, False), (True, True)])
def test_a_transformer_with_its_own_layers_matches_keras(masked, by_step, tmp_path):
    model, x, y = transformer(masked, by_step)
    problem = hesscli.from_keras(model, data=(x, y))
    assert [tensor.label for tensor in problem.layout.tensors] == [v.path for v in model.trainable_weights]
    hesscli.pack(problem, output=tmp_path / "packed.h5")
    assert hesscli.load(tmp_path / "packed.h5").layout == problem.layout
    assert_matches_keras(tmp_path / "packed.h5", model, x, y)


@on_torch
def test_lambdas_frozen_weights_and_penalties_match_keras(tmp_path):
    frozen = layers.Dense(5, kernel_regularizer="l2", trainable=False)
    middle = layers.Lambda(lambda x: x * ops.sin(x)), frozen, Gated(), layers.ActivityRegularization(l2=0.03)
    model = classifier(*middle, layers.BatchNormalization(), activity_regularizer="l1", bias_regularizer="l2")
    model.fit(X, LABELS, verbose=0)
    hesscli.pack(hesscli.from_keras(model, data=(X, LABELS)), output=tmp_path / "packed.h5")
    assert_matches_keras(tmp_path / "packed.h5", model, X, LABELS)
    assert hesscli.from_keras(model, layers="*/gated*").layout.size == 5


@on_torch
def test_a_subclassed_model_with_maps_of_inputs_and_outputs():
    model, x, y = Twins(), {"right": X[:, :2], "left": X}, {"size": X[:, :1], "kind": LABELS}
    model(x)
    losses = {"kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "size": "mae"}
    model.compile(loss=losses, loss_weights={"kind": 2.0, "size": 0.5})
    assert_matches_keras(hesscli.from_keras(model, data=(x, y)), model, x, y)


class AddsLoss(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x**2))
        return x


@on_torch
@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (AddsLoss, "calls `add_loss`"),
        (
            lambda: layers.Dense(5, kernel_regularizer=lambda w: ops.sum(w**4)),
            "hesscli reads L1, L2 and L1L2",
        ),
        (
            lambda: layers.Lambda(ops.custom_gradient(lambda x: (x * 1, lambda *_, upstream: -upstream))),
            "custom backward",
        ),
        (lambda: layers.Lambda(lambda x: x - ops.mean(x, 0)), "samples"),
    ],
)
def test_what_would_give_another_function_is_refused(middle, words):
    with pytest.raises(hesscli.UnsupportedError, match=words):
        hesscli.from_keras(classifier(middle()), data=(X, LABELS))


@pytest.mark.parametrize("has_own_code", [False, pytest.param(True, marks=on_torch)])
def test_the_compiled_optimiser_is_resumed_as_it_would_itself_go_on(has_own_code):
    model = classifier(layers.Lambda(ops.sin) if has_own_code else layers.LayerNormalization())
    model.fit(X, LABELS, epochs=3, verbose=0)
    model.optimizer.learning_rate = 0.05
    problem = hesscli.from_keras(model, data=(X, LABELS))
    losses = model.fit(X, LABELS, epochs=3, verbose=0).history["loss"]
    assert hesscli.stability(problem).simulation.own.losses[:3] == pytest.approx(losses, rel=1e-5)
