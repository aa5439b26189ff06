"""CUDA graphs on the CPU, so that the stream pool's logic is tested without a GPU.

As on a GPU, a capture computes nothing, and a replay repeats the operators on the same memory with
the same Python numbers. Nothing is asynchronous.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    is_capturing = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def capture_begin(self, pool, capture_error_mode):
        self._calls, self._backups = [], {}
        Graph.is_capturing = True
        self.__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        arguments = args, kwargs or {}
        for storage in (tensor.untyped_storage() for tensor in list_tensors(arguments)):
            if storage.data_ptr() not in self._backups:
                self._backups[storage.data_ptr()] = storage, storage.clone()
        result = func(*args, **arguments[1])
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, result))
            self._calls.append((func, *aliases))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.is_capturing = False
        for storage, backup in self._backups.values():
            storage.copy_(backup)

    def replay(self):
        for func, (args, kwargs), result in self._calls:
            outputs = list_tensors(func(*args, **kwargs))
            for target, output in zip(list_tensors(result), outputs, strict=True):
                target.copy_(output)


class Stream:
    device = torch.device("cpu")

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        if Graph.is_capturing:
            raise RuntimeError("operation not permitted when stream is capturing")

    def query(self):
        return False


def emulate_cuda(monkeypatch):
    generator = SimpleNamespace(
        graphsafe_get_state=lambda: None, graphsafe_set_state=lambda _: None
    )
    replacements = {
        "CUDAGraph": Graph,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": lambda _: nullcontext(),
        "default_generators": {None: generator},
        "graph_pool_handle": lambda: (0, 0),
        "memory_allocated": lambda _: 0,
        "max_memory_allocated": lambda _: 1 << 20,
        "reset_peak_memory_stats": lambda _: None,
        "mem_get_info": lambda _: (16 << 30, 16 << 30),
    }
    monkeypatch.setattr("client_app.training.local_model._GRAPH_DEVICE_TYPES", ("cpu",))
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None, raising=False)
