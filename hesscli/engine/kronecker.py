"""Kronecker-factored curvature (KFAC; Martens and Grosse 2015, Grosse and Martens 2016).

With the loss's curvature M = L L^T, each column of L is carried back to a weight matrix's uses, giving d.
With inputs z, sample weights u, and the positions t of all the uses ("expand" in Eschenhagen et al. 2023):

    A = sum_nt u z z^T / sum_nt u        B = sum_nt sum_columns d d^T        its block of G ~ A (x) B

| Weights                               | Block                                                              |
|---------------------------------------|--------------------------------------------------------------------|
| Grouped convolution                   | One for each group                                                 |
| Depthwise convolution, normalisation  | G's own block of each channel, as A, with B = 1                    |
| Recurrent, attention                  | Steps whose d is all zero, such as padding, are left out of A      |
| Embedding                             | A is diagonal: each token's share of the trace of B                |
| Some rows frozen, such as the bias    | The other rows of A                                                |
| Tied, or frozen in another pattern    | The diagonal alone, summed over the matrices that hold the weight  |
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from hesscli import threads
from hesscli.arrays import Array, Indices, tiles
from hesscli.engine import cost
from hesscli.engine.chunks import Chunk, Shard
from hesscli.engine.jacobian import loss_values, root_cotangents
from hesscli.engine.objective import Objective, require_finite
from hesscli.engine.optimised.replay import FastShard, fast_shard
from hesscli.engine.sample_gradients import SampleGradients, summed_over_positions
from hesscli.engine.terms import row_weights
from hesscli.network.graph import Graph
from hesscli.network.ops.weights import Lookup
from hesscli.text import counted

MAX_SIDE = 2048  # of a whole factor: its eigenvectors take a second or two, and 34 MB

# A backward pass for each value that the loss reads, up to this many or this cost: a hundred passes take
# less than a default search for eigenvalues. Past both, so many random combinations stand in for them.
_MAX_PASSES, _MAX_PASS_FLOPS, _DRAWS = 128, 1e11, 32


class BlockDiagonal(NamedTuple):
    """A matrix (n, n) for each of G groups."""

    parts: tuple[Array, ...]  # (G, b, b) each, along the diagonal
    entries: Array | None = None  # (G, n): the diagonal of one that has no parts; None for the identity

    @property
    def diagonal(self) -> Array:
        """(G, n)"""
        if self.entries is not None:
            return self.entries
        return np.concatenate([np.diagonal(part, axis1=1, axis2=2) for part in self.parts], axis=1)

    def times(self, x: Array) -> Array:
        """Return x F, for x of (..., G, m, n)."""
        if not self.parts:
            return x if self.entries is None else x * self.entries[:, None]
        pieces = np.split(x, self._stops, axis=-1)
        products = [_product(piece, part) for piece, part in zip(pieces, self.parts, strict=True)]
        return products[0] if len(products) == 1 else np.concatenate(products, axis=-1)

    def among(self, chosen: Array) -> "BlockDiagonal":
        """Return the rows and columns where a mask (n,) is set."""
        if not self.parts:
            return BlockDiagonal((), self.diagonal[:, chosen])
        masks = zip(self.parts, np.split(chosen, self._stops), strict=True)
        return BlockDiagonal(tuple(part[:, mask][:, :, mask] for part, mask in masks if mask.any()))

    @property
    def _stops(self) -> Indices:
        return np.cumsum([part.shape[-1] for part in self.parts[:-1]], dtype=np.intp)


class KroneckerBlock(NamedTuple):
    positions: Indices  # (G, I, J), in the flat weights
    inputs: BlockDiagonal  # A
    outputs: BlockDiagonal  # B

    @property
    def diagonal(self) -> Array:
        """(G, I, J)"""
        return self.inputs.diagonal[:, :, None] * self.outputs.diagonal[:, None]

    def times(self, x: Array) -> Array:
        """Return A^T X B, for X of (..., G, I, J)."""
        return self.outputs.times(self.inputs.times(x.mT).mT)


@dataclass(frozen=True, eq=False)
class KroneckerFactors:
    blocks: tuple[KroneckerBlock, ...]  # no two share a weight
    rest: Array  # (W,): the diagonal of the weights in no block, and zero elsewhere
    notes: tuple[str, ...]  # sentences on where it is rougher than the plain Kronecker product

    def matmat(self, directions: Array) -> Array:
        """Return the products with directions (..., W)."""
        products = directions * self.rest
        for block in self.blocks:
            products[..., block.positions] = block.times(directions[..., block.positions])
        return products

    def diagonal(self) -> Array:
        diagonal = self.rest.copy()
        for block in self.blocks:
            diagonal[block.positions] = block.diagonal
        return diagonal


class FactorSizes(NamedTuple):
    """What the factors take, known before they are formed. Costs are in the units of `engine.cost`."""

    values: int  # in all the factors
    forming: float
    eigenvectors: float
    product: float


def kronecker_factors(objective: Objective) -> KroneckerFactors:
    """Return the factors of the Gauss-Newton matrix, without the weight penalty or any negative part of M."""
    graph, draws = objective.shard.graph, _draws(objective)
    sums = objective.total(_sums, draws)
    blocks, rest, alone = [], np.zeros(objective.size), np.zeros(objective.size, bool)
    readers = np.bincount(np.concatenate([[-1], *map(np.ravel, graph.positions.values())]) + 1)
    for matrix, positions in graph.positions.items():
        block = _block(positions.swapaxes(0, 1), sums, matrix)
        if matrix in graph.tied:
            own_rows = ((positions >= 0) & (readers[positions + 1] == 1)).all(axis=(1, 2))
            graph.matrices[matrix].add_into(rest, block.diagonal.swapaxes(0, 1) * ~own_rows[:, None, None])
            alone[(others := positions[~own_rows])[others >= 0]] = True
            block = KroneckerBlock(block.positions[:, own_rows], block.inputs.among(own_rows), block.outputs)
        if block.positions.size:
            blocks.append(block)
    notes = []
    if draws:
        values = loss_values(objective.shard)
        notes.append(
            f"The Kronecker factors are estimates, from {draws} random combinations of {values:,} outputs."
        )
    if any(len(factor.parts) > 1 for block in blocks for factor in block[1:]):
        notes.append(f"Kronecker factors wider than {MAX_SIDE:,} are approximated as block-diagonal.")
    if alone.any():
        weights = counted(int(alone.sum()), "tied or partly frozen weight")
        notes.append(f"For {weights}, the Kronecker approximation is only diagonal.")
    factors = KroneckerFactors(tuple(blocks), rest, tuple(notes))
    require_finite(factors.diagonal(), "curvature")
    return factors


def factor_sizes(objective: Objective) -> FactorSizes:
    graph, rows = objective.shard.graph, len(objective.data)
    passes = _draws(objective) or loss_values(objective.shard)
    values, forming, cubes, product = 0, rows * (passes + 1) * cost.backward_cost(objective), 0, 0
    for matrix, steps in graph.uses.items():
        use, positions = graph.use(steps[0]), sum(prod(graph.use(step).positions) for step in steps)
        left, right = factor_widths(graph, matrix)
        values += use.groups * (use.rows * left + use.units * right)
        forming += rows * positions * use.groups * (use.rows * left + passes * use.units * right)
        cubes += use.groups * (use.rows * left**2 + use.units * right**2)
        product += use.groups * use.rows * use.units * (2 * (left + right) + 4 * cost.PER_ENTRY_READ)
    return FactorSizes(
        values, forming, cost.PER_EIGENVECTOR_CUBE * cubes, product + cost.PER_ENTRY_READ * values
    )


def factor_widths(graph: Graph, matrix: int) -> tuple[int, int]:
    """Return the width of the blocks of a matrix's A and of its B."""
    use = graph.use(graph.uses[matrix][0])
    return 1 if isinstance(use, Lookup) else _width(use.rows), _width(use.units)


def _width(side: int) -> int:
    """Return the width of blocks whose eigenvectors together cost what one whole factor's may."""
    return min(side, isqrt(MAX_SIDE**3 // side))


def _draws(objective: Objective) -> int | None:
    passes = loss_values(objective.shard)
    flops = passes * len(objective.data) * cost.backward_cost(objective)
    return None if passes <= _MAX_PASSES or flops <= _MAX_PASS_FLOPS else _DRAWS


Sums = dict[tuple[int, str], tuple[Array, ...]]  # by matrix, and by what is summed


def _block(positions: Indices, sums: Sums, matrix: int) -> KroneckerBlock:
    groups, rows, units = positions.shape
    if (matrix, "channels") in sums:
        inputs = BlockDiagonal(sums[matrix, "channels"])
        return KroneckerBlock(positions, inputs, BlockDiagonal((), np.ones((groups, 1))))
    if (matrix, "outputs") not in sums:  # no curvature reaches it
        return KroneckerBlock(positions, *(BlockDiagonal((), np.zeros((groups, n))) for n in (rows, units)))
    if (matrix, "tokens") in sums:
        (by_token,) = sums[matrix, "tokens"]
        inputs = BlockDiagonal((), by_token[None] / (by_token.sum() or 1.0))
    else:
        count, *parts = sums[matrix, "inputs"]
        inputs = BlockDiagonal(tuple(np.divide(part, count[0] or 1.0, out=part) for part in parts))
    return KroneckerBlock(positions, inputs, BlockDiagonal(sums[matrix, "outputs"]))


def _sums(shard: Shard, draws: int | None) -> Sums:
    fast = fast_shard(shard)

    def of_rows(rows: slice) -> Sums:
        return threads.sums_by_key(_terms(fast, fast.whole_chunk(rows), draws))

    return fast.sum_rows(of_rows, "Kronecker factors")


def _terms(
    shard: FastShard, chunk: Chunk, draws: int | None
) -> Iterator[tuple[tuple[int, str], tuple[Array, ...]]]:
    samples, weights = SampleGradients(shard, chunk), row_weights(chunk)
    kept_inputs = cache(samples.inputs)
    reached: dict[int, Array | None] = {}  # by matrix; for a sequence, the sum of d^2 at each of (T, N)
    at_once = chunk.compute.workspace_values // (len(chunk) * chunk.trace.graph.values_per_sample)
    for initial in root_cotangents(chunk, at_once, draws):
        for matrix, d in samples.cotangents(initial):
            groups, units = d.shape[3:]
            if groups > 1 and units == 1:
                gradients = summed_over_positions(kept_inputs(matrix), d)[..., 0]
                yield (matrix, "channels"), _grams(gradients.reshape(-1, *gradients.shape[2:]))
                continue
            yield (matrix, "outputs"), _grams(d.reshape(-1, groups, units))
            if samples.is_table(matrix) or samples.is_sequential(matrix):
                reached[matrix] = threads.accumulate(reached.get(matrix), np.einsum("stngj,stngj->tn", d, d))
            else:
                reached[matrix] = None
    for matrix, squares in reached.items():
        if squares is not None and samples.is_table(matrix):
            tokens = samples.graph.use(samples.steps[matrix][0]).rows
            yield (matrix, "tokens"), (np.bincount(samples.ids(matrix).ravel(), squares.ravel(), tokens),)
            continue
        z = samples.inputs(matrix)
        counts = np.ones(z.shape[:2]) if squares is None else 1.0 * (squares > 0)
        counts *= 1 if weights is None else weights
        z = z if (counts == 1).all() else z * np.sqrt(counts)[..., None, None]
        yield (matrix, "inputs"), (np.array([counts.sum()]), *_grams(z.reshape(-1, *z.shape[2:]).mT))


def _grams(x: Array) -> tuple[Array, ...]:
    """Return the blocks (G, b, b) on the diagonal of each group's x^T x, for x of (m, G, n)."""
    by_group = x.swapaxes(0, 1) if x.shape[1] == 1 else np.ascontiguousarray(x.swapaxes(0, 1))
    columns = (by_group[..., some] for some in tiles(0, x.shape[2], _width(x.shape[2])))
    return tuple(part.mT @ part for part in columns)


def _product(x: Array, part: Array) -> Array:
    """Return x @ part for (..., G, m, b) and (G, b, b). With one group it is one call to BLAS."""
    if len(part) > 1:
        return x @ part
    return (x.reshape(-1, x.shape[-1]) @ part[0]).reshape(x.shape)
