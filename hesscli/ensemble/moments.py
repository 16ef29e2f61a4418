"""Means and variances carried through a stack of layers, and the cost's gradient carried back.

Each value has a mean m, a variance u due to the weights alone, and a Jacobian J with respect to the
sources s. Its whole variance is v = u + J^2 v(s): J lets the paths from one source cancel or reinforce.
Squares are elementwise. Values are (channels, rows) and J is (sources, channels, rows).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hesscli.arrays import Array, short_repr
from hesscli.ensemble.rules import Rule, ratio
from hesscli.network.graph import Graph
from hesscli.network.ops.base import Elementwise, OpState
from hesscli.network.ops.linear import Scale
from hesscli.network.ops.weights import Affine


@short_repr
class Gaussians(NamedTuple):
    """Independent Gaussians, or the derivatives of the cost with respect to their means and variances."""

    mean: Array
    variance: Array

    def take(self, index: Array | slice | tuple[slice, ...]) -> "Gaussians":
        return Gaussians(self.mean[index], self.variance[index])


class Moments(NamedTuple):
    """m, u and J of a value, or the cost's derivatives with respect to them. None stands for zero."""

    mean: Array
    own: Array | None = None
    jacobian: Array | None = None


Reverse = Callable[[Moments], Moments]


class Propagation:
    """One forward pass over some rows, which `gradient` can then run backwards.

    The inputs are known if they have no variance. Otherwise they are the sources.
    """

    def __init__(
        self, stack: Graph, rule: Rule, weights: Gaussians, inputs: Array, input_variance: Array | None = None
    ) -> None:
        self.stack, self.rule, self.weights = stack, rule, weights
        self.source_variance = None if input_variance is None else input_variance[:, None]
        value = Moments(inputs)
        if input_variance is not None:
            identity = np.eye(len(inputs))[..., None]
            value = Moments(inputs, None, np.broadcast_to(identity, (len(inputs), *inputs.shape)))
        self._reverses: list[Reverse] = []
        for step in stack.steps:
            value, reverse = self._through(step, value)
            self._reverses.append(reverse)
        self._last = value
        self.output = Gaussians(value.mean, self._variance(value))

    def gradient(self, to_output: Gaussians) -> tuple[Gaussians, Gaussians]:
        """Return the derivatives at the weights, (W,), and at the sources, given those at the output."""
        self._to_weights = Gaussians(*np.zeros((2, len(self.weights.mean))))
        self._to_source_variance = np.zeros(
            () if self.source_variance is None else self.source_variance.shape
        )
        back = self._add_through_variance(Moments(to_output.mean), self._last, to_output.variance)
        for reverse in reversed(self._reverses):
            back = reverse(back)
        return self._to_weights, Gaussians(back.mean, self._to_source_variance)

    def _variance(self, value: Moments) -> Array:
        """Return v = u + J^2 v(s): (channels, rows)."""
        if value.jacobian is None:
            return np.zeros(value.mean.shape) if value.own is None else value.own
        from_sources = np.einsum(
            "kcn,kcn,kn->cn", value.jacobian, value.jacobian, _present(self.source_variance)[:, 0]
        )
        return _plus(from_sources, value.own)

    def _add_through_variance(self, back: Moments, value: Moments, to_variance: Array) -> Moments:
        """Return `back` plus what dC/dv gives through `_variance`, and add to dC/dv(s)."""
        own = _plus(to_variance, back.own)
        if value.jacobian is None or self.source_variance is None:
            return Moments(back.mean, own)
        weighted = value.jacobian * to_variance
        self._to_source_variance += np.einsum("kcn,kcn->kn", weighted, value.jacobian)[:, None]
        weighted *= 2 * self.source_variance
        return Moments(back.mean, own, _plus(weighted, back.jacobian))

    def _through(self, step: int, value: Moments) -> tuple[Moments, Reverse]:
        op = self.stack.op(step)
        if isinstance(op, Affine):
            return self._affine(op, value)
        if isinstance(op, Elementwise):
            return self._activation(op, value)
        assert isinstance(op, Scale)

        def scaled(x: Moments, mean: Array) -> Moments:
            own = None if x.own is None else op.apply(op.apply(x.own))
            return Moments(mean, own, None if x.jacobian is None else op.apply(x.jacobian))

        output = scaled(value, op.forward(OpState([value.mean])))
        return output, lambda back: scaled(back, op.apply(back.mean))

    def _affine(self, op: Affine, z: Moments) -> tuple[Moments, Reverse]:
        """Return the moments of y = W z and their reverse pass, where a bias is a weight whose z is 1.

        m(y) = m(W) m(z),   u(y) = m(W)^2 u(z) + v(W) [m(z)^2 + v(z)],   J(y) = m(W) J(z).
        """
        matrix = self.stack.matrices[op.matrix]
        trained = matrix.positions is not None
        mean = matrix.values(self.weights.mean)
        variance = matrix.values(self.weights.variance) if trained else np.zeros(mean.shape)
        known = z.own is None and z.jacobian is None
        second_moment = z.mean * z.mean if known else z.mean * z.mean + self._variance(z)
        own = op.apply(variance, [second_moment])
        if z.own is not None:
            own += op.tangent(OpState((), matrix=mean * mean), [z.own])
        jacobian = None if z.jacobian is None else op.tangent(OpState((), matrix=mean), [z.jacobian])

        def reverse(y: Moments) -> Moments:
            assert y.own is not None
            if trained:
                to_mean = op.weight_gradient([z.mean], y.mean)
                if z.own is not None:
                    to_mean += 2 * mean * op.weight_gradient([z.own], y.own, with_bias=False)
                if y.jacobian is not None:
                    to_mean += op.weight_gradient([z.jacobian], y.jacobian, with_bias=False).sum(0)
                matrix.add_into(self._to_weights.mean, to_mean)
                matrix.add_into(self._to_weights.variance, op.weight_gradient([second_moment], y.own))
            if known:
                return y  # nothing lies before known inputs
            to_second_moment = op.apply_transpose(variance, y.own, 0)
            back = Moments(
                op.apply_transpose(mean, y.mean, 0) + 2 * z.mean * to_second_moment,
                None if z.own is None else op.apply_transpose(mean * mean, y.own, 0),
                None if y.jacobian is None else op.apply_transpose(mean, y.jacobian, 0),
            )
            return self._add_through_variance(back, z, to_second_moment)

        return Moments(op.apply(mean, [z.mean]), own, jacobian), reverse

    def _activation(self, function: Elementwise, y: Moments) -> tuple[Moments, Reverse]:
        """Return the moments of z = h(y), and their reverse pass.

        With the effective slope d = sqrt(v(z) / v(y)): u(z) = d^2 u(y) and J(z) = d J(y).
        d is taken as positive, so a stack with sources needs an increasing h.
        """
        before = self._variance(y)
        mean, after, reverse_rule = self.rule(function, y.mean, before)
        if y.jacobian is None:
            return Moments(mean, after), lambda z: Moments(*reverse_rule(z.mean, _present(z.own)))
        own, jacobian = _present(y.own), y.jacobian
        gain = ratio(after, before)
        slope = np.sqrt(gain)

        def reverse(z: Moments) -> Moments:
            to_own, to_jacobian = _present(z.own), _present(z.jacobian)
            to_gain = to_own * own + ratio(np.einsum("kcn,kcn->cn", to_jacobian, jacobian), 2 * slope)
            to_after = ratio(to_gain, before)
            to_mean, to_before = reverse_rule(z.mean, to_after)
            back = Moments(to_mean, to_own * gain, to_jacobian * slope)
            return self._add_through_variance(back, y, to_before - to_after * gain)

        return Moments(mean, gain * own, slope * jacobian), reverse


def _plus(term: Array, other: Array | None) -> Array:
    return term if other is None else term + other


def _present(array: Array | None) -> Array:
    assert array is not None
    return array
