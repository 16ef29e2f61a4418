"""Means and variances carried from known inputs through a stack of layers, and the gradient carried back.

A layer's units are taken as independent. Values are (channels, rows), and squares are elementwise.
"""

from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, short_repr
from hesscli.ensemble.rules import Reverse, Rule
from hesscli.network.graph import Graph
from hesscli.network.ops.base import Elementwise, Op, OpState
from hesscli.network.ops.linear import Scale
from hesscli.network.ops.weights import Affine


@short_repr
class Gaussians(NamedTuple):
    """Independent Gaussians, or the derivatives of the cost with respect to their means and variances."""

    mean: Array
    variance: Array

    def take(self, index: Array | slice | tuple[slice, ...]) -> "Gaussians":
        return Gaussians(self.mean[index], self.variance[index])


class Propagation:
    """One forward pass over some rows, which `gradient` can then run backwards."""

    def __init__(self, stack: Graph, rule: Rule, weights: Gaussians, inputs: Array) -> None:
        self.stack, self.rule, self.weights = stack, rule, weights
        first, *others = map(stack.op, stack.steps)
        assert isinstance(first, Affine)
        mean, variance, reverse = self._affine(first, inputs, None)
        self._reverses = [reverse]
        for op in others:
            mean, variance, reverse = self._through(op, mean, variance)
            self._reverses.append(reverse)
        self.output = Gaussians(mean, variance)

    def gradient(self, to_mean: Array, to_variance: Array) -> Gaussians:
        """Return the derivatives at the weights, (W,), given those at the output."""
        self._to_weights = Gaussians(*np.zeros((2, len(self.weights.mean))))
        for reverse in reversed(self._reverses):
            to_mean, to_variance = reverse(to_mean, to_variance)
        return self._to_weights

    def _through(self, op: Op, mean: Array, variance: Array) -> tuple[Array, Array, Reverse]:
        if isinstance(op, Affine):
            return self._affine(op, mean, variance)
        if isinstance(op, Elementwise):
            return self.rule(op, mean, variance)
        assert isinstance(op, Scale)

        def reverse(to_mean: Array, to_variance: Array) -> tuple[Array, Array]:
            return op.apply(to_mean), op.apply(op.apply(to_variance))

        return op.forward(OpState([mean])), op.apply(op.apply(variance)), reverse

    def _affine(self, op: Affine, z: Array, z_variance: Array | None) -> tuple[Array, Array, Reverse]:
        """Return the moments of y = W z and their reverse pass, where a bias is a weight whose z is 1.

        m(y) = m(W) m(z),   v(y) = m(W)^2 v(z) + v(W) [m(z)^2 + v(z)].   The known inputs have no v(z).
        """
        matrix = self.stack.matrices[op.matrix]
        trained = matrix.positions is not None
        mean = matrix.values(self.weights.mean)
        variance = matrix.values(self.weights.variance) if trained else np.zeros(mean.shape)
        second_moment = z * z if z_variance is None else z * z + z_variance
        y_variance = op.apply(variance, [second_moment])
        if z_variance is not None:
            y_variance += op.tangent(OpState((), matrix=mean * mean), [z_variance])

        def reverse(to_y: Array, to_variance: Array) -> tuple[Array, Array]:
            if trained:
                to_mean = op.weight_gradient([z], to_y)
                if z_variance is not None:
                    to_mean += 2 * mean * op.weight_gradient([z_variance], to_variance, with_bias=False)
                matrix.add_into(self._to_weights.mean, to_mean)
                matrix.add_into(self._to_weights.variance, op.weight_gradient([second_moment], to_variance))
            if z_variance is None:
                return to_y, to_variance  # nothing lies before the inputs
            to_second_moment = op.apply_transpose(variance, to_variance, 0)
            return (
                op.apply_transpose(mean, to_y, 0) + 2 * z * to_second_moment,
                op.apply_transpose(mean * mean, to_variance, 0) + to_second_moment,
            )

        return op.apply(mean, [z]), y_variance, reverse
