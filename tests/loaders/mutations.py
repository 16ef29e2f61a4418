"""Seeded damage to sound files, of six kinds: bytes, attributes, configs, shapes, ops and pickles."""

import io
import json
import random
import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

import hesscli
from tests.loaders.saved_by_keras import REFERENCE, WIRING_ARCHIVES, saved_files, unpack
from tests.loaders.torch_mutations import damaged_ops, damaged_pickle, torch_files

ROWS = 4
NUMBERS = [0, -1, 1, 2, 3, -2, 1000, 10**6, 2**31, 2**62, 0.5, -0.5, 1e308, float("nan"), float("inf")]
TEXTS = [
    "",
    "x",
    "a/b",
    "/",
    "..",
    "\x1b[2J",
    "é",
    "Dense",
    "LSTM",
    "Add",
    "Sequential",
    "same",
    "softmax",
    "{",
    "[]",
]
ATTRIBUTES = [
    *NUMBERS,
    *TEXTS,
    True,
    [1, 2],
    [[1], [2]],
    ["a", "b"],
    [],
    1j,
    np.bytes_(b"\xff"),
    h5py.Empty("f"),
]
JSON_VALUES = [
    *NUMBERS,
    *TEXTS,
    10**400,
    "\ud800",
    "\0",
    None,
    True,
    False,
    [],
    {},
    [None],
    [[]],
    [0, 0],
    {"a": 1},
]
JSON_VALUES += [
    ["x", 0, 0],
    {"class_name": "__tuple__"},
    {"class_name": "Dense", "config": {}},
    {"tensor": 1},
]


class Sample(NamedTuple):
    """Sound files, by the argument of `hesscli.load` that each is, and the other arguments."""

    files: dict
    options: dict


def sound_samples(folder):
    """Every container of models, weights and data. They are made in `folder`."""
    samples = []
    for case in REFERENCE:
        model, data, packed = (
            next(case.glob("model.*")),
            folder / f"{case.name}.npz",
            folder / f"{case.name}.h5",
        )
        np.savez_compressed(data, **{name: rows[:ROWS] for name, rows in np.load(case / "data.npz").items()})
        hesscli.pack(model, data=data, output=packed)
        samples += [Sample({"model": model, "data": data}, {}), Sample({"model": packed}, {})]
    for archive in WIRING_ARCHIVES:
        for case in unpack(archive, folder / archive.stem):
            for model, architecture in saved_files(case):
                files = {"model": model} | ({"architecture": architecture} if architecture else {})
                samples.append(
                    Sample(files, {"synthetic": ROWS, "loss": "mse"} if architecture else {"synthetic": ROWS})
                )
    return samples + 6 * _plain_samples(folder)


def torch_samples(folder):
    return [Sample(files, options) for files, options in torch_files(folder)]


def _plain_samples(folder):
    rng = np.random.default_rng(0)
    arrays = {
        "W1": rng.normal(size=(2, 3)),
        "b1": np.ones(3),
        "W2": rng.normal(size=(3, 1)),
        "b2": np.ones(1),
    }
    x, y = rng.normal(size=(ROWS, 2)), rng.normal(size=ROWS)
    np.savez(folder / "weights.npz", **arrays)
    for name, contents in (("weights.h5", arrays), ("rows.h5", {"x": x, "y": y})):
        with h5py.File(folder / name, "w") as file:
            for key, array in contents.items():
                file.create_dataset(key, data=array, compression="gzip")
    _write_safetensors(folder / "weights.safetensors", arrays)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
    np.savetxt(folder / "rows.csv", np.column_stack([x, y]), "%.3f", ",", header="a,b,y", comments="")
    stack = {"activations": "tanh,linear", "loss": "mse"}
    return [
        Sample({"model": folder / "weights.npz", "data": folder / "rows.h5"}, stack),
        Sample({"model": folder / "weights.h5", "data": folder / "x.npy", "target": folder / "y.npy"}, stack),
        Sample(
            {"model": folder / "weights.safetensors", "data": folder / "rows.csv"}, stack | {"target": "y"}
        ),
    ]


def _write_safetensors(path, arrays):
    header, offset = {}, 0
    for name, array in arrays.items():
        header[name] = {
            "dtype": "F64",
            "shape": array.shape,
            "data_offsets": [offset, offset := offset + array.nbytes],
        }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(map(bytes, arrays.values())))


def mutant(samples, seed, folder):
    """The arguments of `hesscli.info` for one sample with one file damaged, and the kind of damage."""
    rng = random.Random(seed)
    sample = rng.choice(samples)
    argument = rng.choice(list(sample.files))
    path = Path(shutil.copy(sample.files[argument], folder))
    content, kind = _damaged(path.read_bytes(), rng)
    path.write_bytes(content)
    return sample.options | sample.files | {argument: path}, kind


def is_refused(arguments):
    """Load and evaluate. Anything but a result or a refusal of one line escapes as an exception."""
    try:
        result = hesscli.info(**arguments)
    except hesscli.InputError as error:
        assert "\n" not in str(error).replace("\n  ", " "), "only a command to paste may follow the one line"
        return True
    assert result.setting.loss is None or np.isfinite(result.setting.loss)
    return False


def _damaged(content, rng):
    if rng.random() > 0.15:
        if content.startswith(b"PK"):
            return _damaged_zip(content, rng)
        if content.startswith(b"\x89HDF"):
            return _damaged_hdf5(content, rng)
        if content.startswith(b"\x80") and content.endswith(b".") and b"torch" in content:
            return damaged_pickle(content, rng, JSON_VALUES), "pickles"
        if content.startswith(b'{"graph_module"') and rng.random() < 0.6:
            return damaged_ops(content, rng), "ops"
        if content.startswith(b"{"):
            return _damaged_json(content, rng).encode(), "configs"
        if content.startswith(b"\x93NUMPY") and rng.random() < 0.7:
            saved = io.BytesIO()
            np.save(saved, _damaged_array(np.load(io.BytesIO(content)), rng))
            return saved.getvalue(), "shapes"
    return _damaged_bytes(content, rng), "bytes"


def _damaged_bytes(content, rng):
    if rng.random() < 0.15:
        return content[: rng.randrange(len(content))]
    damaged = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5, 20])):
        # Most of an HDF5 file is padding, so try a few places for one that holds something.
        at = max(
            (rng.randrange(len(content)) for _ in range(4)), key=lambda at: any(content[at - 1 : at + 1])
        )
        patch = rng.choice(
            [rng.randbytes(1), bytes([content[at] ^ 1 << rng.randrange(8)]), b"\xff" * 4, bytes(8)]
        )
        damaged[at : at + len(patch)] = patch
    return bytes(damaged)


def _damaged_zip(content, rng):
    """Damage a member beneath a valid checksum."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    [name] = rng.choices(list(members), [_chance(name, len(members)) for name in members])
    members[name], kind = _damaged(members[name], rng)
    if rng.random() < 0.03:
        del members[name]
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return result.getvalue(), kind


def _chance(member, count):
    """Among torch's many members, the graph or the pickle is chosen most often."""
    if member.endswith(("/model.json", "/data.pkl")):
        return 32 * count
    return 8 * count if member.endswith("_weights_config.json") else 1 if member == "metadata.json" else 8


def _damaged_hdf5(content, rng):
    result = io.BytesIO(content)
    with h5py.File(result, "r+") as file:
        nodes = [file["/"]]
        file.visititems(lambda name, node: None if name.startswith("optimizer") else nodes.append(node))
        attributes = [(node, name) for node in nodes for name in node.attrs]
        configs = [(n, a) for n, a in attributes if str(n.attrs[a]).startswith(("{", "[{"))]
        draw = rng.random()
        if configs and draw < 0.5:
            node, name = rng.choice(configs + 2 * configs[:1])
            node.attrs[name], kind = _damaged_json(node.attrs[name], rng), "configs"
        elif attributes and draw < 0.75:
            _damage_attribute(attributes, rng)
            kind = "attributes"
        else:
            _damage_node(
                file, rng.choice(nodes[1:] + 3 * [n for n in nodes if isinstance(n, h5py.Dataset)]), rng
            )
            kind = "shapes"
    return result.getvalue(), kind


def _damage_attribute(attributes, rng):
    (node, name), (other, other_name) = rng.choice(attributes), rng.choice(attributes)
    draw = rng.random()
    if draw < 0.15:
        del node.attrs[name]
    elif draw < 0.4:
        node.attrs[rng.choice([name, other_name])] = other.attrs[other_name]
    else:
        node.attrs[name] = rng.choice(ATTRIBUTES)


def _damage_node(file, node, rng):
    name, draw = node.name, rng.random()
    array = node[()] if isinstance(node, h5py.Dataset) and node.dtype.kind in "biuf" else np.ones(2)
    del file[name]
    if draw < 0.65:
        damaged = _damaged_array(np.asarray(array), rng)
        file[name] = damaged.astype("S") if damaged.dtype.kind in "UO" else damaged
    elif draw < 0.8:
        file.create_dataset(name, rng.choice([(10**9,), (10**6, 10**6), (0, 2**40), (3000, 3000)]), "f4")
    elif draw < 0.95:
        file[name] = rng.choice(
            [file.create_group(None), file["/"], h5py.SoftLink("/"), h5py.Empty("f"), np.dtype("f")]
        )


def _damaged_array(array, rng):
    changes = [
        lambda a: a.T,
        lambda a: a.ravel(),
        lambda a: a[None],
        lambda a: a[..., None],
        lambda a: np.atleast_1d(a)[1:],
        lambda a: np.atleast_1d(a)[..., 1:],
        lambda a: np.atleast_1d(a)[:0],
        lambda a: np.tile(a, 2),
        lambda a: np.asarray(a.sum()),
        lambda a: np.full(a.shape, rng.choice(NUMBERS)),
        lambda a: a.astype(rng.choice(["f2", ">f8", "g", "i1", "u8", "?", "c8", "S4", "U4", "O", "f4,f4"])),
    ]
    with np.errstate(all="ignore"):
        return rng.choice(changes)(array)


def _damaged_json(text, rng):
    root = [json.loads(text)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
        draw, copy = rng.random(), json.loads(json.dumps(other[other_key]))
        alike = [p[k] for p, k in places if k == key and type(p[k]) is type(parent[key])]
        if draw < 0.15 and parent is not root:
            del parent[key]
        elif draw < 0.25 and isinstance(parent, list):
            parent.append(json.loads(json.dumps(parent[key])))
        elif draw < 0.5:
            parent[key] = copy if draw < 0.3 else json.loads(json.dumps(rng.choice(alike)))
        else:
            near = type(parent[key]) in (int, float) and draw < 0.8
            parent[key] = json.loads(json.dumps(rng.choice(NUMBERS if near else JSON_VALUES)))
    return json.dumps(root[0])


def _places(node):
    """Each (container, key), leaving out the bulk that no loader reads."""
    for key in node if isinstance(node, dict) else range(len(node)):
        if not str(key).endswith(
            ("initializer", "constraint", "optimizer", "optimizer_config", "torch_fn", "device")
        ):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from _places(node[key])
