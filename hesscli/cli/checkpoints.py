"""Undoes a shell's order of numbered files, in which `epoch-10` comes before `epoch-2`."""

import re
from glob import escape, glob
from os.path import commonprefix
from pathlib import Path

_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")


def in_numeric_order(paths: tuple[Path, ...]) -> tuple[Path, ...]:
    """Return the paths by their numbers, if only those differ and the order is a shell's; else as given."""
    names = [str(path) for path in paths]
    if len({_NUMBER.sub("0", name) for name in names}) > 1:
        return paths
    # Outside the C locale, a shell may pass over punctuation.
    if names not in (sorted(names), sorted(names, key=lambda name: re.sub(r"[\W_]", "", name))):
        return paths
    if len(names) < 2 or _were_picked(names):
        return paths
    return tuple(sorted(paths, key=lambda path: [*map(float, _NUMBER.findall(str(path)))]))


def _were_picked(names: list[str]) -> bool:
    """Return whether even the narrowest wildcard for these files would have found another of their kind."""
    start = commonprefix(names)  # noqa: RUF071 (by character, as a wildcard matches)
    end = commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    others = set(glob(f"{escape(start)}*{escape(end)}")).difference(names)  # noqa: PTH207 (it may be absolute)
    return _NUMBER.sub("0", names[0]) in {_NUMBER.sub("0", name) for name in others}
