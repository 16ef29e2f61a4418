"""Losses, apart from the graph: each supplies its value, its gradient and its own curvature M.

Predictions a are (..., K, positions..., N) and targets y are (K, positions..., N), so the class axis is
-y.ndim. A loss has one term for each position of each sample; the objective weighs and sums the terms.

Every rule keeps the dtype of a, and makes arrays only like its arguments, so that it runs on any device.
"""

from hesscli.network.losses.base import EPSILON, Loss, Pointwise, TimesCurvature
from hesscli.network.losses.clipped_logits import ClippedSoftmaxCrossEntropy, clipped_sigmoid_cross_entropy
from hesscli.network.losses.cross_entropy import (
    ClippedCrossEntropy,
    SoftmaxCrossEntropy,
    clipped_binary_cross_entropy,
    sigmoid_cross_entropy,
)
from hesscli.network.losses.focal import CategoricalFocal, binary_focal
from hesscli.network.losses.gaussian import GaussianLikelihood, Spread
from hesscli.network.losses.margins import CategoricalHinge, Hinge, hinge
from hesscli.network.losses.regression import (
    WITHOUT_OPTIONS,
    CosineSimilarity,
    activity_penalty,
    huber,
    without_options,
)

__all__ = [
    "EPSILON",
    "WITHOUT_OPTIONS",
    "CategoricalFocal",
    "CategoricalHinge",
    "ClippedCrossEntropy",
    "ClippedSoftmaxCrossEntropy",
    "CosineSimilarity",
    "GaussianLikelihood",
    "Hinge",
    "Loss",
    "Pointwise",
    "SoftmaxCrossEntropy",
    "Spread",
    "TimesCurvature",
    "activity_penalty",
    "binary_focal",
    "clipped_binary_cross_entropy",
    "clipped_sigmoid_cross_entropy",
    "hinge",
    "huber",
    "sigmoid_cross_entropy",
    "without_options",
]
