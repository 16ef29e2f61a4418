"""Notices a loss far above chance on inputs that lack their scaling: images as bytes, or a raw table."""

from math import log

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.objective import Objective
from hesscli.loaders.data.records import PreparedData
from hesscli.loaders.data.rows import evenly_spaced
from hesscli.network.records import Model
from hesscli.spelling import retry_with
from hesscli.text import number

_FAR = 1.5  # times the loss of a guess. An untrained classifier on inputs up to 1 stays within it.
_BRIGHT = 127  # nearly every set of images has a brighter pixel, and few other columns end just below 256
_RAW = 3  # a column's root mean square. Once scaled it is at most 1, whatever its outliers.
_SCALING_LAYERS = ("Rescaling", "Normalization")


def advice_on_scaling(model: Model, objective: Objective, evaluation: Evaluation) -> str | None:
    """Return the command to run, after a sentence that says why, if the inputs seem to lack their scaling."""
    data = objective.data
    if not isinstance(data, PreparedData) or data.source == "synthetic" or data.preparation.scalings:
        return None
    loss, chance = evaluation.loss - evaluation.weight_penalty, _loss_of_a_guess(objective)
    if chance is None or loss <= _FAR * chance or any(x.kind in _SCALING_LAYERS for x in model.layers):
        return None
    ends = zip(data.inputs, objective.network.inputs, strict=True)
    samples = [evenly_spaced(rows) for rows, x in ends if x.vocabulary is None]
    if not samples:
        return None
    fit = f"the loss is {number(loss, 3)} where guessing would give {number(chance, 3)}"
    if all(_are_bytes(x, bool(data.preparation.image_shape)) for x in samples):
        return (
            f"The inputs are bytes, from 0 to 255, and {fit}. If the model was trained on values from 0 to 1,"
            f" {retry_with(scale='1/255')}"
        )
    if data.source == "file" and data.preparation.features and any(map(_is_raw, samples)):
        return (
            f"The columns are not scaled, and {fit}. If the model was trained on standardized ones,"
            f" {retry_with(standardize=True)}"
        )
    return None


def _is_raw(x: Array) -> bool:
    return bool(np.hypot.reduce(x, dtype=np.float64).max() > _RAW * np.sqrt(len(x)))


def _are_bytes(x: Array, is_image: bool) -> bool:
    is_whole = is_image or (x == np.floor(x)).all()  # resizing leaves fractions
    return bool(is_whole and x.min() >= 0 and _BRIGHT < x.max() <= 255)


def _loss_of_a_guess(objective: Objective) -> float | None:
    """Return the loss of even odds, or of the targets' mean; None for a loss that has no such level."""
    total = 0.0
    for term in objective.shard.terms:
        if term.output is None or (targets := objective.data.targets[term.output]) is None:
            continue
        units = objective.shard.graph.nodes[term.node].shape[0]
        match term.formula.noise:
            case "categorical":
                each = log(units)
            case "bernoulli":
                each = log(2)
            case "gaussian":  # labels stand for one-hot rows, whose variance is below 1 / units
                is_full = targets[0].size == objective.shard.graph.size(term.node)
                each = float(evenly_spaced(targets).var(dtype=np.float64)) if is_full else 1 / units
                each *= units / 2 if term.formula.summed else 1
            case _:
                return None
        total += each * term.scale * term.total
    return total
