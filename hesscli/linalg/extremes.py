"""Both ends of a spectrum from products, with repeated eigenvalues listed as often as they occur.

One Lanczos run serves both ends. It sees a repeated eigenvalue only once, so a short run from a second start
then asks whether a copy is hidden, and while one is, further runs fetch it. SciPy's `eigsh` does not ask, and
so can report the wrong values as converged.
"""

from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from hesscli import progress, threads
from hesscli.arrays import Array, Indices
from hesscli.linalg.eigenpairs import Bounds, Eigenpairs, Extremes, Signs, zero_tolerance
from hesscli.linalg.lanczos import Lanczos, Ritz
from hesscli.linalg.quadrature import (
    BREAKDOWN,
    FAILURE_CHANCE,
    Matvec,
    coefficients,
    has_eigenvalue_above,
    upper_bound,
)

# The residual of a converged pair is within this share of the matrix's norm, and within 100 times this share
# of its own value. A zero has no scale of its own, so its residual must reach round-off.
TOLERANCE = 1e-8
_OF_ITS_VALUE = 100
_USUAL_OVERLAP = 3  # over sqrt(W): a random start seldom has more in common with one eigenvector

_BASIS_BYTES = 300 << 20  # within the workspace that the planner allows
_MAX_BASIS = 120  # vectors; in a longer one, orthogonalisation costs more than a restart does
_SPARE = 8  # Ritz pairs kept beyond those asked for, at each end


def basis_length(size: int, count: int) -> int:
    """Return the count of vectors that are stored while `count` eigenvalues are sought."""
    return min(size, max(min(_BASIS_BYTES // (8 * size), _MAX_BASIS + 2 * count), 2 * count + 8))


def extreme_eigenpairs(
    matvec: Matvec, size: int, top: int, bottom: int, max_products: int, seed: int = 0
) -> Extremes:
    """Return the `top` largest and `bottom` smallest eigenpairs, with bounds on both ends of the spectrum.

    `max_products` limits the matrix-vector products of the main run. Each end may take as many again to find
    the further copies of a repeated eigenvalue.
    """
    search = _Eigensolver(size, np.random.default_rng(seed), TOLERANCE)
    with progress.task("Eigenvalues", max_products) as advance, threads.single_threaded_blas():

        def announced(vector: Array) -> Array:
            advance(1)
            return matvec(vector)

        run = search.run(announced, top, bottom, max(max_products, top, bottom))
        highest = search.with_copies(announced, run.highest, top, max_products)
        lowest = -search.with_copies(lambda v: -announced(v), -run.lowest, bottom, max_products)
    mirrored = [(-alpha, beta) for alpha, beta in run.coefficients]
    largest = search.bounds(run.highest, run.excess_residuals[-1], run.coefficients)
    smallest = -search.bounds(-run.lowest, run.excess_residuals[0], mirrored)
    values, tolerance = run.ritz.values, zero_tolerance(size, search.scale)
    if smallest.low > tolerance:
        signs, nearest = Signs(0, 0, size, exact=True), smallest
    else:
        # Ritz values interlace the eigenvalues, and each has an eigenvalue within its residual.
        found = (values, highest.values, lowest.values)
        negative, positive = (max(int((sign * v > tolerance).sum()) for v in found) for sign in (-1, 1))
        signs, errors = Signs(negative, 0, positive, exact=False), run.ritz.residuals + search.round_off
        clear = np.abs(values) - errors > tolerance
        nearest = Bounds(0.0, float((np.abs(values) + errors)[clear].min(initial=np.inf)))
    return Extremes(highest, lowest, run.highest, largest, smallest, signs, tolerance, nearest)


def largest_eigenpair(matvec: Matvec, guess: Array, tolerance: float, max_products: int) -> Eigenpairs:
    """Return the top Ritz pair from a good guess (W,). Its value is never above the largest eigenvalue."""
    search = _Eigensolver(guess.size, np.random.default_rng(0), tolerance)
    with threads.single_threaded_blas():
        return search.run(matvec, 1, 0, max_products, guess=guess).highest[:1]


class _LanczosRun(NamedTuple):
    highest: Eigenpairs  # both with spare pairs
    lowest: Eigenpairs
    ritz: Ritz
    excess_residuals: Array
    coefficients: list[tuple[float, float]]


@dataclass
class _Eigensolver:
    size: int
    rng: np.random.Generator
    tolerance: float
    scale: float = 0.0
    products: int = 0

    @property
    def round_off(self) -> float:
        """Of any eigenvalue that products give."""
        return BREAKDOWN * self.scale

    def run(
        self,
        matvec: Matvec,
        top: int,
        bottom: int,
        max_products: int,
        avoided: Array | None = None,
        guess: Array | None = None,
    ) -> _LanczosRun:
        start = self.rng.standard_normal(self.size) if guess is None else guess
        avoided = np.empty((0, self.size)) if avoided is None else avoided
        capacity = min(basis_length(self.size, top + bottom), max_products)
        lanczos = Lanczos(matvec, start, capacity, self.rng, avoided)
        for step in range(1, max_products + 1):
            lanczos.step()
            self.products += 1
            last, full = lanczos.complete or step == max_products, lanczos.length == lanczos.capacity
            # In a long basis the projected problem costs as much as a product, so it is solved less often.
            if not (last or full) and (step < max(top, bottom) or step % (1 + lanczos.length // 32)):
                continue
            ritz = lanczos.ritz()
            self.scale = max(self.scale, lanczos.scale)
            excess = self._excess_residuals(ritz, random_start=guess is None)
            converged = excess <= self._allowed(ritz.values)
            if last or (converged[::-1][:top].all() and converged[:bottom].all()):
                break
            if full:
                lanczos.restart(ritz, _kept_at_restart(converged, top, bottom))

        def end(inwards: Indices, count: int) -> Eigenpairs:
            chosen = inwards[: count + min(_SPARE, capacity // 6) if count else 1]
            vectors = lanczos.vectors(ritz.coordinates[chosen])
            residuals = np.maximum(ritz.residuals[chosen], self.round_off)
            return Eigenpairs(ritz.values[chosen], vectors, residuals, converged[chosen])

        order = np.arange(lanczos.length)
        return _LanczosRun(end(order[::-1], top), end(order, bottom), ritz, excess, lanczos.coefficients)

    def with_copies(self, matvec: Matvec, pairs: Eigenpairs, count: int, max_products: int) -> Eigenpairs:
        """Return the top `count`, with the copies that the run which found `pairs` could not see."""
        limit = self.products + max_products
        while pairs.converged[:count].all():
            hidden = self._hides_copy(matvec, pairs, count, limit - self.products)
            if hidden is False:
                break
            known = pairs[pairs.converged]
            more = None
            if self.products < limit:
                more = self.run(matvec, 1, 0, limit - self.products, known.vectors).highest
            if more is None or not more.converged[0]:
                # Each value is an eigenvalue, but only the first is sure of its place.
                return replace(pairs[:count], converged=np.arange(count) == 0)
            pairs = known.merged(more[more.converged])
        return pairs[:count]

    def bounds(self, pairs: Eigenpairs, residual: float, from_start: list[tuple[float, float]]) -> Bounds:
        """Return bounds on the largest eigenvalue. No Ritz value is above it.

        A residual locates only some eigenvalue. But the Ritz vector is q(H) start, for a polynomial that
        grows beyond its value. An eigenvalue d further out, whose eigenvector overlaps the start by c,
        would thus leave a residual of at least d c / |x . start|, and c > FAILURE_CHANCE / sqrt(W).
        """
        seen = float(pairs.values[0])
        high = upper_bound(from_start, seen, self.scale, self.size)
        if pairs.converged[0]:
            high = min(high, seen + float(residual) * _USUAL_OVERLAP / FAILURE_CHANCE)
        return Bounds(seen - self.round_off, high + self.round_off)

    def _excess_residuals(self, ritz: Ritz, random_start: bool) -> Array:
        """Return the residuals (m,) beyond round-off, raised where a vector may be a blend.

        A vector that blends n close eigenvectors shows each one's distance only 1 / sqrt(n) as large.
        Its overlap with a random start is about sqrt(n / W), which tells how much stricter to be.
        """
        blend = np.maximum(1, ritz.overlaps * np.sqrt(self.size) / _USUAL_OVERLAP) if random_start else 1
        return np.maximum(ritz.residuals * blend - np.finfo(float).eps * self.scale, 0)

    def _allowed(self, values: Array) -> Array:
        """Return the residual at which each value has converged."""
        return self.tolerance * np.minimum(self.scale, _OF_ITS_VALUE * np.abs(values))

    def _hides_copy(self, matvec: Matvec, pairs: Eigenpairs, count: int, max_products: int) -> bool | None:
        """Return whether H, deflated by the pairs, has a value that belongs above the last one wanted."""
        values = pairs.values
        resolution = 2 * (self._allowed(values[:count]) + self.round_off)
        above = values[:count][values[:count] > values[count - 1] + resolution]
        if not above.size or np.count_nonzero(pairs.converged) == self.size:
            return False
        margin = float(above[-1] - values[count - 1]) / 2
        # Taking out a rough pair lowers a copy by at most residual^2 / distance, and shortens the run.
        lowering = pairs.residuals[count:] / (above[-1] - values[count:]) * pairs.residuals[count:]
        known = pairs.vectors[: min(count + np.count_nonzero(np.cumsum(lowering) < margin), self.size - 1)]
        level, shift = float(above[-1]) - margin, 2 * self.scale  # the shift leaves the known ones lowest

        def without_known(vector: Array) -> Array:
            return vector - (known @ vector) @ known

        def deflated(vector: Array) -> Array:
            self.products += 1
            vector = without_known(vector)
            return without_known(matvec(vector)) + shift * vector

        steps = coefficients(deflated, without_known(self.rng.standard_normal(self.size)))
        return has_eigenvalue_above(islice(steps, max(max_products, 0)), level + shift, self.size)


def _kept_at_restart(converged: Array, top: int, bottom: int) -> Indices:
    """Return the Ritz pairs that a restart keeps: those wanted, their neighbours, and the converged ends."""
    length = len(converged)
    room = (length - top - bottom) // 4
    settled_low, settled_high = (min(int(np.argmin(flags)), room) for flags in (converged, converged[::-1]))
    low = bottom + room if settled_low < bottom else max(bottom, settled_low)
    high = top + room if settled_high < top else max(top, settled_high)
    return np.r_[:low, length - high : length]
