"""What the report of `posterior` says of the Laplace approximation."""

from collections.abc import Iterator
from typing import Any

from hesscli.analysis.laplace import Gaussian, Laplace
from hesscli.api.posterior import PosteriorResult
from hesscli.report.document import Fact, Facts, Note, Part, Section, Table, named
from hesscli.report.formats import pick
from hesscli.report.opening import penalty_names
from hesscli.spelling import flag
from hesscli.text import counted, number

_ALPHA_SOURCES = {
    "given": "given",
    "evidence": "from the evidence",
    "stationary": "that which makes these weights a minimum; the evidence has no peak",
    "validation": "tuned on the held-out rows",
}
_MATRICES = {
    "hessian": "the exact Hessian",
    "dense": "the Gauss-Newton matrix",
    "gram": "the Gauss-Newton matrix, through its Gram matrix,",
    "kronecker": "Kronecker factors of the Gauss-Newton matrix",
}


def laplace_keys(laplace: Laplace) -> dict[str, Any]:
    return {
        **_gaussian_keys(None if laplace.undefined else laplace.gaussian),
        **pick(laplace, "undefined notes"),
        "negative_eigenvalues": laplace.negative,
        "smallest_eigenvalue": laplace.eigenvalues[0],
        "largest_eigenvalue": laplace.eigenvalues[-1],
        "unnormalised_losses": laplace.likelihood.unnormalised,
        "gauss_newton": laplace.gauss_newton and _gaussian_keys(laplace.gauss_newton),
    }


def _gaussian_keys(gaussian: Gaussian | None) -> dict[str, Any]:
    names = "matrix alpha alpha_source beta log_evidence effective_weights gradient_norm newton_gain variance"
    if gaussian is None:
        return dict.fromkeys([*names.split(), "layers"])
    layers = [pick(layer, "name weights posterior_std effective_weights") for layer in gaussian.layers]
    return {**pick(gaussian, names), "layers": layers}


def laplace_section(result: PosteriorResult) -> Section:
    return Section("Laplace approximation", list(_parts(result)))


def _parts(result: PosteriorResult) -> Iterator[Part]:
    laplace = result.laplace
    if laplace is None:
        yield Note(f"Left out: {result.why_no_laplace}.", "warn")
        return
    facts = list(_curvature_facts(result, laplace))
    if laplace.undefined:
        yield Facts([*facts, ("Log evidence", Note(f"undefined: {laplace.undefined}", "warn"))])
        facts = []
    if laplace.gauss_newton:
        yield Note(f"With the {laplace.stand_in} in its place:")
    if gaussian := laplace.gaussian:
        yield Facts([*facts, *_gaussian_facts(result, laplace, gaussian)])
        rows = [
            (name, f"{size:,}", number(std, 3), f"{gamma:,.2f}") for name, size, std, gamma in gaussian.layers
        ]
        within = " of one matrix" if gaussian.matrix == "kronecker" else ""
        caption = (
            f"The median marginal standard deviation, which allows for correlations between weights{within}."
        )
        yield Table(("Layer", "Weights", "Std", "Effective"), rows, caption)


def _curvature_facts(result: PosteriorResult, laplace: Laplace) -> Iterator[Fact]:
    plan = laplace.plan
    held = f" ({', '.join(plan.layers)}), with the others held" if plan.layers else ""
    is_planned = not result.structure_given and plan.structure != "full"
    yield (
        "Structure",
        plan.structure
        + held
        + (f", chosen for the model's size; see {flag('structure')}" if is_planned else ""),
    )
    error = "half the sum of squared errors" if laplace.likelihood.observations else "the summed loss"
    where = "fitted means" if result.means_moved else "saved weights"
    penalties = f", without the {left_out}" if (left_out := penalty_names(result.setting)) else ""
    yield from named(
        "Curvature", [f"{_MATRICES[plan.form]} of {error}, at the {where}{penalties}", *laplace.notes]
    )
    span = f"from {number(laplace.eigenvalues[0])} to {number(laplace.eigenvalues[-1])}"
    if laplace.negative:
        yield "Eigenvalues", Note(f"{span}; {laplace.negative:,} negative, none of them zeroed", "warn")
    else:
        yield "Eigenvalues", span if laplace.negative is None else f"{span}; none negative beyond round-off"


def _gaussian_facts(result: PosteriorResult, laplace: Laplace, gaussian: Gaussian) -> Iterator[Fact]:
    likelihood, given_beta = laplace.likelihood, result.settings.beta
    evidence = f"{gaussian.log_evidence:,.2f}{', up to a constant' if likelihood.unnormalised else ''}"
    if result.ensemble and not (laplace.validation or result.structure_given):
        evidence += f"; ensemble learning's is {result.ensemble.log_evidence:,.2f}, and the higher is used"
    yield (
        "Log evidence",
        evidence + (", which the tuning does not seek to raise" if laplace.validation else ""),
    )
    yield "Effective", f"{gaussian.effective_weights:,.2f} of {counted(len(laplace.eigenvalues), 'weight')}"
    yield "Alpha", f"{number(gaussian.alpha)}, {_ALPHA_SOURCES[gaussian.alpha_source]} (prior precision)"
    source = _ALPHA_SOURCES["validation" if laplace.validation else "evidence"]
    if likelihood.observations or given_beta:
        beta = f"{number(given_beta)}, given" if given_beta else f"{number(gaussian.beta)}, {source}"
        yield "Beta", beta + (f" (noise std {number(laplace.noise_std)})" if laplace.noise_std else "")
    elif likelihood.relative_precisions:
        stds = ", ".join(
            number(gaussian.predictive.noise[index] ** 0.5) for index in likelihood.relative_precisions
        )
        yield (
            "Noise std",
            f"{stds}, {source if laplace.validation else 'from the errors of each regression output'}",
        )
    for index, factors in gaussian.predictive.column_factors.items():
        if (factors != 1).any():
            least, most = (
                number((x * gaussian.predictive.noise[index]) ** 0.5) for x in (min(factors), max(factors))
            )
            yield "Columns", f"noise std from {least} to {most}; each one's error bars follow its own errors"
    if laplace.validation:
        for index in () if given_beta else likelihood.predicted_noise:
            yield (
                "Noise std",
                f"{number(gaussian.predictive.noise[index] ** 0.5)} times the network's own, {source}",
            )
    else:  # a tuned prior is not the one that the weights were trained under
        gradient = f"norm {number(gaussian.gradient_norm)} with the prior"
        least = "at least " if gaussian.matrix == "kronecker" else ""
        gain = f"a Newton step gains {least}{number(gaussian.newton_gain, 3)} nats"
        yield "Gradient", Note(f"{gradient}; {gain}", "plain" if gaussian.is_at_minimum else "warn")
