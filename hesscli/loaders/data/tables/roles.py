"""Which of a table's columns are features, targets and weights, and which features each input takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from hesscli.errors import InputError
from hesscli.loaders.data.options import NO_WEIGHTS, SAMPLE_WEIGHT, DataOptions, split_list
from hesscli.loaders.data.records import WantedRows
from hesscli.loaders.data.rows import listed, quoted, shape_text
from hesscli.loaders.data.tables.table import DataTable, loose
from hesscli.network.records import Input
from hesscli.spelling import option


class Roles(NamedTuple):
    features: list[list[int]]  # the possible choices: with a window, the targets may be among them or not
    one_hot: list[int]
    targets: list[list[int]]  # of each output, or of none
    weights: list[list[int]]  # likewise; empty for an output without any
    notes: list[str]


class Sharing(NamedTuple):
    columns: list[list[int]]  # of each input, with its one-hot columns last
    drops_first: bool


def column_roles(table: DataTable, wanted: WantedRows, options: DataOptions) -> Roles:
    targets = _target_columns(table, wanted.targets, options.target)
    weights = _weight_columns(table, wanted.weights, options)
    one_hot = table.select(options.one_hot, "one_hot")
    dropped = table.select(options.drop, "drop")
    target_columns = [column for part in targets for column in part]
    weight_columns = [column for part in weights for column in part]
    if options.sample_weight == (NO_WEIGHTS,):
        weight_columns = weight_named(table)
    _refuse_repeats(table, target_columns, option("target"))
    _refuse_repeats(table, one_hot, option("one_hot"))
    for keyword, columns in (("target", target_columns), ("one_hot", one_hot)):
        if both := set(dropped) & set(columns):
            raise InputError(
                f"column {table.label(min(both))} is in both {option('drop')} and {option(keyword)}"
            )
    if options.features:
        chosen = table.select(options.features, "features")
        if dropped and set(dropped).isdisjoint(chosen):
            options.refuse("drop", to=f"columns that {option('features')} already leaves out")
        choices, notes = [[column for column in chosen if column not in dropped]], []
    else:
        unused, named = {*dropped, *weight_columns}, {*target_columns, *one_hot}
        left = [column for column in table.columns if column not in unused]
        indexes = [column for column in left if column not in named and table.is_index(column)]
        notes = [f"Column {table.label(c)} is a saved row index, and is left out." for c in indexes]
        every = [column for column in left if column not in indexes]
        choices = [sorted(set(every) - set(target_columns))]
        if len(wanted.inputs) > 1:
            choices, notes = [_named_for(wanted.inputs, table, every if options.window else choices[0])], []
        else:
            _refuse_ambiguous(table, choices[0], one_hot)
            choices += [every] if options.window and target_columns else []
    choices = [[*chosen, *(column for column in one_hot if column not in chosen)] for chosen in choices]
    where = f"{option('features' if options.features else 'one_hot')} and {option('target')}"
    _refuse_repeats(table, [*choices[0], *(() if options.window else target_columns)], where)
    return Roles(choices, one_hot, targets, weights, notes)


def shared_among(
    inputs: Sequence[Input], features: Sequence[int], counts: Mapping[int, int], drops_first: bool | None
) -> Sharing | None:
    """Return each input's columns, or None if their widths do not fit.

    `counts` has each one-hot column's number of categories, in the order that they are encoded. Unless
    `drops_first` is known, the first category is dropped only if the width asks for it.
    """
    order = {column: place for place, column in enumerate(counts)}
    for drops in (False, True) if drops_first is None and counts else (bool(drops_first),):
        widths = [max(counts[column] - drops, 0) if column in counts else 1 for column in features]
        if (parts := _split(inputs, features, widths)) is not None:
            return Sharing([sorted(part, key=lambda column: order.get(column, -1)) for part in parts], drops)
    return None


def _split(inputs: Sequence[Input], features: Sequence[int], widths: Sequence[int]) -> list[list[int]] | None:
    """Return the columns, one input after another. One input of open size takes what the others leave."""
    sizes = [prod(size or 1 for size in x.shape) for x in inputs]
    spare = sum(widths) - sum(sizes)
    for index, x in enumerate(inputs):
        if None in x.shape and spare > 0 and spare % sizes[index] == 0:
            sizes[index], spare = sizes[index] + spare, 0
    parts: list[list[int]] = [[] for _ in inputs]
    index = 0
    for column, width in zip(features, widths, strict=True):
        index += sizes[index] == 0 and width > 0 and index + 1 < len(sizes)
        parts[index].append(column)
        sizes[index] -= width
    return None if any(sizes) else parts


def scaled_columns(
    table: DataTable, features: Sequence[int], roles: Roles, options: DataOptions
) -> list[int]:
    """Return the features to scale, by default all but the one-hot ones; or the targets, if only they are."""
    if not options.scale_columns:
        return [column for column in features if column not in roles.one_hot]
    usable = {*features, *(column for part in roles.targets for column in part if options.scale_target)}
    chosen: set[int] = set()
    for word in split_list(options.scale_columns, table.by_name):
        if usable.isdisjoint(columns := table.select([word], "scale_columns")):
            raise InputError(
                f"{option('scale_columns')} {quoted(word)} is not among the inputs"
                f" ({listed(table.names[column] for column in features)}); for targets see"
                f" {option('scale_target')}"
            )
        chosen.update(columns)
    return [column for column in features if column in chosen] or sorted(chosen)


def weight_named(table: DataTable) -> list[int]:
    """Return the columns whose name makes them sample weights."""
    return [column for column in table.columns if loose(table.names[column]) == loose(SAMPLE_WEIGHT)]


def _weight_columns(table: DataTable, outputs: Sequence[str], options: DataOptions) -> list[list[int]]:
    """Return each output's columns of weights. Those of a single word serve every output."""
    if not outputs:
        return []
    if not options.sample_weight:
        if not (named := weight_named(table)):
            return []
        claimed = {c for k in ("features", "target", "drop") for c in table.select(getattr(options, k), k)}
        return [[column for column in named if column not in claimed]] * len(outputs)
    if len(outputs) > 1 and len(words := split_list(options.sample_weight, table.by_name)) in (
        1,
        len(outputs),
    ):
        return [_weights_of(table, word) for word in words] * (len(outputs) // len(words))
    parts = [_weights_of(table, word) for word in options.sample_weight]
    if len(outputs) > 1 and len(parts) != len(outputs):
        each = option("sample_weight", "COLUMNS")
        raise InputError(f"give one {each} for all the outputs, or one for each, in order: {listed(outputs)}")
    return parts if len(outputs) > 1 else [[column for part in parts for column in part]]


def _weights_of(table: DataTable, word: str) -> list[int]:
    return [] if word == NO_WEIGHTS else table.select([word], "sample_weight")


def _target_columns(table: DataTable, outputs: Sequence[str], words: Sequence[str]) -> list[list[int]]:
    """Return the columns of each output, or of none."""
    if not words:
        return []
    parts = [table.select([word], "target") for word in words]
    columns = [column for part in parts for column in part]
    if len(outputs) == 1:
        return [columns]
    if len(parts) == len(outputs):
        return parts
    if len(columns) == len(outputs):
        return [[column] for column in columns]
    each = option("target", "COLUMNS")
    raise InputError(f"give one {each} for each of the outputs, in order: {listed(outputs)}")


def _named_for(inputs: Sequence[Input], table: DataTable, columns: Sequence[int]) -> list[int]:
    by_name = {table.word(column).casefold(): column for column in columns}
    if not all(x.name.casefold() in by_name for x in inputs):
        takes = listed(f"{x.name} {shape_text(x.shape)}" for x in inputs)
        fix = f"list their columns in that order with {option('features')}"
        raise InputError(f"the model has several inputs, {takes}: {fix}")
    return [by_name[x.name.casefold()] for x in inputs]


def _refuse_ambiguous(table: DataTable, features: Sequence[int], one_hot: Sequence[int]) -> None:
    """Refuse the columns that are inputs only if the user says so."""
    chosen = set(features)
    for column in features:
        twins = [other + 1 for other in table.by_name[table.names[column]] if other in chosen]
        if len(twins) > 1:
            raise InputError(
                f"columns {twins[0]} and {twins[1]} of {table.path} are both named {table.label(column)};"
                f" rename one, or choose by position with {option('drop')} or {option('features')}"
            )
        if table.is_id(column) and column not in one_hot:
            drop = option("drop", table.word(column))
            raise InputError(
                f"column {table.label(column)} of {table.path} looks like a row number: add {drop},"
                f" or list it in {option('features')} if the model was trained on it"
            )


def _refuse_repeats(table: DataTable, columns: Sequence[int], where: str) -> None:
    for column, count in Counter(columns).items():
        if count > 1:
            raise InputError(f"column {table.label(column)} is given twice in {where}")
