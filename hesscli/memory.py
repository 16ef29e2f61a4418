"""How much memory this process may use: the least of the machine's, its cgroups' and `ulimit -v`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path, PurePosixPath

# What is mapped differs by a few megabytes from run to run. Counting it in steps keeps routes repeatable.
_MAPPED_STEP = 256 << 20
_NO_LIMIT = 1 << 63

# In mountinfo: the cgroup that is mounted, where, and after the dash the type, the source and the options.
_MOUNT = re.compile(r"^(?:\S+ ){3}(\S+) (\S+) .* - (?:(cgroup2) |cgroup \S+ \S*\bmemory\b)", re.MULTILINE)
_OWN_V1 = re.compile(r"^\d+:[^:]*\bmemory\b[^:]*:(.+)$", re.MULTILINE)
_OWN_V2 = re.compile(r"^0::(.+)$", re.MULTILINE)
# Version 1 states the least limit of all the ancestors, even those that a container cannot see.
_LIMIT_FILES = {
    "memory.max": r"\A(\d+)",
    "memory.limit_in_bytes": r"\A(\d+)",
    "memory.stat": r"hierarchical_memory_limit (\d+)",
}


def total_bytes() -> int:
    """Return the memory to plan with. It ignores other processes, so a plan is the same on every run."""
    import psutil

    return min(psutil.virtual_memory().total, cgroup_limit(), _address_space_left(_MAPPED_STEP))


def free_bytes() -> int:
    """Return what could be allocated now. A cgroup's own count would include cache that it can give up."""
    import psutil

    in_cgroup = max(cgroup_limit() - psutil.Process().memory_info().rss, 0)
    return min(psutil.virtual_memory().available, in_cgroup, _address_space_left(1))


def cgroup_limit(root: Path = Path("/")) -> int:
    """Return the least limit of this process's cgroup and its ancestors, in bytes, under version 1 or 2."""
    limits = (
        re.search(pattern, _text(folder / name))
        for folder in _cgroup_folders(root)
        for name, pattern in _LIMIT_FILES.items()
    )
    return min((int(limit[1]) for limit in limits if limit), default=_NO_LIMIT)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yield the cgroups' folders. A container mounts only part of the path that /proc/self/cgroup gives."""
    memberships = _text(root / "proc/self/cgroup")
    for mounted, mount_point, is_v2 in _MOUNT.findall(_text(root / "proc/self/mountinfo")):
        for own in map(PurePosixPath, (_OWN_V2 if is_v2 else _OWN_V1).findall(memberships)):
            inner = own.relative_to(mounted) if own.is_relative_to(mounted) else PurePosixPath()
            yield from (root / mount_point.lstrip("/") / folder for folder in (inner, *inner.parents))


def _address_space_left(step: int) -> int:
    """Return `ulimit -v` less what is mapped, which is rounded up to a multiple of `step`."""
    import psutil

    process = psutil.Process()
    if not psutil.LINUX or (limit := process.rlimit(psutil.RLIMIT_AS)[0]) == psutil.RLIM_INFINITY:
        return _NO_LIMIT
    return max(limit - step * ceil(process.memory_info().vms / step), 0)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
