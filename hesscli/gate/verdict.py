"""All that `check` does to one model, in order, down to the limits that the user set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from hesscli.analysis import planner
from hesscli.analysis.curvature import Curvature, Ends
from hesscli.analysis.spectrum import Wanted, spectrum_of
from hesscli.arrays import Shape, short_repr
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Hessian
from hesscli.engine.ties import untied_size
from hesscli.errors import LimitError
from hesscli.gate import methods
from hesscli.gate.blocks import CONFIRMED, Block, BlockResults, Discrepancy, Entry, Outcome
from hesscli.gate.plan import MATRICES_HELD, Plan, Relower, plan_check, plan_matrix
from hesscli.gate.probes import MatrixUnderTest, Probes, probe
from hesscli.gate.settings import METHODS, Settings
from hesscli.gate.supplied import Comparison, compare
from hesscli.gate.trial import DIRECTIONS, TRIALS
from hesscli.linalg.eigenpairs import Bounds
from hesscli.loaders.matrices import Order, Supplied
from hesscli.network.layout import Layout
from hesscli.spelling import flag, option


class MatrixCoverage(NamedTuple):
    """What the probed matrix was formed on, and what came of it."""

    rows: int
    layers: tuple[str, ...] | None  # None: all
    cropped_to: tuple[Shape, ...] | None
    confirmed: int  # blocks


@short_repr
@dataclass(frozen=True)
class Findings:
    layout: Layout
    plan: Plan
    cropped_to: tuple[Shape, ...] | None  # the inputs' shapes, if whole rows cost too much to difference
    matrix: MatrixCoverage | None  # None if only products were tested
    outcomes: tuple[Outcome, ...]  # the user's own matrix and gradient come first
    blocks: BlockResults  # of the supplied matrix or function, or else of the exact Hessian
    discrepancies: tuple[Discrepancy, ...]
    comparisons: tuple[Comparison, ...]
    asymmetries: tuple[Discrepancy, ...]
    runs: tuple[methods.MethodRun, ...]  # none if differences only served to verify the exact matrix
    sweep: methods.SweepTable | None
    curvature: Curvature | None
    crossings: int
    seconds: dict[str, float]  # of the exact matrix or products, and all that each method did

    @property
    def forms_exact(self) -> bool:
        """Whether the matrix of all the layers was formed and probed, on however few rows."""
        return self.matrix is not None and self.matrix.layers is None

    @property
    def samples_entries(self) -> bool:
        """Whether some discrepancy is the largest of only a sample."""
        return not all(run.whole for run in self.runs)

    @property
    def failure(self) -> Outcome | None:
        """The one to name: the first, unless our own matrix is at fault and so no standard for the user's."""
        failures = [outcome for outcome in self.outcomes if not outcome.passed]
        # Gradient differences come last, and have the most digits.
        of_methods = [outcome for outcome in reversed(failures) if outcome.test in METHODS]
        if of_methods and (of_methods[0].cause == "fault" or failures[0].test in METHODS):
            return of_methods[0]
        return failures[0] if failures else None

    @property
    def worst_entry(self) -> Entry:
        worst = max(self.discrepancies, key=lambda discrepancy: discrepancy.absolute)
        return (self.failure and self.failure.entry) or worst.entry

    @property
    def worst_block(self) -> Block:
        row, column = (self.layout.tensors.index(self.layout.tensor_at(at)) for at in self.worst_entry)
        return (self.failure and self.failure.block) or (row, column)


def require_room(objective: Objective, keyword: str, is_function: bool = False) -> None:
    """Refuse the option if the matrices that it holds, or a function's products, do not fit in memory."""
    layout, side = objective.network.layout, untied_size(objective.shard)
    values = MATRICES_HELD * (DIRECTIONS * len(layout.tensors) * layout.size if is_function else side**2)
    if not planner.fits_in_memory(values):
        held = f"{8 * values / 1e9:,.1f} GB of {'products' if is_function else 'matrices'}"
        raise LimitError(
            f"{option(keyword)} holds {held} over {layout.size:,} weights, which do not fit;"
            f" leave it out, or choose some {option('layers')}"
        )


@np.errstate(all="ignore")
def judge(
    objective: Objective,
    evaluation: Evaluation | None,
    settings: Settings,
    supplied: Sequence[Supplied] = (),
    orders: Sequence[Order] = (),
    relower: Relower = None,
) -> Findings:
    """Return all that is found of one model. Only limits on the curvature need the `evaluation`.

    `orders` are those in which the supplied numbers may lie, the one that the user named first.
    """
    if settings.full:
        require_room(objective, "full")
    kinds = {each.kind for each in supplied}
    sample, plan = plan_check(objective, settings, kinds, relower)
    probes = _probed(sample, plan)
    matrix = _coverage(probes, objective) if plan.forms_matrix else None
    # Beside the user's own numbers, differences only verify ours, unless their own figures are asked for.
    compared = methods.ComparedMethods()
    if not supplied or settings.eps is not None or settings.full or settings.sweep:
        compared = methods.compare_methods(probes)
        probes = methods.with_worst_columns(probes, compared)
    located = compared
    if matrix is None and "function" not in kinds and (part := plan_matrix(sample, settings, relower)):
        of_part = _probed(*part)
        probes, matrix = probes.with_faults_of(of_part), _coverage(of_part, objective)
        if of_part.results().is_wrong:  # entries were compared with products, which do not show where
            located = methods.ComparedMethods()

    ours, hessian = probes.results(), Hessian(objective) if plan.is_sample else probes.operator
    comparisons = [compare(TRIALS[each.kind](each, hessian, orders, settings), ours) for each in supplied]
    discrepancies = (*(comparison.discrepancy for comparison in comparisons), *compared.discrepancies)
    outcomes = [comparison.outcome for comparison in comparisons]
    in_matrix = matrix.confirmed if matrix else 0
    outcomes += [methods.method_outcome(method, probes, located, in_matrix) for method in settings.methods]
    runs, largest = compared.runs, max(each.absolute for each in discrepancies)
    outcomes += _limit("max_discrepancy", "largest discrepancy", Bounds(largest, largest), settings)
    limits, curvature = _curvature_limits(objective, evaluation, settings) if evaluation else ([], None)
    return Findings(
        layout=objective.network.layout,
        plan=plan,
        cropped_to=_cropped_to(sample, objective),
        matrix=matrix,
        outcomes=(*outcomes, *limits),
        blocks=next((each.blocks for each in comparisons if each.kind != "gradient"), ours),
        discrepancies=discrepancies,
        comparisons=tuple(comparisons),
        asymmetries=tuple(filter(None, [*(each.asymmetry for each in comparisons), compared.asymmetry])),
        runs=runs,
        sweep=compared.sweep,
        curvature=curvature,
        crossings=probes.crossings(),
        seconds=probes.seconds | {run.method: probes.seconds[run.method] + run.seconds for run in runs},
    )


def _probed(sample: Objective, plan: Plan) -> Probes:
    """Return the probes of the matrix if the plan forms it, and otherwise of the products."""
    if not plan.forms_matrix:
        return probe(Hessian(sample), plan)
    start, formed_on = perf_counter(), sample
    if plan.is_sample:  # take the paths that only more data would: two chunks, and dead units taken out
        compute = replace(sample.compute, chunk_rows=-(-len(sample.data) // 2), always_prune=True)
        formed_on = replace(sample, compute=compute)
    matrix = exact_hessian(formed_on)
    forming = perf_counter() - start
    probes = probe(MatrixUnderTest(Hessian(sample), matrix), plan)
    return replace(probes, seconds=probes.seconds | {"exact": probes.seconds["exact"] + forming})


def _coverage(probes: Probes, whole: Objective) -> MatrixCoverage:
    sample, confirmed = probes.operator.objective, probes.results().count(CONFIRMED)
    layers = None if sample.size == whole.size else tuple(sample.network.layout.layer_spans())
    return MatrixCoverage(len(sample.data), layers, _cropped_to(sample, whole), confirmed)


def _cropped_to(part: Objective, whole: Objective) -> tuple[Shape, ...] | None:
    shapes, whole_shapes = (tuple(x.shape for x in each.network.inputs) for each in (part, whole))
    return None if shapes == whole_shapes else shapes


def _curvature_limits(
    objective: Objective, evaluation: Evaluation, settings: Settings
) -> tuple[list[Outcome], Curvature | None]:
    """Return the outcomes of the limits on eigenvalues and on the gradient, and the curvature behind them."""
    norm = Bounds(evaluation.gradient_norm, evaluation.gradient_norm)
    of_gradient = _limit("max_gradient_norm", "gradient's norm", norm, settings)
    if not settings.limits_eigenvalues:
        return of_gradient, None
    # Every eigenvalue is paid for only if a condition number needs them all, or the ends left a limit open.
    for need_all in (True,) if settings.max_condition is not None else (False, True):
        ends = Ends(vectors=False, all_within=3 * planner.MAX_FLOPS if need_all else 0, seed=settings.seed)
        found = spectrum_of(Hessian(objective), evaluation, Wanted(ends, layers=False)).curvature
        # Every softmax model has zero eigenvalues, and their signs are noise.
        highest, lowest = (
            Bounds(*(x if abs(x) >= found.zero_tolerance else 0.0 for x in end))
            for end in (found.largest, found.smallest)
        )
        outcomes = _limit("max_eigenvalue", "largest eigenvalue", highest, settings)
        outcomes += _limit("min_eigenvalue", "smallest eigenvalue", lowest, settings)
        outcomes += _limit("max_condition", "condition number", found.condition, settings)
        if all(outcome.cause != "unestablished" for outcome in outcomes):
            break
    return outcomes + of_gradient, found


def _limit(keyword: str, quantity: str, found: Bounds | None, settings: Settings) -> list[Outcome]:
    """Return the outcome of a limit, if it is set. One that cannot be established never passes."""
    if (limit := getattr(settings, keyword)) is None:
        return []
    test, named = keyword.replace("_", "-"), f"{flag(keyword)} {limit:g}"
    if found is None:
        return [Outcome(test, f"every eigenvalue is zero, so there is no {quantity}", "unestablished")]
    if (value := f"{found.low:.6g}") != f"{found.high:.6g}":
        value = f"between {found.low:.6g} and {found.high:.6g}"
    bounds, most = (found, limit) if keyword.startswith("max") else (-found, -limit)
    if bounds.high <= most:
        return [Outcome(test, f"the {quantity} is {value}, within {named}")]
    if bounds.low > most:
        return [Outcome(test, f"the {quantity} is {value}, beyond {named}", "limit")]
    message = f"the {quantity} is {value}, so {named} could not be established; try fewer {flag('layers')}"
    return [Outcome(test, message, "unestablished")]
