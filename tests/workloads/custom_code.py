"""Custom Datasets, models, metrics and plug-ins, for use as `_target_`s."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import fedcams


class Points(torch.utils.data.Dataset):
    """The class is the sign of the first coordinate."""

    def __init__(self, train, noise=0.0, width=2):
        self.x, self.noise = torch.randn(300 if train else 100, width), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        jitter = random.random() + np.random.rand() + torch.rand(())
        return self.x[index] + self.noise * jitter, int(self.x[index, 0] > 0)


class Records(Points):
    """Dictionaries, with the regression target 2a - b."""

    def __getitem__(self, index):
        a, b = self.x[index].double().numpy()
        return {"a": a, "b": b, "name": f"row {index}", "target": 2 * a - b}


class Named(torch.utils.data.Dataset):
    def __init__(self, names):
        self.classes = names

    def __len__(self):
        return len(self.classes)

    def __getitem__(self, index):
        return np.zeros(3, np.float32), index


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)

    def forward(self, a, b):
        return {"logits": self.linear(torch.stack([a, b], dim=1))}


class ByDictionary(ByKeyword):
    def forward(self, batch):
        return super().forward(**batch)["logits"][:, 0], "something else"


def create_dropout_model(in_features, num_classes):
    return nn.Sequential(nn.Linear(in_features, 8), nn.Dropout(0.2), nn.Linear(8, num_classes))


def create_single_logit_model():
    return nn.LazyLinear(1)


def count_examples(outputs, targets):
    return len(targets)


def compute_max_error(outputs, targets):
    return (outputs - targets).abs().max()


class AbsoluteErrorTask(fedcams.Task):
    def loss(self, outputs, targets):
        return (outputs.flatten() - targets).abs().mean()


@dataclass(frozen=True, kw_only=True)
class Stride(fedcams.Algorithm):
    def step(self, x, state, cohort, round):
        return x + self.server_lr, state


class Half:
    def encode(self, vector, layout, *, seed, round):
        return vector.half().cpu().numpy().tobytes()

    def decode(self, payload, layout, *, seed):
        if len(payload) != 2 * layout.size:
            raise fedcams.WireError("the upload has the wrong length")
        return torch.from_numpy(np.frombuffer(payload, np.float16).astype(np.float32))


def half():
    return fedcams.Scheme(upload=Half(), error_feedback=True)


@dataclass(frozen=True)
class Parity(fedcams.Source):
    def describe(self, surveys):
        return fedcams.Description(input_shape=(1,), outputs=2, classes=("even", "odd"))

    def load(self, description, device):
        labels = torch.arange(60, device=device) % 2
        examples = fedcams.TensorExamples(2.0 * labels[:, None] - 1, labels)
        return fedcams.Data(train=examples, test=examples)
