"""Nested, shared and frozen layers, in every container of Keras 2 and 3: see make_keras_wiring.py."""

import zipfile

import numpy as np
import pytest

from hesscli.loaders.model import read_model
from hesscli.loaders.native import write_native
from tests.loaders.saved_by_keras import WIRING_ARCHIVES, read_case, saved_files, unpack, weights_and_loss

CASES = sorted(
    {
        f"{path.stem}/{name.split('/')[0]}"
        for path in WIRING_ARCHIVES
        for name in zipfile.ZipFile(path).namelist()
    }
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wiring")
    for archive in WIRING_ARCHIVES:
        unpack(archive, folder / archive.stem)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_every_container_gives_the_weight_order_and_loss_of_keras(saved, name):
    case = saved / name
    expected = np.load(case / "expected.npz")
    assert len(saved_files(case)) >= 3
    for path, architecture in saved_files(case):
        weights, loss = weights_and_loss(read_case(path, architecture), case)
        assert np.array_equal(weights, expected["weights"]), path.name
        assert loss == pytest.approx(expected["loss"], rel=1e-5), path.name  # Keras ran in float32


@pytest.mark.parametrize("name", CASES)
def test_the_native_file_gives_the_same_numbers(saved, name, tmp_path):
    model = read_model(saved / name / "model.keras")
    write_native(tmp_path / "native.h5", model)
    native = read_model(tmp_path / "native.h5")
    assert (native.inputs, native.outputs) == (model.inputs, model.outputs)
    before, after = weights_and_loss(model, saved / name), weights_and_loss(native, saved / name)
    assert np.array_equal(after[0], before[0])
    assert after[1] == pytest.approx(before[1], rel=1e-14)


def test_clashing_names_take_those_of_their_models(saved):
    model = read_model(saved / "keras-3.16/same_names_in_two_nested_models/model.keras")
    assert [layer.name for layer in model.layers] == ["left/hidden", "right/hidden", "hidden"]
