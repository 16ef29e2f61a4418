"""Finds each input's, output's and weight's array by its name, in an .npz or HDF5 file or in memory."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.options import (
    BALANCED,
    NO_WEIGHTS,
    SAMPLE_WEIGHT,
    TRAINING_SPLIT,
    DataOptions,
    split_list,
)
from hesscli.loaders.data.records import FoundData, Preparation, WantedRows
from hesscli.loaders.data.rows import MemoryArray, Rows, listed, matching_name, quoted
from hesscli.spelling import option

_SPLIT_OF_X = re.compile(r"x_(\w+)|(\w+)[_/]x", re.IGNORECASE)


class NamedArrays:
    """Only the arrays that are used are `read`."""

    def __init__(self, arrays: Mapping[str, Any], where: str, read: Callable[[Any], Array]) -> None:
        self.arrays, self.where, self.read = arrays, where, read
        self.used: set[str] = set()

    @classmethod
    def in_memory(cls, given: Mapping[str, MemoryArray], wanted: WantedRows) -> "NamedArrays":
        """Return a caller's arrays. As in Keras, x, y and the weights may each be a list or a mapping."""
        arrays = dict(given)
        inputs = [x.name for x in wanted.inputs]
        for name, ends in (("x", inputs), ("y", wanted.targets), (SAMPLE_WEIGHT, wanted.weights)):
            if name in given and name not in ends and isinstance(given[name].source, dict):
                parts = _by_name(given[name].source[given[name].key], ends)
                if parts is not None:
                    prefix = f"{name}/" if name == SAMPLE_WEIGHT else ""
                    del arrays[name]
                    arrays |= {f"{prefix}{k}": MemoryArray(parts, k) for k in parts if parts[k] is not None}
        return cls(arrays, "the data", MemoryArray.read)

    def find(self, wanted: WantedRows, options: DataOptions, usual: Preparation) -> FoundData:
        """Return the rows of the inputs and outputs so named, from the `usual` arrays if all are here."""
        inputs, outputs, split = [x.name for x in wanted.inputs], wanted.targets, options.split
        if all(self._chosen_key(name, split) for name in (*usual.input_arrays, *usual.target_arrays)):
            target = options.target or (usual.target_arrays if outputs else ())
            options = replace(options, features=options.features or usual.input_arrays, target=target)
        if all(name == NO_WEIGHTS or self._chosen_key(name, split) for name in usual.weight_arrays):
            options = replace(options, sample_weight=options.sample_weight or usual.weight_arrays)
        input_keys = self._keys(options.features, inputs, "x", split, False)
        if None in input_keys:
            raise InputError(self._no_input(inputs, split))
        target_keys = self._keys(options.target, outputs, "y", split, False)
        found_inputs = self._inputs(input_keys, wanted)
        targets = tuple(None if key is None else self._rows(key) for key in target_keys)
        weights = self.weights(wanted.weights, options.sample_weight, split)
        training_inputs, training_targets = self._training_split(wanted, options)
        notes = [f"The {split} split is used."] if split else []
        if outputs and (unused := [name for name in self.arrays if name not in self.used]):
            notes.append(f"Arrays not used: {listed(unused)}.")
        first = self.arrays[input_keys[0] or ""]
        done = Preparation(
            features=first.column_names() if isinstance(first, MemoryArray) and len(inputs) == 1 else (),
            input_arrays=tuple(split_list(options.features, self.arrays)),
            target_arrays=tuple(split_list(options.target, self.arrays)),
            weight_arrays=tuple(split_list(options.sample_weight, self.arrays)) if weights else (),
        )
        found = FoundData(found_inputs, targets, "file", tuple(notes), done, training_inputs)
        return replace(found, weights=weights, training_targets=training_targets)

    def targets(self, outputs: Sequence[str], split: str | None) -> tuple[Rows | None, ...]:
        """Return the targets in a file of targets, where a lone array needs no particular name."""
        lone = len(self.arrays) == len(outputs) == 1
        keys = list(self.arrays) if lone else self._keys((), outputs, "y", split, True)
        if not any(keys):
            wanted = "y" if len(outputs) == 1 else " and ".join(outputs)
            raise InputError(f"{self.where} needs the targets as {wanted}, and holds: {listed(self.arrays)}")
        return tuple(None if key is None else self._rows(key) for key in keys)

    def weights(self, outputs: Sequence[str], chosen: tuple[str, ...], split: str | None) -> dict[int, Rows]:
        """Return the sample weights by output: one array for them all, or one each, `chosen` or by name."""
        if not outputs:
            return {}
        names = split_list(chosen, self.arrays)
        if len(names) not in (0, 1, len(outputs)):
            raise InputError(
                f"{option('sample_weight')} names {len(names)} arrays, and needs one, or one for each of:"
                f" {listed(outputs)}"
            )
        keys = [None if n == NO_WEIGHTS else self._required_key(n, split, "sample_weight") for n in names]
        keys = keys or self._weight_keys(outputs, split)
        rows = {key: self._rows(key) for key in dict.fromkeys(keys) if key}
        return {index: rows[key] for index, key in enumerate(keys * (len(outputs) // len(keys))) if key}

    def _weight_keys(self, outputs: Sequence[str], split: str | None) -> list[str | None]:
        """Return the arrays that are weights unasked. Those named for no split are the training split's."""
        key = self._chosen_key if split == TRAINING_SPLIT else self._key
        own = [key(f"{SAMPLE_WEIGHT}/{output}", split) for output in outputs]
        for name in self.arrays:
            if name.startswith(f"{SAMPLE_WEIGHT}/") and name not in own and not split:
                raise InputError(
                    f"{quoted(name)} in {self.where} names none of the outputs: {listed(outputs)}"
                )
        shared = key(SAMPLE_WEIGHT, split)
        return [name or (None if shared in self.used else shared) for name in own]

    def _training_split(
        self, wanted: WantedRows, options: DataOptions
    ) -> tuple[tuple[Rows, ...], dict[int, Rows]]:
        """Return those of its inputs and targets whose statistics the rows of another split need."""
        inputs: tuple[Rows, ...] = ()
        targets = {}
        if options.split not in (None, TRAINING_SPLIT):
            if options.needs_statistics:
                names = [x.name for x in wanted.inputs]
                keys = self._keys(options.features, names, "x", TRAINING_SPLIT, True)
                inputs = () if None in keys else self._inputs(keys, wanted)
            if (inputs and options.scale_target) or options.class_weight == BALANCED:
                keys = self._keys(options.target, wanted.targets, "y", TRAINING_SPLIT, True)
                targets = {index: self._rows(key) for index, key in enumerate(keys) if key}
        return inputs, targets

    def _keys(
        self, chosen: tuple[str, ...], layers: Sequence[str], generic: str, split: str | None, exact: bool
    ) -> list[str | None]:
        """Return each layer's array. If `exact`, the `chosen` names count only within the split."""
        if not chosen:
            if len(layers) != 1:
                return [self._key(layer, split) for layer in layers]
            own = None if layers[0] in ("x", "y") and generic in self.arrays else self._key(layers[0], split)
            return [own or self._key(generic, split)]
        names, keyword = split_list(chosen, self.arrays), "features" if generic == "x" else "target"
        if len(names) != len(layers):
            raise InputError(
                f"{option(keyword)} names {len(names)} arrays, and needs one for each of: {listed(layers)}"
            )
        return [self._key(n, split) if exact else self._required_key(n, split, keyword) for n in names]

    def _required_key(self, name: str, split: str | None, keyword: str) -> str:
        if (key := self._chosen_key(name, split)) is None:
            raise InputError(
                f"{option(keyword)} {quoted(name)} is not an array in {self.where}, which holds:"
                f" {listed(self.arrays)}"
            )
        return key

    def _chosen_key(self, name: str, split: str | None) -> str | None:
        return self._key(name, split) or self._key(name, None)

    def _key(self, name: str, split: str | None) -> str | None:
        forms = [f"{name}_{split}", f"{split}_{name}", f"{split}/{name}"] if split else [name]
        return next(filter(None, (matching_name(form, self.arrays) for form in forms)), None)

    def _inputs(self, keys: Sequence[str | None], wanted: WantedRows) -> tuple[Rows, ...]:
        return tuple(self._rows(key, x.is_text) for key, x in zip(keys, wanted.inputs, strict=True) if key)

    def _rows(self, key: str, verbatim: bool = False) -> Rows:
        array = self.read(self.arrays[key])
        if key in self.used:  # an input that is also a target must not be scaled in place
            array.flags.writeable = False
        self.used.add(key)
        return Rows.of(array, f"{quoted(key)} in {self.where}", verbatim)

    def _no_input(self, inputs: Sequence[str], split: str | None) -> str:
        if splits := {m[1] or m[2] for name in self.arrays if (m := _SPLIT_OF_X.fullmatch(name))}:
            choices = " or ".join(option("split", name) for name in sorted(splits, reverse=True))
            return f"{self.where} holds splits: choose one with {choices}"
        if split:
            return f"{self.where} has no split {quoted(split)}; its arrays are: {listed(self.arrays)}"
        wanted = "x" if len(inputs) == 1 else " and ".join(inputs)
        x, y = self.arrays if len(self.arrays) == 2 and len(inputs) == 1 else ("NAME", "NAME")
        return (
            f"{self.where} needs the inputs as {wanted}, and holds: {listed(self.arrays)};"
            f" choose the inputs and the targets, as in {option('features', x)} {option('target', y)}"
        )


def _by_name(value: object, ends: Sequence[str]) -> Mapping[str, Any] | None:
    """Return the arrays of a mapping, or of a list with one for each of several ends; else None."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple) and len(value) == len(ends) > 1 and not any(map(np.isscalar, value)):
        return dict(zip(ends, value, strict=True))
    return None
