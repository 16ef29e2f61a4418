"""Each layer's lowering to ops. Importing this package fills the table of kinds."""

from hesscli.network.layers import (  # noqa: F401
    activation,
    attention,
    convolution,
    core,
    embedding,
    images,
    masks,
    merging,
    multi_head,
    normalization,
    operations,
    pooling,
    rearranging,
    recurrent,
    reshaping,
    tensorflow_functions,
)
from hesscli.network.layers.registry import KINDS, is_trained, kind_of, options_of, weight_names

__all__ = ["KINDS", "is_trained", "kind_of", "options_of", "weight_names"]
