"""Opens the data's file or folder, and any other with the targets or the weights, and finds their rows."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hesscli.errors import InputError
from hesscli.loaders.archives import NpzArray, container_of, open_npz, read_npy
from hesscli.loaders.data.named_arrays import NamedArrays
from hesscli.loaders.data.options import NO_WEIGHTS, SAMPLE_WEIGHT, TABLE_FORMAT, THE_INPUT, DataOptions
from hesscli.loaders.data.records import FoundData, Preparation, WantedRows
from hesscli.loaders.data.rows import Rows, listed
from hesscli.loaders.data.storage import read_preparation, read_rows, stored_arrays
from hesscli.loaders.data.tables.table import table_format
from hesscli.loaders.data.weighting import NOTE_OPENINGS
from hesscli.loaders.hdf5 import arrays_in, open_hdf5, read_array
from hesscli.spelling import option

_FILE_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_OF_COLUMNS = ("drop", "one_hot", "drop_first", "scale_columns")  # only a table's columns can serve them


def find_data(
    source: Path | None, wanted: WantedRows, options: DataOptions, usual: Preparation, seed: int = 0
) -> FoundData:
    """Return the rows in a file, or with no `source` in `options.data`. `usual` is the packed record."""
    target_file, weight_file = _named_file(options.target), _named_file(options.sample_weight)
    here, own = wanted, options
    if target_file or options.target == (THE_INPUT,):
        here, own = here._replace(targets=()), replace(own, target=())
    if weight_file or isinstance(options.sample_weight, dict):
        here, own = here._replace(weights=()), replace(own, sample_weight=())
    if not any(path and table_format(path) for path in (source, target_file, weight_file)):
        options.refuse(*TABLE_FORMAT, to="arrays, only to tables")
    reads_all = target_file or here.weights != wanted.weights or options.needs_statistics
    found = _find_in(source, here, own, usual, None if reads_all else seed)
    if options.target and not found.from_table:  # what was recorded is about other targets
        done = replace(found.preparation, target=(), classes={}, target_scalings={})
        found = replace(found, preparation=done)
    found = replace(found, files=tuple(filter(None, (source, target_file, weight_file))))
    count = len(found.inputs[0].values)
    if here.weights != wanted.weights:
        found = replace(found, weights=_weights_in(weight_file, wanted, options, count))
    if target_file:
        return replace(found, targets=_targets_in(target_file, wanted.targets, options, count))
    if options.target == (THE_INPUT,):
        if THE_INPUT in found.preparation.features and len(found.preparation.features) > 1:
            word = option("target", THE_INPUT)
            raise InputError(f"{word} could mean all the inputs, or that column of {source}; rename it")
        preparation = replace(found.preparation, target=(THE_INPUT,))
        return replace(found, targets=(None,) * len(wanted.targets), preparation=preparation)
    return found


def is_table(source: Path | None, wanted: WantedRows, options: DataOptions, usual: Preparation) -> bool:
    """Return whether the rows are a table's. A data frame is one where an array could not serve."""
    if source is not None:
        return table_format(source) is not None
    if (x := options.data.get("x")) is None or not x.column_names():
        return False
    has_targets = options.data.keys() == {"x"} and wanted.targets and (options.target or usual.target)
    return bool(has_targets or options.given(*_OF_COLUMNS) or usual.categories or len(wanted.inputs) > 1)


def _find_in(
    source: Path | None, wanted: WantedRows, options: DataOptions, usual: Preparation, seed: int | None
) -> FoundData:
    if is_table(source, wanted, options, usual):
        from hesscli.loaders.data.tables.columns import find_in_table

        if source is not None:
            return find_in_table(source, wanted, options, usual)
        frame, others = options.data["x"], NamedArrays.in_memory(options.data, wanted)
        targets = others.targets(wanted.targets, None) if "y" in options.data and wanted.targets else ()
        weights = {} if options.sample_weight else others.weights(wanted.weights, (), None)
        rest = wanted._replace(targets=() if targets else wanted.targets)
        found = find_in_table(frame, rest, options, usual)
        return replace(found, targets=targets or found.targets, weights=weights or found.weights)
    options.refuse(*_OF_COLUMNS, to="arrays, only to a table's columns")
    if source is None:
        return NamedArrays.in_memory(options.data, wanted).find(wanted, options, usual)
    is_folder = os.path.isdir(source)  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
    if not is_folder and container_of(source) != "npy":
        return _find_in_archive(source, wanted, options, usual)
    if options.sample_weight not in ((), (NO_WEIGHTS,)):
        given = option("sample_weight", options.sample_weight[0])
        raise InputError(f"{source} holds no weights, and {given} is not a file")
    if is_folder:
        from hesscli.loaders.data.images import find_in_folder

        return find_in_folder(source, wanted, options, usual, seed)
    options.refuse("features", "split", to=f"{source}, which holds one array")
    if options.target:
        target = option("target", options.target[0])
        raise InputError(f"{source} holds only the inputs, and {target} is not a file")
    inputs = _the_only_array(source, [x.name for x in wanted.inputs], "takes", wanted.inputs[0].is_text)
    return FoundData(inputs, (None,) * len(wanted.targets))


def _find_in_archive(source: Path, wanted: WantedRows, options: DataOptions, usual: Preparation) -> FoundData:
    with _open_arrays(source) as (arrays, record):
        found = arrays.find(wanted, options, usual)
        done, notes = read_preparation(record, len(wanted.inputs), len(wanted.targets))
    if not record:
        return found
    if not found.weights:  # they were left out, and with them those of the classes
        done = replace(done, class_weights=(), weight_columns=(), weight_arrays=())
    notes = tuple(note for note in notes if not note.startswith(NOTE_OPENINGS))  # these are made anew
    return replace(found, notes=(*notes, *found.notes), preparation=done)


def _named_file(words: tuple[str, ...] | Mapping[str, Any]) -> Path | None:
    """Return the file that an option names, if it looks like a path. A bare word is a column or an array."""
    if isinstance(words, Mapping) or len(words) != 1:
        return None
    path = Path(word := words[0])
    exists = os.path.isfile(word)  # noqa: PTH113 (Path.is_file raises for a name that is too long)
    return path if path.suffix.lower() in _FILE_SUFFIXES or (exists and path.stem != word) else None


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


def _weights_in(path: Path | None, wanted: WantedRows, options: DataOptions, count: int) -> dict[int, Rows]:
    """Return the weights by output, from a file of their own or else from the caller's arrays."""
    if path is None:
        return NamedArrays.in_memory(options.sample_weight, wanted).weights(wanted.weights, (), None)
    if table_format(path) or container_of(path) == "npy":
        (rows,) = _targets_in(path, [SAMPLE_WEIGHT], replace(options, classes={}), count)
        return {index: rows for index in range(len(wanted.weights)) if rows}
    with _open_arrays(path) as (arrays, _):
        lone = tuple(arrays.arrays) if len(arrays.arrays) == 1 else ()
        weights = arrays.weights(wanted.weights, lone, options.split)
    if not weights:
        raise InputError(f"{path} needs the weights as {SAMPLE_WEIGHT}, and holds: {listed(arrays.arrays)}")
    return weights


@contextmanager
def _open_arrays(path: Path) -> Iterator[tuple[NamedArrays, Mapping[str, Any]]]:
    """Yield the arrays of an .npz or HDF5 file, and the record of their preparation if they are packed."""
    if container_of(path) == "zip":
        with open_npz(path) as members:
            yield NamedArrays(members, str(path), NpzArray.read), {}
    else:
        with open_hdf5(path) as file:
            rows, record = stored_arrays(file)
            yield NamedArrays(rows or arrays_in(file), str(path), read_rows if record else read_array), record


def held_out_split(path: Path) -> str | None:
    """Return the validation split of a file of arrays or a folder, or else its test split, or else None."""
    splits = set()
    if path.is_dir():
        splits = {entry.name for entry in path.glob("*/")}
    elif path.is_file() and container_of(path) in ("zip", "hdf5"):
        with _open_arrays(path) as (arrays, _):
            names = [re.split("[_/]", name.lower()) for name in arrays.arrays]
        splits = {end for parts in names if len(parts) > 1 for end in (parts[0], parts[-1])}
    return next((split for split in ("val", "valid", "validation", "test") if split in splits), None)


def _the_only_array(path: Path, ends: Sequence[str], verb: str, verbatim: bool = False) -> tuple[Rows]:
    if len(ends) > 1:
        raise InputError(f"{path} holds one array, and the model {verb} {listed(ends)}; use an .npz file")
    return (Rows.of(read_npy(path), str(path), verbatim),)
