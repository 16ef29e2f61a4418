"""The ensemble that learning starts from: which unknowns share a prior, and where the priors begin."""

from collections.abc import Iterator

import numpy as np

from hesscli.arrays import Array
from hesscli.ensemble.cost import Group, Observations
from hesscli.ensemble.priors import fixed_prior, scale_prior, vector_prior
from hesscli.network.graph import Graph
from hesscli.network.ops.weights import Affine


def affine_steps(stack: Graph) -> Iterator[tuple[int, Affine]]:
    for step in stack.steps:
        if isinstance(op := stack.op(step), Affine):
            yield step, op


def weight_groups(observations: Observations, weights: Array) -> list[Group]:
    """The hierarchical prior, with each spread starting at the size of the weights that it governs.

    The weights leaving a hidden unit have a log-std of their own, so that the unit can switch off. The
    first kernel has one in all, or is N(0, 1) where it reads sources, whose own spread is learned instead.
    """
    stack, groups = observations.stack, []
    unit = max(1.0, float(np.abs(weights).max()), float(np.abs(observations.targets).max()))
    for step, op in affine_steps(stack):
        positions = stack.matrices[op.matrix].positions
        if positions is None:
            continue
        rows = positions.reshape(op.rows, -1)
        # A normalisation's scales are a vector like its offsets.
        kernel, vectors = np.split(rows, [0 if op.groups > 1 else op.rows - op.has_bias])
        groups += [Group(vector[None], vector_prior(weights[vector], unit)) for vector in vectors]
        if not kernel.size:
            continue
        spread = root_mean_square(weights[kernel]) or 1.0
        if step != stack.steps[0]:
            groups.append(Group(kernel, scale_prior(np.full(len(kernel), spread))))
        else:
            prior = fixed_prior(1.0) if observations.inputs is None else scale_prior(spread)
            groups.append(Group(kernel.reshape(1, -1), prior))
    unused = np.ones(len(weights), bool)
    for group in groups:
        unused[group.positions] = False
    return [*groups, Group(np.flatnonzero(unused)[None], fixed_prior(1.0))] if unused.any() else groups


def root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
