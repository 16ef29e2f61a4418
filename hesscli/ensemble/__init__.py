"""Ensemble learning, which is mean-field variational inference: a Gaussian posterior for each unknown."""
