"""The small eigenvalues of a graded matrix H = S A S, whose scales S = diag(s) are far apart.

A solver errs by eps |H| in every eigenvalue, so one large scale drowns the others. But A has the same signs
(Sylvester's law of inertia), and H's inverse can be taken through A with no loss of digits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array
from hesscli.linalg.eigenpairs import are_far_apart, zero_tolerance
from hesscli.linalg.quadrature import BREAKDOWN

_BAND = 1e-8  # one decomposition gives seven digits down to this share of its largest eigenvalue
_PRINTED_BAND = 1e-11  # and the four that reports print down to this one
_GAP = 1e3  # the least non-zero eigenvalue is so many tolerances clear of the zeros, or may be one of many
_ALWAYS_SCALED_ROWS = 500  # a second decomposition of so few takes milliseconds


class Resolution(NamedTuple):
    zero_tolerance: float  # an eigenvalue of at most this magnitude is round-off
    has_gap: bool  # whether the others are clear of the zeros, or run down into them
    error: float = 0.0  # what the least of the others may still be off by


def resolve(
    matrix: Array,
    scales: Array,
    values: Array,
    columns: Array | None,
    size: int,
    eigenvalues: Callable[[Array], Array],
) -> Resolution:
    """Return how far the eigenvalues can be told from zero, and mend in place those lost to round-off.

    `values` (n,) and `columns` (n, n) are a plain solver's, ascending. `size` counts the zero rows too,
    which `matrix` leaves out. `eigenvalues` is the solver for A.
    """
    norm = float(np.abs(values).max(initial=0))
    tolerance = zero_tolerance(size, norm)
    if not norm or not _scaling_matters(values, scales, tolerance):
        has_gap = _has_gap(values, tolerance)
        return Resolution(tolerance, has_gap and not _has_drowned_row(matrix, scales, values, tolerance))
    scaled = eigenvalues(matrix / np.outer(scales, scales))
    scaled_norm, error = float(np.abs(scaled).max()), 0.0
    tolerance = zero_tolerance(size, scaled_norm)
    nonzero = np.abs(scaled) > tolerance
    # Worth mending where digits are lacking, and scaling would bring at least two.
    band = _BAND if len(values) <= _ALWAYS_SCALED_ROWS else _PRINTED_BAND
    if (np.abs(values) / norm < np.minimum(band, np.abs(scaled) / scaled_norm / 100))[nonzero].any():
        plain, error = values.copy(), BREAKDOWN * norm
        # A null vector's round-off in the largest scale reaches the other eigenvalues at second order.
        leak = float(np.finfo(float).eps * scales.max()) * scaled_norm
        if leak * float(scales.max()) < norm:  # or A's round-off is no smaller than H's
            _mend(matrix, scales, values, columns, nonzero)
            values[:] = values.clip(plain - error, plain + error)
            leaked = leak / float(np.abs(scaled[nonzero]).min()) * leak
            error = 0.0 if nonzero.all() else min(leaked, 2 * error)
    least = np.abs(scaled) * scales.min() ** 2  # Ostrowski's bound on each magnitude
    values[:] = np.where(nonzero, np.sign(scaled) * np.maximum(np.sign(scaled) * values, least), 0)
    has_gap, tolerance = _has_gap(scaled, tolerance), tolerance * float(scales.min()) ** 2
    return Resolution(tolerance, has_gap and not _has_drowned_row(matrix, scales, values, tolerance), error)


def _scaling_matters(values: Array, scales: Array, tolerance: float) -> bool:
    """Return whether A may count otherwise. Scaling moves an eigenvalue by at most the ratio squared."""
    magnitudes, reach = np.abs(values), (scales.max() / scales.min()) ** 2
    if are_far_apart(scales):
        return bool(magnitudes.min() < _BAND * magnitudes.max())
    is_near = (tolerance / reach < magnitudes) & (magnitudes < tolerance * reach)
    return len(values) <= _ALWAYS_SCALED_ROWS and bool(is_near.any())


def _has_gap(values: Array, tolerance: float) -> bool:
    magnitudes = np.abs(values)
    zero = magnitudes <= tolerance
    return not zero.any() or bool(magnitudes[~zero].min(initial=np.inf) > _GAP * tolerance)


def _has_drowned_row(matrix: Array, scales: Array, values: Array, tolerance: float) -> bool:
    """Return whether the zeros hold a weight whose row is no round-off, so that they may not be true zeros.

    Its own curvature is then negligible beside even the least non-zero eigenvalue. So it is with the bias
    beside an hour of timestamps, or behind weights of 1e7.
    """
    nonzero, own = np.abs(values) > tolerance, np.abs(matrix.diagonal())
    if nonzero.all() or not nonzero.any():
        return False
    faint = np.flatnonzero((own > 0) & (own < _GAP * zero_tolerance(1, np.abs(values[nonzero]).min())))
    round_off = zero_tolerance(len(matrix), (own / scales**2).max())
    return any(np.abs(matrix[row] / scales).max() / scales[row] > round_off for row in faint)


def _mend(matrix: Array, scales: Array, values: Array, columns: Array | None, nonzero: Array) -> None:
    """Find the non-zero eigenvalues a band of magnitudes at a time, as those of (H - shift)^-1."""
    reduced, sizes, basis = _without_null_space(matrix, scales, nonzero)
    rank, edge = len(reduced), _BAND * np.abs(values).max()
    if columns is not None:
        columns[:, ~nonzero] = basis[:, rank:]
    lost = np.flatnonzero(nonzero & (np.abs(values) <= edge))
    while lost.size and edge:
        top = np.abs(values[lost]).max() + 100 * _BAND * edge  # the second term bounds their error
        shift, edge = -np.sqrt(_BAND / np.exp(1)) * top, _BAND * top  # mid-band, and on no round number
        outer = np.outer(*[np.sqrt(sizes**2 - shift)] * 2)
        inverse = np.linalg.inv((reduced - shift * np.eye(rank)) / outer) / outer
        inverse = (inverse + inverse.T) / 2
        inverted, vectors = (
            (np.linalg.eigvalsh(inverse), None) if columns is None else np.linalg.eigh(inverse)
        )
        with np.errstate(divide="ignore", over="ignore"):
            found = shift + 1 / inverted
        smallest = np.argsort(np.abs(found))[: lost.size]
        ascending = smallest[np.argsort(found[smallest])]
        values[lost] = found[ascending]
        if columns is not None and vectors is not None:
            columns[:, lost] = basis[:, :rank] @ vectors[:, ascending]
        lost = lost[np.abs(values[lost]) <= edge]


def _without_null_space(matrix: Array, scales: Array, nonzero: Array) -> tuple[Array, Array, Array]:
    """Return T (r, r), the scales of its rows (r,) and an orthogonal Q (n, n), with H = Q_r T Q_r^T.

    H = X J X^T, for X = S V sqrt|mu| and J = sign(mu) over A's non-zero eigenpairs. With sorted rows and
    column pivoting, X = Q R keeps each row's digits (Cox and Higham), and T = R J R^T.
    """
    from scipy.linalg import qr

    mu, vectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    mu, rows = mu[nonzero], np.argsort(-scales, kind="stable")
    factor = scales[rows, None] * vectors[np.ix_(rows, nonzero)] * np.sqrt(np.abs(mu))
    q, r, pivots = qr(factor, overwrite_a=True, pivoting=True)
    r = r[: len(mu)]
    return r * np.sign(mu[pivots]) @ r.T, np.abs(r.diagonal()), q[np.argsort(rows)]
