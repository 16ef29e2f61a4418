"""Lets numerical code announce and time its work, without knowing who, if anyone, displays it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Lock
from typing import Protocol

Advance = Callable[[float], None]

_FLOPS_PER_SECOND = (
    1e11  # in the units of `engine.cost`. Products ran at 0.4 to 1.7e11 on one core of a Zen 5.
)


@dataclass
class Task:
    description: str
    total: float  # the amount of work, or the most that there may be
    usual: float  # the amount after which it usually ends; 0 if that is not known
    flops: float = 0.0  # of the usual amount; 0 if that is not known
    completed: float = 0.0
    started: float = field(default_factory=time.monotonic)
    _counting: Lock = field(default_factory=Lock)

    def advance(self, amount: float) -> None:
        with self._counting:
            self.completed += amount

    @property
    def is_overdue(self) -> bool:
        """Whether only the limit is left to go by."""
        return self.completed >= self.usual

    @property
    def goal(self) -> float:
        return self.total if self.is_overdue else self.usual

    def seconds_left(self, elapsed: float) -> float | None:
        """Return the time to the goal at the pace so far, or at first by the flops; None if unknown."""
        if self.completed:
            left = elapsed * (self.goal / self.completed - 1)
        else:
            left = self.flops / _FLOPS_PER_SECOND - elapsed
        return left if left > 0 else None


class Display(Protocol):
    def showing(self, task: Task) -> AbstractContextManager[None]: ...

    def row(self, text: str, sweep: Task) -> None: ...


_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Send the tasks that start inside this block to a display."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def task(description: str, total: float, usual: float | None = None, flops: float = 0.0) -> Iterator[Advance]:
    """Yield a function, callable from any thread, that takes each amount of `total` as it is done.

    Work that may end early gives its `usual` amount, as in `Task`. Only the outermost task is shown, so a
    solver's bar is not disturbed by those of its products.
    """
    display = _display.get()
    if display is None:
        yield lambda amount: None
        return
    started = Task(description, total, total if usual is None else usual, flops)
    with display.showing(started), shown_by(None):
        yield started.advance


def sweep(models: int) -> Callable[[str], None]:
    """Return a function that shows each model's row as it is done."""
    display, whole = _display.get(), Task(f"{models} models", models, models)

    def show(text: str) -> None:
        whole.advance(1)
        if display is not None and models > 1:
            display.row(text, whole)

    return show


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
