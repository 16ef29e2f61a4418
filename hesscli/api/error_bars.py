"""Predictions with error bars, from whichever posteriors there are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.laplace import Laplace
from hesscli.arrays import Array, short_repr
from hesscli.engine.objective import require_finite
from hesscli.ensemble.supervised import WeightPosterior
from hesscli.network.graph import Graph, Network
from hesscli.network.records import Dataset

_MIN_OWN_ROWS, _MAX_OWN_ROWS = 10, 300  # the most give a coverage of 95% to about a point


@short_repr
class ErrorBars(NamedTuple):
    """Arrays are (rows, values a row)."""

    method: str  # "laplace", "gauss-newton" or "ensemble"
    output: str
    mean: Array
    weight_std: Array  # due to the uncertainty of the weights
    std: Array  # with the noise as well, where the loss is a squared error
    targets: Array | None  # None for new rows, and for an output without Gaussian noise

    @property
    def coverage(self) -> float | None:
        """The share of the targets that lie within two std."""
        if self.targets is None:
            return None
        return float(np.mean(np.abs(self.targets - self.mean) <= 2 * self.std))


@short_repr
class Predictions(NamedTuple):
    error_bars: tuple[ErrorBars, ...]  # Laplace's first, where there are any
    scalar_input: Array | None  # (rows,), if the model reads just one number


class Predictor(NamedTuple):
    network: Network
    laplace: Laplace | None
    ensemble: WeightPosterior | None
    stack: Graph | None  # the part of the network that `ensemble` describes

    def on_rows(self, inputs: Sequence[Array], targets: Mapping[int, Array]) -> Predictions:
        """Return each method's error bars for each output. `targets` are (rows, values a row), by output."""
        found = []
        for method, index, (mean, variance), noise in self._moments(inputs):
            name, std = self.network.outputs[index].name, np.sqrt(variance + noise)
            require_finite(std, "error bar")
            found.append(ErrorBars(method, name, mean, np.sqrt(variance), std, targets.get(index)))
        is_scalar = len(inputs) == 1 and inputs[0].size == len(inputs[0])
        return Predictions(tuple(found), inputs[0].ravel() if is_scalar else None)

    def on_own_rows(self, data: Dataset) -> Predictions:
        """Return the error bars on as many of the fitted rows as is quick, evenly spaced."""
        network, laplace, fitted = self.network, self.laplace, np.flatnonzero(data.has_weight())
        total = len(fitted)
        values = sum(network.graph.size(output.node) for output in network.outputs)
        affordable = planner.affordable_quadratic_forms(network.layout.size) // values if laplace else total
        count = min(max(affordable, _MIN_OWN_ROWS), _MAX_OWN_ROWS, total)
        rows = data.take(fitted[np.arange(count) * total // count])
        noisy = [0] if laplace is None else laplace.likelihood.relative_precisions
        targets = {
            index: target.reshape(count, -1)
            for index, target in enumerate(rows.targets)
            if target is not None and index in noisy and network.outputs[index].mask is None
            if np.all(rows.sample_weights.get(index, 1))  # or padding would be taken for targets
        }
        return self.on_rows(rows.inputs, targets)

    def _moments(self, inputs: Sequence[Array]) -> Iterator[tuple[str, int, Sequence[Array], Array | float]]:
        """Yield a method, an output, its mean and variance due to the weights, and the noise's variance."""
        network, laplace, ensemble, stack = self
        if laplace and (gaussian := laplace.gaussian):
            method = "laplace" if laplace.exact else gaussian.matrix
            for index in range(len(network.outputs)):
                noise = 1 / (gaussian.beta * laplace.likelihood.relative_precisions.get(index, np.inf))
                yield method, index, gaussian.predict(network, inputs, index), noise
        if ensemble and stack:
            yield "ensemble", 0, ensemble.predict(network, stack, inputs), ensemble.run.noise_stds**2
