"""What a layer's option may hold. Options come from users' files, so each is checked before it is used."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hesscli.errors import InputError, UnsupportedError

LARGEST_COUNT = 2**31
_LARGEST_NUMBER = 1e300


class LayerOption(NamedTuple):
    default: Any
    expected: str  # completes "must be ..."
    accepts: Callable[[Any], bool]
    error: type[InputError] = InputError
    null_is_default: bool = True

    def checked(self, name: str, given: Mapping[str, Any]) -> Any:
        """Return the option's value among those given, or else its default."""
        if (value := given.get(name)) is None:
            if name in given and not self.null_is_default:
                return None
            if self.default is REQUIRED:
                raise InputError(f"the option {name!r} is missing")
            return self.default
        if not self.accepts(value):
            raise self.error(f"the option {name!r} must be {self.expected}, not {reprlib.repr(value)}")
        return value


REQUIRED = object()


def is_integer(value: Any, least: int = -LARGEST_COUNT) -> bool:
    return type(value) is int and least <= value <= LARGEST_COUNT


def is_number(value: Any, least: float = -_LARGEST_NUMBER) -> bool:
    return isinstance(value, int | float) and least <= value <= _LARGEST_NUMBER


def is_nest(value: Any, accepts: Callable[[Any], bool], depth: int = 1) -> bool:
    """Return whether it is one accepted value, or lists of them, at most `depth` deep."""
    if isinstance(value, list | tuple):
        return depth > 0 and all(is_nest(item, accepts, depth - 1) for item in value)
    return accepts(value)


def is_layer(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() <= {"kind", "options"}
        and isinstance(value.get("kind"), str)
        and isinstance(value.get("options", {}), dict)
    )


def flag(default: bool) -> LayerOption:
    return LayerOption(default, "true or false", lambda value: isinstance(value, int) and value in (0, 1))


def integer(default: Any = None, least: int = -LARGEST_COUNT) -> LayerOption:
    bound = "" if least == -LARGEST_COUNT else f" of at least {least}"
    return LayerOption(default, f"a whole number{bound}", lambda value: is_integer(value, least))


def integers(default: Any = None, least: int = -LARGEST_COUNT, depth: int = 1) -> LayerOption:
    one = integer(default, least)
    return LayerOption(
        default, f"{one.expected} or a list of them", lambda value: is_nest(value, one.accepts, depth)
    )


def number(default: Any = None, least: float = -_LARGEST_NUMBER) -> LayerOption:
    bound = "" if least == -_LARGEST_NUMBER else f" of at least {least:g}"
    return LayerOption(default, f"a finite number{bound}", lambda value: is_number(value, least))


def numbers(default: Any = None) -> LayerOption:
    return LayerOption(
        default, "a finite number or an array of them", lambda value: is_nest(value, is_number, 6)
    )


def text(default: Any = None) -> LayerOption:
    return LayerOption(default, "a string", lambda value: isinstance(value, str))


def choice(default: str, *others: str) -> LayerOption:
    names = (default, *others)
    expected = " or ".join(map(repr, names))
    return LayerOption(
        default, expected, lambda value: isinstance(value, str) and value in names, UnsupportedError
    )


def or_null(option: LayerOption) -> LayerOption:
    """Return an option for which null has a meaning of its own."""
    return option._replace(null_is_default=False)


def unsupported(reason: str) -> LayerOption:
    """Return an option that is understood only when it is off."""
    return LayerOption(False, f"off ({reason})", lambda value: value is False, UnsupportedError)


def activation(default: str = "linear") -> LayerOption:
    """Return an option that holds a name, a layer without weights, or null for none."""
    return or_null(
        LayerOption(default, "an activation", lambda value: isinstance(value, str) or is_layer(value))
    )


def inner_layer(default: Any = REQUIRED) -> LayerOption:
    return LayerOption(default, "a layer's kind and options", is_layer)


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


SIZE = integer(least=1)  # a size that the weights also give; it is checked against them
DATA_FORMAT = choice("channels_last", "channels_first")
BACKEND = choice("tensorflow", "tensorflow_1", "jax", "torch")  # for the few layers that differ among them
KERAS_VERSION = LayerOption(
    (3, 15),
    "[major, minor]",
    lambda value: is_nest(value, is_integer) and len(listed(value)) == 2,
)
