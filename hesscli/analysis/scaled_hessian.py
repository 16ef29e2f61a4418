"""Questions about A = H / (s s^T), the Hessian in units that do not depend on the input columns'.

Each is answered by Lanczos within a budget, and then from the matrix if that can be had. None means that
the budget ended first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from hesscli import progress
from hesscli.analysis.symmetries import Directions
from hesscli.arrays import Array
from hesscli.engine.operators import CurvatureOperator
from hesscli.linalg.dense import lapack_threads
from hesscli.linalg.eigenpairs import zero_tolerance
from hesscli.linalg.quadrature import coefficients, gauss_rule, has_eigenvalue_above, polynomials_at

_NORM_STEPS = 6  # Lanczos is then within a small factor of the norm, which is all that a tolerance needs


@dataclass(frozen=True)
class ScaledHessian:
    operator: CurvatureOperator
    max_products: int  # for one question
    may_form: bool

    @property
    def scales(self) -> Array:
        return self.operator.scales

    def matvec(self, vector: Array) -> Array:
        return self.operator.matmat(vector / self.scales) / self.scales

    @cached_property
    def probe(self) -> Array:
        """A seeded standard normal vector, (W,)."""
        return np.random.default_rng(0).standard_normal(self.scales.size)

    @cached_property
    def probe_image(self) -> Array:
        """A times the probe, (W,). Each entry is about the norm of its row."""
        return self.matvec(self.probe)

    @cached_property
    def norm(self) -> float:
        """An estimate from below of the largest magnitude of an eigenvalue."""
        return float(np.abs(gauss_rule(islice(coefficients(self.matvec, self.probe), _NORM_STEPS))[0]).max())

    @property
    def zero_tolerance(self) -> float:
        return zero_tolerance(self.scales.size, self.norm)

    def is_above(self, level: float, ignored: Sequence[Directions] = ()) -> bool | None:
        """Return whether every eigenvalue exceeds `level`, with some directions lifted to the top."""
        lifts = []
        for positions, values in ignored:
            units = values * self.scales[positions]
            lifts.append((positions, units / np.hypot.reduce(units, 1, keepdims=True) * np.sqrt(self.norm)))

        def negated(vector: Array) -> Array:
            advance(1)
            image = self.matvec(vector)
            for positions, units in lifts:
                image[positions] += units * (units * vector[positions]).sum(1, keepdims=True)
            return -image

        with progress.task("Lowest curvature", self.max_products, usual=0) as advance:
            steps = islice(coefficients(negated, self.probe), self.max_products)
            is_reached = has_eigenvalue_above(steps, -level, self.scales.size)
        if is_reached is not None or self._matrix is None:
            return None if is_reached is None else not is_reached
        shifted = self._matrix.copy()
        np.einsum("ii->i", shifted)[...] -= level
        for positions, units in lifts:
            shifted[positions[:, :, None], positions[:, None]] += units[:, :, None] * units[:, None]
        try:
            with lapack_threads(len(shifted)):
                np.linalg.cholesky(shifted)
        except np.linalg.LinAlgError:
            return False
        return True

    def inverse_form_exceeds(self, vector: Array, damping: float, limit: float) -> bool | None:
        """Return whether  v^T (|A| + damping)^-1 v > limit,  for a unit vector v.

        Gauss quadrature gives the part within the Krylov space of v. A Ritz value can pass through zero
        between eigenvalues of both signs, so |A x| stands for it. What the space leaves out is at most
        r^2 / damping, where r^2 = 1 / sum_j p_j(0)^2 is the least squared residual of A x = v.
        """
        found, checkpoint = [], 1
        steps = islice(coefficients(self.matvec, vector), self.max_products)
        with progress.task("Newton step", self.max_products, usual=0) as advance:
            for alpha, beta, _, squares in polynomials_at(steps, 0.0):
                advance(1)
                found.append((alpha, beta))
                is_finished = not beta or squares * damping * limit > 100
                if is_finished or len(found) >= checkpoint:
                    nodes, weights, residuals = gauss_rule(found)
                    exceeds = bool(weights @ (1 / (np.hypot(nodes, residuals) + damping)) > limit)
                    if exceeds or is_finished:
                        return exceeds
                    checkpoint += 1 + checkpoint // 4
        if self._matrix is None:
            return None
        with lapack_threads(len(self._matrix)):
            values, columns = np.linalg.eigh(self._matrix)
        return bool(np.square(vector @ columns) @ (1 / (np.abs(values) + damping)) > limit)

    @cached_property
    def _matrix(self) -> Array | None:
        return self.operator.dense() / self.scales / self.scales[:, None] if self.may_form else None
