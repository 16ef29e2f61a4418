"""What `prune` removes, how well it repairs the rest, and what it says of that."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hesscli
from hesscli.analysis import planner
from hesscli.analysis.sparsity import prunable_weights
from hesscli.engine.evaluation import predict
from hesscli.network.records import LossSpec, dense_stack
from tests.commands import run, run_json
from tests.layers.keras_fixtures import MEMBERS, fixture
from tests.loaders.saved_by_keras import FIXTURES
from tests.small_models import stack, two_heads
from tests.spectrum.problems import reference

IRIS = Path(__file__).parents[2] / "sample_models" / "model.h5"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3)) @ RNG.normal(size=(3, 10)) + RNG.normal(size=(300, 10)) / 10  # nearly of rank 3
KERNEL = RNG.normal(size=(10, 1))
Y = X @ KERNEL + 1


def linear(kernel=KERNEL, loss="mse"):
    return dense_stack([(kernel, np.ones(1), "linear")], LossSpec(loss))


def taught_by_itself(problem):
    """With its own outputs as the targets, so that any change is a loss."""
    names = [end.name for end in (*problem.model.inputs, *problem.model.outputs)]
    arrays = [*problem.data.inputs, *predict(problem.network, problem.data.inputs)]
    return hesscli.load(problem.model, data=dict(zip(names, arrays, strict=True)), loss="mse")


def least_squares(x, y, kept):
    design = np.c_[x[:, kept], np.ones(len(x))]
    return design @ np.linalg.lstsq(design, y)[0]


@pytest.mark.parametrize("loss", ["mse", "mae"])
def test_a_linear_model_is_repaired_to_least_squares_on_what_is_left(loss):
    result = hesscli.prune(linear(loss=loss), data=(X, Y), sparsity=0.7)
    kernel, bias = np.split(result.weights, [10])
    assert np.count_nonzero(kernel) == 3 and bias != 0
    best, found = least_squares(X, Y, kernel != 0), X @ kernel[:, None] + bias
    assert np.mean((found - Y) ** 2) == pytest.approx(np.mean((best - Y) ** 2), rel=0.02)


def test_the_scores_are_those_of_the_weights_on_the_held_out_rows():
    result = hesscli.prune(linear(), data=(X[:200], Y[:200]), validate=(X[200:], Y[200:]), sparsity=0.55)
    smallest = np.abs(KERNEL) <= np.sort(np.abs(KERNEL), None)[5]
    errors = (X @ result.weights[:10, None] + result.weights[10] - Y, X @ (KERNEL * smallest))
    keys = result.to_dict()
    assert [keys["loss_after"], keys["magnitude_loss"]] == pytest.approx(
        [np.mean(e[200:] ** 2) for e in errors]
    )
    assert (keys["sparsity"], keys["measured_on"], keys["measured_rows"]) == (0.6, "validation", 100)
    assert "training rows" not in str(result)


def test_a_few_held_out_rows_cannot_show_that_it_costs_little():
    y = Y + np.random.default_rng(0).normal(size=Y.shape)
    for count, headline in ((5, "Undecided what pruning 10% costs"), (100, "10% pruned, at little cost")):
        rows = {"data": (X[:200], y[:200]), "validate": (X[-count:], y[-count:])}
        assert headline in str(hesscli.prune(linear(), **rows, sparsity=0.1))


def test_a_penalty_that_falls_hides_no_harm():
    x = np.random.default_rng(0).normal(size=(300, 10))
    result = hesscli.prune(linear(), data=(x, x @ KERNEL + 1), weight_decay=4, sparsity=0.5)
    assert result.pruned.after.loss < result.before.loss and not result.pruned.is_harmless
    errors = x @ (result.weights[:10] - KERNEL[:, 0]) + result.weights[10] - 1
    assert [*result.to_dict()["output_losses_after"].values()] == pytest.approx([np.mean(errors**2)])


def test_one_outputs_large_loss_hides_no_harm_to_another():
    rng, model = np.random.default_rng(0), two_heads()
    rows = {"left": rng.normal(size=(200, 2)), "right": rng.normal(size=(200, 3))}
    kind, size = predict(hesscli.load(model).network, list(rows.values()))
    result = hesscli.prune(model, data={**rows, "kind": kind.argmin(1), "size": size}, sparsity=0.6)
    assert result.pruned.after.loss < 1.1 * result.before.loss and result.pruned.harmed == ("size",)


def test_rows_without_weight_play_no_part():
    noise = np.random.default_rng(1).normal(size=X.shape) * 5
    data = (np.r_[X, noise], np.r_[Y, Y], np.repeat([1.0, 0.0], len(X)))
    alone = hesscli.prune(linear(), data=(X, Y), sparsity=0.7).weights
    for rows in (None, len(X)):
        weights = hesscli.prune(linear(), data=data, sparsity=0.7, stage_rows=rows).weights
        np.testing.assert_allclose(weights, alone, atol=0.02)


def test_the_units_of_a_column_do_not_matter():
    units = 10.0 ** np.arange(-3, 7)
    plain, raw = (
        hesscli.prune(linear(KERNEL / u[:, None]), data=(X * u, Y), sparsity=0.7) for u in (units**0, units)
    )
    np.testing.assert_allclose(raw.weights[:10] * units, plain.weights[:10], atol=1e-3)


@pytest.mark.parametrize("case", ["sequence-lstm-k3", "sequence-attention-k3", "conv-maxpool-k2"])
def test_it_beats_pruning_by_magnitude(case):
    problem = taught_by_itself(reference(FIXTURES / "reference" / case)[0])
    pruned = hesscli.prune(problem, sparsity=0.5, stage_rows=len(problem.data) - 4).pruned
    assert pruned.method == "surgeon" and pruned.surgeon.loss < pruned.magnitude.loss / 3


def test_where_magnitude_is_better_its_weights_are_returned_and_it_says_so():
    smallest = np.abs(KERNEL) <= np.sort(np.abs(KERNEL), None)[4]
    by_magnitude = KERNEL * ~smallest
    result = hesscli.prune(linear(), data=(X, X @ by_magnitude + 1), sparsity=0.5)
    np.testing.assert_array_equal(result.weights, [*by_magnitude.ravel(), 1])
    assert (result.to_dict()["method"], result.to_dict()["loss_after"]) == ("magnitude", pytest.approx(0))
    assert "weights of pruning by magnitude" in " ".join(str(result).replace("│", "").split())


@pytest.mark.parametrize("name", [name for name in MEMBERS if name.startswith("keras-3.16/")])
def test_only_kernels_and_tables_are_prunable(name):
    objective = fixture(name).objective()
    if not objective.size:
        return
    prunable, used = prunable_weights(objective), objective.shard.graph.positions.values()
    used = np.isin(np.arange(objective.size), np.concatenate([[], *(places.ravel() for places in used)]))
    for tensor in objective.network.layout.tensors:
        is_kernel = tensor.name.endswith(("kernel", "embeddings"))
        if is_kernel and tensor.size == 1:  # alone it looks like a scale, but a recurrent layer stacks two
            continue
        assert set(prunable[tensor.span]) == {is_kernel and used[tensor.start]}, tensor.label


def test_zeros_stay_and_count():
    first = hesscli.prune(problem := hesscli.load(IRIS), sparsity=0.5)
    further, less = (hesscli.prune(problem.at(first.weights), sparsity=share) for share in (0.75, 0.25))
    assert (further.sparsity_before, further.pruned.sparsity) == (0.5, 0.75)
    assert not further.weights[first.weights == 0].any()
    np.testing.assert_array_equal(less.weights, first.weights)
    assert less.pruned.sparsity == 0.5 and "Nothing to remove" in str(less)
    assert "Nothing to remove" in str(hesscli.prune(problem.at(0 * first.weights)))


def test_layers_that_are_frozen_or_not_chosen_are_left_alone():
    model, rows = stack(), {"data": (X[:, :4], np.arange(300) % 3), "sparsity": 0.6}
    frozen = replace(model, layers=(replace(model.layers[0], trainable=False), model.layers[1]))
    chosen, thawed = hesscli.prune(model, layers="dense_1", **rows), hesscli.prune(frozen, **rows)
    assert [tuple(each) for each in chosen.tensors] == [("dense_1/kernel", 15, 0.6, 0.6)]
    np.testing.assert_array_equal(chosen.weights, thawed.weights)


def test_the_curve_ends_in_a_command_that_gives_its_point(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["prune", shutil.copy(IRIS, "iris.h5"), "--stage-rows", 100]
    curve, report = run_json(*words), run(*words).stdout
    assert (curve["sparsity"], curve["measured_on"]) == (None, "training") and "the training rows" in report
    [command] = [line for line in report.splitlines() if line.startswith("  hesscli ")]
    found = run_json(*shlex.split(command)[1:])
    [point] = [point for point in curve["curve"] if point["sparsity"] == found["sparsity"]]
    assert point == {key: found[key] for key in point}
    assert found["sparsity"] == pytest.approx(curve["suggested_sparsity"], abs=1 / 56)
    assert run_json("info", "iris-pruned.h5")["loss"] == pytest.approx(found["loss_after"], rel=1e-12)


def test_a_costly_curve_is_measured_on_a_sample_and_says_so(monkeypatch):
    monkeypatch.setattr(planner, "MAX_FLOPS", 1)
    result = hesscli.prune(linear(), data=(X, Y))
    assert result.to_dict()["measured_rows"] == 256 and "a sample of 256" in str(result)


def test_a_model_too_large_for_the_memory_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(planner, "fits_in_memory", lambda values: False)
    with pytest.raises(hesscli.LimitError, match="choose fewer with `layers`"):
        hesscli.prune(linear(), data=(X, Y))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"output": "a.h5"}, "needs `sparsity`"),
        ({"sparsity": 90}, "a fraction"),
        ({"sparsity": 0.5, "output": "a.h5"}, "in memory"),
        ({"validate": X}, "no targets"),
        ({"validate": (X[::-2], Y[::-2])}, "training rows again"),
    ],
)
def test_what_cannot_be_done_is_refused(options, words):
    with pytest.raises(hesscli.InputError, match=words):
        hesscli.prune(linear(), data=(X, Y), **options)
