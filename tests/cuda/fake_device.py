"""A PyTorch device that computes on the CPU, enforces a GPU's rules, and counts host reads.

Importing it registers the device for the rest of the process, so tests run it in a subprocess.
"""

import threading
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils import backend_registration

aten = torch.ops.aten
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_COPY_OPERATORS = (aten.copy_, aten._to_copy)
_INDEX_OPERATORS = (aten.index, aten.index_put_, aten._index_put_impl_)
_HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _DeviceModule(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("fake", _DeviceModule())
DEVICE = torch.device("fake", 0)


@dataclass
class HostReads:
    """The size of each read that made a thread wait for the device, by the thread's name."""

    byte_counts: dict = field(default_factory=dict)

    def record(self, byte_count):
        name = threading.current_thread().name.partition("_")[0]
        self.byte_counts.setdefault(name, []).append(byte_count)


HOST_READS = HostReads()


def _point_at(tensor, storage, like):
    geometry = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *geometry)


def _alias_on_host(tensor):
    storage = getattr(tensor.untyped_storage(), "host_storage", None)
    storage = torch.UntypedStorage() if storage is None else storage
    return _point_at(torch.empty(0, dtype=tensor.dtype), storage, tensor)


def _alias_on_device(tensor, target=None):
    host_storage = tensor.untyped_storage()
    address, size = host_storage.data_ptr(), host_storage.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, size)
    storage.host_storage = host_storage
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point_at(target, storage, tensor)


def _map_tensors(function, value):
    """Like `tree_map_only` for an operator's arguments and results, and several times as fast."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _check_devices(operator, args, kwargs):
    """CUDA accepts a CPU tensor only in a copy, as an index, or as a scalar that it reads."""
    if operator.overloadpacket in _COPY_OPERATORS:
        return
    if operator.overloadpacket in _INDEX_OPERATORS and args[0].device == DEVICE:
        args = (args[0], *args[2:])
    output = args[0] if operator._schema.is_mutable else kwargs.get("out")
    for value in (*args, *kwargs.values()):
        for leaf in value if isinstance(value, list | tuple) else (value,):
            is_cpu = isinstance(leaf, torch.Tensor) and leaf.is_cpu
            if type(leaf) is torch.Generator or (is_cpu and (leaf.dim() or leaf is output)):
                raise RuntimeError(f"{operator} got arguments on both {DEVICE} and the CPU")


def _record_host_read(operator, args, kwargs):
    if operator.overloadpacket in _COPY_OPERATORS:
        is_in_place = operator.overloadpacket is aten.copy_
        source = args[is_in_place]
        target_device = args[0].device if is_in_place else kwargs.get("device") or source.device
        if source.device == DEVICE and target_device.type == "cpu":
            HOST_READS.record(source.nbytes)
    elif operator.overloadpacket in _INDEX_OPERATORS:
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            HOST_READS.record(8)
    elif not _HOST_READ_TAGS.isdisjoint(operator.tags):
        HOST_READS.record(8)


def _run_operator(operator, *args, **kwargs):
    _check_devices(operator, args, kwargs)
    if operator.is_view or operator.overloadpacket is aten.set_:
        return operator.redispatch(_CPU_KEYS, *args, **kwargs)
    _record_host_read(operator, args, kwargs)
    inputs = []

    def unwrap_tensor(tensor):
        inputs.append((tensor if tensor.is_cpu else _alias_on_host(tensor), tensor))
        return inputs[-1][0]

    def wrap_tensor(tensor):
        for alias, original in inputs:
            if tensor is alias:
                is_resized = original.shape != tensor.shape
                return _alias_on_device(tensor, original) if is_resized else original
        return tensor if kwargs.get("device") == torch.device("cpu") else _alias_on_device(tensor)

    host_args = _map_tensors(unwrap_tensor, args)
    host_kwargs = {name: _map_tensors(unwrap_tensor, value) for name, value in kwargs.items()}
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    return _map_tensors(wrap_tensor, operator(*host_args, **host_kwargs))


def _register_operators(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    generic_names = ("copy_", "_to_copy", "convolution", "convolution_backward")
    for qualified_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified_name.removeprefix("aten::").partition(".")
        if "::" in name or has_kernel(qualified_name, "CompositeImplicitAutograd"):
            continue
        if name in generic_names or has_kernel(qualified_name, "CPU"):
            operator = getattr(getattr(aten, name), overload or "default")
            library.impl(operator, partial(_run_operator, operator), "PrivateUse1")
    return library


_LIBRARY = _register_operators(torch.library.Library("aten", "IMPL"))
