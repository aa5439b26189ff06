"""Images of more than 8 bits, ambiguous directory trees, and class names that may be people's."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedcams
from workloads.data.decoding import read_pixels
from workloads.data.folder import ImageFolder
from workloads.data.pixel_range import ImageRange, summarize_ranges
from workloads.source import DataError, Misfit

CPU = torch.device("cpu")
RAMP = np.arange(256).reshape(16, 16) / 255


def save_grey(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **options)


def save_colour_png(path, values):
    """Pillow writes no PNG with 16 bits in each of three channels."""

    def create_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(create_chunk, chunks)))


def describe(*roots, **settings):
    settings = {"classes": ("a", "b"), "size": 16} | settings
    surveys = {root.name: ImageFolder(path=str(root), **settings).survey() for root in roots}
    return ImageFolder(**settings).describe(json.loads(json.dumps(surveys)))


def read_levels(path, description):
    return read_pixels(str(path), path.name, (3, 16, 16), description) / 255


@pytest.mark.parametrize(
    "suffix, dtype, low, high",
    [
        ("png", np.uint16, 0, 4095),
        ("png", np.uint16, 0, 1023),
        ("png", np.uint16, 0, 255),
        ("png", np.uint16, 0, 65535),
        ("pgm", np.uint16, 0, 4095),
        ("tif", np.uint16, 31744, 33791),
        ("tif", np.int32, -1024, 3071),
        ("tif", np.float32, 0, 1),
        ("tif", np.float32, 0, 255),
        ("tif", np.float32, 0, 2**-8),
    ],
)
def test_deep_images_span_black_to_white(tmp_path, suffix, dtype, low, high):
    save_grey(path := tmp_path / f"a/1.{suffix}", (low + RAMP * (high - low)).astype(dtype))
    np.testing.assert_allclose(read_levels(path, describe(tmp_path))[0], RAMP, atol=0.01)


def test_twelve_bit_colour_keeps_its_low_bytes(tmp_path):
    expected = np.stack([RAMP, RAMP.T, 1 - RAMP])
    save_colour_png(path := tmp_path / "a/1.png", (4095 * expected).transpose(1, 2, 0))
    np.testing.assert_allclose(read_levels(path, describe(tmp_path)), expected, atol=0.005)


def test_a_deep_tiff_follows_its_exif_orientation_and_inverted_if_zero_is_white(tmp_path):
    stored = np.rot90(4095 * (1 - RAMP)).astype(np.uint16)
    save_grey(path := tmp_path / "a/1.tif", stored, tiffinfo={262: 0, 274: 6})
    np.testing.assert_allclose(read_levels(path, describe(tmp_path))[0], RAMP, atol=0.005)


def test_all_sites_share_one_scale_which_a_hot_pixel_does_not_widen(tmp_path):
    bright, dark = ((white * RAMP).astype(np.uint16) for white in (4095, 1023))
    bright[0, 0] = 65535
    save_grey(tmp_path / "north/a/1.png", bright)
    save_grey(tmp_path / "south/b/1.png", dark)
    description = describe(tmp_path / "north", tmp_path / "south")
    actual = read_levels(tmp_path / "south/b/1.png", description)[0]
    np.testing.assert_allclose(actual, RAMP / 4, atol=0.005)


def test_a_few_images_of_a_wider_range_require_a_setting(tmp_path):
    for number in range(20):
        white = 4095 if number else 65535
        save_grey(tmp_path / f"a/{number}.png", (white * RAMP).astype(np.uint16))
    with pytest.raises(DataError, match=r"data\.pixel_range="):
        describe(tmp_path)
    description = describe(tmp_path, pixel_range=(0, 4095))
    np.testing.assert_allclose(read_levels(tmp_path / "a/1.png", description)[0], RAMP, atol=0.005)
    assert read_levels(tmp_path / "a/0.png", description)[0, -1, 0] == 1


@given(st.integers(-70_000, 70_000), st.integers(1, 70_000), st.sampled_from([1, 1e-6]))
def test_the_reported_range_covers_the_values_and_is_at_most_four_times_as_wide(low, span, unit):
    kind = "integer" if unit == 1 else "float"
    low, high = low * unit, (low + span) * unit
    actual = summarize_ranges([ImageRange(kind, low, high)])[kind]
    assert actual.low <= low < high <= actual.high
    assert actual.high - actual.low <= 4 * (high - low)


def test_twelve_bits_train_and_predict_like_sixteen(tmp_path, simulate):
    rng = np.random.default_rng(0)
    for number in range(30):
        stripes = (RAMP.T if number % 2 else RAMP) * 200 + rng.integers(0, 55, (16, 16))
        for name, white in (("narrow", 4095), ("full", 65535)):
            values = (stripes.round() * white / 255).round().astype(np.uint16)
            save_grey(tmp_path / name / "ab"[number % 2] / f"{number}.png", values)
    narrow, full = (
        simulate("data=folder", f"data.path={tmp_path / name}", "data.size=16", "partition=iid")
        for name in ("narrow", "full")
    )
    assert narrow.has_same_model(full)
    narrow_model, full_model = (fedcams.load_model(run.directory) for run in (narrow, full))
    np.testing.assert_array_equal(
        narrow_model.predict(tmp_path / "narrow").values,
        full_model.predict(tmp_path / "full").values,
    )
    with pytest.raises(DataError, match="scales such images from 0 to 4095"):
        narrow_model.predict(tmp_path / "full")


def test_images_that_would_lose_their_content_are_refused(tmp_path):
    grey = (255 * RAMP).astype(np.uint8)
    save_grey(tmp_path / "a/1.png", grey)
    description = describe(tmp_path)
    save_grey(tmp_path / "stack.tif", grey, append_images=[Image.fromarray(grey.T)], save_all=True)
    save_grey(tmp_path / "white.png", np.dstack([np.full_like(grey, 255), grey]))
    save_grey(tmp_path / "nan.tif", np.full((4, 4), np.nan, np.float32))
    save_grey(tmp_path / "dark.png", (4095 * RAMP).astype(np.uint16))
    for name, message in {
        "stack.tif": "is a stack of 2 images",
        "white.png": "is blank on a white background",
        "nan.tif": "holds NaN",
        "dark.png": "has values from 0 to 4095",
    }.items():
        with pytest.raises(DataError, match=f"{name} {message}"):
            read_levels(tmp_path / name, description)


def test_a_palettes_transparent_colour_becomes_white(tmp_path):
    image = Image.fromarray((RAMP > 0.5).astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 255, 255, 0, 0])
    (tmp_path / "a").mkdir()
    image.save(tmp_path / "a/1.png", transparency=0)
    levels = read_levels(tmp_path / "a/1.png", describe(tmp_path))
    assert (levels[:, 0, 0].tolist(), levels[:, -1, -1].tolist()) == ([1, 1, 1], [1, 0, 0])


def write_tree(root, image_counts):
    """Every image of a directory has that directory's index as its grey level."""
    for index, (directory, count) in enumerate(image_counts.items()):
        for number in range(count):
            save_grey(root / directory / f"{number}.png", np.full((4, 4), index, np.uint8))
    return str(root)


def load(path, **settings):
    source = ImageFolder(path=path, size=4, **settings)
    description = source.describe({"a": source.survey()})
    return description, source.load(description, CPU)


@pytest.mark.parametrize(
    "directories, setting, expected_classes, expected_test_count",
    [
        (["cat", "dog", "test"], True, ("cat", "dog"), 2),
        (["control", "test"], False, ("control", "test"), 2),
        (["cat/train", "cat/test", "dog/train", "dog/test"], True, ("cat", "dog"), 10),
        (["cat", "dog", "val/cat"], True, ("cat", "dog"), 5),
        (["valid/a", "valid/b", "invalid/c"], False, ("invalid", "valid"), 3),
    ],
)
def test_a_directory_that_may_be_a_split_requires_a_setting(
    tmp_path, directories, setting, expected_classes, expected_test_count
):
    path = write_tree(tmp_path, dict.fromkeys(directories, 5))
    with pytest.raises(Misfit, match=r"Set data\.split_directories=true"):
        load(path, class_level=1)
    description, data = load(path, class_level=1, split_directories=setting)
    assert (description.classes, len(data.test)) == (expected_classes, expected_test_count)


def test_a_test_split_with_a_placeholder_class_is_refused(tmp_path):
    path = write_tree(tmp_path, {"train/cat": 5, "train/dog": 5, "test/unknown": 5})
    with pytest.raises(DataError, match=r"any class of the test split \('unknown'\)"):
        load(path)


def test_a_rare_class_is_withheld_and_left_out_unless_it_is_listed(tmp_path, caplog):
    path = write_tree(tmp_path, {"no": 5, "yes": 5, "ask Dr Wu about Zed": 4})
    assert ImageFolder(path=path).survey() == {"classes": ["no", "yes"]}
    _, data = load(path)
    assert len(data.train) + len(data.test) == 10
    assert "Left out the examples of 'ask Dr Wu about Zed'" in caplog.text
    _, data = load(path, classes=("no", "yes", "ask Dr Wu about Zed"))
    assert len(data.train) + len(data.test) == 14


def test_one_directory_for_each_patient_reports_no_name(tmp_path):
    path = write_tree(tmp_path, {f"Ann {number}": 6 for number in range(21)})
    assert ImageFolder(path=path).survey() == {"classes": []}
    with pytest.raises(DataError, match=r"list the classes as data\.classes"):
        load(path)


def test_patients_count_once_stay_in_one_split_and_never_become_classes(tmp_path):
    tree = {f"{'no' if number % 2 else 'yes'}/Ann {number}": 5 for number in range(22)}
    path = write_tree(tmp_path, tree | {"no/Ann 0": 5, "Zed's case/Zed": 9})
    for settings in ({"class_level": 1}, {"class_level": 2}, {"partition": "natural"}):
        survey = json.dumps(ImageFolder(path=path, **settings).survey())
        assert "Ann" not in survey and "Zed" not in survey
    description, data = load(path, class_level=1)
    train_patients, test_patients = (
        set(examples.inputs[:, 0, 0, 0].tolist()) for examples in (data.train, data.test)
    )
    assert description.classes == ("no", "yes")
    assert test_patients and train_patients.isdisjoint(test_patients)
