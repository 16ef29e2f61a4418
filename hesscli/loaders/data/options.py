"""What the user asked of the data, after its types have been checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from hesscli.arrays import Shape
from hesscli.errors import InputError
from hesscli.loaders.data.in_memory import MemoryArray

THE_INPUT = "input"  # the --target of an autoencoder
TABLE_FORMAT = ("header", "decimal", "encoding", "sheet")


class Scale(NamedTuple):
    numerator: float
    denominator: float | None = None  # None: a bare factor

    def __str__(self) -> str:
        return f"{self.numerator:.12g}" + ("" if self.denominator is None else f"/{self.denominator:.12g}")


@dataclass(frozen=True, eq=False)
class DataOptions:
    """Each field is the flag of its name. None or empty: not given."""

    data: Path | Mapping[str, MemoryArray] | None = None
    target: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    # By output, or under None for the only one.
    classes: Mapping[str | None, tuple[str, ...]] = field(default_factory=dict)
    split: str | None = None
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    reshape: Shape = ()
    standardize: bool | None = None
    scale: Scale | None = None
    rows: int | None = None
    synthetic: int | None = None

    def given(self, *names: str) -> list[str]:
        """Those of the named options, or of all, that the user set."""
        return [
            name
            for name in names or [option.name for option in fields(self)]
            if getattr(self, name) not in (None, (), {})
        ]

    def refuse(self, *names: str, to: str) -> None:
        """An option that would have no effect is an error."""
        for name in self.given(*names) if names else ():
            flag = "no-header" if name == "header" and not self.header else name
            raise InputError(f"--{flag} does not apply to {to}")


def split_list(words: tuple[str, ...], known: Mapping[str, object] | tuple[str, ...] = ()) -> list[str]:
    """Part each word at its commas, unless it is itself a known name."""
    return [part.strip() for word in words for part in ([word] if word in known else word.split(","))]
