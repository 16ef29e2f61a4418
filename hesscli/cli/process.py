"""Settings of the whole process, which the command line makes and the Python API never does."""

import codecs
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


@contextmanager
def owning_the_process() -> Iterator[None]:
    _write_what_the_locale_can_show()
    # OpenBLAS's threads spin for 2^26 cycles or more after loading and after each call, on our cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # By default SIGTERM skips `finally` blocks, and would leave a temporary file behind.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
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


def _write_what_the_locale_can_show() -> None:
    """Python writes UTF-8 even in the C locale, and otherwise fails on a name that it cannot encode."""
    is_ascii = codecs.lookup(locale.getencoding()).name == "ascii"
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="ascii" if is_ascii else None, errors="backslashreplace")
