"""The refusal, before a run starts, of `local` settings that its clients would fail on."""

import torch

from conf.schema import Settings, SettingsError
from strategies.algorithm import Algorithm
from workloads.module import FlatModel
from workloads.optimizer import create_optimizer, enable_gradient_checkpointing
from workloads.privacy_check import require_private_model


def check_local_training(settings: Settings, algorithm: Algorithm, model: FlatModel) -> None:
    local, strategy = settings.local, f"strategy={settings.strategy['name']}"
    if settings.privacy.epsilon is not None:
        require_private_model(model.module)
    if algorithm.assumes_sgd and (local.optimizer != "sgd" or local.warmup_steps):
        key = "optimizer" if local.optimizer != "sgd" else "warmup_steps"
        raise SettingsError(
            f"{strategy} can't run with local.{key}={getattr(local, key)}: its rule assumes that "
            "an update is a sum of SGD steps at one rate. Use local.optimizer=sgd and "
            "local.warmup_steps=0, or a strategy such as diloco, fedavg, fedams or fedprox"
        )
    if local.optimizer != "sgd":
        weights = [torch.ones([2] * len(shape)) for shape in model.shapes]
        for weight in weights:
            weight.grad = weight.clone()
        try:
            create_optimizer(local.optimizer, weights, local.get_arguments()).step()
        except (TypeError, ValueError, RuntimeError) as error:
            raise SettingsError(
                f"local.optimizer={local.optimizer} can't be used: {error}"
            ) from error
    if local.gradient_checkpointing:
        try:
            enable_gradient_checkpointing(model.module)
        except ValueError as error:
            raise SettingsError(f"local.gradient_checkpointing can't be used: {error}") from error
