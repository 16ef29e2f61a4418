"""Predictions with error bars, from whichever posteriors there are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.laplace import Laplace
from hesscli.analysis.likelihood import observed
from hesscli.analysis.predictive import OutputMoments
from hesscli.arrays import Array, Shape, short_repr
from hesscli.engine.objective import Objective, require_finite
from hesscli.ensemble.stack import regression_stack
from hesscli.ensemble.supervised import WeightPosterior
from hesscli.loaders.data.records import Scaling
from hesscli.network.activations import SIGMOID

_MIN_OWN_ROWS, _MAX_OWN_ROWS = 10, 300  # the most give a coverage of 95% to about a point


@short_repr
class ErrorBars(NamedTuple):
    """Arrays are (rows, values a row)."""

    method: str  # "laplace", "gauss-newton" or "ensemble"
    output: str
    shape: Shape  # of the output on one row, whose values are flat in the arrays
    mean: Array
    weight_std: Array  # due to the uncertainty of the weights
    std: Array  # with the noise as well, where the loss is a squared error or predicts it
    targets: Array | None  # None for new rows, and for an output without Gaussian noise
    output_mean: Array  # the logits, or the output itself where it has none
    output_std: Array  # theirs, due to the weights. It grows as a row leaves the data.
    probabilities: Array | None  # this and the next for a classifier. The second is an estimate, from draws.
    probability_std: Array | None
    draws: int | None  # of the weights, if every std is an estimate from so many
    unscaled: bool = False  # whether the targets were scaled, and these are back in the targets' own units

    @property
    def has_logits(self) -> bool:
        """Whether the output is a function of `output_mean`, so that `weight_std` comes from draws."""
        return not np.array_equal(self.mean, self.output_mean)

    @property
    def coverage(self) -> float | None:
        """The share of the targets that lie within two std."""
        if self.targets is None:
            return None
        return float(np.mean(np.abs(self.targets - self.mean) <= 2 * self.std))

    def undoing(self, scaling: Scaling) -> "ErrorBars":
        """Return the same in the units that the targets had before this scaling."""
        offset, divisor = (part.ravel() for part in scaling)
        mean, weight_std = self.mean * divisor + offset, self.weight_std * abs(divisor)
        return (self if self.has_logits else self._replace(output_mean=mean, output_std=weight_std))._replace(
            mean=mean,
            weight_std=weight_std,
            std=self.std * abs(divisor),
            targets=None if self.targets is None else self.targets * divisor + offset,
            unscaled=True,
        )


@short_repr
class Predictions(NamedTuple):
    error_bars: tuple[ErrorBars, ...]  # the leading method's first
    scalar_input: Array | None  # (rows,), if the model reads just one number

    @property
    def leading(self) -> list[ErrorBars]:
        """The leading method's, for each output."""
        return [bars for bars in self.error_bars if bars.method == self.error_bars[0].method]

    @np.errstate(all="ignore")
    def spreads_over(self, known: Sequence["Predictions"]) -> Array:
        """Return each row's largest `output_std` over that of all the known rows, at the worst output."""
        widest = np.max([[bars.output_std.max() for bars in one.leading] for one in known], 0)
        ratios = np.transpose([bars.output_std.max(1) for bars in self.leading]) / widest
        return np.nan_to_num(ratios).max(1)


class Predictor(NamedTuple):
    laplace: Laplace | None
    ensemble: WeightPosterior | None
    ensemble_leads: bool
    target_scalings: Mapping[int, Scaling]  # by output

    def on_rows(
        self, objective: Objective, inputs: Sequence[Array], targets: Mapping[int, Array]
    ) -> Predictions:
        """Return each method's error bars for each output. `targets` are (rows, values a row), by output."""
        found = []
        for method, index, moments in self._moments(objective, inputs):
            output, spread = objective.network.outputs[index], moments.probability_variance
            width = moments.mean.shape[1]  # which leaves out any spreads that the output predicts
            bars = ErrorBars(
                method=method,
                output=output.name,
                shape=(*output.shape[:-1], width // prod(output.shape[:-1])),
                mean=moments.mean,
                weight_std=np.sqrt(moments.variance),
                std=np.sqrt(moments.variance + moments.noise),
                targets=targets.get(index),
                output_mean=moments.logits,
                output_std=np.sqrt(moments.logit_variance),
                probabilities=moments.probabilities,
                probability_std=None if spread is None else np.sqrt(spread),
                draws=moments.draws,
            )
            require_finite(bars.std.sum() + bars.output_std.sum(), "error bar")
            found.append(bars.undoing(self.target_scalings[index]) if index in self.target_scalings else bars)
        is_scalar = len(inputs) == 1 and inputs[0].size == len(inputs[0])
        ordered = found[::-1] if self.ensemble_leads else found
        return Predictions(tuple(ordered), inputs[0].ravel() if is_scalar else None)

    def on_own_rows(self, objective: Objective, least: int = 0) -> Predictions:
        """Return the error bars on as many of the fitted rows as is quick, or `least`, evenly spaced."""
        network, laplace, fitted = (
            objective.network,
            self.laplace,
            np.flatnonzero(objective.data.has_weight()),
        )
        count, noisy = _MAX_OWN_ROWS, [0]
        if laplace:
            values = sum(network.graph.size(output.node) for output in network.outputs)
            share = max(planner.NEGLIGIBLE_FLOPS, laplace.plan.cost / 5) / laplace.plan.error_bar_cost(
                count, values
            )
            count, noisy = int(np.clip(share * count, _MIN_OWN_ROWS, count)), [*laplace.likelihood.noise(1.0)]
        count = min(max(count, least), len(fitted))
        rows = replace(objective, data=objective.data.take(fitted[np.arange(count) * len(fitted) // count]))
        targets = {
            index: one.targets.reshape(count, -1)
            for index, one in (observed(rows) if noisy else {}).items()
            if index in noisy and one.weights.all()  # or padding would be taken for targets
        }
        return self.on_rows(objective, rows.data.inputs, targets)

    def _moments(
        self, objective: Objective, inputs: Sequence[Array]
    ) -> Iterator[tuple[str, int, OutputMoments]]:
        """Yield a method, an output and its moments. Ensemble learning has one output, and comes last."""
        network, laplace, ensemble = objective.network, self.laplace, self.ensemble
        if laplace and laplace.gaussian:
            for index in range(len(network.outputs)):
                moments = laplace.gaussian.predictive.moments(network, inputs, index)
                yield "gauss-newton" if laplace.gauss_newton else "laplace", index, moments
        if ensemble:
            stack = regression_stack(objective)
            output = logits = ensemble.predict(network, stack, inputs)
            if stack.op(stack.steps[-1]) is SIGMOID:
                logits = ensemble.predict(network, replace(stack, steps=stack.steps[:-1]), inputs)
            yield "ensemble", 0, OutputMoments(*output, ensemble.run.noise_stds**2, *logits)
