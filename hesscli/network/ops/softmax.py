"""Softmax and its logarithm, in forms that keep their digits when one class takes nearly everything."""

from dataclasses import dataclass

import numpy as np

from hesscli.arrays import Array
from hesscli.network.ops.base import Op, OpState, Tangents, diagonal_along, only, sum_present
from hesscli.network.ops.selection import first_largest, weighted_sum


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    powers /= powers.sum(axis, keepdims=True)
    return powers


def log_softmax(x: Array, axis: int) -> Array:
    """Return x - max - log1p(the others' share), so that the leader's log is not rounded to zero."""
    below = x - x.max(axis, keepdims=True)
    powers = np.exp(below)
    leaders = np.floor(powers)
    powers -= leaders
    below -= np.log1p(powers.sum(axis, keepdims=True) + (leaders.sum(axis, keepdims=True) - 1))
    return below


@dataclass(frozen=True)
class Distribution:
    """Probabilities p along an axis, with their leading class marked."""

    p: Array
    leader: Array | None
    axis: int

    def centred(self, t: Array) -> Array:
        """Return t - <p, t>. From the leader's t, the mean is a sum of small terms and cancels nothing."""
        if self.leader is None:
            return t - np.expand_dims(weighted_sum(t, self.p, self.axis), self.axis)
        t = t - np.expand_dims(weighted_sum(t, self.leader, self.axis), self.axis)
        t -= np.expand_dims(weighted_sum(t, self.p, self.axis), self.axis)
        return t

    def jacobian_times(self, t: Array) -> Array:
        """Return (diag p - p p^T) t."""
        product = self.centred(t)
        product *= self.p
        return product

    def excess_over(self, y: Array) -> Array:
        """Return p sum(y) - y. It sums to zero, so the leader's term is minus the sum of the others."""
        assert self.leader is not None
        others = (self.p * y.sum(self.axis, keepdims=True) - y) * (1 - self.leader)
        return others - self.leader * others.sum(self.axis, keepdims=True)

    @classmethod
    def of(cls, logits: Array, axis: int) -> "Distribution":
        return cls(softmax(logits, axis), first_largest(logits, axis), axis)


@dataclass(eq=False)
class Normalized(Op):
    """An op that normalises exp(x) along one axis."""

    axis: int
    curved = True

    def squared_transpose(self, state: OpState, diagonal: Array, towards: int) -> Array:
        def matvec(t: Array) -> Array:
            carried = self.transpose(state, diagonal * self.tangent(state, [t]), 0)
            return sum_present([carried, self.curvature(state, [t], 0)])

        return diagonal_along(matvec, diagonal.shape, self.axis)

    def _distribution(self, state: OpState) -> Distribution:
        leader = state.once("leader", lambda: first_largest(state.inputs[0], self.axis))
        return Distribution(self._probabilities(state), leader, self.axis)

    def _probabilities(self, state: OpState) -> Array:
        return state.output


class Softmax(Normalized):
    def forward(self, state: OpState) -> Array:
        return softmax(state.inputs[0], self.axis)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return self.transpose(state, only(tangents), 0)

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return self._distribution(state).jacobian_times(cotangent)

    def curvature(self, state: OpState, tangents: Tangents, towards: int) -> Array | None:
        # R(p (d - <p, d>)) = J (c t'), with c = d - <p, d> and t' = t - <p, t>.
        distribution, cotangent = self._distribution(state), self._centred_cotangent(state)
        if cotangent is None:
            return None
        centred = distribution.centred(only(tangents))
        centred *= cotangent
        return distribution.jacobian_times(centred)

    def residuals(self, state: OpState) -> OpState:
        self._centred_cotangent(state)
        return OpState((), output=state.output, memo=state.memo)

    def _distribution(self, state: OpState) -> Distribution:
        # Float32 serves searches, which need digits only beside the norm, and it halves attention's passes.
        is_single = state.output.dtype == np.float32
        return Distribution(state.output, None, self.axis) if is_single else super()._distribution(state)

    def _centred_cotangent(self, state: OpState) -> Array | None:
        distribution = self._distribution(state)
        if state.cotangent is not None and "centred" not in state.memo:
            state.memo["centred"] = distribution.centred(state.cotangent)
        return state.memo.get("centred")


class LogSoftmax(Normalized):
    def forward(self, state: OpState) -> Array:
        return log_softmax(state.inputs[0], self.axis)

    def tangent(self, state: OpState, tangents: Tangents) -> Array:
        return self._distribution(state).centred(only(tangents))

    def transpose(self, state: OpState, cotangent: Array, towards: int) -> Array:
        return -self._distribution(state).excess_over(cotangent)

    def curvature(self, state: OpState, tangents: Tangents, towards: int) -> Array | None:
        if state.cotangent is None:
            return None
        total = state.cotangent.sum(self.axis, keepdims=True)
        return -total * self._distribution(state).jacobian_times(only(tangents))

    def _probabilities(self, state: OpState) -> Array:
        return state.once("p", lambda: np.exp(state.output))
