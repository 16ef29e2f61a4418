"""The rows and layers on which `check` forms the exact matrix, chosen so that all its drivers still run."""

from dataclasses import dataclass, replace

from hesscli.analysis import planner
from hesscli.analysis.gate.rule.less_data import Relower, cropped_until, on_rows
from hesscli.analysis.gate.settings import Settings
from hesscli.arrays import Array, Shape
from hesscli.engine.cost import hessian_cost
from hesscli.engine.exact import exact_hessian
from hesscli.engine.exact.matrix import layers_by_driver
from hesscli.engine.objective import Objective

MAX_WEIGHTS = 10_000  # 800 MB, and about 1.2 GB while it is formed
_MAX_SAMPLED_WEIGHTS = 3_000  # past this, a layer joins a sample only if a driver needs it
_MAX_SAMPLED_ROWS = 8  # they take a second set of differences
_BUDGET_SHARE = 1 / 3  # for the matrix, on top of the budget of the differences: about a second by default
# On so many rows the matrix stands in for products. On fewer, both are probed.
MIN_ROWS = 32


@dataclass(frozen=True)
class MatrixCoverage:
    """What the probed matrix was formed on, and what came of it."""

    rows: int
    layers: tuple[str, ...] | None  # None: all
    cropped_to: tuple[Shape, ...] | None
    confirmed: int  # blocks


def affordable_rows(objective: Objective, settings: Settings) -> int:
    """Return the count of rows on which the whole matrix can be formed, which may be 0.

    One row may take the whole budget, since the alternative is to leave blocks untested.
    """
    if objective.size > MAX_WEIGHTS or not planner.matrix_fits(objective.size):
        return 0
    rows, allowed, total = len(objective.data), _BUDGET_SHARE * settings.budget, hessian_cost(objective)
    if total <= allowed:
        return rows
    first = hessian_cost(on_rows(objective, 1, settings.seed))
    if first > allowed:
        return int(first <= settings.budget)
    return 1 + int((rows - 1) * (allowed - first) / (total - first))  # the cost is linear in the rows


def choose_sample(objective: Objective, relower: Relower | None, settings: Settings) -> Objective | None:
    """Return as much of `objective` as has an affordable matrix, or None if not one layer has.

    Rows go first, then the margins of images and sequences, then layers.
    """
    sample = on_rows(objective, min(len(objective.data), _MAX_SAMPLED_ROWS), settings.seed)
    if relower is not None and sample.size <= MAX_WEIGHTS:
        sample = cropped_until(sample, relower, lambda cropped: affordable_rows(cropped, settings) > 0)
    part = sample if affordable_rows(sample, settings) else _on_some_layers(sample, settings)
    return part and on_rows(part, affordable_rows(part, settings), settings.seed)


def sample_hessian(sample: Objective) -> Array:
    """Return the exact matrix (W, W) by the paths that only more rows or weights would make it take.

    Dead units are taken out although that does not pay, and the sum runs over at least two chunks.
    """
    compute = replace(sample.compute, chunk_rows=-(-len(sample.data) // 2), always_prune=True)
    return exact_hessian(replace(sample, compute=compute))


def _on_some_layers(objective: Objective, settings: Settings) -> Objective | None:
    """The smallest layer of each driver, then a second for the blocks between layers, then any others."""
    sizes = {name: span.stop - span.start for name, span in objective.network.layout.layer_spans().items()}
    by_size = sorted((name for name in sizes if sizes[name] <= MAX_WEIGHTS), key=sizes.__getitem__)
    queues = [[name for name in by_size if name in layers] for layers in layers_by_driver(objective)]
    needed = [name for turn in range(2) for queue in queues for name in queue[turn : turn + 1]]
    one_row, chosen = on_rows(objective, 1, settings.seed), list[str]()
    for name in dict.fromkeys([*needed, *by_size]):
        size = sum(sizes[layer] for layer in (*chosen, name))
        if size > (MAX_WEIGHTS if name in needed else _MAX_SAMPLED_WEIGHTS) or not planner.matrix_fits(size):
            continue
        cost = hessian_cost(one_row.restricted([*chosen, name]))
        # The others leave room for a few rows.
        if cost <= settings.budget * (1 if name in needed else _BUDGET_SHARE / 4):
            chosen.append(name)
        elif name not in needed:
            break
    return objective.restricted(chosen) if chosen else None
