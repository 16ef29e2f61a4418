"""Both ends of the spectrum of H = S A S from products, where the scales S = diag(s) may be far apart."""

from dataclasses import replace

import numpy as np

from hesscli.arrays import Array
from hesscli.linalg.eigenpairs import DIGITS, Bounds, Eigenpairs, Extremes, Signs, are_far_apart
from hesscli.linalg.extremes import extreme_eigenpairs
from hesscli.linalg.quadrature import BREAKDOWN, Matvec, safe_norm

_MAX_SHIFTS = 40  # about one for each decade that the scales span, and three to converge


def with_scales(found: Extremes, matvec: Matvec, scales: Array, max_products: int, seed: int = 0) -> Extremes:
    """Return what a search `found`, without the claims that round-off in the largest scale would void.

    A lowest eigenvalue that is lost so is sought again through A, in as many products once more.
    """
    if not are_far_apart(scales):
        return found

    def with_digits(pairs: Eigenpairs) -> Eigenpairs:
        has_digits = DIGITS * np.abs(pairs.values) > BREAKDOWN * found.norm.low
        return replace(pairs, converged=pairs.converged & has_digits)

    found = found._replace(
        top=with_digits(found.top),
        bottom=with_digits(found.bottom),
        zero_tolerance=found.zero_tolerance * float(scales.min() / scales.max()) ** 2,
    )
    if len(found.bottom) and not found.bottom.converged[0]:
        return _with_lowest(found, matvec, scales, max_products, seed)
    return found


def _with_lowest(found: Extremes, matvec: Matvec, scales: Array, max_products: int, seed: int) -> Extremes:
    """Return `found` with its lowest eigenvalue mended, by Dinkelbach's iteration.

    Let (mu, y) be the lowest eigenpair of  D^-1 (H - shift) D^-1,  for a diagonal D near S. Then
    x = y / D has the Rayleigh quotient  shift + mu / |x|^2,  which bounds the lowest eigenvalue from above
    and gives the next shift. Once mu is positive, the shift bounds it from below.
    """
    shift, units, spent = 0.0, scales, 0

    def shifted(y: Array) -> Array:
        nonlocal spent
        spent += 1
        return (matvec(y / units) - shift * y / units) / units

    scaled = search = extreme_eigenpairs(shifted, scales.size, 0, 1, max_products, seed)
    tolerance = scaled.zero_tolerance * float(scales.min()) ** 2
    (low, high), value, vector = found.smallest, np.inf, found.bottom.vectors[0]
    for _ in range(_MAX_SHIFTS):
        x, (mu_low, mu_high) = search.bottom.vectors[0] / units, search.smallest
        is_round_off = -search.zero_tolerance <= mu_low <= 0
        if search is scaled and is_round_off and mu_high <= scaled.zero_tolerance:
            low, high, value, vector = 0.0, 0.0, 0.0, x / safe_norm(x)
            break
        if (quotient := shift + float(search.bottom.values[0]) / safe_norm(x) ** 2) < value:
            value, vector = quotient, x / safe_norm(x)
        high = min(high, shift + mu_high / safe_norm(x) ** 2)
        if is_round_off:  # no shift can tell more. What is left counts in the best vector's own units.
            low = max(low, shift + mu_low * safe_norm(vector * units) ** 2)
            break
        low = max(low, shift + mu_low * float(units.min() if mu_low > 0 else units.max()) ** 2)
        if high - low <= DIGITS * abs(value) or not search.converged or spent >= max_products:
            break
        shift = high - DIGITS / 2 * abs(high)
        units = np.sqrt(scales**2 + max(-shift, 0) / scaled.norm.low)
        search = extreme_eigenpairs(shifted, scales.size, 0, 1, max_products - spent, seed)

    bottom = found.bottom[np.arange(len(found.bottom))]  # a copy
    bottom.values[:] = np.maximum(bottom.values, min(value, high))
    bottom.values[0], bottom.vectors[0] = min(value, high), vector
    bottom.residuals[0] = bottom.errors[0] = high - low
    bottom.converged[0] = high - low <= DIGITS * abs(value)
    smallest, nearest = Bounds(low, high), Bounds(0.0, found.nearest_zero.high)
    signs = Signs._make(map(max, found.signs, scaled.signs))  # each is a lower bound, or true
    if signs.exact:
        nearest = smallest
    elif scaled.signs.negative:
        nearest = Bounds(0.0, min(nearest.high, -low))
    return found._replace(
        bottom=bottom, smallest=smallest, signs=signs, zero_tolerance=tolerance, nearest_zero=nearest
    )
