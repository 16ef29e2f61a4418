"""Programs that would give another function, and files that are malformed."""

import numpy as np
import pytest

import hesscli
from hesscli.errors import InputError, LimitError, UnsupportedError
from tests.commands import run
from tests.pt2.fixtures import CASES, arrays_of, edited, inputs_of, members, model, model_of

MIXES = "it mixes the samples of a batch"
REFUSALS = {
    "training_batch_norm": r"'batch_norm' in the module 'part.0' is in training mode.*model\.eval",
    "training_dropout": r"'dropout' in the module 'part.0' is in training mode.*model\.eval",
    "batch_statistics": "each batch's own statistics.*track_running_stats=True",
    "mean_over_samples": f"'mean': {MIXES}",
    "mean_over_one_sample": f"'mean': {MIXES}",
    "softmax_over_samples": f"'softmax': {MIXES}",
    "pairs_of_samples": f"'matmul': {MIXES}",
    "pairs_in_a_fixed_batch": f"'matmul': {MIXES}",
    "samples_reversed": f"'flip': {MIXES}",
    "first_sample": f"'select': {MIXES}",
    "samples_reshaped": f"'add': {MIXES}",
    "samples_numbered": f"'add': {MIXES}",
    "divided_by_the_batch": f"'div': {MIXES}",
    "sequence_first": f"'gru' in the module 'part': {MIXES}.*first axis",
    "written_through_a_view": "'mul_' may have changed through a view.*out of place",
    "changed_buffer": "changes 'part.running_mean'",
    "detached": "hides weights from autograd.*requires_grad_",
    "detached_across_a_softmax": "hides weights from autograd",
    "under_no_grad": "hides weights from autograd.*requires_grad_",
    "random_numbers": "'randn_like' draws random numbers",
    "unknown_op": r"the op 'lgamma' \(nor 'digamma'\)",
    "unknown_argument": "the argument 'decimals' of the op 'round'",
    "no_parameter_read": "reads none of its parameters.*nn.Parameter",
    "branch": "the op 'higher_order.cond'",
}
WEIGHTS = "model_weights_config.json"


def test_every_fixture_is_a_case_or_a_refusal():
    assert {name[:-4] for name in members()} == {*CASES, *REFUSALS}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_cause_and_the_cure(name):
    with pytest.raises(UnsupportedError, match=REFUSALS[name]):
        hesscli.load(model(name))


def first_tensor(config):
    return next(iter(config["config"].values()))


def node(document, op):
    return next(n for n in document["graph_module"]["graph"]["nodes"] if f".{op}." in n["target"])


def argument(document, op, name):
    return next(entry["arg"] for entry in node(document, op)["inputs"] if entry["name"] == name)


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        (WEIGHTS, lambda c: first_tensor(c).update(use_pickle=True), "is pickled.*plain tensor"),
        (WEIGHTS, lambda c: first_tensor(c).update(path_name="absent"), "damaged or truncated"),
        (WEIGHTS, lambda c: first_tensor(c)["tensor_meta"].update(dtype=10), "complex"),
        (
            WEIGHTS,
            lambda c: first_tensor(c)["tensor_meta"]["storage_offset"].update(as_int=1),
            "past its stored",
        ),
        (
            WEIGHTS,
            lambda c: first_tensor(c)["tensor_meta"]["strides"][0].update(as_int=99),
            "past its stored",
        ),
        (WEIGHTS, lambda c: first_tensor(c)["tensor_meta"]["strides"][0].update(as_int=-1), "not counts"),
        (
            WEIGHTS,
            lambda c: first_tensor(c)["tensor_meta"]["sizes"][0].update(as_int=1),
            "does not have the shape",
        ),
        (WEIGHTS, lambda c: first_tensor(c)["tensor_meta"]["sizes"][0].update(as_int=10**12), "the limit is"),
        ("model.json", lambda d: d["schema_version"].update(major=9), "schema 9"),
        ("model.json", lambda d: d["graph_module"].pop("signature"), "damaged or truncated"),
        ("model.json", lambda d: d["graph_module"]["graph"]["nodes"].pop(0), "no earlier op or input"),
        (
            "model.json",
            lambda d: node(d, "tanh")["inputs"][0].update(arg={"as_string": "x"}),
            "not of the kind",
        ),
        (
            "model.json",
            lambda d: argument(d, "conv2d", "weight").update(as_tensor={"name": "p_2_weight"}),
            "does not suit",
        ),
        (
            "model.json",
            lambda d: node(d, "tanh").update(target="torch.ops.aten.t.default"),
            "the file records",
        ),
    ],
)
def test_a_malformed_file_gets_one_line(member, change, message, tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(edited("segmentation", member, change))
    result = run("info", path)
    assert result.exit_code == 2 and result.stderr.count("\n") == 1
    with pytest.raises(InputError, match=message):
        hesscli.load(path)


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("arange", "end", 10**10),
        ("eye", "n", 10**5),
        ("linspace", "steps", 10**10),
        ("full", "size", [10**5] * 2),
    ],
)
def test_a_tiny_file_cannot_ask_for_a_huge_constant(op, name, value):
    def enlarge(document):
        argument(document, op, name).clear()
        argument(document, op, name)["as_ints" if op == "full" else "as_int"] = value

    with pytest.raises(InputError if op == "full" else LimitError, match=f"the op '{op}'"):
        hesscli.load(model_of(edited("rearrangements", "model.json", enlarge)))


def test_no_expression_is_evaluated():
    def spoil(document):
        document["guards_code"] = ["1 / 0"]
        sizes = document["graph_module"]["graph"]["tensor_values"]["tanh"]["sizes"]
        sizes[0]["as_expr"]["expr_str"] = "1 / 0"

    assert hesscli.load(model_of(edited("segmentation", "model.json", spoil))).layout.size == 93


def test_a_length_must_be_one_that_the_graph_was_traced_for():
    inputs = inputs_of(arrays_of("dynamic_length"))
    with pytest.raises(InputError, match="sizes from 1 to 9, not 14"):
        hesscli.load(model("dynamic_length"), data={name: np.tile(x, 2) for name, x in inputs.items()})
    guarded = edited(
        "dynamic_length", "model.json", lambda d: d.update(guards_code=["L['x'].size()[1] % 2 != 0"])
    )
    assert hesscli.load(model_of(guarded), data=inputs).network.inputs[0].shape == (7,)
    with pytest.raises(InputError, match="differ from 5 by a multiple of 2, not 6"):
        hesscli.load(model_of(guarded), data={name: x[:, :6] for name, x in inputs.items()})
