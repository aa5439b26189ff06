"""The model of a run that is in progress or was killed, from its newest checkpoint."""

from pathlib import Path

import torch
from torch import nn

from conf.schema import SettingsError
from server_app.progress import Summary
from server_app.run_directory import RunDirectory
from strategies.round.server import Weights
from workloads.module import FlatModel


def is_model_file_current(path: Path) -> bool:
    """Return whether model.safetensors exists, and no round has been trained since."""
    directory = RunDirectory(path)
    if not directory.model.is_file():
        return False
    if summary := directory.read_json("summary.json"):
        saved_round: int = summary.get("last_round", summary["round"])
        return directory.checkpoints.get_newest_round() <= saved_round
    # Release 0.1.0 wrote neither file, so this is its run, unless a resume has trained since.
    return not (path / "provenance.jsonl").exists() or not directory.checkpoints.get_newest_round()


def load_checkpoint_weights(module: nn.Module, path: Path) -> int:
    """Load the weights that the run would save if it stopped now, and return their round."""
    directory = RunDirectory(path)
    if (checkpoint := directory.checkpoints.load_newest()) is None or not checkpoint.snapshot.round:
        raise SettingsError(
            f"{path} has no model.safetensors, and no checkpoint of a trained round"
        )
    snapshot = checkpoint.snapshot
    weights, round = Weights(snapshot.model, snapshot.buffers), snapshot.round
    if snapshot.best is not None:
        summary = Summary(checkpoint.metadata.settings, path)
        for row in directory.read_metrics(round):
            summary.add_row(row)
        if summary.best_row and summary.best_row["round"] < round:
            weights, round = snapshot.best, summary.best_row["round"]
    model = FlatModel(module, torch.device("cpu"))
    model.load_state_dict(directory.checkpoints.load_initial_weights())  # For frozen parameters.
    model.set_weights(*weights)
    return round
