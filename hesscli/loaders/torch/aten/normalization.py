"""Normalisation by stored statistics, by each sample's own, and of weights."""

import numpy as np

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.torch.arithmetic import add, apply, multiply, scaled, total
from hesscli.loaders.torch.aten.registry import NotComputed, aten
from hesscli.loaders.torch.aten.shapes import transpose, unflatten
from hesscli.loaders.torch.movement import reshape
from hesscli.loaders.torch.values import Computed, Constant, Value, axis_of, free_along
from hesscli.network.activations import SQUARE, power
from hesscli.network.normalization import inverse_rms, standardized
from hesscli.network.tensor import ShapeError


def _by_channel(x: Value, factor: Value | None, offset: Value | None) -> Value:
    """Return x * factor + offset, for vectors along axis 1."""
    shape = (x.shape[1], *(1,) * (len(x.shape) - 2))
    return scaled(x, factor and reshape(factor, shape), offset and reshape(offset, shape))


def _standardized(x: Value, first_axis: int, eps: float, centres: bool = True) -> Value:
    """Return x with a mean square of 1, and if it `centres` a mean of 0, over the axes from the first on."""
    x = free_along(x, axes := range(first_axis, len(x.shape)), reduces=True)
    builder, own = x.builder, [x.axis(axis) for axis in axes]
    if centres:
        return x.holding(standardized(builder, x.tensor, own, eps))
    return x.holding(builder.multiply(x.tensor, inverse_rms(builder, x.tensor, own, eps)))


def _first_of(x: Value, normalized_shape: list[int]) -> int:
    if x.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        raise ShapeError(f"shape {x.shape} does not end in {tuple(normalized_shape)}")
    return len(x.shape) - len(normalized_shape)


_UNUSED = ["training", "momentum", "cudnn_enabled", "cudnn_enable"]  # training mode is already refused


@aten("batch_norm", ignored=_UNUSED)
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    eps: float,
) -> Value:
    if running_mean and running_var:
        return _by_statistics(x, weight, bias, running_mean, running_var, eps)
    if isinstance(x, Computed) and not x.shared and not (x.batch and x.batch.axis == 1):
        raise UnsupportedError(
            "it uses each batch's own statistics, which mixes its samples; build the layer with"
            " `track_running_stats=True`"
        )
    # A kernel is standardized in this way, and so are samples that have been merged with the channels.
    return _by_channel(transpose(_standardized(transpose(x, 0, 1), 1, eps), 0, 1), weight, bias)


def _by_statistics(
    x: Value, weight: Value | None, bias: Value | None, running_mean: Value, running_var: Value, eps: float
) -> Value:
    variance = add(running_var, eps)
    if isinstance(variance, Constant) and not (variance.array > 0).all():
        raise InputError("its running variance plus epsilon is not positive")
    factor = apply(power(-0.5), variance)
    return _by_channel(_by_channel(x, factor, multiply(multiply(running_mean, -1), factor)), weight, bias)


@aten("_native_batch_norm_legit_no_training", "_native_batch_norm_legit", ignored=_UNUSED)
def native_batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    running_mean: Value | None = None,
    running_var: Value | None = None,
) -> list[Value | NotComputed]:
    return [batch_norm(x, weight, bias, running_mean, running_var, eps), NotComputed(), NotComputed()]


@aten("instance_norm", ignored=_UNUSED)
def instance_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    use_input_stats: bool,
    eps: float,
) -> Value:
    if running_mean and running_var and not use_input_stats:
        return _by_statistics(x, weight, bias, running_mean, running_var, eps)
    return _by_channel(_standardized(x, 2, eps), weight, bias)


@aten("group_norm", ignored=_UNUSED)
def group_norm(
    x: Value, num_groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    return _by_channel(
        reshape(_standardized(unflatten(x, 1, [num_groups, -1]), 2, eps), x.shape), weight, bias
    )


@aten("native_group_norm", ignored=["N", "C", "HxW"])
def native_group_norm(
    x: Value, weight: Value | None, bias: Value | None, group: int, eps: float
) -> list[Value | NotComputed]:
    return [group_norm(x, group, weight, bias, eps), NotComputed(), NotComputed()]


@aten("layer_norm", ignored=_UNUSED)
def layer_norm(
    x: Value,
    normalized_shape: list[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    return scaled(_standardized(x, _first_of(x, normalized_shape), eps), weight, bias)


@aten("native_layer_norm")
def native_layer_norm(
    x: Value, normalized_shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value | NotComputed]:
    return [layer_norm(x, normalized_shape, weight, bias, eps), NotComputed(), NotComputed()]


@aten("rms_norm")
def rms_norm(
    x: Value, normalized_shape: list[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    if eps is None:  # that of the type which torch computed in
        eps = float(np.finfo(np.float64 if x.builder.dtype == "float64" else np.float32).eps)
    return scaled(_standardized(x, _first_of(x, normalized_shape), eps, centres=False), weight, None)


@aten("_weight_norm")
def weight_norm(v: Value, g: Value, dim: int = 0) -> Value:
    """Return g v / |v|, with the norm over all axes but one, or for -1 over them all."""
    axes = [axis for axis in range(len(v.shape)) if dim == -1 or axis != axis_of(v, dim)]
    return multiply(v, multiply(apply(power(-0.5), total(apply(SQUARE, v), axes)), g))
