"""Built-in seeded networks, and a test that the gate can fail."""

from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from hesscli.arrays import Shape
from hesscli.engine.exact import exact_hessian
from hesscli.engine.objective import Objective
from hesscli.engine.operators import Hessian
from hesscli.gate.blocks import WRONG, Outcome, block_labels
from hesscli.gate.plan import plan_check
from hesscli.gate.probes import MatrixUnderTest, probe
from hesscli.gate.settings import Settings
from hesscli.network.records import Call, Input, Layer, LossSpec, Model, Output, Ref

_Layer = tuple[str, dict[str, Any], dict[str, Shape]]  # the kind, its options, and its weights' shapes


def _dense(inputs: int, units: int, activation: str = "linear") -> _Layer:
    return "Dense", {"activation": activation}, {"kernel": (inputs, units), "bias": (units,)}


_NETWORKS: dict[str, tuple[Shape, str, list[_Layer]]] = {
    "tanh classifier": ((4,), "categorical_crossentropy", [_dense(4, 6, "tanh"), _dense(6, 3, "softmax")]),
    "ReLU regression": ((3,), "huber", [_dense(3, 6, "relu"), _dense(6, 4, "gelu"), _dense(4, 2)]),
    "convolution": (
        (8, 2),
        "binary_crossentropy",
        [
            ("Conv1D", {"activation": "elu"}, {"kernel": (3, 2, 3), "bias": (3,)}),
            ("MaxPooling1D", {"pool_size": 2}, {}),
            ("Flatten", {}, {}),
            _dense(9, 1, "sigmoid"),
        ],
    ),
    "LSTM": (
        (3, 2),
        "mse",
        [("LSTM", {}, {"kernel": (2, 8), "recurrent_kernel": (2, 8), "bias": (8,)}), _dense(2, 1)],
    ),
}


def built_in_models(seed: int) -> dict[str, Model]:
    rng = np.random.default_rng(seed)
    return {f"built-in {name}": _chain(rng, *network) for name, network in _NETWORKS.items()}


def _chain(rng: np.random.Generator, shape: Shape, loss: str, layers: list[_Layer]) -> Model:
    records = tuple(
        Layer(
            f"{kind.lower()}_{index}",
            kind,
            options,
            {name: rng.normal(size=size) / prod(size[:-1]) ** 0.5 for name, size in shapes.items()},
        )
        for index, (kind, options, shapes) in enumerate(layers)
    )
    names = ["input", *(layer.name for layer in records)]
    calls = tuple(Call(name, name, (Ref(source),)) for source, name in pairwise(names))
    output = Output(names[-1], Ref(names[-1]), LossSpec(loss))
    return Model((Input("input", shape),), records, calls, (output,), origin="built in")


def planted_fault_outcome(objective: Objective, seed: int) -> Outcome:
    """Return whether differences find a 0.1% error in the first block, and blame no other."""
    layout, matrix, settings = objective.network.layout, exact_hessian(objective), Settings(seed=seed)
    matrix[layout.tensors[0].span, layout.tensors[0].span] *= 1.001
    _, plan = plan_check(objective, settings)
    planted = f"a 0.1% error planted in {block_labels(layout, (0, 0))[0]}"
    if probe(MatrixUnderTest(Hessian(objective), matrix), plan).results().having(WRONG) == [(0, 0)]:
        return Outcome("planted-fault", f"{planted} was caught")
    return Outcome("planted-fault", f"{planted} was missed. Please report this", "fault", block=(0, 0))
