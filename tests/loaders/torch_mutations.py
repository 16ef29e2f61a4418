"""Sound `.pt2` files and checkpoints, and seeded damage to their graphs' ops and to their pickles."""

import json
import pickletools
from pathlib import Path

import numpy as np

from hesscli.loaders.checkpoints.pickles import Opaque, decode_pickle
from hesscli.loaders.torch.aten.registry import RULES
from tests.loaders.torch_save import Persistent, pickled
from tests.pt2 import fixtures

TORCH = Path(__file__).parents[1] / "fixtures" / "torch"
SIZES = [0, -1, 1, 2, 3, -2, 7, 1000, 10**5, 10**7, 2**31, 2**62, -(2**40)]
OPEN_SIZE = {"as_expr": {"expr_str": "", "hint": {"as_int": 2}}}


def torch_files(folder):
    """Yield (files, options), as a `Sample` has them. A quarter are checkpoints."""
    for name in fixtures.CASES:
        (program := folder / f"{name}.pt2").write_bytes(fixtures.members()[f"{name}.pt2"])
        np.savez(data := folder / f"{name}-rows.npz", **_rows(name))
        yield {"model": program}, {"data": data, "loss": "mse"}
        yield {"model": program}, {"synthetic": 4, "loss": "mse"}  # no targets then refuse another shape
    stack = {"activations": "tanh,tanh,linear", "loss": "CrossEntropyLoss", "data": TORCH / "data.npz"}
    run = {"loss": "CrossEntropyLoss", "data": TORCH / "run.npz"}
    for _ in range(len(fixtures.CASES) // 6):
        yield {"model": TORCH / "stack-views.pt"}, stack
        yield {"model": TORCH / "stack.pt"}, stack
        yield {"model": TORCH / "run.pt"}, run | {"architecture": TORCH / "run.pt2"}
        yield {"model": TORCH / "run.pt", "architecture": TORCH / "run.pt2"}, run


def _rows(name):
    arrays = fixtures.arrays_of(name)
    inputs, outputs = fixtures.inputs_of(arrays), fixtures.model(name).outputs
    count = len(next(iter(inputs.values())))
    return inputs | {
        y.name: np.zeros((count, *arrays[f"output {i}"].shape[1:])) for i, y in enumerate(outputs)
    }


def damaged_ops(text, rng):
    """Change an op or an argument, and often leave the recorded shapes open, so that they catch nothing."""
    document = json.loads(text)
    graph = document["graph_module"]["graph"]
    for _ in range(rng.choice([1, 1, 2, 4])):
        node, other = rng.choices(graph["nodes"], k=2)
        entries = [entry for each in graph["nodes"] for entry in each["inputs"]]
        numeric = [
            entry["arg"] for entry in entries if entry["arg"].keys() & {"as_int", "as_ints", "as_float"}
        ]
        draw = rng.random()
        if draw < 0.15:
            node["target"] = rng.choice([other["target"], f"torch.ops.aten.{rng.choice(sorted(RULES))}"])
        elif draw < 0.35 or not numeric:
            rng.choice(entries)["arg"] = rng.choice(entries)["arg"]
        else:
            ((key, value),) = (argument := rng.choice(numeric)).items()
            size = rng.choice(SIZES)
            if key == "as_ints":
                changed = [size if rng.random() < 0.5 else old for old in value]
                argument[key] = rng.choice([changed, changed, changed, value[1:], [*value, size]])
            else:
                argument[key] = size
    if rng.random() < 0.6:
        given = {entry["as_tensor"]["name"] for entry in graph["inputs"] if "as_tensor" in entry}
        for name in graph["tensor_values"].keys() - given:
            graph["tensor_values"][name]["sizes"] = [OPEN_SIZE] * len(graph["tensor_values"][name]["sizes"])
    return json.dumps(document).encode()


def damaged_pickle(content, rng, values):
    """Splice whole opcodes, or change one value and pickle it all again."""
    if rng.random() < 0.35:
        starts = [position for _, _, position in pickletools.genops(content)]
        opcodes = [content[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, other = rng.randrange(len(opcodes)), rng.randrange(len(opcodes))
            opcodes[at : at + rng.randrange(3)] = opcodes[other : other + rng.randrange(4)]
        return b"".join(opcodes)
    root = decode_pickle(content, lambda call: call, Persistent)
    for _ in range(rng.choice([1, 1, 2, 3])):
        parts = []
        _rebuilt(root, lambda part: parts.append(part) or part)  # noqa: B023
        at, place = rng.randrange(len(parts)), iter(range(len(parts)))
        alike = [part for part in parts if type(part) is type(parts[at])]
        new = rng.choice(rng.choice([alike, parts, SIZES if type(parts[at]) is int else alike, values]))
        root = _rebuilt(root, lambda part: new if next(place) == at else part)  # noqa: B023
    return pickled(root)


def _rebuilt(node, change):
    """A copy, with `change` applied to every part, keys included, from the leaves up."""
    match node:
        case Opaque():
            arguments, entries = _rebuilt(node.arguments, change), _rebuilt(node.entries, change)
            node = Opaque(node.name, arguments, node.state, entries if isinstance(entries, dict) else {})
        case Persistent():
            node = Persistent(_rebuilt(node.identity, change))
        case dict():
            items = [(change(key), _rebuilt(value, change)) for key, value in node.items()]
            node = {key if isinstance(key, str | int) else None: value for key, value in items}
        case list() | tuple():
            node = type(node)(_rebuilt(item, change) for item in node)
    return change(node)
