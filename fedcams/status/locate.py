"""Finds the run or the node that a path stands for."""

import json
from pathlib import Path

from fedcams.status.model import Status
from fedcams.status.run import read_run_status
from fedcams.status.site import read_site_status
from storage.status_file import NodeStatus, ServerStatus, read_status


def read_path_status(path: Path, stall_seconds: float | None = None) -> Status:
    """`path` is a run directory, a kit, or the `--state` directory of a server or a node."""
    if not path.is_dir():
        raise ValueError(f"{path} is not a directory: name a run directory or a kit")
    manifest = path / "kit.json"
    role = json.loads(manifest.read_bytes()).get("role") if manifest.exists() else None
    directory = path / "state" if role == "site" else path
    process = read_status(directory)
    if isinstance(process, NodeStatus):
        return read_site_status(directory, process, stall_seconds)
    if _is_run_directory(directory):
        return read_run_status(directory, process, stall_seconds)
    if isinstance(process, ServerStatus) and process.run_directory:
        return read_run_status(directory / process.run_directory, process, stall_seconds)
    if runs := list(directory.glob("runs/*/config.yaml")):
        return read_path_status(
            max(runs, key=lambda run: run.stat().st_mtime).parent, stall_seconds
        )
    if role is None:
        kits = sorted(file.parent for file in path.glob("*/kit.json"))
        advice = f". Did you mean {kits[-1]}?" if kits else ""
        raise ValueError(f"{path} is not a run directory, a kit or a state directory{advice}")
    reason = "nothing has run with this kit. If it runs with --state DIRECTORY, name that directory"
    return Status(directory=str(path), state="stopped", reason=reason)


def _is_run_directory(path: Path) -> bool:
    has_rounds = (path / "metrics.jsonl").exists() or (path / "checkpoints").exists()
    return has_rounds and (path / "config.yaml").exists()
