"""Rows from arrays, tables, a model's own file or a seed, checked against the model that will read them."""
