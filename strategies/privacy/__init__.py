"""Differential privacy: accounting, budgets, secret randomness, and the mean over clients."""
