"""A scalar function applied to every entry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hesscli.arrays import Array
from hesscli.network.ops.base import Op, Site, Tangents, only

Rule = Callable[[Array, Any], Array]


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """f, f' and f'' as functions of (x, piece), where piece = `find_piece(x)` or that of an earlier x."""

    name: str
    value: Rule
    slope: Rule
    bend: Rule | None = None  # f''; None where it is zero on every piece
    find_piece: Callable[[Array], Array] | None = None
    keeps_channels = True

    @property
    def curved(self) -> bool:  # type: ignore[override]
        return self.bend is not None

    def piece(self, inputs: Sequence[Array]) -> Array | None:
        return None if self.find_piece is None else self.find_piece(inputs[0])

    def forward(self, site: Site) -> Array:
        return self.value(site.inputs[0], site.piece)

    def tangent(self, site: Site, tangents: Tangents) -> Array:
        return self.transpose(site, only(tangents), 0)

    def transpose(self, site: Site, cotangent: Array, towards: int) -> Array:
        return cotangent * site.once("slope", lambda: self.slope(site.inputs[0], site.piece))

    def curvature(self, site: Site, tangents: Tangents, towards: int) -> Array | None:
        bend, cotangent = self.bend, site.cotangent
        if bend is None or cotangent is None:
            return None
        return only(tangents) * site.once("bend", lambda: cotangent * bend(site.inputs[0], site.piece))
