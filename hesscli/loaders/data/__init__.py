"""Rows from arrays, tables, a model's own file or a seed, checked against the model that will read them.

`choice` picks the source, `sources` finds the rows in it, and `following` applies a packed model's record.
`prepare` then fits them to the model, with `inputs` and `targets`, and scales them.
"""
