"""Each sample's own gradient of a weight matrix, as the sum over positions of z d^T, from a rewritten pass.

The matrices are those of the graph as it was read. The rewritten graph may have folded a kernel K and the
gain after it into one use, gamma (f K z + o) + beta, whose output has the cotangent d. That use gives both:

    K              inputs z                cotangent f gamma d
    gamma, beta    inputs (f K z + o, 1)   cotangent d

T counts the positions of all of a matrix's uses, such as the pixels of an image or the steps of a sequence.
"""

from collections.abc import Iterable, Iterator
from math import prod

import numpy as np

from hesscli.arrays import Array
from hesscli.engine.chunks import Chunk
from hesscli.engine.optimised.matrices import FoldedMatrix
from hesscli.engine.optimised.replay import FastShard
from hesscli.engine.passes import pull_back
from hesscli.network.ops.base import Copying
from hesscli.network.ops.convolution import Depthwise
from hesscli.network.ops.layouts import as_rows
from hesscli.network.ops.weights import Lookup, matrix_product
from hesscli.network.ops.windows import Windows

Cotangents = Iterable[tuple[int, Array]]  # nodes, each with S cotangents (S, *its shape, N)


class SampleGradients:
    """The inputs z and cotangents d of every trainable matrix, on one whole chunk of a fast shard."""

    def __init__(self, shard: FastShard, chunk: Chunk) -> None:
        self.graph, self.trace, self.rows = shard.direct.graph, chunk.trace, len(chunk)
        assert not self.graph.shared_steps, "the shard must not be `summed`"
        self.weight_count = shard.weights.size
        places = {matrix: index for index, matrix in enumerate(self.graph.matrices)}
        self.steps: dict[int, list[int]] = {}  # by matrix
        self._matrices: dict[int, list[int]] = {}  # by step
        for step in sorted(self.graph.use_steps):
            used = self.graph.matrices[self.graph.use(step).matrix]
            parts = (used.kernel, used.gain) if isinstance(used, FoldedMatrix) else (used,)
            self._matrices[step] = [places[part] for part in parts if part is not None]
            for matrix in self._matrices[step]:
                self.steps.setdefault(matrix, []).append(step)

    def is_table(self, matrix: int) -> bool:
        """Return whether the matrix is only ever an embedding."""
        return all(isinstance(self.graph.use(step), Lookup) for step in self.steps[matrix])

    def is_sequential(self, matrix: int) -> bool:
        """Return whether its positions are a sequence's steps, and not one place or a convolution's."""
        steps = self.steps[matrix]
        ranks = [len(self.graph.use(step).positions) for step in steps]
        return max(ranks) < 2 and sum(map(self._positions, steps)) > 1 and not any(map(self._windows, steps))

    def ids(self, matrix: int) -> Array:
        """Return the rows of a table that are read, (T, N)."""
        return _joined([self._ids(step) for step in self.steps[matrix]], 0)

    def inputs(self, matrix: int) -> Array:
        """Return z, (T, N, I, G), with the bias's ones."""
        return _joined([self._inputs(matrix, step) for step in self.steps[matrix]], 0)

    def cotangents(self, initial: Cotangents) -> Iterator[tuple[int, Array]]:
        """Yield each matrix that a backward pass reaches, with its d, (S, T, N, G, J)."""
        arrived: dict[int, dict[int, Array]] = {}
        for step, cotangent in pull_back(self.trace, initial, self.trace.graph.use_steps):
            for matrix in self._matrices.get(step, ()):
                arrived.setdefault(matrix, {})[step] = self._cotangent(matrix, step, cotangent)
                if len(arrived[matrix]) == len(self.steps[matrix]):
                    yield matrix, self._of_every_use(matrix, arrived.pop(matrix))
        for matrix, by_step in arrived.items():
            yield matrix, self._of_every_use(matrix, by_step)

    def jacobians(self, initial: Cotangents) -> Array:
        """Return J^T cotangent for each sample apart, (N, S, W)."""
        initial = list(initial)
        jacobians = np.zeros((self.rows, len(initial[0][1]), self.weight_count))
        for matrix, d in self.cotangents(initial):
            weights = self.graph.matrices[matrix]
            if self.is_table(matrix):
                assert weights.positions is not None
                gradients = np.zeros((self.rows, len(d), *weights.positions.shape))
                at = (np.arange(self.rows), slice(None), self.ids(matrix))
                np.add.at(gradients, at, np.moveaxis(d, 0, 2))  # type: ignore[arg-type]
            else:
                gradients = summed_over_positions(self.inputs(matrix), d).swapaxes(2, 3)
            weights.add_into(jacobians, gradients)
        return jacobians

    def _inputs(self, matrix: int, step: int) -> Array:
        use, values = self.graph.use(step), self._values(step)
        used, rank = self.graph.matrices[use.matrix], len(use.positions)
        shape = (self._positions(step), self.rows, -1, use.groups)
        if isinstance(use, Lookup):
            return (self._ids(step)[..., None] == np.arange(use.rows)).astype(np.float64)[..., None]
        affine = self.graph.affine(step)
        has_bias = used.has_bias if isinstance(used, FoldedMatrix) else affine.has_bias
        if isinstance(used, FoldedMatrix) and (gain := self.graph.matrices[matrix]) is used.gain:
            assert gain.positions is not None
            parts = [as_rows(use.apply(used.scaled, values), rank).reshape(*shape[:2], 1, -1)]
            has_bias = len(gain.positions) == 2
        elif isinstance(use, Depthwise):
            windows = Windows(use.sliding, channels_last=True).apply(values[0])  # (C, taps, *positions, N)
            parts = [np.moveaxis(windows, (0, 1), (-1, -2)).reshape(shape)]
        else:
            parts = [as_rows(z, rank).reshape(shape) for z in values]
        return _joined([*parts, np.ones_like(parts[0][:, :, :1])] if has_bias else parts, 2)

    def _cotangent(self, matrix: int, step: int, cotangent: Array) -> Array:
        use = self.graph.use(step)
        used, shape = self.graph.matrices[use.matrix], (len(cotangent), self._positions(step), self.rows)
        d = as_rows(cotangent, len(use.positions)).reshape(*shape, use.groups, use.units)
        if not isinstance(used, FoldedMatrix):
            return d
        if self.graph.matrices[matrix] is used.gain:
            return d.reshape(*shape, -1, 1)
        factor = used.factor * used.gamma
        return d if (factor == 1).all() else d * factor

    def _of_every_use(self, matrix: int, by_step: dict[int, Array]) -> Array:
        count, _, *shape = next(iter(by_step.values())).shape
        return _joined(
            [
                by_step[step] if step in by_step else np.zeros((count, self._positions(step), *shape))
                for step in self.steps[matrix]
            ],
            1,
        )

    def _values(self, step: int) -> list[Array]:
        """Return what a step of the direct graph reads. Winograd's form has no patches, so those are made."""
        nodes, fast = self.graph.nodes, self.trace.graph.nodes
        return [
            op.apply(*self._values(source))
            if isinstance(op := nodes[source].op, Copying) and nodes[source] is not fast[source]
            else self.trace.value(source)
            for source in nodes[step].inputs
        ]

    def _windows(self, step: int) -> bool:
        """Return whether a use reads patches, which are rearranged windows."""
        nodes = self.graph.nodes
        beneath = (nodes[node].op for source in nodes[step].inputs for node in nodes[source].inputs)
        return isinstance(nodes[step].op, Depthwise) or any(isinstance(op, Windows) for op in beneath)

    def _ids(self, step: int) -> Array:
        return self._values(step)[0].reshape(-1, self.rows).astype(np.intp)

    def _positions(self, step: int) -> int:
        return prod(self.graph.use(step).positions)


def summed_over_positions(z: Array, d: Array) -> Array:
    """Return the gradients (N, S, G, I, J), for z of (T, N, I, G) and d of (S, T, N, G, J)."""
    groups, units = d.shape[3:]
    if groups > 1 and units == 1:  # the channels are the longest contiguous run
        return np.einsum("tnig,stng->snig", z, d[..., 0]).transpose(1, 0, 3, 2)[..., None]
    by_sample = z.transpose(1, 3, 2, 0)[:, None]
    return matrix_product(by_sample if groups == 1 else by_sample.copy(), d.transpose(2, 0, 3, 1, 4))


def _joined(parts: list[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
