"""The check on `--alpha` and `--beta`."""

from numbers import Real

from hesscli.errors import InputError

# Squares and products of precisions in this range stay finite.
_LEAST, _MOST = 1e-100, 1e100


def precision(value: object, name: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not (isinstance(value, Real) and _LEAST <= float(value) <= _MOST):
        raise InputError(f"--{name} takes a positive number from {_LEAST:g} to {_MOST:g}, not {value!r}")
    return float(value)
