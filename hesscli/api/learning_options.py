"""Checks on the arguments that `posterior` and `factor` add to the loading options."""

from numbers import Integral, Real

from hesscli.ensemble.rules import RULES
from hesscli.errors import InputError

# Squares and products of precisions in this range stay finite.
_LEAST_PRECISION, _MOST_PRECISION = 1e-100, 1e100


def count(value: object, flag: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"--{flag} takes a whole number from 1, not {value!r}")
    return int(value)


def precision(value: object, flag: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not (
        isinstance(value, Real) and _LEAST_PRECISION <= float(value) <= _MOST_PRECISION
    ):
        raise InputError(f"--{flag} takes a positive number from 1e-100 to 1e100, not {value!r}")
    return float(value)


def rule(value: object) -> str:
    if not isinstance(value, str) or value not in RULES:
        raise InputError(f"--moments takes {' or '.join(RULES)}, not {value!r}")
    return value
