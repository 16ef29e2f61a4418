"""What is refused of a stored optimiser, and how torch's numbered parameters are told apart."""

import shutil

import h5py
import numpy as np
import pytest

import hesscli
from hesscli.errors import InputError
from hesscli.loaders.checkpoints.files import read_checkpoint
from hesscli.loaders.checkpoints.parameter_order import Entry, _dealt_by_role, parameter_names
from hesscli.loaders.model import read_model
from tests.commands import run
from tests.loaders.handmade import dense, keras_hdf5, sequential
from tests.loaders.torch_save import save
from tests.stability.saved_runs import loaded

DATA = tuple(np.random.default_rng(0).normal(size=(10, size)) for size in (2, 3))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("keras-3.16/nadam.keras", "holds Nadam, but hesscli simulates only"),
        ("torch/nadam.pt", "holds NAdam, but hesscli simulates only"),
        ("keras-3.16/frozen_later.keras", "it has 8 arrays, and 2 trainable tensors need 4"),
        ("keras-2.15/frozen_later.h5", "were layers frozen or unfrozen"),
        ("keras-2.15/legacy_amsgrad.keras", "holds Adam, but its state is not stored"),
        ("torch/ambiguous.pt", "does not tell which parameters its groups hold"),
    ],
)
def test_an_optimiser_that_cannot_be_resumed_is_refused_until_a_new_one_is_named(runs, name, message):
    problem = loaded(runs / name)
    with pytest.raises(InputError, match=message):
        hesscli.stability(problem)
    result = hesscli.stability(problem, optimizer="Adam", learning_rate=0.01)
    assert result.checkpoints[0].steps == 0 and "no history" in result.to_dict()["verdict_sentence"]


@pytest.mark.parametrize(
    ("value", "message"), [(0.0, "all zeros"), (np.nan, "has no valid"), (-1.0, "no valid second moment")]
)
def test_a_state_that_no_training_leaves_hinders_only_stability(runs, tmp_path, value, message):
    path = shutil.copy(runs / "keras-3.16/adam.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        group = file["optimizer_weights"]
        for name in group.attrs["weight_names"][2:]:
            group[name][...] = value
    flags = ("--data", runs / "keras-3.16/data.npz")
    refusal = run("stability", path, *flags)
    assert refusal.exit_code == 2 and message in refusal.stderr
    assert "  hesscli stability " in run("exact", path, *flags).stdout


@pytest.mark.parametrize(
    "rate", [{"class_name": "Mine", "config": {}}, {"class_name": "CosineDecay", "config": {}}]
)
def test_a_schedule_that_gives_no_rate_needs_the_option(tmp_path, rate):
    sgd = {"class_name": "SGD", "config": {"learning_rate": rate}}
    path = keras_hdf5(tmp_path / "m.h5", sequential(dense()), loss="mse", optimizer_config=sgd)
    with pytest.raises(InputError, match=f"{rate['class_name']}.*give the rate with `learning_rate`"):
        hesscli.stability(path, data=DATA)
    assert hesscli.stability(path, data=DATA, learning_rate=0.01).verdict == "safe"


def test_other_commands_read_no_state_and_name_the_optimiser(runs):
    assert read_model(runs / "keras-3.16/adam.keras").optimizer.groups == ()
    folder = runs / "torch"
    flags = ("--architecture", folder / "graph.pt2", "--data", folder / "data.npz", "--loss", "mse")
    assert "rate of AdamW too high" in run("spectrum", folder / "lightning.pt", *flags).stdout
    assert "stability" not in run("spectrum", folder / "nadam.pt", *flags).stdout.replace(str(runs), "")


def changed(runs, folder, change):
    """torch's checkpoint of Adam with a weight decay, after a change to what it holds."""
    file = read_checkpoint(runs / "torch/adam.pt")

    def plain(node):
        if isinstance(node, dict | list):
            return (
                {key: plain(x) for key, x in node.items()} if isinstance(node, dict) else [*map(plain, node)]
            )
        return file.read({"": node})[""] if hasattr(node, "shape") else node

    contents = plain(file.contents)
    change(contents["optimizer"])
    for name in ("graph.pt2", "data.npz"):
        shutil.copy(runs / "torch" / name, folder)
    return save(contents, folder / "changed.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["state"].pop(0), "has no state for 0.weight"),
        (lambda saved: saved["state"][0].pop("exp_avg_sq"), "does not fit: 0.weight has"),
        (lambda saved: saved["state"][0].update(exp_avg_var=np.ones(3)), "holds exp_avg_var"),
        (lambda saved: saved["state"][0].update(exp_avg=np.ones(9), exp_avg_sq=np.ones(9)), "no parameter"),
        (lambda saved: saved["param_groups"][0].update(maximize=True), "maximises"),
        (lambda saved: saved["param_groups"][0].update(betas=(0.9, 1.0)), "out of range"),
        (lambda saved: saved["param_groups"][0].update(params=3), "should be a list"),
    ],
)
def test_a_state_of_torchs_that_does_not_fit(runs, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        hesscli.stability(loaded(changed(runs, tmp_path, change)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["param_groups"][0].pop("decoupled_weight_decay"), "holds Adam or AdamW"),
        (lambda saved: saved["param_groups"][0].update(trust_clip=True), r"lacks \(trust_clip\)"),
    ],
)
def test_a_class_that_is_in_doubt_keeps_its_state_once_it_is_named(runs, tmp_path, change, message):
    problem = loaded(changed(runs, tmp_path, change))
    with pytest.raises(InputError, match=message):
        hesscli.stability(problem)
    expected = hesscli.stability(loaded(runs / "torch/adam.pt")).preconditioned_sharpness
    assert hesscli.stability(problem, optimizer="adam").preconditioned_sharpness == pytest.approx(expected)


def in_two_groups(saved, decays=(0.1, 0.0), with_state=True):
    """The four matrices, and the four biases, of which one is frozen."""
    (group,), state = saved["param_groups"], saved["state"]
    saved["param_groups"] = [
        {**group, "lr": 0.02, "params": [0, 1, 2, 3], "weight_decay": decays[0]},
        {**group, "lr": 0.02, "params": [4, 5, 6, 7], "weight_decay": decays[1]},
    ]
    saved["state"] = {key // 2 + 4 * (key % 2): state[key] for key in state if with_state}


@pytest.mark.parametrize("with_state", [True, False])
def test_a_group_without_decay_is_spared_in_the_loss_and_in_a_packed_file(runs, tmp_path, with_state):
    problem = loaded(changed(runs, tmp_path, lambda saved: in_two_groups(saved, with_state=with_state)))
    packed = hesscli.load(hesscli.pack(problem, output=tmp_path / "packed.h5").output)
    expected = loaded(runs / "torch/adam.pt", exclude_from_weight_decay="bias").evaluation().gradient
    for each in (problem, packed):
        assert each.evaluation().gradient == pytest.approx(expected)
        assert [rule.coupled_decay for rule in hesscli.stability(each).checkpoints[0].rules] == [0.1, 0.0]


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda saved: saved["param_groups"][0].pop("decoupled_weight_decay"), "may or may not be"),
        (lambda saved: in_two_groups(saved, (0.1, 0.05)), "differs between its groups"),
    ],
)
def test_a_decay_that_is_not_one_known_penalty_is_named_and_left_out(runs, tmp_path, change, note):
    found = hesscli.exact(loaded(changed(runs, tmp_path, change))).to_dict()
    assert found["weight_decay"] == 0 and note in found["decay_note"] and note in found["verdict_sentence"]


def test_neither_a_decay_nor_smaller_gradients_make_a_model_flatter(runs):
    def sentence(matrix="hessian", **options):
        pair = [loaded(runs / f"torch/{name}.pt", **options) for name in ("sgd", "untrained")]
        return hesscli.spectrum(pair, top=1, matrix=matrix).to_dict()["flatness"]["sentence"]

    assert "differ in their weight decay" in sentence() and "top eigenvalue" in sentence(weight_decay=0)
    assert "has the smaller gradients" in sentence("empirical-fisher", weight_decay=0)


@pytest.mark.parametrize("undecayed", [("bias",), ("bias", "1.weight"), ("1.weight", "1.bias")])
@pytest.mark.parametrize("has_state", [True, False])
def test_the_usual_groups_with_and_without_decay_are_told_apart(undecayed, has_state):
    """Linear, a normalisation and two more Linear, where every vector has one shape."""
    shapes = {f"{k}.{name}": (4,) for k in range(4) for name in ("weight", "bias")}
    shapes |= {f"{k}.weight": (4, 4) for k in (0, 2, 3)}
    groups = [[name for name in shapes if name.endswith(undecayed) == side] for side in (True, False)]
    fitting = {name: {x for x in shapes if shapes[x] == shapes[name] or not has_state} for name in shapes}
    candidates = [[fitting[name] for name in group] for group in groups]
    assert _dealt_by_role(candidates, [*shapes], shapes, [False, True]) == groups


def test_parameters_are_told_by_name_by_shape_or_by_order(runs):
    model = read_model(runs / "torch/graph.pt2")
    square, wrapped = Entry(None, (4, 4)), Entry("module._orig_mod.4.weight", (4, 4))
    assert parameter_names([[wrapped, Entry(None, (3,)), Entry(None, (4, 3))]], model)[0] == [
        ["4.weight", "5.bias", "0.weight"]
    ]
    assert parameter_names([[Entry(None, (3, 4))], [square, square]], model)[0] == [
        ["5.weight"],
        ["2.weight", "4.weight"],
    ]
    body, head = (
        [Entry(None, shape) for shape in shapes]
        for shapes in ([(4, 3), (4,), (4, 4)], [(4, 4), (4,), (3, 4), (3,)])
    )
    assert parameter_names([head, body], model)[0][1] == ["0.weight", "0.bias", "2.weight"]
    with pytest.raises(InputError, match="does not tell"):
        parameter_names([[square]], model)
    with pytest.raises(InputError, match="does not fit"):
        parameter_names([[square] * 3], model)
