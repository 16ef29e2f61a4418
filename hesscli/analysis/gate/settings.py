"""What a user can ask of `check`."""

from dataclasses import dataclass
from math import isfinite
from numbers import Real
from typing import Literal, get_args

from hesscli.errors import InputError

Method = Literal["four-pass", "gradient"]
METHODS: tuple[Method, ...] = get_args(Method)
METHOD_NAMES: dict[Method, str] = {"four-pass": "four-pass", "gradient": "gradient differences"}

# A hundred times below a 0.1% fault, and a hundred times above float32's rounding.
TOLERANCE = 1e-5
BUDGET = 1.5e11


@dataclass(frozen=True)
class Settings:
    eps: float | None = None  # None: steps are chosen for each method and tensor
    tol: float = TOLERANCE
    methods: tuple[Method, ...] = METHODS
    full: bool = False
    sweep: bool = False
    budget: float = BUDGET
    seed: int = 0
    max_discrepancy: float | None = None
    max_eigenvalue: float | None = None
    min_eigenvalue: float | None = None
    max_condition: float | None = None
    max_gradient_norm: float | None = None

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name not in ("tol", "budget"):
                continue
            if isinstance(value, bool) or not (
                isinstance(value, Real) and isfinite(value) and is_valid(value)
            ):
                raise InputError(f"--{name.replace('_', '-')} must be {expected}, not {value!r}")

    @property
    def limits_eigenvalues(self) -> bool:
        return (self.max_eigenvalue, self.min_eigenvalue, self.max_condition) != (None, None, None)

    @property
    def limits_curvature(self) -> bool:
        return self.limits_eigenvalues or self.max_gradient_norm is not None


_RANGES = {
    "eps": (lambda x: x > 0, "auto or a positive number"),
    "tol": (lambda x: 0 < x < 1, "a fraction between 0 and 1"),
    "budget": (lambda x: x >= 1, "a positive count of operations"),
    "max_discrepancy": (lambda x: x >= 0, "a number that is not negative"),
    "max_eigenvalue": (lambda x: True, "a finite number"),
    "min_eigenvalue": (lambda x: True, "a finite number"),
    "max_condition": (lambda x: x >= 1, "a number of at least 1"),
    "max_gradient_norm": (lambda x: x >= 0, "a number that is not negative"),
}
