"""Tensor operations that the codecs share. On the CPU some use NumPy, where it is faster."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def transfer_tensors(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Move tensors of one dtype and device to `device`, in a single copy."""
    if not tensors or tensors[0].device == device:
        return list(tensors)
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(device)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def compute_norms(vectors: Sequence[Tensor]) -> np.ndarray:
    """Return each Euclidean norm, also where the squares overflow or underflow float32."""
    squares = torch.stack([vector @ vector for vector in vectors]).tolist()
    norms = np.array([value**0.5 for value in squares])
    if extreme := [index for index, value in enumerate(squares) if not 1e-30 < value < 1e30]:
        norms[extreme] = torch.stack([vectors[index].double().norm() for index in extreme]).tolist()
    return norms


def find_above(vector: Tensor, threshold: float) -> Tensor:
    """Return the increasing indices of the values above `threshold`."""
    if vector.is_cpu:
        return torch.from_numpy(np.flatnonzero(vector.numpy() > threshold))
    return (vector > threshold).nonzero()[:, 0]


def find_nonzero(vector: Tensor) -> Tensor:
    if vector.is_cpu:
        return torch.from_numpy(np.flatnonzero(vector.numpy() != 0))
    return vector.nonzero()[:, 0]


def compute_stable_order(keys: Tensor) -> Tensor:
    """Return the indices that sort the uint8 `keys`. NumPy's radix sort takes linear time."""
    if keys.is_cpu:
        return torch.from_numpy(np.argsort(keys.numpy(), kind="stable"))
    return keys.argsort(stable=True)


def find_largest(vector: Tensor, count: int) -> Tensor:
    """Return the increasing indices of the `count` largest values; ties go to the lowest index."""
    if vector.is_cpu:
        values = vector.numpy()
        cutoff = np.partition(values, -count)[-count]
        mask = values > cutoff
        mask[np.flatnonzero(values == cutoff)[: count - np.count_nonzero(mask)]] = True
        return torch.from_numpy(np.flatnonzero(mask))
    threshold = vector.topk(count, sorted=False).values.min()
    is_above, is_tied = vector > threshold, vector == threshold
    is_selected = is_above | (is_tied & (is_tied.cumsum(0) <= count - is_above.sum()))
    # With a static size, the host doesn't wait for the device.
    return is_selected.nonzero_static(size=count, fill_value=0)[:, 0]
