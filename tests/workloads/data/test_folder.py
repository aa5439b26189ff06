from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from workloads.data import folder
from workloads.data.decoding import read_pixels
from workloads.data.images import StreamedImages
from workloads.source import DataError, Misfit

CPU = torch.device("cpu")
ImageFolder = partial(folder.ImageFolder, min_count=1)


def write(root, *names):
    rng = np.random.default_rng(0)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shape = (*rng.integers(5, 40, 2), 3)
        Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(root / name)
    return str(root)


def load(source):
    description = source.describe({"a": source.survey()})
    return description, source.load(description, CPU)


@pytest.mark.parametrize(
    "name, mode, colour, expected",
    [
        ("a.JPG", "RGB", (200, 100, 0), (200, 100, 0)),
        ("a.jpeg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("a.Png", "L", 90, (90, 90, 90)),
        ("a.png", "RGBA", (10, 20, 30, 0), (255, 255, 255)),
        ("a.png", "LA", (0, 128), (127, 127, 127)),
        ("a.png", "I;16", 32896, (128, 128, 128)),
        ("a.tif", "F", 0.2, (51, 51, 51)),
        ("a.bmp", "1", 1, (255, 255, 255)),
        ("a.gif", "P", (0, 0, 255), (0, 0, 255)),
        ("a.webp", "RGB", (0, 200, 0), (0, 200, 0)),
    ],
)
def test_each_mode_gives_the_colour_that_a_viewer_shows(tmp_path, name, mode, colour, expected):
    Image.new(mode, (70, 33), colour).save(tmp_path / name)
    pixels = read_pixels(str(tmp_path / name), name, (3, 8, 8))
    np.testing.assert_allclose(pixels.transpose(1, 2, 0), np.tile(expected, (8, 8, 1)), atol=4)


def test_a_phones_photo_follows_its_exif_orientation(tmp_path):
    upright = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    exif = Image.Exif()
    exif[0x0112] = 6  # "Turn me clockwise."
    upright.rotate(90).save(tmp_path / "a.png", exif=exif)
    assert read_pixels(str(tmp_path / "a.png"), "", (1, 8, 8)).ravel().tolist() == [*range(64)]


LAYOUTS = {
    "plain": (["cat/1.JPG", "cat/2.png", "dog/1.jpeg"], {}),
    "strays": (
        [
            "cat/1.jpg",
            "cat/2.jpg",
            "dog/1.jpg",
            "logo.png",
            ".cache/1.png",
            "cat/._1.jpg",
            "__MACOSX/cat/1.jpg",
        ],
        {},
    ),
    "subfolders": (["cat/1.jpg", "cat/more/2.jpg", "dog/1.jpg"], {}),
    "unpacked": (["pets/cat/1.jpg", "pets/cat/2.jpg", "pets/dog/1.jpg"], {}),
    "unlabelled test": (
        [
            "Train/cat/1.jpg",
            "Train/cat/2.jpg",
            "Train/dog/1.jpg",
            *(f"test/{n}.jpg" for n in range(5)),
        ],
        {},
    ),
    "owners": (["a/cat/1.jpg", "b/cat/2.jpg", "b/dog/1.jpg"], {"partition": "natural"}),
    "owners inside": (["cat/a/1.jpg", "cat/b/2.jpg", "dog/b/1.jpg"], {"class_level": 1}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_directory_layout_gives_the_same_classes(tmp_path, layout):
    names, settings = LAYOUTS[layout]
    source = ImageFolder(path=write(tmp_path, *names), holdout=0, **settings)
    (tmp_path / names[0]).with_name("Thumbs.db").write_text("stray")
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty" / "up").symlink_to(tmp_path)
    description, data = load(source)
    assert description.classes == ("cat", "dog")
    assert data.train.labels.tolist() == [0, 0, 1]
    assert not settings or data.groups.tolist() == ["a", "b", "b"]


def test_train_and_test_directories_are_used_but_a_class_may_be_named_train(tmp_path):
    names = ["train/car/1.png", "train/train/1.png", "val/train/1.png"]
    description, data = load(ImageFolder(path=write(tmp_path / "split", *names)))
    assert (description.classes, data.test.labels.tolist()) == (("car", "train"), [1])
    assert load(ImageFolder(path=str(tmp_path / "split" / "train")))[0].classes == ("car", "train")


@pytest.mark.parametrize("partition", ["iid", "natural"])
def test_two_levels_that_could_be_read_both_ways_require_a_setting(tmp_path, partition):
    source = ImageFolder(
        path=write(tmp_path, "cat/tom/1.png", "dog/rex/1.png"), partition=partition
    )
    with pytest.raises(DataError, match="class_level=1 if the classes are 'cat', 'dog', or"):
        source.survey()


def test_sites_share_class_numbers_despite_missing_classes_case_and_accents(tmp_path):
    first = ImageFolder(path=write(tmp_path / "a", "ant/1.png", "Cafe\u0301/1.png"))
    second = ImageFolder(path=write(tmp_path / "b", "café/1.png", "dog/1.png"))
    description = ImageFolder().describe({"b": second.survey(), "a": first.survey()})
    assert description.classes == ("ant", "Café", "dog")
    assert second.load(description, CPU).train.labels.tolist() == [1, 2]
    with pytest.raises(Misfit, match="site c"):
        ImageFolder().describe({"a": first.survey(), "c": {"classes": "ant"}})


@pytest.mark.parametrize("memory", [0, 1])
@pytest.mark.parametrize("retained_fraction", [0, 0.7])
def test_a_damaged_image_is_named(tmp_path, memory, retained_fraction):
    source = ImageFolder(path=write(tmp_path, "a/1.png", "b/bad.png"), memory=memory)
    content = (tmp_path / "b/bad.png").read_bytes()
    (tmp_path / "b/bad.png").write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(DataError, match=r"b/bad\.png is damaged"):
        list(load(source)[1].train.iterate_batches(torch.arange(2), 1))


def test_streaming_gives_what_memory_gives(tmp_path):
    path = write(tmp_path, *(f"{n % 3}/{n}.jpg" for n in range(120)))
    in_memory, streamed = (
        load(ImageFolder(path=path, size=8, memory=m))[1].train for m in (1, 1e-6)
    )
    assert isinstance(streamed, StreamedImages) and not isinstance(in_memory, StreamedImages)
    order = torch.randperm(len(in_memory), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        *(list(e.iterate_batches(order, 7)) for e in (in_memory, streamed)), rtol=0, atol=0
    )


def test_a_streamed_and_augmented_run_repeats_exactly(tmp_path, simulate):
    path = write(
        tmp_path / "images", *(f"{s}/{c}/{n}.jpg" for s in "ab" for c in "xy" for n in range(6))
    )
    overrides = ("data=folder", f"data.path={path}", "data.size=8", "data.memory=0", "model=cnn")
    overrides += ("data.augment=true", "partition=natural", "clients.per_round=2")
    assert simulate(*overrides).has_same_model(simulate(*overrides))
