"""Rows from arrays, tables, a model's own file or a seed, checked against the model that will read them.

`choice` picks the source, and `sources` finds the rows in it, with `named_arrays`, `tables` or `images`.
`tokens` looks up any words, and `following` applies a packed model's record. `prepare` then fits the rows to
the model, with `inputs`, `windows`, `targets`, `scaling` and `weighting`. `storage` packs them.
"""
