"""Finds each input's and output's array by name, in an .npz or HDF5 file or in memory."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.in_memory import MemoryArray
from hesscli.loaders.data.options import DataOptions, split_list
from hesscli.loaders.data.records import FoundData, Preparation
from hesscli.loaders.data.rows import Rows, listed, quoted

TRAINING_SPLIT = "train"
_SPLIT_OF_X = re.compile(r"x_(\w+)|(\w+)[_/]x", re.IGNORECASE)


class NamedArrays:
    def __init__(self, arrays: Mapping[str, Any], where: str, read: Callable[[Any], Array]) -> None:
        """`read` turns a value of `arrays` into an array. Only those that are used are read."""
        self.arrays, self.where, self.read = arrays, where, read
        self.used: set[str] = set()

    def find(
        self, inputs: Sequence[str], outputs: Sequence[str], options: DataOptions, usual: Preparation
    ) -> FoundData:
        """`inputs` and `outputs` are the model's names. The `usual` arrays are taken if all are here."""
        if all(self._chosen_key(name, options.split) for name in (*usual.input_arrays, *usual.target_arrays)):
            target = options.target or (usual.target_arrays if outputs else ())
            options = replace(options, features=options.features or usual.input_arrays, target=target)
        input_keys = self._keys(options.features, inputs, "x", options.split, "--features")
        if None in input_keys:
            raise InputError(self._no_input(inputs, options.split))
        target_keys = self._keys(options.target, outputs, "y", options.split, "--target")
        training_inputs: tuple[Rows, ...] = ()
        notes = [f"The {options.split} split is used."] if options.split else []
        if options.standardize and options.split not in (None, TRAINING_SPLIT):
            keys = self._keys(options.features, inputs, "x", TRAINING_SPLIT, None)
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
        """For a file that holds only targets, where a lone array needs no particular name."""
        lone = len(self.arrays) == len(outputs) == 1
        keys = list(self.arrays) if lone else self._keys((), outputs, "y", split, None)
        if not any(keys):
            wanted = "y" if len(outputs) == 1 else " and ".join(outputs)
            raise InputError(f"{self.where} needs the targets as {wanted}, and holds: {listed(self.arrays)}")
        return tuple(None if key is None else self._rows(key) for key in keys)

    def _keys(
        self,
        chosen: tuple[str, ...],
        layers: Sequence[str],
        generic: str,
        split: str | None,
        flag: str | None,
    ) -> list[str | None]:
        if not chosen:
            if len(layers) != 1:
                return [self._key(layer, split) for layer in layers]
            own = None if layers[0] in ("x", "y") and generic in self.arrays else self._key(layers[0], split)
            return [own or self._key(generic, split)]
        names = split_list(chosen, self.arrays)
        if len(names) != len(layers):
            raise InputError(f"{flag} names {len(names)} arrays, and needs one for each of: {listed(layers)}")
        keys = [self._chosen_key(name, split) if flag else self._key(name, split) for name in names]
        if flag and None in keys:
            raise InputError(
                f"{flag} {quoted(names[keys.index(None)])} is not an array in {self.where}, which holds:"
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
        splits = sorted(
            {m[1] or m[2] for name in self.arrays if (m := _SPLIT_OF_X.fullmatch(name))}, reverse=True
        )
        if splits:
            flags = " or ".join(f"--split {name}" for name in splits)
            return f"{self.where} holds splits: choose one with {flags}"
        if split:
            return f"{self.where} has no split {quoted(split)}; its arrays are: {listed(self.arrays)}"
        wanted = "x" if len(inputs) == 1 else " and ".join(inputs)
        return (
            f"{self.where} needs the inputs as {wanted}, and holds: {listed(self.arrays)};"
            " choose arrays with --features NAME --target NAME"
        )


def matching_name(wanted: str, names: Collection[str]) -> str | None:
    """The name as written, or else the only one that differs from it in letter case alone."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.casefold() == wanted.casefold()]
    if len(alike) > 1:
        raise InputError(f"{quoted(wanted)} could be any of {listed(map(quoted, alike))}")
    return alike[0] if alike else None
