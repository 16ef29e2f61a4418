"""Seeded dense networks that are hard to difference, and what the gate makes of them.

The tests run a few, and benchmarks/gate_survey.py runs hundreds.
"""

from itertools import combinations_with_replacement, islice, pairwise
from pathlib import Path

import numpy as np

from hesscli.engine.evaluation import evaluate, predict
from hesscli.engine.exact import exact_hessian
from hesscli.engine.operators import Hessian
from hesscli.errors import InputError
from hesscli.gate.blocks import UNRESOLVED, WRONG
from hesscli.gate.plan import plan_check
from hesscli.gate.probes import MatrixUnderTest, probe
from hesscli.gate.settings import Settings
from hesscli.gate.supplied import compare
from hesscli.gate.trial import Trial
from hesscli.gate.verdict import judge
from hesscli.loaders.keras.lowering import lower
from hesscli.loaders.matrices import read_supplied, weight_orders
from hesscli.network.activations import ACTIVATIONS
from hesscli.network.loss_choice import BINARY, CATEGORICAL, SPARSE
from hesscli.network.losses import WITHOUT_OPTIONS
from hesscli.network.records import LossSpec, dense_stack
from tests.networks import objective_of

TREACHEROUS = Path(__file__).parents[1] / "fixtures" / "treacherous.npz"
LOSSES = (*WITHOUT_OPTIONS, "huber", BINARY, CATEGORICAL, SPARSE)
HIDDEN = sorted({*ACTIVATIONS, "linear", "softmax", "log_softmax"})
FINAL = {
    "binary_crossentropy": "sigmoid",
    "categorical_crossentropy": "softmax",
    "sparse_categorical_crossentropy": "softmax",
    "kl_divergence": "softmax",
    "poisson": "softplus",
    "msle": "softplus",
}


def hard_objective(seed):
    return _objective(*hard_case(seed))


def hard_case(seed):
    """Return (layers, x, y, loss). Successive seeds go through these losses and every activation."""
    rng = np.random.default_rng(seed)
    while True:
        case = _draw(rng, LOSSES[seed % len(LOSSES)], HIDDEN[seed // 2 % len(HIDDEN)])
        try:
            objective = _objective(*case)
            evaluate(objective)
            exact_hessian(objective)
        except InputError:  # its loss overflows
            continue
        return case


def treacherous_objectives():
    """Return by name the networks that tests/fixtures/make_treacherous.py stored."""
    objectives = {}
    with np.load(TREACHEROUS) as file:
        for name in (key.removesuffix("/loss") for key in file if key.endswith("/loss")):
            layers = [
                (file[f"{name}/kernel{index}"], file[f"{name}/bias{index}"], str(activation))
                for index, activation in enumerate(file[f"{name}/activations"])
            ]
            objectives[name] = _objective(
                layers, file[f"{name}/x"], file[f"{name}/y"], str(file[f"{name}/loss"])
            )
    return objectives


def _objective(layers, x, y, loss):
    return objective_of(dense_stack(layers, LossSpec(loss)), [x], [y])


def _draw(rng, loss, first_activation):
    sizes = [*rng.integers(1, 7, rng.integers(1, 5)), rng.integers(1 + (FINAL.get(loss) == "softmax"), 4)]
    scales = 10 ** rng.uniform(-3, 4, sizes[0]) if rng.random() < 0.6 else np.ones(sizes[0])
    x = rng.normal(size=(rng.integers(5, 40), sizes[0])) * scales
    activations = [*[first_activation, *rng.choice(HIDDEN, 3)][: len(sizes) - 2], FINAL.get(loss, "linear")]
    layers = [
        (rng.normal(size=(fan_in, units)) / np.sqrt(fan_in), rng.normal(size=units) / 2, str(activation))
        for (fan_in, units), activation in zip(pairwise(sizes), activations, strict=True)
    ]
    if rng.random() < 0.6:  # as training on unscaled columns would leave it; otherwise the layer saturates
        layers[0][0][...] /= scales[:, None]
    for _, bias, _ in layers[:-1]:
        if len(bias) > 1 and rng.random() < 0.4:
            bias[0] = rng.choice([-30, -8, 8, 30])  # a dead or saturated unit
    model = dense_stack(layers, LossSpec(loss))
    with np.errstate(all="ignore"):
        return layers, x, _targets(rng, loss, predict(lower(model, [x.shape[1:]]), [x])[0]), loss


def _targets(rng, loss, outputs):
    fitted = rng.random() < 1 / 3
    if "categorical" in loss:
        labels = outputs.argmax(1) if fitted else rng.integers(outputs.shape[1], size=len(outputs))
        return labels if "sparse" in loss else np.eye(outputs.shape[1])[labels]
    if loss == "binary_crossentropy":
        return outputs > 0.5 if fitted else rng.integers(2, size=outputs.shape)
    if fitted:
        return outputs * (1 + 1e-5 * rng.normal(size=outputs.shape))
    if loss == "kl_divergence":
        return rng.dirichlet(np.ones(outputs.shape[1]), len(outputs))
    targets = rng.normal(size=outputs.shape) * 10.0 ** rng.choice([0, 0, 3, 6])
    return np.abs(targets) if loss in FINAL else targets


def findings_for(objective, matrix=None, gradient=None, **settings):
    """What `check` finds, without any file."""
    supplied = [
        read_supplied(values, kind, objective.size)
        for kind, values in (("matrix", matrix), ("gradient", gradient))
        if values is not None
    ]
    return judge(objective, evaluate(objective), Settings(**settings), supplied, _orders(objective))


def with_block_scaled(matrix, layout, block, factor=1.001):
    rows, columns = (layout.tensors[index].span for index in block)
    planted = matrix.copy()
    planted[rows, columns] = matrix[rows, columns] * factor
    planted[columns, rows] = planted[rows, columns].T
    return planted


def planted_errors(objective, dtype=np.float64, first=None):
    """For each block that is not zero, what becomes of a 0.1% error in a user's matrix."""
    layout, exact, orders = objective.network.layout, exact_hessian(objective), _orders(objective)[:1]
    hessian, ours = MatrixUnderTest(Hessian(objective), exact), _probed(objective, exact)
    for block in islice(combinations_with_replacement(range(len(layout.tensors)), 2), first):
        planted = with_block_scaled(exact, layout, block)
        if (planted != exact).any():
            supplied = read_supplied(planted.astype(dtype), "matrix", objective.size)
            yield _fate(block, compare(Trial(supplied, hessian, orders, Settings()), ours).blocks)


def planted_engine_errors(objective, most=3):
    """The same for a few blocks of the exact matrix itself, which only differences can catch."""
    layout, exact = objective.network.layout, exact_hessian(objective)
    blocks = list(combinations_with_replacement(range(len(layout.tensors)), 2))
    for index in np.random.default_rng(objective.size).permutation(len(blocks))[:most]:
        planted = with_block_scaled(exact, layout, block := blocks[index])
        if (planted != exact).any():
            yield _fate(block, _probed(objective, planted))


def _probed(objective, matrix):
    _, plan = plan_check(objective, Settings())
    return probe(MatrixUnderTest(Hessian(objective), matrix), plan).results()


def _fate(block, blocks):
    if blocks.is_wrong:
        return "located" if blocks.having(WRONG) == [block] else "misplaced"
    return "unresolved" if block in blocks.having(UNRESOLVED) else "silent"


def _orders(objective):
    layout = objective.network.layout
    return weight_orders(layout, dict.fromkeys(layout.layer_spans(), "Dense"))
