"""Data as Flower's PyTorch quickstart loads it. Run as a script, it stores the data set first."""

from functools import cache
from pathlib import Path

import common
import datasets
from common import case
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, Normalize, ToTensor

DIRECTORY = Path(case.partitions).with_name(f"images-{case.examples}")
_transform = Compose([ToTensor(), Normalize((common.MEAN,), (common.STD,))])


def _transform_batch(batch):
    return {"image": [_transform(image) for image in batch["image"]], "label": batch["label"]}


@cache
def _load_split(name):
    return datasets.load_from_disk(DIRECTORY / name)


def _iterate_batches(split, batch_size, shuffle):
    loader = DataLoader(split.with_transform(_transform_batch), batch_size, shuffle)
    return ((batch["image"], batch["label"]) for batch in loader)


def iterate_train_batches(client):
    return _iterate_batches(
        _load_split("train").select(common.load_partitions()[client].tolist()),
        case.batch_size,
        True,
    )


def iterate_test_batches():
    return _iterate_batches(_load_split("t10k"), common.EVALUATION_BATCH, False)


if __name__ == "__main__" and not (DIRECTORY / "t10k").exists():
    from PIL import Image

    for name in ("train", "t10k"):
        images, labels = common.read_arrays(name)
        columns = {"image": [Image.fromarray(image[0]) for image in images], "label": labels}
        datasets.Dataset.from_dict(columns).save_to_disk(DIRECTORY / name)
