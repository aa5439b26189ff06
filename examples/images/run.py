"""Fine-tune a pretrained ResNet-18 on three shops' directories of product photos.

    python examples/images/run.py [KEY=VALUE ...]

Needs the `hf` extra. The photos are from Fashion-MNIST (Xiao, Rasul and Vollgraf; MIT licence):
Debian's dataset-fashion-mnist has them, and without that package they are downloaded.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import fedcams

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
CLASSES = {1: "trouser", 3: "dress", 5: "sandal", 7: "sneaker", 8: "bag"}
SHOPS = {"north": (1, 3, 8), "south": (5, 7, 8), "west": (1, 3, 5, 7)}
PHOTO_COUNT = 30


def load_fashion_mnist() -> tuple[np.ndarray, np.ndarray]:
    if not DEBIAN_DIRECTORY.exists():
        from torchvision.datasets import FashionMNIST

        dataset = FashionMNIST("runs", train=False, download=True)
        return dataset.data.numpy(), dataset.targets.numpy()
    images, labels = (
        np.frombuffer(
            gzip.decompress((DEBIAN_DIRECTORY / name).read_bytes()), np.uint8, offset=header
        )
        for name, header in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    return images.reshape(-1, 28, 28), labels


Path("runs").mkdir(exist_ok=True)
run_directory = Path(tempfile.mkdtemp(prefix="images-", dir="runs"))
images, labels = load_fashion_mnist()
for shop_index, (shop, shop_labels) in enumerate(SHOPS.items()):
    for label in shop_labels:
        (directory := run_directory / "photos" / shop / CLASSES[label]).mkdir(parents=True)
        for index in np.flatnonzero(labels == label)[shop_index * PHOTO_COUNT :][:PHOTO_COUNT]:
            Image.fromarray(images[index]).save(directory / f"{index}.png")

overrides = [
    *("data=folder", f"data.path={run_directory / 'photos'}", "data.size=64", "partition=natural"),
    *("model=hf", "model.pretrained=microsoft/resnet-18", "strategy=fedavg"),
    *(
        "local.epochs=1",
        "local.batch_size=16",
        "local.lr=0.01",
        "rounds=6",
        f"output={run_directory}",
    ),
]
if status := subprocess.call([sys.executable, "-m", "fedcams", "run", *overrides, *sys.argv[1:]]):
    sys.exit(status)

Image.fromarray(images[labels == 1][-1]).save(run_directory / "new.png")
print(
    "A new photo of trousers:",
    fedcams.load_model(run_directory).predict(run_directory / "new.png").labels[0],
)
