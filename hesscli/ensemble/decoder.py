"""The misfit of a decoder f = B^T z, z = tanh(U^T s), and its gradient.

A value has a mean m, a variance u due to the weights alone, and a Jacobian J with respect to the sources s,
which lets the paths from one source cancel or reinforce. Its whole variance is v = u + J^2 v(s). With
elementwise squares, for y = W z and for z = tanh y, whose m(z) and v(z) come from a rule of rules.py:

    m(y) = m(W) m(z),     u(y) = m(W)^2 u(z) + v(W) [m(z)^2 + v(z)],   J(y) = m(W) J(z),
    d^2 = v(z) / v(y),    u(z) = d^2 u(y),                             J(z) = d J(y).

With one hidden layer, the cost needs the outputs' Jacobians only through M = E[B tau B^T], for the noise
precisions tau, so most of the work is on H units and not on D columns.

Those moments take z as linear in the sources, and see tanh at three points. A minimum of the cost hides
thousands of nats in both gaps: in units whose slopes cancel while their curvatures do not, and in saturated
units whose y is wide. So u(z) also carries an allowance for each, which cannot cancel between units:

    allowance = (m(z) - tanh m(y))^2 + tail.

The variance of z's term of second order is twice that square. v(z) has it already unless the slopes cancel,
so half is added. `_tail` has the other term. Both vanish as v(y)^2 or faster.

U is (K + 1, H) and B is (H + 1, D), with the biases as last rows. The last axis of a value is the rows'.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, Indices
from hesscli.ensemble.cost import Observations
from hesscli.ensemble.moments import Gaussians
from hesscli.ensemble.rules import ratio
from hesscli.network.activations import TANH
from hesscli.threads import Result


@dataclass(frozen=True, eq=False)
class DecoderObservations(Observations):
    """Targets that a tanh layer and a linear one make from unknown sources."""

    @cached_property
    def positions(self) -> list[Indices]:
        """Where U and B are among the unknowns."""
        return [np.asarray(matrix.positions)[:, 0] for matrix in self.stack.matrices]

    @property
    def values_per_row(self) -> int:
        return super().values_per_row * (1 + self.stack.size(self.stack.inputs[0]) // 4)  # for the Jacobians

    def inputs_at(self, values: Array) -> Array:
        return values[self.weight_count :].reshape(-1, self.rows)

    def misfit(self, unknowns: Gaussians) -> Array:
        return sum(Decoder(self, unknowns).map(lambda passed, _: passed.misfit()), self.round_off)

    def misfit_and_gradient(self, unknowns: Gaussians, precision: Array) -> tuple[Array, Gaussians]:
        gradient = Gaussians(*np.zeros((2, len(unknowns.mean))))
        to_weights, to_sources = self.weights_of(gradient), self.sources_of(gradient)

        def of_chunk(passed: DecoderPass, rows: slice) -> tuple[Array, Gaussians]:
            to_sources.mean[:, rows], to_sources.variance[:, rows] = passed.source_gradient()
            return passed.misfit(), passed.weight_gradient()

        misfit, weights = Decoder(self, unknowns, precision).sum(of_chunk)
        to_weights.mean[:], to_weights.variance[:] = weights
        return misfit + self.round_off, gradient


class Decoder:
    """The posterior of U, B and the sources. Without the noise precisions (D,), it gives only the misfit."""

    def __init__(
        self, observations: DecoderObservations, unknowns: Gaussians, tau: Array | None = None
    ) -> None:
        self.observations, self.sources = observations, observations.sources_of(unknowns)
        self.u, self.b = map(unknowns.take, observations.positions)
        self.kernel, self.output_kernel = self.u.mean[:-1], self.b.mean[:-1]
        if tau is not None:
            self.tau, self.b_tau = tau, self.output_kernel * tau
            self.b_variance_tau = self.b.variance[:-1] @ tau
            # M = R^T R. M itself would lose the other columns beside one whose noise is a million times less.
            factors = [self.output_kernel * np.sqrt(tau), np.diag(np.sqrt(self.b_variance_tau))]
            self.root = np.asarray(np.linalg.qr(np.hstack(factors).T, "r"))
            self.metric = self.root.T @ self.root

    def map(self, work: Callable[["DecoderPass", slice], Result]) -> Iterator[Result]:
        """Yield `work` of the forward pass of each chunk of rows, in order."""
        targets = self.observations.targets
        return self.observations.by_chunk(
            lambda rows: work(
                DecoderPass(self, self.sources.take((slice(None), rows)), targets[:, rows]), rows
            )
        )

    def sum(self, work: Callable[["DecoderPass", slice], Result]) -> Result:
        """Return the sum of what `map` yields."""
        return reduce(threads.accumulate, self.map(work))


class DecoderPass:
    """One forward pass from some rows' sources (K, n) to their errors against the targets (D, n)."""

    def __init__(self, decoder: Decoder, sources: Gaussians, targets: Array) -> None:
        self.decoder, self.sources, self.targets = decoder, sources, targets
        self.s = _with_ones(sources.mean)
        self.s_squared = _with_ones(sources.mean**2 + sources.variance)
        y, self.own = decoder.u.mean.T @ self.s, decoder.u.variance.T @ self.s_squared  # m(y) and u(y)
        self.y_variance = self.own + (decoder.kernel**2).T @ sources.variance
        z, self.z_variance, self.reverse_rule = decoder.observations.rule(TANH, y, self.y_variance)
        self.gain = self.z_variance / self.y_variance
        self.slope = np.sqrt(self.gain)  # d
        self.tanh = np.tanh(y)
        self.shift = z - self.tanh
        self.tail = _tail(y, self.y_variance)
        self.allowance = self.shift**2 + self.tail.value
        self.z, self.z_own = _with_ones(z), self.gain * self.own + self.allowance  # m(z) and u(z)
        self.errors = decoder.b.mean.T @ self.z - targets

    def misfit(self) -> Array:
        """Return the sum over rows of (t - m(f))^2 + v(f): (D,)."""
        decoder = self.decoder
        jacobian = (decoder.output_kernel.T * decoder.kernel[:, None]) @ self.slope  # J(f): (K, D, n)
        from_sources = (np.square(jacobian, out=jacobian) @ self.sources.variance[..., None]).sum((0, 2))
        from_weights = self.z_own.sum(1) @ decoder.output_kernel**2 + self._z_squares @ decoder.b.variance
        return np.vecdot(self.errors, self.errors) + from_sources + from_weights

    def row_costs(self) -> Array:
        """Return each row's share of tau @ misfit / 2, less a constant: (n,)."""
        decoder, from_sources = self.decoder, (self._squared_jacobian * self.sources.variance).sum(0)
        from_weights = decoder.metric.diagonal() @ self.z_own + decoder.b_variance_tau @ self.z[:-1] ** 2
        return (decoder.tau @ self.errors**2 + from_sources + from_weights) / 2

    def source_gradient(self) -> Gaussians:
        """Return the gradient of tau @ misfit / 2 at the sources: (K, n)."""
        decoder, (to_y, to_y_variance, to_own) = self.decoder, self._to_y
        to_squares = decoder.u.variance[:-1] @ to_own
        return Gaussians(
            decoder.kernel @ to_y + 2 * self.sources.mean * to_squares,
            decoder.kernel**2 @ to_y_variance + to_squares + self._squared_jacobian / 2,
        )

    def weight_gradient(self) -> Gaussians:
        """Return that gradient at the weights: (W,)."""
        decoder, (to_y, to_y_variance, to_own) = self.decoder, self._to_y
        kernel, (at_u, at_b) = decoder.kernel, decoder.observations.positions
        lifted = self.slope_products * kernel[:, None]  # (K, H, H)
        to_u, to_b = self.s @ to_y.T, self.z @ self.errors.T * decoder.tau
        to_u[:-1] += 2 * kernel * (self.sources.variance @ to_y_variance.T) + (lifted * decoder.metric).sum(2)
        covariance = (kernel[..., None] * lifted).sum(0) + np.diag(self.z_own.sum(1))  # of z, over the rows
        to_b[:-1] += covariance @ decoder.b_tau
        gradient = Gaussians(*np.empty((2, at_u.size + at_b.size)))
        gradient.mean[at_u], gradient.variance[at_u] = to_u, self.s_squared @ to_own.T
        gradient.mean[at_b], gradient.variance[at_b] = to_b, np.outer(self._z_squares, decoder.tau / 2)
        return gradient

    @cached_property
    def root_jacobian(self) -> Array:
        """R J(z), where J(z)[k] = d U[k]: (K, H, n)."""
        return (self.decoder.root * self.decoder.kernel[:, None]) @ self.slope

    @cached_property
    def metric_jacobian(self) -> Array:
        """M J(z): (K, H, n)."""
        return self.decoder.root.T @ self.root_jacobian

    @cached_property
    def slope_products(self) -> Array:
        """The sum over rows of v(s) d d^T, for each source: (K, H, H)."""
        return (self.sources.variance[:, None] * self.slope) @ self.slope.T

    @cached_property
    def unit_curvature(self) -> Array:
        """What a wide y adds to the Gauss-Newton curvature M_jj d^2 in m(y): (H, n)."""
        mean_slope = 1 - self.z[:-1] ** 2 - self.z_variance  # dm(z)/dm(y), from h' = 1 - h^2
        from_shift = (mean_slope - (1 - self.tanh**2)) ** 2
        own = (
            np.maximum(mean_slope**2 - self.gain, 0) + from_shift + self.tail.by_mean**2 * self.tail.value / 2
        )
        return self.decoder.metric.diagonal()[:, None] * own

    @cached_property
    def to_z(self) -> Array:
        """The gradient at m(z), without what passes through the allowance: (H, n)."""
        return self.decoder.b_tau @ self.errors + self.decoder.b_variance_tau[:, None] * self.z[:-1]

    @cached_property
    def _squared_jacobian(self) -> Array:
        return np.einsum("khn,khn->kn", self.root_jacobian, self.root_jacobian)

    @cached_property
    def _z_squares(self) -> Array:
        """The sum over rows of m(z)^2 + v(z): (H + 1,)."""
        return np.vecdot(self.z, self.z) + np.append((self.z_variance + self.allowance).sum(1), 0)

    @cached_property
    def _to_y(self) -> tuple[Array, Array, Array]:
        """The gradient at m(y), v(y) and u(y), the last with its path through v(y): (H, n) each."""
        to_z_own = self.decoder.metric.diagonal()[:, None] / 2
        to_shift = 2 * to_z_own * self.shift
        to_slope = np.einsum(
            "kh,khn->hn", self.decoder.kernel, self.metric_jacobian * self.sources.variance[:, None]
        )
        to_gain = to_z_own * self.own + ratio(to_slope, 2 * self.slope)
        to_z_variance = to_gain / self.y_variance
        to_y, to_variance = self.reverse_rule(self.to_z + to_shift, to_z_variance)
        to_log_tail = to_z_own * self.tail.value
        to_y += to_log_tail * self.tail.by_mean - to_shift * (1 - self.tanh**2)
        to_variance += to_log_tail * self.tail.by_variance - to_z_variance * self.gain
        return to_y, to_variance, to_variance + to_z_own * self.gain


class _Tail(NamedTuple):
    value: Array
    by_mean: Array  # the derivatives of its logarithm
    by_variance: Array


def _tail(mean: Array, variance: Array) -> _Tail:
    """Return an estimate of the variance of tanh(y) that three points cannot see: (H, n).

    A saturated unit's variance falls as exp(8 v - 4 |m|), or as exp(-m^2 / 2 v) once y can cross zero, which
    is where |m| < 4 v. The factor before it is about the variance of z's term of third order at m = 0, for a
    small v, and levels off at 2/3.
    """
    size, cube = np.abs(mean), variance * variance * variance
    rate = np.minimum(size / variance, 4)
    value = cube / (3 + 1.5 * cube) * np.exp(rate * (rate * variance / 2 - size))
    return _Tail(value, np.copysign(rate, -mean), rate**2 / 2 + 6 / (variance * (2 + cube)))


def _with_ones(values: Array) -> Array:
    return np.concatenate([values, np.ones((1, values.shape[1]))])
