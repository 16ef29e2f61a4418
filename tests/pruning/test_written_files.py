"""A pruned file is the model's own, with other weights and nothing else changed."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hesscli
from hesscli.loaders.checkpoints.files import read_checkpoint
from hesscli.loaders.rewriting import write_with_weights
from tests.commands import run, run_json
from tests.loaders import handmade, torch_save
from tests.loaders.saved_by_keras import FIXTURES, WIRING_ARCHIVES, saved_files, unpack

TORCH, IRIS = FIXTURES / "torch", FIXTURES / "reference" / "dense-iris-k3"
ON_IRIS = ["--data", IRIS / "data.npz", "--sparsity", 0.3]
SPARSE = "sparse_categorical_crossentropy"
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(data, prefix=""):
    """Every member, dataset and attribute of a file, by its path."""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            assert archive.testzip() is None
            members = {name: archive.read(name) for name in archive.namelist()}
        return {key: value for name, each in members.items() for key, value in contents(each, name).items()}
    if not data.startswith(b"\x89HDF"):
        return {prefix: data}
    found = {}
    with h5py.File(io.BytesIO(data)) as file:
        file.visit((names := ["/"]).append)
        for name in names:
            node = file[name]
            found[f"{prefix}/{name} attributes"] = repr(dict(node.attrs))
            if isinstance(node, h5py.Dataset):
                found[f"{prefix}/{name} type"] = node.dtype, node.shape, node.compression
                found[f"{prefix}/{name}"] = np.asarray(node[()]).tolist()
    return found


def changed(source, target):
    before, after = (contents(Path(path).read_bytes()) for path in (source, target))
    assert list(before) == list(after)
    return [key for key in before if before[key] != after[key]]


def assert_round_trip(path, tolerance=1e-7, **options):
    """Write new weights, a third of them zero, and return the copy once they have read back."""
    problem, target = hesscli.load(path, **options), Path(f"new-{Path(path).name}")
    weights = RNG.uniform(1, 2, problem.layout.size) * (np.arange(problem.layout.size) % 3 > 0)
    write_with_weights(Path(path), target, problem.read_again, problem.at(weights).model, b"\nmark\n")
    found = hesscli.load(target, **options)
    assert found.layout == problem.layout
    np.testing.assert_allclose(found.weights, weights, rtol=tolerance, atol=0)
    return target


@pytest.mark.parametrize("archive", WIRING_ARCHIVES, ids=lambda archive: archive.stem)
def test_shared_nested_and_frozen_layers_in_each_of_keras_containers(archive, tmp_path):
    cases = unpack(archive, tmp_path / "cases")
    for case in (
        case for case in cases if any(word in case.name for word in ("shared", "frozen", "recurrent"))
    ):
        for path, architecture in saved_files(case):
            keys = changed(path, assert_round_trip(path, architecture=architecture))
            assert keys and not [key for key in keys if key.endswith((" attributes", " type", ".json"))]
            assert not [key for key in keys if "optimizer" in key or "moving_" in key]


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnn_arrays_go_back_in_their_own_layout(kind, gates):
    kernel, recurrent, biases = (RNG.normal(size=(rows, gates * 3)) for rows in (2, 3, 2))
    stored = {"rnn": {"kernel": kernel, "recurrent": recurrent, "bias": biases.ravel()}}
    config = handmade.sequential(handmade.entry(f"CuDNN{kind}", "rnn", units=3), shape=(4, 2))
    assert_round_trip(handmade.keras_hdf5("m.h5", config, stored, "2.2.4"))


def test_theano_kernels_go_back_mirrored():
    config = handmade.sequential(handmade.entry("Conv1D", "conv", use_bias=False, strides=[1]), shape=(6, 1))
    assert_round_trip(
        handmade.keras_hdf5("m.h5", config, {"conv": {"kernel": np.ones((3, 1, 1))}}, "2.1.0", "theano")
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_reported_loss_is_that_of_the_rounded_weights(dtype):
    kernel = RNG.normal(size=(2, 3)).astype(np.float32)
    halves = np.ascontiguousarray(kernel.view("<u2")[:, 1::2]).view("V2")
    stored = {"layers/dense/vars/0": halves if dtype == "bfloat16" else kernel.astype(dtype)}
    Path("m.weights.h5").write_bytes(handmade.walked_weights(stored))
    Path("a.json").write_text(json.dumps(handmade.sequential(handmade.dense(use_bias=False))))
    x = RNG.normal(size=(20, 1)) + RNG.normal(size=(20, 2)) / 3
    options = {"architecture": "a.json", "data": (x, x @ kernel), "loss": "mse"}
    result = hesscli.prune("m.weights.h5", sparsity=0.5, output="p.weights.h5", **options)
    written = hesscli.load("p.weights.h5", **options)
    assert changed("m.weights.h5", "p.weights.h5") == ["/layers/dense/vars/0"]
    np.testing.assert_array_equal(written.weights, result.weights)
    assert np.mean((x @ (written.weights.reshape(2, 3) - kernel)) ** 2) == pytest.approx(
        result.pruned.after.loss
    )
    assert (result.pruned.method, np.count_nonzero(written.weights)) == ("surgeon", 3)


def test_plain_arrays_keep_their_layout_types_and_neighbours():
    arrays = {"W1": np.asfortranarray(RNG.normal(size=(5, 4))), "b1": np.zeros((1, 5), np.float32)}
    arrays |= {
        "W2": RNG.normal(size=(5, 5)),
        "b2": np.zeros((1, 5), np.float32),
        "spare": np.zeros((1, 5), np.float32),
    }
    np.savez_compressed("w.npz", **arrays)
    with h5py.File("w.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, "w.safetensors")
    options = {"weights": "W1,b1,W2,b2", "activations": "tanh,linear", "layout": "out-in"}
    for name, read in {"w.npz": np.load, "w.h5": h5py.File, "w.safetensors": load_file}.items():
        found = read(assert_round_trip(name, **options))
        assert [(found[key].dtype, found[key].shape) for key in arrays] == [
            (a.dtype, a.shape) for a in arrays.values()
        ]
        assert not np.any(found["spare"])


@pytest.mark.parametrize("name", ["stack.pt", "stack-views.pt", "stack-bfloat16.safetensors"])
def test_a_state_dict_of_dense_layers(name):
    assert_round_trip(TORCH / name, 2**-8 if "bfloat16" in name else 1e-7, activations="tanh,tanh,linear")


@pytest.mark.parametrize("name", ["run.pt2", "run.pt", "run.safetensors"])
def test_a_torch_model_with_a_tie_and_a_frozen_bias(name):
    options = {
        "data": TORCH / "run.npz",
        "loss": SPARSE,
        "architecture": None if name == "run.pt2" else TORCH / "run.pt2",
    }
    result = hesscli.prune(TORCH / name, sparsity=0.3, output=name, **options)
    assert [each.label for each in result.tensors] == ["table.weight", "mix.weight"]
    np.testing.assert_array_equal(hesscli.load(name, **options).weights, result.weights)
    if name == "run.pt":
        state = read_checkpoint(TORCH / name).contents["model"]
        trained = {state[f"module._orig_mod.{tensor.name}"].member for tensor in result.layout.tensors}
        assert set(changed(TORCH / name, name)) <= trained


def test_a_tie_that_is_stored_twice_stays_a_tie():
    file = read_checkpoint(TORCH / "run.pt")
    state = {name: array.copy() for name, array in file.read(file.contents["model"]).items()}
    assert_round_trip(torch_save.save(state, "clones.pt"), architecture=TORCH / "run.pt2")


def test_an_unzipped_model_becomes_an_archive():
    with zipfile.ZipFile(IRIS / "model.keras") as archive:
        archive.extractall("unzipped")
    for source, target in (("unzipped", "a.keras"), (IRIS / "model.keras", "b.keras")):
        run_json("prune", source, *ON_IRIS, "-o", target)
    assert contents(Path("a.keras").read_bytes()) == contents(Path("b.keras").read_bytes())


def test_sharded_weights_are_refused():
    with zipfile.ZipFile(IRIS / "model.keras") as archive:
        Path("m_0.weights.h5").write_bytes(archive.read("model.weights.h5"))
    Path("m.weights.json").write_text(json.dumps({"weight_map": {"/layers": ["m_0.weights.h5"]}}))
    words = ["prune", "m.weights.json", "--architecture", IRIS / "model.keras", *ON_IRIS]
    assert "in shards" in run(*words, "-o", "p.weights.json").stderr
    assert "--output" not in run(*words).stdout


def test_integer_weights_are_refused_and_nothing_is_written():
    np.savez("w.npz", W1=np.arange(1, 7).reshape(2, 3))
    x = RNG.normal(size=(20, 1)) + RNG.normal(size=(20, 2)) / 3
    options = {
        "data": (x, x @ np.load("w.npz")["W1"]),
        "loss": "mse",
        "activations": "linear",
        "layout": "in-out",
    }
    with pytest.raises(hesscli.UnsupportedError, match="integers"):
        hesscli.prune("w.npz", sparsity=0.5, output="p.npz", **options)
    assert [path.name for path in Path().iterdir()] == ["w.npz"]


@pytest.mark.parametrize("source", [IRIS / "model.keras", FIXTURES / "reference/dense-iris-k2/model.h5"])
def test_it_replaces_only_its_own_output(source):
    def outcome(model, output, *more):
        result = run("prune", model, "--data", IRIS / "data.npz", "--sparsity", 0.1, "-o", output, *more)
        return result.stderr or result.exit_code

    model, other, first, second = (f"{name}{source.suffix}" for name in ("model", "other", "first", "second"))
    for name in (model, other):
        shutil.copy(source, name)
    assert "is an input" in outcome(model, model, "--force")
    assert "may be a model" in outcome(model, other)
    assert f"name it p{source.suffix}" in outcome(model, "p.weights.h5")
    assert [outcome(*pair) for pair in [(model, first), (first, second)] for _ in range(2)] == [0] * 4
    assert "was not made from it" in outcome(second, first)
    assert Path(model).read_bytes() == Path(other).read_bytes() == source.read_bytes()
