"""Opens the data's file, and the targets' if they have one, and finds the rows of each input and output."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.archives import NpzArray, container_of, open_npz, read_npy
from hesscli.loaders.data.options import TABLE_FORMAT, THE_INPUT, DataOptions, split_list
from hesscli.loaders.data.records import FoundData, Preparation, read_preparation, stored_arrays
from hesscli.loaders.data.rows import MemoryArray, Rows, listed, matching_name, quoted
from hesscli.loaders.data.tables.table import table_format
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.network.records import Input
from hesscli.spelling import option

_TARGET_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_TRAINING_SPLIT = "train"
_SPLIT_OF_X = re.compile(r"x_(\w+)|(\w+)[_/]x", re.IGNORECASE)


def find_data(
    source: Path | None,
    inputs: Sequence[Input],
    outputs: Sequence[str],
    options: DataOptions,
    usual: Preparation | None = None,
) -> FoundData:
    """Return the rows in a file, or with no `source` in `options.data`. `usual` is the packed record."""
    usual = usual or Preparation()
    target_file = _target_file(options)
    elsewhere = target_file is not None or options.target == (THE_INPUT,)
    own = replace(options, target=()) if elsewhere else options
    tables = [path for path in (source, target_file) if path is not None and table_format(path)]
    if not tables:
        options.refuse(*TABLE_FORMAT, to="arrays, only to tables")
    if source is not None and source in tables:
        from hesscli.loaders.data.tables.columns import find_in_table

        found = find_in_table(source, inputs, () if elsewhere else outputs, own, usual)
    else:
        options.refuse("drop", to="arrays, only to a table's columns")
        found = _find_in_arrays(source, [x.name for x in inputs], () if elsewhere else outputs, own, usual)
        if options.target:  # what was recorded is about other targets
            found = replace(found, preparation=replace(found.preparation, target=(), classes={}))
    found = replace(found, files=() if source is None else (source,))
    if target_file is not None:
        targets = _targets_in(target_file, outputs, options, len(found.inputs[0].values))
        return replace(found, targets=targets, files=(*found.files, target_file))
    if elsewhere:
        if THE_INPUT in found.preparation.features and len(found.preparation.features) > 1:
            word = option("target", THE_INPUT)
            raise InputError(f"{word} could mean all the inputs, or that column of {source}; rename it")
        preparation = replace(found.preparation, target=(THE_INPUT,))
        return replace(found, targets=(None,) * len(outputs), preparation=preparation)
    return found


def _find_in_arrays(
    source: Path | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    options: DataOptions,
    usual: Preparation,
) -> FoundData:
    if source is None:
        assert isinstance(options.data, dict)
        return _NamedArrays(options.data, "the data", MemoryArray.read).find(inputs, outputs, options, usual)
    if container_of(source) == "npy":
        options.refuse("features", "split", to=f"{source}, which holds one array")
        if options.target:
            target = option("target", options.target[0])
            raise InputError(f"{source} holds only the inputs, and {target} is not a file")
        return FoundData(_the_only_array(source, inputs, "takes"), (None,) * len(outputs))
    with _open_arrays(source) as (arrays, record):
        found = arrays.find(inputs, outputs, options, usual)
        preparation, notes = read_preparation(record, len(inputs), len(outputs))
    return replace(found, notes=(*notes, *found.notes), preparation=preparation) if record else found


def _target_file(options: DataOptions) -> Path | None:
    """Return the file that the target names, if it looks like a path. A bare word is a column or an array."""
    if len(options.target) != 1:
        return None
    path = Path(word := options.target[0])
    exists = os.path.isfile(word)  # noqa: PTH113 (Path.is_file raises for a name that is too long)
    return path if path.suffix.lower() in _TARGET_SUFFIXES or (exists and path.stem != word) else None


def _targets_in(
    path: Path, outputs: Sequence[str], options: DataOptions, count: int
) -> tuple[Rows | None, ...]:
    if table_format(path):
        from hesscli.loaders.data.tables.columns import targets_in_table

        return targets_in_table(path, outputs, options, count)
    if container_of(path) == "npy":
        return _the_only_array(path, outputs, "gives")
    with _open_arrays(path) as (arrays, _):
        return arrays.targets(outputs, options.split)


@contextmanager
def _open_arrays(path: Path) -> Iterator[tuple["_NamedArrays", Mapping[str, Any]]]:
    """Yield the arrays of an .npz or HDF5 file, and the record of their preparation if they are packed."""
    if container_of(path) == "zip":
        with open_npz(path) as members:
            yield _NamedArrays(members, str(path), NpzArray.read), {}
    else:
        with open_hdf5(path) as file:
            rows, record = stored_arrays(file)
            yield _NamedArrays(rows or arrays_in(file), str(path), read_array), record


def held_out_split(path: Path) -> str | None:
    """Return the validation split of a file of arrays, or else its test split; None if it has neither."""
    if not path.is_file() or container_of(path) not in ("zip", "hdf5"):
        return None
    with _open_arrays(path) as (arrays, _):
        names = [re.split("[_/]", name.lower()) for name in arrays.arrays]
    splits = {end for parts in names if len(parts) > 1 for end in (parts[0], parts[-1])}
    return next((split for split in ("val", "valid", "validation", "test") if split in splits), None)


def _the_only_array(path: Path, ends: Sequence[str], verb: str) -> tuple[Rows]:
    if len(ends) > 1:
        raise InputError(f"{path} holds one array, and the model {verb} {listed(ends)}; use an .npz file")
    return (Rows.of(read_npy(path), str(path)),)


class _NamedArrays:
    """An .npz or HDF5 file's arrays, or those in memory. Only those that are used are `read`."""

    def __init__(self, arrays: Mapping[str, Any], where: str, read: Callable[[Any], Array]) -> None:
        self.arrays, self.where, self.read = arrays, where, read
        self.used: set[str] = set()

    def find(
        self, inputs: Sequence[str], outputs: Sequence[str], options: DataOptions, usual: Preparation
    ) -> FoundData:
        """Return the rows of the inputs and outputs so named, from the `usual` arrays if all are here."""
        if all(self._chosen_key(name, options.split) for name in (*usual.input_arrays, *usual.target_arrays)):
            target = options.target or (usual.target_arrays if outputs else ())
            options = replace(options, features=options.features or usual.input_arrays, target=target)
        input_keys = self._keys(options.features, inputs, "x", options.split, False)
        if None in input_keys:
            raise InputError(self._no_input(inputs, options.split))
        target_keys = self._keys(options.target, outputs, "y", options.split, False)
        training_inputs: tuple[Rows, ...] = ()
        notes = [f"The {options.split} split is used."] if options.split else []
        if options.standardize and options.split not in (None, _TRAINING_SPLIT):
            keys = self._keys(options.features, inputs, "x", _TRAINING_SPLIT, True)
            training_inputs = () if None in keys else tuple(self._rows(key) for key in keys if key)
        found_inputs = tuple(self._rows(key) for key in input_keys if key)
        targets = tuple(None if key is None else self._rows(key) for key in target_keys)
        if outputs and (unused := [name for name in self.arrays if name not in self.used]):
            notes.append(f"Arrays not used: {listed(unused)}.")
        first = self.arrays[input_keys[0] or ""]
        done = Preparation(
            features=first.column_names() if isinstance(first, MemoryArray) and len(inputs) == 1 else (),
            input_arrays=tuple(split_list(options.features, self.arrays)),
            target_arrays=tuple(split_list(options.target, self.arrays)),
        )
        return FoundData(found_inputs, targets, "file", tuple(notes), done, training_inputs)

    def targets(self, outputs: Sequence[str], split: str | None) -> tuple[Rows | None, ...]:
        """Return the targets in a file of targets, where a lone array needs no particular name."""
        lone = len(self.arrays) == len(outputs) == 1
        keys = list(self.arrays) if lone else self._keys((), outputs, "y", split, True)
        if not any(keys):
            wanted = "y" if len(outputs) == 1 else " and ".join(outputs)
            raise InputError(f"{self.where} needs the targets as {wanted}, and holds: {listed(self.arrays)}")
        return tuple(None if key is None else self._rows(key) for key in keys)

    def _keys(
        self, chosen: tuple[str, ...], layers: Sequence[str], generic: str, split: str | None, exact: bool
    ) -> list[str | None]:
        """Return each layer's array. If `exact`, the `chosen` names count only within the split."""
        if not chosen:
            if len(layers) != 1:
                return [self._key(layer, split) for layer in layers]
            own = None if layers[0] in ("x", "y") and generic in self.arrays else self._key(layers[0], split)
            return [own or self._key(generic, split)]
        names, what = split_list(chosen, self.arrays), option("features" if generic == "x" else "target")
        if len(names) != len(layers):
            raise InputError(f"{what} names {len(names)} arrays, and needs one for each of: {listed(layers)}")
        keys = [self._key(name, split) if exact else self._chosen_key(name, split) for name in names]
        if not exact and None in keys:
            raise InputError(
                f"{what} {quoted(names[keys.index(None)])} is not an array in {self.where}, which holds:"
                f" {listed(self.arrays)}"
            )
        return keys

    def _chosen_key(self, name: str, split: str | None) -> str | None:
        return self._key(name, split) or self._key(name, None)

    def _key(self, name: str, split: str | None) -> str | None:
        forms = [f"{name}_{split}", f"{split}_{name}", f"{split}/{name}"] if split else [name]
        return next(filter(None, (matching_name(form, self.arrays) for form in forms)), None)

    def _rows(self, key: str) -> Rows:
        array = self.read(self.arrays[key])
        if key in self.used:  # an input that is also a target must not be scaled in place
            array.flags.writeable = False
        self.used.add(key)
        return Rows.of(array, f"{quoted(key)} in {self.where}")

    def _no_input(self, inputs: Sequence[str], split: str | None) -> str:
        if splits := {m[1] or m[2] for name in self.arrays if (m := _SPLIT_OF_X.fullmatch(name))}:
            choices = " or ".join(option("split", name) for name in sorted(splits, reverse=True))
            return f"{self.where} holds splits: choose one with {choices}"
        if split:
            return f"{self.where} has no split {quoted(split)}; its arrays are: {listed(self.arrays)}"
        wanted = "x" if len(inputs) == 1 else " and ".join(inputs)
        return (
            f"{self.where} needs the inputs as {wanted}, and holds: {listed(self.arrays)};"
            f" choose arrays with {option('features', 'NAME')} {option('target', 'NAME')}"
        )
