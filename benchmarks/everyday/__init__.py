"""Six networks of the kinds that people have, against the float32 that their users run."""

import json
import sys
from functools import cache, partial

import numpy as np

import hesscli
from benchmarks.harness import HESSCLI, Row, agreement, best_time, measured, process_time, scratch

TITLES = {
    "mlp": "MLP 784-512-512-10",
    "convnet": "MNIST convnet",
    "resnet20": "ResNet-20",
    "mobilenet": "MobileNet, six blocks",
    "lstm": "LSTM, 100 steps",
    "transformer": "Transformer, two blocks",
}
CONVOLUTIONAL = ("convnet", "resnet20", "mobilenet")
ROWS = 256
FEWER_ROWS = {
    "resnet20": 32,
    "mobilenet": 64,
    "transformer": 64,
}  # for a search of seconds, as the others' are
LOSS = "sparse_categorical_crossentropy"
TOP_FIVE = ("spectrum", "--top", 5, "--eigenvalues-only")
# The peers' float32 puts a few ReLUs on the wrong side, each of which changes a whole term of a product.
PRODUCT_TOLERANCE, EIGENVALUE_TOLERANCE = 1e-2, 1e-3


def peer(framework, job, name, *arguments, repeats=1):
    """The seconds of a peer's whole process, and what it found."""
    script = (
        ["-m", "benchmarks.everyday.in_keras"]
        if framework == "keras"
        else ["benchmarks/everyday/in_torch.py"]
    )
    seconds, printed = process_time(
        sys.executable, *script, job, scratch(""), name, *arguments, repeats=repeats
    )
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


def rows_of(data, count):
    """A file of a data file's first rows, repeated if it has too few."""
    path = data.with_name(f"{count}-{data.name}")
    np.savez(path, **{key: array[np.arange(count) % ROWS] for key, array in np.load(data).items()})
    return path


def command(words, name, form, count):
    model, data = files(name)[form]
    loss = ["--loss", LOSS] if form == ".pt2" else []
    return (*words, model, "--data", rows_of(data, count), *loss)


def run(words, name, form=".keras", count=ROWS, repeats=1):
    """The seconds of our whole process, and its report."""
    seconds, printed = process_time(HESSCLI, *command(words, name, form, count), "--json", repeats=repeats)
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


def top_five(work, name, count, forms, repeats):
    theirs, found = peer("torch", "top", name, count, repeats=repeats)
    for form in forms:
        ours, report = run(TOP_FIVE, name, form, count, repeats)
        error = agreement(report["top"], found["top"], EIGENVALUE_TOLERANCE)
        note = f"{report['products']} products; torch {found['products']}"
        yield Row(work, f"{TITLES[name]}, {form}, N = {count}", ours, {"torch": theirs}, 2, error, note)


def defaults(name):
    """Each command's whole time, over the search for both ends that `spectrum` times by itself."""
    runs = {word: run([word], name) for word in ("spectrum", "exact")}
    search = runs["spectrum"][1]["timings"]["eigenvalues"]
    for word, (seconds, report) in runs.items():
        state = "converged" if report["converged"] else "NOT CONVERGED"
        note = f"{seconds / search:.1f} times the search; {state}"
        yield Row(
            "Defaults, everyday networks, whole process", f"{TITLES[name]}, `{word}`", seconds, note=note
        )


def growth(name, counts):
    """Six products, on more and more rows. The last count's passes take more than their share of 24 GB."""
    for count in counts:
        words = ["spectrum", "--top", 1, "--eigenvalues-only", "--products", 6]
        _, peak, seconds = measured(*command(words, name, ".keras", count))
        note = f"{seconds / count * 1e3:.1f} ms a row; peak {peak / 1e9:.2f} GB"
        yield Row("A short search, by rows", f"{TITLES[name]}, N = {count:,}", seconds, note=note)


def rows():
    yield from map(product, sorted(TITLES, key=lambda name: name not in CONVOLUTIONAL))
    for name in TITLES:
        count = FEWER_ROWS.get(name, ROWS)
        yield from top_five("Top five, everyday networks, whole process", name, count, files(name), 3)
    for name in FEWER_ROWS:
        yield from top_five("Top five, the three larger networks on more rows", name, ROWS, [".keras"], 1)
    for name in TITLES:
        yield from defaults(name)
    yield from growth("resnet20", (25, 250, 2500))
