"""Extreme eigenvalues, trace, layers and density of an operator, at any size."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.blocks import BlockNorms, block_norms
from hesscli.analysis.curvature import Curvature, Ends, solve, verdict_on
from hesscli.analysis.layers import Layers, by_layer
from hesscli.analysis.traces import Diagonal, diagonal_of
from hesscli.arrays import Array, short_repr
from hesscli.engine.evaluation import Evaluation, loss_at
from hesscli.engine.objective import Objective
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.linalg.eigenpairs import Eigenpairs, Extremes
from hesscli.linalg.stochastic import Density, estimate_density
from hesscli.progress import Stopwatch

_DENSITY_STEPS = 60  # Gauss quadrature then matches the first 119 moments of a probe's spectrum
_LONE_TRACE_PROBES = 48  # where no eigenvalue is sought, if they take no more than a few seconds
_PROFILE_POINTS = 21  # odd, so that the saved weights are among them


class Wanted(NamedTuple):
    ends: Ends = Ends()
    trace: bool = True
    layers: bool = True  # only with the trace
    blocks: bool = False
    solve_layers: bool = False  # find every eigenvalue of each one's block, whatever that costs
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
    diagonal: Diagonal | None  # None, and no layers, if the eigenvalues alone were wanted
    layers: Layers
    blocks: BlockNorms | None
    density: Density | None
    profile: Profile | None
    route: Literal["matrix", "products"]
    precision: Literal["float32", "float64"]  # of the products that found the eigenvalues
    products: int  # taken by the search for eigenvalues
    float32_products: int  # among them
    timings: dict[str, float]


def spectrum_of(operator: CurvatureOperator, evaluation: Evaluation, wanted: Wanted) -> Spectrum:
    """Return the eigenvalues with their verdict, then what else is `wanted`, for no more than they cost."""
    watch, ends, layers = Stopwatch(), wanted.ends, Layers()
    diagonal = blocks = density = None
    models_loss = operator.models_loss
    with watch("eigenvalues"):
        extremes, operator, cost, single = solve(operator, ends)
    # Estimates have few digits, so they too take float32 products, on the passes that the search has kept.
    probed, flops = single or operator, planner.lesser_flops(cost.flops)
    precision: Literal["float32", "float64"] = "float64" if single is None else "float32"
    if not (ends.top or ends.bottom):  # then the trace is the answer
        alone = min(_LONE_TRACE_PROBES * operator.product_cost, planner.MAX_FLOPS / 10)
        flops = flops._replace(trace=max(flops.trace, alone))
    if wanted.trace:
        with watch("trace"):
            diagonal = diagonal_of(operator, probed, extremes.low_rank, flops.trace, wanted.probes, ends.seed)
    if wanted.layers and diagonal:
        with watch("layers"):
            solving = planner.layer_flops(operator, extremes.eigenvalues is not None, flops)
            solving = np.inf if wanted.solve_layers else solving
            layers = by_layer(
                operator, probed, extremes, diagonal, solving, flops.layers if ends.top else None
            )
    if wanted.blocks:
        with watch("blocks"):
            blocks = block_norms(probed, flops.blocks, wanted.probes, ends.seed)
    if wanted.density or wanted.figures:
        with watch("density"):
            density = _density(probed, extremes, wanted)
    del probed, single  # and with them their passes, since the verdict may keep some in float64
    with watch("verdict"):
        verdict = verdict_on(operator, extremes, cost, evaluation, ends) if operator.is_hessian else None
    curvature = replace(Curvature.of(extremes, diagonal, verdict), models_loss=models_loss)
    has_profile = wanted.figures and ends.top and models_loss
    return Spectrum(
        top=extremes.top,
        bottom=extremes.bottom,
        curvature=curvature,
        diagonal=diagonal,
        layers=layers,
        blocks=blocks,
        density=density,
        profile=_profile(operator.objective, evaluation, extremes.top) if has_profile else None,
        route="matrix" if isinstance(operator, Formed) else "products",
        precision=precision,
        products=cost.products,
        float32_products=cost.float32_products,
        timings=watch.seconds,
    )


def _density(operator: CurvatureOperator, extremes: Extremes, wanted: Wanted) -> Density | None:
    size = operator.size
    if extremes.eigenvalues is not None:
        return Density(extremes.eigenvalues[None], np.full((1, size), 1 / size), exact=True)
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
