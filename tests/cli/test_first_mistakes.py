"""The mistakes of a first run. Each gets its own cause, and the mend."""

import numpy as np
import pytest

from hesscli.api.load import load
from hesscli.cli.command import command_named
from tests.commands import run
from tests.small_models import BINARY, image_model, labelled_rows, loss_of, refusal, stack

X, Y = labelled_rows()
TORCH = "sample_models/iris.pt2"
KERAS = "sample_models/digits/digits.keras"


@pytest.mark.parametrize("command", ["spectrum", "stability"])
@pytest.mark.parametrize("name", ["rows.npz", "rows.csv"])
def test_data_without_its_option(tmp_path, command, name):
    np.savez(tmp_path / "rows.npz", x=X, y=Y)
    np.savetxt(tmp_path / "rows.csv", X, delimiter=",")
    result = run(command, KERAS, tmp_path / name, "--target", "y")
    assert result.exit_code == 2
    assert result.stderr.endswith(f"not a model; name the model first, and add --data {tmp_path / name}\n")


@pytest.mark.parametrize("path", [TORCH, KERAS])
def test_a_model_as_the_data(path):
    assert refusal(stack(), data=path) == f"{path} is a model, not data"


def test_source_code_as_the_model():
    assert "torch.export.save" in refusal("sample_models/make_torch.py")


def test_json_records_are_no_table(tmp_path):
    (path := tmp_path / "rows.json").write_text('[{"a": 1, "b": 2}, {"a": 3, "b": 4}]')
    assert "does not hold data as CSV" in refusal(stack(), data=path)


def test_unnamed_arrays(tmp_path):
    np.savez(path := tmp_path / "rows.npz", X, Y)
    assert refusal(stack(), data=path).endswith("`features='arr_0'` `target='arr_1'`")


def test_axes_in_another_order():
    assert "transpose the array" in refusal(stack(), data=(X.T, Y))
    assert "np.moveaxis(x, 1, -1)" in refusal(image_model((5, 4, 3)), data=np.zeros((2, 3, 5, 4)))
    assert "np.moveaxis(x, -1, 1)" in refusal(image_model((3, 5, 4)), data=np.zeros((2, 5, 4, 3)))
    assert "moveaxis" not in refusal(image_model((3, 5, 4)), data=np.zeros((2, 5, 5, 3)))


def test_labels_of_a_binary_model():
    model = stack((4, 1), "sigmoid", BINARY)
    assert "`classes='1,2'`" in refusal(model, data=(X, Y % 2 + 1))
    assert "more than two values" in refusal(model, data=(X, Y))


def test_a_misspelt_loss():
    assert "did you mean CrossEntropyLoss?" in refusal(stack(), data=(X, Y), loss="CrossEntropyLos")


@pytest.mark.parametrize("name", ["crossentropy", "cross_entropy"])
def test_cross_entropy_applies_no_second_softmax_outside_torch(name):
    assert loss_of(stack(), data=(X, Y), loss=name) == loss_of(stack(), data=(X, Y))


def test_a_torch_model_is_offered_torchs_loss():
    assert refusal(TORCH, data=(X, Y)).endswith("loss='CrossEntropyLoss'")


def test_nll_of_logits_is_noted():
    assert "does not end in a log_softmax" in " ".join(
        load(TORCH, data=(X, Y), loss="NLLLoss").setting().notes
    )


def test_a_fraction_to_hold_out():
    assert "not a fraction" in run("posterior", "sample_models/model.h5", "--validate", "0.2").stderr


@pytest.mark.parametrize(
    ("words", "mend"),
    [
        (["info", KERAS, "rows.npz"], "the rows go after --data"),
        (["info", KERAS, "--data", "x.npy", "--data=y.npy"], "go after --target"),
        (["stability", KERAS, "--lr", "0.1"], "--learning-rate"),
        (["info", KERAS, "--normalize"], "--standardize"),
        (["spectrm", KERAS], "Did you mean 'spectrum'?"),
    ],
)
def test_a_mistyped_command_line(words, mend):
    result = run(*words)
    assert (result.exit_code, mend in result.stderr, result.stderr.count("\n")) == (2, True, 1)


def test_weights_beside_their_rows_are_no_mere_data(tmp_path):
    np.savez(path := tmp_path / "both.npz", np.ones((4, 3)), np.ones(3), x=X, y=Y)
    assert "weights='KERNEL1,BIAS1,...'" in refusal(path)
    np.savez(path, x_train=X, y_train=Y, x_test=X, y_test=Y)
    assert "not a model" in refusal(path)
    np.savez(path, x=X, labels=np.eye(3)[Y])
    assert "not a model" in refusal(path)


def test_data_twice_is_refused_but_does_not_break_completion():
    words = ["m.h5", "--data", "x.npy", "--data=y.npy"]
    assert "after --target" in run("info", *words).stderr
    assert "after --target" not in run("factor", *words).stderr
    assert command_named("info").make_context("info", words, resilient_parsing=True).params["data"]
