"""Labels in every form, and targets that suit their loss."""

import numpy as np
import pytest

from hesscli.api.load import load
from hesscli.engine.exact import exact_hessian
from hesscli.network.records import LossSpec, dense_stack
from tests.small_models import BINARY, CATEGORICAL, labelled_rows, loss_of, refusal, stack

X, Y = labelled_rows()
NAMES = np.array(["ant", "bee", "cow"])


def hessian_of(model, **options):
    return exact_hessian(load(model, **options).objective())


@pytest.mark.parametrize(
    "loss", [CATEGORICAL, "sparse_categorical_crossentropy", "mse", "kl_divergence", BINARY]
)
def test_integer_one_hot_and_name_labels_agree(loss):
    expected = hessian_of(stack(), data=(X, np.eye(3)[Y]), loss=loss)
    for labels, classes in (
        (Y, None),
        (Y[:, None].astype(np.float32), None),
        (np.eye(3, dtype=bool)[Y], None),
        (NAMES[Y], None),
        (NAMES[Y].astype(object), None),
        (Y.astype(str), None),
        (NAMES[::-1][Y], "cow,bee,ant"),
        (Y + 1, "1,2,3"),
        (np.array([30, -1, 2.5])[Y], [30, -1, 2.5]),
        (Y, NAMES),
    ):
        np.testing.assert_array_equal(
            hessian_of(stack(), data=(X, labels), loss=loss, classes=classes), expected
        )


@pytest.mark.parametrize(("units", "final"), [(1, "sigmoid"), (1, "linear"), (2, "sigmoid"), (2, "softmax")])
def test_binary_labels_agree(units, final):
    model, y = stack((4, 5, units), final, BINARY), Y % 2
    expected = loss_of(model, data=(X, np.eye(2)[y][:, -units:]))
    for labels in (
        y,
        y.astype(bool),
        np.eye(2)[y],
        np.array(["no", "yes"])[y],
        np.array(["False", "True"])[y],
    ):
        assert loss_of(model, data=(X, labels)) == expected
    assert loss_of(model, data=(X, 2 * y - 1), classes="-1,1") == expected


@pytest.mark.parametrize("labels", [[0], [[1, 0]]])
def test_curvature_does_not_vanish_for_either_form_of_label(labels):
    model = dense_stack([(np.zeros((1, 2)), np.zeros(2), "softmax")], LossSpec(CATEGORICAL))
    np.testing.assert_allclose(
        hessian_of(model, data=([[1.0]], labels))[2:, 2:], [[0.25, -0.25], [-0.25, 0.25]]
    )


def test_sums_and_means():
    model, data = stack(final="linear", loss="mse"), (X[:7], X[:7, :3])
    mean = hessian_of(model, data=data)
    np.testing.assert_allclose(hessian_of(model, data=data, loss="sse"), 10.5 * mean, atol=1e-11)
    np.testing.assert_allclose(hessian_of(model, data=data, reduction="sum"), 7 * mean, atol=1e-11)
    np.testing.assert_allclose(
        hessian_of(model, data=data, loss="sse", reduction="mean"), 1.5 * mean, atol=1e-11
    )


def test_a_flat_target_is_not_broadcast_against_a_column():
    kernel = np.arange(4.0)[:, None]
    model, y = dense_stack([(kernel, None, "linear")], LossSpec("mse")), X[:, 0]
    for target in (y, y[:, None]):
        assert loss_of(model, data=(X, target)) == pytest.approx(np.mean((X @ kernel[:, 0] - y) ** 2))


@pytest.mark.parametrize("target", [X[:, 0], X[:, :1], Y % 2])
def test_one_value_is_not_spread_over_several_regression_outputs(target):
    assert "needs (rows, 3)" in refusal(stack(final="linear", loss="mse"), data=(X, target))


def test_the_mapping_of_names_is_reported_even_if_the_subsample_lacks_some():
    setting = load(stack(), data=(X, NAMES[::-1][Y]), rows=1).setting()
    assert setting.classes == {"dense_1": ("ant", "bee", "cow")}
    assert "Classes: 0 = ant, 1 = bee, 2 = cow." in setting.notes


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        (Y + 1, {}, "entry [2] of 'y' in the data holds 3, which is not a label from 0 to 2"),
        (Y + 1, {}, "`classes='1,2,3'`"),
        (Y - 0.5, {}, "holds -0.5, which is not a label"),
        (NAMES[Y % 2], {}, "2 class names ('ant', 'bee'), and the model has 3 classes; list them all"),
        ([*NAMES[Y][:-1], "Cow"], {}, "the rarest, 'Cow' at entry [29]"),
        (np.array(["ant", "bee", "NA"])[Y], {}, "holds 'NA', a missing value"),
        (np.array(["0", "1", "two"])[Y], {}, "holds 'two', among numbers"),
        (NAMES[Y], {"classes": "ant,bee"}, "`classes` names 2 classes, and output 'dense_1' has 3"),
        (NAMES[Y], {"classes": "ant,bee,dog"}, "holds 'cow', which is not among `classes`"),
        (NAMES[Y], {"classes": "ant,bee,bee"}, "twice"),
        (np.ones((30, 3)), {}, "do not sum to 1"),
        (X[:, :3], {"loss": BINARY}, "needs targets from 0 to 1"),
        (-X[:, :3], {"loss": "poisson"}, "not negative"),
    ],
)
def test_unsuitable_targets_are_refused(labels, options, words):
    assert words in refusal(stack(), data=(X, labels), **options)


def test_a_single_unit_has_no_categorical_loss():
    assert f"`loss='{BINARY}'`" in refusal(stack((4, 1), "sigmoid"), data=(X, Y % 2))


def test_msle_takes_negative_targets_as_keras_does_and_says_so():
    model, y = stack(loss="msle"), X[:, :3] - 4
    assert loss_of(model, data=(X, y)) == loss_of(model, data=(X, np.maximum(y, 0)))
    assert "negative" in load(model, data=(X, y)).setting().notes[0]


@pytest.mark.parametrize(("final", "loss"), [("softmax", BINARY), ("sigmoid", CATEGORICAL)])
def test_a_cross_entropy_that_depends_on_the_backend_is_pointed_out(final, loss):
    assert f"beneath the {final}" in load(stack(final=final, loss=loss), data=(X, Y)).setting().notes[0]
    assert not load(stack(), data=(X, Y)).setting().notes


def test_arrays_that_could_be_the_missing_targets_are_named():
    assert "Arrays not used: labels." in refusal(stack(), data={"x": X, "labels": Y})


def test_an_accuracy_at_chance_points_to_the_preparation():
    def notes(labels):
        problem = load(model, data=(np.eye(3), labels))
        return " ".join(problem.setting(problem.evaluation()).notes)

    model = dense_stack([(np.eye(3), None, "softmax")], LossSpec(CATEGORICAL))
    assert "no better than chance" in notes([0, 0, 0])
    assert not notes([0, 1, 1])
