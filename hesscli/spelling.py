"""How an option is named to the user, so that no code below the command line spells a flag."""

import shlex
from collections.abc import Sequence
from contextvars import ContextVar

# The command that was typed. It is empty in a call from Python.
typed_words: ContextVar[Sequence[str]] = ContextVar("typed_words", default=())
# Those of its flags that say how to read the model and the data, each quoted for a shell with its value.
typed_setting: ContextVar[Sequence[str]] = ContextVar("typed_setting", default=())
# The same for the command's own flags that decide its result, and so not those of any output.
typed_choices: ContextVar[Sequence[str]] = ContextVar("typed_choices", default=())


def flag(keyword: str, value: object = None) -> str:
    """Return the option as the command line spells it, with its value if one is given.

    Reports and the sentences in a result use this, so that they read the same from either front end.
    """
    name = f"--{'no-' if value is False else ''}{keyword.replace('_', '-')}"
    return name if value is None or isinstance(value, bool) else f"{name} {shlex.quote(str(value))}"


def option(keyword: str, value: object = None) -> str:
    """Return the option as the caller would write it, for an error: a flag, or `scale='1/255'` in Python."""
    if typed_words.get():
        return flag(keyword, value)
    return f"`{keyword}`" if value is None else f"`{keyword}={value!r}`"


def command_for(name: str, path: str | None, flags: Sequence[str], **options: object) -> str:
    """Return a command that repeats these typed flags: a line to paste, or the outline of a call."""
    if typed_words.get() and path:
        model = shlex.quote(f"./{path}" if path.startswith("-") else path)
        added = (flag(keyword, value) for keyword, value in options.items())
        return " ".join(["hesscli", name, model, *flags, *added])
    keywords = "".join(f", {keyword}={value!r}" for keyword, value in options.items())
    return f"hesscli.{name}({repr(path) if path else 'model'}, ...{keywords})"


def retry_with(**options: object) -> str:
    """Return how to try again with more options: the whole command to run, or the keywords to pass."""
    if typed := typed_words.get():
        added = (flag(keyword, value) for keyword, value in options.items())
        return f"run:\n  {' '.join([shlex.join(typed), *added])}"
    return "pass:\n  " + ", ".join(f"{keyword}={value!r}" for keyword, value in options.items())
