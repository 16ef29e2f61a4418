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
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TextIO


@contextmanager
def owning_the_process() -> Iterator[None]:
    sys.stdout, sys.stderr = _prepared(sys.stdout), _prepared(sys.stderr)
    # OpenBLAS's threads spin for 2^26 cycles or more after loading and after each call, on our cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    _keep_freed_memory()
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
    """What an import creates lives as long as the process, so searching it for garbage is time lost."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _keep_freed_memory() -> None:
    """glibc unmaps a thread's spare heap after every Hessian product, and the next one faults it in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for setting, mebibytes in ((trim_threshold, 64), (top_pad, 64), (mmap_threshold, 32)):
            mallopt(setting, mebibytes << 20)


def _prepared(stream: TextIO) -> TextIO:
    """Python writes UTF-8 even in the C locale, and by default fails on a name that it cannot encode."""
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
