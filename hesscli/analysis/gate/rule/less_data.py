"""The same weights and ops on less data, for when the whole would cost too much."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.engine.objective import Objective
from hesscli.errors import InputError
from hesscli.network.graph import Network
from hesscli.network.records import Dataset

Relower = Callable[[Sequence[Shape]], Network]  # the same model, for inputs of other shapes

_SHORTEST_HALVED = 32  # positions along an axis


def on_rows(objective: Objective, count: int, seed: int) -> Objective:
    if count == len(objective.data):
        return objective
    rows = np.sort(np.random.default_rng(seed).choice(len(objective.data), count, replace=False))
    return replace(objective, data=objective.data.take(rows))


def cropped_until(objective: Objective, relower: Relower, fits: Callable[[Objective], bool]) -> Objective:
    """Return the middle of the images or sequences, halved until it fits, if the model takes other sizes."""
    while not fits(objective):
        shapes = [x.shape for x in objective.network.inputs]
        halved = [
            (*(n // 2 if n >= _SHORTEST_HALVED else n for n in shape[:-1]), *shape[-1:]) for shape in shapes
        ]
        try:
            network = relower(halved)
        except InputError:  # a dense layer fixes the size
            break
        if halved == shapes:
            break
        objective = replace(
            objective, network=network, data=_cropped(objective.data, objective.network, network)
        )
    return objective


def _cropped(data: Dataset, old: Network, new: Network) -> Dataset:
    inputs = [
        _middle(x, a.shape, b.shape) for x, a, b in zip(data.inputs, old.inputs, new.inputs, strict=True)
    ]
    targets = [
        None if y is None else _middle(y, a.shape, b.shape)
        for y, a, b in zip(data.targets, old.outputs, new.outputs, strict=True)
    ]
    return Dataset(tuple(inputs), tuple(targets), data.source)


def _middle(rows: Array, old: Shape, new: Shape) -> Array:
    """Integer labels have one value in place of the class axis."""
    rows = rows.reshape(len(rows), *old[:-1], -1) if old else rows
    spans = [
        slice((a - b) // 2, (a + b) // 2) if a != b else slice(None) for a, b in zip(old, new, strict=True)
    ]
    return rows[(slice(None), *spans)]
