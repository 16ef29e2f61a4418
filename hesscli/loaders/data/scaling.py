"""The usual preprocessing of inputs: a common factor, or each column to mean 0 and deviation 1."""

from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Indices
from hesscli.errors import InputError
from hesscli.loaders.data.options import Scale
from hesscli.loaders.data.rows import Rows, blocks, shape_text


class Scaling(NamedTuple):
    """x becomes (x - offset) / divisor. Both are scalars, or have a row's shape."""

    offset: Array
    divisor: Array

    @property
    def factor(self) -> Scale | None:
        """What `--scale` takes to do the same; None for a standardization."""
        divisors = np.unique(self.divisor[self.divisor != 1])
        spares_tokens = not self.offset.any() and len(divisors) <= 1 and (self.divisor == 1).any()
        return (
            Scale(1, float(divisors[0]) if len(divisors) else 1)
            if spares_tokens or not self.offset.ndim
            else None
        )

    def sparing(self, vocabulary: Indices | None) -> "Scaling":
        """The same, except on the entries that are token ids."""
        if vocabulary is None:
            return self
        return Scaling(np.where(vocabulary, 0.0, self.offset), np.where(vocabulary, 1.0, self.divisor))

    def applied(self, rows: Rows) -> Rows:
        """In place where the values are float64 and ours. The caller's own arrays arrive read-only."""
        x = rows.values
        if self.offset.shape not in ((), rows.shape):
            raise InputError(
                f"{rows.origin} has shape {shape_text(rows.shape, len(x))}, and the rows that were"
                f" scaled have {shape_text(self.offset.shape)}"
            )
        scaled = x if x.dtype == np.float64 and x.flags.writeable else np.empty(x.shape)
        with np.errstate(all="ignore"):
            np.subtract(x, self.offset, out=scaled, dtype=np.float64)
            scaled /= self.divisor
        rows.holding(scaled).require(np.isfinite, "once it is scaled")
        return rows.holding(scaled)


def standardizing(rows: Rows) -> Scaling:
    """As scikit-learn's StandardScaler: the deviation divides by N, and a constant column is only centred."""
    x = rows.values
    with np.errstate(all="ignore"):
        mean = np.asarray(x.mean(0, dtype=np.float64))
        deviation = np.sqrt(sum(np.square(x[block] - mean).sum(0) for block in blocks(x)) / len(x))
    if not np.isfinite(deviation).all():
        raise InputError(f"{rows.origin} holds values too large to standardize")
    constant = x.min(0) == x.max(0)
    return Scaling(np.where(constant, x[0], mean), np.where(constant, 1.0, deviation))


def multiplying(rows: Rows, scale: Scale) -> Scaling:
    if scale.denominator is None and 1 < scale.numerator / 2 < float(rows.values.max()) <= scale.numerator:
        raise InputError(
            f"--scale {scale} multiplies, yet {rows.origin} already reaches {rows.values.max():g}:"
            f" write --scale 1/{scale} to divide, or --scale {scale}/1 to multiply"
        )
    return Scaling(np.array(0.0), np.array((scale.denominator or 1.0) / scale.numerator))
