"""The Laplace approximation's part of the report."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hesscli.analysis.laplace import Gaussian, Laplace
from hesscli.api.posterior import PosteriorResult
from hesscli.network.layout import Layout
from hesscli.report.document import Cell, Facts, Note, Part, Section, Table
from hesscli.report.text import counted, number

_TITLE = "Laplace approximation"
_NUMBERS = (
    "alpha",
    "alpha_source",
    "beta",
    "log_evidence",
    "effective_weights",
    "gradient_norm",
    "newton_gain",
    "variance",
)
_ALPHA_SOURCES = {
    "given": "given",
    "evidence": "learned",
    "stationary": "that which makes these weights a minimum; the evidence has no peak",
}
_HARMLESS_GAIN = 1.0  # nats


class _LayerSummary(NamedTuple):
    name: str
    weights: int
    posterior_std: float  # the median
    effective_weights: float


def laplace_keys(laplace: Laplace, layout: Layout) -> dict[str, Any]:
    return {
        **_numbers(laplace.exact, layout),
        "undefined": laplace.undefined,
        "negative_eigenvalues": laplace.negative,
        "smallest_eigenvalue": laplace.eigenvalues[0],
        "largest_eigenvalue": laplace.eigenvalues[-1],
        "unnormalised_losses": laplace.likelihood.unnormalised,
        "gauss_newton": laplace.gauss_newton and _numbers(laplace.gauss_newton, layout),
    }


def laplace_section(result: PosteriorResult) -> Section:
    laplace = result.laplace
    if laplace is None:
        return Section(_TITLE, [Note(f"Left out: {result.why_no_laplace}.", "warn")])
    facts, gaussian = list(_hessian_facts(result, laplace)), laplace.gaussian
    parts: list[Part] = []
    if laplace.exact is None:
        parts, facts = (
            [Facts([*facts, ("Log evidence", Note(f"undefined: {laplace.undefined}", "warn"))])],
            [],
        )
    if laplace.gauss_newton:
        parts.append(Note("With the Gauss-Newton matrix, which has no negative curvature, in its place:"))
    if gaussian:
        facts += _gaussian_facts(result, laplace, gaussian)
        parts += [Facts(facts), _layer_table(gaussian, result.layout)]
    return Section(_TITLE, parts)


def laplace_cautions(laplace: Laplace) -> Iterator[str]:
    if laplace.exact is None:
        yield "Laplace's evidence is undefined" + (
            " for the exact Hessian, so its figures use the Gauss-Newton matrix."
            if laplace.gauss_newton
            else f": {laplace.undefined}."
        )
    if laplace.gaussian and laplace.gaussian.newton_gain > _HARMLESS_GAIN:
        gain = number(laplace.gaussian.newton_gain, 3)
        yield f"Laplace assumes a minimum, and these weights are about {gain} nats above one."
    if names := " and ".join(laplace.likelihood.unnormalised):
        yield f"The loss {names} is not a normalised likelihood; --loss mse assumes Gaussian noise instead."


def _numbers(gaussian: Gaussian | None, layout: Layout) -> dict[str, Any]:
    numbers = {name: gaussian and getattr(gaussian, name) for name in _NUMBERS}
    return {**numbers, "layers": gaussian and _layers(gaussian, layout)}


def _layers(gaussian: Gaussian, layout: Layout) -> list[_LayerSummary]:
    """A weight's share of gamma is 1 - alpha (A^-1)_ii: how far the data narrowed its prior."""
    variances = {name: gaussian.variance[span] for name, span in layout.layer_spans().items()}
    return [
        _LayerSummary(name, len(v), float(np.median(np.sqrt(v))), float(np.sum(1 - gaussian.alpha * v)))
        for name, v in variances.items()
    ]


def _layer_table(gaussian: Gaussian, layout: Layout) -> Table:
    rows = [
        (name, f"{weights:,}", number(std, 3), f"{effective:,.2f}")
        for name, weights, std, effective in _layers(gaussian, layout)
    ]
    caption = "The median marginal standard deviation, which allows for correlations between weights."
    return Table(("Layer", "Weights", "Std", "Effective"), rows, caption)


def _hessian_facts(result: PosteriorResult, laplace: Laplace) -> Iterator[tuple[str, Cell]]:
    is_squared = laplace.likelihood.observations > 0
    error = "half the sum of squared errors" if is_squared else "the summed loss"
    where = "fitted means" if result.settings.fit and result.ensemble else "saved weights"
    yield "Hessian", f"of {error}, at the {where}" + ", without the penalties" * result.setting.penalties
    span = f"from {number(laplace.eigenvalues[0])} to {number(laplace.eigenvalues[-1])}"
    if laplace.negative:
        yield "Eigenvalues", Note(f"{span}; {laplace.negative:,} negative, none of them zeroed", "warn")
    else:
        yield "Eigenvalues", f"{span}; none negative beyond round-off"


def _gaussian_facts(
    result: PosteriorResult, laplace: Laplace, gaussian: Gaussian
) -> Iterator[tuple[str, Cell]]:
    settings, likelihood = result.settings, laplace.likelihood
    constant = ", up to a constant" * bool(likelihood.unnormalised)
    yield "Log evidence", f"{gaussian.log_evidence:,.2f}{constant}"
    yield "Effective", f"{gaussian.effective_weights:,.2f} of {counted(len(laplace.eigenvalues), 'weight')}"
    yield "Alpha", f"{number(gaussian.alpha)}, {_ALPHA_SOURCES[gaussian.alpha_source]}"
    if likelihood.observations or settings.beta:
        beta = f"{number(settings.beta or gaussian.beta)}, {'learned' if settings.beta is None else 'given'}"
        yield "Beta", beta + (f" (noise std {number(laplace.noise_std)})" if laplace.noise_std else "")
    elif likelihood.relative_precisions:
        stds = ", ".join(number(precision**-0.5) for precision in likelihood.relative_precisions.values())
        yield "Noise std", f"{stds}, from the errors of each regression output"
    gradient = f"norm {number(gaussian.gradient_norm)} with the prior"
    gain = f"a Newton step gains {number(gaussian.newton_gain, 3)} nats"
    yield (
        "Gradient",
        Note(f"{gradient}; {gain}", "warn" if gaussian.newton_gain > _HARMLESS_GAIN else "plain"),
    )
