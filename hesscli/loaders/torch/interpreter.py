"""Runs an exported graph on symbolic values, node by node, which adds its ops to a builder.

The graph keeps torch's in-place ops. Later nodes read such an op's result, so it acts as the plain op. But
it also changes every view of the same memory, without naming it. So this follows which values share memory.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.torch.arithmetic import cast, overwritten
from hesscli.loaders.torch.aten import BatchCount, rule_for
from hesscli.loaders.torch.exported import AtenNode, ExportedGraph, changes_state
from hesscli.loaders.torch.movement import entry_numbers
from hesscli.loaders.torch.values import Constant, TorchBuilder, Value, constant, varies_by_sample
from hesscli.network.records import Ref, map_all
from hesscli.network.tensor import ShapeError

Step = Callable[[Value], Value]


@dataclass(eq=False)
class _Memory:
    """What several views share."""

    # Its present contents, if no input went into making it, as with a mask or a `zeros` to fill. Else None.
    contents: Value | None
    state: str | None = None  # the name of the parameter or buffer that it is
    writes: int = 0
    last_write: str = ""


@dataclass(frozen=True, eq=False)
class _Binding:
    value: Any
    memory: _Memory
    steps: tuple[Step, ...] | None = ()  # that make it from the memory's contents; None if it may be a copy
    writes: int = 0  # that it has seen


class Interpreter:
    def __init__(self, builder: TorchBuilder, graph: ExportedGraph, given: Mapping[str, Value]) -> None:
        self.builder, self.graph = builder, graph
        state = {**graph.parameters, **graph.constants}
        self._bindings = {name: _Binding(x, _Memory(None, state.get(name))) for name, x in given.items()}

    @np.errstate(all="ignore")  # constants are computed as torch would, infinities included
    def run(self) -> dict[str, Value]:
        """Return the outputs by name."""
        for node in self.graph.nodes:
            self.builder.layer = node.module
            try:
                self._run(node)
            except InputError as error:
                raise type(error)(f"{node.place}: {error}") from None
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                reason = " ".join(str(error).split())[:120]
                raise ShapeError(f"{node.place}: its arguments do not suit it ({reason})") from None
        outputs = {name: self._read(Ref(value)) for name, value in self.graph.outputs.items()}
        if not all(isinstance(y, Value) for y in outputs.values()):
            raise InputError("an output is not a tensor that hesscli computes")
        return outputs

    def _run(self, node: AtenNode) -> None:
        rule, in_place = rule_for(node)
        arguments = map_all(node.arguments, Ref, self._read)
        types = [self.graph.types.get(name or "") for name in node.outputs]
        self.builder.dtype = types[0].dtype if types and types[0] else "float32"
        found = rule.call(self.builder, arguments)
        results = found if isinstance(found, list) else [found]
        if len(results) < len(node.outputs):
            raise ShapeError(f"it gives {len(results)} results, and the file records {len(node.outputs)}")
        source = node.arguments.get("x")
        for index, (name, result) in enumerate(zip(node.outputs, results, strict=False)):
            if name is None:
                continue
            result = self._as_recorded(name, result)
            if in_place and isinstance(source, Ref):
                self._bindings[name] = self._written(self._bindings[source.source], result, node, rule.view)
            elif rule.view and isinstance(source, Ref) and self._dtype(source.source) == self._dtype(name):
                base = self._bindings[source.source]
                step: Step = partial(_again, partial(rule.call, self.builder), arguments, index)
                steps = None if base.steps is None or rule.view == "maybe" else (*base.steps, step)
                self._bindings[name] = _Binding(result, base.memory, steps, base.memory.writes)
            else:
                contents = result if isinstance(result, Value) and not varies_by_sample(result) else None
                self._bindings[name] = _Binding(result, _Memory(contents))

    def _dtype(self, name: str) -> str | None:
        return self.graph.types[name].dtype if name in self.graph.types else None

    def _as_recorded(self, name: str, result: Any) -> Any:
        """Return the result as the kind of number that torch made, once it has the shape that torch found."""
        if not isinstance(result, Value):
            is_count = name in self.graph.batch_counts and isinstance(result, int | float)
            return BatchCount(result) if is_count else result
        recorded = self.graph.types[name]
        if recorded.dtype == "other":
            raise UnsupportedError("hesscli reads no complex, quantized or 8-bit real numbers")
        if len(result.shape) != len(recorded.shape) or any(
            size not in (None, found) for size, found in zip(recorded.shape, result.shape, strict=True)
        ):
            raise ShapeError(f"it gives shape {result.shape}, and the file records {recorded.shape}")
        return cast(result, recorded.kind)

    def _read(self, ref: Ref) -> Any:
        if (binding := self._bindings.get(ref.source)) is None:
            raise InputError(f"no earlier op or input gives {ref.source!r}")
        memory = binding.memory
        if binding.writes == memory.writes:
            return binding.value
        if memory.contents is None or binding.steps is None:
            raise UnsupportedError(
                f"it reads a tensor that {memory.last_write} has changed through a view; compute that out"
                " of place, with `torch.cat` or `torch.where`"
            )
        return _viewed(memory.contents, binding.steps)

    def _written(self, target: _Binding, result: Value, node: AtenNode, view: str | None) -> _Binding:
        """Return the binding of an in-place op's result, and record its effect on the memory."""
        memory = target.memory
        if view:  # as `unsqueeze_` and `detach_`, which change no entry
            return _Binding(result, memory, None, memory.writes)
        if memory.state is not None:
            raise changes_state(memory.state)
        if memory.contents is None or target.steps is None:
            memory.contents = None
        elif not target.steps:
            memory.contents = result
        else:
            entries = _viewed(constant(self.builder, entry_numbers(memory.contents)), target.steps)
            assert isinstance(entries, Constant)
            memory.contents = overwritten(memory.contents, entries.array, result)
        memory.writes, memory.last_write = memory.writes + 1, node.place
        return _Binding(result, memory, target.steps, memory.writes)


def _again(call: Callable[[Mapping[str, Any]], Any], arguments: Any, index: int, x: Value) -> Value:
    """Return the same view of another value."""
    found = call({**arguments, "x": x})
    return found[index] if isinstance(found, list) else found


def _viewed(x: Value, steps: tuple[Step, ...]) -> Value:
    for step in steps:
        x = step(x)
    return x
