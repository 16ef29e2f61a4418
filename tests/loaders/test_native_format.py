import json

import h5py
import numpy as np
import pytest

import hesscli
from hesscli import InputError
from hesscli.loaders.model import read_model
from tests.loaders.handmade import BIAS, KERNEL, native_file
from tests.loaders.saved_by_keras import FIXTURES, unpack

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(5, 2)), RNG.normal(size=(5, 3))
FIRST = {"kernel": KERNEL, "bias": BIAS, "activation": "tanh"}
HIDDEN = np.tanh(X @ KERNEL + BIAS)


def loss_of(path, **options):
    return hesscli.info(path, **options).setting.loss


def test_the_smallest_form_with_its_layers_in_numerical_order(tmp_path):
    layers = [(RNG.normal(size=(2, 2)), RNG.normal(size=2), "tanh") for _ in range(12)]
    with h5py.File(tmp_path / "model.h5", "w") as f:
        f.attrs["hesscli_format"] = 1
        f.attrs["loss"] = "mse"
        for i, (kernel, bias, activation) in enumerate(layers):
            group = f.create_group(f"layers/{i}")
            group["kernel"], group["bias"] = kernel, bias
            group.attrs["activation"] = activation
        f["data/x"], f["data/y"] = X, -X
    output = X
    for kernel, bias, _ in layers:
        output = np.tanh(output @ kernel + bias)
    result = hesscli.info(tmp_path / "model.h5")
    assert result.setting.loss == pytest.approx(np.mean((output + X) ** 2))
    assert [layer.name for layer in result.layers][:3] == ["dense", "dense_1", "dense_2"]


def test_bias_is_optional_and_text_may_be_bytes(tmp_path):
    layer = {"kernel": KERNEL, "activation": np.bytes_("tanh"), "note": "no bias"}
    path = native_file(tmp_path / "m.h5", layer, data={"x": X, "y": Y}, loss=np.bytes_("sse"), author="me")
    assert loss_of(path) == pytest.approx(np.sum((np.tanh(X @ KERNEL) - Y) ** 2) / 2)


def test_a_graph_with_a_shared_layer_and_penalties(tmp_path):
    square = RNG.normal(size=(3, 3))
    path = native_file(
        tmp_path / "m.h5",
        FIRST | {"name": "first", "trainable": False},
        {"name": "tied", "kernel": square, "kernel_l2": 0.5, "activity_l1": 0.25},
        {"name": "again", "shares": "tied"},
        {"kind": "Subtract", "inputs": ["again", "first"]},
        data={"x": X, "y": Y},
        loss="huber",
        delta=100.0,
        reduction="sum",
    )
    once = HIDDEN @ square
    errors = np.sum(np.mean((once @ square - HIDDEN - Y) ** 2 / 2, axis=1))
    activity = (np.abs(once).sum() + np.abs(once @ square).sum()) / len(X)
    result = hesscli.info(path)
    assert result.setting.loss == pytest.approx(errors + 0.5 * np.sum(square**2) + 0.25 * activity)
    assert result.setting.weights == 9


def test_several_inputs_and_outputs(tmp_path):
    scaled = {"kind": "ops.Multiply", "name": "scaled", "arguments": json.dumps([{"tensor": "b"}, 2.0])}
    data = {"a": X, "b": Y, "first": Y, "twice": Y}
    path = native_file(tmp_path / "m.h5", FIRST | {"name": "first"}, scaled, data=data, loss="mse")
    with h5py.File(path, "r+") as file:
        file.create_group("inputs/0").attrs.update(name="a", shape=[2])
        file.create_group("inputs/1").attrs.update(name="b", shape=[3])
        file.create_group("outputs/0").attrs.update(name="first")
        file.create_group("outputs/1").attrs.update(name="twice", source="scaled", loss="mae", loss_weight=3)
    assert loss_of(path) == pytest.approx(np.mean((HIDDEN - Y) ** 2) + 3 * np.mean(np.abs(Y)))


@pytest.mark.parametrize("attributes", [{}, {"input_shape": [-1, 2]}])
def test_a_convolution_takes_its_input_shape_from_an_attribute_or_the_data(tmp_path, attributes):
    x = RNG.normal(size=(5, 4, 2))
    layers = {"kind": "Conv1D", "kernel": KERNEL[None], "strides": 2}, {"kind": "GlobalAveragePooling1D"}
    path = native_file(tmp_path / "m.h5", *layers, data={"x": x, "y": Y}, loss="mse", **attributes)
    assert loss_of(path) == pytest.approx(np.mean(((x[:, ::2] @ KERNEL).mean(1) - Y) ** 2))


def test_a_loss_that_is_not_known_can_be_replaced(tmp_path):
    path = native_file(tmp_path / "m.h5", FIRST, data={"x": X, "y": Y}, loss="focal")
    assert "'focal'" in read_model(path).loss_refusal
    assert loss_of(path, loss="mse") == pytest.approx(np.mean((HIDDEN - Y) ** 2))


@pytest.mark.parametrize(
    ("layers", "attributes", "message"),
    [
        ([FIRST], {"hesscli_format": 3}, "format 3.*upgrade"),
        ([FIRST], {"hesscli_format": "one"}, "hesscli_format should be"),
        ([FIRST], {"dropout_rate": 0.1}, "attribute 'dropout_rate'"),
        ([FIRST], {"label_smoothing": 0.1}, "label_smoothing but no loss"),
        ([FIRST], {"loss": "huber", "delta": -1}, "delta and epsilon must be positive"),
        ([], {}, "no layers"),
        ([FIRST | {"activaton": "relu"}], {}, "option 'activaton'"),
        ([FIRST | {"gamma_l2": 0.1}], {}, "option 'gamma_l2'"),
        ([FIRST | {"scale": BIAS}], {}, "the file has: .*scale"),
        ([FIRST | {"units": 4}], {}, r"kernel has shape \(2, 3\)"),
        ([FIRST | {"trainable": "False"}], {}, "true or false"),
        ([{"W": KERNEL}], {}, "needs a `kernel`"),
        ([FIRST, {"kind": "Teleport"}], {}, "'Teleport'"),
        ([FIRST, FIRST], {}, "layer 'dense_1'"),
        ([FIRST | {"bias": np.array([0, np.nan, 0])}], {}, r"dense/bias\[1\] is NaN"),
        ([FIRST | {"kernel": KERNEL + np.inf}], {}, r"dense/kernel\[0,0\] is infinite"),
        ([FIRST | {"kernel": KERNEL * 1j}], {}, "complex128, not real"),
        ([FIRST | {"name": "a", "inputs": "b"}, {"kind": "ReLU", "name": "b"}], {}, "cycle: '[ab]' -> "),
        ([FIRST | {"inputs": "nowhere"}], {}, "reads 'nowhere'"),
        ([FIRST | {"name": "a"}, {"kind": "ReLU", "name": "a"}], {}, "two layers are named 'a'"),
        ([FIRST, {"shares": "nobody"}], {}, "shares the weights of 'nobody'"),
        ([FIRST, {"shares": "dense", "activation": "relu"}], {}, "cannot set 'activation'"),
        ([FIRST, {"shares": "dense", "kernel": KERNEL}], {}, "cannot set 'kernel'"),
        ([{"kind": "ReLU"}], {}, "set the attribute input_shape"),
    ],
)
def test_refusals_name_their_cause(tmp_path, layers, attributes, message):
    with pytest.raises(InputError, match=message):
        hesscli.load(native_file(tmp_path / "m.h5", *layers, **attributes))


def test_files_written_in_format_1_still_open(tmp_path):
    """Never write this fixture again: it stands for the files that users already have."""
    paths = unpack(FIXTURES / "native-format-1.zip", tmp_path)
    assert len(paths) == 15
    for path in paths:
        problem = hesscli.load(path)
        with h5py.File(path) as file:
            assert np.array_equal(problem.network.weights, file["expected/weights"]), path.name
            assert loss_of(problem) == pytest.approx(file["expected/loss"][()], rel=1e-12), path.name


def test_the_habits_of_files_written_by_hand(tmp_path):
    layers = (
        {"kernel": KERNEL, "bias": BIAS[None], "activation": "Tanh"},
        {"kernel": np.eye(3), "activation": "none"},
    )
    path = native_file(
        tmp_path / "m.h5", *layers, data={"x": X, "y": Y}, loss="mse", name="mine", seed=3, epochs=9
    )
    assert loss_of(path) == pytest.approx(np.mean((HIDDEN - Y) ** 2))
