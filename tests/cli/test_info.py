import re
import shlex

import h5py
import numpy as np
import pytest

import hesscli
from tests.cli.models import random_model, write_model
from tests.commands import run, run_json


def test_the_loss_and_accuracy_are_those_of_the_formula(tmp_path):
    layers = [(np.eye(2), None, "softmax")]
    x, y = np.log([[3, 1], [1, 3], [1, 3], [1, 3]]), [0, 1, 1, 0]
    path = write_model(tmp_path / "m.h5", layers, x, y, "sparse_categorical_crossentropy")
    found = run_json("info", path)
    assert (found["weights"], found["samples"], found["accuracy"]) == (4, 4, {"dense": 0.75})
    assert found["loss"] == pytest.approx(-(3 * np.log(0.75) + np.log(0.25)) / 4)
    assert "75.0%" in run("info", path).stdout


def test_without_data_it_succeeds_and_prints_the_command_to_paste(tmp_path):
    path = random_model(tmp_path / "m.h5", rows=0)
    found = run_json("info", path)
    assert (found["weights"], found["samples"], found["loss"]) == (26, None, None)
    pasted = shlex.split(run("info", path, "--seed", 3).stdout.splitlines()[-1])
    assert pasted[:6] == ["hesscli", "info", str(path), "--seed", "3", "--data"]


def test_the_weight_order_is_listed_in_full_on_request(model):
    assert run_json("info", model)["labels"] is None
    labels = run_json("info", model, "--weight-order")["labels"]
    assert (len(labels), labels[6], labels[12], labels[-1]) == (
        26,
        "dense/kernel[1,2]",
        "dense/bias[0]",
        "dense_1/bias[1]",
    )
    assert "   6  dense/kernel[1,2]\n" in run("info", model, "--weight-order").stdout


def test_a_wholly_frozen_model_is_still_described(model):
    with h5py.File(model, "r+") as file:
        for layer in file["layers"].values():
            layer.attrs["trainable"] = False
    assert run_json("info", model)["weights"] == 0
    assert re.search(r"dense_1 +Dense +linear +- +10", run("info", model).stdout)


def test_layers_that_are_left_out_count_as_fixed(model):
    layers = hesscli.info(model, layers="dense_1").layers
    assert [(layer.weights, layer.fixed_weights) for layer in layers] == [(0, 16), (10, 0)]
