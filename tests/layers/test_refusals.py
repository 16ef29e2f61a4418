"""What cannot be reproduced, and what is malformed, gets one line that names the layer."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hesscli.engine.evaluation import predict
from hesscli.errors import InputError, LimitError, UnsupportedError
from hesscli.loaders.keras.layers import KINDS
from hesscli.loaders.keras.lowering import lower
from hesscli.network.records import Output, Penalty, Ref
from tests.layers.keras_fixtures import MEMBERS, fixture
from tests.layers.small_models import batch_normalization, chain, dense, layer, lstm


def refusal(model, shape, error=InputError):
    with pytest.raises(error) as caught:
        lower(model, [shape])
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (layer("ConvLSTM2D"), "ConvLSTM2D"),
        (dense(2, 1, quantised=True), "'quantised'"),
        (dense(2, 1, activation="sparsemax"), "'sparsemax'"),
        (dense(2, 1, activation={"kind": "PReLU", "options": {}}), "'PReLU'"),
        (lstm(stateful=True), "'stateful'"),
        (lstm(time_major=True), "'time_major'"),
        (layer("Softmax", axis=0), "across the samples"),
        (layer("Softmax", axis=None), "across the samples"),
        (layer("ops.LogSoftmax", axis=None), "across the samples"),
        (layer("ops.Normalize", axis=None), "across the samples"),
        (layer("ops.Mean"), "across the samples"),
        (layer("ops.Reshape", newshape=[4, -1]), "axis of the samples"),
        (layer("UpSampling1D", interpolation="gaussian"), "'gaussian'"),
    ],
)
def test_what_is_not_reproduced_is_refused_by_name(refused, words):
    message = refusal(chain(refused), (4, 2), UnsupportedError)
    assert message.startswith(f"layer {refused.name!r}: ") and words in message


def test_a_scale_that_fits_both_ends_of_an_image_is_refused_among_channels_first():
    rescaling = layer("Rescaling", scale=[1.0, 2.0], among_channels_first=True)
    assert "image_data_format" in refusal(chain(rescaling), (2, 3, 2), UnsupportedError)


def test_a_constant_that_keras_adds_along_the_wrong_axis_is_refused():
    model = chain(layer("ops.Add", adds_by_size=True), keywords={"x2": [[1.0], [2.0]]})
    assert "wrong axis" in refusal(model, (2, 2), UnsupportedError)
    assert lower(model, [(2, 3)]).outputs


def test_a_loss_on_masked_attention_scores_is_refused():
    model = fixture("keras-3.16/multi_head_attention").model
    (call,) = (c for c in model.calls if c.keywords.get("return_attention_scores"))
    shapes, scores = [x.shape for x in model.inputs], replace(model.outputs[0], tensor=Ref(call.name, 1))
    with pytest.raises(UnsupportedError, match="mask of attention scores"):
        lower(replace(model, outputs=(scores,)), shapes)
    assert lower(replace(model, outputs=(replace(scores, loss=None),)), shapes).outputs[0].mask is None


def test_attention_across_the_heads_is_refused():
    model = fixture("keras-2.15/negative_attention_axes").model
    layers = tuple(
        replace(x, options={**x.options, "attention_axes": [-2]}) if "attention_axes" in x.options else x
        for x in model.layers
    )
    assert "across the heads" in refusal(replace(model, layers=layers), (2, 3, 2), UnsupportedError)


@pytest.mark.parametrize(
    "random_layer", [layer("Dropout"), batch_normalization(2), lstm()], ids=lambda x: x.kind
)
def test_training_mode_in_a_call_is_refused_where_it_matters(random_layer):
    assert "training=True" in refusal(
        chain(random_layer, keywords={"training": True}), (4, 2), UnsupportedError
    )
    assert lower(chain(random_layer, keywords={"training": False}), [(4, 2)]).outputs
    assert lower(chain(dense(2, 1), keywords={"training": True}), [(4, 2)]).outputs


@pytest.mark.parametrize(
    ("malformed", "words"),
    [
        (dense(2, 1, use_bias=False), "needs the arrays: kernel; the file has: kernel, bias"),
        (layer("Dense", shapes={"kernel": (2, 1)}), "needs the arrays: kernel, bias"),
        (layer("Dense", shapes={"kernel": (2,), "bias": (1,)}), "kernel has shape (2,)"),
        (dense(3, 1), "take 3 values, not 2"),
        (dense(2, 1, units=5), "need (any, 5)"),
        (dense(2, 0), "holds no real numbers"),
        (dense(2, 1, use_bias="yes"), "'use_bias' must be true or false"),
        (replace(dense(2, 1), penalties={"gamma": Penalty(1, 0)}), "penalty on 'gamma'"),
        (layer("MaxPooling1D", strides=0), "at least 1"),
        (layer("MaxPooling1D", pool_size=5), "larger than its input"),
        (layer("Reshape"), "'target_shape' is missing"),
        (layer("Add"), "cannot be a single tensor"),
    ],
)
def test_a_malformed_layer_is_named(malformed, words):
    message = refusal(chain(malformed), (4, 2))
    assert message.startswith(f"layer {malformed.name!r}: ") and words in message


def test_bad_references_are_named():
    model = chain(dense(2, 2, "first"), dense(2, 1))
    assert "output 0 of 'first'" in refusal(replace(model, calls=model.calls[::-1]), (2,))
    assert "output 1 of 'dense'" in refusal(replace(model, outputs=(Output("y", Ref("dense", 1)),)), (2,))
    assert "'first', which it does not hold" in refusal(replace(model, layers=model.layers[1:]), (2,))
    assert "2 layers named 'first'" in refusal(replace(model, layers=model.layers * 2), (2,))


@pytest.mark.parametrize(
    "huge",
    [
        layer("ZeroPadding1D", padding=2**30),
        layer("UpSampling1D", size=2**30),
        layer("UpSampling1D", size=2**20, interpolation="bilinear"),
        layer("MaxPooling1D", pool_size=2**20, padding="same"),
        layer("Reshape", target_shape=[1] * 70 + [8]),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_allocated(huge):
    assert refusal(chain(huge), (4, 2), LimitError).startswith(f"layer {huge.name!r}: ")


def test_an_unrolled_graph_past_the_limit_is_refused():
    assert "more than 250,000 ops" in refusal(chain(lstm()), (10**6, 2), LimitError)


JUNK = [
    *(
        None,
        True,
        False,
        0,
        1,
        2,
        3,
        -1,
        -2,
        7,
        2**30,
        -(2**40),
        10**400,
        0.5,
        -1e308,
        float("nan"),
        "",
        "same",
    ),
    *(
        "glu",
        "channels_first",
        "...",
        "a,a->a",
        [],
        [0],
        [1, 2],
        [2, 1, 3],
        [-1, -1],
        [[1], [1, 2]],
        [None],
        {},
    ),
    *({"kind": "LSTM"}, {"kind": "Softmax", "options": {"axis": 5}}, {"start": "a"}, np.ones((2, 2)), [[[]]]),
]


def mutated(model, shapes, rng):
    """The model, cut down to one call and what it reads, with one thing about that call changed."""
    call = rng.choice(model.calls)
    changed = next(x for x in model.layers if x.name == call.layer)
    earlier = model.calls[: model.calls.index(call)]
    refs = [Ref(source.name) for source in (*model.inputs, *earlier)]
    junk = rng.choice([rng.choice(JUNK), rng.choice(JUNK), rng.choice(refs), rng.choices(refs, k=2)])
    match rng.randrange(7):
        case 0 | 1:
            option = rng.choice(list(KINDS[changed.kind].options))
            changed = replace(changed, options={**changed.options, option: rng.choice(JUNK)})
        case 2 if changed.weights:
            array = np.ones([rng.choice([1, 2, 3, 6]) for _ in range(rng.randrange(5))])
            changed = replace(changed, weights={**changed.weights, rng.choice(list(changed.weights)): array})
        case 3:
            changed = replace(changed, kind=rng.choice(list(KINDS)), options={})
        case 4:
            call = replace(call, arguments=(*call.arguments[: rng.randrange(3)], junk))
        case 5:
            keyword = rng.choice(
                ["mask", "training", "initial_state", "attention_mask", "time_distributed", "within_steps"]
            )
            call = replace(call, keywords={**call.keywords, keyword: junk})
        case _:
            shapes = [tuple(rng.choice([1, 2, 4, *s]) for _ in range(rng.randrange(5))) for s in shapes]
    calls = _needed_by(call, earlier)
    layers = tuple(
        changed if x.name == call.layer else x for x in model.layers if any(c.layer == x.name for c in calls)
    )
    return replace(model, layers=layers, calls=calls, outputs=(Output("y", Ref(call.name)),)), shapes


def _needed_by(call, earlier):
    needed = [call]
    for other in reversed(earlier):
        if any(f"source={other.name!r}" in repr((c.arguments, c.keywords)) for c in needed):
            needed.insert(0, other)
    return tuple(needed)


def survives(name, seed):
    """Whether a mutant is accepted. If it is, it must also run; any error but InputError escapes."""
    case = fixture(name)
    model, shapes = mutated(
        case.model, [x.shape[1:] for x in case.arrays("input")], random.Random(f"{name}{seed}")
    )
    try:
        network = lower(model, shapes)
        if network.graph.values_per_sample < 10**6:
            with np.errstate(all="ignore"):
                (y,) = predict(network, [np.ones((2, *shape)) for shape in shapes])
            assert y.shape == (2, *network.outputs[0].shape)
    except InputError as error:
        assert "\n" not in str(error)
        return False
    return True


def test_mutated_records_run_or_are_refused():
    accepted = [survives(name, seed) for name in MEMBERS for seed in range(10)]
    assert any(accepted) and not all(accepted)
