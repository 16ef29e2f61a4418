"""The same weights and ops on less data or in fewer layers, for when the whole would cost too much."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.engine.objective import Objective
from hesscli.errors import InputError
from hesscli.network.graph import Network, WeightMatrix, WeightPenalty
from hesscli.network.layout import Layout
from hesscli.network.records import Dataset

Relower = Callable[[Sequence[Shape]], Network]  # the same model, for inputs of other shapes

_SHORTEST_HALVED = 32  # positions along an axis


def on_rows(objective: Objective, count: int, seed: int) -> Objective:
    if count == len(objective.data):
        return objective
    rows = np.sort(np.random.default_rng(seed).choice(len(objective.data), count, replace=False))
    return replace(objective, data=objective.data.take(rows))


def on_layers(objective: Objective, layers: Collection[str]) -> Objective:
    """Return the same loss with the other layers frozen, less their penalty, which is then a constant."""
    network = objective.network
    tensors = [tensor for tensor in network.layout.tensors if tensor.layer in layers]
    kept = np.concatenate([np.arange(tensor.start, tensor.span.stop) for tensor in tensors])

    def restricted(matrix: WeightMatrix) -> WeightMatrix:
        if matrix.positions is None or matrix.positions.flat[0] not in kept:
            return WeightMatrix(None, matrix.values(network.weights))
        return WeightMatrix(kept.searchsorted(matrix.positions))

    part = replace(
        network,
        graph=replace(network.graph, matrices=tuple(map(restricted, network.graph.matrices))),
        layout=Layout.of((tensor.layer, tensor.name, tensor.shape) for tensor in tensors),
        weights=network.weights[kept],
        penalty=WeightPenalty(network.penalty.l1[kept], network.penalty.l2[kept]),
    )
    return replace(objective, network=part)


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
