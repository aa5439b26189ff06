"""A `torch.optim.Optimizer` on a local model's weights, with its state as named tensors."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from conf.schema import Local
from strategies.algorithm import State
from workloads.optimizer import create_optimizer

_JSON_KEY = "json"
"""The entries of the state that are not tensors, as UTF-8."""
_GROUP = "group"


class TorchOptimizer:
    """It lasts for one job. The keys of its state are `INDEX/NAME` and `group/NAME`."""

    def __init__(self, local: Local, weights: Sequence[Tensor], state: State) -> None:
        """`state` is not modified: if the server discards the reply, the client needs it again."""
        self._optimizer = create_optimizer(local.optimizer, weights, local.get_arguments())
        if not state:
            return
        values = json.loads(state[_JSON_KEY].cpu().numpy().tobytes())
        values |= {key: tensor.clone() for key, tensor in state.items() if key != _JSON_KEY}
        state_dict = self._optimizer.state_dict()
        for key, value in sorted(values.items()):
            owner, _, name = key.partition("/")
            if owner == _GROUP:
                state_dict["param_groups"][0][name] = value
            else:
                state_dict["state"].setdefault(int(owner), {})[name] = value
        self._optimizer.load_state_dict(state_dict)

    def apply_gradients(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor], lr: float
    ) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.contiguous()  # Fused kernels assume the weight's layout.
        try:
            self._optimizer.step()
        finally:
            self._optimizer.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        state_dict = self._optimizer.state_dict()
        # Some optimisers keep a step count or an adapted rate in their group.
        group, defaults = state_dict["param_groups"][0], self._optimizer.defaults
        changed = {
            name: value
            for name, value in group.items()
            if name not in ("params", "lr") and (name not in defaults or value != defaults[name])
        }
        tensors: dict[str, Tensor] = {}
        others: dict[str, Any] = {}
        for owner, entries in {**state_dict["state"], _GROUP: changed}.items():
            for name, value in entries.items():
                if isinstance(value, Tensor):
                    tensors[f"{owner}/{name}"] = value
                elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
                    raise ValueError(
                        f"local.optimizer has nested tensors in its state {name!r}, which a site "
                        "can't store between rounds"
                    )
                else:
                    others[f"{owner}/{name}"] = value
        text = bytearray(json.dumps(others, sort_keys=True).encode())
        return tensors | {_JSON_KEY: torch.frombuffer(text, dtype=torch.uint8)}
