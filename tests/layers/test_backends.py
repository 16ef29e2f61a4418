"""What depends on Keras's backend, global settings or old versions: see fixtures/make_keras_backends.py."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import hesscli

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "backends.zip"
MODELS = [name for name in zipfile.ZipFile(ARCHIVE).namelist() if name.endswith((".h5", ".keras"))]


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_is_that_of_the_keras_that_saved_the_model(name, tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        path = archive.extract(name, tmp_path)
        expected = np.load(archive.extract(f"{name.rpartition('.')[0]}.npz", tmp_path))
    problem = hesscli.load(path, data=(expected["x"], expected["y"]))
    hesscli.pack(problem, output=tmp_path / "packed.h5")
    for source in (problem, tmp_path / "packed.h5"):
        assert hesscli.info(source).to_dict()["loss"] == pytest.approx(expected["loss"], rel=3e-6)  # float32
