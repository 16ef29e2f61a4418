"""Readers of models and data. They yield records and arrays, and execute nothing from a file."""
