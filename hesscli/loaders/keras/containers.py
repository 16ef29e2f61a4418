"""What each of Keras's containers holds, taken out as plain values."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.archives import from_bfloat16
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array, read_attribute
from hesscli.loaders.json_values import parse_json, read_json, typed
from hesscli.loaders.keras.assets import read_assets
from hesscli.loaders.keras.serialized import LIVE_ADVICE, flatten
from hesscli.loaders.keras.writer import JAX_OR_TORCH, KERAS_1_ADVICE
from hesscli.loaders.naming import is_storable
from hesscli.loaders.stored_arrays import InHdf5, read_from
from hesscli.spelling import flag

_SAVED_MODEL_ADVICE = "load it in Keras and save it with `model.save('model.keras')`"
_KERAS_1_WEIGHT = re.compile(r".*(_[WUb](_[a-z])?|param_\d+)(:0)?")
_NOT_WEIGHTS = {"optimizer", "metrics"}

OpenMember = Callable[[str], AbstractContextManager[h5py.File]]
NamedArrays = list[tuple[str, Array]]


class Saved(NamedTuple):
    container: str  # for reports
    walked: dict[str, Array]  # by path, unless they are listed
    listed: dict[str, NamedArrays] | None = None  # by the outermost model's layers, in their order
    config: Any = None  # None for weights alone
    compiled: Any = None
    version: Any = None
    backend: Any = None
    assets: Mapping[str, bytes] = {}  # the vocabulary files, by the path of their layers
    optimizer_state: tuple[Array, ...] = ()  # its variables in Keras's order, if they were asked for


def from_hdf5(file: h5py.File, with_state: bool = False) -> Saved | None:
    """Return what the file holds, or None if Keras did not write it."""
    group = file.get("model_weights", file)
    if not isinstance(group, h5py.Group):
        return None
    layer_names, state = _name_list(group, "layer_names"), _optimizer_state(file) if with_state else ()
    if layer_names is None:
        if "model_config" in file.attrs:
            raise InputError("it holds an architecture, but no list of its weights (layer_names)")
        arrays = _walked_arrays(file)
        return (
            Saved("weights", arrays, backend=_backend_of_optimizer(file), optimizer_state=state)
            if arrays
            else None
        )
    limits.check_count(len(layer_names), limits.MAX_LAYERS, "layers in one model")
    unread = arrays_in(group)
    groups = {name: _listed_arrays(group, name, unread) for name in layer_names}
    if any(name.startswith("top_level_model_weights/") for name in unread):
        raise UnsupportedError(f"the model has weights of its own, outside any layer; {LIVE_ADVICE}")
    version, backend = (
        read_attribute(file, a) or read_attribute(group, a) for a in ("keras_version", "backend")
    )
    names = [name for arrays in groups.values() for name, _ in arrays]
    if version is None and any(map(_KERAS_1_WEIGHT.fullmatch, names)):
        raise UnsupportedError(f"its weights were written by Keras 1, which is not read; {KERAS_1_ADVICE}")
    config, compiled = (_json_attribute(file, name) for name in ("model_config", "training_config"))
    return Saved("HDF5" if config else "weights", {}, groups, config, compiled, version, backend, {}, state)


def from_archive(
    names: Collection[str], read: Callable[[str], bytes], open_weights: OpenMember, with_state: bool = False
) -> Saved | None:
    """Return what a `.keras` zip or its unzipped folder holds, given its members; None if it is neither."""
    if any(Path(name).name in ("saved_model.pb", "saved_model.pbtxt") for name in names):
        raise UnsupportedError(f"it is a TensorFlow SavedModel, which is not read; {_SAVED_MODEL_ADVICE}")
    configs = [name for name in names if name.rpartition("/")[2] == "config.json"]
    if not configs:
        return None
    folder = min(configs, key=len).removesuffix("config.json")  # someone may have zipped the folder itself
    if f"{folder}model.weights.npz" in names:
        raise UnsupportedError("its weights are in npz form, which Keras pickles; save it with the defaults")
    if f"{folder}model.weights.h5" not in names:
        raise InputError("it holds config.json but not Keras's model.weights.h5")
    config, metadata = (
        typed(parse_json(read(folder + name), name), dict, name) if folder + name in names else {}
        for name in ("config.json", "metadata.json")
    )
    with open_weights(f"{folder}model.weights.h5") as file:
        arrays, backend = _walked_arrays(file), _backend_of_optimizer(file)
        state = _optimizer_state(file) if with_state else ()
    compiled, version = config.get("compile_config"), metadata.get("keras_version")
    assets = read_assets(names, folder, read)
    return Saved(".keras", arrays, None, config, compiled, version, backend, assets, state)


def shards_of(index: Path) -> list[Path]:
    """Return the files that Keras 3's `model.weights.json` lists. There are none in any other JSON."""
    contents = read_json(index)
    listed = flatten(contents.get("weight_map", [])) if isinstance(contents, dict) else {}
    shards = sorted({typed(name, str, "a shard's name") for name in listed.values()})
    for shard in shards:
        if Path(shard).name != shard or not is_storable(shard):
            raise InputError(f"the shard {shard!r} is not a file beside the index")
    return [index.parent / shard for shard in shards]


def from_shards(shards: list[Path], with_state: bool = False) -> Saved:
    arrays: dict[str, Array] = {}
    backend, state = None, dict[int, Array]()
    for shard in shards:
        with open_hdf5(shard) as file:
            arrays |= _walked_arrays(file)
            backend = backend or _backend_of_optimizer(file)
            state |= _numbered_variables(file) if with_state else {}
    return Saved(
        "sharded weights",
        arrays,
        backend=backend,
        optimizer_state=tuple(map(state.__getitem__, sorted(state))),
    )


def from_json(path: Path) -> Saved:
    """Return what the text of `model.to_json()` holds."""
    config = read_json(path)
    if isinstance(config, str):  # `json.dump(model.to_json(), file)` encodes it twice
        config = parse_json(config, str(path))
    config = typed(config, dict, f"the architecture in {path}")
    compiled, version, backend = map(config.get, ("compile_config", "keras_version", "backend"))
    return Saved("JSON", {}, None, config, compiled, version, backend)


def with_architecture(saved: Saved, architecture: Saved) -> Saved:
    """Return the contents with another file's config. A loss that was saved with the weights is kept."""
    return saved._replace(
        container=f"{saved.container} and {flag('architecture')}",
        config=architecture.config,
        compiled=saved.compiled or architecture.compiled,
        version=architecture.version or saved.version,
        backend=saved.backend or architecture.backend,
        assets=saved.assets or architecture.assets,
    )


def _optimizer_state(file: h5py.File) -> tuple[Array, ...]:
    """Return the optimiser's variables, which HDF5 models list by name and the newer containers number."""
    if isinstance(group := file.get("optimizer_weights"), h5py.Group):
        stored, names = arrays_in(group), dict.fromkeys(_name_list(group, "weight_names") or ())
        return tuple(_weight_array(stored.pop(name)) for name in names if name in stored)
    return tuple(array for _, array in sorted(_numbered_variables(file).items()))


def _numbered_variables(file: h5py.File) -> dict[int, Array]:
    group = file.get("optimizer/vars", file.get("optimizer\\vars"))
    stored = arrays_in(group) if isinstance(group, h5py.Group) else {}
    return {int(name): _weight_array(stored[name]) for name in stored if name.isdecimal() and len(name) < 10}


def _backend_of_optimizer(file: h5py.File) -> str | None:
    """Return the backend's name, as far as the step count tells: it is int64 on TensorFlow alone."""
    count = file.get("optimizer/vars/0")
    is_int32 = isinstance(count, h5py.Dataset) and count.shape == () and count.dtype == np.int32
    return JAX_OR_TORCH if is_int32 else None


def _json_attribute(file: h5py.File, name: str) -> Any:
    text = read_attribute(file, name)
    return None if text is None else parse_json(typed(text, str, name), name)


def _name_list(group: h5py.Group, attribute: str) -> list[str] | None:
    """Return an attribute's names. A long list is split into `layer_names0`, `layer_names1`, ..."""
    numbered = takewhile(group.attrs.__contains__, (f"{attribute}{index}" for index in count()))
    parts = [attribute] if attribute in group.attrs else list(numbered)
    if not parts:
        return None
    lists = [typed(read_attribute(group, part) or [], list, f"{part} of {group.name}") for part in parts]
    return [typed(name, str, f"a name in {attribute}") for names in lists for name in names]


def _listed_arrays(parent: h5py.Group, layer: str, unread: dict[str, h5py.Dataset]) -> NamedArrays:
    """Return a layer's arrays. Each leaves `unread`, so that no list can have one read many times."""
    group = parent.get(layer) if is_storable(layer) else None
    if not isinstance(group, h5py.Group):
        raise InputError(f"the weights of layer {layer!r} are listed but not stored")
    arrays = []
    for name in _name_list(group, "weight_names") or []:
        dataset = unread.pop("/".join(filter(None, f"{layer}/{name}".split("/"))), None)
        if dataset is None:
            raise InputError(f"the array {name!r} of layer {layer!r} is listed twice, or is not stored")
        arrays.append((name, _weight_array(dataset)))
    return arrays


def _walked_arrays(file: h5py.File) -> dict[str, Array]:
    arrays = {}
    for path, dataset in arrays_in(file).items():
        # Keras 2 joins paths with the system's separator, and 2.14 has another name for `layers`.
        parts = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers").split("/")
        if parts[-2:-1] == ["vars"] and _NOT_WEIGHTS.isdisjoint(parts):
            arrays["/".join(parts)] = _weight_array(dataset)
    return arrays


def _weight_array(dataset: h5py.Dataset) -> Array:
    """Return its values. HDF5 has no bfloat16, so Keras stores that as opaque pairs of bytes."""
    if dataset.shape and dataset.dtype == np.dtype("V2"):
        return read_from(InHdf5(dataset.name), from_bfloat16(dataset[()]))
    return read_array(dataset)
