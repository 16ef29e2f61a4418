"""The cost C = C_q + C_p of a posterior, and its gradient.

C_q is minus the posterior's entropy and C_p is minus the expected log probability of data and unknowns.
With exact moments, -C is a lower bound on the log evidence.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, reduce

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, tiles
from hesscli.engine.compute import Compute
from hesscli.engine.passes import Trace, forward
from hesscli.ensemble.moments import Gaussians, Propagation
from hesscli.ensemble.priors import Prior, PriorGroup, entropy
from hesscli.ensemble.rules import Rule
from hesscli.network.graph import Graph
from hesscli.threads import Result

_MIN_CHUNK_ROWS = 64  # with fewer, each chunk's copy of the weights' gradient is most of the work
_SAMPLED_PAIRS = 128  # of draws: few beside the passes of the hundreds of sweeps that they check


@dataclass(frozen=True, eq=False)
class Observations(ABC):
    """Targets, and the stack that explains them. The unknowns are its weights, then any sources as (K, N)."""

    stack: Graph
    rule: Rule
    weight_count: int
    targets: Array  # (outputs, N)
    _: KW_ONLY
    compute: Compute = field(default_factory=Compute)
    sample_weights: Array | None = None  # (N,): a row with the weight u counts as u rows

    @property
    def rows(self) -> int:
        return self.targets.shape[1]

    @cached_property
    def count(self) -> float:
        """How many observations of each output the rows stand for."""
        return self.rows if self.sample_weights is None else float(self.sample_weights.sum())

    def weighted(self, values: Array, rows: slice) -> Array:
        """Return values (..., some rows) times their sample weights."""
        return values if self.sample_weights is None else values * self.sample_weights[rows]

    def weights_of(self, unknowns: Gaussians) -> Gaussians:
        return unknowns.take(slice(self.weight_count))

    def sources_of(self, unknowns: Gaussians) -> Gaussians:
        """Return the sources (K, N) as a view, of shape (0, N) if the inputs are known."""
        return Gaussians(*(part[self.weight_count :].reshape(-1, self.rows) for part in unknowns))

    @abstractmethod
    def inputs_at(self, values: Array) -> Array:
        """Return what the stack reads, (features, N), with the unknowns at exactly these values."""

    @abstractmethod
    def misfit(self, unknowns: Gaussians) -> Array:
        """Return the sum over rows of (t - m(f))^2 + v(f): (outputs,)."""

    @abstractmethod
    def misfit_and_gradient(self, unknowns: Gaussians, precision: Array) -> tuple[Array, Gaussians]:
        """Return the misfit, and the gradient of `precision @ misfit / 2`, the observations' share of C_p."""

    def map_values(self, values: Array, work: Callable[[Trace, slice], Result]) -> Iterator[Result]:
        """Yield `work` of each chunk's plain forward pass, with the unknowns at exactly these values."""
        matrices, inputs = [matrix.values(values) for matrix in self.stack.matrices], self.inputs_at(values)
        return self.by_chunk(lambda rows: work(forward(self.stack, [inputs[:, rows]], matrices), rows))

    def squared_errors(self, values: Array) -> Array:
        """Return the sum over rows of (t - f)^2 at these values of the unknowns: (outputs,)."""

        def of_chunk(trace: Trace, rows: slice) -> Array:
            errors = trace.value(self.stack.steps[-1]) - self.targets[:, rows]
            return self.weighted(errors * errors, rows).sum(1)

        return sum(self.map_values(values, of_chunk), self.round_off)

    @cached_property
    def round_off(self) -> Array:
        """The misfit that float64 cannot resolve. Without it an exact fit would drive the noise to zero."""
        unit = float(np.abs(self.targets).max()) or 1.0
        return np.full(len(self.targets), self.count * (np.finfo(np.float64).eps * unit) ** 2)

    @property
    def values_per_row(self) -> int:
        """A row's size in a batch. A pass with moments holds several times a plain one's values."""
        return 4 * self.stack.values_per_sample

    def by_chunk(self, work: Callable[[slice], Result]) -> Iterator[Result]:
        most = self.compute.batch_values // self.values_per_row
        chunks = tiles(0, self.rows, min(max(most, _MIN_CHUNK_ROWS), self.compute.chunk_rows))
        return threads.in_order(work, chunks, self.compute.workers, each=16)  # the results are small


@dataclass(frozen=True, eq=False)
class RegressionObservations(Observations):
    """Targets that any stack makes from known inputs, so that the weights are the only unknowns."""

    inputs: Array  # (features, N)

    def inputs_at(self, values: Array) -> Array:
        return self.inputs

    def map(self, weights: Gaussians, work: Callable[[Propagation, slice], Result]) -> Iterator[Result]:
        """Yield `work` of the forward pass of each chunk of rows, in order."""
        return self.by_chunk(
            lambda rows: work(Propagation(self.stack, self.rule, weights, self.inputs[:, rows]), rows)
        )

    def misfit(self, unknowns: Gaussians) -> Array:
        return sum(self.map(unknowns, self._misfit), self.round_off)

    def misfit_and_gradient(self, unknowns: Gaussians, precision: Array) -> tuple[Array, Gaussians]:
        def of_chunk(passed: Propagation, rows: slice) -> tuple[Array, Gaussians]:
            errors = passed.output.mean - self.targets[:, rows]
            precisions = self.weighted(np.repeat(precision[:, None], errors.shape[1], 1), rows)
            return self._misfit(passed, rows), passed.gradient(errors * precisions, precisions / 2)

        misfit, gradient = reduce(threads.accumulate, self.map(unknowns, of_chunk))
        return misfit + self.round_off, gradient

    def _misfit(self, passed: Propagation, rows: slice) -> Array:
        errors = passed.output.mean - self.targets[:, rows]
        return self.weighted(errors * errors + passed.output.variance, rows).sum(1)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A posterior over every unknown, with the misfit that it leaves."""

    observations: Observations
    unknowns: Gaussians
    groups: tuple[PriorGroup, ...]  # each unknown is in one
    noise: Prior  # of the errors t - f, with a row for each output
    misfit: Array

    @cached_property
    def cost(self) -> float:
        priors = sum(prior.cost(self.unknowns.take(positions)) for positions, prior in self.groups)
        noise = self.noise.cost_of(self.misfit, self.observations.count)
        return noise + priors - entropy(self.unknowns.variance)

    def at(self, unknowns: Gaussians) -> "Ensemble":
        return replace(self, unknowns=unknowns, misfit=self.observations.misfit(unknowns))

    def at_with_gradient(self, unknowns: Gaussians) -> tuple["Ensemble", Gaussians]:
        """Return the ensemble with these unknowns, and dC_p/dm and dC_p/dv there: (unknowns,) each."""
        misfit, (to_mean, to_variance) = self.observations.misfit_and_gradient(unknowns, self.noise.precision)
        centre, precision = self.prior_moments()
        gradient = Gaussians(to_mean + precision * (unknowns.mean - centre), to_variance + precision / 2)
        return replace(self, unknowns=unknowns, misfit=misfit), gradient

    def prior_moments(self) -> tuple[Array, Array]:
        """Return the expected prior mean and prior precision: (unknowns,) each."""
        centre, precision = np.empty((2, len(self.unknowns.mean)))
        for positions, prior in self.groups:
            centre[positions], precision[positions] = prior.location.mean, prior.precision[:, None]
        return centre, precision

    def sampled_cost(self, rng: np.random.Generator, pairs: int = _SAMPLED_PAIRS) -> tuple[float, float]:
        """Return a Monte Carlo estimate of C that uses no propagated moments, and its standard error.

        The other terms are exact, so only the misfit is sampled. Draws come in mirrored pairs, which
        cancels the part of the error that is linear in the unknowns.
        """
        mean, std = self.unknowns.mean, np.sqrt(self.unknowns.variance)
        errors, gaps = self.observations.squared_errors, np.empty(pairs)
        with progress.task("Sampling the cost", len(gaps)) as advance:
            for pair in range(len(gaps)):
                shift = std * rng.standard_normal(len(std))
                misfit = (errors(mean + shift) + errors(mean - shift)) / 2
                gaps[pair] = (misfit - self.misfit) @ self.noise.precision / 2
                advance(1)
        return self.cost + float(gaps.mean()), float(gaps.std(ddof=1) / np.sqrt(len(gaps)))
