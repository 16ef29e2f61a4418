"""Weight decay: what the file's optimiser implies, the options, the verdict, `pack` and `posterior`."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

import hesscli
from hesscli.errors import InputError
from hesscli.loaders.model import read_model
from hesscli.network.optimizer import Optimizer
from tests.commands import run
from tests.loaders.handmade import BIAS, KERNEL, dense, keras_hdf5, sequential
from tests.small_models import stack

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 2)), RNG.normal(size=(20, 3)) + 2
Z = np.column_stack([X, np.ones(20)])
SGD = {"class_name": "SGD", "config": {"weight_decay": 0.5, "momentum": 0.8}}
ADAM = {"class_name": "AdamW", "config": {"weight_decay": 0.004}}


def saved(folder, optimizer, weights=None):
    arrays = None if weights is None else {"dense": {"kernel:0": weights[:2], "bias:0": weights[2]}}
    return keras_hdf5(folder / "m.h5", sequential(dense()), arrays, loss="mse", optimizer_config=optimizer)


def trained(nesterov=False, decayed=(1, 1, 1)):
    """The rows of the kernel and then the bias, after Keras's steps of SGD."""
    weights, velocity, rate = np.zeros((3, 3)), 0, 0.1
    for _ in range(400):
        step = -rate * 2 * Z.T @ (Z @ weights - Y) / Y.size
        weights = weights - rate * 0.5 * weights * np.c_[list(decayed)]
        velocity = 0.8 * velocity + step
        weights += 0.8 * velocity + step if nesterov else velocity
    return weights


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_comes_to_rest_at_a_minimum_of_the_default_loss(tmp_path, nesterov):
    weights = trained(nesterov)
    result = hesscli.exact(saved(tmp_path, SGD, weights), data=(X, Y))
    found, decay = result.to_dict(), 0.05 * np.sum(weights**2)
    assert found["verdict"] == "minimum" and found["gradient_norm"] < 1e-10
    assert found["loss"] == pytest.approx(np.mean((Z @ weights - Y) ** 2) + decay)
    assert (found["weight_decay"], found["decay_penalty"]) == pytest.approx((0.1, decay))
    expected = np.kron(2 * Z.T @ Z / Y.size, np.eye(3)) + 0.1 * np.eye(9)
    np.testing.assert_allclose(result.hessian, expected, atol=1e-14)


def test_the_verdict_names_the_tensors_that_training_spared(tmp_path):
    path = saved(tmp_path, SGD, trained(decayed=(1, 1, 0)))
    assert "decay on dense/bias; if" in hesscli.exact(path, data=(X, Y)).to_dict()["verdict_sentence"]
    assert (
        hesscli.exact(path, data=(X, Y), exclude_from_weight_decay="bias").to_dict()["verdict"] == "minimum"
    )
    assert (
        "did not decay" not in hesscli.exact(saved(tmp_path, SGD), data=(X, Y)).to_dict()["verdict_sentence"]
    )


@pytest.mark.parametrize(
    ("optimizer", "rate"),
    [
        ({**SGD, "class_name": "Custom>SGD"}, 0.1),
        ({"class_name": "LossScaleOptimizer", "config": {"inner_optimizer": SGD}}, 0.1),
        ({"class_name": "SGD", "config": {"decay": 0.5, "momentum": 0.8}}, 0),
        ({"class_name": "SGD", "config": {"weight_decay": None}}, 0),
        ({**SGD, "module": "mine"}, 0),
        ({"class_name": "Addons>SGDW", "config": {"weight_decay": {"class_name": "Schedule"}}}, 0),
        (ADAM, 0),
        ("sgd", 0),
    ],
)
def test_only_the_weight_decay_of_sgd_is_a_penalty(tmp_path, optimizer, rate):
    assert read_model(saved(tmp_path, optimizer)).weight_decay.rate == pytest.approx(rate)


def test_the_decay_of_adam_is_named_even_after_packing(tmp_path):
    hesscli.pack(saved(tmp_path, ADAM), data=(X, Y), output=tmp_path / "p.h5")
    assert read_model(tmp_path / "p.h5").optimizer == Optimizer("AdamW", 0, 0.004)
    found = hesscli.exact(tmp_path / "p.h5").to_dict()
    assert found["loss"] == pytest.approx(np.mean((X @ KERNEL + BIAS - Y) ** 2))
    assert all("AdamW's weight decay of 0.004" in found[key] for key in ("decay_note", "verdict_sentence"))


def test_frozen_layers_have_no_decay_and_packing_some_layers_keeps_the_loss(tmp_path):
    model = stack((2, 4, 3), "linear", "mse")
    squares = [np.sum(layer.weights["kernel"] ** 2) for layer in model.layers]
    options = {"data": (X, Y), "weight_decay": 0.2, "exclude_from_weight_decay": "bias"}
    frozen = replace(model, layers=(replace(model.layers[0], trainable=False), model.layers[1]))
    assert hesscli.info(frozen, **options).setting.decay_penalty == pytest.approx(0.1 * squares[1])
    setting = hesscli.pack(model, layers="dense_1", output=tmp_path / "p.h5", **options).setting
    assert setting.decay_penalty == pytest.approx(0.1 * sum(squares))
    assert hesscli.info(tmp_path / "p.h5").setting.loss == pytest.approx(setting.loss, rel=1e-14)
    with h5py.File(tmp_path / "p.h5") as file:
        assert file.attrs["hesscli_format"] == 2
    assert "plus weight decay 0.2, except on bias" in run("info", tmp_path / "p.h5").stdout


def test_the_prior_takes_the_place_of_the_decay(tmp_path):
    path = saved(tmp_path, SGD, trained())
    decayed, plain = (hesscli.posterior(path, data=(X, Y), sweeps=5, weight_decay=x) for x in (None, 0))
    np.testing.assert_array_equal(decayed.variance, plain.variance)
    np.testing.assert_array_equal(decayed.laplace.eigenvalues, plain.laplace.eigenvalues)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decay": -1}, "at least 0"),
        ({"exclude_from_weight_decay": "bias"}, "needs a decay"),
        ({"weight_decay": 1, "exclude_from_weight_decay": "bais"}, "those are: dense/kernel, dense/bias"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        hesscli.load(saved(tmp_path, ADAM), data=(X, Y), **options)
