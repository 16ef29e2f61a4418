"""Finds, in a new table, the columns that the model's earlier rows came from."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from hesscli.errors import InputError
from hesscli.loaders.data.column_names import are_names, lacking_columns, positions_of
from hesscli.loaders.data.options import THE_INPUT, DataOptions, split_list
from hesscli.loaders.data.records import Preparation
from hesscli.loaders.data.rows import listed
from hesscli.loaders.data.tables.selection import columns_for, is_id, is_index
from hesscli.loaders.data.tables.table import Table

_MAX_WIDTH = 1 << 20  # past any real table, so that a damaged record costs nothing


def with_recorded_columns(table: Table, done: Preparation, options: DataOptions, fix: str) -> DataOptions:
    """The options, with the recorded features and target where they name none. `fix` ends a refusal."""
    if options.features or not done.features:
        return replace(options, target=options.target or done.target)
    taken = {*columns_for(options.target, table, "--target"), *columns_for(options.drop, table, "--drop")}
    targets = [] if done.target == (THE_INPUT,) else split_list(done.target, (*done.columns, *table.names))
    places = _by_name(table, done, targets, fix) or _by_position(table, done, targets, taken, fix)
    for column in taken.intersection(places[name] for name in done.features):
        raise InputError(f"column {table.label(column)} of {table.path} is an input of the model; {fix}")
    words = {name: table.word(column) for name, column in places.items()}
    target = [words.get(part) or ",".join(words.get(y, y) for y in part.split(",")) for part in done.target]
    features = tuple(words[name] for name in done.features)
    return replace(options, features=features, target=options.target or tuple(target), drop=())


def _by_name(table: Table, done: Preparation, targets: Sequence[str], fix: str) -> dict[str, int]:
    """Empty if either table has no names."""
    names, wanted = list(map(table.word, range(len(table.names)))), [*done.features, *targets]
    were_named = are_names(done.columns or done.features)
    if not table.headed or (are_names(names) and not were_named):
        return {}
    found = zip(wanted, positions_of(wanted, names), strict=True)
    places = {name: column for name, column in found if column is not None}
    if places.keys() >= set(done.features):
        return places
    if were_named:
        raise lacking_columns(table.path, done.features, names, fix)
    return {}


def _by_position(
    table: Table, done: Preparation, targets: Sequence[str], taken: Collection[int], fix: str
) -> dict[str, int]:
    """The earlier table's layout, with or without its targets and its unused columns, by the width."""
    inputs, used = set(done.features), {*done.features, *targets}
    earlier = list(done.columns or _implied_columns([*done.features, *targets], len(inputs)))
    in_file_order = [name for name in earlier if name in inputs]
    # The inputs alone could be in the earlier table's order or in the model's, where those differ.
    two_orders = in_file_order != list(done.features) and (len(earlier) > len(inputs) or are_names(earlier))
    every = range(len(table.names))
    free = [c for c in every if c not in taken and not is_index(table, c) and not is_id(table, c)]
    layouts = [
        earlier,
        [name for name in earlier if name not in targets],
        [name for name in earlier if name in used],
    ]
    readings = [dict(zip(layout, every, strict=True)) for layout in layouts if len(layout) == len(every)]
    readings = [places for places in readings if {places.get(name) for name in inputs} <= set(free)]
    if len(free) == len(inputs):
        readings.append(dict(zip(in_file_order, free, strict=True)))
    if len({tuple(places[name] for name in done.features) for places in readings}) != 1 or (
        two_orders and len(every) == len(inputs)
    ):
        raise InputError(
            f"the {len(every)} columns of {table.path} cannot be matched by name, and their positions do not"
            f" show which are the model's inputs ({listed(done.features)}); {fix}"
        )
    return readings[0]


def _implied_columns(used: Sequence[str], inputs: int) -> Sequence[str]:
    """Where only the `used` columns are on record, they show a table's layout only if they are positions."""
    last = 0 if are_names(used) else max(map(int, used))
    return [str(place + 1) for place in range(last)] if 0 < last < _MAX_WIDTH else used[:inputs]
