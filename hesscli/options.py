"""The kinds of option. Each option is declared once, in the annotation of its keyword:

    top: Annotated[int | None, Count("Find the K largest eigenvalues.", "K", least=0)] = None

That is a keyword-only parameter of a command's function, or a key of the `TypedDict` that its `**options`
unpack. `keywords.py` checks Python's keywords by it, and `cli/` makes the flag and its help from it.
"""

import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from math import isfinite
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args

from hesscli.errors import InputError
from hesscli.spelling import option

Heading = Literal["Options", "General", "Data", "Tables", "Model and loss", "Plain weight files"]
Words = str | int | Sequence[str | int]  # one, several, or several in one string with commas
FilePath = str | Path | None


@dataclass(eq=False, repr=False)
class Option:
    """Any value, which the code that uses it checks. A subclass overrides `checked`."""

    help: str
    metavar: str | None = None  # by default FILE for a file, and the list of choices for a choice
    _: KW_ONLY
    heading: Heading = "Options"  # in the help; by default it is the command's own
    default: Any = None  # a parameter's is the one in its signature
    by_default: str | None = None  # what the help says in place of the default's value
    short: str | None = None  # a flag of one letter, beside the long one
    then: Callable[[Any], Any] = lambda value: value  # takes a checked value to the form that is used
    name: str = ""  # this and the next come from the annotated keyword
    annotation: Any = None

    def parse(self, value: object) -> Any:
        """Return a keyword's value, or a flag's text, in the form that is used."""
        if value is None and not self.default:
            return self.default
        return self.then(self.checked(value))

    def checked(self, value: Any) -> Any:
        return value

    def refusal(self, expected: str, value: object) -> InputError:
        shown = " ".join(reprlib.repr(value).split())
        return InputError(f"{option(self.name)} takes {expected}, not {shown}")


class Switch(Option):
    """Its flag sets the opposite of its default. With a default of None there is a flag for either value."""

    def checked(self, value: Any) -> bool:
        if str(value) not in ("True", "False", "1", "0") or isinstance(value, str):
            raise self.refusal("True or False", value)
        return bool(value)


@dataclass(eq=False, repr=False)
class Count(Option):
    least: int = 1

    def checked(self, value: Any) -> int:
        digits = str(value).removeprefix("-")
        is_whole = isinstance(value, Integral | str) and digits.isdecimal() and len(digits) < 40
        if not is_whole or int(value) < self.least:
            raise self.refusal(f"whole numbers from {self.least}", value)
        return int(value)


Range = tuple[str, Callable[[float], bool]]  # in words, and as a test
FRACTION = ("a fraction between 0 and 1", lambda x: 0 < x < 1)
# Squares and products of precisions in this range stay finite.
PRECISION = ("a positive number from 1e-100 to 1e+100", lambda x: 1e-100 <= x <= 1e100)


def at_least(least: float) -> Range:
    return f"a number of at least {least:g}", lambda x: x >= least


@dataclass(eq=False, repr=False)
class Number(Option):
    range: Range = ("a finite number", isfinite)

    def checked(self, value: Any) -> float:
        expected, holds = self.range
        is_finite = isinstance(value, Real) and not isinstance(value, bool) and isfinite(value)
        if not (is_finite and holds(value)):
            raise self.refusal(expected, value)
        return float(value)


@dataclass(eq=False, repr=False)
class Choice(Option):
    """One of a table's keys, or of the annotation's literals. Without a metavar, the help lists them."""

    among: Collection[str] = ()

    @property
    def choices(self) -> list[str]:
        return list(self.among) or _literals(self.annotation)

    def checked(self, value: Any) -> Any:
        if not (isinstance(value, str) and value in self.choices):
            raise self.refusal(" or ".join(map(repr, self.choices)), value)
        return value


class Choices(Choice):
    """Some of the choices, which come out in their own order. The flag may be repeated."""

    def checked(self, value: Any) -> tuple[str, ...]:
        values = value if value and isinstance(value, list | tuple) else [value]
        chosen = [Choice.checked(self, each) for each in values]
        return tuple(name for name in self.choices if name in chosen)


class Name(Option):
    """A word, such as a column's or a sheet's name. A number stands for its digits."""

    def checked(self, value: Any) -> Any:
        if not (isinstance(value, str | Real | os.PathLike) and str(value)):
            raise self.refusal("a name", value)
        return str(value)


@dataclass(eq=False, repr=False)
class Names(Name):
    """The flag may be repeated. Commas are left in, since a name may hold one."""

    default: Any = field(default=(), kw_only=True)

    def checked(self, value: Any) -> Any:
        is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        return tuple(Name.checked(self, word) for word in (value if is_several else [value]))


class File(Option):
    """A file to read."""

    def checked(self, value: Any) -> Any:
        return as_path(value, option(self.name))


class FileOrValue(File):
    """A file to read, or from Python what it would hold, which its reader checks."""

    def checked(self, value: Any) -> Any:
        return super().checked(value) if isinstance(value, str | os.PathLike) else value


@dataclass(eq=False, repr=False)
class OutputFile(File):
    holds: str | None = None  # the kind of report; None for the command's own result


def as_path(value: object, what: str) -> Path:
    """Return the value as a path, or refuse it under the name `what`."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} must be a file's path, not {type(value).__name__}")
    if "\0" in str(value):
        raise InputError(f"{what} holds a NUL, which no path can")
    return Path(value)


def _literals(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return list(dict.fromkeys(word for part in get_args(annotation) for word in _literals(part)))
