"""Settings of the whole process, which the command line makes and the Python API never does."""

import codecs
import ctypes
import gc
import io
import locale
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from hesscli import files


@contextmanager
def owning_the_process() -> Iterator[None]:
    sys.stdout, sys.stderr = _prepared(sys.stdout), _prepared(sys.stderr)
    # OpenBLAS's threads spin for 2^26 cycles or more after loading and after each call, on our cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    files.guard_temporary = _removed_if_killed
    # A notebook passes on its own backend, and Matplotlib refuses to start where that is not installed.
    os.environ["MPLBACKEND"] = "svg"
    # Python acts on Ctrl-C only between calls, and one call of LAPACK can take minutes.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a script's background job
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        gc.freeze()  # spares the interpreter a last search of every imported object for cycles


@cache
def import_quickly(name: str) -> ModuleType:
    """Return a command's module, and make the settings that need what it imports."""
    # What an import creates lives as long as the process, so searching it for garbage is time lost. Of
    # 0.44 s for `exact` on a sample model, freezing saves 0.06 s, and pausing the collector 0.02 s more.
    gc.disable()
    try:
        module = import_module(name)
    finally:
        gc.freeze()
        gc.enable()
    _tune_libraries()
    return module


@cache
def _tune_libraries() -> None:
    import logging

    import numpy as np

    from hesscli import threads

    # Both log a traceback for a lost connection, which we recover from or report in one line.
    for name in ("distributed.client", "distributed.batched"):
        logging.getLogger(name).disabled = True
    # All threads share one heap, on huge pages, that is not given back: a page fault costs more than the
    # page's arithmetic. NumPy asks for huge pages under any large array, and the request outlives it.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # from malloc.h
        kept = threads.count() * (128 << 20)
        for setting, value in ((trim_threshold, 2 * kept), (mmap_threshold, 32 << 20), (arena_max, 1)):
            mallopt(setting, value)
        _ = [np.empty(30 << 20, np.uint8) for _ in range(kept >> 25)]  # never touched
        threads.workspace_bytes = 0


@contextmanager
def _removed_if_killed(temporary: Path) -> Iterator[None]:
    """Remove a file on a signal that has no handler, which would end the process without `finally` blocks."""

    def remove_and_die(number: int, frame: object) -> None:
        temporary.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.signal(number, remove_and_die))
        yield


def _prepared(stream: TextIO) -> TextIO:
    """Return the stream in the locale's encoding, escaping any name that it cannot encode."""
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    encoding = "ascii" if codecs.lookup(locale.getencoding()).name == "ascii" else stream.encoding
    buffer = (
        stream.buffer if stream.isatty() else io.BufferedWriter(_Outlet(stream.fileno(), "w", closefd=False))
    )
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)


class _Outlet(io.FileIO):
    """A reader that has gone, as `head` does, changes neither the files written nor the exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())  # or the flush at exit would fail too
            if isinstance(error, BrokenPipeError):
                return len(data)
            raise
