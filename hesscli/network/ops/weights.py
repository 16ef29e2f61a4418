"""Uses of weights: the only ops that read them.

A use computes a[g, j] = sum_i w[i, g, j] z[i, g] at every position of every sample, with w of shape
(rows I, groups G, units J). A dense layer has one group; a depthwise convolution or a per-channel
scale has one for each channel. A bias is a last row whose z is 1.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from hesscli.arrays import Array, Shape, contiguous
from hesscli.network.ops.base import NotDifferentiable, Op, OpState, Tangents


class WeightUse(Op):
    """Linear in its inputs and linear in its weights. The drivers form every weight term from these rules."""

    def __init__(self, matrix: int, matrix_shape: Shape, positions: Shape) -> None:
        self.matrix = matrix  # its place in `Graph.matrices`
        self.rows, self.groups, self.units = matrix_shape
        self.positions = positions
        self.multiplications = prod(matrix_shape) * prod(positions)  # for one sample

    def forward(self, state: OpState) -> Array:
        return self.apply(state.matrix, state.inputs)

    @abstractmethod
    def apply(self, matrix: Array, inputs: Sequence[Array]) -> Array:
        """Return the output for weights (..., I, G, J); for a tangent of the weights, its share of R(a)."""

    @abstractmethod
    def weight_gradient(self, inputs: Sequence[Array], cotangent: Array) -> Array:
        """Return sum over positions and samples of z[i, g] d[g, j]: (..., I, G, J)."""

    @abstractmethod
    def weight_diagonal(self, inputs: Sequence[Array], diagonal: Array) -> Array:
        """Return the same sum of z[i, g]^2 D[g, j], for a diagonal D of d2E/da2: (I, G, J)."""

    @abstractmethod
    def design(self, inputs: Sequence[Array], rows: slice) -> Array:
        """Return some rows of z, the bias's ones included: (..., rows, G, positions * N)."""

    def residuals(self, state: OpState) -> OpState:
        return OpState(state.inputs, matrix=state.matrix, cotangent=state.cotangent)

    def flat(self, x: Array) -> Array:
        """Return (..., C, positions * N) from (..., C, *positions, N)."""
        return x.reshape(*x.shape[: -len(self.positions) - 1], -1)

    def unflat(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], *self.positions, x.shape[-1] // prod(self.positions))


class Affine(WeightUse):
    """Inputs of (rows * G) channels each, stacked as z; then a row of ones if there is a bias."""

    units_first = False  # in the memory of its gradient, to match weights that are stored as torch's are

    def __init__(self, matrix: int, matrix_shape: Shape, positions: Shape, input_rows: Sequence[int]) -> None:
        super().__init__(matrix, matrix_shape, positions)
        stops = accumulate(input_rows)
        self.spans = [slice(stop - rows, stop) for rows, stop in zip(input_rows, stops, strict=True)]
        self.has_bias = sum(input_rows) < self.rows

    def apply(self, matrix: Array, inputs: Sequence[Array]) -> Array:
        return self._times_inputs(matrix, inputs, self.has_bias)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return self._times_inputs(state.matrix, tangents, with_bias=False)

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return self.apply_transpose(state.matrix, cotangent, towards)

    def squared_transpose(self, state: OpState, diagonal: Array, towards: int) -> Array:
        return self.apply_transpose(np.square(state.matrix), diagonal, towards)

    def weight_diagonal(self, inputs: Sequence[Array], diagonal: Array) -> Array:
        return self.weight_gradient([np.square(z) for z in inputs], diagonal)

    def apply_transpose(self, matrix: Array, cotangent: Array, towards: int) -> Array:
        kernel = matrix[..., self.spans[towards], :, :].swapaxes(-3, -2)  # (..., G, I, J)
        return self._as_value(matrix_product(kernel, self._by_unit(cotangent)).swapaxes(-3, -2))

    def weight_gradient(self, inputs: Tangents, cotangent: Array, with_bias: bool = True) -> Array:
        """Return z d^T. With tangents as inputs, pass `with_bias=False`: the ones have no tangent."""
        d = self._by_unit(cotangent)  # (..., G, J, M)
        parts, lacks_bias = self._parts(inputs, with_bias and self.has_bias)
        lead = max((x.shape[:-3] for x in (d, *(z for _, z in parts)) if x is not None), key=len)
        if self.units_first:
            gradient = np.empty((*lead, self.units, self.groups, self.rows), d.dtype, like=d).swapaxes(-3, -1)
        else:
            gradient = np.empty((*lead, self.rows, self.groups, self.units), d.dtype, like=d)
        if self.has_bias:
            gradient[..., -1, :, :] = d.sum(-1) if lacks_bias else 0
        for span, z in parts:
            if z is None:
                gradient[..., span, :, :] = 0
            else:
                _sum_over_samples(z, d, gradient[..., span, :, :].swapaxes(-3, -2))
        return gradient

    def design(self, inputs: Sequence[Array], rows: slice) -> Array:
        start, stop, _ = rows.indices(self.rows)
        grouped = [self._by_group(z).swapaxes(-3, -2) for z in inputs]
        lead = max((z.shape[:-3] for z in grouped), key=len)
        design = np.empty((*lead, stop - start, *grouped[0].shape[-2:]))
        for span, z in zip(self.spans, grouped, strict=True):
            low, high = max(start, span.start), min(stop, span.stop)
            if low < high:
                design[..., low - start : high - start, :, :] = z[
                    ..., low - span.start : high - span.start, :, :
                ]
        if self.has_bias and stop == self.rows:
            design[..., -1, :, :] = 1
        return design

    def _times_inputs(self, matrix: Array, inputs: Tangents, with_bias: bool) -> Array:
        """Return the weights times the inputs, in a new array."""
        parts, lacks_bias = self._parts(inputs, with_bias)
        products = [
            matrix_product(matrix[..., span, :, :].swapaxes(-3, -2).mT, z)
            for span, z in parts
            if z is not None
        ]
        total, *others = sorted(products, key=np.ndim, reverse=True)  # (..., G, J, M)
        for product in others:
            total += product
        if lacks_bias:
            total += matrix[..., -1, :, :, None]
        return self._as_value(total)

    def _parts(self, inputs: Tangents, with_bias: bool) -> tuple[list[tuple[slice, Array | None]], bool]:
        """Return z as runs of rows (..., G, I, M), and whether the row of ones is wanted but not among them.

        Where z is far smaller than the output, as in a recurrent cell, it is joined for a single product.
        """
        grouped = [None if z is None else self._by_group(z) for z in inputs]
        joined = [z for z in grouped if z is not None]
        is_whole = len(joined) == len(inputs) and len({z.shape[:-2] for z in joined}) == 1
        if 2 * self.rows > self.units or not is_whole or len(inputs) + with_bias == 1:
            return list(zip(self.spans, grouped, strict=True)), with_bias
        joined += [np.ones_like(joined[0][..., :1, :])] if with_bias else []
        return [(slice(self.spans[-1].stop + with_bias), np.concatenate(joined, -2))], False

    def _by_group(self, z: Array) -> Array:
        z = self.flat(z)
        return z.reshape(*z.shape[:-2], -1, self.groups, z.shape[-1]).swapaxes(-3, -2)

    def _by_unit(self, d: Array) -> Array:
        d = self.flat(d)
        return d.reshape(*d.shape[:-2], self.groups, self.units, d.shape[-1])

    def _as_value(self, x: Array) -> Array:
        return self.unflat(x.reshape(*x.shape[:-3], -1, x.shape[-1]))


class Lookup(WeightUse, NotDifferentiable):
    """An embedding: z is the one-hot code of the ids in a single input channel."""

    def __init__(
        self, matrix: int, matrix_shape: Shape, positions: Shape, channels_last: bool = False
    ) -> None:
        super().__init__(matrix, matrix_shape, positions)
        self.multiplications //= self.rows
        self.channels_last = channels_last

    def apply(self, matrix: Array, inputs: Sequence[Array]) -> Array:
        found = matrix[..., 0, :].take(self._ids(inputs), axis=-2).mT
        return self.unflat(found if self.channels_last else contiguous(found))

    def weight_gradient(self, inputs: Sequence[Array], cotangent: Array) -> Array:
        d = self.flat(cotangent)  # (..., J, M)
        places = (self._ids(inputs) * self.units + np.arange(self.units, like=d)[:, None]).ravel()
        gradient = np.zeros((*d.shape[:-2], self.rows, 1, self.units), d.dtype, like=d)
        for index in np.ndindex(d.shape[:-2]):  # `at` is quick only along one axis
            np.add.at(gradient[index].reshape(-1), places, d[index].reshape(-1))
        return gradient

    def weight_diagonal(self, inputs: Sequence[Array], diagonal: Array) -> Array:
        return self.weight_gradient(inputs, diagonal)  # z is 0 or 1

    def design(self, inputs: Sequence[Array], rows: slice) -> Array:
        return (np.arange(self.rows)[rows, None, None] == self._ids(inputs)).astype(np.float64)

    @staticmethod
    def _ids(inputs: Sequence[Array]) -> Array:
        return inputs[0].reshape(-1).astype(np.intp)


def matrix_product(left: Array, right: Array, out: Array | None = None) -> Array:
    """Return left @ right. Over an inner axis of one, broadcasting is several times faster than BLAS."""
    return np.multiply(left, right, out=out) if left.shape[-1] == 1 else np.matmul(left, right, out=out)


def _sum_over_samples(z: Array, d: Array, out: Array) -> None:
    """Write z @ d^T for (..., G, I, M) and (..., G, J, M), as one product where only one side is stacked."""
    if z.shape[-3] > 1 or prod(z.shape[:-3]) == prod(d.shape[:-3]):
        np.matmul(z, d.mT, out=out)
    elif z.ndim < d.ndim:
        _sum_over_samples(d, z, out.mT)
    else:
        out[...] = (z.reshape(-1, z.shape[-1]) @ d[0].T).reshape(*z.shape[:-1], -1)
