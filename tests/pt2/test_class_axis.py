"""Which axis of an output holds the classes, and which node their logits."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax

import hesscli
from hesscli.engine.evaluation import predict
from hesscli.errors import InputError
from tests.pt2.fixtures import arrays_of, inputs_of, model, problem

SPARSE = "sparse_categorical_crossentropy"


def rows_and_output(name, index=0):
    """The rows, and an output in torch's own order, which test_against_torch.py holds to torch."""
    loaded = problem(name)
    return inputs_of(arrays_of(name)), predict(loaded.network, loaded.data.inputs)[index]


def labels_and_loss(logits, axis):
    labels = np.random.default_rng(0).integers(logits.shape[axis], size=np.delete(logits.shape, axis))
    return labels, -np.take_along_axis(log_softmax(logits, axis), np.expand_dims(labels, axis), axis).mean()


def loss_of(loaded):
    return hesscli.info(loaded).setting.loss


@pytest.mark.parametrize("loss", [SPARSE, "CrossEntropyLoss"])
@pytest.mark.parametrize("dense", [False, True])
def test_a_convolutions_channels_are_the_classes_even_where_all_sizes_are_equal(loss, dense, tmp_path):
    rows, logits = rows_and_output("segmentation")
    assert logits.shape[1:] == (3, 3, 3)
    labels, expected = labels_and_loss(logits, 1)
    y = np.moveaxis(np.eye(3)[labels], -1, 1) if dense else labels
    loaded = hesscli.load(model("segmentation"), data=rows | {"y": y}, loss=loss)
    hesscli.pack(loaded, output=tmp_path / "packed.h5")
    for each in (loaded, hesscli.load(loaded, layers="2"), tmp_path / "packed.h5"):
        assert loss_of(each) == pytest.approx(expected, 1e-13)
    assert "The 3 classes of output are on its axis 1, as in torch." in hesscli.info(loaded).setting.notes


@pytest.mark.parametrize("loss", [SPARSE, "CrossEntropyLoss"])
@pytest.mark.parametrize("axis", [1, 2])
def test_the_labels_decide_where_the_graph_does_not(loss, axis, tmp_path):
    rows, logits = rows_and_output("probabilities", 2)
    labels, expected = labels_and_loss(logits, axis)
    loaded = hesscli.load(model("probabilities"), data=rows | {"y": labels}, loss=loss, outputs="output_2")
    hesscli.pack(loaded, output=tmp_path / "packed.h5")
    for each in (loaded, hesscli.load(loaded, layers="first"), tmp_path / "packed.h5"):
        assert loss_of(each) == pytest.approx(expected, 1e-13)


@pytest.mark.parametrize("loss", [SPARSE, "CrossEntropyLoss"])
def test_a_language_models_classes_are_last_even_where_it_has_as_many_steps(loss):
    rows = {name: np.tile(x, 2)[:, :9] for name, x in inputs_of(arrays_of("LlamaForCausalLM")).items()}
    loaded = hesscli.load(model("LlamaForCausalLM"), data=rows | {"y": rows["input_ids"]}, loss=loss)
    assert (loaded.network.outputs[0].shape, loaded.network.outputs[0].class_axis) == ((9, 9), -1)


@pytest.mark.parametrize("index", range(3))
def test_equal_sizes_are_told_apart_by_a_last_layer_by_the_losss_name_or_by_the_user(index, tmp_path):
    rows, logits = rows_and_output("square_outputs", index)

    def loaded(axis, **options):
        data = rows | {"y": labels_and_loss(logits, axis)[0]}
        return hesscli.load(model("square_outputs"), data=data, outputs=f"output_{index}", **options)

    assert loss_of(loaded(2, loss=SPARSE)) == pytest.approx(labels_and_loss(logits, 2)[1], 1e-13)
    if index == 0:
        assert loss_of(loaded(2, loss="CrossEntropyLoss")) == pytest.approx(labels_and_loss(logits, 2)[1])
    else:
        with pytest.raises(InputError, match="either axis could hold the classes; add `class_axis="):
            loaded(2, loss="CrossEntropyLoss")
    for axis, word in ((1, "first"), (2, "last")):
        hesscli.pack(
            told := loaded(axis, loss="CrossEntropyLoss", class_axis=word), output=tmp_path / f"{word}.h5"
        )
        for each in (told, tmp_path / f"{word}.h5"):
            assert loss_of(each) == pytest.approx(labels_and_loss(logits, axis)[1], 1e-13)


def test_a_last_layer_along_axis_1_does_not_overrule_keras_name_for_the_loss():
    rows, logits = rows_and_output("square_outputs", 3)
    labels, expected = labels_and_loss(logits, 1)
    options = {"data": rows | {"y": labels}, "outputs": "output_3"}
    assert loss_of(
        hesscli.load(model("square_outputs"), loss="CrossEntropyLoss", **options)
    ) == pytest.approx(expected)
    with pytest.raises(InputError, match="either axis could hold the classes"):
        hesscli.load(model("square_outputs"), loss=SPARSE, **options)


def test_labels_that_contradict_the_named_axis_are_refused():
    rows, logits = rows_and_output("probabilities", 2)
    data = rows | {"y": labels_and_loss(logits, 2)[0]}
    with pytest.raises(InputError, match="have the shape for `class_axis='last"):
        hesscli.load(model("probabilities"), data=data, loss=SPARSE, outputs="output_2", class_axis="first")


def test_labels_that_fit_neither_axis_are_told_torchs_shapes():
    rows, _ = rows_and_output("segmentation")
    with pytest.raises(InputError, match=r"needs \(rows, 3, 3, 3\), or \(rows, 3, 3\) of labels"):
        hesscli.load(model("segmentation"), data=rows | {"y": np.zeros((5, 4))}, loss=SPARSE)


def test_an_output_is_logits_unless_it_ends_in_a_softmax_or_a_sigmoid():
    def setting(index, y, loss):
        data = inputs_of(arrays_of("probabilities")) | {"y": y}
        return hesscli.info(model("probabilities"), data=data, loss=loss, outputs=f"output_{index}").setting

    softmax, sigmoid, _, tanh = (rows_and_output("probabilities", index)[1] for index in range(4))
    labels, expected = labels_and_loss(np.log(softmax), 1)
    cases = [
        (setting(0, labels, SPARSE), expected),
        (setting(1, np.ones(5), "binary_crossentropy"), -np.log(sigmoid).mean()),
        (setting(3, np.ones((5, 3)), "binary_crossentropy"), -np.log(expit(tanh)).mean()),
    ]
    for found, loss in cases:
        assert found.loss == pytest.approx(loss, 1e-13) and found.losses[0].from_logits
