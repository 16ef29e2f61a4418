"""The top eigenvalues, or the trace, as a user of each peer would script them. Run: PEER CASE.pickle.

It is a process of its own that never imports hesscli, and it prints one JSON object.
"""

import json
import pickle
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

COUNT = 5
TOLERANCE = 1e-6  # ARPACK's, on the residual: the loosest power of 100 that is sure to give eight digits


def top_of(operator):
    from scipy.sparse.linalg import eigsh

    start = np.random.default_rng(0).normal(size=operator.shape[0])
    return sorted(eigsh(operator, COUNT, which="LA", tol=TOLERANCE, v0=start)[0], reverse=True)


def jax_with_scipy(logits, arrays, x, y):
    import jax
    from jax.flatten_util import ravel_pytree
    from scipy.sparse.linalg import LinearOperator

    jax.config.update("jax_enable_x64", True)
    framework = SimpleNamespace(xp=jax.numpy, activation=lambda name: getattr(jax.nn, name))
    weights, unravel = ravel_pytree(arrays)
    x, y = jax.device_put((x, y))

    @jax.jit
    def product(weights, direction, x, y):
        def loss(flat):
            return -(y * jax.nn.log_softmax(logits(framework, unravel(flat), x))).sum() / len(x)

        return jax.jvp(jax.grad(loss), (weights,), (direction,))[1]

    shape = (len(weights), len(weights))
    return {"top": top_of(LinearOperator(shape, lambda v: np.array(product(weights, v, x, y)), dtype=float))}


def torch_problem(logits, arrays, x, y):
    import torch

    framework = SimpleNamespace(xp=torch, activation=lambda name: getattr(torch, name))

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.arrays = torch.nn.ParameterList(map(torch.tensor, arrays))

        def forward(self, rows):
            return logits(framework, list(self.arrays), rows)

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    return Network(), torch.nn.CrossEntropyLoss(), (torch.from_numpy(x), torch.from_numpy(y.argmax(1)))


def curvlinops(*case):
    from curvlinops import HessianLinearOperator

    network, loss, rows = torch_problem(*case)
    weights = list(network.parameters())
    operator = HessianLinearOperator(network, loss, weights, [rows], check_deterministic=False)
    return {"top": top_of(operator.to_scipy())}


def pyhessian(*case):
    """At its defaults, which give far fewer digits than the others. More would only take it longer."""
    from pyhessian import hessian

    return {"top": hessian(*torch_problem(*case), cuda=False).eigenvalues(top_n=COUNT)[0]}


def pyhessian_trace(*case):
    """It stops when two running means happen to agree, so its time varies widely with the seed."""
    from pyhessian import hessian

    problem, runs = torch_problem(*case), []
    for _ in range(7):
        start = time.perf_counter()
        estimate = np.mean(hessian(*problem, cuda=False).trace())
        runs.append((time.perf_counter() - start, estimate))
    return {"seconds": [seconds for seconds, _ in runs], "traces": [estimate for _, estimate in runs]}


if __name__ == "__main__":
    peer, path = sys.argv[1:]
    print(json.dumps(globals()[peer](*pickle.loads(Path(path).read_bytes()))))
