"""The device that a model runs on, its memory, and its streams."""

import ctypes
import logging
import os
import platform
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger("fedcams")

_HOST_CACHE_BYTES = 256 << 20
_DEFAULT_DEVICE_BYTES = 8 << 30


def choose_device(setting: str) -> torch.device:
    """`auto` takes CUDA, then Apple's MPS, then the CPU. A named device must be usable."""
    # CUDA reads this as it starts. With its default of 8 work queues, streams block each other.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if setting == "auto":
        if torch.cuda.is_available() and _has_kernels(torch.device("cuda")):
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device={setting}, but PyTorch {torch.__version__} finds {count or 'no'} CUDA GPU "
            "here: check the driver and CUDA_VISIBLE_DEVICES, or use device=cpu"
        )
    if device.type == "cuda" and not _has_kernels(device):
        raise ValueError(
            f"device={setting}, but PyTorch {torch.__version__} has no kernels for that GPU: "
            "install a build that supports it, or use device=cpu"
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ValueError("device=mps, but this machine has no Apple GPU: use device=cpu")
    return device


@cache
def _has_kernels(device: torch.device) -> bool:
    """`is_available` also counts a GPU whose architecture this build of PyTorch doesn't target."""
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        log.warning(
            "%s can't be used, so device=auto is the CPU: PyTorch %s has kernels only for %s",
            get_device_name(device),
            torch.__version__,
            ", ".join(torch.cuda.get_arch_list()),
        )
        return False
    return True


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return device.type


def get_state_device(device: torch.device) -> torch.device:
    """Return the device for a round's vectors. Codecs need float64, which MPS lacks."""
    return torch.device("cpu") if device.type == "mps" else device


def move_input(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a user's tensor to `device`. MPS rejects float64, which is NumPy's default."""
    is_unsupported = device.type == "mps" and tensor.dtype == torch.float64
    return (tensor.float() if is_unsupported else tensor).to(device)


def is_thread_safe(device: torch.device) -> bool:
    """Concurrent use of MPS from two threads can abort the process."""
    return device.type != "mps"


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator has no exception class of its own."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or "can't allocate memory" in str(error)


def _get_total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return _DEFAULT_DEVICE_BYTES


def get_batch_bytes(device: torch.device) -> int:
    """Return the total size of the updates that may share one synchronisation with `device`.

    Each client in progress holds about four vectors, so together they take an eighth of a GPU.
    """
    return 0 if device.type == "cpu" else _get_total_bytes(device) // 32


def get_cache_bytes(device: torch.device) -> int:
    """Return the limit for clients' state that stays on `device` between rounds."""
    return _HOST_CACHE_BYTES if device.type == "cpu" else _get_total_bytes(device) // 8


def use_background_stream(device: torch.device) -> None:
    """Give the calling thread its own CUDA stream, so that it doesn't queue behind training."""
    if device.type == "cuda":
        # PyTorch has a pool of streams for each priority, so this is never a training stream.
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))


_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def retain_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, which must then zero its pages for the next.

    That costs more than copying the tensor, and training frees the same sizes at every step.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas are too small for a large model.


def release_freed_memory() -> None:
    """Undo `retain_freed_memory`, for a process that goes on after its run."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
