"""Weight matrices that are functions of the weights, computed once for all the rows."""

from dataclasses import dataclass, replace

import numpy as np

from hesscli.arrays import Array, matching
from hesscli.network.graph import WeightMatrix
from hesscli.network.ops.convolution import Winograd


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldedMatrix(WeightMatrix):
    """A kernel K (I, G, J) with the normalisation after it multiplied in. The last row e is the bias.

    The layers gamma (f K z + o) + beta are the one layer U z, where each of f, o, gamma and beta is (G, J):

        U = gamma A + beta e        A = f K + o e

    U is bilinear in the weights, so the loss has the curvature `second_order` on top of that through U.
    """

    kernel: WeightMatrix
    has_bias: bool
    factor: Array
    offset: Array
    gain: WeightMatrix | None  # gamma above beta, (1 or 2, G * J, 1); None if they are within f and o
    scaled: Array  # A
    gamma: Array

    @classmethod
    def at(
        cls,
        weights: Array,
        kernel: WeightMatrix,
        has_bias: bool,
        factor: Array,
        offset: Array,
        gain: WeightMatrix | None,
    ) -> "FoldedMatrix":
        scaled = _with_bias_row(kernel.values(weights), has_bias) * factor
        scaled[-1] += offset
        gamma = np.ones_like(factor) if gain is None else gain.values(weights)[0].reshape(factor.shape)
        return cls(
            kernel.places,
            kernel=kernel,
            has_bias=has_bias,
            factor=factor,
            offset=offset,
            gain=gain,
            scaled=scaled,
            gamma=gamma,
        )

    def moved(self, weights: Array) -> "FoldedMatrix":
        return self.at(weights, self.kernel, self.has_bias, self.factor, self.offset, self.gain)

    def values(self, weights: Array) -> Array:
        """Return U. The weights are those that it was made at."""
        return self.scaled if self.gain is None else self._times_gain(self.gain.values(weights))

    def tangent(self, directions: Array) -> Array:
        moved = self.kernel.tangent(directions) * matching(self.factor * self.gamma, directions)
        moved = _with_bias_row(moved, self.has_bias)
        if self.gain is not None:
            moved += self._times_gain(self.gain.tangent(directions))
        return moved

    def add_into(self, flat: Array, values: Array) -> None:
        self._add_to_kernel(flat, values * matching(self.factor * self.gamma, values))
        self._add_to_gain(flat, values * matching(self.scaled, values), values[..., -1, :, :])

    def add_second_order(self, flat: Array, gradient: Array, directions: Array) -> None:
        """Add the tangent of `add_into(flat, gradient)` along directions (T, W), for dE/dU held still."""
        if self.gain is None:
            return
        carried = matching(gradient * matching(self.factor, gradient), directions)
        self._add_to_kernel(flat, carried * self._gamma_of(self.gain.tangent(directions)))
        terms = _with_bias_row(self.kernel.tangent(directions), self.has_bias) * carried
        self._add_to_gain(flat, terms, np.zeros_like(terms[..., 0, :, :]))

    def _gamma_of(self, gain: Array) -> Array:
        return gain[..., 0, :, :].reshape(*gain.shape[:-3], 1, *self.factor.shape)

    def _times_gain(self, gain: Array) -> Array:
        """Return gamma A + beta e."""
        product = matching(self.scaled, gain) * self._gamma_of(gain)
        if gain.shape[-3] == 2:
            product[..., -1, :, :] += gain[..., 1, :, :].reshape(*gain.shape[:-3], *self.factor.shape)
        return product

    def _add_to_kernel(self, flat: Array, values: Array) -> None:
        self.kernel.add_into(flat, values if self.has_bias else values[..., :-1, :, :])

    def _add_to_gain(self, flat: Array, by_row: Array, to_beta: Array) -> None:
        if self.gain is not None and self.gain.positions is not None:
            both = np.stack([by_row.sum(-3), to_beta][: len(self.gain.positions)], axis=-3)
            self.gain.add_into(flat, both.reshape(*both.shape[:-3], *self.gain.positions.shape))


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradMatrix(WeightMatrix):
    """G U: a linear function of a kernel with its bias."""

    kernel: FoldedMatrix
    use: Winograd

    def moved(self, weights: Array) -> "WinogradMatrix":
        return replace(self, kernel=self.kernel.moved(weights))

    def values(self, weights: Array) -> Array:
        return self.use.transformed(self.kernel.values(weights))

    def tangent(self, directions: Array) -> Array:
        return self.use.transformed(self.kernel.tangent(directions))

    def add_into(self, flat: Array, values: Array) -> None:
        self.kernel.add_into(flat, self.use.untransformed(values))


def _with_bias_row(kernel: Array, has_bias: bool) -> Array:
    return kernel if has_bias else np.concatenate([kernel, np.zeros_like(kernel[..., :1, :, :])], axis=-3)
