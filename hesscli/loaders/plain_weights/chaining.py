"""The orders and layouts in which layers fit one after another. More than one means that we must ask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from hesscli.arrays import Array
from hesscli.loaders.plain_weights.pairing import Pair

KernelLayout = Literal["in-out", "out-in"]
LAYOUTS: tuple[KernelLayout, ...] = ("in-out", "out-in")
_MAX_STEPS = 20_000


@dataclass(frozen=True)
class Chain:
    pairs: tuple[Pair, ...]
    layout: KernelLayout


def runs_by_number(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Names that differ only in their numbers, such as fc2 and fc10, follow the order of those numbers."""
    runs: dict[tuple[str, ...], list[Pair]] = {}
    for pair in sorted(pairs, key=lambda pair: [part for part in pair.key if isinstance(part, int)]):
        runs.setdefault(tuple(part for part in pair.key if isinstance(part, str)), []).append(pair)
    return list(runs.values())


def chains(
    runs: Sequence[Sequence[Pair]], arrays: Mapping[str, Array], layout: KernelLayout
) -> list[Chain] | None:
    """Up to two ways to interleave the runs so that shapes chain; None if there are too many to try."""
    pairs = [pair for run in runs for pair in run]
    sizes = {pair: fan(arrays[pair.kernel], layout) for pair in pairs}
    if any(pair.bias is not None and arrays[pair.bias].size != sizes[pair][1] for pair in pairs):
        return []
    found: list[Chain] = []
    waiting: list[tuple[tuple[Pair, ...], tuple[int, ...]]] = [((), (0,) * len(runs))]
    steps = 0
    while waiting and len(found) < 2:
        chain, taken = waiting.pop()
        if len(chain) == len(pairs):
            found.append(Chain(chain, layout))
        if (steps := steps + len(runs)) > _MAX_STEPS:
            return None
        for index, (run, count) in enumerate(zip(runs, taken, strict=True)):
            if count < len(run) and (not chain or sizes[chain[-1]][1] == sizes[run[count]][0]):
                waiting.append(((*chain, run[count]), (*taken[:index], count + 1, *taken[index + 1 :])))
    return found


def fan(kernel: Array, layout: KernelLayout) -> tuple[int, int]:
    """Its numbers of inputs and outputs."""
    rows, columns = kernel.shape
    return (rows, columns) if layout == "in-out" else (columns, rows)
