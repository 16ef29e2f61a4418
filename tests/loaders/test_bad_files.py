"""Files that are no model, or that point elsewhere or declare too much: one line, and exit status 2."""

import io
import os
import pickle
import struct
import zipfile

import h5py
import numpy as np
import pytest

from hesscli import InputError, LimitError
from hesscli.loaders.archives import open_npz, read_npy
from hesscli.loaders.json_values import parse_json
from tests.commands import run
from tests.loaders.handmade import KERNEL, dense, keras_hdf5, keras_members, native_file, sequential, zip_file

STACK = sequential(dense())
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


def assert_refused(path, *phrases):
    result = run("info", path)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "is empty"),
        (POINTER, "git lfs pull"),
        (pickle.dumps({"W1": 1}), "is a pickle"),
        (b"<!DOCTYPE html>", "is not a model file"),
        (b'{"class_name": "Sequential"}', "--architecture"),
    ],
)
def test_files_that_are_no_model(tmp_path, content, phrase):
    (tmp_path / "model.h5").write_bytes(content)
    assert_refused(tmp_path / "model.h5", phrase)


@pytest.mark.parametrize(
    ("members", "phrase"),
    [
        ({"model/data.pkl": b"", "model/version": b"3"}, "damaged or truncated PyTorch file"),
        ({"model/saved_model.pb": b""}, "SavedModel"),
        ({"notes.txt": b""}, "neither a .keras model nor"),
        ({"config.json": b"{}"}, "not Keras's model.weights.h5"),
        ({"config.json": b"{}", "model.weights.npz": b""}, "npz form"),
        (keras_members(STACK) | {"config.json": b"{"}, "config.json is not valid JSON"),
    ],
)
def test_archives_that_are_no_model(tmp_path, members, phrase):
    assert_refused(zip_file(tmp_path / "model.pt", members), phrase)


def test_paths_that_are_no_model(tmp_path):
    assert_refused(tmp_path / "missing.h5", "does not exist")
    assert_refused(tmp_path, "is a folder")
    os.mkfifo(tmp_path / "pipe.h5")
    assert_refused(tmp_path / "pipe.h5", "not a regular file")
    (tmp_path / "saved_model.pb").touch()
    assert_refused(tmp_path, "SavedModel", "model.save")


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.99])
def test_truncated_files(tmp_path, kept):
    for path in (keras_hdf5(tmp_path / "m.h5", STACK), zip_file(tmp_path / "m.keras", keras_members(STACK))):
        os.truncate(path, int(kept * path.stat().st_size))
        assert_refused(path, "truncated")


def soft_link(group, other):
    group["bias"] = h5py.SoftLink("/layers/0/kernel")


def external_link(group, other):
    group["bias"] = h5py.ExternalLink(other, "/layers/0/kernel")


def external_storage(group, other):
    group.create_dataset("bias", (3,), "f8", external=[(other, 0, 24)])


def virtual_data_set(group, other):
    layout = h5py.VirtualLayout((3,), "f8")
    layout[:] = h5py.VirtualSource(other, "/layers/0/kernel", (2, 3))[0]
    group.create_virtual_dataset("bias", layout)


def filter_plugin(group, other):
    group.create_dataset("bias", (3,), "f8", compression=32001, allow_unknown_filter=True)


def second_link_to_a_group(group, other):
    group["loop"] = group.parent


@pytest.mark.parametrize(
    "add",
    [soft_link, external_link, external_storage, virtual_data_set, filter_plugin, second_link_to_a_group],
)
def test_nothing_in_hdf5_is_followed(tmp_path, add):
    path, other = (native_file(tmp_path / name, {"kernel": KERNEL}) for name in ("m.h5", "other.h5"))
    with h5py.File(path, "r+") as file:
        add(file["layers/0"], str(other))
    phrase = add.__name__.replace("_", " ")
    assert_refused(path, phrase)
    assert_refused(
        zip_file(tmp_path / "m.keras", keras_members(STACK) | {"model.weights.h5": path.read_bytes()}), phrase
    )


@pytest.mark.parametrize(
    ("shapes", "phrase"),
    [
        ([(10**6, 10**6)], "the limit is 65,536 MiB"),
        ([(10**8,)], "times a file's size"),
        ([(10**6,)] * 20, "times"),
    ],
)
def test_declared_sizes_are_not_believed(tmp_path, shapes, phrase):
    with h5py.File(native_file(tmp_path / "m.h5", {"kernel": KERNEL}), "r+") as file:
        for index, shape in enumerate(shapes):
            file.create_dataset(f"layers/0/array{index}", shape, "f8")
    assert_refused(tmp_path / "m.h5", phrase)


def test_a_zip_that_declares_too_much(tmp_path):
    content = bytearray(
        zip_file(tmp_path / "m.keras", keras_members(STACK), zipfile.ZIP_DEFLATED).read_bytes()
    )
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 2**31)  # the unpacked size
    (tmp_path / "m.keras").write_bytes(content)
    assert_refused(tmp_path / "m.keras", "declares 2,048 MiB")
    assert_refused(
        zip_file(tmp_path / "m.keras", keras_members(STACK), zipfile.ZIP_BZIP2), "other than deflate"
    )


def test_a_config_that_unpacks_to_too_much(tmp_path):
    members = keras_members(STACK) | {"config.json": b" " * (32 * 2**20 + 1)}
    assert_refused(zip_file(tmp_path / "m.keras", members, zipfile.ZIP_DEFLATED), "bytes in config.json")


def test_nesting_is_limited(tmp_path):
    with h5py.File(native_file(tmp_path / "m.h5", {"kernel": KERNEL}), "r+") as file:
        file.create_group("g/" * 300)
    assert_refused(tmp_path / "m.h5", "more than 200 levels")
    for depth in (201, 100_000):
        with pytest.raises(LimitError, match="200 levels"):
            parse_json("[" * depth + "]" * depth, "it")


def read_npz(path):
    with open_npz(path) as arrays:
        return arrays["x"].read()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("something was unpickled",)


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([Trap()]))
    np.savez(tmp_path / "x.npz", x=np.array([Trap()]))
    for read, name in ((read_npy, "x.npy"), (read_npz, "x.npz")):
        with pytest.raises(InputError, match="pickled array"):
            read(tmp_path / name)


def test_an_npy_header_is_not_believed(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    zip_file(tmp_path / "x.npz", {"x.npy": header.getvalue()})
    for read, name in ((read_npy, "x.npy"), (read_npz, "x.npz")):
        with pytest.raises(InputError, match="too short for its shape"):
            read(tmp_path / name)


def test_a_heap_on_which_hdf5_would_loop_for_ever(tmp_path):
    content = bytearray(keras_hdf5(tmp_path / "m.h5", STACK).read_bytes())
    first_object = content.index(b"GCOL") + 16
    content[first_object : first_object + 16] = bytes(16)
    (tmp_path / "m.h5").write_bytes(content)
    assert_refused(tmp_path / "m.h5", "heap")
