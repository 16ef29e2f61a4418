"""The diagonal, outer-product and inverse approximations with their errors, and saliencies for pruning."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Unpack

from hesscli.analysis.approximations import Approximations, approximations_of
from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.outputs import Destination, savable, save_arrays
from hesscli.api.problem import Setting
from hesscli.api.result import Result
from hesscli.engine.cluster import connected
from hesscli.engine.evaluation import evaluate, require_not_diverged
from hesscli.keywords import Force, Scheduler, with_options
from hesscli.network.layout import Layout
from hesscli.options import PRECISION, Count, FilePath, Number, OutputFile


@dataclass(frozen=True, eq=False)
class ApproxResult(Approximations, Result, command="approx"):
    setting: Setting
    layout: Layout


@with_options
def approx(
    model: ModelSource,
    *,
    alpha: Annotated[
        float | None,
        Number(
            "Add A to the scaled diagonal before inverting.",
            "A",
            PRECISION,
            by_default="mean eigenvalue / 100",
        ),
    ] = None,
    prune: Annotated[int, Count("List the K cheapest weights to remove.", "K", least=0)] = 5,
    save: Annotated[
        FilePath,
        OutputFile(
            "Write the diagonal approximation to FILE.npy, or every approximation and saliency to FILE.h5.",
        ),
    ] = None,
    force: Force = False,
    scheduler: Scheduler = None,
    **options: Unpack[LoadOptions],
) -> ApproxResult:
    """Return each approximation with its error, and what removing the `prune` cheapest weights does.

    The inverse is that of the outer product plus `alpha` times the squares of the result's `scales`.
    """
    problem = as_problem(model, options)
    values = 4 * problem.layout.size  # the arrays of shape (W,)
    output = savable(save, "approx", "the diagonal approximation", values, problem.files, force)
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
