"""Data as found, and data as prepared, with a record that lets new rows be prepared alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hesscli.arrays import Shape
from hesscli.loaders.data.rows import Rows
from hesscli.loaders.data.scaling import Scaling
from hesscli.network.records import Dataset, DataSource


@dataclass(frozen=True, eq=False)
class Preparation:
    features: tuple[str, ...] = ()  # a table's columns, in the order that the model reads them
    target: tuple[str, ...] = ()
    reshape: Shape = ()
    classes: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by output
    scalings: Mapping[int, Scaling] = field(default_factory=dict)  # by input
    columns: tuple[str, ...] = ()  # all of the table's, in its own order
    input_arrays: tuple[str, ...] = ()  # the names that --features and --target chose among arrays
    target_arrays: tuple[str, ...] = ()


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


@dataclass(frozen=True)
class PreparedData(Dataset):
    preparation: Preparation = field(default_factory=Preparation)
