"""The privacy budget that runs have spent on one site's data, in one JSON file."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

LEDGER_FILE = "privacy.json"


class RunBudget(Struct, kw_only=True):
    """A run's mechanism. Only `step_count` changes after its first round."""

    epsilon: float
    delta: float
    count_epsilon: float
    """The part of `epsilon` that the noise in `unit_count` takes."""
    unit_count: int
    sampling_rate: float
    noise_multiplier: float
    max_step_count: int
    step_count: int = 0


class PrivacyLedger(Struct, kw_only=True):
    max_total_epsilon: float | None = None
    runs: dict[str, RunBudget] = {}

    @property
    def total_epsilon(self) -> float:
        """A run counts in full: a server may choose when to stop it, from what it has seen."""
        return sum(budget.epsilon for budget in self.runs.values())


def read_ledger(path: Path) -> PrivacyLedger:
    if not path.exists():
        return PrivacyLedger()
    try:
        return msgspec.json.decode(path.read_bytes(), type=PrivacyLedger)
    except msgspec.DecodeError as error:
        raise OSError(f"{path} is damaged, so the epsilon spent is unknown: {error}") from error


@contextmanager
def update_ledger(path: Path) -> Iterator[PrivacyLedger]:
    """Yield the ledger under an exclusive lock. Its changes are on disk after the block."""
    from storage.tensor_file import replace_atomically  # It imports torch, unlike a reader.

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield (ledger := read_ledger(path))
        content = msgspec.json.format(msgspec.json.encode(ledger))
        replace_atomically(path, lambda temporary_path: temporary_path.write_bytes(content))
