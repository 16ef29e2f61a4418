"""`interpolate`, as a constant (new, old) matrix or a pick of entries along each axis; and `grid_sample`."""

from functools import reduce
from math import floor, prod

import numpy as np

from hesscli.arrays import Array
from hesscli.errors import UnsupportedError
from hesscli.loaders.torch.arithmetic import add, fixed, multiply, subtract
from hesscli.loaders.torch.aten.indexing import gather
from hesscli.loaders.torch.aten.pointwise import hardtanh
from hesscli.loaders.torch.aten.registry import aten
from hesscli.loaders.torch.aten.shapes import flatten, repeated
from hesscli.loaders.torch.contraction import along_axis, contract
from hesscli.loaders.torch.movement import expand, reshape, select, take, unsqueeze
from hesscli.loaders.torch.values import Value, constant
from hesscli.network.interpolation import normalized_filter, torch_filter


def _matrix(mode: str, old: int, new: int, step: float, align_corners: bool) -> Array:
    """Return the weights (new, old). Samples lie `step` old pixels apart, and pixel centres at halves."""
    if align_corners:
        step = (old - 1) / max(new - 1, 1) * (new > 1)
    if mode.endswith("_aa"):
        return normalized_filter(mode.removesuffix("_aa"), (np.arange(new) + 0.5) * step, old, max(step, 1))
    points = np.arange(new) * step if align_corners else (np.arange(new) + 0.5) * step - 0.5
    return torch_filter(mode, points, old)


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


@aten("affine_grid_generator")
def affine_grid(theta: Value, size: list[int], align_corners: bool) -> Value:
    """Return (N, *positions, rank): theta times each pixel's (x, y, ..., 1), in units of half the image."""
    theta.builder.reserve((*size[2:], len(size)))
    sides = [np.linspace(-1, 1, n) * ((n > 1) if align_corners else (n - 1) / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*sides, indexing="ij")[::-1], np.ones(size[2:])], -1)
    places = range(len(sides))
    return contract(theta, "noi", constant(theta.builder, points), [*places, "i"], ["n", *places, "o"])


@aten("grid_sampler")
def grid_sample(
    x: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    """Return x at the grid's points, from the pixels around. Padding 0 is zeros, and 1 the border."""
    if interpolation_mode != 0 or padding_mode not in (0, 1):
        raise UnsupportedError(
            "hesscli reads it with `mode='bilinear'`, and a padding of zeros or the border"
        )
    corners: list[tuple[Value, Value]] = [(constant(x.builder, 0), constant(x.builder, 1.0))]  # index, weight
    for axis, n in enumerate(x.shape[2:]):
        coordinate = unsqueeze(select(flatten(grid, 1, -2), 2, -1 - axis), 1)
        point = add(multiply(coordinate, (n - align_corners) / 2), (n - 1) / 2)
        point = hardtanh(point, 0, n - 1) if padding_mode else point
        low = fixed(np.floor, point, kind="i")
        share, sides = subtract(point, low), []
        for pixel, weight in ((low, add(multiply(share, -1), 1)), (add(low, 1), share)):
            inside = fixed(np.minimum, fixed(np.maximum, pixel, 0), n - 1, kind="i")
            sides.append((inside, multiply(weight, fixed(np.equal, inside, pixel))))
        corners = [(add(multiply(i, n), j), multiply(u, w)) for i, u in corners for j, w in sides]
    shape = (*x.shape[:2], prod(grid.shape[1:-1]))
    terms = (multiply(gather(flatten(x, 2), 2, expand(index, shape)), weight) for index, weight in corners)
    return reshape(reduce(add, terms), (*x.shape[:2], *grid.shape[1:-1]))
