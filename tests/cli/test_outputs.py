"""An output replaces an earlier result of its own command, and never a model or data."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import hesscli
from tests.cli.models import random_model
from tests.commands import run
from tests.loaders.saved_by_keras import FIXTURES

KERAS = FIXTURES / "reference" / "dense-iris-k3" / "model.keras"
QUICK = {
    "posterior": {"sweeps": 2},
    "factor": {"sweeps": 2, "restarts": 1, "hidden": 2},
}
SAVING = ["exact", "spectrum", "approx", "posterior", "factor", "pack"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_model("m.h5", sizes=(3, 2, 1))
    np.save("rows.npy", np.random.default_rng(0).normal(size=(20, 3)))


def save(command, output, *more, source=None):
    flags = [word for name, value in QUICK.get(command, {}).items() for word in (f"--{name}", value)]
    source = source or ("rows.npy" if command == "factor" else "m.h5")
    return run(command, "-o" if command == "pack" else "--save", output, source, *flags, *more)


def assert_kept(path, attempt, words="--force"):
    before = Path(path).read_bytes()
    result = attempt()
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    assert words in result.stderr
    assert Path(path).read_bytes() == before


def users_files():
    """Under names that say nothing of their content."""
    yield random_model("native.h5")
    yield shutil.copy(KERAS, "keras.h5")
    np.save("symmetric.npy", np.eye(11))
    yield "symmetric.npy"
    with h5py.File("own-hessian.h5", "w") as file:
        file["hessian"], file.attrs["settings"] = np.eye(11), "{}"
    yield "own-hessian.h5"
    Path("table.h5").write_text("a,b\n1,2\n")
    yield "table.h5"
    Path("truncated.h5").write_bytes(Path("m.h5").read_bytes()[:900])
    yield "truncated.h5"


@pytest.mark.parametrize("command", SAVING)
def test_save_never_replaces_a_model_or_data_unless_forced(command):
    for path in users_files():
        assert_kept(path, lambda path=path: save(command, path))
    assert save(command, "native.h5", "--force").exit_code == 0
    assert save(command, "native.h5").exit_code == 0


@pytest.mark.parametrize("command", SAVING)
def test_the_python_functions_have_the_same_rule(command):
    function, kept = getattr(hesscli, command), Path(random_model("kept.h5"))
    source = shutil.copy("m.h5", "source.h5")
    keyword, before = "output" if command == "pack" else "save", kept.read_bytes()
    with pytest.raises(hesscli.InputError, match="may be a model or data"):
        function(source, **{keyword: kept})
    with pytest.raises(hesscli.InputError, match="is an input"):
        function(source, force=True, **{keyword: source})
    assert kept.read_bytes() == before
    function(source, force=True, **{keyword: kept}, **QUICK.get(command, {}))
    assert kept.read_bytes() != before


@pytest.mark.parametrize("marked", [True, False], ids=["this release", "release 0.1"])
@pytest.mark.parametrize("writer", SAVING)
def test_only_its_own_command_replaces_a_result(writer, marked):
    assert save(writer, "result.h5").exit_code == 0
    if not marked:
        with h5py.File("result.h5", "r+") as file:
            del file.attrs["_written_by"]
    for command in set(SAVING) - {writer}:
        assert_kept("result.h5", lambda command=command: save(command, "result.h5"), f"`hesscli {writer}`")
    assert save(writer, "result.h5").exit_code == 0


def test_a_saved_npy_is_an_ordinary_array_that_its_command_knows_again():
    expected = hesscli.exact("m.h5", save="H.npy").hessian
    for mode in (None, "r"):
        np.testing.assert_array_equal(np.load("H.npy", mmap_mode=mode), expected)
    assert run("check", "m.h5", "--against", "H.npy").exit_code == 0
    assert save("exact", "H.npy").exit_code == 0
    assert_kept("H.npy", lambda: save("spectrum", "H.npy"))
    np.save("H.npy", expected)
    assert_kept("H.npy", lambda: save("exact", "H.npy"))


@pytest.mark.parametrize("command", ["pack", "posterior"])
def test_a_forgotten_name_does_not_cost_the_first_of_several_saved_models(command):
    for name in ("epoch-1.h5", "epoch-2.h5"):
        assert save(command, name).exit_code == 0
    assert_kept("epoch-1.h5", lambda: save(command, "epoch-1.h5", source="epoch-2.h5"))
    for _ in range(2):
        assert save(command, "again.h5", source="epoch-2.h5").exit_code == 0


@pytest.mark.parametrize("option", ["--html", "--junit"])
def test_a_report_replaces_only_a_report(option):
    for path in users_files():
        disguised = shutil.copy(path, "report.out")
        assert_kept(disguised, lambda: run("check", option, "report.out", "m.h5"))
    for more in (["--force"], []):
        assert run("check", option, "report.out", "m.h5", *more).exit_code == 0


def test_no_input_is_replaced_even_by_force():
    np.save("y.npy", np.ones(20))
    data = "--data", "rows.npy", "--target", "y.npy"
    for path in ("m.h5", "rows.npy", "y.npy"):
        assert_kept(path, lambda path=path: save("exact", path, "--force", *data), "is an input")
        assert_kept(path, lambda p=path: run("check", "m.h5", "--junit", p, "--force", *data), "is an input")
    shutil.unpack_archive(KERAS, "unzipped", "zip")
    part = "unzipped/model.weights.h5"
    assert_kept(part, lambda: run("check", "unzipped", "--junit", part, "--force"), "is an input")


def test_an_empty_file_is_replaced_and_a_refusal_comes_before_loading():
    Path("H.npy").touch()
    assert save("exact", "H.npy").exit_code == 0
    assert_kept("m.h5", lambda: save("spectrum", "m.h5", source="absent.h5"))
