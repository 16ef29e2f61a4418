"""Which optimiser is resumed: the file's, as the options change it, or a new one that they name."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hesscli.api.problem import Problem
from hesscli.arrays import Array
from hesscli.engine.updates import leading_group
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.data.rows import listed, quoted
from hesscli.loaders.keras.optimizer_state import with_keras_state
from hesscli.loaders.lowering import weight_layout
from hesscli.network.optimizer import FAMILIES, Optimizer, ParameterGroup, UpdateRule
from hesscli.spelling import option, retry_with

_NAMES = {name.lower(): name for name in FAMILIES} | {"nesterov": "SGD"}
_NESTEROV_MOMENTUM = 0.9  # the usual one


def optimizer_word(text: str) -> str:
    if text.lower() not in _NAMES:
        raise UnsupportedError(f"{option('optimizer')} takes {listed(_NAMES)}, not {quoted(text)}")
    return text.lower()


def chosen_optimizer(
    problem: Problem, word: str | None, rate: float | None, momentum: float | None
) -> Optimizer:
    """Return it with groups that hold only differentiated tensors, each with a state that fits."""
    stored, subject = problem.model.optimizer, problem.path or "the model"
    if word is not None:
        optimizer = _named(problem, word, momentum)
    elif stored is None or not stored.name:
        held = "no optimiser" if stored is None else "an optimiser's state without its settings"
        if stored is None and (problem.model.program or "torch" in problem.model.origin):
            held += (
                "; torch's is read from a checkpoint with `optimizer.state_dict()` in it,"
                f" beside {option('architecture', 'model.pt2')}"
            )
        retry = retry_with(optimizer="NAME", **({} if rate else {"learning_rate": "RATE"}))
        raise InputError(f"{subject} holds {held}. Name one of {listed(_NAMES)}, and {retry}")
    elif stored.refusal or not stored.groups:
        raise _refusal(problem, stored, stored.refusal or "its state is not stored")
    else:
        optimizer = stored
    if optimizer.rate_refusal and rate is None:
        raise InputError(
            f"{subject} holds {optimizer.name}, but {optimizer.rate_refusal};"
            f" give the rate with {option('learning_rate')}"
        )

    groups = tuple(_of_differentiated(problem, optimizer))
    if not groups:
        raise InputError(f"the {optimizer.name} of {subject} trains none of the chosen layers")
    highest = leading_group(groups).rule.learning_rate

    def changed(rule: UpdateRule) -> UpdateRule:
        if rate is not None:
            rule = rule._replace(
                learning_rate=rate * ((rule.learning_rate or 0.0) / highest if highest else 1)
            )
        return rule if momentum is None else rule._replace(momentum=momentum)

    groups = tuple(group._replace(rule=changed(group.rule)) for group in groups)
    trained = {label for group in groups for label in group.tensors}
    notes = (*optimizer.notes, *([optimizer.rate_note] if optimizer.rate_note and rate is None else []))
    if held_still := [tensor.label for tensor in problem.layout.tensors if tensor.label not in trained]:
        notes += (f"It does not update {listed(held_still, 6)}.",)
    return replace(optimizer, groups=groups, notes=notes)


def with_decay_apart(problem: Problem, optimizer: Optimizer) -> tuple[Optimizer, Array]:
    """Return the optimiser with only its decoupled decay, and the decay (W,) that is added to the gradient.

    The loss's weight decay by default stands for the optimiser's, whose steps apply it themselves. One
    that the user gave takes the place of the optimiser's own, unless that equals no penalty, as AdamW's.
    """
    stored, given = problem.model.optimizer, problem.model.weight_decay
    is_given = given.rate != ((stored and stored.equivalent_decay) or 0.0)
    spans = {tensor.label: tensor.span for tensor in problem.layout.tensors}
    decay, groups = np.zeros(problem.layout.size), []
    for group in optimizer.groups:
        for label in group.tensors:
            is_spared = given.rate and not given.applies_to(label)
            decay[spans[label]] = 0.0 if is_spared else given.rate if is_given else group.rule.coupled_decay
        if group.rule.family != "SGD" or not group.rule.decoupled_decay:
            groups.append(group)
            continue
        decayed = set() if is_given else set(filter(given.applies_to, group.tensors))
        spared = group.only(set(group.tensors) - decayed)
        groups += [group.only(decayed), spared._replace(rule=group.rule._replace(decoupled_decay=0.0))]
    return replace(optimizer, groups=tuple(group for group in groups if group.tensors)), decay


def _named(problem: Problem, word: str, momentum: float | None) -> Optimizer:
    """Return the file's optimiser if the word names it and its state serves, and otherwise a new one."""
    stored, name, layout = problem.model.optimizer, _NAMES[word], weight_layout(problem.model)
    momentum = momentum or (_NESTEROV_MOMENTUM if word == "nesterov" else None)
    if stored and stored.bare_state and (name != "SGD" or momentum):
        config = {"learning_rate": 0.0, "momentum": momentum}  # only Keras 3 stores the rate with the state
        stored = with_keras_state(Optimizer(name), config, stored.bare_state, layout)
        if stored.refusal:
            raise InputError(f"{problem.path} holds an optimiser, but as {name} {stored.refusal}")
        (group,) = stored.groups
        group = group._replace(rule=group.rule._replace(learning_rate=group.rule.learning_rate or None))
        note = "Its settings were not saved, and are taken to be Keras's defaults."
        stored = replace(stored, groups=(group,), notes=(note,))
    if stored and stored.groups and name in stored.name.split(" or "):
        optimizer = replace(stored, name=name, refusal=None)
        if stored.refusal and not _has_state(stored):
            note = f"It starts without its state, with the file's settings, since {stored.refusal}."
            groups = tuple(group._replace(steps=0, state={}) for group in stored.groups)
            optimizer = replace(optimizer, groups=groups, notes=(note,))
    else:
        rule = UpdateRule.default(name, "torch" if layout.qualified else "keras")
        note = f"It is a new one, with {'torch' if layout.qualified else 'Keras'}'s default settings."
        optimizer = Optimizer(
            name, groups=(ParameterGroup(rule, tuple(t.label for t in layout.tensors)),), notes=(note,)
        )

    def as_named(rule: UpdateRule) -> UpdateRule:
        if word == "nesterov":
            return rule._replace(nesterov=True, dampening=0.0, momentum=rule.momentum or _NESTEROV_MOMENTUM)
        if name == "AdamW" and rule.coupled_decay:
            return rule._replace(coupled_decay=0.0, decoupled_decay=rule.coupled_decay)
        return rule

    return replace(
        optimizer, groups=tuple(group._replace(rule=as_named(group.rule)) for group in optimizer.groups)
    )


def _of_differentiated(problem: Problem, optimizer: Optimizer) -> Iterator[ParameterGroup]:
    """Yield the groups without their other tensors. One that has no state must be one that no step moves."""
    tensors = {tensor.label: tensor for tensor in problem.layout.tensors}
    is_used = np.zeros(problem.layout.size + 1, bool)  # the last is for the position -1
    for positions in problem.objective().shard.graph.positions.values():
        is_used[positions] = True
    for group in (group.only(tensors) for group in optimizer.groups):
        if group.state is None:
            if lacking := [label for label in group.tensors if is_used[tensors[label].span].any()]:
                raise InputError(
                    f"the {optimizer.name} of {problem.path or 'the model'} has no state for"
                    f" {listed(lacking, 6)}; if training left those frozen, see {option('layers')}"
                )
        elif any(
            a.shape != tensors[label].shape
            for arrays in group.state.values()
            for label, a in zip(group.tensors, arrays, strict=True)
        ):
            raise _refusal(problem, optimizer, "its state does not have the weights' shapes")
        elif group.tensors:
            yield group


def _refusal(problem: Problem, optimizer: Optimizer, reason: str) -> InputError:
    word = optimizer.name.lower() if optimizer.name in FAMILIES else "NAME"
    is_doubt = optimizer.refusal and _has_state(optimizer)
    remedy = "resumes it anyway" if is_doubt else "simulates a new one, without saved state"
    kind = InputError if optimizer.name in FAMILIES else UnsupportedError
    return kind(
        f"{problem.path or 'the model'} holds {optimizer.name}, but {reason}."
        f" {option('optimizer', word)} {remedy}"
    )


def _has_state(optimizer: Optimizer) -> bool:
    return any(group.state is not None for group in optimizer.groups)
