"""Matrix products, from `linear` to `einsum` and attention."""

from collections.abc import Hashable
from functools import partial
from math import inf, sqrt

import numpy as np

from hesscli.errors import UnsupportedError
from hesscli.loaders.torch.arithmetic import (
    add,
    fixed,
    kind_of,
    largest,
    multiply,
    softmax,
    subtract,
    total,
    where,
)
from hesscli.loaders.torch.aten.registry import aten
from hesscli.loaders.torch.aten.shapes import diagonal, repeated, roll, transpose, tril
from hesscli.loaders.torch.contraction import contract, linear
from hesscli.loaders.torch.movement import reshape, select, with_rank
from hesscli.loaders.torch.values import INFINITY, Constant, Value, axis_of, constant, filled
from hesscli.network.tensor import ShapeError


@aten("linear")
def dense(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return linear(x, weight, bias)


def _lead(x: Value, own_axes: int) -> list[Hashable]:
    """Return labels for the axes before the last few, counted from the end as broadcasting pairs them."""
    return list(range(len(x.shape) - own_axes, 0, -1))


@aten("matmul", "dot", "vdot")
def matmul(x: Value, other: Value | None = None, tensor: Value | None = None) -> Value:
    if (other := other or tensor) is None or x.shape[-1] != other.shape[-min(len(other.shape), 2)]:
        raise ShapeError(f"shapes {x.shape} and {other and other.shape} cannot be multiplied")
    if len(other.shape) == 2:
        return linear(x, transpose(other))
    rows, columns = ["row"] * (len(x.shape) > 1), ["column"] * (len(other.shape) > 1)
    left, right = [*_lead(x, 2), *rows, "inner"], [*_lead(other, 2), "inner", *columns]
    return contract(x, left, other, right, [*max(_lead(x, 2), _lead(other, 2), key=len), *rows, *columns])


@aten("mm", "bmm")
def mm(x: Value, mat2: Value) -> Value:
    return matmul(x, mat2)


@aten("mv")
def mv(x: Value, vec: Value) -> Value:
    return matmul(x, vec)


@aten("addmm")
def addmm(x: Value, mat1: Value, mat2: Value, beta: float = 1, alpha: float = 1) -> Value:
    return linear(multiply(mat1, alpha), transpose(mat2), multiply(x, beta) if beta else None)


@aten("baddbmm")
def baddbmm(x: Value, batch1: Value, batch2: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = multiply(matmul(batch1, batch2), alpha)
    return add(product, multiply(x, beta)) if beta else product


@aten("outer")
def outer(x: Value, vec2: Value) -> Value:
    return contract(x, "i", vec2, "j", "ij")


@aten("inner")
def inner(x: Value, other: Value) -> Value:
    return tensordot(x, other, [-1], [-1]) if x.shape and other.shape else multiply(x, other)


@aten("linalg_vecdot")
def vecdot(x: Value, y: Value, dim: int = -1) -> Value:
    axis = axis_of(products := multiply(x, y), dim)
    return select(total(products, [axis]), axis, 0)


@aten("trace")
def trace(x: Value) -> Value:
    return select(total(diagonal(x), [0]), 0, 0)


@aten("cross")
def cross_along(x: Value, other: Value, dim: int | None = None) -> Value:
    if dim is None:  # torch takes the first axis of three, which could be the batch's
        raise UnsupportedError("name its `dim`")
    return cross(x, other, dim)


@aten("linalg_cross")
def cross(x: Value, other: Value, dim: int = -1) -> Value:
    def term(shift: int) -> Value:
        return multiply(roll(x, [shift], [dim]), roll(other, [-shift], [dim]))

    return subtract(term(-1), term(1))


@aten("kron")
def kron(x: Value, other: Value) -> Value:
    rank = max(len(x.shape), len(other.shape))
    x, other = with_rank(x, rank), with_rank(other, rank)
    left, right = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    sizes = [m * n for m, n in zip(x.shape, other.shape, strict=True)]
    return reshape(contract(x, left, other, right, range(2 * rank)), sizes)


@aten("bilinear")
def bilinear(input1: Value, input2: Value, weight: Value, bias: Value | None = None) -> Value:
    lead = _lead(input1, 1)
    half = contract(input1, [*lead, "i"], weight, "oij", [*lead, "o", "j"])
    y = contract(half, [*lead, "o", "j"], input2, [*lead, "j"], [*lead, "o"])
    return y if bias is None else add(y, bias)


@aten("tensordot")
def tensordot(x: Value, other: Value, dims_self: list[int], dims_other: list[int]) -> Value:
    pairs = {axis_of(other, j): axis_of(x, i) for i, j in zip(dims_self, dims_other, strict=True)}
    left, right = range(len(x.shape)), [pairs.get(axis, -1 - axis) for axis in range(len(other.shape))]
    return contract(x, left, other, right, [axis for axis in (*left, *right) if axis not in pairs.values()])


@aten("einsum", ignored=["path"])
def einsum(equation: str, tensors: list[Value]) -> Value:
    """Return the product, taken from left to right."""
    terms, arrow, written = equation.replace(" ", "").partition("->")

    def labels(term: str, lead: list[Hashable]) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(lead if dots else []), *after]

    pairs = list(zip(tensors, terms.split(","), strict=True))
    leads = [_lead(x, len(term) - 3) if "..." in term else [] for x, term in pairs]
    axes = [labels(term, lead) for (_, term), lead in zip(pairs, leads, strict=True)]
    once = "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    result = labels(written if arrow else f"...{once}", max(leads, key=len))
    if len(tensors) == 1:
        return contract(tensors[0], axes[0], constant(tensors[0].builder, 1), [], result)
    product, held = tensors[0], axes[0]
    for index in range(1, len(tensors)):
        needed = {*result, *(label for later in axes[index + 1 :] for label in later)}
        kept = [label for label in dict.fromkeys(held + axes[index]) if label in needed]
        kept = result if index == len(tensors) - 1 else kept
        product, held = contract(product, held, tensors[index], axes[index], kept), kept
    return product


@aten("scaled_dot_product_attention", ignored=["dropout_p"])
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if enable_gqa:
        key, value = (
            repeated(x, axis_of(x, -3), query.shape[-3] // x.shape[-3], each=True) for x in (key, value)
        )
    scores = matmul(multiply(query, 1 / sqrt(query.shape[-1]) if scale is None else scale), transpose(key))
    last = len(scores.shape) - 1
    if is_causal:
        attn_mask = fixed(np.not_equal, tril(filled(query.builder, scores.shape[-2:], 1)), 0)
    if attn_mask is None:
        return matmul(softmax(scores, last), value)
    bias = where(attn_mask, 0, -inf) if kind_of(attn_mask) == "b" else attn_mask
    mixed = matmul(softmax(add(scores, bias), last), value)
    # A query that may see no key gets zeros.
    hidden = -inf if isinstance(bias, Constant) else -INFINITY / 2  # any finite bias, however low, is seen
    sees = largest(fixed(partial(np.less, hidden), bias), len(bias.shape) - 1, share_ties=False)
    return mixed if isinstance(sees, Constant) and sees.array.all() else multiply(mixed, sees)
