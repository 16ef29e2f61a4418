"""Which layer is sharp, and which is ill-conditioned: the curvature of each one's diagonal block."""

from collections.abc import Sequence
from math import isfinite
from textwrap import shorten
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.traces import Diagonal
from hesscli.arrays import Array
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.eigenpairs import DIGITS, Eigenpairs, Extremes
from hesscli.linalg.extremes import largest_eigenpair

# Residuals at which a layer's search stops. The error of the value is nearer to their square.
_ROUGH, _FINE = 3e-2, 1e-5
_ROUGH_PRODUCTS, _FINE_PRODUCTS = 12, 200  # limits that a search from a good guess seldom meets


class LayerCurvature(NamedTuple):
    name: str
    weights: int
    trace: float
    trace_error: float  # half the 95% interval; 0 when exact
    largest: float | None = None  # eigenvalue of its diagonal block. An estimate is never too high.
    largest_residual: float | None = None  # 0 when exact
    share: float | None = None  # of the top eigenvector's squared norm, where that was found
    # The rest is None unless every eigenvalue of the block was found.
    smallest: float | None = None
    rank: int | None = None
    condition: float | None = None  # None too where it would only measure the threshold of zero

    @property
    def is_estimate(self) -> bool:
        """Whether a printed digit of `largest` may be wrong."""
        return (self.largest_residual or 0.0) > DIGITS * abs(self.largest or 0.0)

    @property
    def is_singular(self) -> bool:
        """Whether its eigenvalues run down into round-off."""
        return bool(self.rank) and self.condition is None


class Layers(tuple[LayerCurvature, ...]):
    """Each layer's row, and what they say together of the model's largest eigenvalue."""

    sharpest: LayerCurvature | None = None  # None with one layer, or if the sharpness lies between layers
    is_spread = False  # whether no layer alone has half of it

    def __repr__(self) -> str:
        return f"<Layers: {shorten(', '.join(layer.name for layer in self), 160)}>"

    @property
    def trace_shares(self) -> Array:
        """Each layer's share of the summed magnitudes of the traces: (layers,)."""
        sizes = np.abs([layer.trace for layer in self])
        return sizes / (sizes.sum() or 1.0)

    @property
    def worst_conditioned(self) -> LayerCurvature | None:
        """None unless there are two to compare."""
        measured = [layer for layer in self if layer.condition]
        return max(measured, key=lambda layer: layer.condition or 0) if len(measured) > 1 else None


def by_layer(operator: CurvatureOperator, whole: Extremes, diagonal: Diagonal, flops: float | None) -> Layers:
    """Return the table. Blocks are solved, the cheapest first, within `flops`; the others are searched.

    Without `flops` it has only the traces.
    """
    spans = operator.objective.network.layout.layer_spans()
    diagonals = {name: diagonal.values[span] for name, span in spans.items()}
    rows = [
        LayerCurvature(name, len(values), float(values.sum()), diagonal.layer_errors.get(name, 0.0))
        for name, values in diagonals.items()
    ]
    if flops is None:
        return Layers(rows)
    blocks = {name: operator.block(name) for name in spans}
    solved = planner.cheapest(blocks, planner.EIGENVALUES, flops)
    with progress.task("Layers", len(spans)) as advance:
        for index, (name, span) in enumerate(spans.items()):
            block, row = blocks.pop(name), rows[index]  # its forward passes go with it
            if len(spans) == 1 and whole.eigenvalues is not None:
                row = _solved(row, whole)
            elif name in solved:
                matrix = block.dense()
                row = _solved(row, dense_extremes(matrix, block.scales))
                row = row._replace(trace=float(np.trace(matrix)), trace_error=0.0)
            else:
                guess = _guess(whole.leading, span)
                pair = whole.top if len(spans) == 1 else _search(block, guess, flops, len(spans))
                row = row._replace(largest=float(pair.values[0]), largest_residual=float(pair.residuals[0]))
            share = float(np.square(whole.top.vectors[0, span]).sum()) if len(whole.top) else None
            rows[index] = row._replace(share=share)
            advance(1)
    return _with_sharpest(rows, whole.largest.low - whole.zero_tolerance)


def _solved(row: LayerCurvature, block: Extremes) -> LayerCurvature:
    def beyond_round_off(value: float) -> float:
        return value if abs(value) > block.zero_tolerance else 0.0

    return row._replace(
        largest=beyond_round_off(block.largest.low),
        largest_residual=block.largest.high - block.largest.low,
        smallest=beyond_round_off(block.smallest.high),
        rank=row.weights - block.signs.zero,
        condition=block.condition.low if block.condition and isfinite(block.condition.high) else None,
    )


def _search(block: CurvatureOperator, guess: Array, flops: float, layers: int) -> Eigenpairs:
    """Return the block's top pair: finely from a matrix or within its share of `flops`, or else roughly."""
    share = np.inf if isinstance(block, Formed) else max(flops, planner.NEGLIGIBLE_FLOPS) / layers
    fine = planner.affordable_products(block, share, 0, _FINE_PRODUCTS)
    rough = planner.affordable_products(block, planner.MAX_FLOPS / 4 / layers, 1, _ROUGH_PRODUCTS)
    return largest_eigenpair(block.matmat, guess, _FINE if fine > rough else _ROUGH, max(fine, rough))


def _guess(leading: Eigenpairs, span: slice) -> Array:
    """Return the top eigenvector of a block of  sum value x x^T,  with a little of every other direction."""
    noise = np.random.default_rng(0).standard_normal(span.stop - span.start)
    if not len(leading):
        return noise
    sizes = np.sqrt(np.maximum(leading.values / (abs(leading.values[0]) or 1.0), 0))
    factors = sizes[:, None] * leading.vectors[:, span]
    guess = np.linalg.eigh(factors @ factors.T).eigenvectors[:, -1] @ factors
    return guess + noise * (np.linalg.norm(guess) / 100 or 1.0) / np.sqrt(guess.size)


def _with_sharpest(rows: Sequence[LayerCurvature], largest: float) -> Layers:
    """Return the table with the layer that the model's `largest` eigenvalue comes from.

    That of a positive semi-definite matrix is at most the sum of its diagonal blocks'. One of twice that sum
    therefore comes from the blocks between layers.
    """
    layers, own = Layers(rows), np.array([layer.largest or 0.0 for layer in rows]).clip(min=0)
    if len(rows) > 1 and largest > 0:
        layers.is_spread = bool(largest > 2 * own.max())
        layers.sharpest = rows[int(own.argmax())] if largest <= 2 * own.sum() else None
    return layers
