"""Nonlinear factor analysis: a few hidden sources, and the network that makes the data from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Unpack

import numpy as np

from hesscli.analysis import planner
from hesscli.api.load import load_rows
from hesscli.api.outputs import destination
from hesscli.api.posterior import Moments, Sweeps, save_posterior
from hesscli.api.problem import Problem
from hesscli.api.result import Result
from hesscli.arrays import Array
from hesscli.ensemble.candidates import HIDDEN, RESTARTS, SWEEPS, FactorSettings
from hesscli.ensemble.rules import DEFAULT_RULE
from hesscli.ensemble.unsupervised import Factors, factor_analysis
from hesscli.errors import InputError, LimitError
from hesscli.keywords import Force, with_options
from hesscli.loaders.data.options import Data, RowOptions
from hesscli.network.records import Dataset
from hesscli.options import Count, FilePath, OutputFile
from hesscli.progress import Stopwatch
from hesscli.spelling import flag, option
from hesscli.text import Verdict, counted, number

# Learning holds a few dozen arrays as long as the unknowns, and a chunk's Jacobians for each hidden unit.
# A joint sweep adds a block for each row, and three values for each of its units.
_COPIES = 40
_COPIES_A_START = (
    6  # means and variances now and before, positions and rates, kept while the starts are compared
)
_VALUES_A_UNIT_AND_SOURCE = 1500
_EXACT = 1e-6  # a column's noise over its spread: about the digits that a table is written with


@dataclass(frozen=True, eq=False)
class FactorResult(Result, command="factor"):
    path: str | None  # None for rows in memory
    samples: int
    columns: tuple[str, ...]
    notes: tuple[str, ...]  # on how the rows were read
    settings: FactorSettings
    factors: Factors
    saved: Path | None
    timings: dict[str, float]

    @property
    def costs(self) -> Array:
        return self.factors.run.costs

    @property
    def noise_std(self) -> float:
        """The root mean square over the columns."""
        return self.factors.run.noise_std

    @property
    def reconstruction_mse(self) -> float:
        return float(self.factors.reconstruction_errors.mean())

    @property
    def pca_mse(self) -> float:
        return float(self.factors.pca_errors.mean())

    @property
    def cautions(self) -> list[str]:
        """A sentence for each reason to distrust the result."""
        return [*self._cautions(), *self.factors.run.cautions(), *self._floor_cautions()]

    @property
    def verdict(self) -> Verdict:
        """How many sources are in use, and how well they explain the rows."""
        factors, used, most = self.factors, int(self.factors.in_use.sum()), self.settings.sources
        headline = f"{used} of {counted(most, 'source')} in use"
        detail = f"The noise std is {number(self.noise_std, 3)}."
        if not factors.decided:
            headline = "Undecided how many sources there are"
            detail = f"So far the best model has {counted(used, 'source')}. {detail}"
        elif not used:
            detail = f"The columns are explained as independent noise. {detail}"
        else:
            error, pca = self.reconstruction_mse, self.pca_mse
            is_linear = (factors.pca_errors <= (_EXACT * factors.column_stds) ** 2).all()
            beside = "PCA's is zero" if is_linear else f"that is {number(error / pca, 2)} times PCA's"
            detail += f" The reconstruction MSE is {number(error, 3)}; {beside}."
            if used == most and most + 1 < np.count_nonzero(factors.column_stds):
                detail += f" No more sources were tried; {flag('sources')} allows more."
        return Verdict(headline, detail, "warn" if self.cautions else "good")

    def _cautions(self) -> Iterator[str]:
        factors, sweeps = self.factors, flag("sweeps")
        if not factors.decided:
            yield (
                "The sweeps ran out while a model with another number of sources was catching up; raise"
                f" {sweeps}."
            )
        elif factors.dependent and not factors.in_use.any():
            yield (
                "Yet a rank test shows that they depend on one another, too weakly for a source to lower"
                " the cost."
            )
        if exact := [*compress(self.columns, factors.run.noise_stds < _EXACT * factors.column_stds)]:
            yield f"Column {exact[0]} is fitted exactly; if it is derived from others, {flag('drop')} it."

    def _floor_cautions(self) -> Iterator[str]:
        if held := [*compress(self.columns, self.factors.noise_at_floor)]:
            others = f" and {counted(len(held) - 1, 'other')}" if held[1:] else ""
            yield (
                f"The noise of column {held[0]}{others} is not learned: it is at the lower bound for a"
                " column with few distinct values."
            )


@with_options
def factor(
    data: Data,
    *,
    sources: Annotated[
        int | None, Count("Try up to K sources.", "K", by_default="2, or 1 for two columns")
    ] = None,
    hidden: Annotated[int, Count("Tanh units of the decoder.", "H")] = HIDDEN,
    restarts: Annotated[int, Count("Random starts for each number of sources.", "R")] = RESTARTS,
    moments: Moments = DEFAULT_RULE,
    sweeps: Sweeps = SWEEPS,
    save: Annotated[
        FilePath, OutputFile("Write the decoder, with the sources as its data, to a native file.")
    ] = None,
    force: Force = False,
    **options: Unpack[RowOptions],
) -> FactorResult:
    """Return at most `sources` unknown inputs to a tanh network that explain the rows of a file or array.

    By default that is two, or one for fewer than three columns. Each number of sources, down to none, is
    learned from seeded starts, and the model with the lowest cost is kept.
    """
    if data is None or isinstance(data, Problem):
        raise InputError(f"the data must be a table's path or an array of rows, not {type(data).__name__}")
    watch = Stopwatch()
    with watch("load"):
        prepared = load_rows(data, **options)
    rows = np.asarray(prepared.inputs[0], np.float64)
    if sources is None:
        sources = 2 if _varying(rows) > 2 else 1
    settings = FactorSettings(sources, hidden, restarts, moments, sweeps, seed=int(options.get("seed") or 0))
    columns = prepared.preparation.features or tuple(str(place + 1) for place in range(rows.shape[1]))
    _require_learnable(rows, settings)
    path = fspath(data) if isinstance(data, str | PathLike) else None
    saved = None if save is None else Path(save)
    output = destination(saved, "factor", [Path(path)] if path else [], force) if saved else None

    with watch("learning"):
        factors = factor_analysis(rows, settings)
    if output:
        decoded = Dataset((factors.sources.mean,), (rows,))  # the decoder's inputs and targets
        arrays = {**factors.weights._asdict(), "source_variance": factors.sources.variance}
        save_posterior(output, factors.decoder, decoded, **arrays)
    return FactorResult(path, len(rows), columns, prepared.notes, settings, factors, saved, watch.seconds)


def _varying(rows: Array) -> int:
    return int(np.count_nonzero((rows != rows[0]).any(0)))


def _require_learnable(rows: Array, settings: FactorSettings) -> None:
    (count, columns), sources, hidden = rows.shape, settings.sources, settings.hidden
    asked = option("sources", sources)
    if not (varying := _varying(rows)):
        raise InputError("every row is the same, so there is nothing to explain")
    if sources > varying:
        raise InputError(f"{asked} exceeds the number of columns that vary ({varying})")
    if sources >= count:
        raise InputError(f"{asked} needs more than {sources} rows, and the data have {count}")
    if not (np.abs(rows).max() < 1e100 and np.ptp(rows, axis=0).max() > 1e-100):
        raise InputError(
            f"the data's squares would overflow or underflow; rescale them with {option('scale')}"
        )
    unknowns = count * sources + hidden * (sources + columns)
    copies = _COPIES + _COPIES_A_START * sources * (settings.restarts + 1)
    blocks = count * (2 * sources**2 + 3 * hidden)
    if not planner.fits_in_memory(copies * unknowns + blocks + _VALUES_A_UNIT_AND_SOURCE * hidden * sources):
        raise LimitError(f"{asked} with {option('hidden', hidden)} does not fit in memory on these rows")
