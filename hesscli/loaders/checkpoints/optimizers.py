"""torch's optimisers, from what their `state_dict()` holds. It names no class, so the settings must tell."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hesscli.arrays import Array
from hesscli.errors import InputError
from hesscli.loaders.checkpoints.parameter_order import Entry, parameter_names
from hesscli.loaders.checkpoints.pickles import Opaque
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.json_values import flag, malformed, number, typed
from hesscli.loaders.lowering import weight_layout
from hesscli.network import optimizer as slots
from hesscli.network.optimizer import FAMILIES, NOT_SIMULATED, Optimizer, ParameterGroup, UpdateRule
from hesscli.network.records import Model

Read = Callable[[Mapping[str, Any]], Mapping[str, Array]]  # the values of some tensors
UNSURE_ADAM = "Adam or AdamW"  # before torch 2.6 their state dicts are alike

# The settings that tell each class, tried in this order.
_SIGNATURES = {
    "SGD": {"momentum", "dampening"},
    "RMSprop": {"alpha", "centered"},
    "Adam": {"betas", "amsgrad"},
    "NAdam": {"momentum_decay"},
    "RAdam": {"betas", "decoupled_weight_decay"},
    "Adagrad": {"lr_decay"},
    "Adadelta": {"rho"},
    "Adafactor": {"beta2_decay"},
    "ASGD": {"lambd"},
    "LBFGS": {"history_size"},
    "Muon": {"ns_steps"},
    "Rprop": {"etas"},
}
_NUMBERS = {
    "lr": "learning_rate",
    "momentum": "momentum",
    "dampening": "dampening",
    "alpha": "rho",
    "eps": "epsilon",
}
_FLAGS = ("nesterov", "centered", "amsgrad")
_KNOWN = {*_NUMBERS, *_FLAGS, "params", "param_names", "betas", "weight_decay", "decoupled_weight_decay"}
_KNOWN |= {"maximize", "foreach", "fused", "capturable", "differentiable"}
# What schedulers keep in a group.
_KNOWN |= {"initial_lr", "max_lr", "min_lr", "swa_lr", "lr_scale", "base_momentum", "max_momentum"}
_SLOTS = {
    "momentum_buffer": slots.MOMENTUM,
    "exp_avg": slots.MOMENTUM,
    "exp_avg_sq": slots.SECOND_MOMENT,
    "square_avg": slots.SECOND_MOMENT,
    "max_exp_avg_sq": slots.MAX_SECOND_MOMENT,
    "grad_avg": slots.MEAN_GRADIENT,
}


class _HeldParameter(NamedTuple):
    name: str
    rule: UpdateRule
    state: dict[str, Any]  # under torch's keys, with no tensor read yet


def checkpoint_optimizer(contents: Any, model: Model, read: Read, with_state: bool) -> Optimizer | None:
    """Return a checkpoint's optimiser, or None. Only its name and its weight decay, unless `with_state`.

    Of several, as for a GAN, it is the one that holds all of this model's parameters.
    """
    found = [torch_optimizer(each, model, read, with_state) for each in _state_dicts(contents)]
    if len(found) < 2 or not (with_state or any(each.coupled_decay for each in found)):
        return next(iter(found), None)
    if not with_state:  # which tells whose decay it is
        return checkpoint_optimizer(contents, model, read, True)
    needed = {tensor.label for tensor in weight_layout(model).tensors}
    whole = [each for each in found if needed <= {name for group in each.groups for name in group.tensors}]
    refusal = (
        f"it is one of {len(found)} optimisers in the file, and {len(whole) or 'none'} of them would fit the"
        " whole model"
    )
    return whole[0] if len(whole) == 1 else Optimizer(found[0].name, refusal=refusal)


def torch_optimizer(saved: Any, model: Model, read: Read, with_state: bool = True) -> Optimizer:
    """Return the optimiser of a state dict, or one with the reason why it cannot be resumed."""
    if isinstance(saved, Opaque):
        name = saved.name.rpartition(".")[2]
        return Optimizer(
            name if name.isidentifier() else quoted(name),
            refusal="it was pickled whole; save `optimizer.state_dict()`",
        )
    groups = saved["param_groups"]
    optimizer = Optimizer(_name(groups))
    if optimizer.name == "AdamW":
        optimizer = replace(optimizer, decoupled_decay=max(map(_decay, groups)))
    optimizer = _with_coupled_decay(optimizer, groups, saved.get("state"), model)
    if optimizer.name not in (*FAMILIES, UNSURE_ADAM):
        return replace(optimizer, refusal=NOT_SIMULATED)
    if not with_state:
        return optimizer
    try:
        members, notes = _members(optimizer.name, groups, saved.get("state"), model, read)
        optimizer = replace(optimizer, groups=_regrouped(members, read), notes=notes)
    except InputError as error:
        return replace(optimizer, refusal=str(error))
    if strange := _strange_settings(groups):
        doubt = f"it has settings that torch's class lacks ({listed(sorted(strange))})"
        return replace(optimizer, refusal=f"{doubt}, so it may be another optimiser")
    trained = {tensor.label for tensor in weight_layout(model).tensors}
    if frozen := [
        name for group in optimizer.groups if group.state for name in group.tensors if name not in trained
    ]:
        return replace(
            optimizer, refusal=f"it has trained {listed(frozen, 6)}, which the architecture freezes"
        )
    if optimizer.name == UNSURE_ADAM:
        return replace(
            optimizer, refusal="the file does not tell which, and they decay the weights differently"
        )
    return optimizer


def _with_coupled_decay(
    optimizer: Optimizer, groups: list[dict[Any, Any]], state: Any, model: Model
) -> Optimizer:
    """Return the optimiser with any decay that it adds to the gradient. No tensor is read."""
    decays = [0.0 if group.get("decoupled_weight_decay") else _decay(group) for group in groups]
    if not any(decays):
        return optimizer
    optimizer = replace(optimizer, coupled_decay=max(decays))
    if optimizer.name not in FAMILIES or _strange_settings(groups):
        return replace(optimizer, decay_refusal="may or may not be a penalty")
    if len(set(decays) - {0.0}) > 1:
        return replace(optimizer, decay_refusal="differs between its groups")
    try:
        names, states, _ = _parameters(groups, state, model)
    except InputError:
        return replace(optimizer, decay_refusal="is on parameters that the file does not identify")
    is_stateless = not any(map(any, states))
    decayed = {  # torch skips a parameter that has no gradient, which then has no state
        name
        for decay, labels, some in zip(decays, names, states, strict=True)
        for name, own in zip(labels, some, strict=True)
        if decay and (own or is_stateless)
    }
    labels = (tensor.label for tensor in weight_layout(model).tensors)
    return replace(optimizer, undecayed=tuple(label for label in labels if label not in decayed))


def _decay(group: dict[Any, Any]) -> float:
    decay = group.get("weight_decay")
    return float(decay) if isinstance(decay, int | float) and 0 < decay < 1e30 else 0.0


def _strange_settings(groups: list[dict[Any, Any]]) -> set[str]:
    return {
        str(key)
        for group in groups
        for key, x in group.items()
        if key not in _KNOWN and not isinstance(x, str)
    }


def _state_dicts(contents: Any) -> list[Any]:
    """Return the optimisers' state dicts anywhere in a checkpoint, or else any that were pickled whole."""
    waiting, seen, found = deque([contents]), set[int](), []
    while waiting:
        if id(node := waiting.popleft()) in seen:
            continue
        seen.add(id(node))
        own = node.state if isinstance(node, Opaque) else node
        groups = own.get("param_groups") if isinstance(own, dict) else None
        if groups and isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
            found.append(node)
        elif isinstance(node := node.entries if isinstance(node, Opaque) else node, dict | list | tuple):
            parts = node.values() if isinstance(node, dict) else node
            waiting.extend(part for part in parts if isinstance(part, dict | list | tuple | Opaque))
    return [each for each in found if isinstance(each, dict)] or found


def _name(groups: list[dict[Any, Any]]) -> str:
    keys = groups[0].keys()
    settings = listed(sorted(quoted(str(key)) for key in keys if key not in ("params", "param_names")))
    name = next(
        (name for name, signature in _SIGNATURES.items() if signature <= keys), f"a class with {settings}"
    )
    if name != "Adam":
        return name
    if "decoupled_weight_decay" not in keys and any(group.get("weight_decay") for group in groups):
        return UNSURE_ADAM
    return "AdamW" if groups[0].get("decoupled_weight_decay") else name


def _members(
    name: str, groups: list[dict[Any, Any]], state: Any, model: Model, read: Read
) -> tuple[list[_HeldParameter], tuple[str, ...]]:
    """Return each parameter that the optimiser holds, and notes on how they were told apart."""
    rules = [_rule(name, group, read) for group in groups]
    names, states, notes = _parameters(groups, state, model)
    members = [
        _HeldParameter(label, rule, own)
        for rule, labels, some in zip(rules, names, states, strict=True)
        for label, own in zip(labels, some, strict=True)
    ]
    return members, notes


def _parameters(
    groups: list[dict[Any, Any]], state: Any, model: Model
) -> tuple[list[list[str]], list[list[dict[str, Any]]], tuple[str, ...]]:
    """Return the label and the state of each parameter of each group, and the notes of `parameter_names`."""
    state = typed(state, dict, "its state")
    states = [[_own_state(state, key) for key in typed(g.get("params"), list, "its params")] for g in groups]
    entries, decays = list(map(_entries, groups, states)), [_decay(group) for group in groups]
    are_alike = all(
        g.get(key) == groups[0].get(key) for g in groups[1:] for key in (*_NUMBERS, *_FLAGS, "betas")
    )
    if are_alike and not state and len(set(decays)) == 1 and "param_names" not in groups[0]:
        # Nothing tells these groups apart, and nothing needs to.
        (every,), notes = parameter_names([[entry for group in entries for entry in group]], model)
        remaining = iter(every)
        return [[next(remaining) for _ in group] for group in entries], states, notes
    names, notes = parameter_names(entries, model, [bool(x) for x in decays] if are_alike else ())
    return names, states, notes


def _entries(group: dict[Any, Any], states: list[dict[str, Any]]) -> list[Entry]:
    names = typed(group.get("param_names", [None] * len(states)), list, "its param_names")
    if len(names) != len(states) or not all(isinstance(name, str | None) for name in names):
        raise InputError("its param_names do not match its params")
    shapes = (next((own[key].shape for key in own if key in _SLOTS), None) for own in states)
    return list(map(Entry, names, shapes))


def _regrouped(members: list[_HeldParameter], read: Read) -> tuple[ParameterGroup, ...]:
    """Return groups of one rule and one count of steps. A tensor that never had a gradient has no state."""
    values = read(
        {f"{m.name} {key}": x for m in members for key, x in m.state.items() if hasattr(x, "shape")}
    )
    is_new = not any(member.state for member in members)
    alike: dict[tuple[UpdateRule, int | None, bool], dict[str, dict[str, Array]]] = {}
    for name, rule, own in members:
        arrays = {_SLOTS[key]: values[f"{name} {key}"] for key in own if key in _SLOTS}
        if own and (not arrays.keys() >= set(rule.slots) or len({x.shape for x in arrays.values()}) > 1):
            raise InputError(f"its state does not fit: {name} has {listed(own)}")
        steps = 0 if is_new and rule.slots else None  # SGD counts none
        if own and rule.family != "SGD":
            count = values.get(f"{name} step", own.get("step"))
            steps = max(int(_scalar(count, "its step count", dict)), 0)
        alike.setdefault((rule, steps, bool(own)), {})[name] = arrays
    groups = []
    for (rule, steps, has_state), tensors in alike.items():
        state = {slot: tuple(own[slot] for own in tensors.values()) for slot in rule.slots if has_state}
        is_known = has_state or is_new or not rule.slots
        groups.append(ParameterGroup(rule, tuple(tensors), steps, state if is_known else None).checked())
    return tuple(groups)


def _own_state(state: dict[Any, Any], key: Any) -> dict[str, Any]:
    """Return one parameter's entries, which are tensors but perhaps for the count of steps."""
    own = typed(state.get(typed(key, int, "the number of a parameter"), {}), dict, "a parameter's state")
    own = {name: value for name, value in own.items() if value is not None}
    if strange := [
        str(name)
        for name, x in own.items()
        if name != "step" and not (name in _SLOTS and hasattr(x, "shape"))
    ]:
        raise InputError(f"its state holds {listed(strange)}, which is not what torch's class keeps")
    return own


def _rule(name: str, group: dict[Any, Any], read: Read) -> UpdateRule:
    if group.get("maximize"):
        raise InputError("it maximises the loss")
    rule = UpdateRule.default("Adam" if name == UNSURE_ADAM else name, "torch")
    settings: dict[str, Any] = {
        field: _scalar(group[key], f"its {key}", read) for key, field in _NUMBERS.items() if key in group
    }
    settings |= {key: flag(group.get(key, False), f"its {key}") for key in _FLAGS}
    if rule.family == "Adam":
        if not (isinstance(betas := group.get("betas"), list | tuple) and len(betas) == 2):
            raise malformed(betas, "two numbers", "its betas")
        settings["momentum"], settings["rho"] = (_scalar(beta, "its betas", read) for beta in betas)
    decay = _scalar(group.get("weight_decay", 0), "its weight_decay", read)
    is_decoupled = group.get("decoupled_weight_decay")
    settings["coupled_decay"], settings["decoupled_decay"] = (0.0, decay) if is_decoupled else (decay, 0.0)
    return rule._replace(**settings).checked()


def _scalar(value: Any, what: str, read: Read) -> float:
    """Return a number, which torch may hold in a tensor."""
    is_tensor = getattr(value, "shape", None) in ((), (1,))
    return number(read({what: value})[what].item() if is_tensor else value, what)
