"""The options that say which data to read, and how to prepare them."""

import os
from collections.abc import Mapping
from math import inf, isfinite
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from numpy.typing import ArrayLike

from hesscli.errors import InputError
from hesscli.keywords import ParsedOptions, SeedKeyword, under
from hesscli.loaders.data.rows import MemoryArray, number_in
from hesscli.options import Choice, Count, FileOrValue, Name, Names, Option, Switch, Words
from hesscli.spelling import option

Data = str | Path | ArrayLike | tuple[Any, Any] | tuple[Any, Any, Any] | Mapping[str, ArrayLike]

THE_INPUT = "input"  # the target of an autoencoder
SAMPLE_WEIGHT = "sample_weight"  # an array or column of this name is used unasked
NO_WEIGHTS = "none"
BALANCED = "balanced"
TRAINING_SPLIT = "train"  # other splits take its statistics
TABLE_FORMAT = ("header", "decimal", "encoding", "sheet")
SCALERS = ("standardize", "min_max", "scale")


class ScaleFactor(NamedTuple):
    numerator: float
    denominator: float | None = None  # None: a bare factor

    def __str__(self) -> str:
        return f"{self.numerator:.12g}" + ("" if self.denominator is None else f"/{self.denominator:.12g}")


class _Factor(Option):
    def checked(self, value: Any) -> ScaleFactor:
        parts = [number_in(part) for part in str(value).split("/")]
        numbers = [part for part in parts if part and isfinite(part)]
        if isinstance(value, bool) or len(parts) > 2 or len(numbers) < len(parts):
            raise self.refusal("a factor other than 0, such as 0.01 or 1/255", value)
        return ScaleFactor(*numbers)


class _Sizes(Names):
    def checked(self, value: Any) -> tuple[int, ...]:
        return tuple(map(Count(self.help, name=self.name).checked, split_list(super().checked(value))))


class _Classes(Names):
    def checked(self, value: Any) -> dict[str | None, tuple[str, ...]]:
        """Return the classes by output, or under None for the only one.

        They come as a mapping, or as words such as "a,b,c" or "output=a,b,c". Several plain words are one
        class each.
        """
        if isinstance(value, Mapping):
            return {str(output): self._classes(names) for output, names in value.items()}
        words = super().checked(value)
        pairs = [word.partition("=") for word in words]
        if all("," in names and output.replace("-", "_").isidentifier() for output, _, names in pairs):
            return {output: self._classes(names) for output, _, names in pairs}
        return {None: self._classes(words)}

    def _classes(self, value: Any) -> tuple[str, ...]:
        words = super().checked(value)
        return tuple(split_list(words) if len(words) == 1 else words)


class _SampleWeights(Names):
    def checked(self, value: Any) -> tuple[str, ...] | dict[str, MemoryArray]:
        """Return the names of columns, arrays or a file; or from Python the weights themselves."""
        parts = value if isinstance(value, list | tuple) else [value]
        if hasattr(value, "__len__") and not all(isinstance(part, str | os.PathLike) for part in parts):
            return _in_memory({SAMPLE_WEIGHT: value})
        return super().checked(value)


class _ClassWeights(Names):
    def checked(self, value: Any) -> str | tuple[float, ...] | dict[str, float]:
        """Return "balanced", the weights in the order of the labels, or those of some labels or classes."""
        words = split_list(super().checked(value.values() if isinstance(value, Mapping) else value))
        if words == [BALANCED]:
            return BALANCED
        weights = tuple(x for x in map(number_in, words) if x is not None and 0 <= x < inf)
        if len(weights) < len(words):
            raise self.refusal(f"numbers that are not negative, such as 1,5,2, or {BALANCED}", value)
        return dict(zip(map(str, value), weights, strict=False)) if isinstance(value, Mapping) else weights


def _in_memory(data: Any) -> dict[str, MemoryArray]:
    if isinstance(data, tuple):
        if len(data) not in (2, 3):
            raise InputError(
                "data in memory must be (x, y), (x, y, sample_weight), x alone, or a mapping from names to"
                " arrays"
            )
        parts = zip(("x", "y", SAMPLE_WEIGHT), data, strict=False)
        data = {name: part for name, part in parts if part is not None}
    arrays = data if isinstance(data, Mapping) else {"x": data}
    return {str(name): MemoryArray(arrays, name) for name in arrays}


@under("Data")
class SourceKeywords(TypedDict, total=False):
    """Where a model's inputs and targets come from."""

    data: Annotated[
        Data | None,
        FileOrValue(
            "Rows: CSV, TSV, Parquet, xlsx, .npz, .npy, HDF5, or a folder of images.",
            then=lambda data: data if isinstance(data, Path) else _in_memory(data),
        ),
    ]
    target: Annotated[
        Words | Path | None,
        Names("The targets: columns, an array's name, a file, or `input` for an autoencoder.", "COLUMN|FILE"),
    ]
    synthetic: Annotated[int | None, Count("Use N made-up rows instead of data.", "N")]
    reshape: Annotated[
        Words | None, _Sizes("The shape of a flat row in the file, or of an image, such as 3,32,32.", "SIZES")
    ]
    classes: Annotated[
        Words | Mapping[str, Words] | None,
        _Classes("The classes in the model's order.", "A,B,...", default={}, by_default="sorted"),
    ]
    sample_weight: Annotated[
        Words | Path | ArrayLike | Mapping[str, ArrayLike] | None,
        _SampleWeights(
            f"Each row's or step's weight in the loss: columns, an array's name, a file, or `{NO_WEIGHTS}`.",
            "COLUMN|ARRAY",
            by_default=f"any named {SAMPLE_WEIGHT}",
        ),
    ]
    class_weight: Annotated[
        str | ArrayLike | Mapping[Any, float] | None,
        _ClassWeights("Each class's weight in the loss, in the order of the labels.", f"1,5,2|{BALANCED}"),
    ]
    one_hot: Annotated[
        Words | None, Names("Columns of categories, to encode as pandas.get_dummies does.", "COLUMNS")
    ]
    drop_first: Annotated[
        bool | None, Switch("Whether the first one-hot categories have no column.", by_default="by the width")
    ]
    window: Annotated[int | None, Count("Take the N rows before each target's row as its input.", "N")]
    scale_target: Annotated[bool, Switch("Scale the targets in the same way as the inputs.", default=False)]


@under("Data")
class RowKeywords(TypedDict, total=False):
    """Which rows are used, and how they are scaled. These need no model."""

    split: Annotated[str | None, Name("Use the arrays x_NAME and y_NAME, such as train.", "NAME")]
    rows: Annotated[int | None, Count("Use a seeded subsample of N rows.", "N")]
    standardize: Annotated[bool, Switch("Bring each input column to mean 0 and deviation 1.", default=False)]
    min_max: Annotated[bool, Switch("Bring each input column to the range from 0 to 1.", default=False)]
    scale: Annotated[float | str | None, _Factor("Multiply the inputs by this, such as 1/255.", "FACTOR")]
    scale_columns: Annotated[
        Words | None, Names("The columns that are scaled.", "COLUMNS", by_default="all but the one-hot ones")
    ]


@under("Tables")
class TableKeywords(TypedDict, total=False):
    features: Annotated[
        Words | None, Names("The input columns in order, by name, pattern or position from 1.", "COLUMNS")
    ]
    drop: Annotated[Words | None, Names("Columns to leave out, such as an id.", "COLUMNS")]
    header: Annotated[bool | None, Switch("Whether a table's first row names its columns.")]
    decimal: Annotated[
        Literal[".", ","] | None,
        Choice("A table's decimal mark, '.' or ','.", "MARK", by_default="from its cells"),
    ]
    encoding: Annotated[str | None, Name("A text table's encoding.", "NAME", by_default="utf-8")]
    sheet: Annotated[str | None, Name("The sheet of a workbook.", "NAME")]


class RowOptions(RowKeywords, TableKeywords, SeedKeyword):
    """The keywords that load rows without a model."""


class DataKeywords(SourceKeywords, RowKeywords, TableKeywords): ...


class DataOptions(ParsedOptions, of=DataKeywords):
    @property
    def needs_statistics(self) -> bool:
        return self.standardize or self.min_max

    def refuse(self, *names: str, to: str) -> None:
        """Raise if one of these options is given, since it would have no effect."""
        if names and (given := self.given(*names)):
            negated = False if getattr(self, given[0]) is False else None
            raise InputError(f"{option(given[0], negated)} does not apply to {to}")


def split_list(words: tuple[str, ...], known: Mapping[str, object] | tuple[str, ...] = ()) -> list[str]:
    """Return the words parted at their commas, but for those that are known names."""
    return [part.strip() for word in words for part in ([word] if word in known else word.split(","))]
