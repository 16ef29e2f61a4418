"""Predictions under a Gaussian posterior, through the linearised network (Immer, Korzepa and Bauer 2021).

A network is linearised up to its logits a, or its outputs where it has none:

    a ~ N(a(w), J A^-1 J^T)

With a prior tuned on held-out rows a classifier's prediction is the probit's, f(a / sqrt(1 + pi v / 8)) for
the variances v (MacKay 1992). Otherwise it is the network's own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis.covariance import Covariance
from hesscli.analysis.likelihood import Likelihood
from hesscli.analysis.readout import Readout, probit
from hesscli.analysis.structures import LaplacePlan
from hesscli.arrays import Array, tiles
from hesscli.engine.compute import Compute
from hesscli.engine.evaluation import predict
from hesscli.engine.jacobian import NodeValues
from hesscli.engine.sample_gradients import Cotangents, SampleGradients
from hesscli.network.graph import Graph, Network
from hesscli.network.losses import GaussianLikelihood


class OutputMoments(NamedTuple):
    """Arrays are (rows, values a row), and the variances are those due to the weights."""

    mean: Array
    variance: Array
    noise: Array | float  # its variance
    logits: Array  # or the output, where there are none
    logit_variance: Array
    probabilities: Array | None = None  # this and the next for a classifier
    probability_variance: Array | None = None
    draws: int | None = None  # of the weights, if `logit_variance` is an estimate


@dataclass(frozen=True, eq=False)
class Predictive:
    covariance: Covariance
    plan: LaplacePlan
    likelihood: Likelihood
    alpha: float
    beta: float
    noise: dict[int, float]  # by output: its variance, or the factor on a variance that the network predicts
    is_tuned: bool
    seed: int
    # By output with a squared error: (K,) factors on the variances of its columns, which average 1.
    column_factors: dict[int, Array] = field(default_factory=dict)

    def moments(self, network: Network, inputs: Sequence[Array], index: int) -> OutputMoments:
        """Return those of one output, on some rows."""
        readout = self.readout(network, index)
        values = self._values(network, inputs, readout.tail.inputs)
        draws = self.plan.draws(len(inputs[0]), values.size)
        logits, variance, spreads = (
            self._drawn(values, readout, draws) if draws else self._exact(values, readout)
        )
        found = OutputMoments(logits, variance, self.noise.get(index, 0.0), logits, variance, draws=draws)
        if spreads is not None:
            is_classifier = index not in self.noise and readout.probabilities is not None
            ends = readout((probit(logits, variance) if is_classifier and self.is_tuned else logits).T)
            if readout.output not in readout.tail.inputs:
                found = found._replace(mean=ends[0].T, variance=spreads[0])
            if is_classifier:
                found = found._replace(probabilities=ends[-1].T, probability_variance=spreads[-1])
        if index in self.column_factors:
            factors = np.resize(self.column_factors[index], found.mean.shape[1])
            found = found._replace(variance=found.variance * factors, noise=found.noise * factors)
            return found if readout.tail.steps else found._replace(logit_variance=found.variance)
        if index not in self.likelihood.predicted_noise:
            return found
        means = partial(self.of_means, index)
        return OutputMoments(
            means(found.mean),
            means(found.variance),
            found.noise * self.predicted_noise(network, inputs, index),
            means(logits),
            means(variance),
            draws=draws,
        )

    def trial_variances(self, network: Network, inputs: Sequence[Array], node: int, ratios: Array) -> Array:
        """Return (N, V, 1 + R): a node's values, and then the diagonal of J C(r) J^T for each ratio."""
        values = self._values(network, inputs, [node])
        if draws := self.plan.draws(len(inputs[0]), values.size, len(ratios)):
            linear, estimates = Readout(Graph((), (), (node,), ()), node, None), []
            with progress.task("Priors", len(ratios)) as advance:
                for ratio in ratios:
                    centre, variances, _ = replace(self, alpha=ratio, beta=1.0)._drawn(values, linear, draws)
                    estimates.append(variances)
                    advance(1)
            return np.dstack([centre, *estimates])
        at_once = max(1, min(len(ratios), Compute.workspace_values // 2 // values.shard.weights.size))

        def of_chunk(samples: SampleGradients, initial: Cotangents) -> Array:
            found = np.zeros((samples.rows, values.size, len(ratios)))
            for coordinates, gains in self.covariance.of_outputs(samples, initial):
                squares = np.square(coordinates)
                for some in tiles(0, len(ratios), at_once):
                    found[..., some] += squares @ gains(ratios[some])
            return found.clip(min=0)

        chunks = values.backward(of_chunk, (2 * values.size + at_once) * self.plan.coordinates)
        return np.concatenate([np.dstack(chunk) for chunk in chunks])

    def readout(self, network: Network, index: int) -> Readout:
        return Readout.of(network, index, self.likelihood.links.get(index))

    def of_means(self, index: int, values: Array) -> Array:
        """Return the means' part of values (N, V, ...), for an output that may hold their spreads too."""
        loss = self.likelihood.predicted_noise.get(index)
        if loss is None or loss.options["spread_output"] is not None:
            return values
        halves = values.reshape(len(values), -1, 2, loss.channels, *values.shape[2:])
        return halves[:, :, 0].reshape(len(values), -1, *values.shape[2:])

    def predicted_noise(self, network: Network, inputs: Sequence[Array], index: int) -> Array:
        """Return the variances that the network predicts for an output's targets: (N, targets)."""
        loss, rows = self.likelihood.predicted_noise[index], len(inputs[0])
        assert isinstance(loss.formula, GaussianLikelihood)
        outputs, other = predict(network, inputs), loss.options["spread_output"]
        spreads = (
            outputs[index].reshape(rows, -1, 2, loss.channels)[:, :, 1] if other is None else outputs[other]
        )
        return loss.formula.variance(spreads.reshape(rows, -1))

    def _values(self, network: Network, inputs: Sequence[Array], nodes: Sequence[int]) -> NodeValues:
        layers = self.plan.layers
        return NodeValues(network if layers is None else network.restricted(layers), inputs, nodes)

    def _exact(self, values: NodeValues, readout: Readout) -> tuple[Array, Array, Array | None]:
        """Return the logits and their variances, (N, V) each, and the readout's, if it has a tail."""
        ratio, size, has_tail = np.array([self.alpha / self.beta]), values.size, bool(readout.tail.steps)

        def of_chunk(samples: SampleGradients, initial: Cotangents) -> Array:
            found = np.zeros((samples.rows, size, size if has_tail else 1))
            for part, gains in self.covariance.of_outputs(samples, initial):
                found += part @ (part.mT * gains(ratio)) if has_tail else np.square(part) @ gains(ratio)
            return found / self.beta

        logits, variances, spreads = [], [], []
        held = size * (3 * self.plan.coordinates + 3 * has_tail * size)
        for centre, found in values.backward(of_chunk, held):
            logits.append(centre)
            variances.append(np.diagonal(found, axis1=1, axis2=2) if has_tail else found[..., 0])
            if has_tail:
                spreads.append(readout.variances(centre, found, self.seed))
        joined = np.concatenate(spreads, axis=1) if has_tail else None
        return np.concatenate(logits), np.concatenate(variances).clip(min=0), joined

    def _drawn(self, values: NodeValues, readout: Readout, draws: int) -> tuple[Array, Array, Array | None]:
        """Return the same, estimated from draws of the weights. Each draw's mirror image is free."""
        squares, sums = np.zeros(()), np.zeros(())
        for centre, shifts in self._shifts(values, draws):
            squares = squares + np.square(shifts).sum(0) / draws
            if readout.tail.steps:
                mirrored = (centre + np.concatenate([shifts, -shifts])).mT
                moves = np.subtract(readout(mirrored), readout(centre.T[None])).mT
                sums = sums + np.array([moves.sum(1), np.square(moves).sum(1)]) / (2 * draws)
        if not readout.tail.steps:
            return centre, squares, None
        return (
            centre,
            squares,
            readout.with_rare_changes((sums[1] - sums[0] ** 2).clip(min=0), centre, squares, 0.0),
        )

    def _shifts(self, values: NodeValues, draws: int) -> Iterator[tuple[Array, Array]]:
        """Yield the values (N, V), and their changes (S, N, V) under a few draws of the weights at a time."""
        rng, size = np.random.default_rng(self.seed), values.shard.weights.size
        largest = max(size, 4 * len(values.shard.data) * values.size, values.shard.graph.values_per_sample)
        with progress.task("Error bars", draws) as advance:
            for some in tiles(0, draws, Compute.workspace_values // largest):
                normals = rng.standard_normal((some.stop - some.start, size))
                yield values.forward(self.covariance.draws(normals, self.alpha / self.beta) / self.beta**0.5)
                advance(len(normals))
