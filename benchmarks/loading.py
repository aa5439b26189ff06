"""Time the readers of users' files, beside the library that each one uses.

python benchmarks/loading.py tables|images|streaming
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from PIL import Image

from workloads.data.folder import ImageFolder
from workloads.data.table.source import Tables
from workloads.device import retain_freed_memory
from workloads.source import Data, Source


def measure_best(repeat_count: int, *actions: Callable[[], object]) -> list[list[float]]:
    """Return each action's minimum wall and CPU time. They are interleaved, to share the noise."""

    def measure_seconds(action: Callable[[], object]) -> tuple[float, float]:
        start, cpu_start = time.perf_counter(), time.process_time()
        action()
        return time.perf_counter() - start, time.process_time() - cpu_start

    return np.min(
        [[measure_seconds(action) for action in actions] for _ in range(repeat_count)], axis=0
    ).tolist()


def load_data(source: Source) -> Data:
    """Survey, describe and load, as a run does before its first batch."""
    return source.load(source.describe({"site": source.survey()}), torch.device("cpu"))


def create_table(rows: int) -> pl.DataFrame:
    """An identifier, ten numbers (one with missing values), two categories and a label."""
    rng = np.random.default_rng(0)
    numbers = {f"x{column}": rng.normal(50, 20, rows).round(4) for column in range(10)}
    numbers["x0"][rng.random(rows) < 0.05] = np.nan
    categories = {
        name: pl.Series([f"{name}-{n}" for n in range(count)]).gather(rng.integers(0, count, rows))
        for name, count in (("colour", 5), ("region", 40), ("label", 3))
    }
    return pl.DataFrame({"id": np.arange(rows), **numbers, **categories}).fill_nan(None)


def create_wide_table(rows: int) -> pl.DataFrame:
    """4,000 numbers and a label."""
    frame = pl.DataFrame(np.random.default_rng(0).normal(50, 20, (rows, 4000)).round(4))
    return frame.with_columns(label=pl.Series(["a", "b"] * (rows // 2)))


def measure_tables(directory: Path) -> None:
    german = {"separator": ";", "decimal_comma": True}
    formats = {
        "csv": (pl.DataFrame.write_csv, pl.read_csv),
        "csv with decimal commas": (
            partial(pl.DataFrame.write_csv, **german),
            partial(pl.read_csv, **german),
        ),
        "parquet": (pl.DataFrame.write_parquet, pl.read_parquet),
    }
    path = directory / "table"
    for frame in (create_table(1_000_000), *map(create_wide_table, (2000, 10_000))):
        for format_name, (write, read) in formats.items():
            write(frame, path)
            actions = partial(read, path), partial(load_data, Tables(path=str(path)))
            (reference, reference_cpu), (actual, actual_cpu) = measure_best(3, *actions)
            print(
                f"{frame.height:>9,} x {frame.width:<5,} {format_name}: {actual:.2f} s, "
                f"{actual / reference:.2f}x Polars ({actual_cpu / reference_cpu:.2f}x in CPU time)"
            )


def write_photos(directory: Path, count: int) -> None:
    """JPEGs of 500 x 375, as in ImageNet. Links to 20 files save the time to write them."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = directory / f"class{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < 20:
            noise = Image.fromarray(rng.integers(0, 256, (94, 125, 3), np.uint8))
            noise.resize((500, 375)).save(path, quality=90)
        else:
            path.hardlink_to(path.with_stem(str(index % 20)))


def measure_images(directory: Path) -> None:
    for count in (200, 2000):
        write_photos(root := directory / str(count), count)
        sources = (ImageFolder(path=str(root), memory=memory) for memory in (1, 0))
        (in_memory, _), (streamed, _) = measure_best(
            2, *(partial(load_data, source) for source in sources)
        )
        print(
            f"{count:>5,} images: {in_memory:.3f} s into memory, {streamed:.3f} s before streaming"
        )


def measure_streaming(directory: Path) -> None:
    from torchvision.models import resnet18

    write_photos(directory, 200)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = resnet18(num_classes=2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for size, count in ((64, 128), (224, 128)):
        source = ImageFolder(path=str(directory), size=size, memory=0, augment=True)
        train = source.load(source.describe({"site": source.survey()}), device).train
        wait_seconds, start = 0.0, time.perf_counter()
        request_time = start
        for inputs, targets in train.iterate_batches(torch.arange(count), 32, torch.Generator()):
            wait_seconds += time.perf_counter() - request_time
            loss = torch.nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
            request_time = time.perf_counter()
        fraction = wait_seconds / (request_time - start)
        print(
            f"{count} images at {size} px on {device}: waits {fraction:.1%} of "
            f"{request_time - start:.1f} s"
        )


def main() -> None:
    parts = {"tables": measure_tables, "images": measure_images, "streaming": measure_streaming}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    logging.disable()
    retain_freed_memory()  # As a run does.
    with tempfile.TemporaryDirectory() as directory:
        parts[parser.parse_args().part](Path(directory))


if __name__ == "__main__":
    main()
