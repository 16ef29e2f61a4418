"""The Laplace approximation's part of the report."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hesscli.analysis.laplace import Gaussian, Laplace
from hesscli.api.posterior import PosteriorResult
from hesscli.report.document import Cell, Facts, Note, Part, Section
from hesscli.report.text import counted, number

_TITLE = "Laplace approximation"
_NUMBERS = ("alpha", "beta", "log_evidence", "effective_weights", "gradient_norm", "newton_gain")
_HARMLESS_GAIN = 1.0  # nats


def laplace_keys(laplace: Laplace) -> dict[str, Any]:
    return {
        **_numbers(laplace.exact),
        "undefined": laplace.undefined,
        "negative_eigenvalues": laplace.negative,
        "smallest_eigenvalue": laplace.eigenvalues[0],
        "largest_eigenvalue": laplace.eigenvalues[-1],
        "unnormalised_losses": laplace.likelihood.unnormalised,
        "gauss_newton": laplace.gauss_newton and _numbers(laplace.gauss_newton),
    }


def laplace_section(result: PosteriorResult) -> Section:
    laplace = result.laplace
    if laplace is None:
        return Section(_TITLE, [Note(f"Left out: {result.why_no_laplace}.", "warn")])
    facts = list(_hessian_facts(result, laplace))
    if laplace.exact:
        return Section(_TITLE, [Facts([*facts, *_gaussian_facts(result, laplace, laplace.exact)])])
    parts: list[Part] = [Facts([*facts, ("Log evidence", Note(f"undefined: {laplace.undefined}", "warn"))])]
    if laplace.gauss_newton:
        parts += [
            Note("With the Gauss-Newton matrix in place of the Hessian, which drops its negative curvature:"),
            Facts(list(_gaussian_facts(result, laplace, laplace.gauss_newton))),
        ]
    return Section(_TITLE, parts)


def laplace_cautions(laplace: Laplace) -> Iterator[str]:
    if laplace.exact is None:
        stand_in = " Its figures come from the Gauss-Newton matrix instead." * bool(laplace.gauss_newton)
        yield f"Laplace's evidence is undefined: {laplace.undefined}.{stand_in}"
    if laplace.gaussian and laplace.gaussian.newton_gain > _HARMLESS_GAIN:
        gain = number(laplace.gaussian.newton_gain, 3)
        yield f"Laplace assumes a minimum, and these weights are about {gain} nats above one."
    if names := " and ".join(laplace.likelihood.unnormalised):
        yield f"The loss {names} is not a normalised likelihood; --loss mse assumes Gaussian noise instead."


def _numbers(gaussian: Gaussian | None) -> dict[str, Any]:
    return {name: gaussian and getattr(gaussian, name) for name in _NUMBERS}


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
    yield "Alpha", f"{number(gaussian.alpha)}, {'learned' if settings.alpha is None else 'given'}"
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
    yield (
        "Weights' std",
        f"median {number(float(np.median(np.sqrt(gaussian.variance))), 3)}, correlations included",
    )
