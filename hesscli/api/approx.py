"""The diagonal, outer-product and inverse approximations with their errors, and saliencies for pruning."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from hesscli.analysis.approximations import Approximations, approximations_of
from hesscli.analysis.divergence import require_not_diverged
from hesscli.api.array_file import savable, save_arrays
from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.load_options import whole_number
from hesscli.api.outputs import Destination
from hesscli.api.precision import precision
from hesscli.api.setting import Setting
from hesscli.engine.cluster import connected
from hesscli.engine.evaluation import evaluate
from hesscli.network.layout import Layout


@dataclass(frozen=True, eq=False)
class ApproxResult(Approximations):
    setting: Setting
    layout: Layout


def approx(
    model: ModelSource,
    *,
    alpha: float | None = None,
    prune: int = 5,
    save: str | Path | None = None,
    force: bool = False,
    scheduler: str | None = None,
    **options: Unpack[LoadOptions],
) -> ApproxResult:
    """Measure each approximation against the exact Hessian, and try removing the `prune` cheapest weights.

    The inverse is that of the outer product plus `alpha` times the squares of the result's `scales`.
    """
    alpha, prune = precision(alpha, "alpha"), whole_number(prune, "prune", 0)
    problem = as_problem(model, options)
    output = savable(
        save, "approx", "the diagonal approximation", 4 * problem.layout.size, problem.files, force
    )
    objective = problem.objective()
    with connected(scheduler) as cluster:
        objective = replace(objective, cluster=cluster)
        evaluation = evaluate(objective)
        require_not_diverged(objective.network.weights, problem.layout, evaluation)
        found = approximations_of(objective, evaluation, alpha, prune, problem.seed)
    setting = problem.setting(evaluation)
    if output is not None:
        _save(output, found, setting)
    fields: dict[str, Any] = {**vars(found), "timings": {"load": problem.load_seconds, **found.timings}}
    return ApproxResult(**fields, setting=setting, layout=problem.layout)


def _save(output: Destination, found: Approximations, setting: Setting) -> None:
    arrays = {
        "diagonal_approximation": found.diagonal,
        "diagonal": found.exact_diagonal,
        "diagonal_exact": found.known,
        "brain_damage": found.damage.saliencies,
        "scales": found.scales,
    }
    attributes = {}
    if (matrices := found.matrices) and found.surgeon:
        arrays |= {"outer_product": matrices.outer_product, "inverse": matrices.inverse}
        arrays["brain_surgeon"], attributes["alpha"] = found.surgeon.saliencies, matrices.alpha
    save_arrays(output, arrays, setting, **attributes)
