"""The files of a run, which only one process at a time may write."""

import io
import json
import logging
import os
import shlex
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

import msgspec
from torch import Tensor

from conf.schema import Settings, SettingsError
from conf.stored import to_yaml
from storage.directory_lock import lock_directory
from storage.tensor_file import (
    DamagedFileError,
    name_write_errors,
    read_tensors,
    replace_atomically,
    save_safetensors,
    stage_tensors,
    write_tensors,
)
from strategies.round.server import RETAINED_CHECKPOINT_COUNT, Snapshot

log = logging.getLogger("fedcams")

DETAILS_FILE = "checkpoints/details.json"
INITIAL_SCORES_FILE = "checkpoints/initial-scores.json"


@dataclass(frozen=True, kw_only=True)
class CheckpointMetadata:
    """What a checkpoint holds besides tensors."""

    run: str
    settings: Settings
    description: dict[str, Any]
    origin: str
    """The checksum of the initial weights."""
    data: str | None
    """In a simulation, a checksum of the training set's size and labels."""
    sites: list[str] | None
    """In a deployment, the sites in the order of their ids."""
    is_masked: bool = False
    """Whether the run has secure aggregation, which is decided once."""


@dataclass(frozen=True)
class Checkpoint:
    metadata: CheckpointMetadata
    snapshot: Snapshot


@dataclass(frozen=True)
class Checkpoints:
    directory: Path

    def _list_files(self) -> list[Path]:
        return sorted(self.directory.glob("round-??????????.safetensors"), reverse=True)

    def get_newest_round(self) -> int:
        return max(
            (int(path.stem.removeprefix("round-")) for path in self._list_files()), default=0
        )

    @contextmanager
    def stage_checkpoint(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Write the checkpoint on entry. It takes effect only if the block succeeds."""
        path = self.directory / f"round-{checkpoint.snapshot.round:010d}.safetensors"
        metadata = msgspec.to_builtins(checkpoint.metadata)
        with stage_tensors(path, checkpoint.snapshot.to_tensors(), metadata):
            yield
        # A later file is a damaged one that a resume skipped.
        retained_files = [file for file in self._list_files() if file <= path][
            :RETAINED_CHECKPOINT_COUNT
        ]
        for file in set(self.directory.glob("round-*")) - set(retained_files):
            file.unlink()

    def load_newest(self) -> Checkpoint | None:
        """Return None if the run stopped before its first checkpoint."""
        problems: list[str] = []
        for path in self._list_files():
            try:
                tensors, metadata = read_tensors(path)
            except (FileNotFoundError, RuntimeError):
                if path.is_symlink() or path.exists():
                    raise
                return self.load_newest()  # The run is in progress, and has replaced the file.
            except DamagedFileError as error:
                problems.append(str(error))
                continue
            snapshot = Snapshot.from_tensors(tensors)
            for problem in problems:
                log.warning("%s. Going back to round %d", problem, snapshot.round)
            return Checkpoint(msgspec.convert(metadata, CheckpointMetadata), snapshot)
        if problems:
            raise DamagedFileError(f"no checkpoint is whole: {'; '.join(problems)}")
        return None

    def save_initial_weights(self, state: dict[str, Tensor]) -> None:
        self.directory.mkdir(exist_ok=True)
        write_tensors(self.directory / "origin.safetensors", state)

    def load_initial_weights(self) -> dict[str, Tensor]:
        return read_tensors(self.directory / "origin.safetensors")[0]


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model.safetensors"
        self.clients = path / "clients"
        self.checkpoints = Checkpoints(path / "checkpoints")

    @classmethod
    def create_timestamped(cls, parent: Path, label: str) -> "RunDirectory":
        """Create a directory under `parent`, named by the time."""
        stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}"
        for number in count(1):
            path = parent / (stem if number == 1 else f"{stem}_{number}")
            with name_write_errors(path), suppress(FileExistsError):
                path.mkdir(parents=True)
                break
        return cls(path)

    def contains_run(self) -> bool:
        return self.config.exists()

    def has_results(self) -> bool:
        return self.model.exists() or (self.metrics.exists() and self.metrics.stat().st_size > 0)

    def require_unused(self) -> None:
        if self.contains_run():
            raise SettingsError(
                f"output={self.path} already holds a run. Continue it with "
                f"`fedcams resume {shlex.quote(str(self.path))}`, or choose another directory"
            )
        main_paths = (self.metrics, self.model, self.clients, self.checkpoints.directory)
        other_paths = (
            self.path / name for name in ("clients.json", "description.json", "summary.json")
        )
        if existing_names := [path.name for path in (*main_paths, *other_paths) if path.exists()]:
            raise SettingsError(
                f"output={self.path} already has {existing_names[0]}: choose another directory"
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        with ExitStack() as exits:
            with name_write_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                exits.enter_context(lock_directory(self.path, "another process is running there"))
            yield

    def write_config(self, settings: Settings) -> None:
        text = to_yaml(settings)
        replace_atomically(self.config, lambda path: path.write_text(text, "utf-8"))

    def read_json(self, name: str) -> dict[str, Any]:
        """Return {} if the file doesn't exist."""
        path = self.path / name
        return json.loads(path.read_bytes()) if path.exists() else {}

    def write_json(self, name: str, value: object) -> None:
        replace_atomically(self.path / name, lambda path: path.write_text(json.dumps(value)))

    def write_clients(self, document: object) -> None:
        """`document` may contain `msgspec.Raw`."""
        content = msgspec.json.encode(document)
        replace_atomically(self.path / "clients.json", lambda path: path.write_bytes(content))

    def write_model(self, state: dict[str, Tensor]) -> None:
        replace_atomically(self.model, lambda path: save_safetensors(path, state, {"format": "pt"}))

    def append_metrics(self, record: Mapping[str, Any]) -> None:
        with name_write_errors(self.metrics), self.metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def read_metrics(self, round_count: int) -> Iterator[dict[str, Any]]:
        with self.metrics.open("rb") if self.metrics.exists() else io.BytesIO() as file:
            yield from self._read_rows(file, round_count)

    def rewind_metrics(self, round_count: int) -> None:
        """Truncate the rows that no checkpoint covers."""
        with name_write_errors(self.metrics), self.metrics.open("a+b") as file:
            file.seek(0)
            deque(islice(file, round_count), maxlen=0)
            file.truncate(file.tell())

    def _read_rows(self, file: IO[bytes], round_count: int) -> Iterator[dict[str, Any]]:
        for round in range(1, round_count + 1):
            try:
                yield json.loads(file.readline())
            except ValueError:
                raise ValueError(
                    f"{self.metrics} lacks round {round}, and the checkpoint has {round_count} "
                    "rounds: restore that file"
                ) from None
