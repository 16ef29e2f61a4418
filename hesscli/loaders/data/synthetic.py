"""Seeded rows that are valid for every input, and targets that are valid for every loss."""

from collections.abc import Collection
from math import prod

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.records import Preparation, PreparedData
from hesscli.loaders.data.rows import Rows
from hesscli.loaders.data.targets import Head, require_suited
from hesscli.loaders.data.tokens import vocabulary_digests
from hesscli.loaders.lowering import lower
from hesscli.network.graph import Network, NetworkInput
from hesscli.network.loss_choice import CATEGORICAL_HINGE, CLASSIFYING, OF_CLASSES
from hesscli.network.records import Model
from hesscli.network.tensor import ShapeError
from hesscli.network.torch_losses import KL_DIVERGENCE, POISSON
from hesscli.spelling import option

OPEN_SIZES = (8, 16, 32, 64, 128, 256, 512)  # the first that the model accepts is used
WIDTHS_TRIED = 16  # each try lowers the whole model, so only the first layers are asked


def synthetic_data(
    model: Model, count: int, seed: int, selected: Collection[str] | None
) -> tuple[PreparedData, Network]:
    """Return `count` made-up rows, and the network at their sizes."""
    network = _lowered_at_some_size(model, selected)
    shapes = [x.shape for x in network.inputs] + [y.shape for y in network.outputs]
    limits.check_fits_in_memory(option("synthetic", count), 8 * count * sum(map(prod, shapes)))
    rng = np.random.default_rng(seed)
    inputs = tuple(_inputs(rng, count, x) for x in network.inputs)
    heads = [Head.of(network, index, output.loss) for index, output in enumerate(model.outputs)]
    notes = ["The rows are made up: results say nothing about the fit to real data."]
    notes += [
        f"The model leaves the size of {x.name} open; it is taken as {' x '.join(map(str, x.shape))}."
        for x, declared in zip(network.inputs, model.inputs, strict=True)
        if None in declared.shape
    ]
    targets = tuple(_targets(rng, count, head) for head in heads)
    done = Preparation(vocabularies=vocabulary_digests(model))
    return PreparedData(inputs, targets, "synthetic", tuple(notes), done), network


def _lowered_at_some_size(model: Model, selected: Collection[str] | None) -> Network:
    """Return the network at the first size that fits. An open axis may have to match a kernel's width."""
    widths = [w.shape[-2] for layer in model.layers for w in layer.weights.values() if w.ndim > 1]
    sizes = dict.fromkeys([*OPEN_SIZES, *widths[:WIDTHS_TRIED]])
    faults: list[ShapeError] = []
    known = [model.program.example_shapes] if model.program else []
    for shapes in dict.fromkeys([*known, *map(model.input_shapes, sizes)]):
        if faults and max(map(prod, shapes)) > limits.MAX_INPUT_VALUES:
            continue
        try:
            return lower(model, shapes, selected)
        except ShapeError as fault:
            faults.append(fault)
    if len(faults) == 1:
        raise faults[0]
    raise InputError(
        f"no size that was tried for the input's variable axes fits the model ({faults[0]}); give real rows"
        f" with {option('data')}"
    )


def _inputs(rng: np.random.Generator, count: int, x: NetworkInput) -> Array:
    if x.vocabulary is None:
        return rng.standard_normal((count, *x.shape))
    is_id = x.vocabulary > 0
    ids = rng.integers(np.maximum(x.vocabulary, 1), size=(count, *x.shape))
    first = ids.reshape(count, -1)[:, 0]
    first[first == 0] = x.vocabulary.flat[0] - 1  # 0 may be padding, and no row should be all padding
    return ids if is_id.all() else np.where(is_id, ids, rng.standard_normal(ids.shape))


def _targets(rng: np.random.Generator, count: int, head: Head) -> Array:
    """Return targets valid for the loss, or without one for the one that `suited_loss` would choose."""
    shape = (count, *head.shape)
    targets: Array
    if head.units > 1 and (head.loss in (*OF_CLASSES, CATEGORICAL_HINGE) or head.final == "softmax"):
        labels = rng.integers(head.units, size=shape[:-1])
        return np.where(labels == head.ignored, (labels + 1) % head.units, labels)
    if head.loss in (*CLASSIFYING, "kl_divergence", KL_DIVERGENCE) or head.final == "sigmoid":
        targets = rng.integers(2, size=shape, dtype=np.uint8)
    elif head.loss in ("poisson", "msle", POISSON):
        targets = rng.poisson(2.0, shape)
    else:
        targets = rng.standard_normal(shape)
    if head.loss == "mape":  # it divides by the target
        return rng.uniform(0.5, 1.0, shape)
    require_suited(Rows(targets, head.name), head)
    return targets
