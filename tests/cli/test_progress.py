"""What standard error shows while a command works. Waits end on the awaited text, never on the clock."""

import io
import sys
import threading

import pytest

from hesscli import progress
from hesscli.api import spectrum
from hesscli.cli import progress_bar
from tests.cli.models import random_model
from tests.commands import run


class Screen(io.StringIO):
    def __init__(self, is_terminal, awaited):
        super().__init__()
        self.isatty, self.awaited, self.shown = lambda: is_terminal, awaited, threading.Event()

    def write(self, text):
        if self.awaited in text:
            self.shown.set()
        return super().write(text)


@pytest.fixture
def screen(monkeypatch):
    def install(is_terminal, awaited="", **seconds):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", Screen(is_terminal, awaited))
        for name, value in ({"LONG_SECONDS": 60} | seconds).items():
            monkeypatch.setattr(progress_bar, name, value)
        return sys.stderr

    return install


@pytest.mark.parametrize(("is_terminal", "wait"), [(True, "PATIENCE_SECONDS"), (False, "FIRST_LINE_SECONDS")])
@pytest.mark.parametrize(("usual", "left"), [(None, "about"), (1, "at most")])
def test_slow_work_shows_the_time_left(screen, is_terminal, wait, usual, left):
    shown = screen(is_terminal, "s left", **{wait: 0}, LINE_SECONDS=0)
    with progress_bar.progress_bars(), progress.task("[bold]Work", 4, usual) as advance:
        advance(2)
        assert shown.shown.wait(30)
    text = shown.getvalue()
    assert "[bold]Work" in text and f"so far, {left} " in text
    assert (("50%" in text), ("\x1b" in text)) == (usual is None, is_terminal)


def test_work_outside_any_task_is_not_silent(screen):
    shown = screen(False, "hesscli: Working", FIRST_LINE_SECONDS=0)
    with progress_bar.progress_bars():
        assert shown.shown.wait(30)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_quick_work_shows_nothing(screen, is_terminal):
    shown = screen(is_terminal, PATIENCE_SECONDS=60)
    with progress_bar.progress_bars(), progress.task("Work", 4, flops=1e9) as advance:
        advance(2)
        assert not shown.shown.wait(0.2)


def test_work_that_proves_long_says_so_once(screen):
    shown = screen(False, "will take", SLOW_SECONDS=0)
    with progress_bar.progress_bars(["--rows"]), progress.task("Work", 1e6) as advance:
        advance(1)
        assert shown.shown.wait(30)
    assert shown.getvalue().count("; shorten it with --rows\n") == 1


@pytest.mark.parametrize(("elapsed", "is_said"), [(8, False), (40, True)])
def test_a_distant_limit_is_announced_only_once_the_work_is_long(screen, elapsed, is_said):
    shown = screen(False)
    progress_bar._Watcher([])._announce(progress.Task("Search", 2000, 80, completed=100), elapsed)
    assert ("may take up to" in shown.getvalue()) == is_said


def test_work_that_is_counted_long_says_so_first(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_FLOPS_PER_SECOND", 1)
    result = run("spectrum", random_model(tmp_path / "m.h5"), "--route", "products", "--json")
    assert result.stderr.startswith("hesscli: Eigenvalues: this will take about ")
    assert result.stderr.splitlines()[0].endswith("shorten it with --rows or --layers")


def test_each_model_of_a_sweep_prints_its_row_before_the_next_begins(tmp_path, monkeypatch):
    analysed = spectrum._analysed
    monkeypatch.setattr(progress_bar, "FIRST_ROW_SECONDS", 0)
    monkeypatch.setattr(
        spectrum, "_analysed", lambda *given: print("begun", file=sys.stderr) or analysed(*given)
    )
    paths = [random_model(tmp_path / f"epoch-{epoch}.h5") for epoch in (1, 2)]
    lines = run("spectrum", *paths, "--top", 1, "--json").stderr.splitlines()
    assert lines[::2] == ["begun"] * 2
    for line, path in zip(lines[1::2], paths, strict=True):
        assert line.startswith(f"hesscli: {path}: loss ") and ", top " in line


def test_so_does_each_model_of_a_slow_check(tmp_path, monkeypatch):
    monkeypatch.setattr(progress_bar, "FIRST_ROW_SECONDS", 0)
    path = random_model(tmp_path / "m.h5")
    assert run("check", path, path).stderr.count(f"{path}: passed (") == 2
