"""The optimiser that a model was compiled with: its settings, and what it shows of the training."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hesscli.arrays import Array
from hesscli.loaders.json_values import number
from hesscli.loaders.keras.layers import is_trained
from hesscli.loaders.keras.options import is_number
from hesscli.loaders.keras.serialized import Config, decoded, is_built_in, is_object
from hesscli.loaders.keras.tree import Tree, leaves
from hesscli.loaders.naming import is_storable
from hesscli.network.optimizer import FAMILIES, Optimizer, UpdateRule


def read_optimizer(compiled: Any) -> Optimizer | None:
    """Return the optimiser without its state; None if there is none.

    The `decay` of older versions lowers the learning rate, and is no weight decay.
    """
    name, config = name_and_config(compiled)
    momentum, decay = (decoded(config.get(key)) or 0 for key in ("momentum", "weight_decay"))
    if name == "SGD" and decay:  # then both are part of the loss
        return Optimizer(name, number(momentum, "SGD's momentum"), number(decay, "SGD's weight_decay"))
    momentum, decay = (float(x) if is_number(x) else 0.0 for x in (momentum, decay))  # they may be schedules
    return Optimizer(name, momentum, decay) if is_storable(name) else None


def name_and_config(compiled: Any) -> tuple[str, Config]:
    """Return them from within any wrapper such as LossScaleOptimizer. The name is empty if there is none."""
    compiled = compiled if isinstance(compiled, dict) else {}
    entry = compiled.get("optimizer_config", compiled.get("optimizer"))
    if isinstance(entry, str):  # as in `compile("adam")`, which has Keras's default settings
        name = next((known for known in FAMILIES if known.lower() == entry.lower()), entry)
        decay = UpdateRule.default(name, "keras").decoupled_decay if name in FAMILIES else 0
        return name, {
            "learning_rate": 0.01 if name == "SGD" else 0.001,
            "weight_decay": decay,
            "by_name": True,
        }
    if not (is_object(entry) and isinstance(config := entry.get("config"), dict)):
        return "", {}
    if is_object(inner := config.get("inner_optimizer", config.get("optimizer"))):
        return name_and_config({"optimizer": inner})
    name = str(entry["class_name"]).removeprefix("Custom>")  # as Keras 2 registers its own
    return name if is_built_in(entry) else f"custom {name}", config


def thaw_trained_attention(tree: Tree, read_state: Callable[[], Sequence[Array]]) -> None:
    """Thaw the frozen MultiHeadAttention layers of a Keras 3 model, if its optimiser trained them.

    `trainable=False` in that constructor freezes nothing, and is saved just as the attribute is, which does.
    An optimiser keeps equally many slots for each tensor that it trains, in that tensor's shape.
    """
    stored = [leaf for leaf in leaves(tree) if not leaf.tied]
    doubtful = {x for x in stored if x.layer.kind == "MultiHeadAttention" and not x.layer.trainable}
    if not doubtful:
        return
    slots = Counter(slot.shape for slot in read_state() if slot.shape)

    def fits(thawed: bool) -> bool:
        trained = Counter(
            array.shape
            for leaf in stored
            for name, array in leaf.layer.weights.items()
            if array.shape and (thawed if leaf in doubtful else is_trained(leaf.layer, name))
        )
        each = slots.total() // max(trained.total(), 1)
        return slots == {shape: each * count for shape, count in trained.items()}

    if fits(thawed=True) and not fits(thawed=False):
        for leaf in doubtful:
            leaf.layer = replace(leaf.layer, trainable=True)
