"""Extreme eigenvalues, trace and density at any size, for one model or for checkpoints of its training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Unpack

import numpy as np

from hesscli import progress
from hesscli.analysis.curvature import BOTTOM, TOP, Curvature, Ends
from hesscli.analysis.flatness import Flatness, Measure, compare_flatness
from hesscli.analysis.search import Precision
from hesscli.analysis.spectrum import Spectrum, Wanted, spectrum_of
from hesscli.api.load import LoadOptions, ModelSource, as_problem, several_models
from hesscli.api.outputs import Destination, savable, save_arrays
from hesscli.api.problem import Problem, Setting
from hesscli.api.result import Result
from hesscli.arrays import Array, short_repr
from hesscli.engine.cluster import Cluster, connected
from hesscli.engine.evaluation import evaluate
from hesscli.engine.gpu import Device
from hesscli.engine.operators import MATRICES, CurvatureOperator
from hesscli.errors import InputError
from hesscli.keywords import Force, OnDevice, Scheduler, with_options
from hesscli.options import Choice, Count, FilePath, OutputFile, Switch
from hesscli.spelling import option
from hesscli.text import number


@short_repr
class Checkpoint(NamedTuple):
    setting: Setting
    top: Array
    bottom: Array
    curvature: Curvature

    @property
    def summary(self) -> str:
        """Its row, as one line. A tilde marks an estimate."""
        curvature, figures = self.curvature, [f"loss {number(self.setting.loss)}"]
        for name, values in (("top", self.top), ("bottom", self.bottom)):
            mark = "" if curvature.converged else "~"
            figures += [f"{name} {mark}{number(value)}" for value in curvature.without_round_off(values[:1])]
        if curvature.trace is not None:
            figures.append(f"trace {'~' if curvature.trace_error else ''}{number(curvature.trace)}")
        return f"{self.setting.path}: {', '.join(figures)}"


@dataclass(frozen=True, eq=False)
class SpectrumResult(Spectrum, Result, command="spectrum"):
    """The whole spectrum of the last model, and a row for every one."""

    setting: Setting
    matrix: str
    checkpoints: tuple[Checkpoint, ...]

    @property
    def converged(self) -> bool:
        return all(checkpoint.curvature.converged for checkpoint in self.checkpoints)

    @property
    def flatness(self) -> Flatness | None:
        """Which model is the flattest; None for one model, or if neither top nor trace was sought."""
        sought: dict[Measure, bool] = {"top": bool(len(self.top)), "trace": self.diagonal is not None}
        measures = [measure for measure in sought if sought[measure]]
        if len(self.checkpoints) < 2 or not measures:
            return None
        problems = {
            (
                row.setting.samples,
                row.setting.weight_decay.rate,  # which adds itself to the trace once for every weight
                *((x.name.removeprefix("sparse_"), x.reduction, x.weight) for x in row.setting.losses),
            )
            for row in self.checkpoints
        }
        return compare_flatness(
            [row.curvature for row in self.checkpoints], measures if len(problems) == 1 else []
        )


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
        str,
        Choice(
            "The matrix. gauss-newton is the Hessian's outer-product part, kronecker the KFAC of that, and "
            "scale-free is diag|w| H diag|w|, for comparing models.",
            among=MATRICES,
        ),
    ] = "hessian",
    eigenvalues_only: Annotated[bool, Switch("Leave out the trace and the table by layer.")] = False,
    precision: Annotated[
        Precision,
        Choice(
            "The arithmetic of the search, whose values are always finished in float64. auto takes float32 "
            "for a large model, unless the eigenvectors are saved."
        ),
    ] = "auto",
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
    device: OnDevice = "cpu",
    scheduler: Scheduler = None,
    **options: Unpack[LoadOptions],
) -> SpectrumResult:
    """Return the `top` largest and `bottom` smallest eigenvalues, the trace, and each layer's part.

    With neither count, five and one are found. `figures` adds what a page draws: the loss along the top
    eigenvector, and the density unless it would take long.
    """
    *earlier, last = models = several_models(model)
    if earlier and save is not None:
        raise InputError(f"{option('save')} keeps the eigenvectors of one model, and several were given")
    if device != "cpu" and scheduler is not None:
        raise InputError(f"{option('device', device)} cannot be combined with {option('scheduler')}")
    kind = MATRICES[matrix]
    if top is None and bottom is None:
        top, bottom = TOP, BOTTOM if kind.is_hessian else 0
    if eigenvalues_only and not (top or bottom or density):
        raise InputError(
            f"{option('eigenvalues_only', True)} leaves nothing to find: no eigenvalue was asked for"
        )
    if precision == "auto" and save is not None:  # float32 gives a vector only half of its value's digits
        precision = "float64"
    ends = Ends(top=top or 0, bottom=bottom or 0, route=route, max_products=products, precision=precision)
    wanted = Wanted(ends, trace=not eigenvalues_only, density=density, figures=figures, probes=probes)
    problem = as_problem(last, options)  # first, since it may be a data file that lacks its option
    for source in earlier:  # read now to refuse a bad one early, and again later so that few are in memory
        as_problem(source, options)
    vectors = sum(min(count, problem.layout.size) for count in (ends.top, ends.bottom))
    values = (vectors + 2) * problem.layout.size
    output = savable(save, "spectrum", "the eigenvectors", values, problem.files, force)
    brief = wanted._replace(layers=False, density=False, figures=False)
    rows, show_row = [], progress.sweep(len(models))
    with connected(scheduler) as cluster:
        for source in earlier:
            rows.append(_analysed(as_problem(source, options), kind, brief, cluster, device)[0])
            show_row(rows[-1].summary)
        row, found = _analysed(problem, kind, wanted, cluster, device)
        show_row(row.summary)
    if output is not None:
        _save(output, found, row.setting, matrix)
    fields: dict[str, Any] = {**vars(found), "timings": {"load": problem.load_seconds, **found.timings}}
    return SpectrumResult(**fields, setting=row.setting, matrix=matrix, checkpoints=(*rows, row))


def _analysed(
    problem: Problem, kind: type[CurvatureOperator], wanted: Wanted, cluster: Cluster | None, device: Device
) -> tuple[Checkpoint, Spectrum]:
    objective = replace(problem.objective(), cluster=cluster).on(device)
    evaluation = evaluate(objective)
    wanted = wanted._replace(ends=wanted.ends._replace(seed=problem.seed))
    setting, operator = problem.setting(evaluation), kind(objective)
    setting, found = (
        replace(setting, notes=setting.notes + operator.notes),
        spectrum_of(operator, evaluation, wanted),
    )
    return Checkpoint(setting, found.top.values, found.bottom.values, found.curvature), found


def _save(output: Destination, found: Spectrum, setting: Setting, matrix: str) -> None:
    ends = (found.top, found.bottom)
    arrays = {
        "eigenvectors": np.concatenate([end.vectors for end in ends]),
        "eigenvalues": np.concatenate([end.values for end in ends]),
        "residuals": np.concatenate([end.residuals for end in ends]),
        "converged": np.concatenate([end.converged for end in ends]),
    }
    if found.diagonal is not None:
        arrays |= {"diagonal": found.diagonal.values, "diagonal_exact": found.diagonal.exact}
    save_arrays(output, arrays, setting, matrix=matrix, top=len(found.top), bottom=len(found.bottom))
