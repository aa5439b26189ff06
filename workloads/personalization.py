"""The part of a model that travels, beside `local.personalized_parameters`, which don't."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import compress

import torch
from torch import Tensor, nn

from workloads.data.agreement import format_list
from workloads.module import COMPILED_PREFIX, FlatModel

_NORM_TYPES = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def _find_personalized_ids(module: nn.Module, patterns: Sequence[str | int]) -> set[int]:
    tensors = {
        name.replace(COMPILED_PREFIX, ""): tensor
        for name, tensor in module.state_dict(keep_vars=True).items()
    }
    ids = set()
    for pattern in map(str, patterns):
        matches = [
            t for n, t in tensors.items() if fnmatchcase(n, pattern) or n.startswith(f"{pattern}.")
        ]
        if pattern == "norms":
            norms = (layer for layer in module.modules() if isinstance(layer, _NORM_TYPES))
            matches += [t for layer in norms for t in layer.state_dict(keep_vars=True).values()]
        if not matches:
            raise ValueError(
                f"local.personalized_parameters has {pattern!r}, which matches no tensor of the "
                f"model: {format_list(list(tensors), 12)}"
            )
        ids |= set(map(id, matches))
    return ids


class SharedModel:
    """A `FlatModel` without its personalized tensors. With none, every method is the identity."""

    def __init__(self, model: FlatModel, patterns: Sequence[str | int]) -> None:
        """`model` has its initial weights, from which each site's personalized tensors start."""
        self._model, self.is_personalized = model, bool(patterns)
        ids = _find_personalized_ids(model.module, patterns) if patterns else set()
        is_shared = [id(parameter) not in ids for parameter in model.parameters]
        self._is_buffer_shared = [id(buffer) not in ids for buffer in model.get_live_buffers()]
        self.shapes = tuple(compress(model.shapes, is_shared))
        if not self.shapes:
            raise ValueError("local.personalized_parameters leaves no parameter to federate")
        if patterns:
            sizes = torch.tensor([parameter.numel() for parameter in model.parameters])
            self._mask = torch.tensor(is_shared).repeat_interleave(sizes).to(model.state_device)
            self._initial_state = self.get_personal_state(
                model.copy_weights(), model.copy_buffers()
            )

    def copy_weights(self) -> Tensor:
        return self.select_vector(self._model.copy_weights())

    def copy_buffers(self) -> list[Tensor]:
        return self.select_buffers(self._model.copy_buffers())

    def select_vector(self, vector: Tensor) -> Tensor:
        return vector[self._mask] if self.is_personalized else vector

    def select_buffers(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        return list(compress(buffers, self._is_buffer_shared))

    def get_personal_state(self, vector: Tensor, buffers: Sequence[Tensor]) -> dict[str, Tensor]:
        flags = enumerate(self._is_buffer_shared)
        state = {str(index): buffers[index] for index, is_shared in flags if not is_shared}
        return state | {"weights": vector[~self._mask]}

    def expand_vector(self, shared: Tensor, base: Tensor) -> Tensor:
        """Return the full vector that has `base`'s values in its personalized part."""
        return base.masked_scatter(self._mask, shared)

    def merge_state(
        self, vector: Tensor, buffers: Sequence[Tensor], state: Mapping[str, Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the full model. An empty personal `state` stands for the initial one."""
        if not self.is_personalized:
            return vector, buffers
        state = {
            name: t.to(self._mask.device) for name, t in (state or self._initial_state).items()
        }
        base = (
            state["weights"]
            .new_zeros(len(self._mask))
            .masked_scatter_(~self._mask, state["weights"])
        )
        shared_buffers = iter(buffers)
        return self.expand_vector(vector.to(base.device), base), [
            next(shared_buffers) if is_shared else state[str(index)]
            for index, is_shared in enumerate(self._is_buffer_shared)
        ]
