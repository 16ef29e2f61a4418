"""Fits targets to an output and its loss. Integer, one-hot and name labels all come to mean the same."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fitted, squeezed
from hesscli.loaders.data.rows import (
    MISSING,
    Rows,
    blocks,
    is_index,
    listed,
    mapped,
    number_in,
    quoted,
    shape_text,
)
from hesscli.network.graph import Network
from hesscli.network.loss_choice import (
    BINARY,
    CATEGORICAL,
    CATEGORICAL_HINGE,
    CLASSIFYING,
    COSINE,
    GAUSSIANS,
    HINGES,
    OF_CLASSES,
    OF_LABELS,
    OPTIONS,
    FinalActivation,
    canonical_name,
    final_activation,
)
from hesscli.network.records import LossSpec
from hesscli.network.torch_losses import KL_DIVERGENCE
from hesscli.spelling import flag, option

SUM_TOLERANCE = 0.02  # for class probabilities that were saved with two decimals
_USUALLY_IGNORED = (-100, -1, 255)  # torch's label for padding, Keras's, and that of segmentation masks


class OtherClassAxisError(InputError):
    """The labels of an output fit the other of the two axes that its classes could lie on."""

    def __init__(self, message: str, class_axes: dict[str, int] | None = None) -> None:
        super().__init__(message)
        self.class_axes = class_axes or {}


class Head(NamedTuple):
    """An output, as its targets must see it."""

    name: str
    shape: Shape
    final: FinalActivation
    loss: str | None
    ignored: int | None = None  # a label that is no class
    squeezes: bool = False  # whether it matters that a target lacks a last axis of one: see `is_squeezed`
    class_axis: int | None = None  # as in `NetworkOutput`

    @classmethod
    def of(cls, network: Network, index: int, loss: LossSpec | None) -> "Head":
        output, options = network.outputs[index], {} if loss is None else loss.options
        name = None if loss is None else canonical_name(loss.loss)
        if name in GAUSSIANS:
            return cls(
                output.name, _shape_of_means(network, index, options.get("spread_output")), "linear", name
            )
        final, is_keras = final_activation(network.graph, output), not network.layout.qualified
        ignored = options.get("ignore_class", OPTIONS.get(name or "", {}).get("ignore_class"))
        return cls(output.name, output.shape, final, name, ignored, is_keras, output.class_axis)

    @property
    def units(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def own_shape(self) -> Shape:
        """Its shape in the model, which may have the classes first."""
        return self.shape if self.class_axis in (None, -1) else (self.units, *self.shape[:-1])

    @property
    def classes(self) -> int:
        """The number of classes. One unit tells two apart."""
        return max(self.units, 2)

    @property
    def classifies(self) -> bool:
        return self.final in ("softmax", "sigmoid") or self.loss in CLASSIFYING


def _shape_of_means(network: Network, index: int, spreads: int | None) -> Shape:
    """Return the shape of a Gaussian likelihood's targets. `spreads` is any second output."""
    name, shape = network.outputs[index].name, network.outputs[index].shape
    if spreads is None:
        if not shape or shape[-1] % 2:
            raise InputError(
                f"a Gaussian likelihood takes K means and then K variances or stds, and output {name!r} has"
                f" shape {shape_text(shape)}"
            )
        return (*shape[:-1], shape[-1] // 2)
    if (
        spreads == index
        or spreads not in range(len(network.outputs))
        or network.outputs[spreads].shape != shape
    ):
        raise InputError(
            f"a Gaussian likelihood takes a second output of variances or stds, in the shape of {name!r}; or"
            f" name one loss for each output with {option('loss', 'NAME,NAME')}"
        )
    return shape


class FittedTarget(NamedTuple):
    rows: Rows
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def fit_target(rows: Rows, head: Head, classes: tuple[str, ...] = (), reshape: Shape = ()) -> FittedTarget:
    """Return targets of shape (N, *head.shape), or without its last axis, with the classes' names."""
    if head.class_axis is not None:
        rows = _with_classes_last(rows, head, head.class_axis)
    target = _fitted_target(rows, head, classes, reshape)
    if head.squeezes and head.units == 1 and rows.shape and rows.shape == head.shape[:-1]:
        return target._replace(rows=target.rows.reshaped(rows.shape))
    return target


def _with_classes_last(rows: Rows, head: Head, axis: int) -> Rows:
    """Return targets of the model's own shape as the network has them, and labels once they fit it."""
    own, found = head.own_shape, squeezed(rows.shape)
    if found == squeezed(own):
        return rows if axis == -1 else rows.holding(np.moveaxis(rows.reshaped(own).values, 1, -1))
    if found != squeezed(head.shape[:-1]):
        is_free = head.final != "softmax" and head.loss in (None, *OF_CLASSES)
        if is_free and found in (squeezed(own[1:]), squeezed(own[:-1])):
            other, word = (-len(own), "first") if axis == -1 else (-1, "last")
            message = f"the labels of {head.name!r} have the shape for {option('class_axis', word)}"
            raise OtherClassAxisError(message, {head.name: other})
        if axis != -1 and prod(rows.shape) != prod(own[1:]):
            raise InputError(
                f"the targets, {rows.origin}, have shape {shape_text(rows.shape, len(rows.values))}, and"
                f" output {head.name!r} needs {shape_text(own)}, or {shape_text(own[1:])} of labels"
            )
    return rows


def _fitted_target(rows: Rows, head: Head, classes: tuple[str, ...], reshape: Shape) -> FittedTarget:
    if classes and len(classes) != head.classes:
        raise InputError(
            f"{option('classes')} names {len(classes)} classes, and output {head.name!r} has {head.classes}"
        )
    if rows.names is None:
        rows.require_numbers()
    if (values := fitted(rows, head.shape, reshape)) is not None:
        if head.units == 1 and (rows.names or classes):
            return _numbered(values, head.classes, classes)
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
    for_loss, binary = f"but {head.loss} needs targets", option("loss", BINARY)
    if head.loss in (*OF_CLASSES, COSINE) and head.units == 1:
        other = option("loss", "mse") if head.loss == COSINE else binary
        raise InputError(f"{head.loss} is constant for the single unit of {head.name!r}; use {other}")
    if head.loss in HINGES and rows.find(lambda y: y == 0):  # or Keras reads 0 as -1 in some batches only
        rows.require(lambda y: (y == 0) | (y == 1), f"{for_loss} that are all 0 or 1, or all -1 or 1")
    takes_probabilities = head.loss in (*OF_LABELS, *OF_CLASSES, "kl_divergence", KL_DIVERGENCE)
    if takes_probabilities and (found := rows.find(lambda y: ~((y >= 0) & (y <= 1)))):
        fix = "check their scale" if prod(head.shape) > 1 else _advice_on_two_labels(rows)
        raise rows.fault(*found, f"{for_loss} from 0 to 1; {fix}, or choose another {option('loss')}")
    if head.loss == "poisson":
        rows.require(lambda y: y >= 0, f"{for_loss} that are not negative")
    if head.loss in OF_CLASSES and (found := rows.find(_not_a_distribution)):
        raise InputError(
            f"the classes from {rows.place(found[0], found[1] * head.units)} do not sum to 1, as {head.loss}"
            f" needs; for several labels at once use {binary}"
        )


def suited_loss(head: Head, target: Array | None) -> str:
    """Return the loss that goes with this kind of output, if these targets allow it."""
    if target is not None and prod(target.shape[1:]) != prod(head.shape):
        return CATEGORICAL if head.final in ("softmax", "linear") else "mse"
    rows = None if target is None else Rows(target, head.name)
    suited = {"softmax": [CATEGORICAL], "sigmoid": [BINARY]}.get(head.final, [])
    if head.final == "linear" and rows and not rows.find(lambda y: (y != 0) & (y != 1)):
        suited = [CATEGORICAL, BINARY]  # logits, by their targets
    for loss in suited:
        with suppress(InputError):
            if rows:
                require_suited(rows, head._replace(loss=loss))
            if loss == BINARY or head.units > 1:
                return loss
    return "mse"


def _as_labels(rows: Rows, head: Head, classes: tuple[str, ...]) -> FittedTarget:
    """Return labels, from one value where the output has several. That may be a mistake, so test it first."""
    if rows.names is None and not classes:
        if rows.find(lambda y: y != np.floor(y)) and not head.classifies:
            raise InputError(_mismatch(rows, head))
        if head.loss and not head.classifies and _distinct(rows, head.units) != [*range(head.units)]:
            advice = f"if they are class labels, list them with {option('classes')}"
            raise InputError(f"{_mismatch(rows, head)}; {advice}")
    labels, classes, notes = _numbered(rows, head.units, classes, head.ignored)
    if head.loss not in (*OF_CLASSES, CATEGORICAL_HINGE, None):
        notes = (*notes, f"The labels of {head.name} are taken as one-hot targets for {head.loss}.")
    return FittedTarget(labels, classes, notes)


def _distinct(rows: Rows, most: int) -> list[float] | None:
    """Return the values that occur, sorted; None if there are more than `most`."""
    found: set[float] = set()
    for block in blocks(rows.values):
        found.update(np.unique(rows.values[block]).tolist())
        if len(found) > most:
            return None
    return sorted(found)


def _one_hot_pairs(rows: Rows, head: Head) -> Rows | None:
    """Return two one-hot columns for a single unit as the probability of the second, if they are such."""
    pairs = None if rows.names else fitted(rows, (*head.shape[:-1], 2))
    if pairs is None or pairs.find(lambda y: (y < 0).any(-1) | (abs(y.sum(-1) - 1.0) > SUM_TOLERANCE)):
        return None
    return pairs.holding(pairs.values[..., 1]).reshaped(head.shape)


def _not_a_distribution(y: Array) -> Array:
    total = y.sum(-1, dtype=np.float64)
    return (abs(total - 1) > SUM_TOLERANCE) & (total != 0)  # padded steps of a sequence have no class


def _mismatch(rows: Rows, head: Head) -> str:
    labels = f", or {shape_text(head.shape[:-1])} of labels" if head.units > 1 and head.classifies else ""
    advice = f"see {option('target')}"
    if 2 * prod(rows.shape) == prod(head.shape) and not head.classifies and head.loss not in GAUSSIANS:
        advice += f", or for an output of means and variances {option('loss', 'gaussian_nll')}"
    return (
        f"the targets, {rows.origin}, have shape {shape_text(rows.shape, len(rows.values))}, and output"
        f" {head.name!r} needs {shape_text(head.shape)}{labels}; {advice}"
    )


def _numbered(rows: Rows, count: int, classes: tuple[str, ...], ignored: int | None = None) -> FittedTarget:
    """Return the labels 0 to count - 1, from class names or from numbers that stand for classes."""
    if rows.names is not None:
        classes = classes or _sorted_names(rows, count)
        labels = _positions(rows, np.arange(len(rows.names)), rows.names, classes)
    elif classes and None not in (numbers := [number_in(name) for name in classes]):
        values = np.unique(np.array(numbers))
        labels = _positions(rows, values, values.tolist(), numbers)
    else:
        labels = rows
        if found := rows.find(lambda y: ~is_index(y, count) & (y != ignored)):
            advice = _advice_on_numbers(rows, count)
            raise rows.fault(*found, f"which is not a label from 0 to {count - 1}; {advice}")
    if classes:
        mapping = listed((f"{label} = {name}" for label, name in enumerate(classes)), most=100)
        return FittedTarget(labels, classes, (f"Classes: {mapping}.",))
    if count > 2 and rows.values.min() == 1 and len(rows.values) > 10 * count and ignored != 0:
        note = f"No row has label 0. If the labels count from 1, list them with {flag('classes')}."
        return FittedTarget(labels, notes=(note,))
    return FittedTarget(labels)


def _sorted_names(rows: Rows, count: int) -> tuple[str, ...]:
    """Return the class names in the order of scikit-learn's LabelEncoder and of pandas's get_dummies."""
    assert rows.names is not None
    list_all = f"list them all, in order, with {option('classes')}"
    if not rows.names_are_classes:
        present = np.array([name.lower() not in MISSING for name in rows.names])
        rows.require(lambda codes: present[codes], f"a missing value; if that is a class, {list_all}")
        numeric = np.array([number_in(name) is not None for name in rows.names])
        if numeric.any():
            rows.require(lambda codes: numeric[codes], f"among numbers; if these are class names, {list_all}")
    names = tuple(sorted(set(rows.names)))
    if len(names) != count:
        advice = list_all if len(names) < count else _rarest(rows)
        raise InputError(
            f"{rows.origin} has {len(names)} class names ({listed(map(quoted, names), 8)}), and the model"
            f" has {count} classes; {advice}"
        )
    return names


def _rarest(rows: Rows) -> str:
    """Return advice that names the rarest class, since one name too many is most often a misspelling."""
    assert rows.names is not None
    if rows.names_are_classes:
        return "keep one subfolder for each class"
    code = np.bincount(rows.values.ravel()).argmin()
    row, position = rows.find(lambda codes: codes == code) or (0, 0)
    rarest = f"{quoted(rows.names[code])} at {rows.place(row, position)}"
    return f"check {option('target')}, and the rarest, {rarest}"


def _positions(rows: Rows, values: np.ndarray, meanings: Sequence[object], classes: Sequence[object]) -> Rows:
    """Return labels: each of the sorted `values` has a meaning, and that a place among the classes."""
    place = {meaning: label for label, meaning in enumerate(classes)}
    if len(place) < len(classes):
        raise InputError(f"{option('classes')} names one class twice")
    known = values[[meaning in place for meaning in meanings]]
    complaint = f"which is not among {option('classes')} ({listed(map(str, classes), 8)})"
    rows.require(lambda y: np.isin(y, known), complaint)
    labels = np.array([place.get(meaning, 0) for meaning in meanings])
    dtype = np.min_scalar_type(len(classes))
    return rows.holding(mapped(rows.values, lambda y: labels[np.searchsorted(values, y)], dtype))


def _advice_on_two_labels(rows: Rows) -> str:
    if (labels := _distinct(rows, 2)) is None:
        return f"they have more than two values, so check {option('target')}"
    values = ",".join(f"{y:.12g}" for y in labels) if len(labels) == 2 else None
    return f"name both labels with {option('classes', values)}"


def _advice_on_numbers(rows: Rows, count: int) -> str:
    labels = _distinct(rows, count + 1) or []
    strays = [y for y in labels if not 0 <= y < count]
    if len(strays) == 1 and strays[0] in _USUALLY_IGNORED and len(labels) != count:  # or it may be a class
        return f"if it marks padding, add {option('ignore_class', int(strays[0]))}"
    if (found := _distinct(rows, count)) is None:
        return f"check {option('target')} and {option('loss')}"
    if len(found) == count <= 30:
        values = ",".join(f"{y:.12g}" for y in found)
        return f"to number the classes in rising order, add {option('classes', values)}"
    return f"list every class's value, in order, with {option('classes')}"
