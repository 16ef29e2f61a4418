"""Sums, extremes, norms and softmaxes along axes."""

from collections.abc import Callable
from itertools import accumulate
from math import inf, prod

import numpy as np

from hesscli.loaders.torch.arithmetic import (
    add,
    apply,
    cast,
    divide,
    fixed,
    larger,
    largest,
    mean,
    multiply,
    ranks,
    softmax,
    subtract,
    total,
)
from hesscli.loaders.torch.aten.indexing import gather
from hesscli.loaders.torch.aten.pointwise import clamp, logaddexp, minimum
from hesscli.loaders.torch.aten.registry import Dims, NotComputed, aten
from hesscli.loaders.torch.aten.shapes import axes_of, cat, flatten, movedim, sliced, squeeze
from hesscli.loaders.torch.contraction import along_axis
from hesscli.loaders.torch.movement import expand, unsqueeze
from hesscli.loaders.torch.values import Constant, Value, axis_of, constant
from hesscli.network.activations import FUNCTIONS, SQUARE, power, root
from hesscli.network.builder import require_few_ops
from hesscli.network.tensor import common_shape

Reduce = Callable[[Value, list[int]], Value]


def _reduced(reduce: Reduce, x: Value, dim: Dims, keepdim: bool) -> Value:
    if not (axes := axes_of(x, dim)):
        return reduce(x, axes)
    return reduce(x, axes) if keepdim else squeeze(reduce(x, axes), axes)


def _reduction(reduce: Reduce, *names: str) -> None:
    @aten(*names)
    def rule(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return _reduced(reduce, x, dim, keepdim)


def _amax(x: Value, axes: list[int]) -> Value:
    """Return the largest entry, with its derivative shared evenly among any that tie."""
    if len(axes) < 2 or isinstance(x, Constant):
        for axis in axes:
            x = largest(x, axis, share_ties=True)
        return x
    last = list(range(len(x.shape) - len(axes), len(x.shape)))
    found = largest(flatten(movedim(x, axes, last), last[0]), last[0], share_ties=True)
    for axis in last[1:]:
        found = unsqueeze(found, axis)
    return movedim(found, last, axes)


def _amin(x: Value, axes: list[int]) -> Value:
    return multiply(_amax(multiply(x, -1), axes), -1)


def _logsumexp(x: Value, axes: list[int]) -> Value:
    for axis in axes:  # x - log softmax(x) is the same for every entry, and most exact at the largest
        x = subtract(largest(x, axis, False), largest(softmax(x, axis, log=True), axis, False))
    return x


def _product(x: Value, axes: list[int]) -> Value:
    for axis in axes:
        x = sliced(cumprod(x, axis), axis, -1)
    return x


def _any(x: Value, axes: list[int]) -> Value:
    return cast(total(cast(x, "b"), axes), "b")


_reduction(total, "sum")
_reduction(mean, "mean")
_reduction(_amax, "amax", "max.default")
_reduction(_amin, "amin", "min.default")
_reduction(_logsumexp, "logsumexp")
_reduction(_product, "prod")
_reduction(_any, "any")
_reduction(lambda x, axes: fixed(np.logical_not, _any(fixed(np.logical_not, x), axes)), "all")


@aten("var")
def var(
    x: Value, dim: Dims = None, unbiased: bool = True, correction: float | None = None, keepdim: bool = False
) -> Value:
    def variance(x: Value, axes: list[int]) -> Value:
        count = prod(x.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
        return divide(total(apply(SQUARE, subtract(x, mean(x, axes))), axes), count)

    return _reduced(variance, x, dim, keepdim)


@aten("std")
def std(
    x: Value, dim: Dims = None, unbiased: bool = True, correction: float | None = None, keepdim: bool = False
) -> Value:
    return apply(root(2), var(x, dim, unbiased, correction, keepdim))


def _with_mean(name: str, spread: Callable[..., Value]) -> None:
    @aten(name)
    def rule(
        x: Value,
        dim: Dims = None,
        unbiased: bool = True,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> list[Value]:
        return [spread(x, dim, unbiased, correction, keepdim), _reduced(mean, x, dim, keepdim)]


_with_mean("var_mean", var)
_with_mean("std_mean", std)


@aten("linalg_vector_norm")
def vector_norm(x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Value:
    def norm(x: Value, axes: list[int]) -> Value:
        if ord == 2:
            return apply(root(2), total(apply(SQUARE, x), axes))
        sizes = apply(FUNCTIONS["absolute"], x)
        if abs(ord) == inf:
            return (_amax if ord > 0 else _amin)(sizes, axes)
        return total(sizes, axes) if ord == 1 else apply(root(ord), total(apply(power(ord), sizes), axes))

    return _reduced(norm, x, dim, keepdim)


@aten("norm", "frobenius_norm")
def norm(x: Value, p: float | None = None, dim: Dims = None, keepdim: bool = False) -> Value:
    return vector_norm(x, 2 if p is None else p, dim, keepdim)


@aten("linalg_norm.default")
def linalg_norm(x: Value, ord: float | None = None, dim: Dims = None, keepdim: bool = False) -> Value:
    if ord is not None and len(axes_of(x, dim)) > 1:
        raise ValueError("hesscli reads no matrix norm but the Frobenius norm")
    return norm(x, ord, dim, keepdim)


@aten("cosine_similarity")
def cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    pair = (expand(x, common_shape(x1.shape, x2.shape)) for x in (x1, x2))
    left, right = (divide(x, clamp(vector_norm(x, 2, dim, True), constant(x.builder, eps))) for x in pair)
    return _reduced(total, multiply(left, right), dim, False)


@aten("pairwise_distance")
def pairwise_distance(x1: Value, x2: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Value:
    return vector_norm(add(subtract(x1, x2), eps), p, -1, keepdim)


@aten("cdist", ignored=["compute_mode"])
def cdist(x1: Value, x2: Value, p: float = 2) -> Value:
    return vector_norm(subtract(unsqueeze(x1, len(x1.shape) - 1), unsqueeze(x2, len(x2.shape) - 2)), p, -1)


@aten("softmax", "_softmax", ignored=["half_to_float"])
def softmaxed(x: Value, dim: int) -> Value:
    return softmax(x, axis_of(x, dim))


@aten("log_softmax", "_log_softmax", ignored=["half_to_float"])
def log_softmax(x: Value, dim: int) -> Value:
    return softmax(x, axis_of(x, dim), log=True)


@aten("cumsum")
def cumsum(x: Value, dim: int) -> Value:
    if isinstance(x, Constant):
        return constant(x.builder, x.array.reshape(x.builder.reserve(x.shape)).cumsum(dim))
    length, _ = x.builder.reserve((x.shape[dim],) * 2)
    return along_axis(x, axis_of(x, dim), np.tri(length))


def _accumulated(combine: Callable[[Value, Value], Value], x: Value, dim: int) -> Value:
    require_few_ops(x.shape[dim])
    return cat(list(accumulate((sliced(x, dim, k, k + 1) for k in range(x.shape[dim])), combine)), dim)


@aten("cumprod")
def cumprod(x: Value, dim: int) -> Value:
    return _accumulated(multiply, x, dim)


@aten("logcumsumexp")
def logcumsumexp(x: Value, dim: int) -> Value:
    return _accumulated(logaddexp, x, dim)


@aten("cummax")
def cummax(x: Value, dim: int) -> list[Value | NotComputed]:
    return [_accumulated(lambda old, new: larger(new, old, share_ties=False), x, dim), NotComputed()]


@aten("cummin")
def cummin(x: Value, dim: int) -> list[Value | NotComputed]:
    return [_accumulated(lambda old, new: minimum(new, old, share_ties=False), x, dim), NotComputed()]


@aten("bucketize", ignored=["out_int32"])
def bucketize(x: Value, boundaries: Value, right: bool = False) -> Value:
    passed = fixed(np.greater_equal if right else np.greater, unsqueeze(x, len(x.shape)), boundaries)
    return _reduced(total, passed, -1, False)


@aten("diff")
def diff(
    x: Value, n: int = 1, dim: int = -1, prepend: Value | None = None, append: Value | None = None
) -> Value:
    x = cat([each for each in (prepend, x, append) if each is not None], dim)
    require_few_ops(n)
    for _ in range(min(n, x.shape[dim])):
        x = subtract(sliced(x, dim, 1), sliced(x, dim, 0, -1))
    return x


@aten("argsort", ignored=["stable"])
def argsort(x: Value, dim: int = -1, descending: bool = False) -> Value:
    return ranks(x, axis_of(x, dim), descending)


@aten("sort", ignored=["stable"])
def sort(x: Value, dim: int = -1, descending: bool = False) -> list[Value]:
    return topk(x, x.shape[dim], dim, descending)


@aten("topk", ignored=["sorted"])
def topk(x: Value, k: int, dim: int = -1, largest: bool = True) -> list[Value]:
    indices = sliced(argsort(x, dim, largest), dim, 0, k)
    return [gather(x, dim, indices), indices]


@aten("median.dim")
def median(x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    middle = (x.shape[dim] - 1) // 2
    found = [sliced(y, dim, middle, middle + 1) for y in sort(x, dim)]
    return found if keepdim else [squeeze(y, dim) for y in found]


def _extreme(name: str, sign: int) -> None:
    @aten(f"arg{name}")
    def index(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        x, dim = (flatten(x), 0) if dim is None else (x, dim)
        return _reduced(lambda x, _: sliced(argsort(x, dim, sign > 0), dim, 0, 1), x, dim, keepdim)

    @aten(f"{name}.dim")
    def with_index(x: Value, dim: int, keepdim: bool = False) -> list[Value]:
        found = _reduced(lambda x, axes: largest(multiply(x, sign), axes[0], False), x, dim, keepdim)
        return [multiply(found, sign), index(x, dim, keepdim)]


_extreme("max", 1)
_extreme("min", -1)
