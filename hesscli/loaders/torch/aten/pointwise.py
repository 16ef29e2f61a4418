"""Activations, arithmetic and comparisons. At a kink the derivative is the one that torch gives."""

from collections.abc import Callable
from functools import partial
from math import log, pi

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import UnsupportedError
from hesscli.loaders.torch.arithmetic import (
    add,
    apply,
    divide,
    fixed,
    kind_of,
    larger,
    multiply,
    scaled,
    subtract,
    where,
)
from hesscli.loaders.torch.aten.registry import aten
from hesscli.loaders.torch.aten.shapes import chunk
from hesscli.loaders.torch.movement import reshape
from hesscli.loaders.torch.values import Constant, Value, constant
from hesscli.network import activations
from hesscli.network.activations import ACTIVATIONS, FUNCTIONS, RELU, SIGMOID, Line, piecewise_linear, power
from hesscli.network.ops.base import Elementwise

_PLAIN = {
    **{
        name: ACTIVATIONS[name]
        for name in ("relu", "relu6", "tanh", "sigmoid", "silu", "mish", "log_sigmoid")
    },
    **{name: FUNCTIONS[name] for name in ("square", "expm1", "log", "log1p", "cos", "erf", "atan")},
    "hardsigmoid": ACTIVATIONS["hard_sigmoid"],
    "hardswish": ACTIVATIONS["hard_swish"],
    "exp": ACTIVATIONS["exponential"],
    "sin": ACTIVATIONS["sin"],
    "abs": FUNCTIONS["absolute"],
    "special_expit": SIGMOID,
    "sqrt": power(0.5),
    "rsqrt": power(-0.5),
    "reciprocal": power(-1.0),
}
_exp, _log, _log1p = (partial(apply, _PLAIN[name]) for name in ("exp", "log", "log1p"))


def _asin(x: Value) -> Value:
    return apply(
        _PLAIN["atan"], multiply(x, apply(power(-0.5), multiply(add(x, 1), add(multiply(x, -1), 1))))
    )


def _hypot(x: Value, other: Value) -> Value:
    return apply(activations.root(2), add(apply(_PLAIN["square"], x), apply(_PLAIN["square"], other)))


def _asinh(x: Value) -> Value:
    """Return s log1p(u + u^2 / (1 + sqrt(1 + u^2))) for u = s x and its sign s, in which nothing cancels."""
    u = multiply(x, sign := fixed(partial(np.copysign, 1.0), x, kind="i"))
    rest = divide(apply(_PLAIN["square"], u), add(_hypot(u, constant(x.builder, 1.0)), 1))
    return multiply(_log1p(add(u, rest)), sign)


def _atan2(y: Value, x: Value) -> Value:
    """Return the angle from the nearest half-axis, plus that half-axis's own."""
    axis = multiply(fixed(np.round, multiply(fixed(np.arctan2, y, x, kind="f"), 2 / pi), kind="i"), pi / 2)
    cos, sin = (fixed(np.round, apply(_PLAIN[name], axis), kind="i") for name in ("cos", "sin"))
    along, across = add(multiply(x, cos), multiply(y, sin)), subtract(multiply(y, cos), multiply(x, sin))
    return add(apply(_PLAIN["atan"], divide(across, along)), axis)


_COMPOSED: dict[str, Callable[[Value], Value]] = {
    "asin": _asin,
    "asinh": _asinh,
    "acos": lambda x: add(multiply(_asin(x), -1), pi / 2),
    "atanh": lambda x: multiply(subtract(_log1p(x), _log1p(multiply(x, -1))), 0.5),
    "neg": lambda x: multiply(x, -1),
    "tan": lambda x: divide(apply(_PLAIN["sin"], x), apply(_PLAIN["cos"], x)),
    "sinh": lambda x: multiply(subtract(_exp(x), _exp(multiply(x, -1))), 0.5),
    "cosh": lambda x: multiply(add(_exp(x), _exp(multiply(x, -1))), 0.5),
    "exp2": lambda x: _exp(multiply(x, log(2))),
    "log2": lambda x: fixed(np.log2, x) if isinstance(x, Constant) else multiply(_log(x), 1 / log(2)),
    "log10": lambda x: multiply(_log(x), 1 / log(10)),
    "erfc": lambda x: subtract(constant(x.builder, 1), apply(_PLAIN["erf"], x)),
    "deg2rad": lambda x: multiply(x, pi / 180),
    "selu": lambda x: multiply(apply(activations.elu(activations.SELU_ALPHA), x), activations.SELU_SCALE),
    **{
        name: partial(fixed, getattr(np, name), kind="i")
        for name in ("floor", "ceil", "trunc", "round", "sign")
    },
    "logical_not": partial(fixed, np.logical_not),
    "bitwise_not": lambda x: fixed(np.logical_not, _truth_values(x)),
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _unary(name: str, function: Callable[[Value], Value]) -> None:
    @aten(name)
    def rule(x: Value) -> Value:
        return function(x)


def _binary(function: Callable[[Value, Value], Value], *names: str) -> None:
    @aten(*names)
    def rule(x: Value, other: Value) -> Value:
        return function(x, other)


def _truth_values(x: Value) -> Value:
    if kind_of(x) != "b":
        raise UnsupportedError("hesscli reads it only on boolean tensors; put `.bool()` before it")
    return x


def _bitwise(function: Callable[..., Array], x: Value, other: Value) -> Value:
    return fixed(function, _truth_values(x), _truth_values(other))


def logaddexp(x: Value, other: Value) -> Value:
    return add(other, apply(ACTIVATIONS["softplus"], subtract(x, other)))


def minimum(x: Value, other: Value, share_ties: bool = True) -> Value:
    return multiply(larger(multiply(x, -1), multiply(other, -1), share_ties), -1)


def _rounded_quotient(rounding: str, x: Value, other: Value) -> Value:
    return fixed(
        {"floor": np.floor, "trunc": np.trunc}[rounding], fixed(np.divide, x, other, kind="f"), kind="i"
    )


def _remainder(rounding: str, x: Value, other: Value) -> Value:
    return subtract(x, multiply(_rounded_quotient(rounding, x, other), other))


for _name, _elementwise in _PLAIN.items():
    _unary(_name, partial(apply, _elementwise))
for _name, _function in _COMPOSED.items():
    _unary(_name, _function)
for _name, _comparison in _COMPARISONS.items():
    _binary(partial(fixed, _comparison), _name)
for _name in ("and", "or", "xor"):
    _binary(partial(fixed, getattr(np, f"logical_{_name}")), f"logical_{_name}")
    _binary(partial(_bitwise, getattr(np, f"logical_{_name}")), f"bitwise_{_name}", f"__{_name}__")
_binary(multiply, "mul", "multiply")
_binary(logaddexp, "logaddexp")
_binary(_hypot, "hypot")
_binary(_atan2, "atan2")
_binary(larger, "maximum", "max.other")
_binary(minimum, "minimum", "min.other")
_binary(partial(_remainder, "floor"), "remainder")
_binary(partial(_remainder, "trunc"), "fmod")
_binary(partial(_rounded_quotient, "floor"), "floor_divide")


@aten("add")
def added(x: Value, other: Value, alpha: float = 1) -> Value:
    return add(x, multiply(other, alpha))


@aten("sub", "subtract")
def sub(x: Value, other: Value, alpha: float = 1) -> Value:
    return added(x, other, -alpha)


@aten("rsub")
def rsub(x: Value, other: Value, alpha: float = 1) -> Value:
    return added(other, x, -alpha)


@aten("div", "divide", "true_divide")
def div(x: Value, other: Value, rounding_mode: str | None = None) -> Value:
    return divide(x, other) if rounding_mode is None else _rounded_quotient(rounding_mode, x, other)


@aten("addcmul")
def addcmul(x: Value, tensor1: Value, tensor2: Value, value: float = 1) -> Value:
    return added(x, multiply(tensor1, tensor2), value)


@aten("addcdiv")
def addcdiv(x: Value, tensor1: Value, tensor2: Value, value: float = 1) -> Value:
    return added(x, divide(tensor1, tensor2), value)


@aten("lerp")
def lerp(x: Value, end: Value, weight: Value) -> Value:
    return add(x, multiply(subtract(end, x), weight))


def _number(x: Value | None) -> float | None:
    """Return a constant that is one number."""
    return float(x.builder.finite(x.array)) if isinstance(x, Constant) and not x.shape else None


@aten("pow")
def raised(x: Value, exponent: Value) -> Value:
    if isinstance(x, Constant) and isinstance(exponent, Constant):
        return fixed(np.float_power, x, exponent)
    if (number := _number(exponent)) is not None:
        return apply(FUNCTIONS["square"] if number == 2 else power(number), x)
    return _exp(multiply(_log(x), exponent))


@aten("where")
def chosen(condition: Value, x: Value, other: Value) -> Value:
    return where(condition, x, other)


@aten("masked_fill")
def masked_fill(x: Value, mask: Value, value: Value) -> Value:
    return where(mask, value, x)


def _clipping(low: float | None, high: float | None, passes_at_ends: bool) -> Elementwise:
    top = [] if high is None else [Line(high, 0, high, closed=not passes_at_ends)]
    if low is None:
        return piecewise_linear("clamp", 1, 0, *top)
    return piecewise_linear("clamp", 0, low, Line(low, 1, closed=passes_at_ends), *top)


@aten("clamp", "clip", "clamp_min", "clamp_max")
def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    low, high = _number(min), _number(max)
    if isinstance(x, Constant) or (low is None) != (min is None) or (high is None) != (max is None):
        x = x if min is None else larger(x, min, share_ties=False)
        return x if max is None else minimum(x, max, share_ties=False)
    return apply(_clipping(low, high, passes_at_ends=True), x)


@aten("hardtanh")
def hardtanh(x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return apply(
        ACTIVATIONS["relu6"] if (min_val, max_val) == (0, 6) else _clipping(min_val, max_val, False), x
    )


@aten("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    return apply({"none": ACTIVATIONS["gelu"], "tanh": FUNCTIONS["approximate gelu"]}[approximate], x)


@aten("leaky_relu")
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return apply(activations.leaky_relu(negative_slope), x)


@aten("rrelu", "rrelu_with_noise", ignored=["training", "generator", "noise"])
def rrelu(x: Value, lower: float = 1 / 8, upper: float = 1 / 3) -> Value:
    return leaky_relu(x, (lower + upper) / 2)


@aten("prelu")
def prelu(x: Value, weight: Value) -> Value:
    slopes = reshape(weight, (*weight.shape, *(1,) * (len(x.shape) - 2)))
    return add(apply(RELU, x), scaled(apply(activations.NEGATIVE_PART, x), slopes, None))


@aten("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return multiply(
        apply(activations.elu(alpha * input_scale), multiply(x, input_scale)), scale / input_scale
    )


@aten("celu")
def celu(x: Value, alpha: float = 1) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


@aten("softplus")
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return multiply(apply(activations.softplus_below(threshold), multiply(x, beta)), 1 / beta)


@aten("threshold")
def thresholded(x: Value, threshold: float, value: float) -> Value:
    return apply(piecewise_linear("threshold", 0, value, Line(threshold, 1)), x)


@aten("hardshrink")
def hardshrink(x: Value, lambd: float = 0.5) -> Value:
    return apply(piecewise_linear("hard_shrink", 1, 0, Line(-lambd, 0, closed=True), Line(lambd, 1)), x)


@aten("softshrink")
def softshrink(x: Value, lambd: float = 0.5) -> Value:
    lines = Line(-lambd, 0, closed=True), Line(lambd, 1, -lambd)
    return apply(piecewise_linear("soft_shrink", 1, lambd, *lines), x)


@aten("glu")
def glu(x: Value, dim: int = -1) -> Value:
    value, gate = chunk(x, 2, dim)
    return multiply(value, apply(SIGMOID, gate))


@aten("logit", "special_logit")
def logit(x: Value, eps: float | None = None) -> Value:
    x = x if eps is None else apply(_clipping(eps, 1 - eps, passes_at_ends=True), x)
    return subtract(_log(x), _log1p(multiply(x, -1)))


def _finite(x: Value) -> Value:
    """Return x, unless it may hold what stands in for an infinity, or for the NaN that one leads to."""
    if x.builder.has_infinities and not isinstance(x, Constant):
        raise UnsupportedError(
            "it looks for infinities or NaNs that a mask has made; mask with a finite number"
        )
    return x


for _name in ("isnan", "isinf", "isfinite", "isneginf"):
    _unary(_name, partial(lambda test, x: fixed(test, _finite(x)), getattr(np, _name)))


@aten("nan_to_num")
def nan_to_num(
    x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not isinstance(x, Constant):
        return _finite(x)
    return fixed(partial(np.nan_to_num, nan=nan or 0.0, posinf=posinf, neginf=neginf), x)
