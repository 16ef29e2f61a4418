"""What to say when a table's width is not the model's, and the options with which it would be."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod

from hesscli.errors import InputError
from hesscli.loaders.data.options import DataOptions
from hesscli.loaders.data.records import WantedInput, WantedRows
from hesscli.loaders.data.rows import listed, quoted, shape_text
from hesscli.loaders.data.tables.cells import ColumnGroup, read_groups
from hesscli.loaders.data.tables.one_hot import Categories
from hesscli.loaders.data.tables.roles import Roles, column_roles, shared_among
from hesscli.loaders.data.tables.table import DataTable
from hesscli.loaders.data.windows import Windowing
from hesscli.network.records import Input
from hesscli.spelling import option, retry_with

_MAX_CODES = 12  # a column of whole numbers with no more values, such as the months, may hold categories
_MAX_CODED_COLUMNS = 8  # every subset of them is tried
_ANY_LENGTH = "N"


def misfit(
    table: DataTable, wanted: WantedRows, roles: Roles, categories: Mapping[int, Categories], advise: bool
) -> InputError:
    """Return the error for features of the wrong width, with what might mend it if `advise` is set."""
    features = roles.features[0] or roles.features[-1]
    width = sum(len(categories[column].names) if column in categories else 1 for column in features)
    names = [table.names[column] for column in features if column not in categories]
    names += [found.summary(table.names[column]) for column, found in categories.items()]
    takes = " and ".join(shape_text(x.shape) for x in wanted.inputs)
    spare = width - sum(prod(size or 1 for size in x.shape) for x in wanted.inputs)
    text = [column for column in features if table.is_text(column) and column not in categories]
    if spare < 0:
        advice = f"check {option('target')}, {option('drop')} and {option('features')}"
        if categories:
            advice += "; if these rows lack some categories, `pack` the model with its training table first"
        else:
            advice += f", or see {option('one_hot')} and {option('window')}"
    elif wanted.targets and not roles.targets:
        advice = f"name the target column, as in {option('target', table.word((text or features)[-1]))}"
    elif text and not any(x.is_text for x in wanted.inputs):
        advice = f"leave out the text with {option('drop', ','.join(map(table.word, text[:8])))}"
    else:
        advice = f"leave columns out with {option('drop')}, or choose them with {option('features')}"
        advice = f"correct any misspelt category, {advice}" if categories else advice
    return InputError(
        f"{table.path} gives inputs of shape {shape_text((width,))} ({listed(names)}), and the model takes"
        f" {takes}{' a step' if wanted.by_step else ''}{f'; {advice}' if advise else ''}"
    )


def refuse_misspellings(table: DataTable, categories: Mapping[int, Categories]) -> None:
    """Refuse if misspelt categories would explain the model's width as well as dropped first ones do."""
    slips = [(column, *pair) for column, found in categories.items() for pair in found.misspellings()]
    if len(slips) >= len(categories):
        column, slip, word = slips[0]
        raise InputError(
            f"column {table.label(column)} of {table.path} has more categories than the model takes;"
            f" correct {quoted(slip)} if it means {quoted(word)}, or add {option('drop_first', True)} if"
            " training dropped the first category"
        )


def require_no_remedy(table: DataTable, wanted: WantedRows, options: DataOptions) -> None:
    """Refuse with the command to run, if one-hot columns or a window would make the table fit."""
    if len(wanted.inputs) > 1 or (x := wanted.inputs[0]).is_text:
        return
    try:
        remedy = _remedy(table, wanted, options)
    except InputError:  # the first fault is the one to report
        return
    if remedy:
        steps = []
        if "one_hot" in remedy:
            steps.append(f"the categories of {remedy['one_hot'].replace(',', ', ')} one-hot")
        if "window" in remedy:
            steps.append(f"{remedy['window']} rows in a window")
        raise InputError(
            f"{table.path} does not fit the model, which takes {shape_text(x.shape)}"
            f"{' a step' if wanted.by_step else ''}, but would with {' and '.join(steps)}. If that is how it"
            f" was trained, {retry_with(**remedy)}"
        ) from None


def _remedy(table: DataTable, wanted: WantedRows, options: DataOptions) -> dict[str, str]:
    """Return the options to add, or none. Numbers are taken for categories only if one choice alone fits."""
    (x,), roles = wanted.inputs, column_roles(table, wanted, replace(options, window=options.window or 1))
    others = [column for column in roles.features[-1] if column not in roles.one_hot]
    targets = {column for part in roles.targets for column in part}
    text = [column for column in others if table.is_text(column)]
    coded = [column for column in others if column not in targets and _may_be_codes(table.sample[column])]
    coded = coded if len(coded) <= _MAX_CODED_COLUMNS else []
    counts = {}
    if read := [*roles.one_hot, *text, *coded]:
        words = read_groups(table, [ColumnGroup([column], "categories") for column in read], options.decimal)
        counts = {column: len(Categories.of(rows).names) for column, rows in zip(read, words, strict=True)}
    subsets = [list(some) for size in range(len(coded)) for some in combinations(coded, size + 1)]

    def fits(step: Input, features: Sequence[int], encoded: Sequence[int]) -> bool:
        fit = shared_among(
            [step], features, {c: counts[c] for c in (*roles.one_hot, *encoded)}, options.drop_first
        )
        # Without its first category, a column of two values is as wide as it was.
        return bool(fit and not (fit.drops_first and any(counts[c] <= 2 for c in encoded if c in coded)))

    is_series = bool(targets.intersection(roles.features[0]) or len(roles.features[0]) <= len(text))
    for window, step, choice in _readings(table, x, roles, options, is_series):
        width = prod(size or 1 for size in step.shape)
        dropped = [column for column in text if column in choice and not 1 < counts[column] <= width + 1]
        features = [column for column in choice if column not in dropped]
        encoded = [column for column in text if column in features]
        if not fits(step, features, encoded):
            found = [some for some in subsets if fits(step, features, encoded + some)]
            if len(found) != 1:
                continue
            encoded = sorted(encoded + found[0])
        if not (encoded or window):
            return {}
        remedy = {"drop": dropped, "one_hot": encoded}
        words_of = {name: ",".join(map(table.word, columns)) for name, columns in remedy.items() if columns}
        return words_of | ({"window": window} if window else {})
    return {}


def _readings(
    table: DataTable, x: WantedInput, roles: Roles, options: DataOptions, is_series: bool
) -> Iterator[tuple[str, Input, list[int]]]:
    """Yield, likeliest first, a window to add (or ""), what the model takes from one row, and the features.

    A flat input fits many a table by chance, so it gets a window only if the table `is_series`.
    """
    if options.window:
        yield from (("", x, choice) for choice in roles.features)
        return
    if {column for part in roles.targets for column in part}.isdisjoint(roles.features[0]):
        yield "", x, roles.features[0]
    lengths: Sequence[int | None] = []
    if len(x.shape) > 1:
        lengths = [size for size in x.shape[:: -1 if x.channels_first else 1] if size != 1][:2]
    elif is_series and x.shape and (size := x.shape[0]):
        lengths = [length for length in range(min(size, table.max_rows), 1, -1) if size % length == 0]
    for length in lengths:
        step = Windowing.of(x, length or 1).step
        yield from ((str(length or _ANY_LENGTH), step, choice) for choice in reversed(roles.features))


def _may_be_codes(sample: Sequence[str]) -> bool:
    values = set(sample) - {""}
    return 1 < len(values) <= _MAX_CODES and all(x.removesuffix(".0").lstrip("-").isdecimal() for x in values)
