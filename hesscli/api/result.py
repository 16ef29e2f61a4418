"""What every command's result can do."""

from types import ModuleType
from typing import Any, ClassVar


class Result:
    """The base of a command's frozen dataclass, as in `class ExactResult(Result, command="exact")`.

    The module of that name in `hesscli.report` gives its `document` and `json_keys`. A result holds what was
    found, and no `Objective`, so that it pickles without the data.
    """

    command: ClassVar[str]

    def __init_subclass__(cls, command: str = "") -> None:
        cls.command = command or cls.command
        cls.__repr__ = Result.__repr__  # type: ignore[method-assign]  # or `dataclass` writes its own

    def to_dict(self) -> dict[str, Any]:
        """Return the command's JSON output, as plain dicts, lists, strings, numbers and None."""
        return _formats().as_dict(self)

    def __repr__(self) -> str:
        return _formats().as_line(self)

    def __str__(self) -> str:
        return _formats().as_text(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return _formats().for_notebook(self)


def _formats() -> ModuleType:
    from hesscli.report import formats  # the one import from a layer above

    return formats
