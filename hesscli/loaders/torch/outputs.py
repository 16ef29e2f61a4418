"""An output as a loss reads it: one sample's, with its logits stated.

A model of torch's gives logits, unless it ends in a softmax or a sigmoid, which views may follow.
"""

from dataclasses import replace

import numpy as np

from hesscli.errors import InputError
from hesscli.loaders.data.rows import shape_text
from hesscli.loaders.torch.movement import move_axis
from hesscli.loaders.torch.values import TorchBuilder, Value, computed
from hesscli.network import torch_losses
from hesscli.network.activations import SIGMOID
from hesscli.network.loss_choice import OF_CLASSES, canonical_name
from hesscli.network.ops.base import Elementwise
from hesscli.network.ops.bilinear import Multiply
from hesscli.network.ops.linear import Add, Rearrange, Scale, Slice, Transposed
from hesscli.network.ops.sharing import ForEachSample
from hesscli.network.ops.softmax import LogSoftmax, Normalized
from hesscli.network.ops.weights import WeightUse
from hesscli.network.records import Output
from hesscli.network.tensor import Tensor
from hesscli.network.views import view
from hesscli.spelling import option


def oriented_output(y: Value, output: Output) -> tuple[Tensor, int | None]:
    """Return the tensor with its classes last, and its `NetworkOutput.class_axis`."""
    builder, tensor = y.builder, _of_one_sample(y)
    if (rank := len(tensor.shape)) < 2:
        return _with_logits(builder, tensor), None
    if output.class_axis == -1 or not (output.class_axis or _has_classes_first(builder, tensor, output)):
        return _with_logits(builder, tensor), -1
    return _with_logits(builder, builder.transpose(tensor, [*range(1, rank), 0])), -rank


def _has_classes_first(builder: TorchBuilder, y: Tensor, output: Output) -> bool:
    """Return what the graph says, or else a guess that the labels' shape or the targets' sums will test."""
    name = output.loss and canonical_name(output.loss.loss)
    is_softmax = isinstance(builder.nodes[_beneath_views(builder, y)[0]].op, Normalized)
    if name not in OF_CLASSES and not (name is None and is_softmax):
        return False
    axis, is_square = _class_axis(builder, y), y.shape[0] > 1 and len(set(y.shape)) == 1
    # Keras's names of the losses mean a sequence's last axis, and torch's mean axis 1.
    is_named_last = len(y.shape) == 2 and name not in torch_losses.OF_CLASSES
    if axis == len(y.shape) - 1 or (axis != 0 and is_named_last):
        return False
    if name and is_square and (axis != 0 or (is_named_last and not is_softmax)):
        raise InputError(
            f"output {output.name!r} has shape {shape_text(y.shape)}, so either axis could hold the classes;"
            f" add {option('class_axis', 'first')} for axis 1, as torch has them, or"
            f" {option('class_axis', 'last')}"
        )
    return True


def output_tensor(y: Value) -> Tensor:
    """Return the tensor in torch's own order."""
    return _with_logits(y.builder, _of_one_sample(y))


def _with_logits(builder: TorchBuilder, tensor: Tensor) -> Tensor:
    last, moves = _beneath_views(builder, tensor)
    op = builder.nodes[last].op
    if op is SIGMOID or (
        isinstance(op, Normalized) and _class_axis(builder, tensor) == len(tensor.shape) - 1
    ):
        node = builder.nodes[last].inputs[0]
        for move in moves:
            node = builder.again(move, node)
        logits = builder.arranged(replace(tensor, node=node))
        if isinstance(op, LogSoftmax):
            return builder.softmax(logits, log=True)
        return (builder.apply(op, logits) if op is SIGMOID else builder.softmax(logits)).with_logits(logits)
    tensor = builder.arranged(tensor)
    return tensor.with_logits(tensor) if isinstance(op, Elementwise) else tensor


def _of_one_sample(y: Value) -> Tensor:
    """Return its tensor. A batch that lies on a later axis, as that of an RNN's state does, is found."""
    builder, y = y.builder, computed(y)
    if y.batch is None and builder.batch_size == 1 and y.shape[:1] == (1,):
        tensor = view(builder, y.tensor, y.shape[1:])
    else:
        tensor = computed(move_axis(y, y.batch.axis, 0)).tensor if y.batch else y.tensor
    return builder.for_each_sample(tensor) if y.shared else tensor


def _beneath_views(builder: TorchBuilder, y: Tensor) -> tuple[int, list[int]]:
    """Return the last node that computes something, and those after it, which only move its entries."""
    node, moves = y.node, []
    while isinstance(builder.nodes[node].op, Rearrange | Slice):
        moves.append(node)
        (node,) = builder.nodes[node].inputs
    return node, moves[::-1]


def _beneath_activations(builder: TorchBuilder, y: Tensor) -> tuple[int, list[int]]:
    """Return the same, passing also through activations, gains and biases, which move no entry."""
    node, moves = _beneath_views(builder, y)
    while isinstance((last := builder.nodes[node]).op, Elementwise | Scale | Add | Multiply):
        whole = [x for x in last.inputs if not isinstance(builder.nodes[x].op, Transposed | ForEachSample)]
        if len(whole) != 1 or builder.nodes[whole[0]].shape != last.shape:  # a broadcast is `Transposed`
            break
        node, earlier = _beneath_views(builder, replace(y, node=whole[0]))
        moves = earlier + moves
    return node, moves


def _class_axis(builder: TorchBuilder, y: Tensor) -> int:
    """Return the axis of y that holds all the last layer's units, or that a last softmax is along; or -1.

    Any other op stores its axes in whatever order is quick, which says nothing about them.
    """
    last, moves = _beneath_activations(builder, y)
    if not isinstance(builder.nodes[last].op, WeightUse | Normalized):
        return -1
    shape = builder.nodes[last].shape
    channels = np.indices((*shape, 1), np.int32, sparse=True)[0] + np.zeros((*shape, 1), np.int32)
    for op in (builder.nodes[move].op for move in moves):
        assert isinstance(op, Rearrange | Slice)
        channels = op.apply(channels)
    channels = channels.reshape(y.stored)
    for place, along in enumerate(np.indices(y.stored, sparse=True)[: len(y.shape)]):
        if along.size == shape[0] and (channels == along).all():
            return y.order[place]
    return -1
