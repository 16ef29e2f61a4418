"""The refusal of a network that is too far gone for analyses that multiply its curvature by its weights."""

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation
from hesscli.errors import InputError
from hesscli.network.layout import Layout

# Saliencies, Newton steps and the evidence multiply up to six such sizes, and a float ends at 1e308.
_MAX_SIZE = 1e40


def require_not_diverged(weights: Array, layout: Layout, evaluation: Evaluation) -> None:
    largest = int(np.abs(weights).argmax())
    weight = f"{layout.label(largest)} is {weights[largest]:.3g}"
    if abs(weights[largest]) > _MAX_SIZE:
        raise InputError(f"the weights have diverged: {weight}; use an earlier checkpoint")
    if max(abs(evaluation.loss), evaluation.gradient_norm) > _MAX_SIZE**2:
        raise InputError(
            f"the loss ({evaluation.loss:.3g}) or its gradient is too large to work with; "
            f"check the data's scale, and whether the weights have diverged (the largest, {weight})"
        )
