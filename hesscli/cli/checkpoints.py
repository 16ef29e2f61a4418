"""Undoes a shell's order of numbered files, in which `epoch-10` comes before `epoch-2`."""

import re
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
    return tuple(sorted(paths, key=lambda path: [*map(float, _NUMBER.findall(str(path)))]))
