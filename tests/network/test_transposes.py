"""Transpositions move nothing until an op needs another order."""

from collections import Counter

import numpy as np
import pytest

from hesscli.engine.evaluation import predict
from hesscli.engine.products import hessian_product
from hesscli.loaders.keras.lowering import lower
from hesscli.network.activations import TANH
from hesscli.network.construction import NetworkBuilder
from hesscli.network.loss_choice import final_activation
from hesscli.network.records import Call, Input, LossSpec, Model, Output, Ref
from tests.layers.small_models import chain, dense, layer
from tests.networks import objective_of, relative_error


def cnn(first):
    """With normalisation, a squeeze-and-excitation gate, a residual and a concatenation."""
    form, axis = {"data_format": "channels_first" if first else "channels_last"}, 1 if first else -1

    def conv(name, inputs):
        shapes = {"kernel": (3, 3, inputs, 4), "bias": (4,)}
        return layer("Conv2D", name, shapes=shapes, kernel_size=3, padding="same", activation="tanh", **form)

    statistics = dict.fromkeys(("gamma", "beta", "moving_mean", "moving_variance"), (4,))
    steps = [
        (conv("a", 2), "input"),
        (layer("BatchNormalization", "norm", shapes=statistics, axis=axis), "a"),
        (layer("ReLU", "relu"), "norm"),
        (layer("MaxPooling2D", "pool", **form), "relu"),
        (layer("GlobalAveragePooling2D", "squeeze", **form), "pool"),
        (dense(4, 4, "excite", activation="sigmoid"), "squeeze"),
        (layer("Reshape", "gate", target_shape=[4, 1, 1] if first else [1, 1, 4]), "excite"),
        (layer("Multiply", "gated"), "pool", "gate"),
        (conv("b", 4), "gated"),
        (layer("GroupNormalization", "groups", groups=2, scale=False, center=False, axis=axis), "b"),
        (layer("Add", "residual"), "groups", "pool"),
        (layer("Concatenate", "joined", axis=axis), "residual", "gated"),
        (conv("c", 8), "joined"),
        (layer("Flatten", "flat", **form), "c"),
        (dense(3 * 5 * 4, 2), "flat"),
    ]
    calls = [
        Call(x.name, x.name, ([Ref(source) for source in reads] if len(reads) > 1 else Ref(*reads),))
        for x, *reads in steps
    ]
    output = Output("y", Ref("dense"), LossSpec("mse"))
    return Model((Input("input", ()),), tuple(x for x, *_ in steps), tuple(calls), (output,))


def test_a_channels_first_network_has_the_ops_and_numbers_of_its_twin():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(5, 6, 10, 2)), rng.normal(size=(5, 2))
    last, first = objective_of(cnn(False), [x], [y]), objective_of(cnn(True), [np.moveaxis(x, -1, 1)], [y])
    of_last, of_first = (
        Counter((type(graph.op(step)).__name__, graph.nodes[step].shape) for step in graph.steps)
        for graph in (last.shard.graph, first.shard.graph)
    )
    assert of_first == of_last + Counter([("Rearrange", (2, 6, 10))])  # the input's
    probes = rng.normal(size=(2, last.size))
    assert relative_error(hessian_product(first, probes), hessian_product(last, probes)) < 1e-13


def test_a_final_sigmoid_stays_final_and_nodes_know_their_layer():
    options = {"kernel_size": 1, "use_bias": False, "data_format": "channels_first", "activation": "sigmoid"}
    conv = layer("Conv1D", shapes={"kernel": (1, 2, 3)}, **options)
    network = lower(chain(conv), [(2, 5)])
    assert final_activation(network.graph, network.outputs[0]) == "sigmoid"
    assert network.graph.nodes[network.outputs[0].node].layer == ("conv1d", "Conv1D")
    assert network.graph.nodes[network.outputs[0].node].inputs == (network.outputs[0].logits,)


def test_no_logits_are_stated_beneath_a_permutation_that_moves_nothing():
    """Keras then sees only probabilities, so its cross-entropy clips them."""
    options = {"kernel_size": 1, "use_bias": False, "data_format": "channels_first", "activation": "sigmoid"}
    conv = layer("Conv1D", shapes={"kernel": (1, 2, 3)}, **options)
    network = lower(chain(conv, layer("Permute", dims=[2, 1])), [(2, 5)])
    assert network.outputs[0].logits is None


def random_step(rng, builder, x, value):
    """One operation, on a tensor and on its value (N, *shape)."""
    rank = len(x.shape)
    axis, order = int(rng.integers(rank)), [int(k) for k in rng.permutation(rank)]
    constant = rng.normal(size=x.shape[axis:])
    shapes = [
        tuple(x.shape[k] for k in order),
        (*x.shape[:axis], 1, *x.shape[axis:]) if rank < 5 else x.shape,
        tuple(n for n in x.shape if n > 1) or (1,),
        (*x.shape[:axis], value[0].size // int(np.prod(x.shape[:axis]))),
    ]
    shape = shapes[rng.integers(len(shapes))]
    match rng.integers(9):
        case 0 | 1:
            return builder.transpose(x, order), value.transpose(0, *(k + 1 for k in order))
        case 2 | 3:
            return builder.reshape(x, shape), value.reshape(-1, *shape)
        case 4:
            return builder.apply(TANH, builder.scale(x, constant)), np.tanh(value * constant)
        case 5:
            total = builder.add(builder.sum(x, [axis]), builder.constant(constant))
            return builder.multiply(total, x), (value.sum(axis + 1, keepdims=True) + constant) * value
        case 6:
            joined = builder.concatenate([builder.arranged(builder.max(x, axis)), x], axis)
            return joined, np.concatenate([value.max(axis + 1, keepdims=True), value], axis + 1)
        case 7:
            return builder.part(x, axis, slice(None, None, -1)), np.flip(value, axis + 1)
    powers = np.exp(value)
    return builder.softmax(x, axis), powers / powers.sum(axis + 1, keepdims=True)


@pytest.mark.parametrize("seed", range(150))
def test_operations_agree_with_numpy_in_any_stored_order(seed):
    rng, builder = np.random.default_rng(seed), NetworkBuilder([])
    rows = rng.normal(size=(2, *rng.integers(1, 4, size=3)))
    x, value = builder.input(rows.shape[1:]), rows
    for _ in range(10):
        x, value = random_step(rng, builder, x, value)
    np.testing.assert_allclose(predict(builder.network(["x"], {"y": x}), [rows])[0], value, atol=1e-11)
