"""Quirks of the containers and configs that old or unusual writers leave, and what is refused."""

import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest

import hesscli
from hesscli import InputError
from hesscli.loaders.model import NoArchitectureError, read_model
from hesscli.network.records import Penalty
from tests.loaders.handmade import (
    BIAS,
    KERNEL,
    dense,
    entry,
    functional,
    keras_hdf5,
    keras_members,
    sequential,
    walked_weights,
    zip_file,
)

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(5, 2)), RNG.uniform(size=(5, 3))
LOGITS = X @ KERNEL + BIAS
STACK = sequential(dense())
L2 = {"class_name": "L2", "config": {"l2": 0.5}}


def loss_of(path, x=X, y=Y, **options):
    return hesscli.info(path, data=(x, y), **options).setting.loss


def assert_reads_the_stack(path, **options):
    assert loss_of(path, loss="mse", **options) == pytest.approx(np.mean((LOGITS - Y) ** 2))


def json_file(path, value, encoding="utf-8"):
    path.write_text(json.dumps(value), encoding)
    return path


def test_the_container_is_known_by_its_bytes(tmp_path):
    assert_reads_the_stack(keras_hdf5(tmp_path / "model.keras", STACK))
    assert_reads_the_stack(zip_file(tmp_path / "model.h5", keras_members(STACK), zipfile.ZIP_DEFLATED))


def test_an_unzipped_model_and_its_folder_zipped_again(tmp_path):
    shutil.unpack_archive(zip_file(tmp_path / "model.zip", keras_members(STACK)), tmp_path / "model")
    assert_reads_the_stack(tmp_path / "model")
    assert_reads_the_stack(shutil.make_archive(tmp_path / "again", "zip", tmp_path, "model"))


@pytest.mark.parametrize("group", ["layers\\dense", "_layer_checkpoint_dependencies/dense"])
def test_the_group_names_of_keras_2_archives(tmp_path, group):
    arrays = {f"{group}/vars/0": KERNEL, f"{group}/vars/1": BIAS, "optimizer/vars/0": np.nan}
    assert_reads_the_stack(zip_file(tmp_path / "m.keras", keras_members(STACK, arrays, "2.14.0")))


def test_sharded_weights(tmp_path):
    for index, array in enumerate((KERNEL, BIAS)):
        (tmp_path / f"m_{index}.weights.h5").write_bytes(
            walked_weights({f"layers/dense/vars/{index}": array})
        )
    index = json_file(
        tmp_path / "m.weights.json",
        {"weight_map": {"/layers/dense/vars": ["m_0.weights.h5", "m_1.weights.h5"]}},
    )
    assert_reads_the_stack(index, architecture=json_file(tmp_path / "a.json", STACK))
    with pytest.raises(InputError, match="not a file beside the index"):
        read_model(json_file(index, {"weight_map": {"a": "../m_0.weights.h5"}}))


def test_bfloat16_weights(tmp_path):
    with h5py.File(tmp_path / "m.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.full((2, 3), 0xBFC0, "<u2").view("V2")
    model = read_model(
        tmp_path / "m.weights.h5", json_file(tmp_path / "a.json", sequential(dense(use_bias=False)))
    )
    assert np.array_equal(model.layers[0].weights["kernel"], np.full((2, 3), -1.5))


@pytest.mark.parametrize(
    ("architecture", "encoding"),
    [
        (STACK, "utf-8-sig"),
        (STACK, "utf-16"),
        (json.dumps(STACK), "utf-8"),
        (STACK["config"], "utf-8"),
        (sequential(dense("renamed")), "utf-8"),
        ({"class_name": "Sequential", "config": [dense(batch_input_shape=[32, 2])]}, "utf-8"),
        ({"class_name": "Sequential", "config": [dense()]}, "utf-8"),
        (functional((dense(), [[["x", 0, 0]]]), outputs=["dense", 0, 0]), "utf-8"),
    ],
)
def test_weights_with_each_form_of_architecture(tmp_path, architecture, encoding):
    weights = keras_hdf5(tmp_path / "weights.h5", None)
    assert_reads_the_stack(weights, architecture=json_file(tmp_path / "a.json", architecture, encoding))


@pytest.mark.parametrize("container", ["hdf5", "zip", "folder"])
def test_a_whole_model_lends_its_architecture_and_loss_to_a_checkpoint(tmp_path, container):
    whole, checkpoint = tmp_path / "whole", tmp_path / "epoch-3.weights.h5"
    checkpoint.write_bytes(
        walked_weights({"layers/dense/vars/0": 2 * KERNEL, "layers/dense/vars/1": 2 * BIAS})
    )
    members = keras_members(STACK | {"compile_config": {"loss": "mae"}})
    if container == "hdf5":
        keras_hdf5(whole, STACK, loss="mae")
    elif container == "zip":
        zip_file(whole, members)
    else:
        shutil.unpack_archive(zip_file(tmp_path / "m.zip", members), whole)
    assert loss_of(checkpoint, architecture=whole) == pytest.approx(np.mean(np.abs(2 * LOGITS - Y)))
    with pytest.raises(InputError, match="holds no Keras architecture"):
        read_model(whole, checkpoint)


@pytest.mark.parametrize(
    "storage",
    [
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "szip", "compression_opts": ("nn", 2)},
        {"compression": "lzf"},
        {"compression": h5py.h5z.FILTER_NBIT, "allow_unknown_filter": True},
        {"scaleoffset": 12},
    ],
)
def test_the_filters_built_into_hdf5_are_read(tmp_path, storage):
    with h5py.File(keras_hdf5(tmp_path / "m.h5", STACK, loss="mse"), "r+") as file:
        del file["model_weights/dense/kernel:0"]
        kernel = file.create_dataset("model_weights/dense/kernel:0", data=KERNEL, chunks=True, **storage)
        assert kernel.id.get_create_plist().get_nfilters()
    assert loss_of(tmp_path / "m.h5") == pytest.approx(np.mean((LOGITS - Y) ** 2))


def test_weights_alone_ask_for_the_architecture(tmp_path):
    (tmp_path / "m.weights.h5").write_bytes(walked_weights())
    for path in (keras_hdf5(tmp_path / "weights.h5", None), tmp_path / "m.weights.h5"):
        with pytest.raises(NoArchitectureError, match="`architecture=") as refusal:
            read_model(path)
        assert refusal.value.keras_weights


def test_an_architecture_replaces_a_stored_one_and_keeps_its_loss(tmp_path):
    path = keras_hdf5(tmp_path / "m.h5", sequential(entry("Lambda", "halve"), dense()), loss="mae")
    mended = json_file(tmp_path / "a.json", sequential(entry("Rescaling", "halve", scale=0.5), dense()))
    assert loss_of(path, 2 * X, architecture=mended) == pytest.approx(np.mean(np.abs(LOGITS - Y)))


def test_name_lists_that_were_split(tmp_path):
    weights = {"x": {}, "dense": {"scope//kernel:0": KERNEL, "dense_b": BIAS}}
    with h5py.File(keras_hdf5(tmp_path / "m.h5", STACK, weights), "r+") as file:
        for group, name in (
            (file["model_weights"], "layer_names"),
            (file["model_weights/dense"], "weight_names"),
        ):
            group.attrs.update({f"{name}{index}": [item] for index, item in enumerate(group.attrs.pop(name))})
    assert_reads_the_stack(tmp_path / "m.h5")


def test_names_overrule_an_order_that_freezing_has_changed(tmp_path):
    nested = sequential(
        sequential(dense("a", use_bias=False), dense("b", use_bias=False), shape=(3,)), shape=(3,)
    )
    weights = {"stack": {"b/kernel:0": np.eye(3), "a/kernel:0": 2 * np.eye(3)}}
    model = read_model(keras_hdf5(tmp_path / "m.h5", nested, weights))
    assert [layer.weights["kernel"][0, 0] for layer in model.layers] == [2, 1]


@pytest.mark.parametrize(("version", "slope"), [("2.2.4", 0.2), ("2.21.0", 0.2), ("3.0.5", 1 / 6)])
def test_hard_sigmoid_follows_the_writer(tmp_path, version, slope):
    path = keras_hdf5(
        tmp_path / "m.h5", sequential(dense(activation="hard_sigmoid")), version=version, loss="mse"
    )
    assert loss_of(path) == pytest.approx(np.mean((np.clip(slope * LOGITS + 0.5, 0, 1) - Y) ** 2))


@pytest.mark.parametrize(
    ("version", "reduction", "penalised_when_frozen"),
    [("2.2.4", "sum", True), ("2.2.4-tf", "mean", True), ("3.13.2", "sum", False), ("3.14.0", "mean", False)],
)
def test_penalties_follow_the_writer(tmp_path, version, reduction, penalised_when_frozen):
    config = sequential(dense(trainable=False, kernel_regularizer=L2, activity_regularizer=L2))
    [layer] = read_model(keras_hdf5(tmp_path / "m.h5", config, version=version)).layers
    assert (layer.activity_penalty, layer.activity_reduction) == (Penalty(0, 0.5), reduction)
    assert layer.penalties == ({"kernel": Penalty(0, 0.5)} if penalised_when_frozen else {})


def test_an_unrecorded_version_is_asked_for_only_where_it_matters(tmp_path):
    def read(layer, **extra):
        config = sequential(layer) | extra
        config["config"]["layers"][0]["config"] = {"name": "x", "batch_shape": [None, 2], "optional": False}
        return read_model(
            keras_hdf5(tmp_path / "w.h5", None, version=None), json_file(tmp_path / "a.json", config)
        )

    assert read(dense()).origin.startswith("Keras 3,")
    assert read(dense(activity_regularizer=L2), keras_version="3.13.2").layers[0].activity_reduction == "sum"
    with pytest.raises(InputError, match=r'activity penalty differently.*"keras_version"'):
        read(dense(activity_regularizer=L2))


@pytest.mark.parametrize(
    ("version", "backend", "as_sigmoids"),
    [("2.2.4", "tensorflow", False), ("2.15.0", "tensorflow", True), ("3.9.0", "jax", False)],
)
def test_binary_cross_entropy_on_a_softmax_follows_the_writer(tmp_path, version, backend, as_sigmoids):
    config = sequential(dense(activation="softmax"))
    path = keras_hdf5(tmp_path / "m.h5", config, None, version, backend, loss="binary_crossentropy")
    p = np.exp(LOGITS) / (1 + np.exp(LOGITS) if as_sigmoids else np.exp(LOGITS).sum(1, keepdims=True))
    assert loss_of(path) == pytest.approx(-np.mean(Y * np.log(p) + (1 - Y) * np.log(1 - p)))


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("MSE", "mse"),
        (["mean_absolute_error"], "mae"),
        ({"dense": "kld"}, "kl_divergence"),
        ({"module": "builtins", "class_name": "function", "config": "log_cosh"}, "log_cosh"),
        ("crossentropy", "categorical_crossentropy"),
    ],
)
def test_spellings_of_a_stored_loss(tmp_path, stored, name):
    assert read_model(keras_hdf5(tmp_path / "m.h5", STACK, loss=stored)).outputs[0].loss.name == name


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ("contrastive_loss", "'contrastive_loss'"),
        ("sse", "custom function"),
        ("huber_loss", "custom function"),
        ({"module": None, "class_name": "Huber", "config": {}}, "custom class"),
        ({"class_name": "MeanSquaredError", "config": {"reduction": "none"}}, "reduction 'none'"),
        ({"class_name": "CategoricalCrossentropy", "config": {"axis": 0}}, "option 'axis'"),
        ({"class_name": "SparseCategoricalCrossentropy", "config": {"ignore_class": 0.5}}, "whole number"),
        ("gaussian_nll", "custom function"),
        ("binary_focal_crossentropy", "not one of Keras 2.2.4"),
        ({"module": "mine", "class_name": "function", "config": "mse"}, r"custom function 'mse'\)"),
        ({"elsewhere": "mse"}, "does not pair up"),
        (["mse", "mse"], "does not pair up"),
    ],
)
def test_an_unusable_loss_is_refused_only_until_another_is_named(tmp_path, stored, message):
    path = keras_hdf5(tmp_path / "m.h5", STACK, version="2.2.4", loss=stored)
    with pytest.raises(InputError, match=message):
        hesscli.exact(path, data=(X, Y))
    assert_reads_the_stack(path)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnn_arrays_are_laid_out_again(tmp_path, kind, gates):
    kernel, recurrent, biases = (RNG.normal(size=(rows, gates * 3)) for rows in (2, 3, 2))

    def as_cudnn(matrix):  # each gate's matrix transposed in memory, under its old shape
        return np.hstack([gate.T.reshape(gate.shape) for gate in np.hsplit(matrix, gates)])

    stored = {"rnn": {"kernel": as_cudnn(kernel), "recurrent": as_cudnn(recurrent), "bias": biases.ravel()}}
    config = sequential(entry(f"CuDNN{kind}", "rnn", units=3), shape=(4, 2))
    path = keras_hdf5(tmp_path / "m.h5", config, stored, "2.2.4")
    [layer] = hesscli.load(path).model.layers
    assert (layer.kind, layer.options["recurrent_activation"]) == (kind, "sigmoid")
    expected = kernel, recurrent, biases.sum(0) if kind == "LSTM" else biases
    assert all(map(np.array_equal, layer.weights.values(), expected))


def test_theano_kernels_convolve(tmp_path):
    taps, x = np.array([1.0, 2.0, 4.0]), RNG.normal(size=(1, 6, 1))

    def saved(**options):
        layer = entry("Conv1D", "conv", use_bias=False, **{"strides": [1], **options})
        weights = {"conv": {"kernel": taps.reshape(3, 1, 1)}}
        return keras_hdf5(
            tmp_path / "m.h5", sequential(layer, shape=(6, 1)), weights, "2.1.0", "theano", loss="mse"
        )

    convolved = np.convolve(x.ravel(), taps, "same").reshape(x.shape)
    assert loss_of(saved(padding="same"), x, convolved) == pytest.approx(0, abs=1e-25)
    with pytest.raises(InputError, match="Theano"):
        read_model(saved(padding="same", strides=[2]))


def test_operations_recorded_as_graph_nodes(tmp_path):
    def operation(op, source, constants, **attributes):
        config = {"node_def": {"op": op, "attr": attributes}, "constants": constants}
        return entry("TensorFlowOpLayer", op, **config), [[[name, 0, 0, {}] for name in source]]

    config = functional(
        (dense(), [[["x", 0, 0, {}]]]),
        operation("Sub", ["dense"], {"0": 2.0}),
        operation("Mean", ["Sub"], {"1": [1]}, keep_dims={"b": True}),
        operation("ConcatV2", ["x", "Mean"], {"2": -1}),
        outputs=[["ConcatV2", 0, 0]],
    )
    output = np.column_stack([X, (2 - LOGITS).mean(1)])
    path = keras_hdf5(tmp_path / "m.h5", config, version="2.2.4-tf", loss="mse")
    assert loss_of(path) == pytest.approx(np.mean((output - Y) ** 2))


def test_bilinear_upsampling_from_an_unknown_tensorflow_1_is_refused(tmp_path):
    early = dense(kernel_initializer={"class_name": "GlorotUniform", "config": {"dtype": "float32"}})
    config = sequential(entry("UpSampling2D", "up", interpolation="bilinear"), early, shape=(2, 2, 2))
    with pytest.raises(InputError, match=r"'up' interpolates bilinearly.*TensorFlow 1"):
        read_model(keras_hdf5(tmp_path / "m.h5", config, version="2.2.4-tf"))


def nested(depth):
    return sequential(nested(depth - 1) if depth else dense())


def doubling(depth):
    inner = doubling(depth - 1) if depth else entry("ReLU", "graph")
    return functional((inner, [[["x", 0, 0]], [["graph", 0, 0]]]), outputs=[["graph", 1, 0]])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            sequential(entry("Lambda", "f", function=["4wEAAAA=", None, None]), dense()),
            "'f' is a Lambda.*from_keras",
        ),
        (sequential(entry("Capsule", "caps"), dense()), "'caps' is of the class 'Capsule'"),
        (sequential(dense() | {"module": None, "registered_name": "Dense"}), "the custom class 'Dense'"),
        (sequential(dense() | {"module": "keras_cv.layers"}), "the custom class 'Dense'"),
        (sequential(entry("Attention", "mine"), dense()), "a custom class named 'Attention'"),
        ({"class_name": "ResNet", "config": {}}, "subclassed model"),
        (sequential(dense(activation="my_swish")), "my_swish"),
        (sequential(dense(activation={"class_name": "__lambda__", "config": {}})), "a Python lambda"),
        (
            sequential(dense(activation={"module": "mine", "class_name": "function", "config": "relu"})),
            "custom function",
        ),
        (sequential(dense(activation=entry("PReLU", "p"))), "PReLU with weights"),
        (sequential(dense(temperature=2)), "option 'temperature'"),
        (sequential(dense(lora_rank=4)), "LoRA"),
        (sequential(dense(dtype={"class_name": "QuantizedDTypePolicy", "config": {}})), "quantised"),
        (sequential(dense(dtype="int8_from_float32")), "quantised"),
        (sequential(dense(kernel_regularizer={"class_name": "Orthogonal", "config": {}})), "'Orthogonal'"),
        (sequential(entry("RNN", "dense", cell=entry("StackedRNNCells", "cells"))), "'StackedRNNCells' cell"),
        (sequential(entry("TimeDistributed", "dense", layer=dense(), activity_regularizer=L2)), "wrapper"),
        (
            functional((entry("TFOpLambda", "op", function="signal.fft"), []), outputs=["op", 0, 0]),
            "tf.signal.fft",
        ),
        (sequential(dense(units=4)), r"kernel has shape \(2, 3\)"),
        (sequential(dense(), shape=(5,)), "layer 'dense'.*5"),
        (sequential(dense(use_bias=False)), "needs 1 weight arrays, but 2"),
        (sequential(dense(), dense("more")), "2 layers with weights, but the file has 1"),
        (functional((dense(), [[["dense", 0, 0]]]), outputs=["dense", 0, 0]), "cycle: 'dense' -> 'dense'"),
        (functional((dense(), [[["ghost", 0, 0]]]), outputs=["dense", 0, 0]), "reads 'ghost'"),
        (sequential(dense(), shape=(2**20, 2**20, 2)), "values in one sample"),
        (sequential(*[entry("ReLU", "same")] * 10_001), "more than 10,000 layers"),
        (nested(21), "more than 20 models"),
        (sequential(dense(), doubling(18)), "more than 10,000 calls"),
    ],
)
def test_refusals_name_their_cause(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        hesscli.load(keras_hdf5(tmp_path / "m.h5", config))


def test_versions_other_than_2_and_3_are_refused(tmp_path):
    unmarked = keras_hdf5(tmp_path / "w.h5", None, {"dense": {"dense_W": KERNEL, "dense_b": BIAS}}, None)
    for path in (keras_hdf5(tmp_path / "old.h5", STACK, version="1.2.2"), unmarked):
        with pytest.raises(InputError, match=r"Keras 1.*load_weights"):
            read_model(path)
    with pytest.raises(InputError, match=r"Keras 4\.0\.0"):
        read_model(keras_hdf5(tmp_path / "new.h5", STACK, version="4.0.0"))


@pytest.mark.parametrize("extra", ["layers/dense_1/vars/0", "vars/0"])
def test_no_stored_weight_is_left_out_in_silence(tmp_path, extra):
    arrays = {"layers/dense/vars/0": KERNEL, "layers/dense/vars/1": BIAS, extra: BIAS}
    with pytest.raises(InputError, match=f"hold '{extra}'"):
        read_model(zip_file(tmp_path / "m.keras", keras_members(STACK, arrays)))


@pytest.mark.parametrize(("version", "refused"), [("3.4.1", False), ("3.6.0", True), ("3.7.0", False)])
def test_losses_that_keras_itself_mispaired_are_refused(tmp_path, version, refused):
    calls = (dense(), [[["x", 0, 0]]]), (entry("ReLU", "after"), [[["dense", 0, 0]]])
    config = functional(*calls, outputs=[["dense", 0, 0], ["after", 0, 0]])
    path = keras_hdf5(tmp_path / "m.h5", config, version=version, loss={"dense": "mse", "after": "mae"})
    model = read_model(path)
    assert ("alphabetical" in (model.loss_refusal or "")) == refused
    assert refused or [output.loss.name for output in model.outputs] == ["mse", "mae"]


def test_weights_of_the_model_itself_and_arrays_listed_twice_are_refused(tmp_path):
    with h5py.File(keras_hdf5(tmp_path / "own.h5", STACK), "r+") as file:
        file["model_weights/top_level_model_weights/scale:0"] = 2.0
    with h5py.File(keras_hdf5(tmp_path / "twice.h5", STACK), "r+") as file:
        file["model_weights/dense"].attrs["weight_names"] = ["kernel:0", "/kernel:0"]
    for name, message in (("own.h5", "weights of its own"), ("twice.h5", "listed twice")):
        with pytest.raises(InputError, match=message):
            read_model(tmp_path / name)


@pytest.mark.parametrize("is_trained", [True, False])
def test_the_optimisers_slots_show_whether_attention_was_really_frozen(tmp_path, is_trained):
    attention = entry("MultiHeadAttention", "mha", num_heads=1, key_dim=2, use_bias=False, trainable=False)
    nodes = [[["x", 0, 0, {"value": ["x", 0, 0]}]]], [[["mha", 0, 0, {}]]]
    config = functional(
        *zip((attention, dense()), nodes, strict=True), outputs=[["dense", 0, 0]], shape=(3, 2)
    )
    shapes = {"query": (2, 1, 2), "key": (2, 1, 2), "value": (2, 1, 2), "output": (1, 2, 2)}
    own = {f"layers/multi_head_attention/{part}_dense/vars/0": np.ones(shapes[part]) for part in shapes}
    others = {"layers/dense/vars/0": KERNEL, "layers/dense/vars/1": BIAS}
    trained = [*(own.values() if is_trained else ()), KERNEL, BIAS]
    state = {
        f"optimizer/vars/{index}": x for index, x in enumerate([np.int64(9), np.float32(1), *trained * 2])
    }
    model = read_model(zip_file(tmp_path / "m.keras", keras_members(config, own | others | state)))
    assert [layer.trainable for layer in model.layers] == [is_trained, True]


def test_a_sequential_hands_on_every_output_of_a_layer(tmp_path):
    cell = entry("SimpleRNN", "cell", units=3, use_bias=False, return_state=True)
    arrays = {"layers/simple_rnn/cell/vars/0": KERNEL, "layers/simple_rnn/cell/vars/1": np.eye(3)}
    members = keras_members(sequential(cell, entry("Add", "add"), shape=(1, 2)), arrays)
    data = np.ones((1, 1, 2)), 2 * np.tanh(KERNEL.sum(0, keepdims=True))
    problem = hesscli.load(zip_file(tmp_path / "added.keras", members), data=data, loss="mse")
    assert hesscli.info(problem).to_dict()["loss"] == pytest.approx(0, abs=1e-30)
    members = keras_members(sequential(cell, shape=(1, 2)), arrays)
    assert len(read_model(zip_file(tmp_path / "both.keras", members)).outputs) == 2
