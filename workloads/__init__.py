"""Data sets, partitions, models, loss and metrics."""
