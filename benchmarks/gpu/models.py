"""Models that the GPU path was not tuned on."""

import torch
from torch import Tensor, nn


class VisionTransformer(nn.Module):
    """Patches of 4x4 pixels through six pre-norm blocks with dropout: 1.8 million parameters."""

    def __init__(self, out_features: int, width: int = 192, depth: int = 6) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.positions = nn.Parameter(0.02 * torch.randn(64, width))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 3, 2 * width, batch_first=True, norm_first=True)
                for _ in range(depth)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, out_features))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        logits: Tensor = self.head(self.blocks(tokens).mean(1))
        return logits
