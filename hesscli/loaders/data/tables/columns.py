"""Shares a table's columns among a model's inputs and outputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod
from pathlib import Path

from hesscli.errors import InputError
from hesscli.loaders.data.following import with_recorded_columns
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.records import FoundData, Preparation
from hesscli.loaders.data.rows import Rows, listed, number_in, shape_text
from hesscli.loaders.data.tables.cells import ColumnGroup, read_groups
from hesscli.loaders.data.tables.table import DataTable, table_format
from hesscli.network.records import Input
from hesscli.spelling import option


def find_in_table(
    path: Path, inputs: Sequence[Input], outputs: Sequence[str], options: DataOptions, usual: Preparation
) -> FoundData:
    """Return the rows of each input and output, from the `usual` columns unless an option says otherwise."""
    features, target = options.features or usual.features, options.target or usual.target
    table = _open(path, replace(options, features=features, target=target))
    fix = f"name the inputs, in the model's order, with {option('features')}"
    chosen = with_recorded_columns(table, usual, options, fix)
    return _find(table, inputs, outputs, chosen if outputs else replace(chosen, target=()), advise=True)


def new_inputs_in_table(
    path: Path, inputs: Sequence[Input], usual: Preparation, options: DataOptions
) -> FoundData:
    """Return the `usual` columns, wherever they are; or if none are known, the numeric ones."""
    table = _open(path, replace(options, features=usual.features))
    if usual.features:
        options = with_recorded_columns(table, usual, options, "give it a header with the model's names")
    else:
        others = [table.word(c) for c in table.columns if table.is_text(c) or table.is_id(c)]
        options = replace(options, drop=tuple(others))
    return _find(table, inputs, (), replace(options, target=()), advise=False)


def targets_in_table(
    path: Path, outputs: Sequence[str], options: DataOptions, count: int
) -> tuple[Rows | None, ...]:
    """Return the targets from a table that holds nothing else, for `count` rows of inputs."""
    table = _open(path, replace(options, target=(), features=(), drop=(), split=None))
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


def _open(path: Path, options: DataOptions) -> DataTable:
    options.refuse("split", to=f"{path}, which is a table")
    match table_format(path):
        case "parquet":
            from hesscli.loaders.data.tables.parquet import read_parquet as read
        case "workbook":
            from hesscli.loaders.data.tables.workbook import read_workbook as read
        case _:
            from hesscli.loaders.data.tables.text import read_text as read
    return read(path, options)


def _find(
    table: DataTable, inputs: Sequence[Input], outputs: Sequence[str], options: DataOptions, advise: bool
) -> FoundData:
    """Return the chosen columns' rows. `advise`: whether this file takes options, to suggest some."""
    targets = _target_columns(table, outputs, options)
    all_targets = [column for part in targets for column in part]
    features, notes = _feature_columns(table, inputs, all_targets, options)
    spans = _spans(table, inputs, features, bool(outputs and not targets), advise)
    groups = [ColumnGroup(features[span]) for span in spans]
    groups += [_target_group(table, part, options) for part in targets]
    rows = read_groups(table, groups, options.decimal)
    target_words = [[table.word(column) for column in part] for part in targets]
    summary = f"Input columns: {listed(table.names[column] for column in features)}."
    if targets:
        summary += f" Target: {listed(table.names[column] for column in all_targets)}."
    preparation = Preparation(
        tuple(map(table.word, features)),
        tuple(target_words[0] if len(targets) == 1 else map(",".join, target_words)),
        columns=tuple(map(table.word, table.columns)),
    )
    headless = [] if table.headed else [f"{table.path.name} has no header."]
    return FoundData(
        tuple(rows[: len(spans)]),
        tuple(rows[len(spans) :]) or (None,) * len(outputs),
        notes=(*table.notes, *headless, *notes, summary),
        preparation=preparation,
        from_table=True,
    )


def _target_columns(table: DataTable, outputs: Sequence[str], options: DataOptions) -> list[list[int]]:
    """Return the columns of each output, or of none."""
    if not options.target:
        return []
    parts = [table.select([word], "target") for word in options.target]
    columns = [column for part in parts for column in part]
    _refuse_repeats(table, columns, option("target"))
    if len(outputs) == 1:
        return [columns]
    if len(parts) == len(outputs):
        return parts
    if len(columns) == len(outputs):
        return [[column] for column in columns]
    each = option("target", "COLUMNS")
    raise InputError(f"give one {each} for each of the outputs, in order: {listed(outputs)}")


def _feature_columns(
    table: DataTable, inputs: Sequence[Input], targets: Sequence[int], options: DataOptions
) -> tuple[list[int], list[str]]:
    dropped = table.select(options.drop, "drop")
    if both := set(dropped) & set(targets):
        label = table.label(min(both))
        raise InputError(f"column {label} is in both {option('drop')} and {option('target')}")
    if options.features:
        chosen = table.select(options.features, "features")
        if dropped and set(dropped).isdisjoint(chosen):
            options.refuse("drop", to=f"columns that {option('features')} already leaves out")
        chosen = [column for column in chosen if column not in dropped]
        _refuse_repeats(table, [*chosen, *targets], f"{option('features')} and {option('target')}")
        return chosen, []
    taken = {*dropped, *targets}
    left = [column for column in table.columns if column not in taken]
    indexes = [column for column in left if table.is_index(column)]
    chosen = [column for column in left if column not in indexes]
    if len(inputs) > 1:
        return _columns_named_for(inputs, table, chosen), []
    _refuse_ambiguous(table, chosen)
    return chosen, [f"Column {table.label(c)} is a saved row index, and is left out." for c in indexes]


def _columns_named_for(inputs: Sequence[Input], table: DataTable, columns: Sequence[int]) -> list[int]:
    by_name = {table.word(column).casefold(): column for column in columns}
    if not all(x.name.casefold() in by_name for x in inputs):
        takes = listed(f"{x.name} {shape_text(x.shape)}" for x in inputs)
        fix = f"list their columns in that order with {option('features')}"
        raise InputError(f"the model has several inputs, {takes}: {fix}")
    return [by_name[x.name.casefold()] for x in inputs]


def _refuse_ambiguous(table: DataTable, features: Sequence[int]) -> None:
    """Refuse the columns that are inputs only if the user says so."""
    chosen = set(features)
    for column in features:
        twins = [other + 1 for other in table.by_name[table.names[column]] if other in chosen]
        if len(twins) > 1:
            raise InputError(
                f"columns {twins[0]} and {twins[1]} of {table.path} are both named {table.label(column)};"
                f" rename one, or choose by position with {option('drop')} or {option('features')}"
            )
        if table.is_id(column):
            drop = option("drop", table.word(column))
            raise InputError(
                f"column {table.label(column)} of {table.path} looks like a row number: add {drop},"
                f" or list it in {option('features')} if the model was trained on it"
            )


def _refuse_repeats(table: DataTable, columns: Sequence[int], where: str) -> None:
    for column, count in Counter(columns).items():
        if count > 1:
            raise InputError(f"column {table.label(column)} is given twice in {where}")


def _spans(
    table: DataTable, inputs: Sequence[Input], features: Sequence[int], needs_target: bool, advise: bool
) -> list[slice]:
    """Return each input's part of the features. One input of open size takes what the others leave."""
    sizes = [prod(size or 1 for size in x.shape) for x in inputs]
    open_ones = [index for index, x in enumerate(inputs) if None in x.shape]
    if len(open_ones) > 1:
        raise InputError(f"{table.path} cannot be shared among several inputs of open size; use an .npz file")
    spare = len(features) - sum(sizes)
    if open_ones and spare > 0 and spare % sizes[open_ones[0]] == 0:
        sizes[open_ones[0]] += spare
    elif spare:
        takes = " and ".join(shape_text(x.shape) for x in inputs)
        raise InputError(
            f"{table.path} gives inputs of shape {shape_text((len(features),))}"
            f" ({listed(table.names[column] for column in features)}), and the model takes {takes}"
            + (f"; {_advice(table, features, spare, needs_target)}" if advise else "")
        )
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _advice(table: DataTable, features: Sequence[int], spare: int, needs_target: bool) -> str:
    """Return what would mend a table with `spare` more columns than the model takes."""
    if spare < 0:
        return f"check {option('target')}, {option('drop')} and {option('features')}"
    text = [column for column in features if table.is_text(column)]
    if needs_target:
        return f"name the target column, as in {option('target', table.word((text or features)[-1]))}"
    if text:
        return f"leave out the text with {option('drop', ','.join(map(table.word, text[:8])))}"
    return f"leave columns out with {option('drop')}, or choose them with {option('features')}"


def _target_group(table: DataTable, columns: Sequence[int], options: DataOptions) -> ColumnGroup:
    has_names = any(number_in(name) is None for names in options.classes.values() for name in names)
    named = len(columns) == 1 and (table.is_text(columns[0]) or (has_names and len(options.classes) == 1))
    return ColumnGroup(columns, is_target=True, is_text=named)
