"""Opens whatever `--data` and `--target` name, and finds in it the rows for each input and output."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hesscli.errors import InputError
from hesscli.loaders.archives import NpzArray, open_npz, read_npy
from hesscli.loaders.data import stored
from hesscli.loaders.data.in_memory import MemoryArray
from hesscli.loaders.data.named_arrays import NamedArrays
from hesscli.loaders.data.options import TABLE_FORMAT, THE_INPUT, DataOptions
from hesscli.loaders.data.records import FoundData, Preparation
from hesscli.loaders.data.rows import Rows, listed
from hesscli.loaders.data.tables import is_table
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.loaders.signatures import container_of
from hesscli.network.records import Input

_TARGET_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")


def find_data(
    source: Path | None,
    inputs: Sequence[Input],
    outputs: Sequence[str],
    options: DataOptions,
    usual: Preparation | None = None,
) -> FoundData:
    """From a file, or with no `source` from `options.data`. `usual` tells what the packed rows were."""
    usual = usual or Preparation()
    target_file = _target_file(options)
    elsewhere = target_file is not None or options.target == (THE_INPUT,)
    own = replace(options, target=()) if elsewhere else options
    tables = [path for path in (source, target_file) if path is not None and is_table(path)]
    if not tables:
        options.refuse(*TABLE_FORMAT, to="arrays, only to tables")
    if source in tables:
        from hesscli.loaders.data.tables.columns import find_in_table

        assert source is not None
        found = find_in_table(source, inputs, () if elsewhere else outputs, own, usual)
    else:
        options.refuse("drop", to="arrays, only to a table's columns")
        found = _find_in_arrays(source, [x.name for x in inputs], () if elsewhere else outputs, own, usual)
    if options.target and source not in tables:  # what was recorded is about other targets
        found = replace(found, preparation=replace(found.preparation, target=(), classes={}))
    found = replace(found, files=() if source is None else (source,))
    if target_file is not None:
        targets = _targets_in(target_file, outputs, options, len(found.inputs[0].values))
        return replace(found, targets=targets, files=(*found.files, target_file))
    if elsewhere:
        if THE_INPUT in found.preparation.features and len(found.preparation.features) > 1:
            raise InputError(
                f"--target input could mean all the inputs, or that column of {source}; rename it"
            )
        preparation = replace(found.preparation, target=(THE_INPUT,))
        return replace(found, targets=(None,) * len(outputs), preparation=preparation)
    return found


def stored_preparation(path: Path, inputs: int, outputs: int) -> Preparation | None:
    """How the rows in a model's own file were prepared; None if it holds no rows."""
    if not path.is_file() or container_of(path) != "hdf5":
        return None
    with open_hdf5(path) as file:
        arrays = stored.stored_arrays(file)
        return stored.read_preparation(arrays, inputs, outputs)[0] if stored.rows_among(arrays) else None


def _find_in_arrays(
    source: Path | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    options: DataOptions,
    usual: Preparation,
) -> FoundData:
    if source is None:
        assert isinstance(options.data, dict)
        return NamedArrays(options.data, "the data", MemoryArray.read).find(inputs, outputs, options, usual)
    container = container_of(source)
    if container == "zip":
        with open_npz(source) as members:
            return NamedArrays(members, str(source), NpzArray.read).find(inputs, outputs, options, usual)
    if container == "npy":
        options.refuse("features", "split", to=f"{source}, which holds one array")
        if options.target:
            raise InputError(
                f"{source} holds only the inputs, and --target {options.target[0]} is not a file"
            )
        if len(inputs) > 1:
            raise InputError(
                f"{source} holds one array, and the model takes {listed(inputs)}; use an .npz file"
            )
        return FoundData((Rows.of(read_npy(source), str(source)),), (None,) * len(outputs))
    with open_hdf5(source) as file:
        arrays = stored.stored_arrays(file)
        rows = stored.rows_among(arrays) or arrays_in(file)
        found = NamedArrays(rows, str(source), read_array).find(inputs, outputs, options, usual)
        preparation, notes = stored.read_preparation(arrays, len(inputs), len(outputs))
    recorded = len(stored.rows_among(arrays)) < len(arrays)
    return replace(
        found, notes=(*notes, *found.notes), preparation=preparation if recorded else found.preparation
    )


def _target_file(options: DataOptions) -> Path | None:
    """`--target` names a file if it looks like a path. A bare word is always a column or an array."""
    if len(options.target) != 1:
        return None
    path = Path(word := options.target[0])
    exists = os.path.isfile(word)  # noqa: PTH113 (Path.is_file raises for a name that is too long)
    return path if path.suffix.lower() in _TARGET_SUFFIXES or (exists and path.stem != word) else None


def _targets_in(
    path: Path, outputs: Sequence[str], options: DataOptions, count: int
) -> tuple[Rows | None, ...]:
    if is_table(path):
        from hesscli.loaders.data.tables.columns import targets_in_table

        return targets_in_table(path, outputs, options, count)
    if (container := container_of(path)) == "npy":
        return _the_only_array(Rows.of(read_npy(path), str(path)), outputs)
    if container == "zip":
        with open_npz(path) as members:
            return NamedArrays(members, str(path), NpzArray.read).targets(outputs, options.split)
    with open_hdf5(path) as file:
        arrays = stored.rows_among(stored.stored_arrays(file)) or arrays_in(file)
        return NamedArrays(arrays, str(path), read_array).targets(outputs, options.split)


def _the_only_array(rows: Rows, outputs: Sequence[str]) -> tuple[Rows]:
    if len(outputs) > 1:
        raise InputError(
            f"{rows.origin} holds one array, and the model gives {listed(outputs)}; use an .npz file"
        )
    return (rows,)
