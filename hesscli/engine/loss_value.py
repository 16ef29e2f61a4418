"""The loss alone, at other weights."""

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Shard
from hesscli.engine.objective import Objective


def loss_at(objective: Objective, weights: Array) -> float:
    """The true loss there, with no op held on its piece. It may be infinite or NaN."""
    penalty = objective.network.penalty.value(weights, np.sign(weights))
    return float(objective.at(weights).total(_loss) + penalty)


def _loss(shard: Shard) -> Array:
    return shard.sum(lambda chunk: chunk.loss(chunk.trace), "Loss")
