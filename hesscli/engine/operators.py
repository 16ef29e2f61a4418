"""Symmetric (W, W) matrices of curvature, behind the one interface that every analysis uses.

A new kind is a subclass with a `matmat` and an entry in `MATRICES`. It overrides the rest where it knows a
quicker way than products.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial

import numpy as np

from hesscli.arrays import Array, tiles
from hesscli.engine import cost
from hesscli.engine.diagonal import exact_diagonal, known_weights
from hesscli.engine.empirical_fisher import fisher_curvature, fisher_diagonal, row_divisor
from hesscli.engine.exact import exact_hessian
from hesscli.engine.kronecker import KroneckerFactors, factor_sizes, kronecker_factors
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.engine.quadratic_forms import quadratic_forms
from hesscli.engine.ties import untied_size
from hesscli.linalg.dense import live_rows

_ROWS_AT_ONCE = 256  # of a matrix that is formed from products


class CurvatureOperator(ABC):
    """A matrix over the weights of `objective`."""

    title = "matrix"  # as in "eigenvalues of the ..."
    is_hessian = False  # whether its eigenvalues tell a saddle from a minimum
    models_loss = True  # whether v^T M v / 2 stands for the loss's rise along v, so that it bounds a step
    quotient_products = 1.0  # what one of `block_quotients` costs, in products
    notes: tuple[str, ...] = ()  # sentences that a report must give with it
    held_values = 0  # of another matrix, which stays in memory while this one is worked on

    def __init__(self, objective: Objective) -> None:
        self.objective, self.size = objective, objective.size

    @abstractmethod
    def matmat(self, directions: Array) -> Array:
        """Return the products with directions (W,) or (T, W), in a new array of the same shape."""

    def dense(self) -> Array:
        """Return the matrix, (W, W)."""
        matrix = np.empty((self.size, self.size))
        for rows in tiles(0, self.size, _ROWS_AT_ONCE):
            matrix[rows] = self.matmat(np.eye(rows.stop - rows.start, self.size, rows.start))
        return matrix

    def diagonal(self, flops: float = np.inf) -> tuple[Array, Array]:
        """Return the diagonal (W,) where a formula gives it within `flops`, and a mask of those entries."""
        return np.zeros(self.size), np.zeros(self.size, bool)

    def block(self, layer: str) -> "CurvatureOperator":
        """Return one layer's diagonal block: the curvature with the other layers held still."""
        span = self.objective.network.layout.layer_spans()[layer]
        block = self._block(self.objective.restricted([layer]), span)
        block.scales = self.scales[span]
        return block

    def block_product(self, span: slice, direction: Array) -> Array:
        """Return a diagonal block's product with a direction, from a product with the whole."""
        return self.matmat(np.pad(direction, (span.start, self.size - span.stop)))[span]

    def block_quotients(self, spans: Sequence[slice], vector: Array) -> Array:
        """Return  v^T H v  for the part v of a vector (W,) in each span: (spans,)."""
        return np.array([vector[span] @ self.block_product(span, vector[span]) for span in spans])

    def in_float32(self) -> "CurvatureOperator | None":
        """Return the same matrix with products in float32, or None if they do not come from the objective."""
        single = copy(self)
        single.objective = self.objective.varied(dtype=np.float32)
        vars(single).pop("product_cost", None)
        return single

    @cached_property
    def scales(self) -> Array:
        """What to divide row and column i by, before anything is told from round-off: (W,)."""
        return self.objective.scales

    @cached_property
    def product_cost(self) -> float:
        return cost.hvp_cost(self.objective)

    @cached_property
    def dense_cost(self) -> float:
        return self.size * self.product_cost

    @cached_property
    def live_size(self) -> int:
        """The count of rows that are not known to be zero."""
        return self.size

    def _block(self, restricted: Objective, span: slice) -> "CurvatureOperator":
        block = FromCallable(restricted, partial(self.block_product, span))
        block.product_cost = self.product_cost
        return block


class Hessian(CurvatureOperator):
    """H = d2E / dw2, for the objective E."""

    title, is_hessian = "Hessian", True
    quotient_products = 0.15  # one of a product's six multiplications, and the curved ops, from the layer on

    def matmat(self, directions: Array) -> Array:
        return hessian_product(self.objective, directions)

    def block_quotients(self, spans: Sequence[slice], vector: Array) -> Array:
        return quadratic_forms(self.objective, spans, vector)

    def dense(self) -> Array:
        return exact_hessian(self.objective)

    def diagonal(self, flops: float = np.inf) -> tuple[Array, Array]:
        return exact_diagonal(self.objective, flops)

    @cached_property
    def dense_cost(self) -> float:
        return cost.hessian_cost(self.objective)

    @cached_property
    def held_values(self) -> int:  # type: ignore[override]
        """With ties, the matrix of the untied weights and its partial sums."""
        shard = self.objective.shard
        return 2 * untied_size(shard) ** 2 if shard.graph.tied else 0

    def _block(self, restricted: Objective, span: slice) -> CurvatureOperator:
        return type(self)(restricted)


class GaussNewton(Hessian):
    """G = sum over rows of J^T M J, plus the penalty's curvature: the Hessian of the linearised network."""

    title, is_hessian = "Gauss-Newton matrix", False

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective.varied(linearised=True))


class Kronecker(CurvatureOperator):
    """G's block of each weight matrix as a Kronecker product (kronecker.py), plus the penalty's curvature."""

    title = "Kronecker-factored Gauss-Newton matrix"

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective if objective.compute.device == "cpu" else objective.on("cpu"))

    @cached_property
    def factors(self) -> KroneckerFactors:
        return kronecker_factors(self.objective)

    @cached_property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.factors.notes

    def matmat(self, directions: Array) -> Array:
        return self.factors.matmat(directions) + self.objective.network.penalty.curvature * directions

    def diagonal(self, flops: float = np.inf) -> tuple[Array, Array]:
        return self.factors.diagonal() + self.objective.network.penalty.curvature, np.ones(self.size, bool)

    def in_float32(self) -> None:
        return None

    @cached_property
    def product_cost(self) -> float:
        return factor_sizes(self.objective).product


class EmpiricalFisher(CurvatureOperator):
    """F = the mean over rows of g g^T (empirical_fisher.py), plus the penalty's curvature."""

    title, models_loss = "empirical Fisher", False

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective.varied(linearised=True))
        self.divisor = row_divisor(objective)

    def matmat(self, directions: Array) -> Array:
        return hessian_product(self.objective, directions, partial(fisher_curvature, self.divisor))

    def diagonal(self, flops: float = np.inf) -> tuple[Array, Array]:
        diagonal = fisher_diagonal(self.objective, self.divisor) + self.objective.network.penalty.curvature
        return diagonal, known_weights(self.objective, self.objective.shard.graph.dense_matrices())

    def _block(self, restricted: Objective, span: slice) -> CurvatureOperator:
        return EmpiricalFisher(restricted)


class Rescaled(CurvatureOperator):
    """D M D, for another operator M and D = diag(factors): the curvature in other units of the weights."""

    models_loss = False

    def __init__(self, source: CurvatureOperator, factors: Array) -> None:
        super().__init__(source.objective)
        self.source, self.factors, self.quotient_products = source, factors, source.quotient_products
        self.product_cost, self.held_values = source.product_cost, source.held_values

    def matmat(self, directions: Array) -> Array:
        return self.factors * self.source.matmat(self.factors * directions)

    def block_quotients(self, spans: Sequence[slice], vector: Array) -> Array:
        return self.source.block_quotients(spans, self.factors * vector)

    def dense(self) -> Array:
        matrix = self.source.dense()
        for rows in tiles(0, self.size, _ROWS_AT_ONCE):
            matrix[rows] *= np.outer(self.factors[rows], self.factors)  # which keeps it symmetric to the bit
        return matrix

    def diagonal(self, flops: float = np.inf) -> tuple[Array, Array]:
        diagonal, known = self.source.diagonal(flops)
        return self.factors**2 * diagonal, known

    def in_float32(self) -> CurvatureOperator | None:
        single = self.source.in_float32()
        return single and Rescaled(single, self.factors)

    @cached_property
    def scales(self) -> Array:
        """The factors are what chooses the units."""
        return np.ones(self.size)

    @cached_property
    def dense_cost(self) -> float:
        return self.source.dense_cost

    def _block(self, restricted: Objective, span: slice) -> CurvatureOperator:
        return Rescaled(self.source._block(restricted, span), self.factors[span])


class ScaleFree(Rescaled):
    """diag|w| H diag|w|. Scaling a ReLU unit's inputs by c and its outputs by 1/c leaves it as it is."""

    title = "scale-free Hessian"

    def __init__(self, objective: Objective) -> None:
        super().__init__(Hessian(objective), np.abs(objective.network.weights))


class FromCallable(CurvatureOperator):
    """The matrix of a function from one vector (W,) to its product (W,)."""

    def __init__(self, objective: Objective, matvec: Callable[[Array], Array]) -> None:
        super().__init__(objective)
        self.matvec = matvec

    def matmat(self, directions: Array) -> Array:
        return np.array([self.matvec(row) for row in np.atleast_2d(directions)]).reshape(directions.shape)

    def in_float32(self) -> None:
        return None


class Formed(CurvatureOperator):
    """Another operator, whose matrix is in memory. Products come from whichever of the two is quicker."""

    def __init__(self, source: CurvatureOperator, matrix: Array | None = None) -> None:
        super().__init__(source.objective)
        self.source, self.title, self.is_hessian = source, source.title, source.is_hessian
        self.matrix, self.dense_cost = source.dense() if matrix is None else matrix, 0.0
        self.product_cost = min(source.product_cost, cost.PER_ENTRY_READ * self.matrix.size)

    def matmat(self, directions: Array) -> Array:
        if self.product_cost < self.source.product_cost:
            return directions @ self.matrix
        return self.source.matmat(directions)

    def dense(self) -> Array:
        return self.matrix

    def block_product(self, span: slice, direction: Array) -> Array:
        block = self.matrix[span, span]
        if cost.PER_ENTRY_READ * block.size < self.source.product_cost:
            return block @ direction
        return self.source.block_product(span, direction)

    def in_float32(self) -> None:
        return None

    def diagonal(self, flops: float = np.inf) -> tuple[Array, Array]:
        return self.matrix.diagonal().copy(), np.ones(self.size, bool)

    @cached_property
    def scales(self) -> Array:
        return self.source.scales

    @cached_property
    def live_size(self) -> int:
        return len(live_rows(self.matrix))

    def _block(self, restricted: Objective, span: slice) -> CurvatureOperator:
        block = Formed(self.source._block(restricted, span), self.matrix[span, span])
        block.held_values = self.matrix.size
        return block


# By the name that users give.
MATRICES: dict[str, type[CurvatureOperator]] = {
    "hessian": Hessian,
    "gauss-newton": GaussNewton,
    "kronecker": Kronecker,
    "scale-free": ScaleFree,
    "empirical-fisher": EmpiricalFisher,
}
