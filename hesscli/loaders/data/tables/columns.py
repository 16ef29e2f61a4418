"""Shares a table's columns among a model's inputs and outputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod
from pathlib import Path

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.records import FoundData, Preparation
from hesscli.loaders.data.rows import Rows, listed, number_in, shape_text
from hesscli.loaders.data.tables.reading import Group, open_table, read_groups
from hesscli.loaders.data.tables.recorded import with_recorded_columns
from hesscli.loaders.data.tables.selection import columns_for, is_id, is_index, is_text
from hesscli.loaders.data.tables.table import Table
from hesscli.network.records import Input


def find_in_table(
    path: Path, inputs: Sequence[Input], outputs: Sequence[str], options: DataOptions, usual: Preparation
) -> FoundData:
    """The `usual` columns are the features and the target, unless a flag says otherwise."""
    table = open_table(
        path,
        replace(options, features=options.features or usual.features, target=options.target or usual.target),
    )
    fix = "name the inputs, in the model's order, with --features"
    chosen = with_recorded_columns(table, usual, options, fix)
    return _find(table, inputs, outputs, chosen if outputs else replace(chosen, target=()))


def new_inputs_in_table(
    path: Path, inputs: Sequence[Input], usual: Preparation, options: DataOptions
) -> FoundData:
    """The `usual` columns in any order and among any others; where none are known, the numeric ones."""
    table = open_table(path, replace(options, features=usual.features))
    if usual.features:
        options = with_recorded_columns(table, usual, options, "give it a header with the model's names")
    else:
        others = [table.word(c) for c in range(len(table.names)) if is_text(table, c) or is_id(table, c)]
        options = replace(options, drop=tuple(others))
    return _find(table, inputs, (), replace(options, target=()), advise=False)


def targets_in_table(
    path: Path, outputs: Sequence[str], options: DataOptions, count: int
) -> tuple[Rows | None, ...]:
    """From a table that holds nothing else, for `count` rows of inputs."""
    table = open_table(path, replace(options, target=(), features=(), drop=(), split=None))
    columns = [
        column for column in range(len(table.names)) if not (is_index(table, column) or is_id(table, column))
    ]
    if len(outputs) > 1:
        parts = [columns_for([output], table, "the output") for output in outputs]
    else:
        parts = [columns or list(range(len(table.names)))]
    targets = read_groups(table, [_target_group(table, part, options) for part in parts], options.decimal)
    if (found := len(targets[0].values)) == count + (-1 if table.headed else 1):
        advice = "data, add --no-header" if table.headed else "a header, add --header"
        raise InputError(
            f"{path} has {found:,} rows, and the inputs have {count:,}; if its first row is {advice}"
        )
    return tuple(targets)


def _find(
    table: Table, inputs: Sequence[Input], outputs: Sequence[str], options: DataOptions, advise: bool = True
) -> FoundData:
    """`advise`: whether this file takes flags, so that a refusal can suggest some."""
    targets = _target_columns(table, outputs, options)
    features, notes = _feature_columns(
        table, inputs, [column for part in targets for column in part], options
    )
    advice = _advice(table, features, needs_target=bool(outputs and not targets)) if advise else ""
    spans = _spans(table, inputs, features, advice)
    groups = [Group(features[span]) for span in spans]
    groups += [_target_group(table, part, options) for part in targets]
    rows = read_groups(table, groups, options.decimal)
    target_words = [[table.word(column) for column in part] for part in targets]
    summary = f"Input columns: {listed(table.names[column] for column in features)}."
    if targets:
        summary += f" Target: {listed(table.names[column] for part in targets for column in part)}."
    preparation = Preparation(
        tuple(map(table.word, features)),
        tuple(target_words[0] if len(targets) == 1 else map(",".join, target_words)),
        columns=tuple(map(table.word, range(len(table.names)))),
    )
    return FoundData(
        tuple(rows[: len(spans)]),
        tuple(rows[len(spans) :]) or (None,) * len(outputs),
        notes=(
            *table.notes,
            *([] if table.headed else [f"{table.path.name} has no header."]),
            *notes,
            summary,
        ),
        preparation=preparation,
        from_table=True,
    )


def _target_columns(table: Table, outputs: Sequence[str], options: DataOptions) -> list[list[int]]:
    """For each output, or for none."""
    if not options.target:
        return []
    parts = [columns_for([word], table, "--target") for word in options.target]
    columns = [column for part in parts for column in part]
    _refuse_repeats(table, columns, "--target")
    if len(outputs) == 1:
        return [columns]
    if len(parts) == len(outputs):
        return parts
    if len(columns) == len(outputs):
        return [[column] for column in columns]
    raise InputError(f"give one --target COLUMNS for each of the outputs, in order: {listed(outputs)}")


def _feature_columns(
    table: Table, inputs: Sequence[Input], targets: Sequence[int], options: DataOptions
) -> tuple[list[int], list[str]]:
    dropped = columns_for(options.drop, table, "--drop")
    for column in set(dropped) & set(targets):
        raise InputError(f"column {table.label(column)} is in both --drop and --target")
    if options.features:
        chosen = columns_for(options.features, table, "--features")
        if dropped and set(dropped).isdisjoint(chosen):
            options.refuse("drop", to="columns that --features already leaves out")
        chosen = [column for column in chosen if column not in dropped]
        _refuse_repeats(table, [*chosen, *targets], "--features and --target")
        return chosen, []
    taken = {*dropped, *targets}
    left = [column for column in range(len(table.names)) if column not in taken]
    indexes = [column for column in left if is_index(table, column)]
    chosen = [column for column in left if column not in indexes]
    if len(inputs) > 1:
        return _columns_named_for(inputs, table, chosen), []
    _refuse_doubtful(table, chosen)
    return chosen, [
        f"Column {table.label(column)} is a saved row index, and is left out." for column in indexes
    ]


def _columns_named_for(inputs: Sequence[Input], table: Table, columns: Sequence[int]) -> list[int]:
    by_name = {table.word(column).casefold(): column for column in columns}
    if not all(x.name.casefold() in by_name for x in inputs):
        takes = listed(f"{x.name} {shape_text(x.shape)}" for x in inputs)
        raise InputError(
            f"the model has several inputs, {takes}: list their columns in that order with --features"
        )
    return [by_name[x.name.casefold()] for x in inputs]


def _refuse_doubtful(table: Table, features: Sequence[int]) -> None:
    """Columns that are inputs only if `--features` says so."""
    for column in features:
        if table.counts[table.names[column]] > 1 and (twins := _twins(table, column, features)):
            raise InputError(
                f"columns {twins} of {table.path} are both named {table.label(column)};"
                " rename one, or choose by position with --drop or --features"
            )
        if is_id(table, column):
            raise InputError(
                f"column {table.label(column)} of {table.path} looks like a row number: add"
                f" --drop {table.shell_word(column)}, or list it in --features if the model was trained on it"
            )


def _twins(table: Table, column: int, features: Sequence[int]) -> str | None:
    same = [str(other + 1) for other in features if table.names[other] == table.names[column]]
    return " and ".join(same[:2]) if len(same) > 1 else None


def _refuse_repeats(table: Table, columns: Sequence[int], flags: str) -> None:
    for column, count in Counter(columns).items():
        if count > 1:
            raise InputError(f"column {table.label(column)} is given twice in {flags}")


def _spans(table: Table, inputs: Sequence[Input], features: Sequence[int], advice: str) -> list[slice]:
    """Each input's part of the features. One input whose size is open takes what the others leave."""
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
            + (f"; {advice if spare > 0 else 'check --target, --drop and --features'}" if advice else "")
        )
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _advice(table: Table, features: Sequence[int], needs_target: bool) -> str:
    """For when there are too many columns."""
    text = [column for column in features if is_text(table, column)]
    if needs_target and features:
        return f"name the target column, as in --target {table.shell_word((text or features)[-1])}"
    if text:
        return f"leave out the text with --drop {','.join(map(table.shell_word, text[:8]))}"
    return "leave columns out with --drop, or choose them with --features"


def _target_group(table: Table, columns: Sequence[int], options: DataOptions) -> Group:
    has_names = any(number_in(name) is None for names in options.classes.values() for name in names)
    named = len(columns) == 1 and (is_text(table, columns[0]) or (has_names and len(options.classes) == 1))
    return Group(columns, is_target=True, is_text=named)
