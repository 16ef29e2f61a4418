"""Holds a network against the live model that it was read from.

A graph records only the forward pass, so a custom backward or a gradient hook leaves no trace in it. Both
sides therefore compute the outputs a and the gradient J^T c of c . a, for a random c. The loss's own gradient
would not do: near a minimum it is nothing but rounding.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.evaluation import evaluate, predict
from hesscli.engine.objective import Objective
from hesscli.errors import InputError, UnsupportedError
from hesscli.network.graph import Network
from hesscli.network.records import Dataset, LossSpec

# The relative error that is allowed, by the narrowest type that the model computes in. Each is 8 units in
# the last place, or about 1,000 where sums too are rounded to that type; float64 is left more, for its erf.
TOLERANCES = {"bfloat16": 6e-2, "float16": 1e-2, "tensorfloat32": 1e-2, "float32": 1e-4, "float64": 1e-9}
_MIN_ROWS, _MAX_ROWS = 3, 31
_MAX_PRODUCTS = 10**9  # multiplications by weights over the rows: about a second
_UNDERFLOW = 1e-30


class LiveModel(Protocol):
    precision: str  # a key of `TOLERANCES`

    def outputs_and_gradients(
        self, inputs: Sequence[Array], cotangents: Mapping[str, Array]
    ) -> tuple[Sequence[Array], Mapping[str, Array]]:
        """Return the outputs so named, in their cotangents' shapes, and J^T c by each tensor's label."""


class _Pass(NamedTuple):
    outputs: list[Array]
    gradient: Array  # (W,)


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Report an error of the framework's, or of the caller's own code, as one line. It stays as the cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())[:300]  # Keras writes it in bold
        raise UnsupportedError(f"{what} ({type(error).__name__}: {reason})") from error


def rows_to_compare(network: Network, inputs: Sequence[Array]) -> list[Array]:
    """Return as many of each input's rows as are quick, evenly spaced, and repeated if there are too few."""
    total, affordable = len(inputs[0]), _MAX_PRODUCTS // max(network.graph.products_per_sample, 1)
    count = max(_MIN_ROWS, min(_MAX_ROWS, total, affordable))
    return [x[np.arange(count) * total // count] for x in inputs]


def require_agreement(network: Network, inputs: Sequence[Array], live: LiveModel) -> str:
    """Return a note on how closely the two agree on these rows. Refuse a difference that is not rounding."""
    rng, tolerance = np.random.default_rng(0), TOLERANCES[live.precision]
    outputs = predict(network, inputs)
    # The derivative of a sigmoid, tanh or softmax near 1 is a difference that has lost its digits.
    cotangents = [rng.normal(size=a.shape) * ((abs(a) < 0.99) | (abs(a) > 1)) for a in outputs]
    ours = _Pass(outputs, _gradient(network, inputs, outputs, cotangents))
    named = {output.name: c for output, c in zip(network.outputs, cotangents, strict=True)}
    their_outputs, their_gradients = live.outputs_and_gradients(inputs, named)
    nudged = cache(lambda: list(_nudged_passes(network, inputs, cotangents, tolerance / 8, rng)))

    def error_in(what: str, part: Callable[[_Pass], Array], theirs: Array, floor: float, cause: str) -> float:
        error, size = _norm(part(ours) - theirs), max(_norm(part(ours)), floor, _UNDERFLOW)
        if not error <= tolerance * size:
            sensitivity = max(_norm(part(each) - part(ours)) for each in nudged())
            if not error <= (allowed := tolerance * size + 2 * sensitivity):
                raise UnsupportedError(
                    f"{what} differs from the live model's own by {error / size:.2g} of its size, and"
                    f" rounding in {live.precision} explains {allowed / size:.2g}: {cause}"
                )
        return error / size

    errors = []
    for index, (output, theirs) in enumerate(zip(network.outputs, their_outputs, strict=True)):
        cause = "it may be random, mix the rows of a batch, or branch on their values"
        errors.append(error_in(f"the output {output.name!r}", _output_part(index), theirs, 0, cause))
    floor = _norm(ours.gradient) / 10  # a tensor's gradient may be exactly zero, as for attention's key bias
    for tensor in reversed(network.layout.tensors):  # the last that differs is the nearest to the cause
        cause = (
            "a custom backward, a straight-through estimator or a hook changes it, so that it is not the"
            " derivative of the outputs; remove that for the Hessian of the forward function"
        )
        theirs, part = their_gradients[tensor.label].ravel(), _gradient_part(tensor.span)
        errors.append(error_in(f"the gradient for {tensor.label}", part, theirs, floor, cause))
    return (
        f"On {len(inputs[0])} rows, the outputs and the gradient are within {max(errors):.1g} of the live"
        f" model's own, which computes in {live.precision}."
    )


def require_same_loss(objective: Objective, theirs: float, precision: str) -> None:
    ours = evaluate(objective).loss
    if not abs(ours - theirs) <= TOLERANCES[precision] * max(abs(ours), 1):
        raise UnsupportedError(
            f"on made-up targets the loss is {ours:.6g}, and the live model's own is {theirs:.6g}: it may"
            " have a term from `add_loss`, or a penalty or a mask that is not read"
        )


def _output_part(index: int) -> Callable[[_Pass], Array]:
    return lambda each: each.outputs[index]


def _gradient_part(span: slice) -> Callable[[_Pass], Array]:
    return lambda each: each.gradient[span]


def _gradient(
    network: Network, inputs: Sequence[Array], outputs: Sequence[Array], cotangents: Sequence[Array]
) -> Array:
    """Return J^T c, (W,), as the gradient of |a - t|^2 / 2 for the targets t = a - c."""
    unmasked = replace(network, outputs=tuple(replace(y, mask=None) for y in network.outputs))
    data = Dataset(tuple(inputs), tuple(a - c for a, c in zip(outputs, cotangents, strict=True)))
    return evaluate(Objective(unmasked, data, (LossSpec("sse"),) * len(outputs)).without_penalties()).gradient


def _nudged_passes(
    network: Network,
    inputs: Sequence[Array],
    cotangents: Sequence[Array],
    size: float,
    rng: np.random.Generator,
) -> Iterator[_Pass]:
    """Yield the pass with the weights and the real inputs moved a little, each way.

    They move as far as rounding could where sums cancel. And a unit that rounding could put on the other
    side of its kink lies there in one of the two.
    """
    weights = network.weights
    step = size * rng.normal(size=weights.shape) * np.where(weights == 0, size, weights)
    shifts = [size * rng.normal(size=x.shape) * x * (x.dtype.kind == "f" and (x % 1).any()) for x in inputs]
    for sign in (1, -1):
        moved = replace(network, weights=weights + sign * step)
        rows = [x + sign * shift for x, shift in zip(inputs, shifts, strict=True)]
        outputs = predict(moved, rows)
        yield _Pass(outputs, _gradient(moved, rows, outputs, cotangents))


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.ravel()))
