"""Lets numerical code announce and time its work, without knowing who, if anyone, displays it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[float], None]
Display = Callable[[str, float], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Send the tasks that start inside this block to `display(description, total)`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def task(description: str, total: float) -> Iterator[Advance]:
    """Yield a function, callable from any thread, that takes each amount of `total` as it is done.

    Only the outermost task is shown, so a solver's bar is not disturbed by those of its products.
    """
    display = _display.get()
    if display is None:
        yield lambda amount: None
        return
    with display(description, total) as advance, shown_by(None):
        yield advance


class Stopwatch:
    """Times the stages of an analysis for its report. Nothing is ever decided by them."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        """Add the time spent in the block to a stage."""
        start = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start
