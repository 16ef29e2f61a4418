"""Products of two values."""

from math import prod

from hesscli.arrays import Array, contiguous
from hesscli.network.ops.base import Bilinear


class Multiply(Bilinear):
    """The elementwise product of two values of one shape."""

    def apply(self, left: Array, right: Array) -> Array:
        return left * right

    def apply_transpose(self, y: Array, other: Array, towards: int) -> Array:
        return y * other


class Contract(Bilinear):
    """A matrix product for each sample, in einsum's letters. Each letter is in at least two of the three."""

    def __init__(self, left: str, right: str, result: str) -> None:
        self.operands = (left, right)
        self.result = result

    def apply(self, left: Array, right: Array) -> Array:
        return _contract(left, self.operands[0], right, self.operands[1], self.result)

    def apply_transpose(self, y: Array, other: Array, towards: int) -> Array:
        return _contract(y, self.result, other, self.operands[1 - towards], self.operands[towards])


def _contract(left: Array, left_axes: str, right: Array, right_axes: str, result_axes: str) -> Array:
    """Return one batched product. A leading axis on one side alone joins its rows, for larger matrices."""
    left_axes = "*" * (left.ndim - len(left_axes) - 1) + left_axes + "#"
    right_axes = "*" * (right.ndim - len(right_axes) - 1) + right_axes + "#"
    result_axes = "*" * ("*" in left_axes + right_axes) + result_axes + "#"
    size = dict(zip(left_axes + right_axes, left.shape + right.shape, strict=True))
    batch = [axis for axis in result_axes if axis in left_axes and axis in right_axes]
    rows = [axis for axis in left_axes if axis not in right_axes]
    columns = [axis for axis in right_axes if axis not in left_axes]
    summed = [axis for axis in left_axes if axis not in result_axes]

    def as_matrices(x: Array, axes: str, *groups: list[str]) -> Array:
        ordered = x.transpose([axes.index(axis) for group in groups for axis in group])
        matrices = ordered.reshape([prod(size[axis] for axis in group) for group in groups])
        return matrices if matrices.mT.flags.c_contiguous else contiguous(matrices)

    product = as_matrices(left, left_axes, batch, rows, summed) @ as_matrices(
        right, right_axes, batch, summed, columns
    )
    found = batch + rows + columns
    product = product.reshape([size[axis] for axis in found])
    # A view: the next product would only copy it back to this order.
    return product.transpose([found.index(axis) for axis in result_axes])
