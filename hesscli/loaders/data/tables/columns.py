"""Reads a table's columns into the rows of a model's inputs, its targets and their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np

from hesscli.errors import InputError
from hesscli.loaders import limits
from hesscli.loaders.data.options import NO_WEIGHTS, DataOptions
from hesscli.loaders.data.records import FoundData, Preparation, WantedRows
from hesscli.loaders.data.rows import MemoryArray, Rows, listed, number_in
from hesscli.loaders.data.tables.advice import misfit, refuse_misspellings, require_no_remedy
from hesscli.loaders.data.tables.cells import ColumnGroup, located, read_groups
from hesscli.loaders.data.tables.one_hot import Categories
from hesscli.loaders.data.tables.recorded import with_recorded_columns
from hesscli.loaders.data.tables.roles import (
    Roles,
    Sharing,
    column_roles,
    scaled_columns,
    shared_among,
    weight_named,
)
from hesscli.loaders.data.tables.table import DataTable, table_format
from hesscli.spelling import option

TableSource = Path | MemoryArray


def find_in_table(
    source: TableSource, wanted: WantedRows, options: DataOptions, usual: Preparation
) -> FoundData:
    """Return the rows of each input and output, from the `usual` columns unless an option says otherwise."""
    mentioned = replace(options, features=options.features or usual.features)
    mentioned = replace(mentioned, target=options.target or usual.target)
    table = _open(source, mentioned)
    fix = f"name the inputs, in the model's order, with {option('features')}"
    chosen = with_recorded_columns(table, usual, options, fix)
    chosen = chosen if wanted.targets else replace(chosen, target=())
    try:
        return _find(table, wanted, chosen, usual, advise=True)
    except InputError:
        if not usual.features and (chosen.target or not wanted.targets) and wanted.weights:
            require_no_remedy(_open(source, mentioned), wanted, chosen)
        raise


def new_inputs_in_table(
    source: TableSource, wanted: WantedRows, options: DataOptions, usual: Preparation
) -> FoundData:
    """Return the `usual` columns, wherever they are; or if none are known, those that could be inputs."""
    table = _open(source, replace(options, features=usual.features))
    if usual.features:
        options = with_recorded_columns(table, usual, options, "give it a header with the model's names")
    elif not any(x.is_text for x in wanted.inputs):
        others = [c for c in table.columns if table.is_text(c) or table.is_id(c)] + weight_named(table)
        options = replace(options, drop=tuple(map(table.word, others)))
    return _find(table, wanted, replace(options, target=()), usual, advise=False)


def targets_in_table(
    path: Path, outputs: Sequence[str], options: DataOptions, count: int
) -> tuple[Rows | None, ...]:
    """Return the targets from a table that holds nothing else, for `count` rows of inputs."""
    table = _open(path, replace(options, target=(), features=(), drop=(), one_hot=(), split=None))
    columns = [column for column in table.columns if not (table.is_index(column) or table.is_id(column))]
    if len(outputs) > 1:
        parts = [table.select([output], None) for output in outputs]
    else:
        parts = [columns or list(table.columns)]
    targets = read_groups(table, [_target_group(table, part, options) for part in parts], options.decimal)
    if (found := len(targets[0].values)) == count + (-1 if table.headed else 1):
        advice = f"{'data' if table.headed else 'a header'}, add {option('header', not table.headed)}"
        raise InputError(
            f"{path} has {found:,} rows, and the inputs have {count:,}; if its first row is {advice}"
        )
    return tuple(targets)


def _open(source: TableSource, options: DataOptions) -> DataTable:
    if isinstance(source, MemoryArray):
        from hesscli.loaders.data.tables.parquet import read_frame

        return read_frame(source.source[source.key], options)
    options.refuse("split", to=f"{source}, which is a table")
    match table_format(source):
        case "parquet":
            from hesscli.loaders.data.tables.parquet import read_parquet as read
        case "workbook":
            from hesscli.loaders.data.tables.workbook import read_workbook as read
        case _:
            from hesscli.loaders.data.tables.text import read_text as read
    return read(source, options)


def _find(
    table: DataTable, wanted: WantedRows, options: DataOptions, usual: Preparation, advise: bool
) -> FoundData:
    """Return the chosen columns' rows. `advise`: whether this file takes options, to suggest some."""
    if sum(None in x.shape for x in wanted.inputs) > 1:
        raise InputError(
            f"{table.path} cannot be split among several inputs of variable size; use an .npz file"
        )
    roles = column_roles(table, wanted, options)
    weighted = {index: part for index, part in enumerate(roles.weights) if part}
    ends = [_target_group(table, part, options) for part in roles.targets]
    ends += [ColumnGroup(part, "weights") for part in weighted.values()]
    categories: dict[int, Categories] = {}
    if roles.one_hot:  # the widths are known only once every row has been read
        if any(x.is_text for x in wanted.inputs):
            options.refuse("one_hot", to="a model that looks up its own categories")
        plain = [column for column in roles.features[-1] if column not in roles.one_hot]
        groups = [*(ColumnGroup([column], "categories") for column in roles.one_hot), ColumnGroup(plain)]
        *words, numbers = (rows := read_groups(table, ends + groups, options.decimal))[len(ends) :]
        known = usual.categories.values() or repeat(None)
        categories = dict(zip(roles.one_hot, map(Categories.of, words, known), strict=True))
        drops_first = usual.drops_first if usual.categories else options.drop_first
        if options.drop_first not in (None, drops_first):
            options.refuse("drop_first", to="a model whose categories were packed with other options")
        sharing = _sharing(table, wanted, roles, categories, drops_first, advise)
        if sharing.drops_first and drops_first is None:
            refuse_misspellings(table, categories)
        entries = [_entries(part, categories, sharing.drops_first) for part in sharing.columns]
        inputs = [_encoded(table, part, numbers, plain, categories) for part in entries]
    else:
        options.refuse("drop_first", to=f"a table without {option('one_hot')}")
        sharing = _sharing(table, wanted, roles, {}, None, advise)
        entries, kinds = sharing.columns, zip(sharing.columns, wanted.inputs, strict=True)
        groups = [ColumnGroup(part, "text" if x.is_text else "inputs") for part, x in kinds]
        inputs = (rows := read_groups(table, ends + groups, options.decimal))[len(ends) :]
    features = [column for part in sharing.columns for column in part]
    scaled = scaled_columns(table, features, roles, options)
    masks = [~np.isin(part, scaled) for part in entries]
    preparation = Preparation(
        tuple(map(table.word, features)),
        _words_by_output(table, roles.targets),
        columns=tuple(map(table.word, table.columns)),
        weight_columns=_words_by_output(table, roles.weights) if weighted else (),
        categories={table.word(column): found.names for column, found in categories.items()},
        drops_first=sharing.drops_first,
        scaled_columns=tuple(map(table.word, scaled)) if options.scale_columns else (),
    )
    return FoundData(
        tuple(inputs),
        tuple(rows[: len(roles.targets)]) or (None,) * len(wanted.targets),
        notes=_notes(table, roles, features, categories, sharing.drops_first),
        preparation=preparation,
        from_table=True,
        weights=dict(zip(weighted, rows[len(roles.targets) :], strict=False)),
        unscaled={index: mask for index, mask in enumerate(masks) if mask.any()},
    )


def _sharing(
    table: DataTable,
    wanted: WantedRows,
    roles: Roles,
    categories: Mapping[int, Categories],
    drops_first: bool | None,
    advise: bool,
) -> Sharing:
    """Return the one choice of features whose width is the model's."""
    counts = {column: len(found.names) for column, found in categories.items()}
    fits = [
        fit for choice in roles.features if (fit := shared_among(wanted.inputs, choice, counts, drops_first))
    ]
    if not fits:
        raise misfit(table, wanted, roles, categories, advise)
    if fits[0] != fits[-1]:
        raise InputError(
            f"the model's width does not tell whether the target's column of {table.path} is among its inputs"
            f" too; list them with {option('features')}"
        )
    return fits[0]


def _entries(columns: Sequence[int], categories: Mapping[int, Categories], drops_first: bool) -> list[int]:
    """Return the table's column for each entry of an input's row."""
    return [c for c in columns for _ in (categories[c].names[drops_first:] if c in categories else [c])]


def _encoded(
    table: DataTable,
    entries: Sequence[int],
    numbers: Rows,
    plain: Sequence[int],
    categories: Mapping[int, Categories],
) -> Rows:
    """Return an input's (N, entries) rows, from the `numbers` of the `plain` columns and the categories."""
    limits.check_fits_in_memory(f"{table.path}, once encoded,", 8 * len(numbers.values) * len(entries))
    values, places = np.zeros((len(numbers.values), len(entries))), {c: i for i, c in enumerate(plain)}
    for column, start, width in zip(*np.unique(entries, return_index=True, return_counts=True), strict=True):
        if column in categories:
            categories[column].write(values[:, start : start + width])
        else:
            values[:, start] = numbers.values[:, places[column]]
    return located(table, values, entries)


def _words_by_output(table: DataTable, parts: Sequence[Sequence[int]]) -> tuple[str, ...]:
    """Return what picks these columns again: their names, or for several outputs a list for each."""
    words = [[table.word(column) for column in part] for part in parts]
    return tuple(words[0] if len(words) == 1 else (",".join(part) or NO_WEIGHTS for part in words))


def _notes(
    table: DataTable, roles: Roles, features: Sequence[int], categories: Mapping[int, Categories], drops: bool
) -> tuple[str, ...]:
    notes = [*table.notes, *([] if table.headed else [f"{table.path.name} has no header."]), *roles.notes]
    notes.append(f"Input columns: {listed(table.names[column] for column in features)}.")
    if roles.targets:
        notes[-1] += f" Target: {listed(table.names[column] for part in roles.targets for column in part)}."
    if categories:
        each = "; ".join(found.summary(table.names[column]) for column, found in categories.items())
        dropped = " The first category of each is dropped." if drops else ""
        notes.append(f"One-hot: {each}.{dropped}")
    return tuple(notes)


def _target_group(table: DataTable, columns: Sequence[int], options: DataOptions) -> ColumnGroup:
    has_names = any(number_in(name) is None for names in options.classes.values() for name in names)
    named = len(columns) == 1 and (table.is_text(columns[0]) or (has_names and len(options.classes) == 1))
    return ColumnGroup(columns, "labels" if named else "targets")
