"""The exact Hessian, and what it says of the point that the weights are at."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Unpack

from hesscli.analysis import effort
from hesscli.analysis.blocks import BlockNorms, block_norms, estimated_block_norms
from hesscli.analysis.curvature import Curvature, from_matrix, from_products
from hesscli.analysis.gate.spot_check import SpotCheck, spot_check
from hesscli.analysis.layer_blocks import LayerBlock, layer_blocks
from hesscli.api.hessian_file import require_savable, save_hessian
from hesscli.api.load import LoadOptions, ModelSource, Problem, as_problem
from hesscli.api.load_options import as_path
from hesscli.api.setting import Setting
from hesscli.arrays import Array
from hesscli.engine.cluster import connected
from hesscli.engine.evaluation import evaluate
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.errors import LimitError
from hesscli.network.layout import Layout

_LONGEST_WAIT = 3 * effort.PATIENT
_PRODUCTS_INSTEAD = 1000  # about what the report takes without the matrix


@dataclass(frozen=True, eq=False)
class ExactResult:
    setting: Setting
    layout: Layout
    hessian: Array | None = field(repr=False)  # (W, W); None if the model is too large for it
    why_no_matrix: str | None
    gradient: Array = field(repr=False)
    curvature: Curvature
    blocks: BlockNorms
    layers: tuple[LayerBlock, ...]
    discrepancy: SpotCheck
    timings: dict[str, float]  # seconds
    saved: Path | None = None

    @property
    def eigenvalues(self) -> Array:
        """Ascending: all of them if `curvature.complete`, and otherwise both ends."""
        return self.curvature.eigenvalues


def exact(
    model: ModelSource,
    *,
    save: str | Path | None = None,
    all_eigenvalues: bool = False,
    scheduler: str | None = None,
    **options: Unpack[LoadOptions],
) -> ExactResult:
    """Compute the Hessian with its eigenvalues and blocks. A model too large for it is analysed by products.

    `save` writes the matrix to a `.npy` or `.h5` file. `all_eigenvalues` asks for them above 5,000 weights
    too, and for every layer's. `scheduler` is the address of a Dask cluster.
    """
    path = None if save is None else as_path(save, "--save")
    problem = as_problem(model, options)
    objective = problem.objective()
    obstacle = _obstacle(objective, insisted=path is not None or all_eigenvalues)
    if path is not None:
        if obstacle:
            raise LimitError(
                f"cannot save: {obstacle}; choose fewer weights with --layers, or leave out --save"
            )
        require_savable(path, objective.size, problem.files)
    with connected(scheduler) as cluster:
        objective = replace(objective, cluster=cluster)
        if obstacle:
            return _by_products(problem, objective, obstacle)
        return _by_matrix(problem, objective, all_eigenvalues, path)


def _obstacle(objective: Objective, insisted: bool) -> str | None:
    """Why the matrix is not to be formed."""
    matrix = f"the matrix of {objective.size:,} weights"
    if not effort.matrix_fits(objective.size):
        needed, memory = 8 * objective.size**2 / 1e9, effort.memory_bytes() / 1e9
        return f"{matrix} takes {needed:,.1f} GB, too much to work on in {memory:,.1f} GB of memory"
    patience = max(_LONGEST_WAIT, _PRODUCTS_INSTEAD * effort.product_cost(objective))
    if not insisted and effort.matrix_cost(objective) > patience:
        return f"{matrix} would take minutes or more to form (--save and --all-eigenvalues form it anyway)"
    return None


def _by_matrix(problem: Problem, objective: Objective, complete: bool, path: Path | None) -> ExactResult:
    timings, layout = {"load": problem.load_seconds}, problem.layout
    with _timed(timings, "hessian"):  # first, so that the forward pass is part of the time
        matrix = exact_hessian(objective)
    evaluation = evaluate(objective)
    setting = problem.setting(evaluation)
    with _timed(timings, "eigenvalues"):
        curvature = from_matrix(objective, evaluation, matrix, complete)
    with _timed(timings, "blocks"):
        norms, layers = block_norms(matrix, layout), layer_blocks(objective, matrix, complete)
    with _timed(timings, "differences"):
        discrepancy = spot_check(objective, matrix, problem.seed)
    if path is not None:
        with _timed(timings, "save"):
            save_hessian(path, matrix, objective.network, evaluation.gradient, curvature, setting)
    return ExactResult(
        setting,
        layout,
        matrix,
        None,
        evaluation.gradient,
        curvature,
        norms,
        layers,
        discrepancy,
        timings,
        path,
    )


def _by_products(problem: Problem, objective: Objective, obstacle: str) -> ExactResult:
    timings, evaluation = {"load": problem.load_seconds}, evaluate(objective)
    with _timed(timings, "eigenvalues"):
        curvature = from_products(objective, evaluation, problem.seed)
    with _timed(timings, "blocks"):
        norms, layers = estimated_block_norms(objective, problem.seed), ()
    with _timed(timings, "differences"):
        discrepancy = spot_check(objective, None, problem.seed)
    setting, layout = problem.setting(evaluation), problem.layout
    return ExactResult(
        setting, layout, None, obstacle, evaluation.gradient, curvature, norms, layers, discrepancy, timings
    )


@contextmanager
def _timed(timings: dict[str, float], name: str) -> Iterator[None]:
    start = perf_counter()
    yield
    timings[name] = perf_counter() - start
