"""The two difference methods beside plain loops, and how all three methods' cost grows with the weights."""

from itertools import accumulate, combinations_with_replacement

import numpy as np

from benchmarks import cases
from benchmarks.harness import Row, agreement, best_time
from benchmarks.peers import jax_framework
from hesscli.engine.differences.four_pass import four_pass_hessian
from hesscli.engine.differences.gradient import gradient_difference_hessian
from hesscli.engine.exact import exact_hessian

FOUR_PASS_STEP, GRADIENT_STEP = 1e-4, 1e-5
# Every pair costs a loop the same, so the four-pass peers are timed on the pairs among this many weights.
TIMED_WEIGHTS = 40


def _log_softmax(x):
    below = x - x.max(-1, keepdims=True)
    return below - np.log(np.exp(below).sum(-1, keepdims=True))


def _split(flat, sizes):
    return [flat[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]


NUMPY = cases.Framework(np, None, None, None, _log_softmax, _split, None)


FOUR_PASS_CASES = [
    ((4, 16, 3), 150),
    ((10, 20, 1), 400),
    ((30, 16, 1), 568),
    ((8, 10, 8, 3), 178),
    ((20, 12, 10), 200),
]
GRADIENT_CASES = [
    ((4, 16, 3), 150),
    ((13, 32, 16, 3), 300),
    ((8, 200, 1), 1000),
    ((64, 32, 10), 1796),
    ((10, 40, 40, 40, 1), 1000),
]


def four_pass(objective):
    return four_pass_hessian(objective, FOUR_PASS_STEP)


def gradient_differences(objective):
    return gradient_difference_hessian(objective, GRADIENT_STEP)


def rows():
    yield from (four_pass_row(cases.dense(*case)) for case in FOUR_PASS_CASES)
    yield from (gradient_row(cases.dense(*case)) for case in GRADIENT_CASES)
    yield from growth_rows("exact", exact_hessian, 2, width=16, depths=(8, 16, 32), count=400)
    yield from growth_rows("four-pass", four_pass, 3, width=4, depths=(5, 10, 20), count=100)
    yield from growth_rows(
        "gradient differences", gradient_differences, 2, width=16, depths=(4, 8, 16), count=200
    )


def four_pass_row(case):
    import numdifftools

    ours, matrix = best_time(lambda: four_pass(case.objective()), 2)
    loss, size = case.loss(NUMPY), len(case.weights)
    chosen = np.linspace(0, size - 1, TIMED_WEIGHTS).astype(int)

    def loss_of_chosen(values):
        weights = case.weights.copy()
        weights[chosen] = values
        return loss(weights, case.x, case.y)

    start = case.weights[chosen]
    peers = {
        "NumPy loop": lambda: looped_four_pass(loss_of_chosen, start),
        "numdifftools": lambda: numdifftools.Hessian(loss_of_chosen, step=FOUR_PASS_STEP)(start),
    }
    timed = {name: best_time(work, 2) for name, work in peers.items()}
    error = max(agreement(matrix[np.ix_(chosen, chosen)], found, 1e-5) for _, found in timed.values())
    scale = size * (size + 1) / (TIMED_WEIGHTS * (TIMED_WEIGHTS + 1))
    times = {name: time * scale for name, (time, _) in timed.items()}
    return Row(
        "Four-pass differences",
        case.title,
        ours,
        times,
        20,
        error,
        f"peers scaled up from {TIMED_WEIGHTS} weights",
    )


def looped_four_pass(loss, weights):
    shifts = FOUR_PASS_STEP * np.eye(len(weights))
    matrix = np.empty(shifts.shape)
    for p, q in combinations_with_replacement(range(len(weights)), 2):
        up, down, shift = weights + shifts[p], weights - shifts[p], shifts[q]
        matrix[p, q] = matrix[q, p] = (
            loss(up + shift) - loss(up - shift) - loss(down + shift) + loss(down - shift)
        )
    return matrix / (4 * FOUR_PASS_STEP**2)


def gradient_row(case):
    import jax

    compiled = jax.jit(jax.grad(case.loss(jax_framework())))
    x, y = jax.numpy.asarray(case.x), jax.numpy.asarray(case.y)
    compiled(case.weights, x, y).block_until_ready()

    def looped():
        shifts = GRADIENT_STEP * np.eye(len(case.weights))
        pairs = [
            (compiled(case.weights + shift, x, y), compiled(case.weights - shift, x, y)) for shift in shifts
        ]
        return np.array([np.asarray(up) - np.asarray(down) for up, down in pairs]) / (2 * GRADIENT_STEP)

    ours, matrix = best_time(lambda: gradient_differences(case.objective()), 2)
    theirs, expected = best_time(looped, 2)
    return Row(
        "Gradient differences", case.title, ours, {"JAX loop": theirs}, 2, agreement(matrix, expected, 1e-7)
    )


def growth_rows(name, method, power, width, depths, count):
    """Networks grow deeper here. A wider layer costs the differences less than this, since one unit moves."""
    earlier = None
    for depth in depths:
        case = cases.dense((width,) * (depth + 1), count)
        time, size = best_time(lambda case=case: method(case.objective()), 2)[0], len(case.weights)
        note = (
            ""
            if earlier is None
            else f"grows as W^{np.log(time / earlier[0]) / np.log(size / earlier[1]):.2f}"
        )
        yield Row(
            f"Growth: {name}, expected W^{power}", f"{depth} layers of {width}, W = {size:,}", time, note=note
        )
        earlier = time, size
