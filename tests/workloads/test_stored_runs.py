"""Runs that release 7ecaa96 stored keep their pixel scale, classes, test split and class axis.

Each directory of format1/ holds round 1 of a run, and `expected.safetensors` with that release's
predictions after round 1 and its weights after round 2.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import fedcams
from fedcams.cli import main
from workloads.source import DataError

FIXTURES = Path(__file__).parent / "format1"


def write_images(root):
    """12-bit images, with a class of one image and a class named `test`."""
    for number, name in enumerate(["control", "test"] * 6 + ["rare"]):
        (root / name).mkdir(parents=True, exist_ok=True)
        values = np.arange(16).reshape(4, 4) * (number + 1) * 97 % 4096
        Image.fromarray(values.astype(np.uint16)).save(root / name / f"{number}.png")
    return root


def write_tables(root):
    """Names as categories, a column of two values, a class of one row, and `test` in a name."""
    root.mkdir()
    for file_index, name in enumerate(["blood_test_a", "b", "c"]):
        lines = ["name,age,dose,x,label"]
        for row in range(48):
            person, x = 4 * file_index + row // 12, row * 7 % 11 - 5
            dose, label = "9" * (row == 3), "rare" if row == file_index == 1 else "ab"[x > 0]
            lines.append(f"Ann {person},{30 + person},{dose},{x},{label}")
        (root / f"{name}.csv").write_text("\n".join(lines))
    return root


def write_visits(root):
    """A single file, whose held-out rows include every person."""
    return write_tables(root) / "b.csv"


WRITERS = {"images": write_images, "tables": write_tables, "visits": write_visits}


@pytest.mark.parametrize("name", ["images", "masks", "tags", "tables", "visits"])
def test_a_stored_run_predicts_and_resumes_as_in_its_release(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fedcams.cli.unwind_on_sigterm", lambda: None)
    run_directory = shutil.copytree(FIXTURES / name, tmp_path / "run")
    expected = load_file(run_directory / "expected.safetensors")
    path = WRITERS[name](tmp_path / name) if name in WRITERS else None
    inputs = path / "b.csv" if name == "tables" else path or expected.pop("inputs")
    predictions = fedcams.load_model(run_directory).predict(inputs)
    torch.testing.assert_close(torch.tensor(predictions.values), expected.pop("predictions"))
    overrides = [f"data.path={path}"] if path else []
    assert main(["resume", str(run_directory), "rounds=2", *overrides]) == 0
    torch.testing.assert_close(load_file(run_directory / "model.safetensors"), expected)


def test_resuming_a_run_that_holds_names_warns(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("fedcams.cli.unwind_on_sigterm", lambda: None)
    run_directory = shutil.copytree(FIXTURES / "tables", tmp_path / "run")
    path = write_tables(tmp_path / "tables")
    assert main(["resume", str(run_directory), "rounds=2", f"data.path={path}"]) == 0
    assert "description holds values of 'name'" in "".join(capfd.readouterr())


def test_a_warm_start_does_not_pass_on_the_names_in_a_stored_run(tmp_path, simulate):
    table = ("data=csv", f"data.path={write_tables(tmp_path / 'tables')}", "model.hidden=[4]")
    with pytest.raises(DataError, match=r"features that may identify people \('name'\)"):
        simulate(*table, f"model.weights={FIXTURES / 'tables'}")
