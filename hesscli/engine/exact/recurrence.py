"""Finds a recurrence: a chain of stages, one for each use of a matrix, joined by a small state."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from hesscli.engine.chunks import Shard
from hesscli.network.graph import Graph

_MAX_EXITS_PER_STAGE = 24  # each costs W^2 operations, and all the stages' other work about 14 W^2


@dataclass(frozen=True)
class Stage:
    steps: tuple[int, ...]  # a use, and what depends on the matrix from there to the next use
    state: tuple[int, ...]  # the earlier stages' nodes that this or a later stage reads
    carried: tuple[int, ...]  # the next stage's state
    exits: tuple[int, ...]  # this stage's nodes that the rest of the graph, or the loss, reads

    @property
    def use(self) -> int:
        return self.steps[0]

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.carried + self.exits))


def find_stages(shard: Shard, matrix: int, others: frozenset[int]) -> list[Stage] | None:
    """The stages of a matrix, or None if they would not pay, or if one of the `others` uses feeds them."""
    graph = shard.graph
    uses = graph.uses[matrix]
    if not all(graph.is_dense(step) for step in uses):
        return None
    reached = graph.downstream(frozenset(uses))
    scored = {term.node for term in shard.terms}
    beyond = graph.downstream(others)
    inside = sorted(step for step in reached if step <= uses[-1])
    if not beyond.isdisjoint(inside):
        return None
    inside += _tail(graph, uses, reached, beyond, scored)

    members = set(inside)
    steps: list[list[int]] = [[] for _ in uses]
    states: list[list[int]] = [[] for _ in uses]
    exits: list[list[int]] = [[] for _ in uses]
    for node in inside:
        stage = bisect_right(uses, node) - 1
        steps[stage].append(node)
        readers = [reader for reader in graph.readers[node] if reader in reached]
        if node in scored or not members.issuperset(readers):
            exits[stage].append(node)
        last_read = max(members.intersection(readers), default=node)
        for later in range(stage + 1, bisect_right(uses, last_read)):
            states[later].append(node)

    use = graph.use(uses[0])
    widest_state = max(sum(map(graph.size, state)) for state in states)
    leaving_values = sum(graph.size(node) for nodes in exits for node in nodes)
    if use.rows < 4 or widest_state > 2 * use.units or leaving_values > _MAX_EXITS_PER_STAGE * len(uses):
        return None
    return [
        Stage(tuple(own), tuple(state), tuple(carried), tuple(leaving))
        for own, (state, carried), leaving in zip(steps, pairwise([*states, []]), exits, strict=True)
    ]


def _tail(
    graph: Graph, uses: list[int], reached: frozenset[int], beyond: frozenset[int], scored: set[int]
) -> list[int]:
    """The steps after the last use that belong to its stage: as far as the narrowest cut."""
    tail: list[int] = []
    best, growth, least = 0, 0, 0
    for step in sorted(step for step in reached if step > uses[-1]):
        sources = {source for source in graph.nodes[step].inputs if source in reached}
        if step in beyond or min(sources) < uses[-2]:
            break
        tail.append(step)
        finished = (source for source in sources - scored if graph.readers[source][-1] == step)
        growth += graph.size(step) - sum(map(graph.size, finished))
        if growth < least:
            best, least = len(tail), growth
    return tail[:best]
