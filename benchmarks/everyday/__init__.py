"""Six networks of the kinds that people have, on 256 rows, against the float32 that their users run."""

import json
import sys
from functools import cache, partial

import numpy as np

import hesscli
from benchmarks.harness import HESSCLI, Row, agreement, best_time, process_time, scratch

TITLES = {
    "mlp": "MLP 784-512-512-10",
    "convnet": "MNIST convnet",
    "resnet20": "ResNet-20",
    "mobilenet": "MobileNet, six blocks",
    "lstm": "LSTM, 100 steps",
    "transformer": "Transformer, two blocks",
}
CONVOLUTIONAL = ("convnet", "resnet20", "mobilenet")
LOSS = "sparse_categorical_crossentropy"
# The peers' float32 puts a few ReLUs on the wrong side, each of which changes a whole term of a product.
PRODUCT_TOLERANCE, EIGENVALUE_TOLERANCE = 1e-2, 1e-3


def peer(framework, job, name, repeats=1):
    """The seconds of a peer's whole process, and what it found."""
    script = (
        ["-m", "benchmarks.everyday.in_keras"]
        if framework == "keras"
        else ["benchmarks/everyday/in_torch.py"]
    )
    seconds, printed = process_time(sys.executable, *script, job, scratch(""), name, repeats=repeats)
    return seconds, json.loads(printed.splitlines()[-1])


@cache
def files(name):
    """By format, the model's file and its data's."""
    peer("keras", "make", name)
    peer("torch", "make", name)
    return {
        ".keras": (scratch(f"{name}.keras"), scratch(f"{name}.npz")),
        ".pt2": (scratch(f"{name}.pt2"), scratch(f"{name}.torch.npz")),
    }


def run(command, name, form, *flags, repeats=1):
    """The seconds of our whole process, and its report."""
    model, data = files(name)[form]
    loss = ["--loss", LOSS] if form == ".pt2" else []
    seconds, printed = process_time(
        HESSCLI, command, model, "--data", data, *loss, *flags, "--json", repeats=repeats
    )
    return seconds, json.loads(printed)


def product(name):
    """Our time is the slower of the two formats'. Each is checked against the peer that shares its order."""
    times, errors, peers = [], [], {}
    for (model, data), label, framework in zip(
        files(name).values(), ("JAX", "torch"), ("keras", "torch"), strict=True
    ):
        peers[label] = peer(framework, "product", name)[1]["seconds"]
        hessian = hesscli.hessian_operator(model, data=data, loss=LOSS, precision="float32")
        direction = np.random.default_rng(0).normal(size=hessian.shape[0]).astype(np.float32)
        seconds, found = best_time(partial(hessian.matvec, direction), 6)
        times.append(seconds)
        errors.append(agreement(found, np.load(scratch(f"{name}.{label.lower()}.npy")), PRODUCT_TOLERANCE))
    kind, target = ("convolutional", 2) if name in CONVOLUTIONAL else ("other", 1)
    return Row(f"One product, {kind} networks", TITLES[name], max(times), peers, target, max(errors))


def top_five(name):
    repeats = 1 if name == "resnet20" else 3
    theirs, found = peer("torch", "top", name, repeats)
    for form in files(name):
        ours, report = run("spectrum", name, form, "--top", 5, "--eigenvalues-only", repeats=repeats)
        error = agreement(report["top"], found["top"], EIGENVALUE_TOLERANCE)
        note = f"{report['products']} products; torch {found['products']}"
        case = f"{TITLES[name]}, {form}"
        yield Row("Top five, everyday networks, whole process", case, ours, {"torch": theirs}, 2, error, note)


def defaults(name):
    for command in ("spectrum", "exact"):
        seconds, report = run(command, name, ".keras")
        timings = report["timings"]
        work = sum(timings.values()) - timings["load"]
        state = "converged" if report["converged"] else "NOT CONVERGED"
        note = f"{work / timings['eigenvalues']:.1f} times its search; {state}"
        yield Row(
            "Defaults, everyday networks, whole process", f"{TITLES[name]}, `{command}`", seconds, note=note
        )


def rows():
    yield from map(product, sorted(TITLES, key=lambda name: name not in CONVOLUTIONAL))
    for name in TITLES:
        yield from top_five(name)
    for name in TITLES:
        yield from defaults(name)
