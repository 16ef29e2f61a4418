"""Predictions with error bars, from whichever posteriors there are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.laplace import Laplace
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import predict
from hesscli.engine.objective import require_finite
from hesscli.ensemble.supervised import WeightPosterior
from hesscli.loaders.data.records import Scaling
from hesscli.network.graph import Graph, Network
from hesscli.network.loss_choice import ChosenLoss
from hesscli.network.losses import GaussianLikelihood
from hesscli.network.records import Dataset

_MIN_OWN_ROWS, _MAX_OWN_ROWS = 10, 300  # the most give a coverage of 95% to about a point


@short_repr
class ErrorBars(NamedTuple):
    """Arrays are (rows, values a row)."""

    method: str  # "laplace", "gauss-newton" or "ensemble"
    output: str
    mean: Array
    weight_std: Array  # due to the uncertainty of the weights
    std: Array  # with the noise as well, where the loss is a squared error or predicts it
    targets: Array | None  # None for new rows, and for an output without Gaussian noise
    unscaled: bool = False  # whether the targets were scaled, and these are back in the targets' own units

    @property
    def coverage(self) -> float | None:
        """The share of the targets that lie within two std."""
        if self.targets is None:
            return None
        return float(np.mean(np.abs(self.targets - self.mean) <= 2 * self.std))

    def undoing(self, scaling: Scaling) -> "ErrorBars":
        """Return the same in the units that the targets had before this scaling."""
        offset, divisor = (part.ravel() for part in scaling)
        return self._replace(
            mean=self.mean * divisor + offset,
            weight_std=self.weight_std * abs(divisor),
            std=self.std * abs(divisor),
            targets=None if self.targets is None else self.targets * divisor + offset,
            unscaled=True,
        )


@short_repr
class Predictions(NamedTuple):
    error_bars: tuple[ErrorBars, ...]  # Laplace's first, where there are any
    scalar_input: Array | None  # (rows,), if the model reads just one number


class Predictor(NamedTuple):
    network: Network
    laplace: Laplace | None
    ensemble: WeightPosterior | None
    stack: Graph | None  # the part of the network that `ensemble` describes
    target_scalings: Mapping[int, Scaling]  # by output

    def on_rows(self, inputs: Sequence[Array], targets: Mapping[int, Array]) -> Predictions:
        """Return each method's error bars for each output. `targets` are (rows, values a row), by output."""
        found = []
        for method, index, (mean, variance), noise in self._moments(inputs):
            name, std = self.network.outputs[index].name, np.sqrt(variance + noise)
            require_finite(std, "error bar")
            bars = ErrorBars(method, name, mean, np.sqrt(variance), std, targets.get(index))
            found.append(bars.undoing(self.target_scalings[index]) if index in self.target_scalings else bars)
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
        likelihood = laplace and laplace.likelihood
        noisy = [*likelihood.relative_precisions, *likelihood.predicted_noise] if likelihood else [0]
        targets = {
            index: target.reshape(count, -1)
            for index, target in enumerate(rows.targets)
            if target is not None and index in noisy and network.outputs[index].mask is None
            if np.all(rows.sample_weights.get(index, 1))  # or padding would be taken for targets
        }
        return self.on_rows(rows.inputs, targets)

    def _moments(self, inputs: Sequence[Array]) -> Iterator[tuple[str, int, Sequence[Array], Array | float]]:
        """Yield a method, an output, its mean and variance due to the weights, and the noise's variance."""
        network, laplace, ensemble, stack, _ = self
        if laplace and (gaussian := laplace.gaussian):
            method = "laplace" if laplace.exact else gaussian.matrix
            likelihood = laplace.likelihood
            for index in range(len(network.outputs)):
                moments = gaussian.predict(network, inputs, index)
                if loss := likelihood.predicted_noise.get(index):
                    yield method, index, *_with_predicted_noise(loss, moments, network, inputs)
                else:
                    yield (
                        method,
                        index,
                        moments,
                        1 / (gaussian.beta * likelihood.relative_precisions.get(index, np.inf)),
                    )
        if ensemble and stack:
            yield "ensemble", 0, ensemble.predict(network, stack, inputs), ensemble.run.noise_stds**2


def _with_predicted_noise(
    loss: ChosenLoss, moments: Sequence[Array], network: Network, inputs: Sequence[Array]
) -> tuple[Sequence[Array], Array]:
    """Return the means with their variances due to the weights, and the noise's: (N, targets) each."""
    assert isinstance(loss.formula, GaussianLikelihood)
    rows = len(moments[0])
    if (other := loss.options["spread_output"]) is not None:
        return moments, loss.formula.variance(predict(network, inputs)[other].reshape(rows, -1))
    (means, spreads), (variances, _) = (
        x.reshape(rows, -1, 2, loss.channels).transpose(2, 0, 1, 3).reshape(2, rows, -1) for x in moments
    )
    return (means, variances), loss.formula.variance(spreads)
