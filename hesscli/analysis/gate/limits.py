"""The limits that a user may set. One that cannot be established never passes."""

from collections.abc import Iterator

from hesscli.analysis import planner
from hesscli.analysis.curvature import Curvature, Ends
from hesscli.analysis.gate.outcomes import Outcome
from hesscli.analysis.gate.settings import Settings
from hesscli.analysis.spectrum import Wanted, spectrum_of
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Hessian
from hesscli.linalg.eigenpairs import Bounds

UNESTABLISHED = "unestablished"


def judge_curvature(
    objective: Objective, evaluation: Evaluation, settings: Settings
) -> tuple[list[Outcome], Curvature | None]:
    def curvature(need_all: bool) -> Curvature:
        """Every eigenvalue is worth more, since a condition number needs them all."""
        ends = Ends(vectors=False, all_within=3 * planner.MAX_FLOPS * need_all, seed=settings.seed)
        return spectrum_of(Hessian(objective), evaluation, Wanted(ends, layers=False)).curvature

    outcomes, found = [], None
    if settings.limits_eigenvalues:
        need_all = settings.max_condition is not None
        found = curvature(need_all)
        outcomes = list(_eigenvalue_outcomes(found, settings))
        if not need_all and any(outcome.cause == UNESTABLISHED for outcome in outcomes):
            found = curvature(need_all=True)
            outcomes = list(_eigenvalue_outcomes(found, settings))
    if settings.max_gradient_norm is not None:
        norm = Bounds(evaluation.gradient_norm, evaluation.gradient_norm)
        outcomes.append(
            _limit_outcome("max-gradient-norm", "gradient's norm", norm, settings.max_gradient_norm)
        )
    return outcomes, found


def judge_discrepancy(largest: float, settings: Settings) -> list[Outcome]:
    if settings.max_discrepancy is None:
        return []
    found = Bounds(largest, largest)
    return [_limit_outcome("max-discrepancy", "largest discrepancy", found, settings.max_discrepancy)]


def _limit_outcome(test: str, quantity: str, found: Bounds, limit: float) -> Outcome:
    """`test` is an option's name, whose first word says which side of the limit is allowed."""
    value = f"{found.low:.6g}"
    if f"{found.high:.6g}" != value:
        value = f"between {found.low:.6g} and {found.high:.6g}"
    bounds, most = (found, limit) if test.startswith("max") else (-found, -limit)
    if bounds.high <= most:
        return Outcome(test, f"the {quantity} is {value}, within --{test} {limit:g}")
    if bounds.low > most:
        return Outcome(test, f"the {quantity} is {value}, beyond --{test} {limit:g}", "limit")
    message = f"the {quantity} is {value}, so --{test} {limit:g} could not be established; try fewer --layers"
    return Outcome(test, message, UNESTABLISHED)


def _eigenvalue_outcomes(found: Curvature, settings: Settings) -> Iterator[Outcome]:
    def without_round_off(bounds: Bounds) -> Bounds:
        """Every softmax model has zero eigenvalues, and their signs are noise."""
        return Bounds(*(x if abs(x) >= found.zero_tolerance else 0.0 for x in bounds))

    if settings.max_eigenvalue is not None:
        largest = without_round_off(found.largest)
        yield _limit_outcome("max-eigenvalue", "largest eigenvalue", largest, settings.max_eigenvalue)
    if settings.min_eigenvalue is not None:
        smallest = without_round_off(found.smallest)
        yield _limit_outcome("min-eigenvalue", "smallest eigenvalue", smallest, settings.min_eigenvalue)
    if settings.max_condition is not None and found.condition is not None:
        yield _limit_outcome("max-condition", "condition number", found.condition, settings.max_condition)
    elif settings.max_condition is not None:
        yield Outcome(
            "max-condition", "every eigenvalue is zero, so there is no condition number", UNESTABLISHED
        )
