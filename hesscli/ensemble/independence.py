"""Whether a table's columns depend on one another, whatever their scales and distributions.

The cost cannot tell: it takes the noise to be Gaussian, so a source gains by modelling one column's skew.
"""

import numpy as np

from hesscli.arrays import Array

_LEVEL = 1e-3  # of each of the three tests
_HARMONICS = 3  # a trend, one bend and two: a circle's coordinates first correlate in the second


def columns_depend(columns: Array) -> bool:
    """Return whether a rank test rejects the independence of these (D, N) columns, none of them constant.

    Each column becomes cos(pi k u), for its ranks u in (0, 1). If two columns are independent, the
    correlation r of any two of their harmonics has -(N - 5/2) ln(1 - r^2) about chi-squared (Bartlett).
    The largest finds one strong pair, and the sums, over the trends and over all, find many weak ones.
    """
    from scipy.special import chdtri

    count, rows = columns.shape
    if count < 2:
        return False
    harmonics = np.array([_harmonics(column) for column in columns])  # (D, harmonics, N)
    pairs = count * (count - 1) // 2
    terms = pairs * _HARMONICS**2
    largest, sums = chdtri(1, _LEVEL / terms), np.zeros((_HARMONICS, _HARMONICS))
    for index in range(1, count):
        squares = np.square(harmonics[:index] @ harmonics[index].T)
        statistics = -(rows - 2.5) * np.log(np.maximum(1 - squares, np.finfo(float).tiny))
        if statistics.max() > largest:
            return True
        sums += statistics.sum(0)
    return bool(sums[0, 0] > chdtri(pairs, _LEVEL) or sums.sum() > chdtri(terms, _LEVEL))


def _harmonics(column: Array) -> Array:
    """Return (harmonics, N), centred and orthonormal. Those that too few distinct values leave are zero."""
    _, places, ties = np.unique(column, return_inverse=True, return_counts=True)
    ranks = ((np.cumsum(ties) - ties / 2) / len(column))[places]
    orders = np.arange(min(_HARMONICS + 1, len(ties)))
    basis = np.linalg.qr(np.cos(np.pi * ranks[:, None] * orders))[0].T[1:]
    return np.pad(basis, ((0, _HARMONICS - len(basis)), (0, 0)))
