"""Weight uses at many positions, with the channels last in memory and without stored patches.

Winograd's convolution (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016) gives m
outputs of a kernel g of width r from a tile x of n = m + r - 1 inputs, in n multiplications and not m r:

    y = A^T [(G g) * (B^T x)]        A = V_m,  G = V_r,  B = V_n^-1

V_k is the (n, k) Vandermonde matrix at n points. Each position axis is transformed in turn. B^T and A are the
linear op `Tiles`, and the products, summed over the input channels, are the use `Winograd`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from math import prod

import numpy as np

from hesscli.arrays import Array, Shape, contiguous, matching, namespace
from hesscli.network.ops.base import Linear, OpState, Tangents, only
from hesscli.network.ops.layouts import as_rows, from_rows, with_channels_last
from hesscli.network.ops.weights import Affine
from hesscli.network.ops.windows import Sliding

# With infinity as the last. Barabasz and others (2020) found these the most accurate six. The first is 1, at
# which A is all ones, so that a bias added there reaches every output.
_POINTS = (1.0, -1.0, 0.0, 0.5, -2.0)
TILE = len(_POINTS) + 1


class ChannelsLast(Affine):
    """An ungrouped `Affine` of one input, whose output has its channels last."""

    @property
    def rank(self) -> int:
        return len(self.positions)

    def apply(self, matrix: Array, inputs: Sequence[Array]) -> Array:
        output = self._times(matrix, inputs[0])
        if self.has_bias:
            self._add_bias(as_rows(output, self.rank), matrix)
        return output

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return self._times(state.matrix, only(tangents))

    def apply_transpose(self, matrix: Array, cotangent: Array, towards: int) -> Array:
        return from_rows(as_rows(cotangent, self.rank) @ matrix[..., self.spans[0], 0, :].mT, self.positions)

    def weight_gradient(self, inputs: Tangents, cotangent: Array, with_bias: bool = True) -> Array:
        z = only(inputs)
        lead = max((x.shape[: -self.rank - 2] for x in (z, cotangent)), key=len)
        gradient = np.empty((*lead, self.rows, self.groups, self.units), z.dtype, like=z)
        self._correlate(z, cotangent, gradient[..., self.spans[0], :, :])
        if self.has_bias:
            totals = _column_sums(as_rows(cotangent, self.rank)) if with_bias else None
            gradient[..., -1, :, :] = (
                0 if totals is None else totals.reshape(*totals.shape[:-1], self.groups, -1)
            )
        return gradient

    def _times(self, matrix: Array, z: Array) -> Array:
        """Return the output without the bias, in a new array with its channels last."""
        return from_rows(as_rows(z, self.rank) @ matrix[..., self.spans[0], 0, :], self.positions)

    def _correlate(self, z: Array, cotangent: Array, kernel: Array) -> None:
        """Write z d^T to `kernel`, (..., I, G, J)."""
        np.matmul(as_rows(z, self.rank).mT, as_rows(cotangent, self.rank), out=kernel[..., 0, :])

    def _add_bias(self, rows: Array, matrix: Array) -> None:
        _add_to_rows(rows, matrix[..., -1, :, :].reshape(*matrix.shape[:-3], -1), self.positions[-1])


class Grouped(Affine):
    """An `Affine` with groups, which reads its input in the default layout and gives the channels last."""

    def apply(self, matrix: Array, inputs: Sequence[Array]) -> Array:
        return with_channels_last(super().apply(matrix, inputs), len(self.positions))

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return with_channels_last(super().tangent(state, tangents), len(self.positions))


class Depthwise(ChannelsLast):
    """A convolution of each channel by itself, on a strided view. Its matrix is (taps, C, 1).

    With a window of one tap it is a scale and shift for each channel.
    """

    def __init__(self, matrix: int, matrix_shape: Shape, sliding: Sliding) -> None:
        super().__init__(matrix, matrix_shape, sliding.placements, [prod(sliding.size)])
        self.sliding = sliding
        self._taps, self._places = "ijklmnop"[: self.rank], "stuvwxyz"[: self.rank]

    def apply_transpose(self, matrix: Array, cotangent: Array, towards: int) -> Array:
        sliding, kernel = self.sliding, self._kernel(matrix, cotangent)
        if self._mirrored is not None:
            return self._slide(np.flip(kernel, tuple(range(-self.rank - 1, -1))), cotangent, self._mirrored)
        by_tap = kernel.reshape(*kernel.shape[: -self.rank - 1], -1, *(1,) * self.rank, kernel.shape[-1])
        whole = None
        for tap, weights in zip(sliding.taps, np.moveaxis(by_tap, -self.rank - 2, 0), strict=True):
            term = cotangent * weights
            whole = sliding.zeros_like(term) if whole is None else whole
            np.add(part := whole[tap], term, out=part)
        assert whole is not None
        return whole[sliding.inside]

    def design(self, inputs: Sequence[Array], rows: slice) -> Array:
        raise AssertionError("this op forms no patches")

    def _times(self, matrix: Array, z: Array) -> Array:
        return self._slide(self._kernel(matrix, z), z, self.sliding)

    def _correlate(self, z: Array, cotangent: Array, kernel: Array) -> None:
        windows, taps, places = self.sliding.view(self.sliding.padded(z)), self._taps, self._places
        by_sample = np.einsum(f"...c{taps}{places}b,...c{places}b->...{taps}bc", windows, cotangent)
        kernel[...] = by_sample.sum(-2).reshape(kernel.shape)

    def _kernel(self, matrix: Array, x: Array) -> Array:
        """Return (..., C, *size, N): a copy for each sample, so that loops run over N and C as one."""
        rows = np.repeat(matrix[..., self.spans[0], :, 0], x.shape[-1], axis=-2)
        return from_rows(rows, self.sliding.size)

    def _slide(self, kernel: Array, x: Array, sliding: Sliding) -> Array:
        windows, taps, places = sliding.view(sliding.padded(x)), self._taps, self._places
        if prod(sliding.size) == 1:
            output = windows.squeeze(tuple(range(-2 * self.rank - 1, -self.rank - 1))) * kernel
        else:
            output = np.einsum(f"...c{taps}{places}b,...c{taps}b->...c{places}b", windows, kernel)
        return with_channels_last(output, self.rank)

    @cached_property
    def _mirrored(self) -> Sliding | None:
        """The windows over the output that give the transpose, with the kernel mirrored, if any do."""
        sliding = self.sliding
        reach = [gap * (width - 1) for width, gap in zip(sliding.size, sliding.dilation, strict=True)]
        margins = tuple(
            (r - before, r - after) for r, (before, after) in zip(reach, sliding.margins, strict=True)
        )
        if max(sliding.strides) > 1 or min(map(min, margins)) < 0:
            return None
        return replace(sliding, lengths=sliding.placements, margins=margins)


@dataclass(eq=False)
class Tiles(Linear):
    """Each tile times a matrix (n, width) along each axis: (C, *positions, N) to (C, points, *tiles, N).

    The tiles are the windows of `sliding`. The products read and write strided views, and gather nothing.
    """

    sliding: Sliding
    matrices: tuple[Array, ...]

    @classmethod
    def around(cls, convolution: Sliding) -> tuple["Tiles", "Tiles"]:
        """Return B^T on the tiles of an unstrided convolution's input, and A on those of its output."""
        points = [_points(width) for width in convolution.size]
        steps = tuple(n - width + 1 for n, width in zip(points, convolution.size, strict=True))
        spare = [-length % step for length, step in zip(convolution.placements, steps, strict=True)]
        margins = tuple(
            (before, after + more) for (before, after), more in zip(convolution.margins, spare, strict=True)
        )
        of_input = replace(convolution, size=tuple(points), strides=steps, margins=margins)
        of_output = Sliding(
            convolution.placements, steps, steps, convolution.dilation, tuple((0, more) for more in spare)
        )
        return (
            cls(of_input, tuple(np.linalg.inv(_vandermonde(n, n)).T for n in points)),
            cls(of_output, tuple(map(_vandermonde, points, steps))),
        )

    @cached_property
    def positions(self) -> Shape:
        """The output's."""
        return (prod(map(len, self.matrices)), *self.sliding.placements)

    def apply(self, x: Array) -> Array:
        rank = len(self.matrices)
        values = contiguous(as_rows(self.sliding.padded(x), rank))
        before, tiles = prod(x.shape[: -rank - 2]), 1  # counts: of leading entries and points, and of tiles
        for axis, matrix in enumerate(self.matrices):
            windows = self._windows(
                values.reshape(before, tiles, self.sliding.padded_lengths[axis], -1), axis
            )
            values = np.empty((before, len(matrix), *windows.shape[1:3], windows.shape[-1]), x.dtype, like=x)
            np.matmul(matching(matrix, x), windows, out=values.transpose(0, 2, 3, 1, 4))
            before, tiles = before * len(matrix), tiles * windows.shape[2]
        return from_rows(values.reshape(*x.shape[: -rank - 2], -1, x.shape[-rank - 2]), self.positions)

    def apply_transpose(self, y: Array) -> Array:
        sliding, rank = self.sliding, len(self.matrices)
        values = contiguous(as_rows(y, rank + 1))
        before, tiles = prod(y.shape[: -rank - 3]) * self.positions[0], prod(sliding.placements)
        for axis, matrix in reversed(list(enumerate(self.matrices))):
            count, step, transposed = sliding.placements[axis], sliding.strides[axis], matching(matrix.T, y)
            before, tiles = before // len(matrix), tiles // count
            by_tile = values.reshape(before, len(matrix), tiles, count, -1).transpose(0, 2, 3, 1, 4)
            values = np.empty(
                (before, tiles, sliding.padded_lengths[axis], by_tile.shape[-1]), y.dtype, like=y
            )
            values[:, :, count * step :] = 0
            windows = self._windows(values, axis)
            np.matmul(transposed[:step], by_tile, out=windows[..., :step, :])
            for start in range(step, len(transposed), step):  # the rows that overlap later tiles
                part = windows[..., start : start + step, :]
                part += transposed[start : start + step] @ by_tile
        rows = values.reshape(*y.shape[: -rank - 3], -1, y.shape[-rank - 3])
        return from_rows(rows, sliding.padded_lengths)[sliding.inside]

    def squared(self) -> Linear:
        return Tiles(self.sliding, tuple(map(np.square, self.matrices)))

    def _windows(self, values: Array, axis: int) -> Array:
        """Return the view (a, b, tiles, width, c) of (a, b, length, c)."""
        sliding, (*lead, step, last) = self.sliding, values.strides
        return namespace(values).lib.stride_tricks.as_strided(
            values,
            (*values.shape[:2], sliding.placements[axis], sliding.size[axis], values.shape[3]),
            (*lead, step * sliding.strides[axis], step, last),
        )


class Winograd(ChannelsLast):
    """The channels of every tile times each point's own kernel, on values (C, points, *tiles, N).

    A group is a run of I input channels and of J outputs. The matrix is flat, from `transformed`. It holds
    G g as it is and transposed, since BLAS's kernels for small matrices take up to 2.5 times as long with a
    transposed right factor.
    """

    def __init__(self, matrix: int, size: Shape, tap_shape: Shape, positions: Shape) -> None:
        """`tap_shape` is (I, groups, J): the kernel at one tap of a window of this `size`."""
        self.channels, groups, units = tap_shape
        super().__init__(matrix, (self.channels + 1, groups, units), positions, [self.channels])
        self.points, self.outputs = positions[0], groups * units
        self.kernel_size = self.points * prod(tap_shape)
        self.transform = reduce(np.kron, (_vandermonde(_points(width), width) for width in size))

    def transformed(self, matrix: Array) -> Array:
        """Return its matrix (..., 2 * kernel_size + outputs), from (..., taps * I + 1, groups, J)."""
        lead = matrix.shape[:-3]
        packed = np.empty((*lead, 2 * self.kernel_size + self.outputs), matrix.dtype, like=matrix)
        kernel = matrix[..., :-1, :, :].reshape(*lead, -1, self.channels, self.groups, self.units)
        for half, by_tap in enumerate((kernel.swapaxes(-3, -2), kernel.swapaxes(-3, -2).mT)):
            np.matmul(
                matching(self.transform, matrix),
                by_tap.reshape(*by_tap.shape[:-3], -1),
                out=self._half(packed, half),
            )
        packed[..., -self.outputs :] = matrix[..., -1, :, :].reshape(*lead, -1)
        return packed

    def untransformed(self, gradient: Array) -> Array:
        """Return the gradient of the kernel and bias, (..., taps * I + 1, groups, J), from its own."""
        lead = gradient.shape[:-1]
        by_tap = matching(self.transform.T, gradient) @ self._half(gradient, 0)
        kernel = self._by_group_of(by_tap, self.channels).swapaxes(-3, -2)
        flat = np.concatenate([kernel.reshape(*lead, -1), gradient[..., -self.outputs :]], axis=-1)
        return flat.reshape(*lead, -1, self.groups, self.units)

    def apply_transpose(self, matrix: Array, cotangent: Array, towards: int) -> Array:
        return self._at_each_point(cotangent, self._by_group_of(self._half(matrix, 1), self.units))

    def weight_gradient(self, inputs: Tangents, cotangent: Array, with_bias: bool = True) -> Array:
        """Return z d^T at each point, and then the bias's gradient: (..., kernel_size + outputs)."""
        z, d = as_rows(only(inputs), self.rank), as_rows(cotangent, self.rank)
        lead = max(z.shape[:-2], d.shape[:-2], key=len)
        gradient = np.empty((*lead, self.kernel_size + self.outputs), z.dtype, like=z)
        kernels = self._by_group_of(self._half(gradient, 0), self.channels)
        np.matmul(self._by_point(z).mT, self._by_point(d), out=kernels)
        gradient[..., -self.outputs :] = _column_sums(self._first_point(d)) if with_bias else 0
        return gradient

    design = Depthwise.design

    def _times(self, matrix: Array, z: Array) -> Array:
        return self._at_each_point(z, self._by_group_of(self._half(matrix, 0), self.channels))

    def _add_bias(self, rows: Array, matrix: Array) -> None:
        _add_to_rows(self._first_point(rows), matrix[..., -self.outputs :], self.positions[-1])

    def _at_each_point(self, x: Array, kernels: Array) -> Array:
        rows = as_rows(x, self.rank)
        lead = max(rows.shape[:-2], kernels.shape[:-4], key=len)
        product = np.empty((*lead, rows.shape[-2], self.groups * kernels.shape[-1]), x.dtype, like=x)
        np.matmul(self._by_point(rows), kernels, out=self._by_point(product))
        return from_rows(product, self.positions)

    def _by_point(self, rows: Array) -> Array:
        """Return the view (..., points, groups, M, C / groups) of (..., points * M, C)."""
        shape = (self.points, -1, self.groups, rows.shape[-1] // self.groups)
        return rows.reshape(*rows.shape[:-2], *shape).swapaxes(-3, -2)

    def _first_point(self, rows: Array) -> Array:
        return rows[..., : rows.shape[-2] // self.points, :]

    def _by_group_of(self, kernels: Array, rows: int) -> Array:
        """Return the view (..., groups, rows, columns) of flat kernels."""
        return kernels.reshape(*kernels.shape[:-1], self.groups, rows, -1)

    def _half(self, packed: Array, half: int) -> Array:
        """Return the view (..., points, groups * I * J) of the kernels (half 0) or their transposes (1)."""
        part = packed[..., half * self.kernel_size : (half + 1) * self.kernel_size]
        return part.reshape(*packed.shape[:-1], self.points, -1)


def _points(width: int) -> int:
    """Return n, for an axis along which the kernel has this width."""
    return TILE if width > 1 else 1


@cache
def _vandermonde(points: int, width: int) -> Array:
    """Return V, (points, width). The row for infinity picks the highest coefficient."""
    return np.vstack([np.vander(_POINTS[: points - 1], width, increasing=True), np.eye(width)[-1]])


def _column_sums(rows: Array) -> Array:
    """Return (..., C) from (..., M, C). BLAS does this several times as fast as `sum` over short rows."""
    return namespace(rows).ones(rows.shape[-2], rows.dtype) @ rows


def _add_to_rows(rows: Array, bias: Array, repeats: int) -> None:
    """Add (..., C) to each row of (..., M, C), `repeats` rows at a time so that the loops are long."""
    wide = rows.reshape(*rows.shape[:-2], -1, repeats * rows.shape[-1])
    wide += np.tile(bias[..., None, :], repeats)
