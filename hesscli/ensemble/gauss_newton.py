"""The Gauss-Newton matrix A of the cost in a decoder's means, in the notation of decoder.py.

Equation 29 takes A to be its diagonal, 1 / v. But the sources can bend as the weights bend back, and where a
column has little noise, the curvature along such a valley is a millionth of the diagonal's. So A is solved
whole, as in bundle adjustment: rows are independent given the weights, and each row's K x K block is
eliminated. A change in B reaches the sources and U only through C = dB (B tau)^T, so B is eliminated too.
That leaves H (K + H + 2) equations in dU and C, for any number of rows and columns.
"""

from typing import NamedTuple

import numpy as np

from hesscli import threads
from hesscli.arrays import Array
from hesscli.ensemble.cost import Ensemble
from hesscli.ensemble.decoder import Decoder, DecoderObservations, DecoderPass
from hesscli.ensemble.moments import Gaussians


def equation_count(sources: int, hidden: int) -> int:
    return hidden * (sources + hidden + 2)


def decoder_of(ensemble: Ensemble) -> tuple[Decoder, Array]:
    """Return the ensemble's decoder, and the prior precision of its sources: (K, 1)."""
    assert isinstance(ensemble.observations, DecoderObservations)
    decoder = Decoder(ensemble.observations, ensemble.unknowns, ensemble.noise.precision)
    return decoder, ensemble.groups[-1].prior.precision[:, None]


class SourceBlocks(NamedTuple):
    """The cost of some rows to second order in their sources."""

    gradient: Gaussians  # of C_p: (K, n)
    whitener: Array  # the inverse of the Cholesky factor of each row's block of A: (K, K, n)

    def whitened(self, values: Array) -> Array:
        return np.einsum("kln,l...n->k...n", self.whitener, values)

    def solved(self, values: Array) -> Array:
        """Return each block's inverse times its vector: (K, n)."""
        return np.einsum("kln,kn->ln", self.whitener, self.whitened(values))


def source_blocks(passed: DecoderPass, precision: Array) -> SourceBlocks:
    """Return the blocks J(z)^T M J(z), plus what wide units, the prior, v(U) and the errors add."""
    decoder, (to_mean, to_variance) = passed.decoder, passed.source_gradient()
    blocks = np.einsum("khn,lhn->kln", passed.root_jacobian, passed.root_jacobian)
    blocks += (decoder.kernel[:, None] * decoder.kernel) @ passed.unit_curvature
    # The errors' curvature, through tanh'' = -2 z d, is as much as 15 times the rest in an outlying row.
    from_errors = np.maximum(-2 * decoder.kernel**2 @ (passed.z[:-1] * passed.slope * passed.to_z), 0)
    from_kernel = (decoder.u.variance[:-1] * decoder.metric.diagonal()) @ passed.gain
    np.einsum("kkn->kn", blocks)[...] += precision + from_kernel + from_errors
    gradient = Gaussians(to_mean + precision * passed.sources.mean, to_variance + precision / 2)
    return SourceBlocks(gradient, _inverse_cholesky(blocks))


class _EliminatedRows(NamedTuple):
    """What it takes to find how some rows' sources follow the weights."""

    blocks: SourceBlocks
    pull: Array  # their gradient, times their rates: (K, n)
    s: Array
    z: Array
    slope: Array
    unit_curvature: Array


class ReducedSystem:
    """A with the sources eliminated. `rates` (N,) is the share of its own Newton step that each row takes."""

    def __init__(self, ensemble: Ensemble, rates: Array) -> None:
        self.decoder, source_precision = decoder_of(ensemble)

        def of_chunk(passed: DecoderPass, rows: slice) -> tuple[_EliminatedRows, tuple[Array, ...]]:
            blocks = source_blocks(passed, source_precision)
            chunk = _EliminatedRows(
                blocks,
                blocks.gradient.mean * rates[rows],
                passed.s,
                passed.z,
                passed.slope,
                passed.unit_curvature,
            )
            by_unit = (passed.s[:, None] * passed.s) @ passed.unit_curvature.T  # in U: (K + 1, K + 1, H)
            return chunk, (*passed.weight_gradient(), _gram(passed), by_unit, *_eliminated(passed, chunk))

        self.chunks, sums = [], None
        for chunk, terms in self.decoder.map(of_chunk):
            self.chunks.append(chunk)
            sums = threads.accumulate(sums, terms)
        assert sums is not None
        to_mean, to_variance, self.gram, self.by_unit, self.quadratic, self.linear = sums
        self.weights = ensemble.observations.weights_of(ensemble.unknowns)
        centre, self.precision = (part[: len(to_mean)] for part in ensemble.prior_moments())
        to_mean += self.precision * (self.weights.mean - centre)
        self.gradient = Gaussians(to_mean, to_variance + self.precision / 2)  # of C_p, at the weights

    def step(self, damping: float) -> tuple[Array, float]:
        """Return the change of every mean, and its predicted gain. The weights' A_ii gain damping / v_i."""
        decoder = self.decoder
        change, c = self._weight_step(self.precision + damping / self.weights.variance)
        change_u = change[decoder.observations.positions[0]]
        sources, slope = [], change @ self.gradient.mean
        for chunk in self.chunks:
            change_y = change_u.T @ chunk.s
            to_z = decoder.metric @ (chunk.slope * change_y) + c.T @ chunk.z
            to_y = chunk.slope * to_z + chunk.unit_curvature * change_y
            sources.append(-chunk.blocks.solved(chunk.pull + decoder.kernel @ to_y))
            slope += np.vdot(sources[-1], chunk.blocks.gradient.mean)
        return np.concatenate([change, np.hstack(sources)], axis=None), -float(slope) / 2

    def _weight_step(self, diagonal: Array) -> tuple[Array, Array]:
        """Return the change of the weights (W,), and its C (H + 1, H), with this added to A's diagonal.

        With x = (dU, C), the cost changes by x^T R x / 2 + r^T x + g^T dw, plus dB_d^T A_d dB_d / 2 for each
        column d. So dB_d = -A_d^-1 (g_d + (R x + r)_C (B tau)_d), and C = dB (B tau)^T closes the system.
        """
        decoder, gradient, r = self.decoder, self.gradient.mean, -self.linear
        (at_u, at_b), b_tau = decoder.observations.positions, decoder.b_tau
        (inputs, hidden), size = at_u.shape, at_u.size
        columns = decoder.tau[:, None, None] * self.gram[size:, size:]  # A_d: (D, H + 1, H + 1)
        np.einsum("dii->id", columns)[...] += diagonal[at_b]
        inverses = np.linalg.inv(columns)
        # -dC / d(R x + r)_C, the sum over columns of the Kronecker products A_d^-1 x (B tau)_d (B tau)_d^T
        response = _kronecker_sum(inverses.transpose(1, 2, 0), b_tau[:, None] * b_tau)

        reduced = -self.quadratic  # R
        reduced[:size, :size] += self.gram[:size, :size] * np.tile(decoder.metric, (inputs, inputs))
        by_unit = self.by_unit + np.eye(inputs)[..., None] * diagonal[at_u]
        reduced[:size, :size] += np.einsum("klh,hj->khlj", by_unit, np.eye(hidden)).reshape(size, size)
        same_unit = np.tile(np.eye(hidden), (inputs, 1))[:, None]
        reduced[:size, size:] += (self.gram[:size, size:, None] * same_unit).reshape(size, -1)
        reduced[size:, :size] = reduced[:size, size:].T
        system = np.vstack([reduced[:size], response @ reduced[size:]])
        system[size:, size:] += np.eye(len(response))
        to_c = (np.einsum("dij,jd->id", inverses, gradient[at_b]) @ b_tau.T).ravel() + response @ r[size:]
        x = -np.linalg.solve(system, np.concatenate([gradient[at_u].ravel() + r[:size], to_c]))

        change, to_b = np.empty(len(gradient)), (reduced @ x + r)[size:].reshape(-1, hidden) @ b_tau
        change[at_u] = x[:size].reshape(at_u.shape)
        change[at_b] = -np.einsum("dij,jd->id", inverses, gradient[at_b] + to_b)
        return change, x[size:].reshape(-1, hidden)


def _gram(passed: DecoderPass) -> Array:
    """Return the Gram matrix over the rows of dz/dU, (K + 1) H, and z, H + 1, averaged over the sources."""
    kernel, hidden = passed.decoder.kernel, len(passed.slope)
    features = np.vstack([*(passed.s[:, None] * passed.slope), passed.z])
    # How each feature changes with each source, over d: (K, H, features)
    lifts = np.zeros((len(kernel), hidden, len(features)))
    source, unit = np.indices(kernel.shape)
    lifts[source, unit, source * hidden + unit], lifts[source, unit, unit - hidden - 1] = 1, kernel
    return features @ features.T + (lifts.mT @ passed.slope_products @ lifts).sum(0)


def _eliminated(passed: DecoderPass, chunk: _EliminatedRows) -> tuple[Array, Array]:
    """Return E^T A_s^-1 E and E^T A_s^-1 g, where A_s is the sources' blocks and E couples them to (dU, C).

    In one row, E[k] is the outer product of s with d2C / ds_k dy, and then that of z with J(z)[k].
    """
    whitened, s, z = chunk.blocks.whitened, passed.s, passed.z
    kernel = passed.decoder.kernel.T @ chunk.blocks.whitener
    to_u = whitened(passed.metric_jacobian) * passed.slope + kernel * passed.unit_curvature
    to_c = kernel * passed.slope

    def block(left: Array, left_units: Array, right: Array, right_units: Array) -> Array:
        return _kronecker_sum(left[:, None] * right, np.einsum("kan,kbn->abn", left_units, right_units))

    across, pull = block(s, to_u, z, to_c), whitened(chunk.pull)
    linear = [s @ np.einsum("khn,kn->nh", to_u, pull), z @ np.einsum("khn,kn->nh", to_c, pull)]
    quadratic = np.block([[block(s, to_u, s, to_u), across], [across.T, block(z, to_c, z, to_c)]])
    return quadratic, np.concatenate(linear, axis=None)


def _kronecker_sum(left: Array, right: Array) -> Array:
    """Return the sum over n of the Kronecker products of (I, J, n) and (A, B, n): (I A, J B)."""
    products = left.reshape(-1, left.shape[-1]) @ right.reshape(-1, right.shape[-1]).T
    return (
        products.reshape(*left.shape[:2], *right.shape[:2]).swapaxes(1, 2).reshape(len(left) * len(right), -1)
    )


def _inverse_cholesky(blocks: Array) -> Array:
    """Return L^-1 for each block L L^T, both (K, K, n). LAPACK is slower at so many small blocks."""
    count = len(blocks)
    both = np.concatenate([blocks, np.broadcast_to(np.eye(count)[..., None], blocks.shape)], axis=1)
    for k in range(count):
        both[k] /= np.sqrt(both[k, k])
        both[k + 1 :] -= both[k, k + 1 : count, None] * both[k]
    return both[:, count:]
