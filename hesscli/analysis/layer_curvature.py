"""Which layer is to blame: its trace, its own largest eigenvalue, and its share of the top eigenvector."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hesscli import progress
from hesscli.analysis import effort
from hesscli.analysis.traces import Diagonal
from hesscli.arrays import Array
from hesscli.engine.objective import Objective
from hesscli.engine.products import hessian_product
from hesscli.engine.restriction import restricted
from hesscli.linalg.dense import all_eigenvalues
from hesscli.linalg.eigenpairs import Eigenpairs, Extremes
from hesscli.linalg.extremes import largest_eigenpair

# Residuals at which a layer's search stops. The error of the value is nearer to their square.
_ROUGH, _FINE = 3e-2, 1e-5
_ROUGH_PRODUCTS, _FINE_PRODUCTS = 12, 40


class LayerCurvature(NamedTuple):
    name: str
    weights: int
    trace: float
    trace_error: float  # half the 95% interval; 0 when exact
    # The rest is None if no top eigenvalue was asked for.
    largest: float | None = None  # eigenvalue of its diagonal block. An estimate is never too high.
    largest_residual: float | None = None  # 0 when exact
    share: float | None = None  # of the top eigenvector's squared norm


def by_layer(
    objective: Objective, extremes: Extremes, diagonal: Diagonal, matrix: Array | None, gauss_newton: bool
) -> tuple[LayerCurvature, ...]:
    spans, top = objective.network.layout.layer_spans(), extremes.top

    def largest(name: str, span: slice) -> tuple[float, float]:
        if matrix is not None:
            return float(all_eigenvalues(matrix[span, span])[-1]), 0.0
        pair = top if len(spans) == 1 else _search(objective, name, extremes.leading, gauss_newton)
        return float(pair.values[0]), float(pair.residuals[0])

    layers = []
    with progress.task("Layers", len(spans)) as advance:
        for name, span in spans.items():
            trace, error = float(diagonal.values[span].sum()), diagonal.layer_errors.get(name, 0.0)
            layer = LayerCurvature(name, span.stop - span.start, trace, error)
            if len(top):
                value, residual = largest(name, span)
                share = float(np.square(top.vectors[0, span]).sum())
                layer = layer._replace(largest=value, largest_residual=residual, share=share)
            layers.append(layer)
            advance(1)
    return tuple(layers)


class Sharpest(NamedTuple):
    layer: LayerCurvature | None  # with the largest eigenvalue of its own; None if that lies between layers
    is_spread: bool  # whether that is under half of the model's


def sharpest_layer(layers: Sequence[LayerCurvature], largest: float) -> Sharpest | None:
    """Return where the model's `largest` eigenvalue comes from; None with one layer, or no such eigenvalue.

    A positive semi-definite matrix's is at most the sum of its diagonal blocks'. One of twice that sum comes
    from the blocks between layers.
    """
    own = [layer.largest for layer in layers if layer.largest is not None]
    if len(own) < 2 or largest <= 0:
        return None
    if largest > 2 * sum(max(value, 0) for value in own):
        return Sharpest(None, is_spread=True)
    return Sharpest(layers[int(np.argmax(own))], is_spread=largest > 2 * max(own))


def _search(objective: Objective, layer: str, leading: Eigenpairs, gauss_newton: bool) -> Eigenpairs:
    block, spans = restricted(objective, layer), objective.network.layout.layer_spans()
    guess = _guess(leading, spans[layer])
    cheap = effort.affordable_products(block, effort.SLIGHT / len(spans), least=0, most=_FINE_PRODUCTS)
    most = effort.affordable_products(block, effort.PATIENT / 4 / len(spans), least=1, most=_ROUGH_PRODUCTS)
    product = partial(hessian_product, block, gauss_newton=gauss_newton)
    return largest_eigenpair(product, guess, _FINE if cheap > most else _ROUGH, max(cheap, most))


def _guess(leading: Eigenpairs, span: slice) -> Array:
    """The top eigenvector of a layer's block of  sum value x x^T,  with a little of every other direction."""
    sizes = np.sqrt(np.maximum(leading.values / (abs(leading.values[0]) or 1.0), 0))
    factors = sizes[:, None] * leading.vectors[:, span]
    guess = np.linalg.eigh(factors @ factors.T).eigenvectors[:, -1] @ factors
    noise = np.random.default_rng(0).standard_normal(guess.size) / np.sqrt(guess.size)
    return guess + noise * (np.linalg.norm(guess) / 100 or 1.0)
