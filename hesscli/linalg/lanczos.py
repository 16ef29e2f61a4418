"""Lanczos with a stored, orthogonal basis, and Wu and Simon's thick restart to keep it small.

After m steps,  H V^T = V^T T + q b^T,  with the rows of V (m, W) and the next vector q orthonormal.
An eigenpair (theta, s) of T gives the Ritz pair (theta, V^T s), whose residual is |b . s|.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.linalg.eigenpairs import LowRank
from hesscli.linalg.quadrature import (
    BREAKDOWN,
    COLUMNS_AT_ONCE,
    Matvec,
    coefficients,
    has_eigenvalue_above,
    project_out,
    safe_norm,
)


class Ritz(NamedTuple):
    values: Array  # (m,), ascending
    coordinates: Array  # (m, m): a row for each vector, in the basis
    residuals: Array  # (m,): |H x - theta x|, which goes on falling below the round-off of the products
    overlaps: Array  # (m,): |x . start|


class Lanczos:
    def __init__(
        self, matvec: Matvec, start: Array, capacity: int, rng: np.random.Generator, avoided: Array
    ) -> None:
        """Work in the space orthogonal to the rows of `avoided`, which are eigenvectors."""
        self._matvec, self._rng, self._avoided = matvec, rng, avoided
        self._dimension = start.size - len(avoided)
        self.capacity = min(capacity, self._dimension)
        self.length = 0
        self.scale = 0.0  # the largest curvature met, which is at most the norm of H
        self.coefficients: list[tuple[float, float]] = []  # (alpha, beta) until the first restart
        self._restarted = False
        self._basis = np.empty((self.capacity + 1, start.size))  # V, then q
        self._projected = np.zeros((self.capacity + 1, self.capacity))  # the lower triangle of T, then b
        self._start = np.eye(1, self.capacity)[0]  # in the basis
        self._set_vector(0, start.copy())

    @property
    def complete(self) -> bool:
        return self.length == self._dimension

    def step(self) -> None:
        m, basis = self.length, self._basis
        following = self._matvec(basis[m])
        alpha = self._projected[m, m] = following @ basis[m]
        self.scale = max(self.scale, safe_norm(following))
        self.length += 1
        recent = slice(max(m - 1, 0), m + 1)
        following -= self._projected[m, recent] @ basis[recent]
        beta = 0.0 if self.complete else self._set_vector(m + 1, following)
        if beta <= BREAKDOWN * self.scale and not self.complete:
            # The basis spans an invariant subspace, so what else there is needs a new start.
            beta = 0.0
            self._set_vector(m + 1, self._rng.standard_normal(following.size))
        self._projected[m + 1, m] = beta
        if not self._restarted:
            self.coefficients.append((float(alpha), beta))

    def ritz(self) -> Ritz:
        m = self.length
        values, columns = np.linalg.eigh(self._projected[:m, :m])
        self.scale = max(self.scale, float(np.abs(values).max()))
        residuals = np.abs(self._projected[m, :m] @ columns)
        return Ritz(values, columns.T, residuals, np.abs(self._start[:m] @ columns))

    def vectors(self, coordinates: Array) -> Array:
        return coordinates @ self._basis[: self.length]

    def low_rank(self) -> LowRank:
        """Return V^T T V, the sum of  theta x x^T  over every Ritz pair. It holds the basis and no copy."""
        lower = self._projected[: self.length, : self.length]
        return LowRank(lower + np.tril(lower, -1).T, self._basis[: self.length])

    def hides_eigenvalue(self, ritz: Ritz, side: int, level: float, max_products: int) -> bool | None:
        """Return whether H has more eigenvalues beyond a level than T has; None if the products run out.

        `side` is 1 for above and -1 for below. By Haynsworth's inertia formula, the others are those of
        the Schur complement  C + q q^T b^T (level - T)^-1 b,  where C is H on the space orthogonal to V.
        That has no outliers left, so a second random start soon tells.
        """
        if self.complete:
            return False
        known, q = (self._avoided, self._basis[: self.length]), self._basis[self.length]
        gain = ritz.residuals @ (ritz.residuals / (level - ritz.values))

        def complement(vector: Array) -> Array:
            image = self._matvec(vector)
            image += gain * (q @ vector) * q
            return image

        start = self._rng.standard_normal(q.size)
        for rows in known:
            project_out(start, rows)
        steps = islice(coefficients(complement, start, known), max(max_products, 0))
        return has_eigenvalue_above(((side * alpha, beta) for alpha, beta in steps), side * level, q.size)

    def restart(self, ritz: Ritz, kept: Indices) -> None:
        """Shrink the basis to some Ritz vectors, in place. T becomes diagonal, and q stays."""
        m, count, rotation = self.length, len(kept), ritz.coordinates[kept]
        for start in range(0, self._basis.shape[1], COLUMNS_AT_ONCE):
            columns = self._basis[:, start : start + COLUMNS_AT_ONCE]
            columns[:count] = rotation @ columns[:m]
        self._basis[count] = self._basis[m]
        couplings = rotation @ self._projected[m, :m]
        self._projected[:] = 0
        self._projected[:count, :count] = np.diag(ritz.values[kept])
        self._projected[count, :count] = couplings
        self._start = np.pad(rotation @ self._start[:m], (0, self.capacity - count))
        self.length, self._restarted = count, True

    def _set_vector(self, place: int, vector: Array) -> float:
        """Store it orthonormal to those before, and return the norm that was left of it."""
        norm = safe_norm(vector)
        for _ in range(3):  # Gram-Schmidt is repeated when it cancels most of the vector
            for known in (self._avoided, self._basis[:place]):
                if len(known):
                    project_out(vector, known)
            before, norm = norm, safe_norm(vector)
            if norm >= before / 2:
                break
        np.divide(vector, norm or 1.0, out=self._basis[place])
        return norm
