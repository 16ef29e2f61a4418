"""Sliding windows with Keras's padding, for convolution and pooling."""

from hesscli.arrays import Shape
from hesscli.network.builder import Builder, ShapeError, Tensor
from hesscli.network.layers.tensors import pad


def spans(size: Shape, dilation: Shape) -> Shape:
    return tuple(gap * (width - 1) + 1 for width, gap in zip(size, dilation, strict=True))


def margins(padding: str, lengths: Shape, window: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Zeros (before, after) by axis. `same` gives ceil(length / stride) windows; an odd zero goes last."""
    found = []
    for length, span, stride in zip(lengths, window, strides, strict=True):
        total = max((length - 1) // stride * stride + span - length, 0)
        found.append(
            {"valid": (0, 0), "causal": (span - 1, 0), "same": (total // 2, total - total // 2)}[padding]
        )
    return found


def slide(graph: Builder, x: Tensor, size: Shape, strides: Shape, dilation: Shape) -> Tensor:
    """(*positions, C) to (taps, *placements, C)."""
    if any(span > length for span, length in zip(spans(size, dilation), x.shape, strict=False)):
        raise ShapeError(f"its window of {spans(size, dilation)} is larger than its input of {x.shape[:-1]}")
    return graph.windows(x, size, strides, dilation)


def patches(graph: Builder, x: Tensor, size: Shape, strides: Shape, dilation: Shape, padding: str) -> Tensor:
    """(*positions, C) to (*placements, taps * C)."""
    if max(*size, *strides) == 1:
        return x
    padded = pad(graph, x, margins(padding, x.shape[:-1], spans(size, dilation), strides))
    return graph.fold(slide(graph, padded, size, strides, dilation), 1)
