"""Simulated steps against the next steps of Keras and of torch, and mini-batches against the whole engine."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import hesscli
from hesscli.api.optimizer_options import chosen_optimizer
from hesscli.api.stability import _Resumed
from hesscli.engine.evaluation import evaluate
from hesscli.engine.mini_batches import MiniBatches
from hesscli.loaders.keras.schedules import scheduled_rate
from tests.engine.test_optimised import Convnet
from tests.networks import relative_error
from tests.pt2.fixtures import problem as exported
from tests.random_graphs import RandomGraph
from tests.stability.saved_runs import loaded, members

REFUSED = ("nadam", "frozen_later", "ambiguous")
RESUMABLE = [
    name
    for name in members()
    if not any(f"/{case}." in name for case in REFUSED) and not ("legacy" in name and name.endswith("keras"))
]


def assert_same_steps(problem, expected, **options):
    """The first is at the saved rate, and any second one at half of it."""
    optimizer = chosen_optimizer(problem, options.get("word"), options.get("rate"), None)
    resumed, weights = _Resumed(problem, optimizer, 32), problem.weights.astype(float)
    updates = resumed.updates.resumed(np.float64)
    for halvings, theirs in enumerate(expected):
        before = weights.copy()
        gradient = evaluate(resumed.objective.at(before)).gradient
        updates.step(weights, gradient, resumed.row.learning_rate / 2**halvings)
        assert relative_error(weights - before, theirs - before) < 2e-4  # float32's error, over a small step


def next_weights(path):
    return np.load(path.with_name("expected.npz"))[path.name.partition(".")[0]]


@pytest.mark.parametrize("name", RESUMABLE)
def test_the_steps_are_the_frameworks_own(runs, name):
    assert_same_steps(loaded(runs / name), next_weights(runs / name))


@pytest.mark.parametrize("name", ["keras-3.16/sgd.keras", "keras-2.15/amsgrad.h5", "torch/adam.pt"])
def test_the_first_loss_of_the_simulation_is_that_after_the_frameworks_step(runs, name):
    problem = loaded(runs / name)
    own, after = (
        hesscli.stability(problem).simulation.own,
        problem.at(next_weights(runs / name)[0]).evaluation(),
    )
    assert own.losses[1] - own.losses[0] == pytest.approx(
        after.loss - after.decay_penalty - own.losses[0], 1e-4
    )


@pytest.mark.parametrize(
    "name", ["keras-3.16/adamw.keras", "keras-3.16/untrained.keras", "torch/named_groups.pt"]
)
def test_a_packed_file_takes_the_same_steps(runs, name, tmp_path):
    hesscli.pack(loaded(runs / name), output=tmp_path / "packed.h5")
    assert_same_steps(hesscli.load(tmp_path / "packed.h5"), next_weights(runs / name))


def test_a_state_without_settings_is_resumed_once_it_is_named(runs, tmp_path):
    path = runs / "keras-3.16/by_name.weights.h5"
    with zipfile.ZipFile(path.with_name("by_name.keras")) as archive:
        config = json.loads(archive.read("config.json"))
    del config["compile_config"]
    (tmp_path / "model.json").write_text(json.dumps(config))
    problem = loaded(path, architecture=tmp_path / "model.json", loss="mse")
    assert_same_steps(problem, next_weights(path), word="adam")
    with pytest.raises(hesscli.InputError, match="state without its settings"):
        hesscli.stability(problem)
    with pytest.raises(hesscli.InputError, match="as RMSprop its state does not fit"):
        hesscli.stability(problem, optimizer="rmsprop")


def test_a_decay_that_is_given_again_counts_once(runs):
    path = runs / "torch/nesterov.pt"
    assert_same_steps(loaded(path, weight_decay=0.1), next_weights(path))


@pytest.mark.parametrize("name", ["sgd", "nesterov", "rmsprop_centered", "adam"])
def test_the_decay_that_torch_adds_to_the_gradient_is_in_every_commands_loss(runs, name):
    path = runs / f"torch/{name}.pt"
    options = {"architecture": path.with_name("graph.pt2"), "data": path.with_name("data.npz"), "loss": "mse"}
    decayed, plain = (hesscli.exact(path, weight_decay=x, **options) for x in (None, 0))
    assert decayed.eigenvalues == pytest.approx(plain.eigenvalues + 0.1)


def test_a_decay_of_zero_replaces_torchs_also_once_packed(runs, tmp_path):
    decayed, plain = (loaded(runs / "torch/sgd.pt", weight_decay=x) for x in (None, 0))
    packed = hesscli.pack(plain, output=tmp_path / "plain.h5").output
    high, *low = (hesscli.stability(x).preconditioned_sharpness for x in (decayed, plain, packed))
    assert low == pytest.approx([high - 0.1] * 2)


@pytest.mark.parametrize("version", ["keras-2.15", "keras-3.16"])
def test_schedules(runs, version):
    for entry, rates in json.loads((runs / version / "schedules.json").read_text()):
        found = [scheduled_rate(entry, int(step)) for step in rates]
        assert found == pytest.approx([*rates.values()], rel=1e-4), entry


OBJECTIVES = {
    **{f"graph-{seed}": lambda seed=seed: RandomGraph(seed).objective() for seed in range(6)},
    **{f"convnet-{seed}": lambda seed=seed: Convnet(seed).objective() for seed in range(14)},
    **{name: lambda name=name: exported(name).objective() for name in ("computed_kernels", "class_token")},
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_batch_at_other_weights_is_a_data_set_of_those_rows(name):
    """Among these are folded, Winograd and computed kernels, and frozen first layers."""
    objective, rows = OBJECTIVES[name](), np.array([3, 0, 2])
    weights = objective.network.weights + np.random.default_rng(0).normal(size=objective.size) / 10
    expected = evaluate(replace(objective.at(weights), data=objective.data.take(rows)))
    gradient = expected.gradient - objective.network.penalty.curvature * weights
    for dtype, tolerance in ((np.float64, 1e-11), (np.float32, 1e-4)):
        passes = MiniBatches(objective, dtype)
        loss, found = passes.loss_and_gradient(weights.astype(dtype), passes.of_rows(rows))
        assert loss == pytest.approx(expected.loss - expected.weight_penalty, rel=tolerance)
        assert found.dtype == dtype and relative_error(found, gradient) < tolerance
