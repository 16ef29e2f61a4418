"""How a test came out, and how far two estimates of a Hessian lie apart."""

from dataclasses import dataclass

import numpy as np

from hesscli.analysis.gate.blocks import Block, Entry
from hesscli.arrays import Array


@dataclass(frozen=True)
class Outcome:
    test: str  # a method, or the option that asked for it
    message: str
    cause: str | None = None  # None if it passed
    factor: float | None = None
    block: Block | None = None  # where it went wrong
    entry: Entry | None = None

    @property
    def passed(self) -> bool:
        return self.cause is None


@dataclass(frozen=True)
class Discrepancy:
    first: str
    second: str
    absolute: float
    relative: float  # to the exact matrix's largest entry
    entry: Entry
    entries: int  # how many were compared


def largest_magnitude(values: Array) -> float:
    return float(max(values.max(), -values.min()))


def relative(miss: float, scale: float) -> float:
    """Where the matrix is zero there is nothing to divide by, and the miss stands as it is."""
    return miss / scale if scale else miss


def nan_as_inf(values: Array) -> Array:
    """An error that overflowed must compare as larger than any other."""
    return np.where(np.isnan(values), np.inf, values)
