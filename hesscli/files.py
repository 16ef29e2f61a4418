"""Output files: refused before the work if they cannot be written, and never left half written."""

import os
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hesscli.errors import InputError, LimitError


def require_writable(path: str | Path, inputs: Iterable[str | Path] = (), size: int = 0) -> None:
    """Refuse a path that is one of `inputs`, cannot be written, or has no room for `size` bytes."""
    with _reported(path):
        target = _target(path)
        if target.exists():
            if any(Path(source).exists() and target.samefile(source) for source in inputs):
                raise InputError(f"cannot write {path}: it is an input of this command")
            if not os.access(target, os.W_OK):
                raise InputError(f"cannot write {path}: the file is read-only")
        with _temporary_beside(target) as trial:
            free = shutil.disk_usage(trial.parent).free
    if size > free:
        raise LimitError(
            f"cannot write {path}: it needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
        )


@contextmanager
def atomic_output(path: str | Path) -> Iterator[Path]:
    """Yield an empty temporary file with `path`'s suffix, which becomes `path` if the block succeeds."""
    with _reported(path):
        target = _target(path)
        with _temporary_beside(target) as temporary:
            yield temporary
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)


def _target(path: str | Path) -> Path:
    """Where the bytes go: through a symbolic link, so that the link survives the rename."""
    named, target = Path(path), Path(os.path.realpath(path))
    if named.exists() and not named.is_file():
        raise InputError(
            f"cannot write {path}: it is {'a folder' if named.is_dir() else 'not a regular file'}"
        )
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {named.parent}")
    return target


@contextmanager
def _temporary_beside(target: Path) -> Iterator[Path]:
    """A rename is atomic only within one file system. Unlike `mkstemp`, `touch` respects the umask."""
    temporary = target.with_name(f".hesscli-{os.urandom(6).hex()}{target.suffix}")
    with _removed_if_killed(temporary):
        temporary.touch(exist_ok=False)
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def _removed_if_killed(temporary: Path) -> Iterator[None]:
    """A signal that has no handler ends the process without running `finally` blocks."""

    def remove_and_die(number: int, frame: object) -> None:
        temporary.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) == signal.SIG_DFL:
                    restore.callback(signal.signal, number, signal.signal(number, remove_and_die))
        yield


@contextmanager
def _reported(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise InputError(f"cannot write {path}: {reason}") from error
