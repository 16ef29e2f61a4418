"""Which columns the words of `--target`, `--features` and `--drop` mean."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from hesscli.errors import InputError
from hesscli.loaders.data.column_names import loose
from hesscli.loaders.data.options import split_list
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.data.tables.heading import is_numeric
from hesscli.loaders.data.tables.table import Table, tidy

_POSITIONS = re.compile(r"(\d{1,9})(?:-(\d{0,9}))?")
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_ID_NAME = re.compile(r"(?i:id|idx|index|row|#|no\.?|.*[ _.]id)|.*[a-z]I[dD]")


def columns_for(words: Sequence[str], table: Table, flag: str) -> list[int]:
    """Each word is a name, a position from 1, a range such as 2-5, `last`, a pattern, or a list of those."""
    by_name: dict[str, list[int]] = {}
    for column, name in enumerate(table.names):
        by_name.setdefault(name, []).append(column)
    return [
        column
        for word in split_list(tuple(words), by_name)
        for column in _columns(tidy(word), table, by_name, flag)
    ]


def is_text(table: Table, column: int) -> bool:
    cells = [cell for cell in table.sample[column] if cell]
    return 2 * sum(map(is_numeric, cells)) < len(cells)


def is_index(table: Table, column: int) -> bool:
    """The row labels that pandas and R save in a column without a name."""
    name = table.names[column]
    return bool(_INDEX_NAME.fullmatch(name)) and (
        name.startswith("__") or is_text(table, column) or all(map(str.isdecimal, table.sample[column]))
    )


def is_id(table: Table, column: int) -> bool:
    cells = table.sample[column]
    distinct_whole_numbers = len(set(cells)) == len(cells) > 2 and all(map(str.isdecimal, cells))
    return distinct_whole_numbers and bool(_ID_NAME.fullmatch(table.names[column]))


def _reworded(word: str, table: Table) -> list[int]:
    """A pattern's brackets and a range's dash are not separators."""
    if _POSITIONS.fullmatch(word) or word == "-1":
        return []
    same_letters = [c for c, name in enumerate(table.names) if name.casefold() == word.casefold()]
    if same_letters or "[" in word:
        return same_letters
    return [column for column, name in enumerate(table.names) if loose(name) == loose(word)]


def _columns(word: str, table: Table, by_name: dict[str, list[int]], flag: str) -> list[int]:
    named = by_name.get(word) or _reworded(word, table)
    if len(named) > 1:
        positions = listed(str(column + 1) for column in named)
        raise InputError(
            f"{flag} {quoted(word)} could be any of columns {positions} of {table.path}; give its position"
        )
    if named:
        return named
    width = len(table.names)
    if word in ("last", "-1"):
        return [width - 1]
    if span := _POSITIONS.fullmatch(word):
        first, last = int(span[1]), int(span[1] if span[2] is None else span[2] or width)
        if table.headed and any(map(str.isdecimal, table.names)):  # the numbers are names, as pandas's are
            ends = [by_name.get(str(end), [width])[0] + 1 for end in (first, last)]
            first, last = ends[0], width if span[2] == "" else ends[1]
        if 1 <= first <= last <= width:
            return list(range(first - 1, last))
    elif matches := [
        c for c, name in enumerate(table.names) if fnmatchcase(name.casefold(), word.casefold())
    ]:
        return matches
    if table.headed:
        columns = f"its columns are {listed(map(quoted, table.names))}"
    else:
        columns = f"it has no header (or add --header), so give a position from 1 to {width}"
    raise InputError(f"{flag} {quoted(word)} is not a column of {table.path}: {columns}")
