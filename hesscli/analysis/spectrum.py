"""Extreme eigenvalues, trace, layers and density of an operator, at any size."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.curvature import Curvature, Ends, solve, verdict_on
from hesscli.analysis.layers import Layers, by_layer
from hesscli.analysis.traces import Diagonal, diagonal_of
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import Evaluation, loss_at
from hesscli.engine.objective import Objective
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.engine.optimised.replay import drop_kept
from hesscli.linalg.eigenpairs import Eigenpairs
from hesscli.linalg.stochastic import Density, estimate_density
from hesscli.progress import Stopwatch

_DENSITY_STEPS = 60  # Gauss quadrature then matches the first 119 moments of a probe's spectrum
_PROFILE_POINTS = 21  # odd, so that the saved weights are among them


class Wanted(NamedTuple):
    ends: Ends = Ends()
    layers: bool = True
    layer_flops: float = 0  # for solving whole blocks, if more than the planner's share
    density: bool = False
    figures: bool = False  # the profile, and the density too unless it would take long
    probes: int | None = None  # None: the planner's


@short_repr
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
    layers: Layers
    density: Density | None
    profile: Profile | None
    route: Literal["matrix", "products"]
    products: int  # taken by the search for eigenvalues
    timings: dict[str, float]


def spectrum_of(operator: CurvatureOperator, evaluation: Evaluation, wanted: Wanted) -> Spectrum:
    """Return the eigenvalues with their verdict, the diagonal, and whatever else is `wanted`."""
    watch, ends, layers, density = Stopwatch(), wanted.ends, Layers(), None
    with watch("eigenvalues"):
        extremes, operator, products = solution = solve(operator, ends)
    with watch("verdict"):
        verdict = verdict_on(solution, evaluation, ends) if operator.is_hessian else None
    with watch("trace"):
        diagonal = diagonal_of(operator, extremes.leading, wanted.probes, ends.seed)
    curvature = Curvature.of(extremes, diagonal, verdict)
    if wanted.density or wanted.figures:
        with watch("density"):
            density = _density(operator, curvature, wanted)
    drop_kept(operator.objective.shard)  # each layer's block keeps forward passes of its own
    if wanted.layers:
        with watch("layers"):
            flops = max(wanted.layer_flops, planner.layer_flops(operator, curvature.complete))
            layers = by_layer(operator, extremes, diagonal, flops if ends.top else None)
    has_profile = wanted.figures and ends.top
    return Spectrum(
        top=extremes.top,
        bottom=extremes.bottom,
        curvature=curvature,
        diagonal=diagonal,
        layers=layers,
        density=density,
        profile=_profile(operator.objective, evaluation, extremes.top) if has_profile else None,
        route="matrix" if isinstance(operator, Formed) else "products",
        products=products,
        timings=watch.seconds,
    )


def _density(operator: CurvatureOperator, curvature: Curvature, wanted: Wanted) -> Density | None:
    size = operator.size
    if curvature.complete:
        return Density(curvature.eigenvalues[None], np.full((1, size), 1 / size), exact=True)
    share = planner.MAX_FLOPS / 4 / _DENSITY_STEPS
    probes = wanted.probes or planner.affordable_products(operator, share, least=4, most=10)
    if not wanted.density and probes * operator.product_cost > 2 * share:
        return None
    return estimate_density(operator.matmat, size, probes, _DENSITY_STEPS, wanted.ends.seed)


def _profile(objective: Objective, evaluation: Evaluation, top: Eigenpairs) -> Profile:
    """Return it out to where the parabola has doubled the loss, within a range that the weights set."""
    weights, direction, value = objective.network.weights, top.vectors[0], float(top.values[0])
    length = max(float(np.linalg.norm(weights)), 1.0)
    reach = np.clip(np.sqrt(2 * abs(evaluation.loss / value)) if value else length, 1e-6 * length, length)
    steps, losses = np.linspace(-reach, reach, _PROFILE_POINTS), []
    with progress.task("Loss along the sharpest direction", len(steps)) as advance:
        for step in steps:
            losses.append(loss_at(objective, weights + step * direction))
            advance(1)
    parabola = evaluation.loss + (evaluation.gradient @ direction) * steps + value * steps**2 / 2
    return Profile(steps, np.array(losses), parabola)
