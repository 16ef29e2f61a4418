"""An output as a loss reads it: one sample's, with its logits stated.

A model of torch's gives logits, unless it ends in a softmax or a sigmoid, which views may follow.
"""

from dataclasses import replace

import numpy as np

from hesscli.loaders.torch.movement import move_axis
from hesscli.loaders.torch.values import TorchBuilder, Value, computed
from hesscli.network import torch_losses
from hesscli.network.activations import SIGMOID
from hesscli.network.loss_choice import OF_CLASSES, canonical_name
from hesscli.network.ops.base import Elementwise
from hesscli.network.ops.linear import Rearrange, Slice
from hesscli.network.ops.softmax import LogSoftmax, Normalized
from hesscli.network.records import LossSpec, Output
from hesscli.network.tensor import Tensor
from hesscli.network.views import view


def oriented_output(y: Value, output: Output) -> tuple[Tensor, int | None]:
    """Return the tensor with its classes last, and its `NetworkOutput.class_axis`."""
    builder, tensor = y.builder, _of_one_sample(y)
    if (rank := len(tensor.shape)) < 2:
        return _with_logits(builder, tensor), None
    axis = output.class_axis or (-rank if _has_classes_first(builder, tensor, output.loss) else -1)
    return _with_logits(
        builder, tensor if axis == -1 else builder.transpose(tensor, [*range(1, rank), 0])
    ), axis


def _has_classes_first(builder: TorchBuilder, y: Tensor, loss: LossSpec | None) -> bool:
    """Return what the graph says: the classes are the last layer's units, or the axis of a final softmax."""
    name = loss and canonical_name(loss.loss)
    is_softmax = isinstance(builder.nodes[_beneath_views(builder, y)[0]].op, Normalized)
    if name not in OF_CLASSES and not (name is None and is_softmax):
        return False
    if (axis := _class_axis(builder, y)) in (0, len(y.shape) - 1):
        return axis == 0
    return len(y.shape) > 2 or name in torch_losses.OF_CLASSES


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


def _class_axis(builder: TorchBuilder, y: Tensor) -> int:
    """Return the axis of y that holds all the channels of the last node that computes something, or -1."""
    last, moves = _beneath_views(builder, y)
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
