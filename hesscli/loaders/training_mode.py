"""The layers that act otherwise in training than in the inference mode that hesscli computes."""

from typing import TYPE_CHECKING, NamedTuple, cast

from hesscli.loaders.keras.layers import KINDS
from hesscli.network.records import Layer, Model

if TYPE_CHECKING:
    from hesscli.loaders.torch.program import TorchProgram


class TrainingMode(NamedTuple):
    """The names of such layers. Dropout within a recurrent or an attention layer may go unnoticed."""

    batch_statistics: tuple[str, ...]
    noise: tuple[str, ...]  # dropout and augmentation


def training_mode(model: Model) -> TrainingMode:
    if model.program is not None:
        nodes = cast("TorchProgram", model.program).graph.nodes
        normalising = (node for node in nodes if "batch_norm" in node.op)
        dropping = (node for node in nodes if "dropout" in node.op and node.arguments.get("p"))
        return TrainingMode(
            *(
                tuple(dict.fromkeys(node.module.name or node.op for node in some))
                for some in (normalising, dropping)
            )
        )
    # Keras runs a frozen BatchNormalization in inference mode.
    normalising_layers = (x.name for x in model.layers if x.kind == "BatchNormalization" and x.trainable)
    noisy = (x.name for x in model.layers if _is_noisy(x))
    return TrainingMode(tuple(normalising_layers), tuple(noisy))


def _is_noisy(layer: Layer) -> bool:
    is_only_noise = (
        KINDS[layer.kind].differs_in_training and not layer.weights and "Attention" not in layer.kind
    )
    return is_only_noise or bool(layer.options.get("dropout"))
