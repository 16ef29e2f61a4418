"""Which weights the data determine, when the other weights are free to make up for a change."""

import numpy as np

from hesscli.analysis.laplace import Gaussian
from hesscli.arrays import Array
from hesscli.ensemble.supervised import WELL_DETERMINED, WeightPosterior
from hesscli.network.layout import Layout


def well_determined(posterior: WeightPosterior, marginal: Gaussian, layout: Layout, scales: Array) -> Array:
    """Return a mask (W,): where Laplace's marginal variance is under a hundredth of the prior's.

    The prior is the narrowest of Laplace's, ensemble learning's, and the latter as it would be on inputs of
    one size. A tensor's weights share a prior, which is far too wide for those that read a raw column.
    """
    precision = posterior.prior_precision.copy()
    for tensor in layout.tensors:
        span = slice(tensor.start, tensor.start + tensor.size)
        weights, s = posterior.mean[span], scales[span]
        if scaled_norm := np.linalg.norm(s * weights):
            precision[span] *= np.maximum(s * np.linalg.norm(weights) / scaled_norm, 1) ** 2
    is_narrow = WELL_DETERMINED * marginal.variance * np.maximum(precision, marginal.alpha) < 1
    return posterior.conditionally_determined & is_narrow
