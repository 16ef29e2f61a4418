"""The structures that a Laplace approximation can have, what each costs, and which is taken.

| Structure  | Form      | Curvature                                                                        |
|------------|-----------|----------------------------------------------------------------------------------|
| full       | hessian   | The exact Hessian, or Gauss-Newton's matrix G where that gives no Gaussian       |
|            | dense     | G with its eigenvectors, so that held-out rows can try many priors               |
|            | gram      | G through the Gram matrix of its vectors, where those are fewer than the weights |
| kronecker  | kronecker | G's Kronecker factors                                                            |
| last-layer | any       | Full where that costs next to nothing, with the other layers held                |
"""

from math import inf, prod
from typing import Literal, NamedTuple

from hesscli.analysis import planner
from hesscli.analysis.covariance import RAW_SPREAD
from hesscli.engine import cost
from hesscli.engine.jacobian import loss_values
from hesscli.engine.kronecker import factor_sizes, factor_widths
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Hessian
from hesscli.errors import LimitError
from hesscli.spelling import flag, option

Structure = Literal["full", "kronecker", "last-layer"]
Form = Literal["hessian", "dense", "gram", "kronecker"]

DRAWS = 64  # of the weights, for outputs too many to take one by one: a standard deviation to 9%
TUNING_DRAWS = 16  # for each prior that is tried, since only the sum over the rows counts

_VECTORS = 12  # as long as the weights, beside the factors and their eigenvectors
_MAX_GRAM_VALUES = 1 << 26  # 512 MB, unless the full structure is asked for


class LaplacePlan(NamedTuple):
    """Costs are in the units of `engine.cost`."""

    structure: Structure
    form: Form
    cost: float  # of the covariance; infinite if it does not fit in memory
    backward: float  # one value of one row, carried back to the weights
    per_row: float  # the coordinates of a row's gradients, beside the next
    per_value: float  # those of one gradient
    per_draw: float  # one draw of the weights
    coordinates: int  # held at once for one gradient
    layers: tuple[str, ...] | None = None  # that it covers; None: all

    def error_bar_cost(self, rows: int, values: int, ratios: int = 1) -> float:
        """Return the cost of the variances of so many values on each row, under so many priors."""
        return self._cost(rows, values, ratios, self.draws(rows, values, ratios))

    def draws(self, rows: int, values: int, ratios: int = 1) -> int | None:
        """Return how many draws estimate those variances; None where they are affordable exactly."""
        draws = DRAWS if ratios == 1 else TUNING_DRAWS
        limit = max(10 * planner.NEGLIGIBLE_FLOPS, 2 * self._cost(rows, values, ratios, draws))
        is_quick = values <= DRAWS // 2 or self._cost(rows, values, ratios, None) <= limit
        return (
            None if is_quick and planner.fits_in_memory(8 * values * (self.coordinates + values)) else draws
        )

    def _cost(self, rows: int, values: int, ratios: int, draws: int | None) -> float:
        if draws is not None:
            return ratios * draws * (self.per_draw + rows * self.backward)
        sums = 2 * (values + ratios) * self.coordinates + cost.PER_EIGENVECTOR_CUBE * values**2
        return rows * (self.per_row + values * (self.backward + self.per_value + sums))


def plan_laplace(objective: Objective, structure: Structure | None, is_tuned: bool, rows: int) -> LaplacePlan:
    """Return the plan of a structure, or of the best that is affordable with error bars for so many rows."""
    values, hessian = loss_values(objective.shard), Hessian(objective)
    if structure is None:
        full, factored = _full(objective, is_tuned, _MAX_GRAM_VALUES), _kronecker(objective)
        costs = {plan.structure: (plan.cost, plan.error_bar_cost(rows, values)) for plan in (full, factored)}
        is_regression = any(loss.formula.noise == "gaussian" for loss in objective.chosen_losses.values())
        chosen = planner.choose_structure(hessian, costs["full"], costs["kronecker"], is_regression)
        plan = {"full": full, "kronecker": factored}.get(chosen) or _last_layer(objective, is_tuned)
    elif structure == "full":
        plan = _full(objective, is_tuned, inf)
    else:
        plan = _kronecker(objective) if structure == "kronecker" else _last_layer(objective, is_tuned)
    if plan.cost == inf:
        lack = f"covariance of {objective.size:,} weights does not fit in memory"
        if structure:
            raise LimitError(f"the {structure} {lack}; drop {option('structure', structure)}")
        raise LimitError(f"the {lack}; choose fewer with {flag('layers')}")
    return plan


def _full(objective: Objective, is_tuned: bool, most_values: float) -> LaplacePlan:
    hessian, size, backward = Hessian(objective), objective.size, cost.backward_cost(objective)
    if is_tuned:
        forming = planner.matrix_cost(hessian, planner.EIGENVECTORS) + 2 * size**3
    else:  # trained networks mostly have negative curvature, and then need both matrices
        forming = 2 * planner.matrix_cost(hessian, planner.EIGENVALUES) + size**3
    square, copies = 2 * size**2, 4 * cost.PER_ENTRY_READ * size
    dense = LaplacePlan(
        "full", "dense" if is_tuned else "hessian", forming, backward, 0, square + copies, square, size
    )
    count = len(objective.data) * loss_values(objective.shard)
    if count >= size or forming <= planner.NEGLIGIBLE_FLOPS or count * size > most_values:
        return dense
    if not planner.fits_in_memory(count * (size + planner.EIGENVECTORS.copies * count)):
        return dense
    if forming < inf and objective.scales.max() > RAW_SPREAD * objective.scales.min():
        return dense  # a raw column would drown the Gram matrix's other eigenvalues
    forming = count * (2 * backward + copies + 3 * count * size + cost.PER_EIGENVECTOR_CUBE * count**2)
    return LaplacePlan(
        "full", "gram", forming, backward, 0, 2 * count * size + copies, 4 * count * size, size
    )


def _kronecker(objective: Objective) -> LaplacePlan:
    graph, size, sizes = objective.shard.graph, objective.size, factor_sizes(objective)
    per_row = per_value = coordinates = 0
    for matrix, steps in graph.uses.items():
        use, positions = graph.use(steps[0]), sum(prod(graph.use(step).positions) for step in steps)
        (left, right), multiplications = (
            factor_widths(graph, matrix),
            use.multiplications // prod(use.positions),
        )
        is_sparse = (
            positions == 1 or multiplications == use.units
        )  # a gradient of rank one, or an embedding's
        per_row += 2 * (positions * use.groups * use.rows * left + multiplications)
        per_value += 2 * positions * (use.groups * use.units * right + (0 if is_sparse else multiplications))
        coordinates += use.groups * use.units * (positions if is_sparse else use.rows)
    if graph.tied:  # then the whole Jacobian is formed and rotated
        per_value, coordinates = per_value + int(sizes.product), size
    fits = planner.fits_in_memory(2 * sizes.values + _VECTORS * size)
    forming, backward = sizes.forming + sizes.eigenvectors if fits else inf, cost.backward_cost(objective)
    return LaplacePlan(
        "kronecker", "kronecker", forming, backward, per_row, per_value, sizes.product, coordinates
    )


def _last_layer(objective: Objective, is_tuned: bool) -> LaplacePlan:
    layers = _last_layers(objective)
    restricted = objective.restricted(layers)
    full, factored = _full(restricted, is_tuned, 0), _kronecker(restricted)
    plan = full if full.cost <= planner.NEGLIGIBLE_FLOPS else factored
    return plan._replace(structure="last-layer", layers=layers)


def _last_layers(objective: Objective) -> tuple[str, ...]:
    """Return the last layer with weights before each scored output, with any normalisation after it."""
    graph, layout = objective.shard.graph, objective.network.layout
    reached, names = {term.node for term in objective.shard.terms if term.output is not None}, set[str]()
    for step in reversed(graph.steps):
        if step in reached and step in graph.use_steps:
            positions = graph.positions[graph.use(step).matrix]
            names |= {
                layout.tensor_at(int(end)).layer for end in (positions[positions >= 0].min(), positions.max())
            }
        if step in reached and (step not in graph.use_steps or graph.use(step).groups > 1):
            reached.update(graph.nodes[step].inputs)
    return tuple(name for name in layout.layer_spans() if name in names or not names)
