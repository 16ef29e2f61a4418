"""A progress bar on standard error, if that is a terminal, for work that proves long."""

import sys
import threading
from contextlib import AbstractContextManager
from time import monotonic

from hesscli.progress import Advance, shown_by
from hesscli.text import printable

PATIENCE_SECONDS = 0.5
_REFRESH_SECONDS = 0.1


def progress_bars() -> AbstractContextManager[None]:
    return shown_by(_Bar if sys.stderr and sys.stderr.isatty() else None)


class _Bar(threading.Thread):
    """Waits before it draws, so that quick work shows nothing and never imports rich."""

    def __init__(self, description: str, total: float) -> None:
        super().__init__(daemon=True)
        self.description, self.total = description, total
        self.completed = 0.0
        self.finished = threading.Event()
        self._counting = threading.Lock()

    def __enter__(self) -> Advance:
        self.start()
        return self.advance

    def __exit__(self, *_: object) -> None:
        self.finished.set()
        self.join()

    def advance(self, amount: float) -> None:
        with self._counting:
            self.completed += amount

    def run(self) -> None:
        started = monotonic()
        if self.finished.wait(PATIENCE_SECONDS):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[seconds]:.0f} s"),
        )
        bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
        # Without a total the bar pulses, which suits one long call that cannot report.
        task = bar.add_task(printable(self.description), total=None, seconds=PATIENCE_SECONDS)
        with bar:
            bar.console.show_cursor()  # or Ctrl-C would leave it hidden
            while not self.finished.wait(_REFRESH_SECONDS):
                total = self.total if self.completed else None
                bar.update(task, total=total, completed=self.completed, seconds=monotonic() - started)
                bar.refresh()
