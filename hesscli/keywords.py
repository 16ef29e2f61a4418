"""Reads the options that a function or a `TypedDict` declares, and checks a caller's keywords by them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypedDict, TypeVar, cast, get_args

from hesscli.options import Choice, Count, Heading, Option, Switch

Function = TypeVar("Function", bound=Callable[..., Any])
REQUIRED = inspect.Parameter.empty  # as a default


def under(heading: Heading) -> Callable[[Function], Function]:
    """Return a decorator that puts every option of a `TypedDict` under one heading of the help."""

    def decorate(keywords: Function) -> Function:
        for annotated in keywords.__annotations__.values():
            get_args(annotated)[1].heading = heading
        return keywords

    return decorate


@cache
def declared_options(owner: Any) -> dict[str, Option]:
    """Return by keyword the options of a `TypedDict`, or of a function with those that it unpacks."""
    if isinstance(owner, type):
        return {name: _bound(name, annotated) for name, annotated in owner.__annotations__.items()}
    options = {}
    for name, parameter in inspect.signature(inspect.unwrap(owner)).parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY:
            options[name] = replace(_bound(name, parameter.annotation), default=parameter.default)
        elif parameter.kind == parameter.VAR_KEYWORD:
            options |= declared_options(*get_args(parameter.annotation))
    return options


def _bound(name: str, annotated: Any) -> Option:
    annotation, declared = get_args(annotated)
    return replace(declared, name=name, annotation=annotation)


def with_options(function: Function) -> Function:
    """Return the function, with every option in its signature, refusing other keywords and parsing its own.

    Its `**options` arrive as they were given, for a `ParsedOptions`.
    """
    signature, options = inspect.signature(function), declared_options(function)

    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name, value in keywords.items():
            if name not in options and name not in signature.parameters:
                raise _unknown_keyword(function.__name__, name, options)
            if name in options and name in signature.parameters:
                keywords[name] = options[name].parse(value)
        return function(*arguments, **keywords)

    positional = [each for each in signature.parameters.values() if each.kind < each.KEYWORD_ONLY]
    keyword_only = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=o.default, annotation=o.annotation)
        for name, o in options.items()
    ]
    vars(checked)["__signature__"] = signature.replace(parameters=positional + keyword_only)
    return cast(Function, checked)


def _unknown_keyword(function: str, keyword: str, known: Iterable[str]) -> TypeError:
    from difflib import get_close_matches

    nearest = get_close_matches(keyword, list(known), n=1)
    advice = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return TypeError(f"{function}() got an unexpected keyword argument {keyword!r}{advice}")


class ParsedOptions:
    """`class Record(ParsedOptions, of=Keywords)` is a frozen dataclass with a field for each keyword."""

    options: ClassVar[dict[str, Option]]

    def __init_subclass__(cls, of: type) -> None:
        cls.options = declared_options(of)
        cls.__annotations__ = dict.fromkeys(cls.options, Any)
        for name, declared in cls.options.items():
            setattr(cls, name, field(default_factory=partial(copy, declared.default)))
        dataclass(frozen=True, eq=False)(cls)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        """Return the record of its own among these keywords."""
        return cls(
            **{name: cls.options[name].parse(keywords[name]) for name in keywords if name in cls.options}
        )

    def given(self, *names: str) -> list[str]:
        """Return those of the named options, or of all, that are not at their defaults."""
        options = self.options
        return [name for name in names or options if getattr(self, name) not in (None, options[name].default)]

    if TYPE_CHECKING:  # type checkers cannot see fields that are made as the class is
        __dataclass_fields__: ClassVar[dict[str, Any]]

        def __init__(self, *values: Any, **named: Any) -> None: ...

        def __getattr__(self, name: str) -> Any: ...


# Options that several commands have.

Force = Annotated[
    bool, Switch("Let an output replace a file that this command did not write.", heading="General")
]
OnDevice = Annotated[
    Literal["cpu", "cuda"],
    Choice("Where the gradient and the products run; cuda needs CuPy.", heading="General"),
]
Scheduler = Annotated[
    str | None, Option("Sum over the rows on the Dask cluster at this address.", "ADDRESS", heading="General")
]


@under("General")
class SeedKeyword(TypedDict, total=False):
    seed: Annotated[int | None, Count("Seed of everything random.", "S", least=0, default=0)]
