"""The whole Hessian from JAX and from torch.func, in float64, each at its best settings.

Both linearise the gradient once and push batches of unit vectors through it, which is several times faster
than their own `hessian`. A trial on a few columns chooses the batch and how many rows to take at a time.
"""

from functools import cache, reduce

import numpy as np

from benchmarks.cases import Framework
from benchmarks.harness import best_time

TRIAL_COLUMNS = 64


@cache
def jax_framework():
    import jax

    jax.config.update("jax_enable_x64", True)
    return Framework(
        jax.numpy,
        jax.nn.relu,
        jax.nn.sigmoid,
        jax.nn.softmax,
        jax.nn.log_softmax,
        lambda flat, sizes: jax.numpy.split(flat, np.cumsum(sizes)[:-1]),
        lambda step, state, xs: jax.lax.scan(lambda state, x: (step(state, x), None), state, xs)[0],
    )


@cache
def torch_framework():
    import torch

    return Framework(
        torch,
        torch.relu,
        torch.sigmoid,
        lambda x: x.softmax(-1),
        lambda x: x.log_softmax(-1),
        torch.split,
        lambda step, state, xs: reduce(step, xs, state),
    )


def jax_hessian(case):
    """Seconds without compilation, the matrix, and the settings."""
    import jax

    loss = case.loss(jax_framework())
    weights, size = jax.numpy.asarray(case.weights), len(case.weights)

    def compiled(batch, parts, columns):
        def rows_of_hessian(weights, xs, ys):
            def of_part(x, y):
                times_hessian = jax.linearize(lambda w: jax.grad(loss)(w, x, y), weights)[1]
                return jax.lax.map(
                    lambda k: times_hessian(jax.nn.one_hot(k, size)), columns, batch_size=batch
                )

            if parts == 1:
                return of_part(xs[0], ys[0])
            start = jax.numpy.zeros((len(columns), size))
            return jax.lax.scan(lambda total, part: (total + of_part(*part), None), start, (xs, ys))[0]

        arguments = weights, *(jax.numpy.asarray(np.stack(np.split(a, parts))) for a in (case.x, case.y))
        function = jax.jit(rows_of_hessian).lower(*arguments).compile()
        return lambda: function(*arguments).block_until_ready()

    # A short trial is dominated by the forward pass, so a small case is tried whole.
    columns = (
        np.arange(size) if size * size * len(case.x) < 1e9 and case.x.ndim == 2 else _trial_columns(size)
    )

    @cache
    def trial(batch, parts):
        return best_time(compiled(batch, parts, columns))[0]

    batch = min((None, 2, 4, 8, 16, 32), key=lambda batch: trial(batch, 1))
    finalists = [(batch, 1)]
    if len(case.x) % 4 == 0:
        finalists.append((min((batch, 16), key=lambda batch: trial(batch, 4)), 4))
    # The trial cannot rank a split of the rows against none, so both are run whole.
    runs = {settings: _timed(compiled(*settings, np.arange(size))) for settings in finalists}
    (batch, parts), (time, matrix) = min(runs.items(), key=lambda run: run[1][0])
    return time, np.asarray(matrix), f"batch {batch or 1}, rows in {parts}"


def torch_hessian(case, give_up_above):
    """Seconds and the matrix. If the trial shows that it would lose by far, its estimate and no matrix."""
    import torch

    loss = case.loss(torch_framework())
    weights, x, y = map(torch.from_numpy, (case.weights, case.x, case.y))
    size = len(weights)

    def rows_of_hessian(batch, columns):
        times_hessian = torch.func.vjp(lambda w: torch.func.grad(loss)(w, x, y), weights)[1]

        def row(k):
            return times_hessian((torch.arange(size) == k).double())[0]

        return torch.func.vmap(row, chunk_size=batch)(torch.from_numpy(columns))

    trials = {
        b: best_time(lambda b=b: rows_of_hessian(b, _trial_columns(size)))[0] for b in (2, 4, 8, 16, 64)
    }
    batch = min(trials, key=trials.get)
    estimate = trials[batch] * size / TRIAL_COLUMNS
    if estimate > give_up_above:
        return estimate, None
    time, matrix = _timed(lambda: rows_of_hessian(batch, np.arange(size)))
    return time, matrix.numpy()


def _timed(work):
    """The best of three runs, or of one if it is long."""
    first, result = best_time(work, 1)
    return (first, result) if first > 3 else (min(first, best_time(work, 2)[0]), result)


def _trial_columns(size):
    return np.linspace(0, size - 1, TRIAL_COLUMNS).astype(int)
