"""Models that are a plain stack of dense layers."""

from collections.abc import Sequence
from itertools import pairwise

from hesscli.arrays import Array
from hesscli.network.records import Call, Input, Layer, LossSpec, Model, Output, Ref


def dense_stack(layers: Sequence[tuple[Array, Array | None, str]], loss: LossSpec | None = None) -> Model:
    """A model from (kernel (in, out), bias or None, activation), with its layers named as Keras would."""
    records = tuple(
        Layer(
            f"dense_{index}" if index else "dense",
            "Dense",
            {"activation": activation, "use_bias": bias is not None},
            {"kernel": kernel} if bias is None else {"kernel": kernel, "bias": bias},
        )
        for index, (kernel, bias, activation) in enumerate(layers)
    )
    sources = ["input", *(layer.name for layer in records)]
    calls = tuple(Call(name, name, (Ref(source),)) for source, name in pairwise(sources))
    output = Output(sources[-1], Ref(sources[-1]), loss)
    return Model((Input("input", (len(layers[0][0]),)),), records, calls, (output,))
