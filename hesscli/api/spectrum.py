"""Extreme eigenvalues, trace and density at any size, for one model or for checkpoints of its training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from hesscli.analysis.curvature import BOTTOM, TOP, Curvature, Ends
from hesscli.analysis.spectrum import Spectrum, Wanted, spectrum_of
from hesscli.api.array_file import savable, save_arrays
from hesscli.api.load import LoadOptions, ModelSource, Problem, as_problem
from hesscli.api.load_options import choice, whole_number
from hesscli.api.outputs import Destination
from hesscli.api.setting import Setting
from hesscli.arrays import Array
from hesscli.engine.cluster import connected
from hesscli.engine.evaluation import evaluate
from hesscli.engine.objective import Cluster
from hesscli.engine.operators import MATRICES, CurvatureOperator
from hesscli.errors import InputError


class Checkpoint(NamedTuple):
    setting: Setting
    top: Array
    bottom: Array
    curvature: Curvature


@dataclass(frozen=True, eq=False)
class SpectrumResult(Spectrum):
    """The whole spectrum of the last model, and a row for every one."""

    setting: Setting
    matrix: str
    checkpoints: tuple[Checkpoint, ...]

    @property
    def converged(self) -> bool:
        return all(checkpoint.curvature.converged for checkpoint in self.checkpoints)


def spectrum(
    model: ModelSource | Sequence[ModelSource],
    *,
    top: int | None = None,
    bottom: int | None = None,
    matrix: str = "hessian",
    density: bool = False,
    figures: bool = False,
    route: Literal["matrix", "products"] | None = None,
    products: int | None = None,
    probes: int | None = None,
    save: str | Path | None = None,
    force: bool = False,
    scheduler: str | None = None,
    **options: Unpack[LoadOptions],
) -> SpectrumResult:
    """Find the `top` largest and `bottom` smallest eigenvalues, the trace, and each layer's part in them.

    With neither count, five and one are found. `figures` adds what a page draws: the loss along the top
    eigenvector, and the density unless it would take long.
    """
    *earlier, last = _models(model)
    if earlier and save is not None:
        raise InputError("--save keeps the eigenvectors of one model, and several were given")
    kind = MATRICES[choice({"matrix": matrix}, "matrix", *MATRICES)]
    if top is None and bottom is None:
        top, bottom = TOP, BOTTOM if kind.is_hessian else 0
    ends = Ends(
        top=0 if top is None else whole_number(top, "top", 0),
        bottom=0 if bottom is None else whole_number(bottom, "bottom", 0),
        route=choice({"route": route}, "route", "matrix", "products"),
        max_products=None if products is None else whole_number(products, "products", 1),
    )
    probes = None if probes is None else whole_number(probes, "probes", 4)
    wanted = Wanted(ends, density=bool(density), figures=bool(figures), probes=probes)
    problem = as_problem(last, options)
    vectors = sum(min(count, problem.layout.size) for count in (ends.top, ends.bottom))
    output = savable(
        save, "spectrum", "the eigenvectors", (vectors + 2) * problem.layout.size, problem.files, force
    )
    brief = wanted._replace(layers=False, density=False, figures=False)
    with connected(scheduler) as cluster:
        rows = [_row(*_analysed(as_problem(source, options), kind, brief, cluster)) for source in earlier]
        setting, found = _analysed(problem, kind, wanted, cluster)
    if output is not None:
        _save(output, found, setting, matrix)
    fields: dict[str, Any] = {**vars(found), "timings": {"load": problem.load_seconds, **found.timings}}
    return SpectrumResult(**fields, setting=setting, matrix=matrix, checkpoints=(*rows, _row(setting, found)))


def _models(model: ModelSource | Sequence[ModelSource]) -> Sequence[ModelSource]:
    if isinstance(model, str) or not isinstance(model, Sequence):
        return [model]
    if not model:
        raise InputError("no model was given")
    return model


def _analysed(
    problem: Problem, kind: type[CurvatureOperator], wanted: Wanted, cluster: Cluster | None
) -> tuple[Setting, Spectrum]:
    objective = replace(problem.objective(), cluster=cluster)
    evaluation = evaluate(objective)
    wanted = wanted._replace(ends=wanted.ends._replace(seed=problem.seed))
    return problem.setting(evaluation), spectrum_of(kind(objective), evaluation, wanted)


def _row(setting: Setting, found: Spectrum) -> Checkpoint:
    return Checkpoint(setting, found.top.values, found.bottom.values, found.curvature)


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
