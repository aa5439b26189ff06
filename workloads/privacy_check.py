"""The refusal of models that `privacy.epsilon` can't protect."""

from torch import nn


def require_private_model(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        problem = None
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            problem = (
                "mixes the examples of a batch: replace it with torch.nn.GroupNorm, as "
                "model=resnet18_gn does"
            )
        elif getattr(layer, "track_running_stats", False):
            problem = "keeps statistics of the data: give it track_running_stats=False"
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            problem = "rescales the rows that the data selects: give it max_norm=None"
        if problem:
            raise ValueError(
                f"privacy.epsilon can't protect this model. Its {type(layer).__name__} {name!r} "
                + problem
            )
