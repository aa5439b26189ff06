"""Whether a training step can be replayed as a CUDA graph, which repeats only its GPU kernels."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workloads.module_state import AttributeSnapshot

aten = torch.ops.aten
_INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def find_capture_obstacle(
    run_step: Callable[[], None],
    module: nn.Module,
    client_tensors: Sequence[Tensor],
    device: torch.device,
) -> str | None:
    """Call `run_step`, and return what in it a graph would fail on or silently freeze.

    Each client has its own copy of `client_tensors`, and shares the module's other tensors.
    """
    attributes, generator_states = AttributeSnapshot(module), _get_generator_states()
    client_ids = set(map(id, client_tensors))
    shared = [t for t in attributes.leaves if isinstance(t, Tensor) and id(t) not in client_ids]
    with _OperatorMonitor(device, shared) as monitor:
        run_step()
    if monitor.obstacle is not None:
        return monitor.obstacle
    if generator_states != _get_generator_states():
        return "it draws random numbers on the CPU"
    buffer_ids = client_ids | set(map(id, module.buffers()))
    current = AttributeSnapshot(module)
    for side in (attributes, current):  # A graph can follow a buffer that a step replaces.
        side.leaves = [None if id(leaf) in buffer_ids else leaf for leaf in side.leaves]
    return None if attributes.equals(current) else "it modifies its Python attributes"


def _get_generator_states() -> object:
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class _OperatorMonitor(TorchDispatchMode):
    def __init__(self, device: torch.device, shared_tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._device = device
        self._shared_addresses = set(map(_get_storage_address, shared_tensors)) - {0}
        self.obstacle: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing the compiler takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.obstacle is None and self._needs_host(func, args, (kwargs, result)):
            self.obstacle = f"{func.name()} needs the CPU"
        if self.obstacle is None and self._writes_shared_tensor(func, args, kwargs):
            self.obstacle = f"{func.name()} modifies a tensor that is not in the state_dict"
        return result

    def _needs_host(self, func: Any, args: Any, others: Any) -> bool:
        if func.overloadpacket in _INDEXING_OPERATORS:
            if any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1]):
                return True
        elif not _HOST_READ_TAGS.isdisjoint(func.tags):
            return True
        # Attention keeps its seed on the CPU, but only while no graph is being captured.
        return "attention" not in func.name() and any(
            isinstance(leaf, Tensor) and leaf.device.type != self._device.type and leaf.numel()
            for leaf in tree_leaves((args, others))
        )

    def _writes_shared_tensor(self, func: Any, args: Any, kwargs: Any) -> bool:
        written = [
            args[index] if index < len(args) else kwargs.get(parameter.name)
            for index, parameter in enumerate(func._schema.arguments)
            if parameter.alias_info is not None and parameter.alias_info.is_write
        ]
        tensors = (leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor))
        return not self._shared_addresses.isdisjoint(map(_get_storage_address, tensors))
