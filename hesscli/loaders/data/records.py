"""What a source is asked for, and data as found and as prepared, with a record of how to prepare new rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, Shape
from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.options import ScaleFactor
from hesscli.loaders.data.rows import Rows, shape_text
from hesscli.network.records import Dataset, DataSource, Input


@dataclass(frozen=True)
class WantedInput(Input):
    """An input as a source holds it. With a window, its shape is that of one step."""

    is_text: bool = False
    channels_first: bool = False  # how to read an image's shape where either way would do


class WantedRows(NamedTuple):
    """What to find in one source."""

    inputs: Sequence[WantedInput]
    targets: Sequence[str] = ()  # the outputs whose targets it should hold
    weights: Sequence[str] = ()  # those whose sample weights it may hold
    by_step: bool = False  # whether the inputs' shapes are those of one step of a window


class Scaling(NamedTuple):
    """x becomes (x - offset) / divisor. Both are scalars, or have a row's shape."""

    offset: Array
    divisor: Array

    @property
    def factor(self) -> ScaleFactor | None:
        """The common factor that does the same; None for a standardization."""
        divisors = np.unique(self.divisor[self.divisor != 1])
        spares_tokens = not self.offset.any() and len(divisors) <= 1 and (self.divisor == 1).any()
        if self.offset.ndim and not spares_tokens:
            return None
        return ScaleFactor(1, float(divisors[0]) if len(divisors) else 1)

    def sparing(self, entries: Array | None) -> "Scaling":
        """Return the same, except on the entries of a row where this mask is set."""
        if entries is None:
            return self
        return Scaling(np.where(entries, 0.0, self.offset), np.where(entries, 1.0, self.divisor))

    def applied(self, rows: Rows) -> Rows:
        """Return the rows scaled, in place if they are float64 and ours. The caller's arrive read-only."""
        x = rows.values
        if self.offset.shape not in ((), rows.shape):
            raise InputError(
                f"{rows.origin} has shape {shape_text(rows.shape, len(x))}, and the rows that were"
                f" scaled have {shape_text(self.offset.shape)}"
            )
        in_place = x.dtype == np.float64 and x.flags.writeable
        limits.check_fits_in_memory(f"{rows.origin}, once scaled,", 0 if in_place else 8 * x.size)
        scaled = x if in_place else np.empty(x.shape)
        with np.errstate(all="ignore"):
            np.subtract(x, self.offset, out=scaled, dtype=np.float64)
            scaled /= self.divisor
        rows.holding(scaled).require(np.isfinite, "once it is scaled")
        return rows.holding(scaled)


@dataclass(frozen=True, eq=False)
class Preparation:
    features: tuple[str, ...] = ()  # a table's columns, in the order that the model reads them
    target: tuple[str, ...] = ()
    reshape: Shape = ()
    classes: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by output
    scalings: Mapping[int, Scaling] = field(default_factory=dict)  # by input
    columns: tuple[str, ...] = ()  # all of the table's, in its own order
    input_arrays: tuple[str, ...] = ()  # the names that the user chose among arrays
    target_arrays: tuple[str, ...] = ()
    weight_arrays: tuple[str, ...] = ()
    weight_columns: tuple[str, ...] = ()  # listed as `target` is
    class_weights: tuple[float, ...] = ()  # by label; the rows' sample weights include them
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of each one-hot column, in turn
    drops_first: bool = False  # whether each one's first category has no column
    scaler: str | None = None  # the option that made the scalings
    scaled_columns: tuple[str, ...] = ()  # if the user chose some
    target_scalings: Mapping[int, Scaling] = field(default_factory=dict)  # by output
    window: int | None = None
    image_shape: Shape = ()  # that the images of a folder were brought to
    vocabularies: tuple[str, ...] = ()  # a digest of each vocabulary whose words have been replaced by ids


@dataclass(frozen=True, eq=False)
class FoundData:
    """What a source holds for each input and output, not yet checked."""

    inputs: tuple[Rows, ...]
    targets: tuple[Rows | None, ...]
    source: DataSource = "file"
    notes: tuple[str, ...] = ()
    preparation: Preparation = field(default_factory=Preparation)  # what has been done so far
    training_inputs: tuple[Rows, ...] = ()  # of the training split, where another was chosen
    files: tuple[Path, ...] = ()
    from_table: bool = False
    weights: Mapping[int, Rows] = field(default_factory=dict)  # sample weights, by output
    training_targets: Mapping[int, Rows] = field(default_factory=dict)  # by output, for statistics too
    unscaled: Mapping[int, Array] = field(default_factory=dict)  # by input, a mask of a row's entries
    is_sampled: bool = False  # whether the source has taken the subsample, to save reading the rest


@dataclass(frozen=True)
class PreparedData(Dataset):
    preparation: Preparation = field(default_factory=Preparation)
