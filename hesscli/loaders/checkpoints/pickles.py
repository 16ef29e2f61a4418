"""A pickle as plain data. Its opcodes are stepped through, and nothing that it names is imported or run."""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hesscli.loaders import limits

# `pickletools` decodes the argument of each of these to the value that it pushes.
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False, repr=False)
class Opaque:
    """A class or function that the pickle names, or an object that calling one would have made."""

    name: str  # such as "argparse.Namespace"
    arguments: tuple[Any, ...] | None = None  # None for the class or function itself
    state: Any = None  # most often the object's attributes
    entries: dict[Any, Any] = field(default_factory=dict)  # of a subclass of dict

    def __repr__(self) -> str:
        return f"<{self.name}>"


def decode_pickle(content: bytes, called: Callable[[Opaque], Any], persistent: Callable[[Any], Any]) -> Any:
    """Return numbers, text, bytes, lists, tuples, dicts and `Opaque`s, which may be shared or form cycles.

    `called` gives what stands for the result of a call, and `persistent` what stands for a persistent id.
    Damage raises a ValueError, a LookupError or a TypeError.
    """
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks beneath each open MARK
    memo: dict[Any, Any] = {}
    argument: Any
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        limits.check_count(count, limits.MAX_PICKLE_OPCODES, "opcodes in a pickle")
        operands: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            operands, stack = stack, outer.pop()
        match name := opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(operands))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(_popped(stack, int(name[-1])))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = _popped(stack, 1) if name == "APPEND" else operands
                if isinstance(stack[-1], list):
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = _popped(stack, 2) if name == "SETITEM" else operands
                entries = stack[-1].entries if isinstance(stack[-1], Opaque) else stack[-1]
                dict.update(entries, zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                stack.append(Opaque(argument[: limits.MAX_NAME_LENGTH].replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Opaque(".".join(part[: limits.MAX_NAME_LENGTH] for part in _popped(stack, 2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = _popped(stack, 3 if name == "NEWOBJ_EX" else 2)
                if not (isinstance(function, Opaque) and isinstance(arguments, tuple)):
                    raise ValueError("a call lacks its function or its arguments")
                stack.append(called(Opaque(function.name, arguments)))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Opaque):
                    stack[-1].state = state
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "POP_MARK" | "STOP":
                pass
            case _:
                raise ValueError(f"`torch.save` does not write the opcode {name}")
    return stack.pop()


def _popped(stack: list[Any], count: int) -> tuple[Any, ...]:
    return tuple([stack.pop() for _ in range(count)][::-1])


def _key(value: Any) -> Any:
    """Return a key that is quick to hash. Hashing a tuple recurses, without bound, through all it holds."""
    is_plain = isinstance(value, str | None) or (isinstance(value, int) and value.bit_length() < 61)
    return value if is_plain else Opaque("key", (value,))
