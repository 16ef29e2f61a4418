"""Whether a table's columns depend on one another, whatever their scales and distributions.

The cost cannot tell: it takes the noise to be Gaussian, so a source gains by modelling one column's skew.
"""

import numpy as np

from hesscli.arrays import Array

_LEVEL = 1e-3  # of each of the three tests
_HARMONICS = 3  # a trend, one turn and two: a circle's coordinates first correlate in the second
_MIN_SHUFFLES, _MAX_SHUFFLES = 20, 333  # the most give the level of the three tests together
_SHUFFLE_BUDGET = 3_000_000_000  # of D^2 N times the harmonics, over all shuffles: a few seconds
_TIE = 1e-9  # well above the round-off of a correlation


def columns_depend(columns: Array, seed: int = 0) -> bool:
    """Return whether a rank test rejects the independence of these (D, N) columns, none of them constant.

    Chi-squared tails are too thin for few rows or mostly tied columns, where two rare values meet by chance.
    So a rejection stands only if no shuffle of each column's rows gives as large a statistic.
    """
    count, rows = columns.shape
    if count < 2:
        return False
    harmonics = np.array([_harmonics(column) for column in columns])  # (D, harmonics, N)
    if (observed := _excess(harmonics)) <= 1:
        return False
    rng = np.random.default_rng(seed)
    for _ in range(np.clip(_SHUFFLE_BUDGET // (count * harmonics.size), _MIN_SHUFFLES, _MAX_SHUFFLES)):
        shuffled = np.array([column[:, rng.permutation(rows)] for column in harmonics])
        if _excess(shuffled) >= observed * (1 - _TIE):
            return False
    return True


def _excess(harmonics: Array) -> float:
    """Return the largest of three statistics of the (D, harmonics, N), each over its critical value.

    Each column has become cos(pi k u), for its ranks u in (0, 1). If two columns are independent, the
    correlation r of any two of their harmonics has -(N - 5/2) ln(1 - r^2) about chi-squared (Bartlett).
    The largest finds one strong pair, and the sums, over the trends and over all, find many weak ones.
    """
    from scipy.special import chdtri

    count, _, rows = harmonics.shape
    pairs = count * (count - 1) // 2
    terms = pairs * _HARMONICS**2
    largest, sums = 0.0, np.zeros((_HARMONICS, _HARMONICS))
    for index in range(1, count):
        squares = np.square(harmonics[:index] @ harmonics[index].T)
        statistics = -(rows - 2.5) * np.log(np.maximum(1 - squares, _TIE))
        largest = max(largest, statistics.max())
        sums += statistics.sum(0)
    critical = chdtri([1, pairs, terms], [_LEVEL / terms, _LEVEL, _LEVEL])
    return float(np.max([largest, sums[0, 0], sums.sum()] / critical))


def _harmonics(column: Array) -> Array:
    """Return (harmonics, N), centred and orthonormal. Those that too few distinct values leave are zero."""
    _, places, ties = np.unique(column, return_inverse=True, return_counts=True)
    ranks = ((np.cumsum(ties) - ties / 2) / len(column))[places]
    orders = np.arange(min(_HARMONICS + 1, len(ties)))
    basis = np.linalg.qr(np.cos(np.pi * ranks[:, None] * orders))[0].T[1:]
    return np.pad(basis, ((0, _HARMONICS - len(basis)), (0, 0)))
