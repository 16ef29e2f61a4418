"""Nonlinear factor analysis: a few hidden sources, and the network that makes the data from them."""

from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Unpack

import numpy as np

from hesscli.analysis import planner
from hesscli.api.load import load_rows
from hesscli.api.outputs import destination
from hesscli.api.posterior import Moments, Sweeps, save_posterior
from hesscli.arrays import Array
from hesscli.ensemble.rules import DEFAULT_RULE
from hesscli.ensemble.unsupervised import HIDDEN, RESTARTS, SWEEPS, Factors, Settings, factor_analysis
from hesscli.errors import InputError, LimitError
from hesscli.keywords import Force, with_options
from hesscli.loaders.data.options import Data, RowOptions
from hesscli.network.records import Dataset
from hesscli.options import Count, FilePath, OutputFile
from hesscli.progress import Stopwatch
from hesscli.spelling import option

# Learning holds a few dozen arrays as long as the unknowns, and a chunk's Jacobians for each hidden unit.
_COPIES = 40
_COPIES_A_START = 3  # means, variances and their positions, kept while the starts are compared
_VALUES_A_UNIT_AND_SOURCE = 1500


@dataclass(frozen=True, eq=False)
class FactorResult:
    path: str | None  # None for rows in memory
    rows: Array  # (N, columns), as prepared
    columns: tuple[str, ...]
    notes: tuple[str, ...]  # on how the rows were read
    settings: Settings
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
    watch = Stopwatch()
    with watch("load"):
        prepared = load_rows(data, **options)
    rows = np.asarray(prepared.inputs[0], np.float64)
    if sources is None:
        sources = 2 if _varying(rows) > 2 else 1
    settings = Settings(sources, hidden, restarts, moments, sweeps, seed=int(options.get("seed") or 0))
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
    return FactorResult(path, rows, columns, prepared.notes, settings, factors, saved, watch.seconds)


def _varying(rows: Array) -> int:
    return int(np.count_nonzero((rows != rows[0]).any(0)))


def _require_learnable(rows: Array, settings: Settings) -> None:
    (count, columns), sources, hidden = rows.shape, settings.sources, settings.hidden
    asked = option("sources", sources)
    if not (varying := _varying(rows)):
        raise InputError("every row is the same, so there is nothing to explain")
    if sources > varying:
        raise InputError(f"{asked} is more than the data have columns that vary ({varying})")
    if sources >= count:
        raise InputError(f"{asked} needs more than {sources} rows, and the data have {count}")
    if not (np.abs(rows).max() < 1e100 and np.ptp(rows, axis=0).max() > 1e-100):
        raise InputError(f"the data's squares would overflow or vanish; rescale them with {option('scale')}")
    unknowns = count * sources + hidden * (sources + columns)
    copies = _COPIES + _COPIES_A_START * sources * (settings.restarts + 1)
    if not planner.fits_in_memory(copies * unknowns + _VALUES_A_UNIT_AND_SOURCE * hidden * sources):
        raise LimitError(f"{asked} with {option('hidden', hidden)} does not fit in memory on these rows")
