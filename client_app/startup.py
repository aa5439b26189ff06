"""Quicker imports, and a quicker exit."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Imports make a million objects that live for ever, which the collector scans again and again.

    That is a fifth of PyTorch's import, and most of the time that Python then takes to exit.
    """
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
