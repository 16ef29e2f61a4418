"""The exact matrix: our `hessian` timing in a fresh process, against warm, compiled peers."""

from statistics import median

import numpy as np

from benchmarks import cases
from benchmarks.harness import Row, agreement, hesscli, scratch
from benchmarks.peers import jax_hessian, torch_hessian

FAMILIES = {
    ("Exact matrix, dense", 15): lambda: [
        cases.dense((13, 32, 16, 3), 300),
        cases.dense((30, 32, 16, 8, 1), 568, "relu"),
        cases.dense((8, 200, 1), 1000),
        cases.dense((64, 32, 10), 1796),
        cases.dense((10, 40, 40, 40, 1), 1000),
        cases.dense((12, 20, 20, 20, 20, 20, 20, 20, 4), 2000, "relu"),
        cases.dense((20, 30, 100), 500),
        cases.dense((4, 64, 64, 3), 152, "relu"),
        cases.dense((784, 8, 10), 1000, "relu"),
        cases.dense((64, 100, 30, 10), 1796),
    ],
    ("Exact matrix, CNN", 10): lambda: [cases.cnn(), cases.cnn(activation="tanh")],
    ("Exact matrix, attention", 4): lambda: [cases.attention(), cases.attention(16, 16, heads=2, rows=100)],
    ("Exact matrix, LSTM", 3): lambda: [cases.lstm(), cases.lstm(12, 8, 20, rows=100, outputs=5)],
}


def hessian_time(case, repeats=3):
    return median(hesscli("exact", case.path)["timings"]["hessian"] for _ in range(repeats))


def rows():
    for (work, target), family in FAMILIES.items():
        for case in family():
            ours = hessian_time(case, repeats=7 if len(case.weights) < 3000 else 3)
            hesscli("exact", case.path, "--save", scratch("H.npy"))
            matrix = np.load(scratch("H.npy"), mmap_mode="r")
            jax_time, jax_matrix, settings = jax_hessian(case)
            torch_time, torch_matrix = torch_hessian(case, give_up_above=1.5 * jax_time)
            error = max(
                agreement(matrix, peer, 1e-11) for peer in (jax_matrix, torch_matrix) if peer is not None
            )
            peers = {"JAX": jax_time, "torch" if torch_matrix is not None else "torch (estimate)": torch_time}
            yield Row(work, case.title, ours, peers, target, error, f"JAX {settings}")
