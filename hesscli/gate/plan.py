"""What `check` does within a budget of operations. No clock is read, so every machine does the same."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import comb

import numpy as np

from hesscli.analysis import planner
from hesscli.arrays import Array, Shape
from hesscli.engine import cost
from hesscli.engine.exact.matrix import layers_by_driver
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Hessian
from hesscli.engine.ties import untied_size
from hesscli.errors import InputError
from hesscli.gate.settings import Method, Settings
from hesscli.gate.steps import STEPS
from hesscli.network.graph import Network
from hesscli.network.records import Dataset

Relower = Callable[[Sequence[Shape]], Network] | None  # the same model, for inputs of other shapes

FOUR_PASS_STEPS = 6  # down from 1e4 times the step that suited the gradient
MATRICES_HELD = 8  # at the peak of a comparison or a diagnosis
MAX_WEIGHTS = 10_000  # of a matrix: 800 MB, and about 1.2 GB while it is formed
# The probes may use the whole budget, and seldom need a third of it. These shares come on top.
_MATRIX_SHARE = 1 / 3  # about a second by default
_EXTRA_SHARE = 1 / 15  # for each method's entries, which the verdict does not need
# The rest keep the default check of a published model to a few seconds.
_MIN_ROWS = 32  # that are kept before directions are given up, and on which a matrix stands in for products
_MAX_MATRIX_ROWS = 8  # of a matrix that is probed beside the products, by a second set of differences
_MAX_MATRIX_WEIGHTS = 3_000  # past this, a layer joins such a matrix only if a driver needs it
_MAX_SAMPLED = 12  # weights whose entries are differenced
_SHORTEST_HALVED = 32  # positions along an axis of an image or a sequence


@dataclass(frozen=True)
class Plan:
    """The defaults are the leanest."""

    settings: Settings
    rows: int
    groups: int  # runs of tensors; a direction lies within one
    probes: int = 1  # directions in each group
    nudges: int = 4  # that measure the round-off
    four_pass_pairs: int = 0  # of different groups, beside each group with itself
    whole: frozenset[Method] = frozenset()  # the difference matrices that are formed
    sampled: int = 2  # weights at which the others are taken
    forms_matrix: bool = True  # or else products are probed
    is_sample: bool = False  # whether some rows or margins are left out


def plan_check(
    objective: Objective, settings: Settings, supplied: Collection[str] = (), relower: Relower = None
) -> tuple[Objective, Plan]:
    """Return as much of the data as the budget allows and the plan for it, given the kinds `supplied`."""
    tensors = len(objective.network.layout.tensors)
    one_row = Plan(settings, 1, tensors)
    cropped = _cropped_until(objective, relower, lambda part: settings.full or _is_affordable(one_row, part))
    # A supplied block can agree only with one of ours that was verified apart from the others.
    fewest_groups = tensors if "matrix" in supplied or "function" in supplied else 1
    for plan in _ever_leaner(settings, len(objective.data), tensors, fewest_groups):
        if settings.full or _is_affordable(plan, cropped):
            break
    plan, sample = _with_extras(plan, cropped), _on_rows(cropped, plan.rows, settings)
    if not (settings.full or "matrix" in supplied):
        rows = 0 if "function" in supplied else _matrix_rows(sample, settings)
        if rows >= min(plan.rows, _MIN_ROWS):
            plan, sample = replace(plan, rows=rows), _on_rows(sample, rows, settings)
        else:
            plan = replace(plan, forms_matrix=False)
    return sample, replace(plan, is_sample=sample is not objective)


def plan_matrix(objective: Objective, settings: Settings, relower: Relower) -> tuple[Objective, Plan] | None:
    """Return as much of `objective` as has an affordable matrix and its plan, or None if not one layer has.

    Rows go first, then the margins of images and sequences, then layers.
    """
    sample = _on_rows(objective, _MAX_MATRIX_ROWS, settings)
    if sample.size <= MAX_WEIGHTS:
        sample = _cropped_until(sample, relower, lambda part: _matrix_rows(part, settings) > 0)
    if not _matrix_rows(sample, settings):
        if not (layers := _affordable_layers(_on_rows(sample, 1, settings), settings.budget)):
            return None
        sample = sample.restricted(layers)
    rows, tensors = _matrix_rows(sample, settings), len(sample.network.layout.tensors)
    # One method is enough here, and the last has the most digits.
    plan = Plan(replace(settings, method=settings.methods[-1:]), rows, tensors, is_sample=True)
    return _on_rows(sample, rows, settings), plan


def _ever_leaner(settings: Settings, rows: int, tensors: int, fewest_groups: int) -> Iterator[Plan]:
    """Yield plans. Rows go first: they repeat one another's arithmetic, whereas each tensor has its own."""
    for count in _falling(rows, _MIN_ROWS):
        yield Plan(settings, count, tensors, probes=2, nudges=7, four_pass_pairs=2 * tensors)
    for count in _falling(min(rows, _MIN_ROWS), 1):
        yield Plan(settings, count, tensors)
    for groups in _falling(tensors, fewest_groups):
        yield Plan(settings, 1, groups)


def _falling(count: int, least: int) -> Iterator[int]:
    """Yield from `count` down by quarters, to `least` if that is lower."""
    while count > least:
        yield count
        count = max(least, count * 3 // 4)
    yield count


def _is_affordable(plan: Plan, objective: Objective) -> bool:
    """Return whether the probes are within the budget, even if every step has to be tried."""
    nudged, pairs = 1 + comb(plan.nudges + 1, 2), min(plan.four_pass_pairs, comb(plan.groups, 2))
    gradients = nudged + plan.groups * plan.probes * 2 * len(STEPS)
    passes = nudged + (plan.groups + pairs) * 4 * FOUR_PASS_STEPS + gradients * cost.PASSES_PER_GRADIENT
    return passes * cost.forward_cost(objective, plan.rows) <= plan.settings.budget


def _with_extras(plan: Plan, objective: Objective) -> Plan:
    """Return the plan with whole difference matrices and more four-pass blocks, where they are cheap."""
    settings, size = plan.settings, untied_size(objective.shard)
    one_pass = cost.forward_cost(objective, plan.rows)
    allowed = np.inf if settings.full else _EXTRA_SHARE * settings.budget
    costs = {
        "gradient": 2 * size * cost.PASSES_PER_GRADIENT * one_pass,
        "four-pass": cost.four_pass_cost(objective, plan.rows),
    }
    whole = [m for m in settings.methods if costs[m] + cost.PER_ENTRY_COMPARED * size**2 <= allowed]
    differences = allowed / one_pass / 4  # by four passes each
    pairs = np.clip(differences / FOUR_PASS_STEPS - plan.groups, plan.four_pass_pairs, comb(plan.groups, 2))
    return replace(
        plan,
        four_pass_pairs=int(pairs),
        whole=frozenset(whole if planner.fits_in_memory(MATRICES_HELD * size**2) else ()),
        sampled=int(min(objective.size, _MAX_SAMPLED, max(2, differences**0.5))),
    )


def _matrix_rows(objective: Objective, settings: Settings) -> int:
    """Return the count of rows on which the whole matrix can be formed, which may be 0.

    One row may take the whole budget, since the alternative is to leave blocks untested.
    """
    first, total = (planner.matrix_cost(Hessian(o)) for o in (_on_rows(objective, 1, settings), objective))
    if objective.size > MAX_WEIGHTS or first > settings.budget:
        return 0
    # The cost is linear in the rows.
    return int(np.interp(_MATRIX_SHARE * settings.budget, [first, total], [1, len(objective.data)]))


def _affordable_layers(one_row: Objective, budget: float) -> list[str]:
    """Return the smallest layer of each driver, a second for the blocks between layers, then any others."""
    sizes = {name: span.stop - span.start for name, span in one_row.network.layout.layer_spans().items()}
    by_size = sorted((name for name in sizes if sizes[name] <= MAX_WEIGHTS), key=sizes.__getitem__)
    queues = [[name for name in by_size if name in layers] for layers in layers_by_driver(one_row)]
    needed = [name for turn in range(2) for queue in queues for name in queue[turn : turn + 1]]
    chosen: list[str] = []
    for name in dict.fromkeys([*needed, *by_size]):
        # Those that no driver needs leave room for a few rows.
        most, share = (MAX_WEIGHTS, 1) if name in needed else (_MAX_MATRIX_WEIGHTS, _MATRIX_SHARE / 4)
        if sum(sizes[layer] for layer in (*chosen, name)) > most:
            continue
        if planner.matrix_cost(Hessian(one_row.restricted([*chosen, name]))) <= share * budget:
            chosen.append(name)
        elif name not in needed:
            break
    return chosen


def _on_rows(objective: Objective, count: int, settings: Settings) -> Objective:
    """Return it on random rows. Those of zero weight test nothing, and are taken last."""
    if count >= len(objective.data):
        return objective
    has_weight = objective.data.has_weight()
    useful, rng = np.flatnonzero(has_weight), np.random.default_rng(settings.seed)
    rows = np.append(rng.choice(useful, min(count, len(useful)), replace=False), np.flatnonzero(~has_weight))
    return replace(objective, data=objective.data.take(np.sort(rows[:count])))


def _cropped_until(objective: Objective, relower: Relower, fits: Callable[[Objective], bool]) -> Objective:
    """Return the middle of the images or sequences, halved until it fits, if the model takes other sizes."""
    while relower is not None and not fits(objective):
        old, data = objective.network, objective.data
        shapes = [x.shape for x in old.inputs]
        halved = [(*(n // 2 if n >= _SHORTEST_HALVED else n for n in s[:-1]), *s[-1:]) for s in shapes]
        if halved == shapes:
            break
        try:
            new = relower(halved)
        except InputError:  # a dense layer fixes the size
            break
        inputs = [_middle(x, a, b) for x, a, b in zip(data.inputs, shapes, halved, strict=True)]
        targets = [
            None if y is None else _middle(y, a.shape, b.shape)
            for y, a, b in zip(data.targets, old.outputs, new.outputs, strict=True)
        ]
        weights = {
            i: _middle(u, old.outputs[i].shape, new.outputs[i].shape) for i, u in data.sample_weights.items()
        }
        data = Dataset(tuple(inputs), tuple(targets), data.source, sample_weights=weights)
        objective = replace(objective, network=new, data=data)
    return objective


def _middle(rows: Array, old: Shape, new: Shape) -> Array:
    """Return rows (N, *old) cropped to (N, *new). Labels and weights lack axes, or have size 1 there."""
    sizes = zip(rows.shape[1:], old, new, strict=False)
    spans = [slice((a - b) // 2, (a + b) // 2) if size == a else slice(None) for size, a, b in sizes]
    return rows[(slice(None), *spans)]
