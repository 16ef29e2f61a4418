"""Extreme eigenvalues, trace and density at any size: from products, or the matrix if that is cheaper."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import effort
from hesscli.analysis.curvature import BOTTOM, TOP, Curvature, summary_of, verdict_on
from hesscli.analysis.layer_curvature import LayerCurvature, by_layer
from hesscli.analysis.stopwatch import Stopwatch
from hesscli.analysis.traces import Diagonal, diagonal_from_products
from hesscli.analysis.verdict import Verdict
from hesscli.arrays import Array
from hesscli.engine.evaluation import Evaluation
from hesscli.engine.exact import exact_hessian
from hesscli.engine.loss_value import loss_at
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.errors import LimitError
from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.eigenpairs import Eigenpairs, Extremes
from hesscli.linalg.extremes import basis_length
from hesscli.linalg.scaled_search import scaled_extremes
from hesscli.linalg.stochastic import Density, estimate_density

Route = Literal["matrix", "products"]

_DENSITY_STEPS = 60
_PROFILE_POINTS = 21


class Wanted(NamedTuple):
    top: int = TOP
    bottom: int = BOTTOM
    gauss_newton: bool = False
    layers: bool = True
    density: bool = False
    figures: bool = False  # the profile, and the density too unless it would take long
    route: Route | None = None  # None: the cheaper one
    products: int | None = None  # the most for the search; None: by the model's cost, as is the next
    probes: int | None = None
    seed: int = 0


class Profile(NamedTuple):
    """The loss along the top eigenvector."""

    steps: Array
    losses: Array
    parabola: Array  # loss + slope * step + eigenvalue * step^2 / 2


@dataclass(frozen=True, eq=False)
class Spectrum:
    top: Eigenpairs
    bottom: Eigenpairs
    curvature: Curvature
    diagonal: Diagonal
    layers: tuple[LayerCurvature, ...]
    density: Density | None
    profile: Profile | None
    route: Route
    products: int  # taken by the search for eigenvalues
    timings: dict[str, float]


def spectrum_of(objective: Objective, evaluation: Evaluation, wanted: Wanted | None = None) -> Spectrum:
    wanted = wanted or Wanted()
    wanted = wanted._replace(top=min(wanted.top, objective.size), bottom=min(wanted.bottom, objective.size))
    # On a copy of the objective, so that its forward passes can be dropped before each layer keeps its own.
    work = _Work(replace(objective), wanted)
    extremes = work.extremes()
    diagonal = work.diagonal(extremes)
    summary = summary_of(
        extremes, diagonal, None if wanted.gauss_newton else work.verdict(evaluation, extremes)
    )
    density = work.density(summary) if wanted.density or wanted.figures else None
    work.objective = objective
    layers: tuple[LayerCurvature, ...] = ()
    if wanted.layers:
        with work.watch("layers"):
            layers = by_layer(objective, extremes, diagonal, work.matrix, wanted.gauss_newton)
    return Spectrum(
        top=extremes.top,
        bottom=extremes.bottom,
        curvature=summary,
        diagonal=diagonal,
        layers=layers,
        density=density,
        profile=_profile(objective, evaluation, extremes.top) if wanted.figures and wanted.top else None,
        route="products" if work.matrix is None else "matrix",
        products=work.products,
        timings=work.watch.seconds,
    )


class _Work:
    """The stages that depend on the route."""

    def __init__(self, objective: Objective, wanted: Wanted) -> None:
        self.objective, self.wanted = objective, wanted
        self.scales = objective.scales
        self.matrix: Array | None = None
        self.products = 0
        self.watch = Stopwatch()

    def product(self, directions: Array) -> Array:
        return hessian_product(self.objective, directions, self.wanted.gauss_newton)

    def extremes(self) -> Extremes:
        """A search gives way to an affordable matrix once it has cost as much without converging."""
        objective, wanted = self.objective, self.wanted
        count = wanted.top + wanted.bottom
        cost = effort.decomposition_cost(objective, vectors=True)
        if wanted.route == "matrix" and cost == np.inf:
            raise LimitError(
                f"the matrix of {objective.size:,} weights does not fit in memory; drop --route matrix"
            )
        automatic = wanted.route is None and wanted.products is None
        fall_back = automatic and cost <= effort.PATIENT
        with self.watch("eigenvalues"):
            if wanted.route != "matrix" and not (fall_back and cost <= effort.search_cost(objective, count)):
                most = wanted.products or effort.search_budget(objective, count)
                found = self._search(
                    effort.affordable_products(objective, cost, 1, most) if fall_back else most
                )
                if found.converged or not fall_back:
                    return found
            self.matrix = exact_hessian(objective, wanted.gauss_newton)
            return dense_extremes(self.matrix, self.scales, wanted.top, wanted.bottom)

    def verdict(self, evaluation: Evaluation, extremes: Extremes) -> Verdict:
        objective, wanted = self.objective, self.wanted
        most = wanted.products
        if most is None and not wanted.bottom:  # the top alone was asked for, so the verdict may cost no more
            most = effort.affordable_products(objective, effort.SLIGHT, max(self.products, 2), 2000)
        may_form = wanted.route is None and wanted.products is None and bool(wanted.bottom)
        with self.watch("eigenvalues"):
            return verdict_on(objective, evaluation, extremes, self.matrix, most, may_form)

    def diagonal(self, extremes: Extremes) -> Diagonal:
        wanted = self.wanted
        with self.watch("trace"):
            if self.matrix is not None:
                return Diagonal.of_matrix(self.matrix)
            return diagonal_from_products(
                self.objective, extremes.leading, wanted.gauss_newton, wanted.probes, wanted.seed
            )

    def density(self, summary: Curvature) -> Density | None:
        size, wanted = self.objective.size, self.wanted
        if summary.complete:
            return Density(summary.eigenvalues[None], np.full((1, size), 1 / size), exact=True)
        share = effort.PATIENT / 4 / _DENSITY_STEPS
        probes = wanted.probes or effort.affordable_products(self.objective, share, least=4, most=10)
        if not wanted.density and probes * effort.product_cost(self.objective) > 2 * share:
            return None
        with self.watch("density"):
            return estimate_density(self.product, size, probes, _DENSITY_STEPS, wanted.seed)

    def _search(self, most_products: int) -> Extremes:
        size, wanted = self.objective.size, self.wanted
        count = wanted.top + wanted.bottom
        if not effort.fits_in_memory((basis_length(size, count) + 3 * count) * size):
            raise LimitError(
                f"{count:,} eigenvectors of {size:,} weights do not fit in memory; ask for fewer"
            )

        def counted(directions: Array) -> Array:
            self.products += directions.size // size
            return self.product(directions)

        found = scaled_extremes(counted, self.scales, wanted.top, wanted.bottom, most_products, wanted.seed)
        if not wanted.bottom or size > effort.affordable_products(
            self.objective, effort.SLIGHT, 0, most_products
        ):
            return found
        # A product for each weight costs next to nothing here, and makes the counts exact.
        whole = dense_extremes(counted(np.eye(size)), self.scales, wanted.top, wanted.bottom)
        return whole._replace(top=found.top, bottom=found.bottom) if found.converged else whole


def _profile(objective: Objective, evaluation: Evaluation, top: Eigenpairs) -> Profile:
    """Out to where the parabola has added as much again as the loss, within a range that the weights set."""
    weights, direction, bend = objective.network.weights, top.vectors[0], float(top.values[0])
    length = max(float(np.linalg.norm(weights)), 1.0)
    reach = np.clip(np.sqrt(2 * abs(evaluation.loss / bend)) if bend else length, 1e-6 * length, length)
    steps, losses = np.linspace(-reach, reach, _PROFILE_POINTS), []
    with progress.task("Loss along the sharpest direction", len(steps)) as advance:
        for step in steps:
            losses.append(loss_at(objective, weights + step * direction))
            advance(1)
    parabola = evaluation.loss + (evaluation.gradient @ direction) * steps + bend * steps**2 / 2
    return Profile(steps, np.array(losses), parabola)
