"""Notices that a run's data has changed. The checksum stays on the machine that has the data."""

from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor

from storage.tensor_file import compute_checksum, replace_atomically


class ChangedDataError(ValueError):
    """The data differs from what the run has used so far."""


def require_unchanged_data(directory: Path, read_tensors: Callable[[], Iterable[Tensor]]) -> None:
    """Compare the data's checksum with the one in `directory`, or store it if there is none."""

    def hash_data() -> str:
        return compute_checksum({}, "".join(compute_checksum({"": t}) for t in read_tensors()))

    path, checksum = directory / "data.checksum", hash_data()
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        replace_atomically(path, lambda temporary_path: temporary_path.write_text(checksum))
    # A Dataset with a random generator of its own gives another checksum each time.
    elif path.read_text() != checksum and hash_data() == checksum:
        raise ChangedDataError(
            "the data has changed since the run began. Restore it, start a new run, or accept "
            f"the change by deleting {path}"
        )
