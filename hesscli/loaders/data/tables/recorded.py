"""Finds the columns that a packed model recorded in a new table: by their names, or else by position."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hesscli.errors import InputError
from hesscli.loaders.data.following import are_names, lacking_columns, positions_of
from hesscli.loaders.data.options import NO_WEIGHTS, THE_INPUT, DataOptions, split_list
from hesscli.loaders.data.records import Preparation
from hesscli.loaders.data.rows import listed
from hesscli.loaders.data.tables.table import DataTable
from hesscli.spelling import option

_MAX_WIDTH = 1 << 20  # past any real table, so that a damaged record costs nothing


def with_recorded_columns(table: DataTable, done: Preparation, options: DataOptions, fix: str) -> DataOptions:
    """Return the options, with the recorded columns in each role by default. `fix` ends a refusal."""
    known = (*done.columns, *table.names)
    targets = [] if done.target == (THE_INPUT,) else split_list(done.target, known)
    weights = [name for name in split_list(done.weight_columns, known) if name != NO_WEIGHTS]
    if options.features or not done.features:
        places = _named_places(table, weights) | _one_hot_among_features(table, done, options)
        options = replace(options, target=options.target or done.target)
    else:
        taken = {*table.select(() if done.window else options.target, "target")}
        taken.update(table.select(options.drop, "drop"))
        others = [name for name in (*targets, *weights) if name not in done.features]
        places = _by_name(table, done, others, fix) or _by_position(table, done, others, taken, fix)
        if clashes := taken.intersection(places[name] for name in done.features):
            raise InputError(
                f"column {table.label(min(clashes))} of {table.path} is an input of the model; {fix}"
            )
        features = tuple(table.word(places[name]) for name in done.features)
        target = options.target or _reworded(table, done.target, places)
        options = replace(options, features=features, target=target, drop=())
    if weights and places.keys() >= set(weights) and not options.sample_weight:
        options = replace(options, sample_weight=_reworded(table, done.weight_columns, places))
    if done.categories:
        one_hot = [places[name] for name in done.categories if name in places]
        if options.one_hot and set(table.select(options.one_hot, "one_hot")) != set(one_hot):
            raise InputError(
                f"{option('one_hot')} differs from the packed columns: {listed(done.categories)}"
            )
        options = replace(options, one_hot=tuple(map(table.word, one_hot)))
    return options


def _reworded(table: DataTable, parts: Sequence[str], places: Mapping[str, int]) -> tuple[str, ...]:
    """Return recorded names, or lists of them, as this table has them."""
    words = {name: table.word(column) for name, column in places.items()}
    return tuple(words.get(part) or ",".join(words.get(y, y) for y in part.split(",")) for part in parts)


def _named_places(table: DataTable, names: Sequence[str]) -> dict[str, int]:
    """Return the columns of those of the names that the table's header has."""
    found = zip(names, positions_of(names, list(map(table.word, table.columns))), strict=True)
    return {name: column for name, column in found if column is not None and table.headed}


def _one_hot_among_features(table: DataTable, done: Preparation, options: DataOptions) -> dict[str, int]:
    """Return the recorded one-hot columns by name, or by their place among the features that the user lists.

    There are none in a table that has been encoded already.
    """
    if len(named := _named_places(table, list(done.categories))) == len(done.categories):
        return named
    chosen = dict.fromkeys(table.select((*options.features, *options.one_hot), "features"))
    return dict(zip(done.features, chosen, strict=True)) if len(chosen) == len(done.features) else {}


def _by_name(table: DataTable, done: Preparation, targets: Sequence[str], fix: str) -> dict[str, int]:
    """Return the recorded names' columns, or none if either table has no names."""
    names = list(map(table.word, table.columns))
    were_named = are_names(done.columns or done.features)
    if not table.headed or (are_names(names) and not were_named):
        return {}
    places = _named_places(table, [*done.features, *targets])
    if places.keys() >= set(done.features):
        return places
    if were_named:
        raise lacking_columns(table.path, done.features, names, fix)
    return {}


def _by_position(
    table: DataTable, done: Preparation, targets: Sequence[str], taken: Collection[int], fix: str
) -> dict[str, int]:
    """Return the recorded names' columns, if the width fits one form of the earlier table's layout."""
    inputs, used = set(done.features), {*done.features, *targets}
    earlier = list(done.columns or _implied_columns([*done.features, *targets], len(inputs)))
    in_file_order = [name for name in earlier if name in inputs]
    # The inputs alone could be in the earlier table's order or in the model's, where those differ.
    two_orders = in_file_order != list(done.features) and (len(earlier) > len(inputs) or are_names(earlier))
    every = table.columns
    free = [c for c in every if c not in taken and not table.is_index(c) and not table.is_id(c)]
    layouts = [
        earlier,
        [name for name in earlier if name not in targets],
        [name for name in earlier if name in used],
    ]
    matches = [dict(zip(layout, every, strict=True)) for layout in layouts if len(layout) == len(every)]
    matches = [places for places in matches if {places.get(name) for name in inputs} <= set(free)]
    if len(free) == len(inputs):
        matches.append(dict(zip(in_file_order, free, strict=True)))
    if len({tuple(places[name] for name in done.features) for places in matches}) != 1 or (
        two_orders and len(every) == len(inputs)
    ):
        raise InputError(
            f"the {len(every)} columns of {table.path} cannot be matched by name, and their positions do not"
            f" show which are the model's inputs ({listed(done.features)}); {fix}"
        )
    return matches[0]


def _implied_columns(used: Sequence[str], inputs: int) -> Sequence[str]:
    """Return a table's layout from the `used` columns alone, which show it only if they are positions."""
    last = 0 if are_names(used) else max(map(int, used))
    return [str(place + 1) for place in range(last)] if 0 < last < _MAX_WIDTH else used[:inputs]
