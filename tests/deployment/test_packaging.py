"""What `make check-images` would find only after a build."""

import re
import subprocess
import tomllib

import pytest

from tests.processes import CHECKOUT
from workloads.extras import require_extra


def read_pins(name):
    lines = (CHECKOUT / "requirements" / name).read_text().splitlines()
    return {line.split()[0] for line in lines}


def test_the_locks_agree_and_only_the_full_one_has_development_tools():
    base, extras, everything = map(read_pins, ("base.txt", "extras.txt", "all.txt"))
    assert base < extras < everything
    assert extras | read_pins("dev.txt") == everything
    assert not [pin for pin in extras if re.match("(pytest|ruff|mypy)==", pin)]


def test_the_build_context_includes_every_file_of_the_packages():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    patterns = re.findall("^!(.*)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE)
    assert set(packages) <= set(patterns)  # Otherwise Buildah omits nested packages.
    included = {str(p.relative_to(CHECKOUT)) for glob in patterns for p in CHECKOUT.glob(glob)}
    tracked = subprocess.check_output(["git", "ls-files", *packages], cwd=CHECKOUT, text=True)
    assert [p for p in tracked.split() if p not in included and not p.endswith("py.typed")] == []


def test_an_image_without_an_extra_names_the_build_argument(monkeypatch):
    monkeypatch.setenv("FEDCAMS_IMAGE", "1")
    with (
        pytest.raises(RuntimeError, match=r"needs peft\. Build .* LOCK=requirements/extras\.txt"),
        require_extra("hf", "LoRA"),
    ):
        raise ModuleNotFoundError(name="peft")
