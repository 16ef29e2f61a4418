"""Settings of the whole process, made only when hesscli is the program and never when it is a library."""

import codecs
import gc
import io
import locale
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def owning_the_process() -> Iterator[None]:
    _write_what_the_locale_can_show()
    # By default SIGTERM skips `finally` blocks, and would leave a temporary file behind.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        gc.freeze()  # spares the interpreter a last search of every imported object for cycles


def _write_what_the_locale_can_show() -> None:
    """Python writes UTF-8 even in the C locale, and otherwise fails on a name that it cannot encode."""
    is_ascii = codecs.lookup(locale.getencoding()).name == "ascii"
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="ascii" if is_ascii else None, errors="backslashreplace")
