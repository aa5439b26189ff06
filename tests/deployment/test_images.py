"""Sites with 12-bit scans, in directories and files that are named after patients."""

import json

import numpy as np
from PIL import Image

MAX_VALUES = {"a": 4095, "b": 2000, "c": 3000}


def write_scans(root, max_value):
    rng = np.random.default_rng(max_value)
    for number, name in enumerate(["across", "down"] * 20 + ["ask about Zed Rare"]):
        stripes = np.tile(np.arange(8) % 2, (8, 1))
        values = ((stripes.T if name == "across" else stripes) + rng.random((8, 8))) / 2
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray((max_value * values).astype(np.uint16)).save(
            root / name / f"Zed {number}.png"
        )


def test_sites_share_one_pixel_scale_and_send_no_name(deployment):
    for site, max_value in MAX_VALUES.items():
        write_scans(deployment.directory / f"scans-{site}", max_value)
    settings = ("data=folder", "data.size=8", "rounds=4", "strategy=fedavg", "faults.quorum=1")
    server = deployment.start_server("run", *settings)
    for process in [
        server,
        *(deployment.start_node(site, f"data.path=scans-{site}") for site in MAX_VALUES),
    ]:
        process.assert_exit_success()
    description = json.loads((deployment.directory / "run/description.json").read_text())
    assert description["classes"] == ["across", "down"]
    assert description["preprocessing"]["measured_ranges"] == {"integer": [0, 4095]}
    assert deployment.read_metrics("run")[-1]["test_accuracy"] == 1
    paths = [*(deployment.directory / "run").rglob("*"), *deployment.kits.rglob("*")]
    assert not [path for path in paths if path.is_file() and b"Zed " in path.read_bytes()]
    assert "Zed" not in server.output
