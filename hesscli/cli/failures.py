"""The one place where errors become messages and exit statuses."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum

import click
from click.exceptions import Exit, NoArgsIsHelpError

from hesscli.errors import InputError
from hesscli.text import printable

TRACEBACK_VARIABLE = "HESSCLI_TRACEBACK"


class ExitStatus(IntEnum):
    GATE_FAILED = 1
    UNUSABLE = 2
    OUR_FAULT = 3


@contextmanager
def exit_status_of_failures() -> Iterator[None]:
    try:
        yield
    except (Exit, NoArgsIsHelpError):
        raise
    except Exception as error:
        status, message = _explain(error)
        if os.environ.get(TRACEBACK_VARIABLE):
            from traceback import format_exc

            for line in format_exc().splitlines():
                print(printable(line), file=sys.stderr)
        complain(message)
        raise Exit(status) from error


def complain(message: str) -> None:
    """Print one line on standard error. Only indented lines, such as a command to paste, may follow it."""
    lines = re.split(r"\n(?=  )", f"hesscli: {message}")
    if sys.stderr:
        with suppress(OSError):
            print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


def _explain(error: Exception) -> tuple[ExitStatus, str]:
    match error:
        case InputError():
            return ExitStatus.UNUSABLE, str(error)
        case click.UsageError(ctx=context):
            path = context.command_path if context else "hesscli"
            return ExitStatus.UNUSABLE, f"{' '.join(error.format_message().split())} (see `{path} --help`)"
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return ExitStatus.UNUSABLE, "out of memory; try fewer --layers or --rows, or `hesscli spectrum`"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG):
            return ExitStatus.UNUSABLE, f"cannot write the output: {error.strerror}"
    summary = " ".join(f"{type(error).__name__}: {error}".split())
    return ExitStatus.OUR_FAULT, f"internal error ({summary}); set {TRACEBACK_VARIABLE}=1 for the traceback"
