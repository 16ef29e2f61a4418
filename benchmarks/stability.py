"""`stability` beside `spectrum --top 1`, as whole processes. It should take at most three times as long."""

import json
from dataclasses import replace

import numpy as np

from benchmarks import cases
from benchmarks.harness import HESSCLI, Row, process_time, scratch
from benchmarks.spectrum import trained
from hesscli.engine.mini_batches import MiniBatches
from hesscli.engine.updates import Updates
from hesscli.loaders.native import write_native
from hesscli.network.optimizer import Optimizer, ParameterGroup, UpdateRule

STEPS, BATCH = 300, 32
RULES = {
    "Adam": UpdateRule.default("Adam", "keras")._replace(learning_rate=0.001),
    "SGD": UpdateRule("SGD", "keras", 0.01, 0.9),
}


def saved_in_training(case, name):
    """A native file of the case after some steps of an optimiser, with its state."""
    objective, rule, rng = case.objective(), RULES[name], np.random.default_rng(0)
    layout, passes = objective.network.layout, MiniBatches(objective, np.float32)
    group = ParameterGroup(rule, tuple(tensor.label for tensor in layout.tensors))
    weights, updates = passes.weights.copy(), Updates([group], layout).resumed(np.float32)
    for _ in range(STEPS):
        batch = passes.of_rows(rng.choice(len(case.x), BATCH, replace=False))
        updates.step(weights, passes.loss_and_gradient(weights, batch)[1], rule.learning_rate)
    state = {
        slot: tuple(tensor.of(flat) for tensor in layout.tensors) for slot, flat in updates.slots.items()
    }
    layers = tuple(
        replace(layer, weights={t.name: t.of(weights) for t in layout.tensors if t.layer == layer.name})
        for layer in case.model.layers
    )
    optimizer = Optimizer(name, groups=(group._replace(steps=STEPS, state=state),))
    write_native(
        path := scratch(f"{name}.h5"), replace(case.model, layers=layers, optimizer=optimizer), objective.data
    )
    return path


def rows():
    case = trained(cases.dense((784, 128, 10), 5000, "relu"), steps=0)
    labels = case.y.copy()
    labels[::10] = np.roll(labels[::10], 1, axis=1)  # or the loss would fall to nothing
    case = replace(case, y=labels)
    for name in RULES:
        path = saved_in_training(case, name)
        ours, printed = process_time(HESSCLI, "stability", path, "--json")
        spectrum = process_time(HESSCLI, "spectrum", path, "--top", 1, "--json")[0]
        report = json.loads(printed)
        note = f"{ours / spectrum:.1f} times as long: {len(report['runs'])} simulated runs"
        yield Row(
            "Stability, whole process",
            f"{case.title}, {name}",
            ours,
            {"spectrum --top 1": spectrum},
            1 / 3,
            note=note,
        )
