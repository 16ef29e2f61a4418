"""Orders in which other code lays out the same weights."""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, get_args

import numpy as np

from hesscli.arrays import Indices
from hesscli.network.layout import Layout, WeightTensor

OrderName = Literal["keras", "torch"]
ORDER_NAMES: tuple[OrderName, ...] = get_args(OrderName)
Kinds = Mapping[str, str]  # each layer's kind, by its name


class Order(NamedTuple):
    description: str
    places: Indices  # where each of our weights lies in the other layout


def named_order(name: OrderName, layout: Layout, kinds: Kinds) -> Order:
    return _order(layout, kinds, name, _AS_WE_HAVE_THEM)


def known_orders(layout: Layout, kinds: Kinds) -> Iterator[Order]:
    """Every order that differs from those before it, the likeliest first."""
    seen = set()
    for arrangement in _ARRANGEMENTS:
        for name in ORDER_NAMES:
            order = _order(layout, kinds, name, arrangement)
            if order.places.tobytes() not in seen:
                seen.add(order.places.tobytes())
                yield order


# Each maps (the layer's number, whether the tensor is a bias, each weight's unit) to keys to sort by.
_AS_WE_HAVE_THEM = ""
_ARRANGEMENTS: dict[str, Callable[[int, bool, Indices], tuple[int | Indices, ...]]] = {
    _AS_WE_HAVE_THEM: lambda layer, bias, unit: (layer,),
    "each layer's bias first": lambda layer, bias, unit: (layer, not bias),
    "all the biases last": lambda layer, bias, unit: (bias,),
    "all the biases first": lambda layer, bias, unit: (not bias,),
    "the last layer first": lambda layer, bias, unit: (-layer,),
    "each unit's weights together, and then its bias": lambda layer, bias, unit: (layer, unit, bias),
    "each unit's bias, and then its weights": lambda layer, bias, unit: (layer, unit, not bias),
}


def _order(layout: Layout, kinds: Kinds, name: OrderName, arrangement: str) -> Order:
    numbers = {layer: number for number, layer in enumerate(layout.layer_spans())}
    positions, keys = [], []
    for tensor in layout.tensors:
        ours = tensor.of(np.arange(layout.size))
        theirs = (ours.transpose(_torch_axes(tensor, kinds)) if name == "torch" else ours).ravel()
        unit = (theirs - tensor.start) % (tensor.shape[-1] if tensor.shape else 1)
        sort_by = _ARRANGEMENTS[arrangement](numbers[tensor.layer], tensor.name.endswith("bias"), unit)
        positions.append(theirs)
        keys.append([np.broadcast_to(key, theirs.shape) for key in sort_by])
    # `lexsort` takes its first key last, and leaves ties as they were.
    listed = np.concatenate(positions)[np.lexsort(np.concatenate(keys, axis=1)[::-1])]
    kernels = "kernels as (out, in), as PyTorch stores them" if name == "torch" else "kernels as (in, out)"
    description = f"{arrangement}, with {kernels}" if arrangement else f"{kernels} (--against-order {name})"
    return Order(description, np.argsort(listed))


def _torch_axes(tensor: WeightTensor, kinds: Kinds) -> tuple[int, ...]:
    """Keras's (window..., in, out) as (out, in, window...). Embeddings and scales lie the same in both."""
    axes, kind = tuple(range(len(tensor.shape))), kinds[tensor.layer]
    if "kernel" not in tensor.name or len(axes) < 2:
        return axes
    if "Attention" in kind:  # (heads, width, out) for the output, and (in, heads, width) for the others
        return (2, 0, 1) if "output" in tensor.name else (1, 2, 0)
    if "depthwise" in f"{kind} {tensor.name}".lower():  # (window..., in, multiplier)
        return (*axes[-2:], *axes[:-2])
    return (axes[-1], axes[-2], *axes[:-2])
