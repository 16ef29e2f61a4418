"""Predictions with error bars, from whichever posteriors there are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.laplace import Laplace
from hesscli.arrays import Array
from hesscli.engine.objective import Objective, require_finite
from hesscli.ensemble.supervised import WeightPosterior
from hesscli.network.graph import Network

_MAX_TRIED_ROWS = 300


class ErrorBars(NamedTuple):
    """Arrays are (rows, values a row)."""

    method: str  # "laplace", "gauss-newton" or "ensemble"
    output: str
    mean: Array
    weight_std: Array  # due to the uncertainty of the weights
    std: Array  # with the noise as well, where the loss is a squared error


@dataclass(frozen=True, eq=False)
class Predictions:
    inputs: tuple[Array, ...]  # as the model reads them
    error_bars: tuple[ErrorBars, ...]  # Laplace's first, where there are any
    targets: dict[str, Array]  # by output with Gaussian noise; none for new rows


def on_new_rows(
    network: Network, inputs: tuple[Array, ...], laplace: Laplace | None, ensemble: WeightPosterior | None
) -> Predictions:
    found = (*_from_laplace(network, inputs, laplace), *_from_ensemble(network, inputs, ensemble))
    for bars in found:
        require_finite(bars.std, "error bar")
    return Predictions(inputs, found, {})


def on_own_rows(
    objective: Objective, laplace: Laplace | None, ensemble: WeightPosterior | None
) -> Predictions:
    """On as many of the fitted rows as is quick, evenly spaced."""
    network, total = objective.network, len(objective.data)
    values = sum(network.graph.size(output.node) for output in network.outputs)
    affordable = planner.NEGLIGIBLE_FLOPS // (values * objective.size**2) if laplace else total
    count = min(int(max(affordable, 10)), _MAX_TRIED_ROWS, total)
    rows = objective.data.take(np.arange(count) * total // count)
    noisy = [0] if laplace is None else laplace.likelihood.relative_precisions
    targets = {
        network.outputs[index].name: target.reshape(count, -1)
        for index, target in enumerate(rows.targets)
        if target is not None and index in noisy and network.outputs[index].mask is None
    }
    return Predictions(rows.inputs, on_new_rows(network, rows.inputs, laplace, ensemble).error_bars, targets)


def _from_laplace(network: Network, inputs: Sequence[Array], laplace: Laplace | None) -> Iterator[ErrorBars]:
    if laplace is None or (gaussian := laplace.gaussian) is None:
        return
    method = "laplace" if laplace.exact else gaussian.matrix
    for index, output in enumerate(network.outputs):
        mean, variance = gaussian.predict(network, inputs, index)
        noise = 1 / (gaussian.beta * laplace.likelihood.relative_precisions.get(index, np.inf))
        yield ErrorBars(method, output.name, mean, np.sqrt(variance), np.sqrt(variance + noise))


def _from_ensemble(
    network: Network, inputs: Sequence[Array], ensemble: WeightPosterior | None
) -> Iterator[ErrorBars]:
    if ensemble is not None:
        mean, variance = ensemble.predict(network, inputs)
        std = np.sqrt(variance + ensemble.run.noise_stds**2)
        yield ErrorBars("ensemble", network.outputs[0].name, mean, np.sqrt(variance), std)
