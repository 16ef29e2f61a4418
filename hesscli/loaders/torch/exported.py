"""The JSON of an exported program, as checked records. No expression in it is ever evaluated.

The format is torch's `_export/serde/schema.py`. Keys that are not known are passed over.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from math import lcm, prod
from typing import Any, NamedTuple

from hesscli.arrays import Shape
from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders import limits
from hesscli.loaders.json_values import malformed, parse_json, typed
from hesscli.loaders.naming import Namer
from hesscli.network.graph import LayerLabel
from hesscli.network.records import Ref, find_all

SCHEMA = 8  # torch raises it when a field is removed or a required one is added
DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    12: "bool",
    13: "bfloat16",
}
_LITERALS: dict[str, type] = {"as_int": int, "as_bool": bool, "as_string": str, "as_scalar_type": int}
_UNREAD = ("as_none", "as_device", "as_layout", "as_memory_format")
_SYMBOL = re.compile(r"Symbol\('(\w+)'")
_DIVISOR = re.compile(r"(?:%|//) ?([0-9]{1,6})")
_STATE = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...]  # None for a dynamic size

    @property
    def kind(self) -> str:
        return "b" if self.dtype == "bool" else "i" if "int" in self.dtype else "f"


class SizeRange(NamedTuple):
    """The sizes at which the graph is known to compute the module's function."""

    least: int
    most: int | None
    period: int  # they differ from the example's by a multiple of this


class GraphInput(NamedTuple):
    name: str
    example: Shape  # with the batch
    ranges: tuple[SizeRange | None, ...]  # None for a fixed size


class AtenNode(NamedTuple):
    op: str  # such as "add_", or "_operator.mul" for arithmetic on sizes
    overload: str
    arguments: Mapping[str, Any]  # by name: a `Ref`, a number, text, None, or a list of those
    outputs: tuple[str | None, ...]
    module: LayerLabel

    @property
    def place(self) -> str:
        within = f" in the module {self.module.name!r}" if self.module.name else ""
        return f"the op {self.op!r}{within}"


@dataclass(eq=False)
class ExportedGraph:
    """Values are known by their names in the graph."""

    version: str
    nodes: list[AtenNode] = field(default_factory=list)
    types: dict[str, TensorType] = field(default_factory=dict)
    inputs: list[GraphInput] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)  # the value of each, by the output's name
    parameters: dict[str, str] = field(default_factory=dict)  # torch's name for each, in torch's order
    constants: dict[str, str] = field(default_factory=dict)  # the same for buffers and other tensors
    persistent: set[str] = field(default_factory=set)  # the names that its state dict has
    module_kinds: dict[str, str] = field(default_factory=dict)  # the class of each module that runs
    batch_counts: set[str] = field(default_factory=set)  # the numbers that a dynamic batch's size enters


def read_graph(document: Any) -> ExportedGraph:
    """Return the records. Damage raises an InputError, a LookupError, a TypeError or the like."""
    if (major := document["schema_version"]["major"]) != SCHEMA:
        raise UnsupportedError(f"its graph has schema {major!r:.20}, and hesscli reads schema {SCHEMA}")
    version = re.match(r"[0-9.]{0,20}", typed(document.get("torch_version", ""), str, "torch's version"))
    graph, module = ExportedGraph(version[0] if version else ""), document["graph_module"]
    batch_symbols = _read_inputs(
        graph, module, document["range_constraints"], document.get("guards_code", [])
    )
    _inline(graph, module["graph"], {}, "", batch_symbols, 0)
    _read_outputs(graph, module)
    return graph


def _read_inputs(graph: ExportedGraph, module: Any, ranges: Any, guards: Any) -> set[str]:
    """Fill in the inputs, parameters and constants, and return the symbols of a dynamic batch's size."""
    symbols = set()
    for spec in module["signature"]["input_specs"]:
        ((role, entry),) = spec.items()
        if role in _STATE:
            names = graph.parameters if role == "parameter" else graph.constants
            names[_name(entry["arg"]["name"])] = _name(entry[_STATE[role]])
            if role == "parameter" or entry.get("persistent"):
                graph.persistent.add(entry[_STATE[role]])
        elif role == "user_input" and "as_tensor" in entry["arg"]:
            name = _name(entry["arg"]["as_tensor"]["name"])
            sizes = module["graph"]["tensor_values"][name]["sizes"]
            symbols |= set(_symbols(sizes[0])) if sizes else set()
            example = tuple(
                typed(size.get("as_expr", {}).get("hint", size)["as_int"], int, "a size") for size in sizes
            )
            graph.inputs.append(
                GraphInput(
                    name,
                    example,
                    tuple(_range(size, ranges, _period(guards, axis)) for axis, size in enumerate(sizes)),
                )
            )
        elif role != "constant_input" and "as_none" not in entry.get("arg", ()):
            raise UnsupportedError(f"it has an input ({role!r:.40}) that is neither a tensor nor a constant")
    return symbols


def _symbols(number: Any) -> list[str]:
    return _SYMBOL.findall(number["as_expr"]["expr_str"]) if "as_expr" in number else []


def _period(guards: Any, axis: int) -> int:
    """Return a step by which a size can change while each guard on its remainders holds as it did.

    Guards are Python's source, such as `(L['x'].size()[2] % 8) == 0`. Only their divisors are read.
    """
    on_remainders = (guard for guard in guards if "%" in guard and f"size()[{axis}]" in guard)
    periods = (prod(map(int, _DIVISOR.findall(guard)[:8])) or 1 for guard in on_remainders)
    return reduce(lambda a, b: min(lcm(a, b), limits.MAX_INPUT_VALUES), periods, 1)


def _range(size: Any, ranges: Any, period: int) -> SizeRange | None:
    if "as_expr" not in size:
        return None
    if not (symbol := _SYMBOL.match(size["as_expr"]["expr_str"])):  # derived, as 2 * n is
        return SizeRange(hint := size["as_expr"]["hint"]["as_int"], hint, 1)
    least, most = (ranges.get(symbol[1], {}).get(end) for end in ("min_val", "max_val"))
    least = typed(least or 0, int, "a size's lower bound")
    # torch traces with sizes of 2 or more, and then lets the graph run on a size of 1.
    return SizeRange(least if least > 2 else 1, most and typed(most, int, "a size's upper bound"), period)


def _inline(
    graph: ExportedGraph, body: Any, outer: Mapping[str, str], prefix: str, batch: set[str], depth: int
) -> None:
    """Add a graph's nodes and types. An inner graph's inputs are `outer` values; its own get a prefix."""
    limits.check_count(depth, limits.MAX_NESTING, "graphs within one another")

    def renamed(name: Any) -> str:
        return outer.get(name, prefix + _name(name))

    for name, meta in body["tensor_values"].items():
        shape = tuple(typed(n["as_int"], int, "a size") if "as_int" in n else None for n in meta["sizes"])
        graph.types.setdefault(renamed(name), TensorType(DTYPES.get(meta["dtype"], "other"), shape))
    for name, number in (*body["sym_int_values"].items(), *body.get("sym_float_values", {}).items()):
        if batch.intersection(_symbols(number)):
            graph.batch_counts.add(renamed(name))
    for node in body["nodes"]:
        limits.check_count(len(graph.nodes), limits.MAX_CONNECTIONS, "ops in one graph")
        target = _name(node["target"]).removeprefix("torch.ops.")
        module = _module(graph, node.get("metadata", {}).get("nn_module_stack", ""))
        results = [_argument(result, renamed) for result in node["outputs"]]
        outputs = tuple(
            y and y.source for each in results for y in (each if isinstance(each, list) else [each])
        )
        if target in ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast"):
            given = [entry["arg"] for entry in node["inputs"]]
            at = next(index for index, arg in enumerate(given) if "as_graph" in arg)
            inner, inner_prefix = given[at]["as_graph"]["graph"], f"{len(graph.nodes)}/{prefix}"
            pairs = zip(inner["inputs"], given[at + 1 :], strict=True)
            passed = {_argument(x, _name).source: _argument(y, renamed).source for x, y in pairs}
            _inline(graph, inner, passed, inner_prefix, batch, depth + 1)
            op = "detach" if "grad" in target and not given[0]["as_bool"] else "alias"
            for result, output in zip(inner["outputs"], outputs, strict=True):
                source = _argument(result, _name).source
                arguments = {"x": Ref(passed.get(source, inner_prefix + source))}
                graph.nodes.append(AtenNode(op, "default", arguments, (output,), module))
        elif target.startswith("higher_order."):  # it is refused by its name
            graph.nodes.append(AtenNode(target, "", {}, outputs, module))
        else:
            op, _, overload = target[5:].partition(".") if target.startswith("aten.") else (target, "", "")
            named = {_name(entry["name"]): _argument(entry["arg"], renamed) for entry in node["inputs"]}
            arguments = {"x" if name in ("self", "input") else name: named[name] for name in named}
            graph.nodes.append(AtenNode(op, overload, arguments, outputs, module))


def _name(value: Any) -> str:
    if not (isinstance(value, str) and len(value) <= limits.MAX_NAME_LENGTH and value.isprintable()):
        raise malformed(value, "a short line of text", "a name")
    return value


def _argument(argument: Any, renamed: Any) -> Any:
    ((key, value),) = argument.items()
    if key in _UNREAD:
        return None
    if key == "as_int" and isinstance(value, float) and abs(value) >= 1e18:  # as `parse_json` gives these
        return 2**62 if value > 0 else -(2**62)  # the open end of a slice
    if key in _LITERALS:
        return typed(value, _LITERALS[key], "an argument")
    match key:
        case "as_float":
            return float(value)  # an infinity is the text "Infinity"
        case "as_tensor":
            return Ref(renamed(value["name"]))
        case "as_name":
            return Ref(renamed(value))
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return _argument(value, renamed)
    if key.endswith("s") and isinstance(value, list):
        return [_argument({key[:-1]: item}, renamed) for item in value]
    raise UnsupportedError(f"an op has an argument of the kind {key!r:.40}, which hesscli does not read")


def _module(graph: ExportedGraph, stack: str) -> LayerLabel:
    """Return the innermost module of a node, from "key,path,class;key,path,class", and record them all."""
    label = LayerLabel()
    for entry in stack.split(";"):
        if len(words := entry.split(",")) == 3 and not words[1].startswith("_empty"):
            label = LayerLabel(_name(words[1]), _name(words[2]).rpartition(".")[2])
            graph.module_kinds.setdefault(*label)
    return label


def _read_outputs(graph: ExportedGraph, module: Any) -> None:
    specs = module["signature"]["output_specs"]
    for spec in specs:
        if changed := spec.get("buffer_mutation", spec.get("parameter_mutation")):
            raise changes_state(_name(changed.get("buffer_name", changed.get("parameter_name"))))
    values = [spec["user_output"]["arg"] for spec in specs if "user_output" in spec]
    tree = parse_json(module["module_call_graph"][0]["signature"]["out_spec"], "the outputs' structure")[1]
    fresh = Namer(x.name for x in graph.inputs)
    for path, value in zip(_leaves(tree, module.get("treespec_namedtuple_fields", {})), values, strict=True):
        if "as_tensor" in value and graph.types[name := _name(value["as_tensor"]["name"])].kind == "f":
            words = path if path and isinstance(path[0], str) else ("output", *path)
            graph.outputs[fresh(_name("_".join(map(str, words))).replace("/", "_"))] = name
    # Beside their logits, the models of transformers return hidden states that no loss reads.
    logits = {name: value for name, value in graph.outputs.items() if name.endswith("logits")}
    if logits and str(tree["type"]).startswith("transformers."):
        graph.outputs = logits
    if not graph.inputs or not graph.outputs:
        raise InputError("the model needs a tensor as an input, and real numbers as an output")


def _leaves(tree: Any, named_tuples: Any) -> Iterator[tuple[str | int, ...]]:
    """Yield the keys or indices that lead to each leaf of torch's pytree."""
    if tree["type"] is None:
        yield ()
        return
    children, keys = tree["children_spec"], tree["context"]
    if isinstance(keys, str):
        is_json = keys.startswith("[")
        keys = (
            parse_json(keys, "an output's keys") if is_json else named_tuples.get(keys, {}).get("field_names")
        )
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass: those set, and the rest
        keys = keys[0]
    if not (isinstance(keys, list) and len(keys) == len(children)):
        keys = range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from ((key, *path) for path in _leaves(child, named_tuples))


def names_read(graph: ExportedGraph) -> set[str]:
    refs = find_all([node.arguments for node in graph.nodes], Ref)
    return {ref.source for ref in refs} | set(graph.outputs.values())


def changes_state(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"its `forward` changes {name!r}, so a row's result would depend on earlier batches; export"
        " `model.eval()`, and leave the module's tensors alone in `forward`"
    )
