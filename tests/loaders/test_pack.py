import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hesscli
from hesscli.engine.evaluation import evaluate
from tests.commands import run, run_json
from tests.loaders.handmade import dense, keras_hdf5, sequential
from tests.loaders.saved_by_keras import FIXTURES, REFERENCE
from tests.networks import relative_error

IRIS = FIXTURES / "reference" / "dense-iris-k3"


@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: case.name)
def test_a_packed_model_gives_the_numbers_of_keras_without_flags(case, tmp_path):
    hesscli.pack(next(case.glob("model.*")), data=case / "data.npz", output=tmp_path / "packed.h5")
    problem, expected = hesscli.load(tmp_path / "packed.h5"), np.load(case / "expected.npz")
    evaluation = evaluate(problem.objective())
    assert relative_error(evaluation.loss, expected["loss"]) < 1e-8
    assert relative_error(evaluation.gradient, expected["gradient"]) < 1e-8


def test_every_flag_is_stored(tmp_path):
    (tmp_path / "rows.csv").write_text("id,a,b,kind\n1,1,5,fir\n2,2,3,oak\n3,4,4,elm\n4,0,9,oak\n")
    model = keras_hdf5(tmp_path / "m.h5", sequential(dense(activation="softmax")))
    flags = ["--data", tmp_path / "rows.csv", "--target", "kind", "--drop", "id", "--standardize"]
    flags += ["--loss", "categorical_crossentropy", "--reduction", "sum"]
    packed = run_json("pack", model, *flags, "-o", tmp_path / "packed.h5")
    assert packed["size_bytes"] == (tmp_path / "packed.h5").stat().st_size
    before, after = run_json("exact", model, *flags), run_json("exact", packed["output"])
    for key in ("loss", "eigenvalues", "accuracy", "classes"):
        assert after[key] == before[key]


def test_layers_that_are_left_out_are_stored_frozen(tmp_path):
    last = hesscli.load(IRIS / "model.keras").model.layers[-1].name
    flags = IRIS / "model.keras", "--data", IRIS / "data.npz", "--layers", last
    assert "needs no flags" in run("pack", *flags, "-o", tmp_path / "packed.h5").stdout
    assert (
        run_json("exact", tmp_path / "packed.h5")["eigenvalues"] == run_json("exact", *flags)["eigenvalues"]
    )


def test_made_up_rows_stay_labelled_as_such(tmp_path):
    hesscli.pack(IRIS / "model.keras", synthetic=9, output=tmp_path / "packed.h5")
    assert "The rows are made up" in run("info", tmp_path / "packed.h5").stdout


def test_nothing_is_written_without_data(tmp_path):
    result = run("pack", IRIS / "model.keras", "-o", tmp_path / "packed.h5")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "--data" in result.stderr


def test_an_input_is_never_overwritten(tmp_path):
    model = shutil.copy(IRIS / "model.keras", tmp_path)
    with pytest.raises(hesscli.InputError, match="is an input"):
        hesscli.pack(model, data=IRIS / "data.npz", output=model)


def test_a_disk_that_fills_up_gives_one_line_and_no_file(tmp_path):
    words = "pack", IRIS / "model.keras", "--data", IRIS / "data.npz", "-o", tmp_path / "packed.h5"
    result = subprocess.run(
        [sys.executable, "-m", "hesscli", *words],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
