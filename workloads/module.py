"""Running an `nn.Module`: its flat parameter vector, its arguments and its random generators."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from workloads.device import get_state_device
from workloads.frozen_base import (
    BASE_DIGEST_KEY,
    compute_digest,
    get_frozen_base,
    restore_frozen_base,
)
from workloads.source import Tree
from workloads.tensors import map_tensors

COMPILED_PREFIX = "_orig_mod."
GENERATOR_LOCK = threading.RLock()
"""Guards PyTorch's global generators. Without it, dropout would depend on thread timing."""


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def use_seeded_generators(device: torch.device) -> Iterator[None]:
    with GENERATOR_LOCK:
        seed_generators(0, device)
        yield


def get_generator_states(device: torch.device) -> list[list[int]]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.tolist() for state in states]


def _move_module(module: nn.Module, device: torch.device) -> nn.Module:
    """On some backends `Module.to` creates new parameters, which would untie shared ones."""
    originals = dict(module.named_parameters(remove_duplicate=False))
    moved: dict[int, nn.Parameter] = {}
    for name, parameter in list(module.to(device).named_parameters(remove_duplicate=False)):
        if (shared := moved.setdefault(id(originals[name]), parameter)) is not parameter:
            parent, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(parent), attribute, shared)
    return module


class FlatModel:
    """A module as one float32 vector of its trainable parameters, and a list of its buffers.

    Tied parameters count once. Frozen ones are in neither.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, *, saves_frozen_base: bool = True
    ) -> None:
        """`saves_frozen_base` says whether the model's file has a PEFT model's base."""
        base = get_frozen_base(module)
        self._base_digest = compute_digest(base.values()) if base else None
        self._saves_frozen_base = saves_frozen_base
        self.module = _move_module(module, device)
        self.device, self.state_device = device, get_state_device(device)
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.parameter_names = list(trainable)
        self.parameters: list[Tensor] = list(trainable.values())
        if not self.parameters:
            raise ValueError("the model has no trainable parameter")
        if names := [name for name, p in trainable.items() if p.is_complex()]:
            raise ValueError(f"{names[0]} is a complex parameter: store it as pairs of real ones")
        self.shapes = tuple(tuple(p.shape) for p in self.parameters)
        self._sizes = [p.numel() for p in self.parameters]
        if sparse := [name for name, p in trainable.items() if p.layout != torch.strided]:
            raise ValueError(f"the parameter {sparse[0]} is sparse: train its values as a vector")
        state = get_dense_state(module)
        self._buffer_shapes = {name: b.shape for name, b in module.named_buffers() if name in state}

    def split_vector(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector` in the parameters' shapes."""
        parts = vector.split_with_sizes(self._sizes)
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    @torch.no_grad()
    def copy_weights(self) -> Tensor:
        return torch.cat([p.reshape(-1).float() for p in self.parameters]).to(self.state_device)

    def get_live_buffers(self) -> list[Tensor]:
        # Looked up each time, because `self.count = self.count + 1` replaces a module's buffer.
        buffers = [self.module.get_buffer(name) for name in self._buffer_shapes]
        for buffer, (name, shape) in zip(buffers, self._buffer_shapes.items(), strict=True):
            if buffer.shape != shape:
                raise ValueError(
                    f"the model's buffer {name} changes its shape from {tuple(shape)} to "
                    f"{tuple(buffer.shape)}, so it can't be averaged: register it with "
                    "persistent=False, or give it its final shape in the constructor"
                )
        return buffers

    def copy_buffers(self) -> list[Tensor]:
        return [
            buffer.detach().to(self.state_device, copy=True) for buffer in self.get_live_buffers()
        ]

    @torch.no_grad()
    def set_weights(self, vector: Tensor, buffers: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self.parameters, self.split_vector(vector.to(self.device)))
        for live, buffer in zip(self.get_live_buffers(), buffers, strict=True):
            live.copy_(buffer)

    def copy_state_dict(self, *, unwrap: bool = False) -> dict[str, Tensor]:
        """Return `get_dense_state` on the CPU, without shared storage.

        A digest replaces a PEFT model's frozen base, while that is as it was built. `unwrap` is
        for the model's file, whose keys lack the prefixes of `torch.compile` and `nn.DataParallel`.
        """
        module = unwrap_module(self.module) if unwrap else self.module
        state = get_dense_state(module)
        if self._base_digest is not None and not (unwrap and self._saves_frozen_base):
            base = get_frozen_base(module)
            if compute_digest(base.values()) == self._base_digest:
                state = {key: tensor for key, tensor in state.items() if key not in base}
                state[BASE_DIGEST_KEY] = torch.tensor(list(self._base_digest), dtype=torch.uint8)
        return {
            name.replace(COMPILED_PREFIX, "") if unwrap else name: tensor.detach().to(
                "cpu", copy=True, memory_format=torch.contiguous_format
            )
            for name, tensor in state.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """If `state` has the frozen base, as in a run of release 0.1.0, later copies have it."""
        load_dense_state(self.module, state)
        if BASE_DIGEST_KEY not in state:
            self._base_digest = None


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def get_dense_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict` without sparse tensors and other objects.

    Those count as constants that the constructor creates, and are neither sent nor stored.
    """
    return {name: value for name, value in module.state_dict().items() if _is_dense(value)}


def load_dense_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Raise `RuntimeError` unless `state` has the keys and shapes of `get_dense_state`."""
    constants = {name: v for name, v in module.state_dict().items() if not _is_dense(v)}
    module.load_state_dict(constants | restore_frozen_base(module, state))


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers of `torch.compile` and `nn.DataParallel`."""
    name = "module" if isinstance(module, nn.DataParallel) else "_orig_mod"
    return unwrap_module(module.get_submodule(name)) if name in module._modules else module


class SingleExampleError(ValueError):
    """Batch normalisation without running statistics got a batch of one example."""


@dataclass(frozen=True)
class ForwardSignature:
    parameter_names: tuple[str, ...]
    has_variadic_parameter: bool
    has_single_positional_parameter: bool

    def takes_whole_dictionary(self, inputs: Mapping[str, Any]) -> bool:
        return self.has_single_positional_parameter and self.parameter_names[0] not in inputs

    def find_unused_keys(self, inputs: Mapping[str, Any]) -> list[str]:
        """Return the keys of lists and dictionaries for which `forward` has no parameter.

        They are metadata, such as a bounding box. A tensor without a parameter raises TypeError.
        """
        if self.has_variadic_parameter or self.takes_whole_dictionary(inputs):
            return []
        return [
            key
            for key, value in inputs.items()
            if key not in self.parameter_names and not isinstance(value, Tensor)
        ]


def get_forward_signature(model: nn.Module) -> ForwardSignature:
    return _inspect_forward(type(unwrap_module(model)).forward)


@cache
def _inspect_forward(forward: Callable[..., Any]) -> ForwardSignature:
    _, *parameters = inspect.signature(forward).parameters.values()
    kinds = [parameter.kind for parameter in parameters]
    return ForwardSignature(
        parameter_names=tuple(parameter.name for parameter in parameters),
        has_variadic_parameter=inspect.Parameter.VAR_KEYWORD in kinds,
        has_single_positional_parameter=kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD],
    )


def call_model(model: nn.Module, inputs: Tree) -> Tree:
    """Call `model` on `inputs`, with floating-point tensors cast to its parameters' dtype.

    A tuple or dictionary is unpacked into arguments, unless `forward` takes it as its only one.
    """
    dtype = next(model.parameters()).dtype
    inputs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    arguments: tuple[Tree, ...] = (inputs,)
    keywords = {}
    if type(inputs) is tuple and not get_forward_signature(model).has_single_positional_parameter:
        arguments = inputs
    elif isinstance(inputs, Mapping):
        signature = get_forward_signature(model)
        if not signature.takes_whole_dictionary(inputs):
            unused_keys = signature.find_unused_keys(inputs)
            arguments, keywords = (), {k: v for k, v in inputs.items() if k not in unused_keys}
    try:
        return model(*arguments, **keywords)
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise SingleExampleError(f"{error}: set local.batch_size=2 or more") from error


# Below this many multiplications, setting up a oneDNN product costs more than it saves.
_MIN_ONEDNN_MULTIPLICATIONS = 1 << 20
# A smaller product stays in the cache, so adding it in a second pass costs little.
_MIN_FUSED_VALUE_COUNT = 1 << 16
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def _prefers_onednn(multiplication_count: int) -> bool:
    """PyTorch gives products to MKL, which leaves AMD's AVX-512 unused."""
    return _HAS_AVX512 and multiplication_count >= _MIN_ONEDNN_MULTIPLICATIONS


def add_product(target: Tensor, left: Tensor, right: Tensor, *, scale: float) -> None:
    """target += scale * left @ right"""
    size = target.numel()
    if size < _MIN_FUSED_VALUE_COUNT or _prefers_onednn(size * right.shape[0]):
        target.add_(apply_linear(left, right.T), alpha=scale)
    else:
        target.addmm_(left, right, alpha=scale)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the faster library."""
    if not _prefers_onednn(x.numel() * weight.shape[0]):
        return nn.functional.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


class InferenceChain(nn.Module):
    """A chain whose images stay in oneDNN's blocked layout from one convolution to the next."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d):
                x = layer.forward(x if x.is_mkldnn else x.to_mkldnn())
            elif isinstance(layer, nn.Linear):
                x = apply_linear(x.to_dense(), layer.weight, layer.bias)
            elif isinstance(layer, nn.Flatten):
                x = layer.forward(x.to_dense())
            else:
                x = x.relu() if isinstance(layer, nn.ReLU) else layer.forward(x)
        return x.to_dense()
