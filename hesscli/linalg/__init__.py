"""Eigenvalues, traces and densities of symmetric operators. Knows callables and arrays, not networks."""
