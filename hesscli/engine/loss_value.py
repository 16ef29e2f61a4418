"""The loss alone: at other weights, and for perfect predictions."""

from dataclasses import replace

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.objective import Objective


def loss_at(objective: Objective, weights: Array) -> float:
    """The true loss there, with no op held on its piece. It may be infinite or NaN."""
    penalty = objective.network.penalty.value(weights, np.sign(weights))
    return float(objective.at(weights).total(_loss) + penalty)


def loss_floor(objective: Objective) -> float:
    """Return the part of the loss that perfect predictions would leave, with the frozen weights' penalty."""
    return float(objective.total(_floor)) + objective.network.penalty.constant


def _floor(shard: Shard) -> Array:
    def of_chunk(chunk: Chunk) -> Array:
        sites = [site for site in chunk.terms if site.term.output is not None]
        best = [replace(site, prediction=site.term.formula.best_prediction(site.target)) for site in sites]
        return np.asarray(sum(site.value(site.prediction) for site in best))

    return shard.sum(of_chunk, "Loss", keep=True)


def _loss(shard: Shard) -> Array:
    return shard.sum(lambda chunk: chunk.loss(chunk.trace), "Loss")
