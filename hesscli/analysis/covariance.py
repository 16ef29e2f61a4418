"""The forms of C(r) = (H + r I)^-1. A Laplace approximation's covariance is C(alpha / beta) / beta.

Each form turns gradients b into coordinates p with gains g(r), such that  b^T C(r) b' = sum p g(r) p'.
The passes over the rows are thus made once, however many ratios r are tried.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, Indices, tiles
from hesscli.engine.jacobian import loss_values, outer_product_factors
from hesscli.engine.kronecker import BlockDiagonal, KroneckerBlock, KroneckerFactors
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.sample_gradients import Cotangents, SampleGradients, summed_over_positions
from hesscli.linalg.dense import lapack_threads
from hesscli.linalg.eigenpairs import zero_tolerance
from hesscli.linalg.graded import resolve

RAW_SPREAD = 1e4  # of the inputs' sizes. Within it a plain solver leaves the least eigenvalue eight digits.

# Up to this many weights, NumPy's wasted work and copies cost less than the 0.14 s of importing SciPy.
_SMALL = 1200
_COLUMNS_AT_ONCE = 4096  # of a Jacobian that is changed in place


class Coordinates(NamedTuple):
    values: Array  # (N, S, M), for S gradients on each of N rows
    gains: Callable[[Array], Array]  # ratios (R,) to (M, R), or to (N, M, R)


class Covariance(ABC):
    @abstractmethod
    def coordinates(self, gradients: Array) -> Iterator[Coordinates]:
        """Yield the coordinates of gradients (N, S, W), a part at a time."""

    @abstractmethod
    def diagonal(self, ratio: float) -> Array:
        """Return that of C, (W,)."""

    @abstractmethod
    def draws(self, normals: Array, ratio: float) -> Array:
        """Return draws (S, W) from N(0, C), for as many standard normal ones."""

    def of_outputs(self, samples: SampleGradients, initial: Cotangents) -> Iterator[Coordinates]:
        """Yield the coordinates of each sample's J^T cotangent."""
        return self.coordinates(samples.jacobians(initial))

    def quadratic_form(self, vector: Array, ratio: float) -> float:
        """Return v^T C v."""
        parts = self.coordinates(vector[None, None])
        return sum((np.square(part.values) @ part.gains(np.array([ratio]))).item() for part in parts)


class FullCovariance(Covariance):
    """C = V^T diag(1 / (h + r - offset)) V, for the eigenvectors V, (W, W), and eigenvalues h of H."""

    def __init__(self, vectors: Array, values: Array, offset: float = 0.0) -> None:
        self.vectors, self.values, self.offset = vectors, values, offset

    @classmethod
    def at(cls, matrix: Array, ratio: float) -> "FullCovariance":
        """Return it for this one ratio, with V = L^-1 for the Cholesky factor L. `matrix` is overwritten."""
        matrix[np.diag_indices_from(matrix)] += ratio
        if len(matrix) <= _SMALL:
            lower = np.linalg.cholesky(matrix)
            sizes = np.sqrt(np.diagonal(matrix))  # rows of one size, or pivoting would mix large with small
            return cls(np.linalg.inv(lower / sizes[:, None]) / sizes, np.ones(len(matrix)), ratio)
        from scipy.linalg import cholesky, lapack

        with progress.task("Inverse", 1):
            lower = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
            return cls(lapack.dtrtri(lower, lower=True, overwrite_c=True)[0], np.ones(len(matrix)), ratio)

    def coordinates(self, gradients: Array) -> Iterator[Coordinates]:
        yield Coordinates(_along(gradients, self.vectors), lambda r: _gains(self.values, r - self.offset))

    def diagonal(self, ratio: float) -> Array:
        return np.einsum("k,kw,kw->w", 1 / (self.values + (ratio - self.offset)), self.vectors, self.vectors)

    def draws(self, normals: Array, ratio: float) -> Array:
        return normals / np.sqrt(self.values + (ratio - self.offset)) @ self.vectors


class GramCovariance(Covariance):
    """That of G = B^T B, where B has fewer rows than weights. With B B^T = U diag(h) U^T and P = U^T B:

    C = (I - P^T diag(1 / (h + r)) P) / r
    """

    def __init__(self, objective: Objective) -> None:
        vectors, count = np.empty((len(objective.data) * loss_values(objective.shard), objective.size)), 0
        with np.errstate(all="ignore"):
            for found, signs in outer_product_factors(objective.shard):
                vectors[count : (count := count + (signs > 0).sum())] = found[signs > 0]
            self.vectors = vectors[:count]
            gram = self.vectors @ self.vectors.T
        require_finite(gram, "curvature")
        with progress.task("Eigenvalues", 1), lapack_threads(count):
            values, columns = np.linalg.eigh(gram)
        for some in tiles(0, objective.size, _COLUMNS_AT_ONCE):
            self.vectors[:, some] = columns.T @ self.vectors[:, some]
        self.values = values.clip(min=0)

    @property
    def eigenvalues(self) -> Array:
        """(W,)"""
        return np.pad(self.values, (self.vectors.shape[1], 0))[len(self.values) :]

    def coordinates(self, gradients: Array) -> Iterator[Coordinates]:
        yield Coordinates(gradients, lambda r: np.ones((gradients.shape[-1], 1)) / r)
        yield Coordinates(_along(gradients, self.vectors), lambda r: -_gains(self.values, r) / r)

    def diagonal(self, ratio: float) -> Array:
        return (1 - np.einsum("k,kw,kw->w", 1 / (self.values + ratio), self.vectors, self.vectors)) / ratio

    def draws(self, normals: Array, ratio: float) -> Array:
        shifted = self.values + ratio
        removed = normals @ self.vectors.T / (shifted + np.sqrt(ratio * shifted)) @ self.vectors
        return (normals - removed) / np.sqrt(ratio)


class KroneckerCovariance(Covariance):
    """That of blocks A (x) B, whose eigenvalues are the products of the factors'. r is added to those."""

    def __init__(self, factors: KroneckerFactors) -> None:
        parts = [
            (part, factor is block.inputs)
            for block in factors.blocks
            for factor in (block.inputs, block.outputs)
            for part in factor.parts
        ]
        with progress.task("Eigenvectors of the factors", len(parts)) as advance:
            solved = iter(threads.parallel_map(partial(_eigenpairs, advance), parts, threads.count()))
        self.eigenvalues = factors.rest.copy()  # (W,), each in the place of one weight of its block
        self.rotations: dict[int, KroneckerBlock] = {}  # each block's eigenvectors, by its first position
        self.spectra: dict[int, Array] = {}  # (G, I, J)
        for block in factors.blocks:
            values, vectors = [], []
            for factor in (block.inputs, block.outputs):
                pairs = [next(solved) for _ in factor.parts]
                values.append(np.concatenate([h for h, _ in pairs], 1) if pairs else factor.diagonal)
                vectors.append(BlockDiagonal(tuple(q for _, q in pairs)))
            first = int(block.positions.flat[0])
            self.rotations[first] = KroneckerBlock(block.positions, *vectors)
            self.eigenvalues[block.positions] = self.spectra[first] = (
                values[0][..., None] * values[1][:, None]
            )

    def coordinates(self, gradients: Array) -> Iterator[Coordinates]:
        yield Coordinates(self._mapped(gradients, lambda q: q), partial(_gains, self.eigenvalues))

    def diagonal(self, ratio: float) -> Array:
        return self._mapped(1 / (self.eigenvalues + ratio), lambda q: np.square(q.mT))

    def draws(self, normals: Array, ratio: float) -> Array:
        return self._mapped(normals / np.sqrt(self.eigenvalues + ratio), lambda q: q.mT)

    def times(self, vector: Array, ratio: float) -> Array:
        """Return C v."""
        return self.draws(self._mapped(vector, lambda q: q) / np.sqrt(self.eigenvalues + ratio), ratio)

    def of_outputs(self, samples: SampleGradients, initial: Cotangents) -> Iterator[Coordinates]:
        """Yield them a matrix at a time, without the Jacobian, if each matrix is a whole block."""
        keys = {matrix: self._key(samples.graph.matrices[matrix].positions) for matrix in samples.steps}
        if None in keys.values():
            yield from super().of_outputs(samples, initial)
            return
        for matrix, d in samples.cotangents(initial):
            key = keys[matrix]
            assert key is not None
            rotation, spectrum = self.rotations[key], self.spectra[key]
            if samples.is_table(matrix):
                yield _of_table(samples.ids(matrix), d, rotation, spectrum[0])
            else:
                yield _of_matrix(samples.inputs(matrix), d, rotation, spectrum)

    def _key(self, positions: Indices | None) -> int | None:
        """Return that of the block that is exactly this matrix, (I, G, J), if there is one."""
        assert positions is not None
        block = self.rotations.get(first := int(positions.flat[0]))
        return first if block is not None and block.positions.size == positions.size else None

    def _mapped(self, x: Array, change: Callable[[Array], Array]) -> Array:
        """Return x (..., W) with each block's X replaced by P^T X Q, for `change` of its eigenvectors."""
        x = x.copy()
        for positions, *sides in self.rotations.values():
            changed = (BlockDiagonal(tuple(map(change, side.parts))) for side in sides)
            x[..., positions] = KroneckerBlock(positions, *changed).times(x[..., positions])
        return x


def _of_matrix(z: Array, d: Array, rotation: KroneckerBlock, spectrum: Array) -> Coordinates:
    """Return the coordinates of sum_t z d^T, for z of (T, N, I, G) and d of (S, T, N, G, J)."""
    (count, positions, rows, groups, units), side = d.shape, z.shape[2]
    if groups > 1 or positions * (side**2 + count * units**2) > count * side * units * (side + units):
        gradients = rotation.times(summed_over_positions(z, d))
    else:  # it is quicker to rotate first
        z = rotation.inputs.times(z.mT).mT
        d = rotation.outputs.times(d)
        if positions == 1:  # the gradient has rank one, so z can be summed into the gains

            def gains(ratios: Array) -> Array:
                summed = np.square(z[0, :, :, 0]) @ _gains(spectrum[0], ratios).reshape(side, -1)
                return summed.reshape(rows, units, -1)

            return Coordinates(d[:, 0, :, 0].swapaxes(0, 1), gains)
        gradients = summed_over_positions(z, d)
    return Coordinates(gradients.reshape(rows, count, -1), partial(_gains, spectrum.ravel()))


def _of_table(ids: Array, d: Array, rotation: KroneckerBlock, spectrum: Array) -> Coordinates:
    """Return an embedding's, for ids (T, N). A token's d in one row are summed where it first occurs."""
    count, _, rows, _, units = d.shape
    _, first, inverse = np.unique(ids * rows + np.arange(rows), return_index=True, return_inverse=True)
    merged = np.zeros((ids.size, count, units))
    np.add.at(merged, first[inverse.ravel()], d.reshape(count, -1, units).swapaxes(0, 1))
    rotated = rotation.outputs.times(merged).reshape(-1, rows, count, units)
    values = rotated.transpose(1, 2, 0, 3).reshape(rows, count, -1)
    return Coordinates(values, partial(_gains, spectrum[ids.T].reshape(rows, -1)))


def _eigenpairs(advance: progress.Advance, part: tuple[Array, bool]) -> tuple[Array, Array]:
    """Return the eigenvalues (G, b), with 0 for round-off, and eigenvectors of a factor of inputs or not."""
    matrices, is_of_inputs = part
    values, vectors = np.linalg.eigh(matrices)
    tolerances = zero_tolerance(values.shape[1], 1.0) * values[:, -1:]
    sizes = np.sqrt(np.diagonal(matrices[0]).clip(min=1))  # beside the prior, smaller inputs need no care
    if is_of_inputs and len(matrices) == 1 and sizes.max() > RAW_SPREAD * sizes.min():
        found = resolve(matrices[0], sizes, values[0], vectors[0], len(sizes), np.linalg.eigvalsh)
        tolerances[0] = found.zero_tolerance
    advance(1)
    return np.where(values > tolerances, values, 0.0), vectors


def _gains(eigenvalues: Array, ratios: Array) -> Array:
    shifted = eigenvalues[..., None] + ratios
    return np.reciprocal(shifted, out=shifted)


def _along(gradients: Array, vectors: Array) -> Array:
    """Return (N, S, M) for gradients (N, S, W) and vectors (M, W), from one product."""
    return (gradients.reshape(-1, gradients.shape[-1]) @ vectors.T).reshape(*gradients.shape[:2], -1)
