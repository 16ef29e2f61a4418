"""The command that the user typed, so that an error can print it again with the missing flags added."""

import shlex
from collections.abc import Sequence
from contextvars import ContextVar

typed_words: ContextVar[Sequence[str]] = ContextVar("typed_words", default=())


def typed_command(model: str) -> str:
    """Called from Python, where nothing was typed, it is the plainest command on this model."""
    return shlex.join(typed_words.get() or ["hesscli", "exact", model])
