"""The graph as gradients and products run it: the same passes and ops, arranged for speed.

`rewrite` replaces runs of ops by quicker ones, `matrices` derives their weights, and `replay` keeps passes.
The whole matrix and the differences use the graph as it was read, so `check` holds products against that.
"""
