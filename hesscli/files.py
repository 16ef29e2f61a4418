"""Output files: refused before the work if they cannot be written, and never left half written."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hesscli.errors import InputError, LimitError

_unfinished: set[Path] = set()


def require_writable(path: str | Path, inputs: Iterable[str | Path] = (), size: int = 0) -> None:
    """Refuse a path that is one of `inputs`, cannot be written, or has no room for `size` bytes."""
    with _reported(path):
        target = _target(path)
        if target.exists():
            if any(Path(source).exists() and target.samefile(source) for source in inputs):
                raise InputError(f"cannot write {path}: it is an input of this command")
            if not os.access(target, os.W_OK):
                raise InputError(f"cannot write {path}: the file is read-only")
        _create_beside(target).unlink()
        free = shutil.disk_usage(target.parent).free
    if size > free:
        raise LimitError(
            f"cannot write {path}: it needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
        )


@contextmanager
def atomic_output(path: str | Path) -> Iterator[Path]:
    """Yield an empty temporary file with `path`'s suffix, which becomes `path` if the block succeeds."""
    with _reported(path):
        target = _target(path)
        temporary = _create_beside(target)
        try:
            _unfinished.add(temporary)
            yield temporary
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
            _unfinished.discard(temporary)


def discard_unfinished() -> None:
    """For a process that is about to end without unwinding."""
    for temporary in _unfinished.copy():
        temporary.unlink(missing_ok=True)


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


def _create_beside(target: Path) -> Path:
    """A rename is atomic only within one file system. Unlike `mkstemp`, `touch` respects the umask."""
    temporary = target.with_name(f".hesscli-{os.urandom(6).hex()}{target.suffix}")
    temporary.touch(exist_ok=False)
    return temporary


@contextmanager
def _reported(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise InputError(f"cannot write {path}: {reason}") from error
