"""What a user can ask of `check`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from hesscli.keywords import ParsedOptions, SeedKeyword
from hesscli.options import FRACTION, Choices, Number, Switch, at_least

Method = Literal["four-pass", "gradient"]
METHODS: tuple[Method, ...] = get_args(Method)
METHOD_NAMES: dict[Method, str] = {"four-pass": "four-pass", "gradient": "gradient differences"}

# A hundred times below a 0.1% fault, and a hundred times above float32's rounding.
TOLERANCE = 1e-5
BUDGET = 1.5e11
_STEPS = ("auto or a positive number", lambda x: x > 0)


class _Step(Number):
    def checked(self, value: Any) -> Any:
        """Return the step, or None if one is to be chosen for each method and tensor."""
        return None if str(value) == "auto" else super().checked(value)


class GateKeywords(SeedKeyword, total=False):
    eps: Annotated[
        float | Literal["auto"],
        _Step("Also require a method to agree at exactly this step.", "STEP", _STEPS, by_default="auto"),
    ]
    sweep: Annotated[bool, Switch("Show the discrepancy at every step from 1 to 1e-12.", default=False)]
    tol: Annotated[
        float,
        Number(
            "The disagreement allowed in a block, over its largest value.", "X", FRACTION, default=TOLERANCE
        ),
    ]
    max_discrepancy: Annotated[
        float | None, Number("Fail if the largest absolute discrepancy is above this.", "X", at_least(0))
    ]
    max_eigenvalue: Annotated[float | None, Number("Fail if the largest eigenvalue is above this.", "X")]
    min_eigenvalue: Annotated[float | None, Number("Fail if the smallest eigenvalue is below this.", "X")]
    max_condition: Annotated[
        float | None,
        Number("Fail if the non-zero eigenvalues' condition number is above this.", "X", at_least(1)),
    ]
    max_gradient_norm: Annotated[
        float | None, Number("Fail if the gradient's norm is above this.", "X", at_least(0))
    ]
    method: Annotated[
        Method | Sequence[Method], Choices("Use only this kind of differences.", default=METHODS)
    ]
    full: Annotated[bool, Switch("Difference every entry on every row, whatever it costs.", default=False)]
    budget: Annotated[
        float,
        Number(
            "The work for each model, which by default takes a few seconds at most.",
            "OPERATIONS",
            at_least(1),
            default=BUDGET,
        ),
    ]


class Settings(ParsedOptions, of=GateKeywords):
    @property
    def methods(self) -> tuple[Method, ...]:
        return self.method

    @property
    def limits_eigenvalues(self) -> bool:
        return (self.max_eigenvalue, self.min_eigenvalue, self.max_condition) != (None, None, None)

    @property
    def limits_curvature(self) -> bool:
        return self.limits_eigenvalues or self.max_gradient_norm is not None
