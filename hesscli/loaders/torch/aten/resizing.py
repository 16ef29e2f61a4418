"""`interpolate`, one axis at a time: each is a constant (new, old) matrix, or a pick of entries."""

from math import floor

import numpy as np

from hesscli.arrays import Array
from hesscli.loaders.torch.aten.registry import aten
from hesscli.loaders.torch.aten.shapes import repeated
from hesscli.loaders.torch.contraction import along_axis
from hesscli.loaders.torch.movement import take
from hesscli.loaders.torch.values import Value
from hesscli.network.interpolation import FILTERS, cubic, normalized_filter


def _matrix(mode: str, old: int, new: int, step: float, align_corners: bool) -> Array:
    """Return the weights (new, old). Samples lie `step` old pixels apart, and pixel centres at halves."""
    if align_corners:
        step = (old - 1) / max(new - 1, 1) * (new > 1)
    if mode.endswith("_aa"):
        return normalized_filter(mode.removesuffix("_aa"), (np.arange(new) + 0.5) * step, old, max(step, 1))
    points = np.arange(new) * step if align_corners else (np.arange(new) + 0.5) * step - 0.5
    taps = np.floor(points).astype(np.intp)[:, None] + np.arange(-1, 3)
    distances = np.abs(points[:, None] - taps)
    weights = cubic(distances, -0.75) if mode == "bicubic" else FILTERS["bilinear"](distances)
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)  # the edge is repeated
    return matrix


def _resized(x: Value, axis: int, new: int, factor: float | None, mode: str, align_corners: bool) -> Value:
    old = x.shape[axis]
    step = 1 / factor if factor else old / new
    if new == old and (step == 1 or mode == "bilinear"):
        return x
    if not mode.startswith("nearest"):
        x.builder.reserve((new, old))
        return along_axis(x, axis, _matrix(mode, old, new, step, align_corners))
    if new % old == 0 and step == old / new:
        return repeated(x, axis, new // old, each=True)
    centres = np.arange(*x.builder.reserve((new,)), dtype=np.float32) + 0.5 * (mode == "nearest_exact")
    return take(
        x, axis, np.minimum(centres * np.float32(step), old - 1).astype(np.intp)
    )  # in float32, as torch


def _interpolation(name: str, mode: str, rank: int) -> None:
    @aten(name)
    def rule(
        x: Value,
        output_size: list[int] | None,
        align_corners: bool = False,
        scale_factors: list[float] | None = None,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Value:
        factors = scale_factors or [scales_d, scales_h, scales or scales_w][-rank:]
        for k, factor in enumerate(factors):
            axis = range(len(x.shape))[k - rank]
            new = output_size[k] if output_size else floor(x.shape[axis] * (factor or 0))
            x = _resized(x, axis, new, factor, mode, align_corners)
        return x


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _interpolation(f"upsample_nearest{_rank}d", "nearest", _rank)
    _interpolation(f"_upsample_nearest_exact{_rank}d", "nearest_exact", _rank)
    _interpolation(f"upsample_{_linear}{_rank}d", "bilinear", _rank)
_interpolation("upsample_bicubic2d", "bicubic", 2)
_interpolation("_upsample_bilinear2d_aa", "bilinear_aa", 2)
_interpolation("_upsample_bicubic2d_aa", "bicubic_aa", 2)
