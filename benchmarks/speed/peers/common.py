"""What every peer shares: the case from `compare.py`, its data, and fedcams's models."""

import gzip
import json
import os
import random
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from transformer import RowTransformer

# Last, because from Python 3.14 the standard library has a `compression` of its own.
sys.path.append(str(Path(__file__).parents[3]))

from workloads.models import resnet, small
from workloads.source import Description

case = SimpleNamespace(**json.loads(os.environ["CASE"]))
CORE_COUNT = len(os.sched_getaffinity(0))
MEAN, STD = 0.2860, 0.3530
EVALUATION_BATCH = 1000 if case.model == "mlp" else 100
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(case.seed)


def build_model():
    builders = {"mlp": small.mlp, "cnn": small.cnn, "resnet18": resnet.resnet18}
    builders["transformer"] = lambda _: RowTransformer()
    model = builders[case.model](Description(input_shape=(1, 28, 28), outputs=10, classes=None))
    if case.channels_last:
        model.to(memory_format=torch.channels_last)
    if case.compiled:
        model.compile()
    return model


def read_arrays(split):
    def read_file(name, header):
        content = gzip.decompress(Path(case.data, f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return read_file("images-idx3", 16).reshape(-1, 1, 28, 28), read_file("labels-idx1", 8)


@cache
def load_tensors(split):
    images, labels = read_arrays(split)
    scaled = torch.from_numpy(images.astype(np.float32)).sub_(255 * MEAN).div_(255 * STD)
    return scaled, torch.from_numpy(labels.astype(np.int64))


@cache
def load_partitions():
    return torch.from_numpy(np.load(case.partitions))


def shuffle_examples(client):
    partition = load_partitions()[client]
    order = partition[torch.randperm(len(partition))]
    return tuple(tensor.index_select(0, order) for tensor in load_tensors("train"))


def iterate_train_batches(client):
    return zip(*(tensor.split(case.batch_size) for tensor in shuffle_examples(client)), strict=True)


def iterate_test_batches():
    return zip(*(tensor.split(EVALUATION_BATCH) for tensor in load_tensors("t10k")), strict=True)


def train_model(model, batches):
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), case.lr)
    for inputs, targets in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


@torch.no_grad()
def evaluate_model(model, batches):
    model.eval()
    pairs = [(model(inputs), targets) for inputs, targets in batches]
    outputs, targets = map(torch.cat, zip(*pairs, strict=True))
    accuracy = (outputs.argmax(1) == targets).float().mean()
    return float(torch.nn.functional.cross_entropy(outputs, targets)), float(accuracy)


def append_metrics(loss, accuracy):
    with Path(case.output, "metrics.jsonl").open("a") as file:
        print(json.dumps({"test_loss": loss, "test_accuracy": accuracy}), file=file)
