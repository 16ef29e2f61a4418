"""The top five eigenvalues as whole processes, the exact trace, and a million weights in bounded memory."""

import json
import sys
from dataclasses import replace
from statistics import median

import cloudpickle
import numpy as np

from benchmarks import cases
from benchmarks.harness import HESSCLI, Row, agreement, hesscli, measured, process_time, scratch
from hesscli.engine.evaluation import evaluate

PEERS = {"JAX with SciPy": "jax_with_scipy", "curvlinops": "curvlinops", "PyHessian": "pyhessian"}


def trained(case, steps=30, rate=0.05):
    """Give it pixels that depend on the class and fit them a little, so that the spectrum has outliers."""
    rng = np.random.default_rng(0)
    patterns = rng.random((case.y.shape[1], *case.x.shape[1:])) ** 4
    case = replace(case, x=np.clip(np.tensordot(case.y, patterns, 1) + case.x / 2, 0, 1))
    objective = case.objective()
    weights, velocity = objective.network.weights, 0
    for _ in range(steps):
        velocity = 0.5 * velocity - rate * evaluate(objective.at(weights)).gradient
        weights = weights + velocity
    for array, tensor in zip(arrays_of(case), objective.network.layout.tensors, strict=True):
        array[...] = tensor.of(weights)
    return case


def arrays_of(case):
    return [array for layer in case.model.layers for array in layer.weights.values()]


def peer(name, case, repeats=3):
    path = scratch(f"case-{id(case)}.pickle")
    path.write_bytes(cloudpickle.dumps((case.logits, arrays_of(case), case.x, case.y)))
    seconds, printed = process_time(
        sys.executable, "benchmarks/spectrum_peers.py", name, path, repeats=repeats
    )
    return seconds, json.loads(printed)


def top_five(case):
    ours, printed = process_time(HESSCLI, "spectrum", case.path, "--top", 5, "--json")
    report, runs = json.loads(printed), {label: peer(name, case) for label, name in PEERS.items()}
    error = max(agreement(report["top"], runs[label][1]["top"], 1e-8) for label in list(PEERS)[:2])
    rough = agreement(runs["PyHessian"][1]["top"], report["top"], 1)
    note = f"{report['products']} products; PyHessian is off by {rough:.0e}"
    times = {label: seconds for label, (seconds, _) in runs.items()}
    return Row("Top five eigenvalues, whole process", case.title, ours, times, 2, error, note)


def trace(case):
    """With no eigenvalue asked for, the search's one product has made the forward pass, so it counts too."""
    reports = [hesscli("spectrum", case.path, "--top", 0) for _ in range(5)]
    ours = median(report["timings"]["trace"] + report["timings"]["eigenvalues"] for report in reports)
    theirs = peer("pyhessian_trace", case, repeats=1)[1]
    errors = np.abs(np.array(theirs["traces"]) / reports[0]["trace"] - 1)
    agreement(np.mean(theirs["traces"]), reports[0]["trace"], 0.2)
    note = f"ours is exact; PyHessian's median run is off by {np.median(errors):.1%}"
    return Row("Trace", case.title, ours, {"PyHessian": median(theirs["seconds"])}, 10, note=note)


def million_weights():
    case = cases.dense((784, 1000, 256, 10), 5000, "relu")
    _, peak, seconds = measured("spectrum", case.path)
    return Row("Default spectrum of a large model", case.title, seconds, note=f"peak {peak / 1e9:.2f} GB")


def rows():
    dense = trained(cases.dense((784, 128, 10), 5000, "relu"))
    yield top_five(dense)
    yield top_five(trained(cases.cnn(side=28, filters=(8, 16), rows=500)))
    yield trace(dense)
    yield million_weights()
