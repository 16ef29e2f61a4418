"""Output files: refused before the work if they cannot be written, and never left half written."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from hesscli.errors import InputError, LimitError

# Entered while a temporary file exists. The command line puts its signal handlers here.
guard_temporary: Callable[[Path], AbstractContextManager[object]] = nullcontext


def require_writable(path: str | Path, inputs: Iterable[str | Path] = (), size: int = 0) -> None:
    """Refuse a path that is one of `inputs`, cannot be written, or has no room for `size` bytes."""
    with _reported(path):
        target = _target(path)
        if target.exists():
            if any(Path(source).exists() and target.samefile(source) for source in inputs):
                raise OSError("it is an input of this command")
            if not os.access(target, os.W_OK):
                raise OSError("the file is read-only")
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
    """Return where the bytes go: through a symbolic link, so that the link survives the rename."""
    named, target = Path(path), Path(os.path.realpath(path))
    if named.exists() and not named.is_file():
        raise OSError("it is a folder" if named.is_dir() else "it is not a regular file")
    if not target.parent.is_dir():
        raise OSError(f"there is no folder {named.parent}")
    return target


@contextmanager
def _temporary_beside(target: Path) -> Iterator[Path]:
    """Yield an empty file on the same file system, for a rename. Unlike `mkstemp`, it respects the umask."""
    temporary = target.with_name(f".hesscli-{os.urandom(6).hex()}{target.suffix}")
    with guard_temporary(temporary):
        try:
            temporary.touch(exist_ok=False)
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def _reported(path: str | Path) -> Iterator[None]:
    """Turn an `OSError` in the block, the system's or ours, into the reason why `path` cannot be written."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise InputError(f"cannot write {path}: {reason}") from error
