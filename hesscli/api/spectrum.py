"""Extreme eigenvalues, trace and density at any size, for one model or for checkpoints of its training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Unpack

import numpy as np

from hesscli.analysis.curvature import BOTTOM, TOP, Curvature, Ends
from hesscli.analysis.spectrum import Spectrum, Wanted, spectrum_of
from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.outputs import Destination, savable, save_arrays
from hesscli.api.problem import Problem, Setting
from hesscli.api.result import Result
from hesscli.arrays import Array, short_repr
from hesscli.engine.cluster import Cluster, connected
from hesscli.engine.evaluation import evaluate
from hesscli.engine.operators import MATRICES, CurvatureOperator
from hesscli.errors import InputError
from hesscli.keywords import Force, Scheduler, with_options
from hesscli.options import Choice, Count, FilePath, OutputFile, Switch
from hesscli.spelling import option


@short_repr
class Checkpoint(NamedTuple):
    setting: Setting
    top: Array
    bottom: Array
    curvature: Curvature


@dataclass(frozen=True, eq=False)
class SpectrumResult(Spectrum, Result, command="spectrum"):
    """The whole spectrum of the last model, and a row for every one."""

    setting: Setting
    matrix: str
    checkpoints: tuple[Checkpoint, ...]

    @property
    def converged(self) -> bool:
        return all(checkpoint.curvature.converged for checkpoint in self.checkpoints)


@with_options
def spectrum(
    model: ModelSource | Sequence[ModelSource],
    *,
    top: Annotated[
        int | None, Count("Find the K largest eigenvalues.", "K", least=0, by_default=str(TOP))
    ] = None,
    bottom: Annotated[
        int | None,
        Count(
            "Find the K smallest. Either option alone leaves out the other end.",
            "K",
            least=0,
            by_default=str(BOTTOM),
        ),
    ] = None,
    matrix: Annotated[
        str, Choice("Which matrix; gauss-newton is the outer-product approximation.", among=MATRICES)
    ] = "hessian",
    density: Annotated[bool, Switch("Also estimate how all the eigenvalues are distributed.")] = False,
    figures: Annotated[bool, Switch("Also find what a page draws.")] = False,
    route: Annotated[
        Literal["products", "matrix"] | None,
        Choice("Use only products, or form the matrix.", by_default="the cheaper"),
    ] = None,
    products: Annotated[
        int | None, Count("Give up the search for eigenvalues after N products.", "N", by_default="by size")
    ] = None,
    probes: Annotated[
        int | None,
        Count("Random vectors for an estimated trace or density.", "N", least=4, by_default="by size"),
    ] = None,
    save: Annotated[
        FilePath,
        OutputFile("Write the eigenvectors to FILE.npy, or with their values and the diagonal to FILE.h5."),
    ] = None,
    force: Force = False,
    scheduler: Scheduler = None,
    **options: Unpack[LoadOptions],
) -> SpectrumResult:
    """Return the `top` largest and `bottom` smallest eigenvalues, the trace, and each layer's part.

    With neither count, five and one are found. `figures` adds what a page draws: the loss along the top
    eigenvector, and the density unless it would take long.
    """
    models = [model] if isinstance(model, str) or not isinstance(model, Sequence) else model
    if not models:
        raise InputError("no model was given")
    *earlier, last = models
    if earlier and save is not None:
        raise InputError(f"{option('save')} keeps the eigenvectors of one model, and several were given")
    kind = MATRICES[matrix]
    if top is None and bottom is None:
        top, bottom = TOP, BOTTOM if kind.is_hessian else 0
    ends = Ends(top=top or 0, bottom=bottom or 0, route=route, max_products=products)
    wanted = Wanted(ends, density=density, figures=figures, probes=probes)
    for source in earlier:  # read now to refuse a bad one early, and again later so that few are in memory
        as_problem(source, options)
    problem = as_problem(last, options)
    vectors = sum(min(count, problem.layout.size) for count in (ends.top, ends.bottom))
    values = (vectors + 2) * problem.layout.size
    output = savable(save, "spectrum", "the eigenvectors", values, problem.files, force)
    brief = wanted._replace(layers=False, density=False, figures=False)
    with connected(scheduler) as cluster:
        rows = [_analysed(as_problem(source, options), kind, brief, cluster)[0] for source in earlier]
        row, found = _analysed(problem, kind, wanted, cluster)
    if output is not None:
        _save(output, found, row.setting, matrix)
    fields: dict[str, Any] = {**vars(found), "timings": {"load": problem.load_seconds, **found.timings}}
    return SpectrumResult(**fields, setting=row.setting, matrix=matrix, checkpoints=(*rows, row))


def _analysed(
    problem: Problem, kind: type[CurvatureOperator], wanted: Wanted, cluster: Cluster | None
) -> tuple[Checkpoint, Spectrum]:
    objective = replace(problem.objective(), cluster=cluster)
    evaluation = evaluate(objective)
    wanted = wanted._replace(ends=wanted.ends._replace(seed=problem.seed))
    setting, found = problem.setting(evaluation), spectrum_of(kind(objective), evaluation, wanted)
    return Checkpoint(setting, found.top.values, found.bottom.values, found.curvature), found


def _save(output: Destination, found: Spectrum, setting: Setting, matrix: str) -> None:
    ends = (found.top, found.bottom)
    arrays = {
        "eigenvectors": np.concatenate([end.vectors for end in ends]),
        "eigenvalues": np.concatenate([end.values for end in ends]),
        "residuals": np.concatenate([end.residuals for end in ends]),
        "converged": np.concatenate([end.converged for end in ends]),
        "diagonal": found.diagonal.values,
        "diagonal_exact": found.diagonal.exact,
    }
    save_arrays(output, arrays, setting, matrix=matrix, top=len(found.top), bottom=len(found.bottom))
