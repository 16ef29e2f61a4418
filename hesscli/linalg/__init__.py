"""Eigenvalues, traces and densities of symmetric matrices. It knows callables and arrays, not networks."""
