"""From class names, or from numbers that stand for classes, to the labels 0 to K - 1."""

from collections.abc import Sequence

import numpy as np

from hesscli.errors import InputError
from hesscli.loaders.data.rows import Rows, blocks, is_index, listed, mapped, number_in, quoted

# As spreadsheets, R and pandas write a missing value. One is a class only if --classes says so.
MISSING = frozenset({"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "null"})


def numbered(
    rows: Rows, count: int, classes: tuple[str, ...]
) -> tuple[Rows, tuple[str, ...], tuple[str, ...]]:
    """The labels, the classes' names if they have any, and the notes that state the mapping."""
    if rows.names is not None:
        classes = classes or _sorted_names(rows, count)
        labels = _positions(rows, np.arange(len(rows.names)), rows.names, classes)
    elif classes and None not in (numbers := [number_in(name) for name in classes]):
        values = np.unique(np.array(numbers))
        labels = _positions(rows, values, values.tolist(), numbers)
    else:
        labels = rows
        if found := rows.find(lambda y: ~is_index(y, count)):
            advice = _advice_on_numbers(rows, count)
            raise rows.fault(*found, f"which is not a label from 0 to {count - 1}; {advice}")
    if classes:
        mapping = listed((f"{label} = {name}" for label, name in enumerate(classes)), most=100)
        return labels, classes, (f"Classes: {mapping}.",)
    if count > 2 and rows.values.min() == 1 and len(rows.values) > 10 * count:
        return labels, (), ("No row has label 0. If the labels count from 1, list them with --classes.",)
    return labels, (), ()


def _sorted_names(rows: Rows, count: int) -> tuple[str, ...]:
    """The order of scikit-learn's LabelEncoder and of pandas's get_dummies."""
    assert rows.names is not None
    present = np.array([name.lower() not in MISSING for name in rows.names])
    rows.require(
        lambda codes: present[codes], "a missing value; if that is a class, list them all with --classes"
    )
    names = tuple(sorted(set(rows.names)))
    numeric = np.array([number_in(name) is not None for name in rows.names])
    if numeric.any():
        rows.require(
            lambda codes: numeric[codes], "among numbers; if these are class names, list them with --classes"
        )
    if len(names) != count:
        advice = "list them all, in order, with --classes" if len(names) < count else _rarest(rows)
        raise InputError(
            f"{rows.origin} has {len(names)} class names ({listed(map(quoted, names), 8)}), and the model"
            f" has {count} classes; {advice}"
        )
    return names


def _rarest(rows: Rows) -> str:
    """One name too many is most often a misspelling."""
    assert rows.names is not None
    code = np.bincount(rows.values.ravel()).argmin()
    row, position = rows.find(lambda codes: codes == code) or (0, 0)
    return f"check --target, and the rarest, {quoted(rows.names[code])} at {rows.place(row, position)}"


def _positions(rows: Rows, values: np.ndarray, meanings: Sequence[object], classes: Sequence[object]) -> Rows:
    """Each of the sorted `values` has a meaning, whose place among the classes is its label."""
    place = {meaning: label for label, meaning in enumerate(classes)}
    if len(place) < len(classes):
        raise InputError("--classes names one class twice")
    known = values[[meaning in place for meaning in meanings]]
    rows.require(
        lambda y: np.isin(y, known), f"which is not among --classes ({listed(map(str, classes), 8)})"
    )
    labels = np.array([place.get(meaning, 0) for meaning in meanings])
    dtype = np.min_scalar_type(len(classes))
    return rows.holding(mapped(rows.values, lambda y: labels[np.searchsorted(values, y)], dtype))


def _advice_on_numbers(rows: Rows, count: int) -> str:
    found: set[float] = set()
    for block in blocks(rows.values):
        found.update(np.unique(rows.values[block]).tolist())
        if len(found) > count:
            return "check --target and --loss"
    if len(found) == count <= 30:
        values = ",".join(f"{y:.12g}" for y in sorted(found))
        return f"to number the classes in rising order, add --classes={values}"
    return "list every class's value, in order, with --classes"
