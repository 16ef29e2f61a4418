"""Each layer's lowering to ops. Importing this package fills the table of kinds."""

from hesscli.loaders.keras.layers import (  # noqa: F401
    activation,
    attention,
    calls,
    convolution,
    core,
    images,
    lookups,
    masks,
    merging,
    nesting,
    normalization,
    operations,
    recurrent,
    reshaping,
)
from hesscli.loaders.keras.layers.registry import KINDS, is_trained, kind_of, weight_names

__all__ = ["KINDS", "is_trained", "kind_of", "weight_names"]
