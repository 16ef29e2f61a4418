"""Error bars on weights and predictions: by Laplace's method, and by mean-field variational inference."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Unpack

import numpy as np

from hesscli.analysis.laplace import Laplace
from hesscli.analysis.laplace import laplace as laplace_approximation
from hesscli.analysis.likelihood import sample_weight_caution
from hesscli.analysis.structures import Structure, plan_laplace
from hesscli.analysis.validation import MIN_ROWS, Validation
from hesscli.api.error_bars import Predictions, Predictor
from hesscli.api.held_out import HeldOutSource, held_out_rows
from hesscli.api.load import LoadOptions, ModelSource, as_problem
from hesscli.api.outputs import Destination, destination
from hesscli.api.problem import Problem, Setting
from hesscli.api.result import Result
from hesscli.arrays import Array, Indices
from hesscli.engine.evaluation import evaluate, require_not_diverged
from hesscli.engine.objective import Objective
from hesscli.ensemble.rules import DEFAULT_RULE, RuleName
from hesscli.ensemble.stack import NotAStackError, regression_stack
from hesscli.ensemble.supervised import (
    SWEEPS,
    PosteriorSettings,
    WeightPosterior,
    affordable_sweeps,
    weight_posterior,
)
from hesscli.errors import InputError, LimitError
from hesscli.keywords import Force, with_options
from hesscli.loaders.data.options import Data
from hesscli.loaders.data.rows import listed
from hesscli.loaders.lowering import lower
from hesscli.loaders.native import write_native
from hesscli.network.layout import Layout
from hesscli.network.records import Dataset, Model
from hesscli.options import PRECISION, Choice, Count, FileOrValue, FilePath, Number, OutputFile, Switch
from hesscli.progress import Stopwatch
from hesscli.spelling import flag, option
from hesscli.text import Verdict, counted, number

# Times the largest spread on known rows. Unseen rows of the same kind often pass 1, and rarely this.
UNUSUAL = 1.5


@dataclass(frozen=True, eq=False)
class PosteriorResult(Result, command="posterior"):
    setting: Setting  # at the saved weights
    layout: Layout
    settings: PosteriorSettings
    saved_weights: Array
    loss_at_means: float  # the setting's loss again, after any fit
    ensemble: WeightPosterior | None
    why_no_ensemble: str | None
    laplace: Laplace | None  # at `mean`
    why_no_laplace: str | None
    structure_given: bool  # rather than chosen by the planner
    leading: Literal["laplace", "ensemble"]  # gives the noise, and the first of the error bars
    sample_weight_caution: str | None
    held_out: HeldOutSource | None
    own_rows: Predictions  # on some of the rows that were fitted
    new_rows: Predictions | None  # on those given as `predict`
    spread_ratios: Array | None  # of each new row to the known ones; None where those are no yardstick
    saved: Path | None
    timings: dict[str, float]

    @property
    def costs(self) -> Array:
        return np.empty(0) if self.ensemble is None else self.ensemble.run.costs

    @property
    def mean(self) -> Array:
        return self.saved_weights if self.ensemble is None else self.ensemble.mean

    @property
    def has_ensembles_variance(self) -> bool:
        """Whether `variance` is ensemble learning's: where that ran, unless an option asked for Laplace's."""
        is_asked_for = self.leading == "laplace" and (self.structure_given or self.validation)
        return self.ensemble is not None and not is_asked_for

    @property
    def variance(self) -> Array | None:
        """Each weight's: with the others held, from ensemble learning, or marginal, from Laplace's method."""
        source = (
            self.ensemble if self.has_ensembles_variance else self.laplace.gaussian if self.laplace else None
        )
        return source.variance if source else None

    @property
    def structure(self) -> Structure | None:
        return self.laplace.plan.structure if self.laplace else None

    @property
    def validation(self) -> Validation | None:
        return self.laplace.validation if self.laplace else None

    @property
    def noise_std(self) -> float | None:
        """The leading method's root mean square over the outputs; None without a squared error."""
        if self.ensemble and self.leading == "ensemble":
            return self.ensemble.run.noise_std
        return self.laplace.noise_std if self.laplace else None

    @property
    def means_moved(self) -> bool:
        return self.settings.fit and self.ensemble is not None

    @property
    def unusual_rows(self) -> Indices | None:
        """The new rows, counted from 0, whose spread is well beyond that of any known row."""
        return None if self.spread_ratios is None else np.flatnonzero(self.spread_ratios > UNUSUAL)

    @property
    def cautions(self) -> list[str]:
        """A sentence for each reason to distrust the result. Those that bear on the verdict come first."""
        aside = self.ensemble if self.leading == "laplace" else None
        others = aside.cautions() if aside else ()
        return [*self.verdict_cautions, *(f"Of ensemble learning alone: {text}" for text in others)]

    @property
    def verdict_cautions(self) -> list[str]:
        first = self.validation if self.leading == "laplace" else self.ensemble
        found = [text for one in (first, self.laplace) if one for text in one.cautions()]
        found += filter(None, [self.sample_weight_caution])
        if reason := self.why_no_laplace:
            return [f"These variances ignore correlations between weights, since {reason}.", *found]
        return found

    @property
    def verdict(self) -> Verdict:
        """Which new rows to distrust, if any; and then what there is to say of the posterior."""
        found, ratios, rows = self._on_posterior(), self.spread_ratios, self.unusual_rows
        if ratios is None or rows is None:
            return found
        if not len(rows):
            return found._replace(
                detail=f"{found.detail} No new row has an unusually wide error bar.".lstrip()
            )
        known = f"the largest on a sample of the {'fitted and held-out' if self.held_out else 'fitted'} rows"
        times = f"{number(ratios.max(), 2)} times {known}"
        if len(rows) == 1:
            headline = f"Distrust row {rows[0] + 1:,}"
            why = f"Its spread is {times}, as happens far from the data."
        else:
            headline = f"Distrust {len(rows):,} of the {len(ratios):,} new rows"
            names = listed([str(row + 1) for row in rows], 6)
            why = f"The spreads of rows {names} are up to {times}, as happens far from the data."
        return Verdict(headline, f"{why} {found.headline}. {found.detail}".rstrip(), "warn")

    def _on_posterior(self) -> Verdict:
        """Return how the error bars did on held-out rows, or else how far the data determine the weights."""
        if self.validation:
            headline, sentences = self.validation.finding()
        else:
            headline, *sentences = self._by_laplace() if self.leading == "laplace" else self._by_ensemble()
        if self.noise_std is not None:
            bars = next(bars for bars in self.own_rows.error_bars if bars.probabilities is None)
            own = np.sqrt(np.mean(bars.std**2 - bars.weight_std**2))
            units = (
                f" in scaled units, or {number(own, 3)} in those of {bars.output}" if bars.unscaled else ""
            )
            method = ", by ensemble learning" if self.leading == "ensemble" and self.laplace else ""
            sentences.append(f"The noise std is {number(self.noise_std, 3)}{units}{method}.")
        return Verdict(headline, " ".join(sentences), "warn" if self.verdict_cautions else "good")

    def _by_laplace(self) -> tuple[str, ...]:
        """Return a headline, and then the sentences that explain it."""
        laplace, ensemble = self.laplace, self.ensemble
        if laplace is None or laplace.gaussian is None:
            return "No posterior", f"Ensemble learning is left out: {self.why_no_ensemble}."
        count = (
            f"{laplace.gaussian.effective_weights:,.1f} effective weights among {laplace.eigenvalues.size:,}"
        )
        how = {"kronecker": ", with Kronecker factors", "last-layer": ", in the last layer alone"}
        method = f"Laplace's method{how.get(laplace.plan.structure, '')}"
        if laplace.is_overfitted:
            return "Undecided how wide the error bars should be", f"{count}, by {method}."
        if ensemble is None or laplace.plan.structure != "full":
            return count, f"By {method}."
        if ensemble.well_determined is None:
            return count, f"By {method}.", "Undecided how many are well determined."
        return count, f"By {method}, with {self._well_determined(ensemble.well_determined)}."

    def _by_ensemble(self) -> tuple[str, ...]:
        """Return a headline, and then any sentences that explain it."""
        ensemble, gaussian = self.ensemble, self.laplace.gaussian if self.laplace else None
        assert ensemble is not None
        count = ensemble.conditionally_determined.sum()
        held = f"With all the other weights fixed, {count:,} would be well determined."
        if ensemble.well_determined is None or gaussian is None:
            is_known = gaussian and self.structure == "full"
            why = "Ensemble learning did not converge." if is_known else "No marginal variance is known."
            return "Undecided how many weights are well determined", why, held
        well = self._well_determined(ensemble.well_determined)
        if ensemble.astray:
            return "Variances in doubt", f"The exact curvature shows {well}."
        if (ensemble.conditionally_determined & ~ensemble.well_determined).any():
            effective = f"{gaussian.effective_weights:,.1f}"
            return well, held, f"In all, the data constrain {effective} combinations of weights."
        return (well,)

    def _well_determined(self, mask: Array) -> str:
        return f"{mask.sum():,} of {counted(self.layout.size, 'weight')} well determined"


Moments = Annotated[
    RuleName,
    Choice(
        "How a mean and variance pass an activation: gauss-hermite, or for tanh the original taylor.", "RULE"
    ),
]
Sweeps = Annotated[int, Count("Stop after N sweeps at the latest.", "N")]


@with_options
def posterior(
    model: ModelSource,
    *,
    predict: Annotated[Data | None, FileOrValue("Predict these new rows, with error bars.")] = None,
    validate: Annotated[
        Data | None,
        FileOrValue("Tune the prior and the noise on these held-out rows, and check the error bars."),
    ] = None,
    structure: Annotated[
        Structure | None,
        Choice(
            "Laplace's covariance: full, kronecker or last-layer.", "NAME", by_default="the best affordable"
        ),
    ] = None,
    fit: Annotated[bool, Switch("Move the means too, instead of keeping the saved weights.")] = False,
    alpha: Annotated[
        float | None, Number("Fix the precision of every weight's prior.", "A", PRECISION)
    ] = None,
    beta: Annotated[
        float | None, Number("Fix the precision of the noise, 1 / std^2.", "B", PRECISION)
    ] = None,
    moments: Moments = DEFAULT_RULE,
    sweeps: Annotated[
        int | None,
        Count("Stop ensemble learning after N sweeps.", "N", by_default=f"{SWEEPS}, if affordable"),
    ] = None,
    laplace: Annotated[bool, Switch("Leave out the Laplace approximation.")] = True,
    save: Annotated[
        FilePath, OutputFile("Write the model, its data and the posterior to a native file.")
    ] = None,
    force: Force = False,
    **options: Unpack[LoadOptions],
) -> PosteriorResult:
    """Return a Gaussian posterior of the weights, at the saved weights unless `fit` lets the means move.

    `predict` is a file or an array of new rows, which get predictions with error bars. `alpha` and `beta` fix
    the precisions of the prior and of the noise. Otherwise they are tuned on `validate`, a file or `(x, y)`
    of held-out rows, or without it they maximise the evidence.
    """
    problem = as_problem(model, options)
    objective = problem.objective()
    for name, value in (("validate", validate), ("structure", structure)):
        if value is not None and not laplace:
            raise InputError(
                f"{option(name)} is for the Laplace approximation; drop {option('laplace', False)}"
            )
    new_inputs = None if predict is None else problem.read_inputs(predict)
    held_out = None if validate is None else held_out_rows(problem, validate)
    inputs = [*(held_out or problem).files, *([predict] if isinstance(predict, Path) else [])]
    output = destination(Path(save), "posterior", inputs, force) if save else None
    evaluation = evaluate(objective)
    require_not_diverged(objective.network.weights, problem.layout, evaluation)

    plan, why_no_laplace = None, None if laplace else f"{flag('laplace', False)} was given"
    rows = len(new_inputs[0]) if new_inputs else 0
    rows += 2 * min(held_out.source.rows, MIN_ROWS) if held_out else 0
    try:
        plan = plan_laplace(objective, structure, held_out is not None, rows) if laplace else None
    except LimitError as error:
        if structure or held_out:
            raise
        why_no_laplace = str(error)

    watch, ensemble, why_no_ensemble, found = Stopwatch(), None, None, None
    settings = PosteriorSettings(fit, alpha, beta, moments, sweeps or SWEEPS, problem.seed)
    with watch("ensemble"):
        try:
            stack = regression_stack(objective)
            is_needed = fit or plan is None
            settings = settings._replace(sweeps=sweeps or affordable_sweeps(objective, stack, fit, is_needed))
            ensemble = weight_posterior(objective, stack, settings)
            objective = objective.at(ensemble.mean)
        except NotAStackError as error:
            why_no_ensemble = str(error)
    if why_no_ensemble and why_no_laplace:
        refusal = LimitError if laplace else InputError
        raise refusal(f"ensemble learning does not apply ({why_no_ensemble}), and {why_no_laplace}")
    weights = objective.network.weights
    with watch("laplace"):
        if plan:
            checked = held_out.objective.without_penalties().at(weights) if held_out else None
            found = laplace_approximation(objective, plan, alpha, beta, checked, problem.seed)
    gaussian = found.gaussian if found else None
    if ensemble and gaussian and plan and plan.structure == "full" and not ensemble.run.is_unfinished:
        ensemble = ensemble.with_marginals(gaussian, objective.scales)
    if found and not (ensemble or gaussian) and (output or new_inputs):
        raise InputError(f"there is no posterior to save or predict from: {found.undefined}")

    is_preferred = bool(held_out or structure)  # or the evidence decides
    ensemble_leads = ensemble is not None and (
        gaussian is None or (not is_preferred and ensemble.log_evidence > gaussian.log_evidence)
    )
    predictor, new_rows = Predictor(found, ensemble, ensemble_leads, problem.output_scalings), None
    spread_ratios = None
    with watch("error_bars"):
        own_rows = predictor.on_own_rows(objective)
        if new_inputs:
            new_rows = predictor.on_rows(_at_sizes(problem, new_inputs).at(weights), new_inputs, {})
            # An overfitted model's spread is small on its own rows alone, so every other would seem far.
            if held_out or ensemble_leads or not (found and found.is_overfitted):
                unseen = [predictor.on_own_rows(held_out.objective.at(weights))] if held_out else []
                spread_ratios = new_rows.spreads_over(known := [own_rows, *unseen])
                # The largest of many rows passes that of a few by chance.
                if spread_ratios.max() > UNUSUAL and len(spread_ratios) > len(own_rows.leading[0].mean):
                    as_many = predictor.on_own_rows(objective, least=len(spread_ratios))
                    spread_ratios = new_rows.spreads_over([*known, as_many])
    result = PosteriorResult(
        setting=problem.setting(evaluation),
        layout=problem.layout,
        settings=settings,
        saved_weights=problem.weights,
        loss_at_means=(evaluate(objective) if fit else evaluation).loss,
        ensemble=ensemble,
        why_no_ensemble=why_no_ensemble,
        laplace=found,
        why_no_laplace=why_no_laplace,
        structure_given=structure is not None,
        leading="ensemble" if ensemble_leads else "laplace",
        sample_weight_caution=sample_weight_caution(objective.data),
        held_out=held_out.source if held_out else None,
        own_rows=own_rows,
        new_rows=new_rows,
        spread_ratios=spread_ratios,
        saved=output.path if output else None,
        timings={"load": problem.load_seconds, **watch.seconds},
    )
    if output:
        assert result.variance is not None
        fitted = problem.at(result.mean).trained_model
        save_posterior(output, fitted, problem.data, mean=result.mean, variance=result.variance)
    return result


def _at_sizes(problem: Problem, inputs: tuple[Array, ...]) -> Objective:
    """Return the objective with a network for these inputs, whose sequences may have another length."""
    objective = problem.objective()
    if (shapes := [x.shape[1:] for x in inputs]) == [x.shape[1:] for x in objective.data.inputs]:
        return objective
    return replace(objective, network=lower(problem.model, shapes, problem.selected))


def save_posterior(output: Destination, model: Model, data: Dataset | None, **arrays: Array) -> None:
    """Write a native file with these arrays in its `posterior` group, flat and in its weights' order."""
    extras = {f"posterior/{name}": array for name, array in arrays.items()}
    write_native(output.path, model, data, extras, output.hdf5_attributes)
