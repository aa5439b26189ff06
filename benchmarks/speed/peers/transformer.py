"""A model that no CPU path was tuned on."""

import torch
from torch import nn


class RowTransformer(nn.Module):
    """An image's 28 rows as tokens, through two encoder layers: 70,000 parameters."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding, self.head = nn.Linear(28, width), nn.Linear(width, 10)
        self.positions = nn.Parameter(0.02 * torch.randn(28, width))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(2))
        )

    def forward(self, images):
        return self.head(self.blocks(self.embedding(images[:, 0]) + self.positions).mean(1))
