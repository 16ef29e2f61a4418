"""Differences at a ladder of steps, each with an error bar that needs no knowledge of the answer."""

import numpy as np

from hesscli.arrays import Array

GRADIENT_STEPS = 10.0 ** -np.arange(12)
LIKELY = slice(4, 7)  # the steps that suit inputs and weights of about unit size


def probe(rng: np.random.Generator, size: int) -> Array:
    """A direction with random signs and no small entry, so that every weight takes part."""
    return rng.choice([-1.0, 1.0], size) * rng.uniform(0.5, 1, size)


def changes_to_neighbours(values: Array) -> Array:
    """For values (steps, ...): each one's larger change to the step before or after it. NaN becomes inf."""
    changes = np.nan_to_num(np.abs(np.diff(values, axis=0)), nan=np.inf, posinf=np.inf)
    return np.maximum(np.concatenate([changes[:1], changes]), np.concatenate([changes, changes[-1:]]))
