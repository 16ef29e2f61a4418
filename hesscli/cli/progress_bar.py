"""Progress on standard error: a bar on a terminal, a line now and then in a log, and notice of long work."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from hesscli.cli.failures import complain
from hesscli.progress import Task, shown_by
from hesscli.text import printable

PATIENCE_SECONDS = 0.5  # before a task gets a bar. Quick work shows nothing, and never imports rich.
FIRST_ROW_SECONDS = 1  # the rows of a sweep wait so long, since a quick one's report follows at once
SLOW_SECONDS = 5  # before a pace is trusted, and before work outside any task gets a bar
FIRST_LINE_SECONDS, LINE_SECONDS = 15, 30  # in a log
LONG_SECONDS = 60  # work that gets notice
_REFRESH_SECONDS = 0.1


@contextmanager
def progress_bars(shortening_flags: Sequence[str] = ()) -> Iterator[None]:
    """Show the tasks of this block. A notice of long work names the flags."""
    watcher = _Watcher(shortening_flags)
    watcher.start()
    try:
        with shown_by(watcher):
            yield
    finally:
        watcher.finished.set()
        watcher.join()


class _Watcher(threading.Thread):
    """Draws from its own thread, so that one long call is no silent wait."""

    def __init__(self, shortening_flags: Sequence[str]) -> None:
        super().__init__(daemon=True)
        self.finished = threading.Event()
        self._flags, self._is_terminal = shortening_flags, bool(sys.stderr and sys.stderr.isatty())
        self._task = self._idle = _between_tasks()
        self._next_line, self._announced = monotonic() + FIRST_LINE_SECONDS, set[str]()
        self._first_row, self._rows = monotonic() + FIRST_ROW_SECONDS, list[str]()
        self._bar: Any = None
        self._drawing = threading.Lock()

    @contextmanager
    def showing(self, task: Task) -> Iterator[None]:
        with self._drawing:
            self._erase()
            self._task = task
            self._announce(task, 0)
        try:
            yield
        finally:
            with self._drawing:
                self._erase()
                self._task = self._idle = _between_tasks()

    def row(self, text: str, sweep: Task) -> None:
        elapsed = monotonic() - sweep.started
        left = _time_left(sweep, elapsed) if elapsed >= SLOW_SECONDS else []
        with self._drawing:
            self._rows.append(f"{text} ({', '.join([f'{sweep.completed:.0f} of {sweep.total}', *left])})")
            self._say_rows()
            if left:
                self._announce(sweep, elapsed)

    def run(self) -> None:
        while not self.finished.wait(_REFRESH_SECONDS):
            with self._drawing:
                self._say_rows()
                self._refresh(self._task, monotonic() - self._task.started)
        self._erase()

    def _refresh(self, task: Task, elapsed: float) -> None:
        if elapsed >= SLOW_SECONDS:
            self._announce(task, elapsed)
        share = [f"{task.completed / task.goal:.0%}"] if task.completed and not task.is_overdue else []
        status = ", ".join([*share, f"{_rounded(elapsed)} so far", *_time_left(task, elapsed)])
        if not self._is_terminal:
            if monotonic() >= self._next_line:
                self._say(f"{task.description}: {status}")
        elif elapsed >= (SLOW_SECONDS if task is self._idle else PATIENCE_SECONDS):
            self._bar = self._bar or _started_bar(task.description)
            # Without a total the bar pulses, which suits work whose end is not known.
            total = task.goal if share else None
            self._bar.tasks[0].total = total
            self._bar.update(self._bar.task_ids[0], completed=task.completed, status=status, refresh=True)

    def _announce(self, task: Task, elapsed: float) -> None:
        """Say once that a task is long, and what shortens it. Most end far short of their limit."""
        if task.is_overdue and elapsed < LONG_SECONDS / 2:
            return
        left = task.seconds_left(elapsed)
        if left is None or elapsed + left <= LONG_SECONDS or task.description in self._announced:
            return
        self._announced.add(task.description)
        verb = "may take up to" if task.is_overdue else "will take about"
        advice = f"; shorten it with {' or '.join(self._flags)}" if self._flags else ""
        self._say(f"{task.description}: this {verb} {_rounded(elapsed + left)}{advice}")

    def _say_rows(self) -> None:
        while self._rows and monotonic() >= self._first_row:
            self._say(self._rows.pop(0))

    def _say(self, text: str) -> None:
        self._erase()
        complain(text)
        self._next_line = monotonic() + LINE_SECONDS

    def _erase(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _between_tasks() -> Task:
    return Task("Working", 1, 0)


def _started_bar(description: str) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    bar.add_task(printable(description), total=None, status="")
    bar.start()
    bar.console.show_cursor()  # or Ctrl-C would leave it hidden
    return bar


def _time_left(task: Task, elapsed: float) -> list[str]:
    """Return it in words, or nothing if it is not known."""
    left = task.seconds_left(elapsed)
    return [] if left is None else [f"{'at most' if task.is_overdue else 'about'} {_rounded(left)} left"]


def _rounded(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
