"""Ensemble learning (Lappalainen and Honkela): a Gaussian posterior for every unknown."""
