"""Ctrl-C and SIGTERM end the program promptly, and leave no partial file."""

import os
import signal
import sys
import threading
import time

from hesscli.cli.failures import complain
from hesscli.files import discard_unfinished

_GRACE_SECONDS = 1.0
_CLEAR_THE_BAR = "\r\x1b[K\x1b[?25h"  # erase the line and show the cursor


def stop_on_signals() -> None:
    # By default SIGTERM skips `finally` blocks, and would leave a temporary file behind.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if os.name == "posix":
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        threading.Thread(target=_stop_if_stuck, args=(reader,), daemon=True).start()


def _stop_if_stuck(signals: int) -> None:
    """Python acts on a signal only between calls, and one call of LAPACK can take minutes."""
    while (number := os.read(signals, 1)[0]) not in (signal.SIGINT, signal.SIGTERM):
        continue
    time.sleep(_GRACE_SECONDS)
    discard_unfinished()
    if sys.stderr and sys.stderr.isatty():
        sys.stderr.write(_CLEAR_THE_BAR)
    complain("interrupted")
    os._exit(128 + number)
