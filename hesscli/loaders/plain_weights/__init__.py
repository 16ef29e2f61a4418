"""Files of bare arrays, such as W1, b1, W2, b2 or a PyTorch state dict, read as a stack of dense layers."""

from hesscli.loaders.plain_weights.stack import read_plain_weights

__all__ = ["read_plain_weights"]
