"""Fits targets to an output and its loss. Integer, one-hot and name labels all come to mean the same."""

from math import prod
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.loaders.data.labels import numbered
from hesscli.loaders.data.rows import Rows, blocks, is_index, shape_text
from hesscli.loaders.data.shapes import fitted
from hesscli.network.graph import Network
from hesscli.network.loss_choice import (
    BINARY,
    CATEGORICAL,
    SPARSE,
    FinalActivation,
    canonical_name,
    final_activation,
)
from hesscli.network.records import LossSpec

SUM_TOLERANCE = 0.02  # for class probabilities that were saved with two decimals


class Head(NamedTuple):
    """An output, as its targets must see it."""

    name: str
    shape: Shape
    final: FinalActivation
    loss: str | None

    @classmethod
    def of(cls, network: Network, index: int, loss: LossSpec | None) -> "Head":
        output = network.outputs[index]
        name = None if loss is None else canonical_name(loss.name)
        return cls(output.name, output.shape, final_activation(network.graph, output), name)

    @property
    def units(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def classes(self) -> int:
        """One unit tells two classes apart."""
        return max(self.units, 2)

    @property
    def classifies(self) -> bool:
        return self.final in ("softmax", "sigmoid") or self.loss in (BINARY, CATEGORICAL, SPARSE)


class FittedTarget(NamedTuple):
    rows: Rows
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def fit_target(rows: Rows, head: Head, classes: tuple[str, ...] = (), reshape: Shape = ()) -> FittedTarget:
    if classes and len(classes) != head.classes:
        raise InputError(
            f"--classes names {len(classes)} classes, and output {head.name!r} has {head.classes}"
        )
    if rows.names is None:
        rows.require_numbers()
    if (values := fitted(rows, head.shape, reshape)) is not None:
        if head.units == 1 and (rows.names or classes):
            return FittedTarget(*numbered(values, head.classes, classes))
        values.require_numbers()
        require_suited(values, head)
        if head.loss == "msle" and values.find(lambda y: y < 0):
            return FittedTarget(values, classes, ("Some targets are negative, and msle counts them as 0.",))
        return FittedTarget(values, classes)
    if head.units > 1 and (labels := fitted(rows, head.shape[:-1])) is not None:
        return _as_labels(labels, head, classes)
    if head.units == 1 and head.classifies and (pairs := _one_hot_pairs(rows, head)) is not None:
        return FittedTarget(pairs, classes, ("The second of the two one-hot columns is taken as class 1.",))
    raise InputError(_mismatch(rows, head))


def require_suited(rows: Rows, head: Head) -> None:
    """Refuse targets of the output's own shape for which the loss means nothing."""
    for_loss = f"but {head.loss} needs targets"
    if head.loss in (CATEGORICAL, SPARSE) and head.units == 1:
        raise InputError(f"{head.loss} is constant for the single unit of {head.name!r}; use --loss {BINARY}")
    if head.loss in (BINARY, CATEGORICAL, SPARSE, "kl_divergence"):
        advice = "name the two labels with --classes" if prod(head.shape) == 1 else "check their scale"
        rows.require(
            lambda y: (y >= 0) & (y <= 1), f"{for_loss} from 0 to 1; {advice}, or choose another --loss"
        )
    if head.loss == "poisson":
        rows.require(lambda y: y >= 0, f"{for_loss} that are not negative")
    if head.loss in (CATEGORICAL, SPARSE) and (found := rows.find(_not_a_distribution)):
        raise InputError(
            f"the classes from {rows.place(found[0], found[1] * head.units)} do not sum to 1, as {head.loss}"
            f" needs; for several labels at once use --loss {BINARY}"
        )


def suited_loss(head: Head, target: Array | None) -> str:
    """The loss that goes with this kind of output, if these targets allow it."""
    if target is not None and prod(target.shape[1:]) != prod(head.shape):
        return CATEGORICAL if head.final in ("softmax", "linear") else "mse"
    loss = {"softmax": CATEGORICAL, "sigmoid": BINARY}.get(head.final, "mse")
    if loss == CATEGORICAL and head.units == 1:
        return "mse"
    try:
        if target is not None:
            require_suited(Rows(target, head.name), Head(head.name, head.shape, head.final, loss))
    except InputError:
        return "mse"
    return loss


def _as_labels(rows: Rows, head: Head, classes: tuple[str, ...]) -> FittedTarget:
    """One value where the output has several. It is a label only on good evidence: it might be a mistake."""
    if rows.names is None and not classes:
        if rows.find(lambda y: y != np.floor(y)) and not head.classifies:
            raise InputError(_mismatch(rows, head))
        if not head.classifies and head.loss is not None and not _has_every_class(rows, head.units):
            raise InputError(f"{_mismatch(rows, head)}; if they are class labels, list them with --classes")
    labels, classes, notes = numbered(rows, head.units, classes)
    if head.loss not in (CATEGORICAL, SPARSE, None):
        notes = (*notes, f"The labels of {head.name} are taken as one-hot targets for {head.loss}.")
    return FittedTarget(labels, classes, notes)


def _has_every_class(rows: Rows, count: int) -> bool:
    if rows.find(lambda y: ~is_index(y, count)):
        return False
    return len({label for block in blocks(rows.values) for label in np.unique(rows.values[block])}) == count


def _one_hot_pairs(rows: Rows, head: Head) -> Rows | None:
    """Two one-hot columns for a single unit, as the probability of the second."""
    pairs = None if rows.names else fitted(rows, (*head.shape[:-1], 2))
    if pairs is None or pairs.find(lambda y: (y < 0).any(-1) | (abs(y.sum(-1) - 1.0) > SUM_TOLERANCE)):
        return None
    return pairs.holding(pairs.values[..., 1]).reshaped(head.shape)


def _not_a_distribution(y: Array) -> Array:
    total = y.sum(-1, dtype=np.float64)
    return (abs(total - 1) > SUM_TOLERANCE) & (total != 0)  # padded steps of a sequence have no class


def _mismatch(rows: Rows, head: Head) -> str:
    labels = f", or {shape_text(head.shape[:-1])} of labels" if head.units > 1 and head.classifies else ""
    return (
        f"the targets, {rows.origin}, have shape {shape_text(rows.shape, len(rows.values))}, and output"
        f" {head.name!r} needs {shape_text(head.shape)}{labels}; see --target"
    )
