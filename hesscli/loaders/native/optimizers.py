"""The group /optimizer_state of a native file: all that `stability` needs to resume the optimiser."""

import json
from dataclasses import replace
from typing import Any, get_args

import h5py

from hesscli.errors import InputError
from hesscli.loaders.hdf5 import arrays_in, read_array, read_attribute
from hesscli.loaders.json_values import malformed, number, parse_json, typed
from hesscli.network.optimizer import FAMILIES, Form, Optimizer, ParameterGroup, UpdateRule

_REASONS = ("refusal", "rate_refusal", "rate_note")


def write_optimizer_state(stored: h5py.Group, optimizer: Optimizer) -> None:
    groups = [
        {
            "rule": group.rule._asdict(),
            "tensors": group.tensors,
            "steps": group.steps,
            "slots": group.state and [*group.state],
        }
        for group in optimizer.groups
    ]
    reasons = {key: getattr(optimizer, key) for key in (*_REASONS, "notes")}
    stored.attrs["settings"] = json.dumps({"groups": groups, **reasons})
    for index, group in enumerate(optimizer.groups):
        for slot, arrays in (group.state or {}).items():
            stored.update({f"{index}/{slot}/{place}": array for place, array in enumerate(arrays)})


def with_native_state(optimizer: Optimizer, stored: h5py.Group) -> Optimizer:
    """Return the optimiser with its groups. Damage to them hinders only what needs them."""
    try:
        text = typed(read_attribute(stored, "settings"), str, "its settings")
        settings = typed(parse_json(text, "its settings"), dict, "its settings")
        groups = tuple(_group(index, entry, stored) for index, entry in enumerate(settings["groups"]))
        reasons: dict[str, Any] = {key: settings[key] and str(settings[key]) for key in _REASONS}
        notes = tuple(map(str, settings["notes"]))
    except InputError as error:
        return replace(optimizer, refusal=str(error))
    except (LookupError, TypeError):
        return replace(optimizer, refusal=f"the group {stored.name} is damaged")
    return replace(optimizer, groups=groups, notes=notes, **reasons)


def _group(index: int, entry: Any, stored: h5py.Group) -> ParameterGroup:
    rule = UpdateRule(**entry["rule"])
    if rule.family not in FAMILIES.values() or rule.form not in get_args(Form):
        raise malformed(rule[:2], "a known family and form", "its rule")
    for name, value in zip(rule._fields[2:], rule[2:], strict=True):
        number(0 if value is None and name == "learning_rate" else value, f"its {name}")
    tensors = tuple(typed(label, str, "a tensor's label") for label in entry["tensors"])
    steps = None if entry["steps"] is None else max(typed(entry["steps"], int, "its steps"), 0)
    group = ParameterGroup(
        rule._replace(accumulation=max(int(rule.accumulation), 1)).checked(), tensors, steps, None
    )
    if entry["slots"] is None:
        return group
    arrays, places = arrays_in(stored), range(len(tensors))
    slots = rule.slots if entry["slots"] or steps != 0 else ()
    state = {slot: tuple(read_array(arrays[f"{index}/{slot}/{place}"]) for place in places) for slot in slots}
    return group._replace(state=state).checked()
