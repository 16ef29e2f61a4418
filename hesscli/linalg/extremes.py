"""Both ends of a spectrum from products, with repeated eigenvalues listed as often as they occur.

One Lanczos run serves both ends. It sees a repeated eigenvalue only once, so a short run from a second start
then asks whether a copy is hidden, and while one is, further runs fetch it. SciPy's `eigsh` does not ask, and
so can report the wrong values as converged.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, Indices
from hesscli.linalg.eigenpairs import Bounds, Eigenpairs, Extremes, Signs, zero_tolerance
from hesscli.linalg.lanczos import Lanczos, Ritz
from hesscli.linalg.quadrature import BREAKDOWN, FAILURE_CHANCE, Matvec, upper_bound

TOP_SIDE, BOTTOM_SIDE = 1, -1  # an end is the top of the spectrum times its side

# The error of a converged value is within this share of the matrix's norm, and within 100 times this share
# of itself. A zero has no scale of its own, so its error must reach round-off.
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
    search = Eigensolver(matvec, size, np.random.default_rng(seed))
    with threads.single_threaded_blas():
        run = search.run(top, bottom, max(max_products, top, bottom))
        highest = search.with_copies(run, TOP_SIDE, top, max_products)
        lowest = search.with_copies(run, BOTTOM_SIDE, bottom, max_products)
    return search.extremes(
        run, highest, -lowest, search.bounds(run, TOP_SIDE), -search.bounds(run, BOTTOM_SIDE)
    )


def largest_eigenpair(
    matvec: Matvec, guess: Array, tolerance: float, max_products: int
) -> tuple[Eigenpairs, int]:
    """Return the top Ritz pair from a good guess (W,), and its products. Its value is never too high."""
    search = Eigensolver(matvec, guess.size, np.random.default_rng(0), tolerance)
    with threads.single_threaded_blas():
        return search.pairs(search.run(1, 0, max_products, guess=guess), TOP_SIDE, 1), search.products


class LanczosRun(NamedTuple):
    lanczos: Lanczos
    ritz: Ritz
    converged: Array  # (m,) of bool


@dataclass
class Eigensolver:
    """The steps of a search. Each gives an end as the top of H times its side."""

    matvec: Matvec
    size: int
    rng: np.random.Generator
    tolerance: float = TOLERANCE
    noise: float = BREAKDOWN  # the round-off of any eigenvalue that products give, over the norm
    scale: float = 0.0
    products: int = 0

    @property
    def round_off(self) -> float:
        return self.noise * self.scale

    def run(
        self,
        top: int,
        bottom: int,
        max_products: int,
        avoided: Array | None = None,
        guess: Array | None = None,
    ) -> LanczosRun:
        """Return Lanczos once the wanted pairs have converged, or the products have run out."""
        start = self.rng.standard_normal(self.size) if guess is None else guess
        avoided = np.empty((0, self.size)) if avoided is None else avoided
        capacity = min(basis_length(self.size, top + bottom), max_products)
        lanczos = Lanczos(self._counted, start, capacity, self.rng, avoided)
        for step in range(1, max_products + 1):
            lanczos.step()
            last, full = lanczos.complete or step == max_products, lanczos.length == lanczos.capacity
            # A long basis's projected problem costs as much as a small product, so it is solved less often.
            period = 1 + min(lanczos.length // 32, lanczos.length**2 // self.size)
            if not (last or full) and (step < max(top, bottom) or step % period):
                continue
            ritz = lanczos.ritz()
            if guess is not None:  # then a large overlap is no sign of a blend
                ritz = ritz._replace(overlaps=np.zeros(lanczos.length))
            self.scale = max(self.scale, lanczos.scale)
            converged = self.converged(ritz, top, bottom)
            if last or (converged[::-1][:top].all() and converged[:bottom].all()):
                break
            if full:
                lanczos.restart(ritz, _kept_at_restart(converged, top, bottom))
        return LanczosRun(lanczos, ritz, converged)

    def converged(self, ritz: Ritz, top: int, bottom: int) -> Array:
        """Return which Ritz values need no further step: (m,) of bool."""
        return self._excess_residuals(ritz) <= self.allowed(ritz.values)

    def allowed(self, values: Array) -> Array:
        """Return the error within which each value has converged."""
        return self.tolerance * np.minimum(self.scale, _OF_ITS_VALUE * np.abs(values))

    def pairs(self, run: LanczosRun, side: int, count: int) -> Eigenpairs:
        """Return a run's outermost Ritz pairs."""
        chosen, ritz = np.arange(run.lanczos.length)[::-side][:count], run.ritz
        vectors = run.lanczos.vectors(ritz.coordinates[chosen])
        residuals = np.maximum(ritz.residuals[chosen], self.round_off)
        return Eigenpairs(side * ritz.values[chosen], vectors, residuals, run.converged[chosen], residuals)

    def with_copies(self, run: LanczosRun, side: int, count: int, max_products: int) -> Eigenpairs:
        """Return the outermost `count` pairs, with the copies that the run could not see."""
        limit, spare = self.products + max_products, min(_SPARE, run.lanczos.capacity // 6)
        pairs = latest = self.pairs(run, side, count and count + spare)
        while count and pairs.converged[:count].all():
            # Further copies of the last value would change nothing, so the level lies below the one before.
            values = pairs.values[:count]
            above = values[values > values[-1] + 2 * (self.allowed(values) + self.round_off)]
            if not above.size:
                break
            level = float(above[-1] + values[-1]) / 2
            is_listed = np.sum(side * run.ritz.values > level) == np.sum(latest.values > level)
            if (
                is_listed
                and run.lanczos.hides_eigenvalue(run.ritz, side, side * level, limit - self.products) is False
            ):
                break
            known, more = pairs[pairs.converged], None
            if self.products < limit:
                run = self.run(
                    int(side == TOP_SIDE), int(side == BOTTOM_SIDE), limit - self.products, known.vectors
                )
                more = self.pairs(run, side, 1 + spare)
            if more is None or not more.converged[0]:
                # Each value is an eigenvalue, but only the first is sure of its place.
                return replace(pairs[:count], converged=np.arange(count) == 0)
            latest = more[more.converged]
            pairs = known.merged(latest)
        return pairs[:count]

    def bounds(self, run: LanczosRun, side: int) -> Bounds:
        """Return bounds on the outermost eigenvalue. No Ritz value is beyond it.

        A residual locates only some eigenvalue. But the Ritz vector is q(H) start, for a polynomial that
        grows beyond its value. An eigenvalue d further out, whose eigenvector overlaps the start by c,
        would thus leave a residual of at least d c / |x . start|, and c > FAILURE_CHANCE / sqrt(W).
        """
        seen = side * float(run.ritz.values[::-side][0])
        residual = self._excess_residuals(run.ritz)[::-side][0]
        from_start = [(side * alpha, beta) for alpha, beta in run.lanczos.coefficients]
        high = upper_bound(from_start, seen, self.scale, self.size)
        if run.converged[::-side][0]:
            high = min(high, seen + float(residual) * _USUAL_OVERLAP / FAILURE_CHANCE)
        return Bounds(seen - self.round_off, high + self.round_off)

    def extremes(
        self, run: LanczosRun, highest: Eigenpairs, lowest: Eigenpairs, largest: Bounds, smallest: Bounds
    ) -> Extremes:
        """Return both ends, as those of H itself, with what the run says of the signs."""
        values, tolerance = run.ritz.values, zero_tolerance(self.size, self.scale)
        if smallest.low > tolerance:
            signs, nearest = Signs(0, 0, self.size, exact=True), smallest
        else:
            # Ritz values interlace the eigenvalues, and each has an eigenvalue within its residual.
            found = (values[np.abs(values) > self.round_off], highest.values, lowest.values)
            negative, positive = (max(int((sign * v > tolerance).sum()) for v in found) for sign in (-1, 1))
            signs, errors = Signs(negative, 0, positive, exact=False), run.ritz.residuals + self.round_off
            clear = np.abs(values) - errors > tolerance
            nearest = Bounds(0.0, float((np.abs(values) + errors)[clear].min(initial=np.inf)))
        return Extremes(highest, lowest, run.lanczos.low_rank(), largest, smallest, signs, tolerance, nearest)

    def _counted(self, vector: Array) -> Array:
        self.products += 1
        return self.matvec(vector)

    def _excess_residuals(self, ritz: Ritz) -> Array:
        """Return the residuals (m,) beyond round-off, raised where a vector may be a blend.

        A vector that blends n close eigenvectors shows each one's distance only 1 / sqrt(n) as large.
        Its overlap with a random start is about sqrt(n / W), which tells how much stricter to be.
        """
        blend = np.maximum(1, ritz.overlaps * np.sqrt(self.size) / _USUAL_OVERLAP)
        return np.maximum(ritz.residuals * blend - np.finfo(float).eps * self.scale, 0)


def _kept_at_restart(converged: Array, top: int, bottom: int) -> Indices:
    """Return the Ritz pairs that a restart keeps: those wanted, their neighbours, and the converged ends."""
    length = len(converged)
    room = (length - top - bottom) // 4
    settled_low, settled_high = (min(int(np.argmin(flags)), room) for flags in (converged, converged[::-1]))
    low = bottom + room if settled_low < bottom else max(bottom, settled_low)
    high = top + room if settled_high < top else max(top, settled_high)
    return np.r_[:low, length - high : length]
