"""The rarer losses through the loaders and the commands. Keras's own numbers are in tests/layers."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from scipy.stats import norm

import hesscli
from hesscli.engine.evaluation import loss_floor, predict
from hesscli.errors import InputError
from hesscli.loaders.model import read_model
from hesscli.network.loss_choice import GAUSSIANS
from hesscli.network.records import Call, Input, Layer, LossSpec, Model, Output, Ref, dense_stack
from tests.layers.keras_fixtures import fixture
from tests.loaders.handmade import BIAS, KERNEL, dense, entry, keras_hdf5, sequential
from tests.networks import relative_error
from tests.small_models import stack

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(30, 2)), RNG.normal(size=(30, 2))
STDS = {"variance": np.sqrt, "log_variance": lambda s: np.exp(s / 2), "std": np.abs, "log_std": np.exp}


def heads(*layers):
    """A model with an output for each (name, kernel, activation)."""
    records = [Layer(n, "Dense", {"activation": f, "use_bias": False}, {"kernel": k}) for n, k, f in layers]
    calls = tuple(Call(x.name, x.name, (Ref("x"),)) for x in records)
    return Model(
        (Input("x", (2,)),), tuple(records), calls, tuple(Output(x.name, Ref(x.name)) for x in records)
    )


@pytest.mark.parametrize("loss", GAUSSIANS)
def test_a_gaussian_likelihood_is_the_normal_density(loss):
    problem = hesscli.load(stack((2, 3, 4), "softplus", loss), data=(X, Y))
    means, spreads = np.split(predict(problem.network, [X])[0], 2, 1)
    stds = STDS[GAUSSIANS[loss]](spreads)
    expected = -norm.logpdf(Y, means, stds).mean() - np.log(2 * np.pi) / 2
    assert hesscli.info(problem).setting.loss == pytest.approx(expected, rel=1e-12)
    assert loss_floor(problem.objective()) == pytest.approx(np.log(stds).mean())
    assert hesscli.check(problem).passed

    result = hesscli.posterior(problem, alpha=1e12)  # which holds the weights still
    (bars,) = result.own_rows.error_bars
    np.testing.assert_allclose([bars.mean, bars.std], [means, stds], rtol=1e-6)
    summed = hesscli.info(problem, reduction="sum").setting.loss * 2
    assert result.laplace.likelihood.log_probability(summed, 1) == pytest.approx(
        norm.logpdf(Y, means, stds).sum()
    )


def test_two_outputs_are_a_mean_and_its_spread_and_laplace_falls_back_on_fisher(tmp_path):
    mean, spread = RNG.normal(size=(2, 2, 1)) / 3
    model = heads(("log_var", spread, "linear"), ("mean", mean, "linear"))
    hesscli.pack(model, data=(X, X @ mean - 3), loss="gaussian_nll_log_variance", output=tmp_path / "p.h5")
    precisions, errors = np.exp(-X @ spread), 3
    blocks = [[errors**2 / 2, -errors], [-errors, 1]]
    expected = np.block([[X.T @ (X * precisions * m) for m in row] for row in blocks]) / 30
    assert relative_error(hesscli.exact(tmp_path / "p.h5").hessian, expected) < 1e-13

    result = hesscli.posterior(tmp_path / "p.h5", alpha=1e-3)
    fisher = [np.linalg.inv(X.T @ (X * m) + 1e-3 * np.eye(2)).diagonal() for m in (0.5, precisions)]
    np.testing.assert_allclose(result.variance, np.concatenate(fisher))
    bars = result.own_rows.error_bars[1]
    np.testing.assert_allclose(bars.std**2 - bars.weight_std**2, 1 / precisions)


@pytest.mark.parametrize(
    ("sizes", "loss", "y", "message"),
    [
        ((2, 4), "gaussian_nll", Y, "some are negative; try gaussian_nll_log_variance"),
        ((2, 3), "gaussian_nll", Y, "K means and then K variances"),
        ((2, 4), "mse", Y, "for an output of means and variances"),
        ((2, 1), "hinge", np.arange(30) % 3 - 1, "all 0 or 1, or all -1 or 1"),
        ((2, 1), "cosine_similarity", Y[:, 0], "constant for the single unit"),
        ((2, 3), "sparse_categorical_crossentropy", np.arange(30) % 4 - 1, "`ignore_class=-1`"),
        ((2, 2), "mse,mse", Y, "one for each output"),
    ],
)
def test_what_a_loss_cannot_take_is_named(sizes, loss, y, message):
    with pytest.raises(InputError, match=message):
        hesscli.exact(stack(sizes, "linear", "mse"), data=(X, y), loss=loss)


@pytest.mark.parametrize("case", ["hinges_and_cosines", "binary_focal_losses", "categorical_focal_losses"])
def test_differences_and_outer_products_agree_with_the_matrices(case):
    found = fixture(f"keras-2.15-objectives/{case}")
    usable = slice(-1) if case.startswith("hinges") else slice(None)  # the last rests on Keras's epsilon
    outputs, targets = found.model.outputs[usable], found.arrays("target")[usable]
    data = {found.model.inputs[0].name: found.arrays("input")[0]}
    data |= {output.name: y for output, y in zip(outputs, targets, strict=True)}
    problem = hesscli.load(replace(found.model, outputs=outputs), data=data)
    assert hesscli.check(problem, method="gradient").passed
    matrices = hesscli.approx(problem, alpha=1e3).matrices
    assert (
        relative_error(
            np.linalg.inv(matrices.inverse) - matrices.outer_product, 1e3 * np.eye(problem.layout.size)
        )
        < 1e-9
    )


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1)])
def test_the_accuracy_of_a_hinge_is_that_of_the_signs(labels):
    model, is_positive = (
        dense_stack([(np.eye(2, 1), None, "linear")], LossSpec("hinge")),
        Y[:, 0] + X[:, 0] > 0,
    )
    setting = hesscli.info(model, data=(X, np.array(labels)[is_positive * 1])).setting
    assert setting.accuracy == {"dense": np.mean((X[:, 0] > 0) == is_positive)}


@pytest.mark.parametrize("ignored", [-100, 0])
def test_an_ignored_class_is_as_if_its_rows_were_absent(ignored):
    labels = np.where(np.arange(30) % 3, RNG.integers(1, 3, 30), ignored)
    spec = LossSpec("sparse_categorical_crossentropy", {"ignore_class": ignored})
    model = dense_stack([(KERNEL, BIAS, "softmax")], spec)
    found, kept = (
        hesscli.info(model, data=(X[r], labels[r])).setting for r in (slice(None), labels != ignored)
    )
    assert (found.loss, found.accuracy) == (pytest.approx(kept.loss), kept.accuracy)
    named = hesscli.info(model, data=(X, labels), loss=spec.name, ignore_class=ignored).setting
    assert named.loss == found.loss
    one_hot = labels[:, None] == np.arange(3)
    assert hesscli.info(model, data=(X, one_hot)).setting.loss == pytest.approx(kept.loss)


def test_squeezing_follows_the_targets_shape_through_pack(tmp_path):
    arrays = {"dense": {"kernel:0": KERNEL[:, :1], "bias:0": BIAS[:1]}}
    stored = {"class_name": "MeanSquaredError", "config": {"reduction": "sum"}}
    path = keras_hdf5(tmp_path / "m.h5", sequential(dense(units=1), shape=(5, 2)), arrays, loss=stored)
    x, y = X.reshape(6, 5, 2), Y[:, 0].reshape(6, 5)
    total = np.sum((x @ KERNEL[:, 0] + BIAS[0] - y) ** 2)
    for target, loss, version in ((y, total / 5, 2), (y[..., None], total, 1)):
        hesscli.pack(path, data=(x, target), output=tmp_path / "p.h5")
        setting = hesscli.info(tmp_path / "p.h5").setting
        assert setting.loss == pytest.approx(loss) and ("one term" in str(setting.notes)) == (version == 2)
        with h5py.File(tmp_path / "p.h5") as file:
            assert file.attrs["hesscli_format"] == version


@pytest.mark.parametrize(
    ("version", "divisor"),
    [("2.2.4", 4 * 3 / 6), ("2.2.4-tf", 6), ("2.3.1", 6), ("2.10.0", 6), ("2.11.0", 4)],
)
def test_each_version_has_its_own_divisor(tmp_path, version, divisor):
    """Of six steps, four are unmasked and three have weight. The divisors are from each version's source."""
    config = sequential(entry("Masking", "masking", mask_value=0), dense(), shape=(3, 2))
    x, u = X[:6] * np.c_[[1, 1, 0, 1, 1, 0]], np.array([2, 0, 1, 0, 0, 0.5])
    path = keras_hdf5(tmp_path / "m.h5", config, version=version, loss="mse")
    found = hesscli.info(path, data=(x.reshape(2, 3, 2), np.zeros((2, 3, 3)), u.reshape(2, 3))).setting.loss
    assert found == pytest.approx(2 * np.mean((x[0] @ KERNEL + BIAS) ** 2) / divisor)


def test_old_hinges_keep_the_label_zero(tmp_path):
    for version, loss in (("2.2.4", 1), ("2.3.1", np.maximum(1 + X @ KERNEL + BIAS, 0).mean())):
        path = keras_hdf5(tmp_path / "m.h5", sequential(dense()), version=version, loss="hinge")
        assert hesscli.info(path, data=(X, np.zeros((30, 3)))).setting.loss == pytest.approx(loss)


def test_a_focal_loss_that_mixes_a_softmax_with_its_logits_is_refused(tmp_path):
    config = sequential(dense(activation="softmax"))
    assert (
        "one part"
        in read_model(keras_hdf5(tmp_path / "m.h5", config, loss="binary_focal_crossentropy")).loss_refusal
    )


def test_a_loss_that_keras_takes_along_the_rows_is_refused(tmp_path):
    config = sequential(dense(units=1), entry("Reshape", "scalar", target_shape=[]))
    arrays = {"dense": {"kernel:0": KERNEL[:, :1], "bias:0": BIAS[:1]}}
    summed = {"class_name": "MeanSquaredError", "config": {"reduction": "sum"}}
    assert (
        "has shape (N,)"
        in read_model(keras_hdf5(tmp_path / "m.h5", config, arrays, loss=summed)).loss_refusal
    )
    path, data = keras_hdf5(tmp_path / "m.h5", config, arrays, loss="mse"), (X, Y[:, 0], np.arange(30))
    with pytest.raises(InputError, match="every row the mean sample weight"):
        hesscli.info(path, data=data)
    errors = X @ KERNEL[:, 0] + BIAS[0] - Y[:, 0]
    assert hesscli.info(path, data=data, loss="mse").setting.loss == pytest.approx(
        np.mean(data[2] * errors**2)
    )


def test_a_minimum_of_a_focal_loss_allows_for_the_shift_of_its_logits():
    model = dense_stack([(KERNEL, BIAS, "softmax")], LossSpec("categorical_focal_crossentropy"))
    problem = hesscli.load(model, data=(X, np.arange(30) % 3))
    for _ in range(6):
        found = hesscli.exact(problem)
        problem = problem.at(problem.weights - np.linalg.pinv(found.hessian, 1e-10) @ found.gradient)
    assert "apart from 3 directions" in found.to_dict()["verdict_sentence"]


def test_an_unusable_loss_is_named_before_the_data(tmp_path):
    path = keras_hdf5(tmp_path / "m.h5", sequential(dense()), loss="quantile_loss")
    with pytest.raises(InputError, match=r"no usable loss .*'quantile_loss'.* the targets"):
        hesscli.exact(path, data=(X, Y))
    with pytest.raises(InputError, match=r"(?s)no usable loss.* is not the loss.*'binary_crossentropy'"):
        hesscli.exact(path, data=(X, RNG.integers(2, size=(30, 3))))


def test_the_suggested_losses_suit_each_output():
    model = heads(("kind", KERNEL, "softmax"), ("size", KERNEL, "linear"))
    data = {"x": X, "kind": np.arange(30) % 3, "size": X @ KERNEL}
    with pytest.raises(InputError, match="loss='categorical_crossentropy,mse'"):
        hesscli.exact(model, data=data)
    setting = hesscli.info(model, data=data, loss="categorical_crossentropy,mse").setting
    assert [loss.name for loss in setting.losses] == ["categorical_crossentropy", "mse"]
