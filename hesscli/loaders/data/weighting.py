"""Each row's or step's weight in the loss, from sample weights and class weights, as Keras has them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.data.inputs import fitted
from hesscli.loaders.data.options import BALANCED, NO_WEIGHTS, DataOptions
from hesscli.loaders.data.records import FoundData
from hesscli.loaders.data.rows import Rows, is_index, listed, quoted, shape_text
from hesscli.loaders.data.targets import FittedTarget, Head, fit_target
from hesscli.network.loss_choice import HINGES
from hesscli.spelling import option
from hesscli.text import number

NOTE_OPENINGS = ("Sample weights", "Class weights")


class Weighting(NamedTuple):
    weights: Mapping[int, Array]  # by output: (N,), or (N, positions...)
    class_weights: tuple[float, ...]
    notes: tuple[str, ...]


def weighting(
    found: FoundData, heads: Sequence[Head], targets: Sequence[FittedTarget | None], options: DataOptions
) -> Weighting:
    """Return the weights of all the rows found: each one's sample weight times its class's weight."""
    weights = {index: _fit_weights(rows, heads[index]) for index, rows in found.weights.items()}
    notes = [_note(found.weights[index], x, heads, index) for index, x in weights.items()]
    by_class = found.preparation.class_weights
    if by_class:
        options.refuse("class_weight", to="rows that were weighted by class when they were packed")
    if options.class_weight and any(targets):
        if sum(target is not None for target in targets) > 1:
            advice = f"weight the rows of each with {option('sample_weight')}"
            options.refuse("class_weight", to=f"several outputs, as in Keras; {advice}")
        index, target = next((index, target) for index, target in enumerate(targets) if target)
        labels = _labels(target.rows, heads[index])
        counted = labels[options.window or 0 :]  # the first rows of a series are no window's target
        if rows := found.training_targets.get(index):
            counted = _labels(fit_target(rows, heads[index], target.classes).rows, heads[index])
        by_class = _class_weights(options.class_weight, counted, heads[index], target.classes)
        product = np.array([*by_class, 1.0])[labels]
        weights[index] = (product.T * weights[index].T).T if index in weights else product
    if by_class:
        notes.append(f"Class weights, by label: {listed(map(number, by_class), most=100)}.")
    return Weighting(weights, by_class, tuple(dict.fromkeys(notes)))


def _fit_weights(rows: Rows, head: Head) -> Array:
    """Return one weight for each row, (N,), or for each of the loss's terms, (N, *head.shape[:-1])."""
    rows.require_numbers()
    rows.require(lambda weights: weights >= 0, "but a sample weight cannot be negative")
    steps = head.shape[:-1]
    if (shaped := fitted(rows, ()) or fitted(rows, steps)) is None:
        by_step = f", or {shape_text(steps)} by step" if steps else ""
        raise InputError(
            f"the sample weights, {rows.origin}, have shape {shape_text(rows.shape, len(rows.values))}, and"
            f" output {head.name!r} needs (rows,){by_step}; to go without, add"
            f" {option('sample_weight', NO_WEIGHTS)}"
        )
    return shaped.values


def _note(rows: Rows, weights: Array, heads: Sequence[Head], index: int) -> str:
    whose = f" of {heads[index].name}" if len(heads) > 1 else ""
    least, most, mean = (number(float(x)) for x in (weights.min(), weights.max(), weights.mean(dtype=float)))
    each = "step" if weights.ndim > 1 else "row"
    return f"Sample weights{whose}, by {each}: {rows.origin}, from {least} to {most} with mean {mean}."


def _labels(targets: Rows, head: Head) -> Array:
    """Return each term's class, as Keras finds it: the largest of several entries, or one entry rounded.

    A label that the loss ignores becomes `head.classes`.
    """
    y = targets.values
    if y.shape[1:] == head.shape and head.shape:
        y = y.argmax(-1) if head.units > 1 else y[..., 0]
    labels = np.round(y.astype(np.float64))
    labels[labels == head.ignored] = head.classes
    if head.loss in HINGES:  # their first class may be -1
        labels = np.maximum(labels, 0)
    is_label = is_index(labels, head.classes)
    if not head.classifies and (head.units == 1 and not (is_label & (labels == y)).all()):
        raise InputError(
            f"{option('class_weight')} needs class labels, and {targets.origin} holds other values;"
            f" weight its rows with {option('sample_weight')}"
        )
    return np.where(is_label, labels, head.classes).astype(np.intp)


def _class_weights(
    given: str | tuple[float, ...] | Mapping[str, float], labels: Array, head: Head, names: Sequence[str]
) -> tuple[float, ...]:
    """Return each label's weight. Balanced ones are N / (K N_k), over the K classes that have any rows."""
    if given == BALANCED:
        counts = np.bincount(labels.ravel(), minlength=head.classes)[: head.classes]
        balanced = counts.sum() / np.maximum(np.count_nonzero(counts) * counts, 1)
        return tuple(np.where(counts, balanced, 1.0).tolist())
    if isinstance(given, Mapping):  # as in Keras, a class that is left out has weight 1
        places = {name: label for label, name in enumerate(names)}
        places |= {str(label): label for label in range(head.classes)}
        if strays := given.keys() - places.keys():
            raise InputError(
                f"{option('class_weight')} names {quoted(min(strays))}, which is not among {listed(places)}"
            )
        by_label = {places[name]: weight for name, weight in given.items()}
        return tuple(by_label.get(label, 1.0) for label in range(head.classes))
    if len(given) != head.classes:
        raise InputError(
            f"{option('class_weight')} gives {len(given)} weights, and output {head.name!r} has"
            f" {head.classes} classes"
        )
    return tuple(map(float, given))
