"""Which layer is sharp, and which is ill-conditioned: the curvature of each one's diagonal block."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import isfinite
from textwrap import shorten
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import planner
from hesscli.analysis.traces import Diagonal, informative
from hesscli.arrays import Array
from hesscli.engine.operators import CurvatureOperator, Formed
from hesscli.linalg.dense import dense_extremes
from hesscli.linalg.eigenpairs import DIGITS, Extremes, LowRank
from hesscli.linalg.extremes import largest_eigenpair

_TOLERANCE = DIGITS / 2  # the residual at which a layer's search stops. Its error is nearer to the square.
_FEW_PRODUCTS, _MAX_PRODUCTS = 4, 200  # from a good guess, the first gives about three digits


class LayerCurvature(NamedTuple):
    name: str
    weights: int
    trace: float | None  # None if its error bar says nothing
    trace_error: float  # half the 95% interval; 0 when exact
    largest: float | None = None  # eigenvalue of its diagonal block. An estimate is never too high.
    largest_residual: float | None = None  # 0 when exact, and None for a bare Rayleigh quotient
    share: float | None = None  # of the top eigenvector's squared norm, where that was found
    # The rest is None unless every eigenvalue of the block was found.
    smallest: float | None = None
    rank: int | None = None
    condition: float | None = None  # None too where it would only measure the threshold of zero

    @property
    def is_estimate(self) -> bool:
        """Whether a printed digit of `largest` may be wrong."""
        if self.largest is None:
            return False
        return self.largest_residual is None or self.largest_residual > DIGITS * abs(self.largest)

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
        sizes = np.abs([layer.trace or 0.0 for layer in self])
        return sizes / (sizes.sum() or 1.0)

    @property
    def worst_conditioned(self) -> LayerCurvature | None:
        """None unless there are two to compare."""
        measured = [layer for layer in self if layer.condition]
        return max(measured, key=lambda layer: layer.condition or 0) if len(measured) > 1 else None


class _Largest(NamedTuple):
    value: float
    residual: float | None


def by_layer(
    operator: CurvatureOperator,
    probed: CurvatureOperator,
    whole: Extremes,
    diagonal: Diagonal,
    solving_flops: float,
    searching_flops: float | None,
) -> Layers:
    """Return the table. Blocks are solved, the cheapest first, and the others are searched with `probed`.

    Without `searching_flops` it has only the traces.
    """
    spans, rows = operator.objective.network.layout.layer_spans(), {}
    for name, span in spans.items():
        values, error = diagonal.values[span], diagonal.layer_errors.get(name, 0.0)
        share = float(np.square(whole.top.vectors[0, span]).sum()) if len(whole.top) else None
        rows[name] = LayerCurvature(
            name, len(values), informative(float(values.sum()), error), error, share=share
        )
    if searching_flops is None:
        return Layers(rows.values())
    if len(spans) == 1 and whole.eigenvalues is not None:
        return Layers(_solved(row, whole) for row in rows.values())
    blocks = {name: operator.block(name) for name in spans} if solving_flops else {}
    solved = planner.cheapest(blocks, planner.EIGENVALUES, solving_flops)
    others = {name: span for name, span in spans.items() if name not in solved}
    with progress.task("Layers", len(spans)) as advance:
        for name in filter(solved.__contains__, spans):
            block = blocks.pop(name)
            matrix = block.dense()
            row = _solved(
                rows[name], dense_extremes(matrix, block.scales, block=planner.low_rank_block(block))
            )
            rows[name] = row._replace(trace=float(np.trace(matrix)), trace_error=0.0)
            advance(1)
        if len(spans) == 1 and others:
            found = dict.fromkeys(others, _Largest(float(whole.top.values[0]), float(whole.top.errors[0])))
        else:
            found = _searched(probed, others, whole.low_rank, searching_flops, advance)
    for name, (largest, residual) in found.items():
        rows[name] = rows[name]._replace(largest=largest, largest_residual=residual)
    return _with_sharpest(list(rows.values()), whole.largest.low - whole.zero_tolerance)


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


def _searched(
    operator: CurvatureOperator,
    spans: Mapping[str, slice],
    low_rank: LowRank,
    flops: float,
    advance: progress.Advance,
) -> dict[str, _Largest]:
    """Return by layer a lower bound on its block's top eigenvalue.

    Where there are too few products to go round, every layer gets its guess's Rayleigh quotient, and the
    sharpest get the products.
    """
    guesses, found = np.zeros(operator.size), dict[str, _Largest]()
    for span in spans.values():
        guesses[span] = _guess(low_rank, span)
    most, order = _MAX_PRODUCTS * len(spans), list(spans)
    left = most if isinstance(operator, Formed) else planner.affordable_products(operator, flops, 0, most)
    if left < _FEW_PRODUCTS * len(spans):
        quotients = operator.block_quotients(list(spans.values()), guesses)
        found = {
            name: _Largest(float(quotient), None) for name, quotient in zip(spans, quotients, strict=True)
        }
        order.sort(key=lambda name: -found[name].value)
        left -= round(len(spans) * operator.quotient_products)
    for place, name in enumerate(order):
        if left >= _FEW_PRODUCTS:
            share = int(np.clip(left // (len(order) - place), _FEW_PRODUCTS, _MAX_PRODUCTS))
            matvec = partial(_block_product, operator, spans[name])
            pair, products = largest_eigenpair(matvec, guesses[spans[name]], _TOLERANCE, share)
            found[name], left = _Largest(float(pair.values[0]), float(pair.residuals[0])), left - products
        advance(1)
    return found


def _block_product(operator: CurvatureOperator, span: slice, direction: Array) -> Array:
    return operator.block_product(span, direction).astype(np.float64)


def _guess(low_rank: LowRank, span: slice) -> Array:
    """Return a unit vector: the top eigenvector of a block of L, with a little of every other direction."""
    guess, noise = (
        low_rank.top_direction(span),
        np.random.default_rng(0).standard_normal(span.stop - span.start),
    )
    guess += noise * (np.linalg.norm(guess) / 100 or 1.0) / np.sqrt(guess.size)
    return guess / np.linalg.norm(guess)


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
