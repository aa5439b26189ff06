"""Loaded by the tests' Python subprocesses, through PYTHONPATH.

They are short-lived, and a quarter of their CPU time would be garbage collections that rescan the
objects of PyTorch, Flower and Ray.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
