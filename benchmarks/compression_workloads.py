"""Seeded workloads for compression_bytes.py that are not image classifiers.

The controller was tuned on `Ratings` and `Surface`, and its margins on `Series` with seed 0.
"""

import ast
import csv
import math
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

USER_COUNT, ITEM_COUNT = 1000, 500
VOCABULARY_SIZE = 5000
PACKAGES = ("asyncio", "email", "logging", "multiprocessing", "tkinter", "unittest")


class Ratings(TensorDataset):
    """Ratings of rank 4 for (user, item) pairs. Each user belongs to one of four sites."""

    def __init__(self, count: int = 40_000) -> None:
        generator = torch.Generator().manual_seed(0)
        sizes = USER_COUNT, ITEM_COUNT
        user_factors, item_factors = (torch.randn(size, 4, generator=generator) for size in sizes)
        users, items = (torch.randint(size, (count,), generator=generator) for size in sizes)
        products = (user_factors[users] * item_factors[items]).sum(1)
        ratings = 3 + 0.5 * products + 0.1 * torch.randn(count, generator=generator)
        super().__init__(torch.stack([users, items], 1), ratings)
        self.groups = [f"site{user % 4}" for user in users.tolist()]


class Factorization(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USER_COUNT, width), nn.Embedding(ITEM_COUNT, width)
        self.mean = nn.Parameter(torch.zeros(1))
        nn.init.normal_(self.users.weight, std=0.1)
        nn.init.normal_(self.items.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        users, items = pairs.long().unbind(1)
        return (self.users(users) * self.items(items)).sum(1, keepdim=True) + self.mean


class Surface(TensorDataset):
    """A smooth function of 10 inputs, with little noise."""

    def __init__(self, count: int = 10_000) -> None:
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(count, 10, generator=generator)
        y = torch.sin(x[:, 0] * x[:, 1]) + 0.5 * x[:, 2] ** 2 + x[:, 3] + 0.5 * x[:, 4]
        super().__init__(x, 0.5 * y + 0.02 * torch.randn(count, generator=generator))


class Clicks(TensorDataset):
    """Sets of 8 tokens with Zipf frequencies, in another order at each of 20 sites."""

    def __init__(self, count: int = 40_000) -> None:
        generator = torch.Generator().manual_seed(0)
        frequencies = 1 / torch.arange(10, VOCABULARY_SIZE + 10)
        ranks = torch.multinomial(frequencies, 8 * count, True, generator=generator).view(count, 8)
        sites = torch.arange(count) % 20
        tokens = (ranks + 100 * sites[:, None]) % VOCABULARY_SIZE
        effects = torch.randn(VOCABULARY_SIZE, 4, generator=generator)
        probabilities = (2 * effects[tokens].sum(1)).softmax(1)
        super().__init__(tokens, torch.multinomial(probabilities, 1, generator=generator)[:, 0])
        self.groups = [f"site{site}" for site in sites.tolist()]


class TokenClassifier(nn.Module):
    def __init__(self, out_features: int, width: int = 16) -> None:
        super().__init__()
        self.tokens = nn.EmbeddingBag(VOCABULARY_SIZE, width, mode="sum")
        self.head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, out_features))
        nn.init.normal_(self.tokens.weight, std=0.05)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.tokens(tokens.long()))


class Series(TensorDataset):
    """16 noisy samples of two sinusoids, and the next 4. Each of six sites has its own periods."""

    def __init__(self, count: int = 4800) -> None:
        generator = torch.Generator().manual_seed(0)
        sites = torch.arange(count) % 6
        amplitudes, phases, jitters = torch.rand(3, count, 2, 1, generator=generator)
        periods = (1 + 0.15 * (sites.view(-1, 1, 1) + jitters)) * torch.tensor([[6.0], [17.0]])
        waves = (0.5 + amplitudes) * torch.sin(2 * math.pi * (torch.arange(20) / periods + phases))
        series = waves.sum(1) + 0.05 * torch.randn(count, 20, generator=generator)
        super().__init__(series[:, :16], series[:, 16:])
        self.groups = [f"site{site}" for site in sites.tolist()]


class Forecaster(nn.Module):
    def __init__(self, out_features: int, width: int = 64) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, width, batch_first=True), nn.Linear(width, out_features)

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.lstm(series[..., None])[0][:, -1])


class Shapes(TensorDataset):
    """Noisy 16x16 images of a disc and a square of equal brightness, labelled by pixel."""

    def __init__(self, count: int = 1200) -> None:
        generator = torch.Generator().manual_seed(0)
        masks, pixels = torch.zeros(count, 16, 16, dtype=torch.int64), torch.arange(16)
        for label, norm in ((1, 2), (2, math.inf)):
            x, y, size = torch.rand(3, count, 1, 1, generator=generator)
            offsets = torch.broadcast_tensors(pixels - 2 - 12 * x, pixels[:, None] - 2 - 12 * y)
            masks[torch.stack(offsets).norm(norm, dim=0) < 2.5 + 2 * size] = label
        images = (masks > 0) + 0.3 * torch.randn(masks.shape, generator=generator)
        super().__init__(images[:, None], masks)


class UNet(nn.Module):
    def __init__(self, out_features: int, width: int = 16) -> None:
        super().__init__()

        def build_block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())

        self.stem = build_block(1, width)
        self.body = nn.Sequential(
            build_block(width, 2 * width, 2),
            build_block(2 * width, 2 * width),
            build_block(2 * width, 2 * width),
            nn.ConvTranspose2d(2 * width, width, 2, 2),
        )
        self.head = nn.Sequential(build_block(width, width), nn.Conv2d(width, out_features, 1))

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        return self.head(features + self.body(features))


def write_docstrings(path: Path, count_per_package: int = 100) -> None:
    """Write a CSV file of docstrings' first lines from Python's library, labelled by package."""
    rows = []
    for package in PACKAGES:
        files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
        docstrings = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef))
        lines = list(dict.fromkeys(text.partition("\n")[0] for text in docstrings if text))
        stride = max(1, len(lines) // count_per_package)
        rows += [(line, package) for line in lines[::stride][:count_per_package]]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
