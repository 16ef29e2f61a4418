"""Runs an exported graph on symbolic values, node by node, which adds its ops to a builder.

The graph keeps torch's in-place ops. Later nodes read such an op's result, so it acts as the plain op. But
it also changes every view of the same memory, without naming it. So this follows which values share memory.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hesscli.errors import InputError, UnsupportedError
from hesscli.loaders.torch.arithmetic import cast, overwritten
from hesscli.loaders.torch.aten import BatchCount, rule_for
from hesscli.loaders.torch.detached import without_harmless_detaches
from hesscli.loaders.torch.exported import AtenNode, ExportedGraph, changes_state
from hesscli.loaders.torch.movement import entry_numbers
from hesscli.loaders.torch.values import Constant, TorchBuilder, Value, constant
from hesscli.network.records import Ref, map_all
from hesscli.network.tensor import ShapeError

Step = Callable[[Value], Value]
Steps = tuple[Step, ...]


@dataclass(eq=False)
class _Storage:
    """What tensors that may be views of one another share."""

    state: str | None = None  # the name of the parameter or buffer that it is
    writes: int = 0
    last_write: str = ""


@dataclass(eq=False)
class _Base:
    """A tensor that others are certainly views of."""

    contents: Value
    storage: _Storage = field(default_factory=_Storage)
    writes: int = 0  # of the storage's that it has seen. After any other, its contents are not known.
    pending: list[tuple[Steps, Value]] = field(default_factory=list)  # its views that have been written

    def current(self) -> Value:
        """Return the contents after those writes, which add ops only once they are read."""
        for steps, new in self.pending:
            entries = _viewed(constant(new.builder, entry_numbers(self.contents)), steps)
            assert isinstance(entries, Constant)
            self.contents = overwritten(self.contents, entries.array, new)
        self.pending.clear()
        return self.contents


@dataclass(frozen=True, eq=False)
class _Binding:
    value: Any
    base: _Base
    steps: Steps = ()  # that make it from the base's contents
    writes: int = 0  # of the storage's that it has seen

    @classmethod
    def of(cls, value: Any, storage: _Storage) -> "_Binding":
        return cls(value, _Base(value, storage, storage.writes), (), storage.writes)


class Interpreter:
    def __init__(self, builder: TorchBuilder, graph: ExportedGraph, given: Mapping[str, Value]) -> None:
        self.builder, self.graph = builder, graph
        state = {**graph.parameters, **graph.constants}
        self._bindings = {name: _Binding.of(x, _Storage(state.get(name))) for name, x in given.items()}

    @np.errstate(all="ignore")  # constants are computed as torch would, infinities included
    def run(self) -> dict[str, Value]:
        """Return the outputs by name."""
        for node in without_harmless_detaches(self.graph):
            self.builder.layer = node.module
            with _errors_in(node.place):
                self._run(node)
        with _errors_in("an output"):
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
        source = x.source if isinstance(x := node.arguments.get("x"), Ref) else ""
        for index, (name, result) in enumerate(zip(node.outputs, results, strict=False)):
            if name is None:
                continue
            result = self._as_recorded(name, result)
            old = self._bindings[source] if source else None
            if old and in_place and not rule.view:  # `unsqueeze_` and `detach_` change no entry
                self._bindings[name] = _written(old, result, node)
            elif not (old and rule.view and self._dtype(source) == self._dtype(name)):
                self._bindings[name] = _Binding.of(result, _Storage())
            elif rule.view == "maybe":
                self._bindings[name] = _Binding.of(result, old.base.storage)
            else:
                step: Step = partial(_again, partial(rule.call, self.builder), arguments, index)
                self._bindings[name] = _Binding(result, old.base, (*old.steps, step), old.base.writes)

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
        base, storage = binding.base, binding.base.storage
        if binding.writes == storage.writes:
            return binding.value
        if base.writes != storage.writes:
            raise UnsupportedError(
                f"it reads a tensor that {storage.last_write} may have changed through a view; compute that"
                " out of place, or on a `.clone()`"
            )
        return self._as_recorded(ref.source, _viewed(base.current(), binding.steps))


@contextmanager
def _errors_in(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        reason = " ".join(str(error).split())[:120]
        raise ShapeError(f"{place}: its arguments do not suit it ({reason})") from None


def _written(target: _Binding, result: Value, node: AtenNode) -> _Binding:
    """Return the binding of an in-place op's result, and record its effect on the storage."""
    base, storage = target.base, target.base.storage
    if storage.state is not None:
        raise changes_state(storage.state)
    if target.steps:
        base.pending.append((target.steps, result))
    else:
        base.contents, base.pending = result, []
    base.writes = storage.writes = storage.writes + 1
    storage.last_write = node.place
    return _Binding(result, base, target.steps, storage.writes)


def _again(call: Callable[[Mapping[str, Any]], Any], arguments: Any, index: int, x: Value) -> Value:
    """Return the same view of another value."""
    found = call({**arguments, "x": x})
    return found[index] if isinstance(found, list) else found


def _viewed(x: Value, steps: Steps) -> Value:
    for step in steps:
        x = step(x)
    return x
