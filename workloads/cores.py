"""The cores that this process may use, and their division among processes."""

import os


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_threads_per_process(process_count: int) -> int:
    """Oversubscription is ten times slower, because PyTorch's threads busy-wait."""
    return max(1, get_core_count() // process_count)
