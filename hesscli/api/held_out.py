"""The rows of `validate`, without any that training saw."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hesscli.api.problem import Problem
from hesscli.arrays import Array, tiles
from hesscli.engine.compute import Compute
from hesscli.engine.objective import Objective
from hesscli.errors import InputError
from hesscli.loaders.data.options import Data
from hesscli.loaders.data.rows import number_in
from hesscli.network.records import Dataset
from hesscli.spelling import option
from hesscli.text import counted


class HeldOutSource(NamedTuple):
    path: Path | None  # None for arrays
    rows: int  # that are kept
    repeated_rows: int  # left out, since they are training rows too
    notes: tuple[str, ...]  # on how they were read, where that differs from the training rows


class HeldOut(NamedTuple):
    objective: Objective  # on the rows that are kept and have weight
    files: tuple[Path, ...]  # every input: the model, its data and these rows
    source: HeldOutSource


def held_out_rows(problem: Problem, rows: Data) -> HeldOut:
    """Return the rows that training did not see, prepared as its own were. Refuse a file that has none."""
    if (
        isinstance(rows, str | Path | float)
        and number_in(str(rows)) is not None
        and not Path(str(rows)).exists()
    ):
        raise InputError(
            f"{option('validate')} takes a file of rows that training did not see, not a fraction"
        )
    read, training = problem.held_out(rows), problem.objective().data
    objective = read.objective()
    seen, given = _fingerprints(training), _fingerprints(objective.data)
    is_repeated = np.isin(given, seen)
    is_same_file = read.data_path is not None and read.data_path == (problem.data_path or problem.path)
    if np.array_equal(seen, given) or (is_same_file and len(given) > len(seen) and _holds_all(given, seen)):
        is_repeated[:] = True  # the second is the file of which `rows` took a sample
    elif _may_be_chance(is_repeated, seen):
        is_repeated[:] = False
    if is_repeated.all():
        raise InputError(
            f"{option('validate')} gives the training rows again; it needs rows that were held out"
        )
    kept = np.flatnonzero(~is_repeated & objective.data.has_weight())
    if len(kept) < 2:
        raise InputError(f"{option('validate')} needs at least two rows, and a few hundred to be useful")
    notes = [note for note in objective.data.notes if note not in training.notes]
    if repeated := int(is_repeated.sum()):
        notes.append(f"Left out: {counted(repeated, 'row')} also found in the training data.")
    if len(kept) < len(given):
        objective = replace(objective, data=objective.data.take(kept))
    return HeldOut(objective, read.files, HeldOutSource(read.data_path, len(kept), repeated, tuple(notes)))


def _holds_all(given: Array, seen: Array) -> bool:
    """Return whether every training row is given, though some of them occur only once."""
    return bool(np.isin(seen, given).all() and _twin_share(seen) < 1)


def _may_be_chance(is_repeated: Array, seen: Array) -> bool:
    """Return whether fresh rows could repeat so many, within three standard errors, as discrete data do."""
    chance = _twin_share(seen)
    return bool(is_repeated.mean() <= chance + 3 * np.sqrt(chance * (1 - chance) / len(is_repeated)))


def _twin_share(fingerprints: Array) -> float:
    """Return the share of rows that equal another: Good and Turing's chance that a fresh row equals one."""
    counts = np.unique(fingerprints, return_counts=True)[1]
    return 1 - np.count_nonzero(counts == 1) / len(fingerprints)


@np.errstate(over="ignore")
def _fingerprints(data: Dataset) -> Array:
    """Return a hash (N,) of each row's inputs and targets, in float32 so that a copy in float64 matches."""
    hashes = np.zeros(len(data), np.uint64)
    for place, array in enumerate(x for x in (*data.inputs, *data.targets) if x is not None):
        width = prod(array.shape[1:])
        factors = np.random.default_rng(place).integers(1 << 64, size=width, dtype=np.uint64)
        for some in tiles(0, len(data), Compute.batch_values // width):
            hashes[some] += array[some].reshape(-1, width).astype(np.float32).view(np.uint32) @ factors
    return hashes
