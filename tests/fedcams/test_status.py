import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest

from fedcams.cli import main
from fedcams.status import run as run_status
from fedcams.status.locate import read_path_status
from storage.directory_lock import lock_directory
from storage.status_file import NodeStatus, ServerStatus, SiteActivity


def write_run(directory, *, age=0, round_seconds=2, round_count=150):
    """Site `slow` takes 1.5 s and misses every tenth round. The last row is incomplete."""
    (directory / "config.yaml").write_text("rounds: 200")
    os.utime(directory / "config.yaml", (0, 0))
    (directory / "deployment.json").write_text("{}")
    with (directory / "metrics.jsonl").open("w") as file:
        for round in range(1, round_count + 1):
            row = {"round": round, "seconds": round_seconds, "timestamp": time.time() - age}
            row |= {"answered": ["fast"], "test_accuracy": round / 200}
            row["sites"] = {"fast": {"examples": 9, "test_accuracy": round / 300}}
            row["site_statistics"] = {"fast": {"seconds": 0.5, "bytes_up": 10, "bytes_down": 20}}
            if round % 10:
                row["site_statistics"]["slow"] = {"seconds": 1.5, "bytes_up": 3000}
            else:
                row["absent"] = ["slow"]
            print(json.dumps(row), file=file)
        file.write('{"round": ')


def write_server_status(directory, *, age=0, waiting_seconds=None):
    now, sites = time.time(), {"slow": SiteActivity("can't join: \x1b[2J")}
    waiting = ("1 missing", now - waiting_seconds) if waiting_seconds else (None, None)
    status = ServerStatus(None, 200, sites, *waiting, start_time=0, write_time=now - age)
    (directory / "status.json").write_bytes(msgspec.json.encode(status))


def test_the_figures_come_from_the_last_complete_rows(tmp_path, capsys, monkeypatch):
    write_run(tmp_path)
    write_server_status(tmp_path)
    with lock_directory(tmp_path, ""):
        assert main(["status", str(tmp_path), "--json"]) == 0
        status = json.loads(capsys.readouterr().out)
        assert main(["status", str(tmp_path)]) == 0
    assert (status["round"], status["remaining_seconds"]) == (150, 100)
    assert status["scores"] == {"test_accuracy": 0.75}
    slow, fast = status["sites"]["slow"], status["sites"]["fast"]
    assert (slow["seconds"], slow["bytes_up"], slow["missed_rounds"]) == (1.5, 3000, 10)
    assert (fast["seconds"], fast["scores"]) == (0.5, {"test_accuracy": 0.5})
    *_, slow_line, fast_line = capsys.readouterr().out.splitlines()
    assert slow_line.startswith("slow") and "3 kB" in slow_line and "\x1b" not in slow_line
    assert "accuracy 50.00%" in fast_line
    monkeypatch.setattr(run_status, "_TAIL_BYTES", 10)
    assert read_path_status(tmp_path).round == 150


@pytest.mark.parametrize(
    ("run", "server", "expected"),
    [
        ({"age": 30}, {}, "running"),
        ({"age": 70}, {}, "stalled"),
        ({"age": 400, "round_seconds": 100}, {}, "running"),
        ({"age": 600, "round_seconds": 100}, {}, "stalled"),
        ({"round_count": 0}, {}, "running"),
        ({"round_seconds": 100}, {"age": 70}, "stalled"),
        ({"round_seconds": 100}, {"waiting_seconds": 5}, "waiting"),
        ({"round_seconds": 100}, {"waiting_seconds": 70}, "stalled"),
    ],
)
def test_a_stall_is_relative_to_the_run_s_own_rounds(tmp_path, run, server, expected):
    write_run(tmp_path, **run)
    write_server_status(tmp_path, **server)
    with lock_directory(tmp_path, ""):
        assert read_path_status(tmp_path).state == expected
        assert main(["status", str(tmp_path)]) == (3 if expected == "stalled" else 0)
    assert read_path_status(tmp_path).state == "stopped"


@pytest.mark.parametrize(("age", "expected"), [(0, "running"), (30, "waiting"), (70, "stalled")])
def test_a_site_stalls_without_contact(tmp_path, age, expected):
    (tmp_path / "status.json").write_bytes(msgspec.json.encode(NodeStatus("a", start_time=0)))
    (tmp_path / "alive").touch()
    os.utime(tmp_path / "alive", (0, time.time() - age))
    with lock_directory(tmp_path, ""):
        assert read_path_status(tmp_path).state == expected
    assert read_path_status(tmp_path).state == "stopped"


def test_a_run_of_format_1_is_read_without_pytorch(tmp_path):
    stored = Path(__file__).parents[1] / "server_app/format1/twoway-sites"
    directory = shutil.copytree(stored, tmp_path / "run")
    source = "import sys, fedcams.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", source, "status", directory], text=True)
    assert "finished\nround 4 of 4" in output


def test_a_wrong_path_and_an_unused_kit_are_explained(tmp_path, capsys):
    assert main(["init", str(tmp_path), "--server", "127.0.0.1", "--sites", "a"]) == 0
    assert main(["status", str(tmp_path)]) == 1
    assert f"Did you mean {tmp_path}/server?" in capsys.readouterr().err
    assert main(["status", str(tmp_path / "a")]) == 3
    assert "--state DIRECTORY" in capsys.readouterr().out
