"""The table of operators. A rule's signature is the op's schema: its names, its types and its defaults.

torch's `self` and `input` are `x`. An argument that a rule does not declare is refused by name.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.torch.exported import AtenNode
from hesscli.loaders.torch.values import Static, TorchBuilder, constant, mixing

Function = TypeVar("Function", bound=Callable[..., Any])
Dims = list[int] | int | None
# Whether the result shares its memory with x. `reshape` does only where the strides allow.
View = Literal["always", "maybe"] | None

# These change no value. A result's dtype is taken from the file's record of it.
_IGNORED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
_ALIASES = {
    "absolute": "abs",
    "negative": "neg",
    "sgn": "sign",
    "arctan": "atan",
    "arcsin": "asin",
    "arccos": "acos",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    "special_erf": "erf",
    "special_softmax": "softmax",
    "special_log_softmax": "log_softmax",
    "linalg_matmul": "matmul",
    "row_stack": "vstack",
}
_EVAL = "export `model.eval()`"
_RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial", "exponential", "poisson", "gumbel")
_ADVICE = {
    "cross_entropy_loss": "export the model without its labels, and name the loss to hesscli",
    "embedding_renorm_": "`max_norm` changes the table in `forward`; set it to None before the export",
}


class BatchCount(float):
    """A number computed from the size of a dynamic batch. It may shape a tensor, but not enter one."""


class NotComputed:
    """A result that is seldom read, and that hesscli does not compute."""


@dataclass(frozen=True)
class AtenRule:
    function: Callable[..., Any]
    view: View
    ignored: frozenset[str]

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def call(self, builder: TorchBuilder, arguments: Mapping[str, Any]) -> Any:
        """Return the op's result, or a list of them."""
        given = {"builder": builder} if "builder" in self.parameters else {}
        for name, value in arguments.items():
            if name in self.parameters:
                given[name] = _as_declared(builder, name, value, self.parameters[name].annotation)
        return self.function(**given)


RULES: dict[str, AtenRule] = {}


def aten(*names: str, view: View = None, ignored: Iterable[str] = ()) -> Callable[[Function], Function]:
    """Register a rule for ops by name, or by "name.overload" where the overloads differ."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, AtenRule(function, view, _IGNORED.union(ignored))))
        return function

    return register


def _find(node: AtenNode) -> tuple[AtenRule | None, bool]:
    plain = (
        f"__{node.op[3:]}" if node.op.startswith("__i") else node.op.removesuffix("_")
    )  # `__ior__`, `add_`
    for name, in_place in ((node.op, False), (plain, True)):
        name = _ALIASES.get(name, name)
        if rule := RULES.get(f"{name}.{node.overload}", RULES.get(name)):
            return rule, in_place
    return None, False


def rule_for(node: AtenNode) -> tuple[AtenRule, bool]:
    """Return the rule of a node that `require_readable` has passed, and whether it acts in place."""
    rule, in_place = _find(node)
    assert rule is not None
    return rule, in_place


def require_readable(nodes: list[AtenNode]) -> None:
    """Refuse training mode, random numbers, and any op or argument without a rule."""
    for node in nodes:
        given = node.arguments
        chance = given.get("dropout_p") or (given.get("train") and given.get("p", given.get("dropout")))
        learns = given.get("training", given.get("use_input_stats")) and (
            given.get("running_mean") or "rrelu" in node.op
        )
        if chance or learns:
            raise UnsupportedError(
                f"{node.place} is in training mode, so its result is random or depends on the batch; {_EVAL}"
            )
    unknown = [node for node in nodes if _find(node)[0] is None]
    for node in unknown:
        if node.op.startswith(_RANDOM):
            raise UnsupportedError(f"{node.place} draws random numbers; {_EVAL}, or pass them in as an input")
    if unknown:
        others = [name for name in dict.fromkeys(node.op for node in unknown) if name != unknown[0].op]
        also = f" (nor {', '.join(map(repr, others[:8]))})" if others else ""
        advice = _ADVICE.get(unknown[0].op, "write it in `forward` with the ops of docs/pytorch.md")
        raise UnsupportedError(f"hesscli does not read {unknown[0].place}{also}; {advice}")
    for node in nodes:
        rule, _ = rule_for(node)
        if strays := node.arguments.keys() - (rule.parameters.keys() - {"builder"}) - rule.ignored:
            raise UnsupportedError(
                f"hesscli does not read the argument {min(strays)!r} of {node.place}; leave it out"
            )


def _as_declared(builder: TorchBuilder, name: str, value: Any, declared: Any) -> Any:
    """Return an argument as the type that its rule declares. A number may stand for a tensor."""
    options = get_args(declared) if isinstance(declared, UnionType) else (declared,)
    if isinstance(value, BatchCount):
        if Static in options:
            raise mixing()
        value = int(value) if value.is_integer() else float(value)
    for option in options:
        if get_origin(option) is list:
            if isinstance(value, list):
                return [_as_declared(builder, name, item, get_args(option)[0]) for item in value]
        elif isinstance(value, int | float if option is float else option):
            return value
    if Static in options and isinstance(value, int | float):
        return constant(builder, value)
    if isinstance(value, NotComputed):
        raise UnsupportedError(
            f"its {name!r} is a result, such as a pool's indices, that hesscli does not compute"
        )
    raise InputError(f"its argument {name!r} is not of the kind that it takes")
