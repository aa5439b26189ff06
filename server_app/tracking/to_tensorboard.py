"""TensorBoard's event file, in the run's directory."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from conf.schema import Settings
from server_app.tracking.tracker import Point
from workloads.extras import require_extra


class TensorBoard:
    def __init__(self) -> None:
        with require_extra("tensorboard", "tracking=tensorboard"):
            from torch.utils.tensorboard import SummaryWriter
        self._create_writer = SummaryWriter
        self._writer: SummaryWriter | None = None

    def open(self, directory: Path, settings: Settings) -> int:
        """Write all rounds to a new file, because a crash can leave the old one truncated.

        The previous file stays, because a running TensorBoard stops if its file is deleted.
        `purge_step` makes it discard that file's points.
        """
        with suppress(OSError):
            self.close(finished=False)
        paths = sorted((directory / "tensorboard").glob("events.out.tfevents.*"))
        for path in paths[:-1]:
            path.unlink()
        # TensorBoard reads files in the order of their names, which holds only across seconds.
        if paths and f".{int(time.time())}." in paths[-1].name:
            time.sleep(1 - time.time() % 1)
        self._writer = self._create_writer(directory / "tensorboard", purge_step=0)
        return 0

    def write(self, points: Sequence[Point]) -> None:
        assert self._writer is not None
        for point in points:
            for name, value in point.values.items():
                self._writer.add_scalar(name, value, point.round, point.time)
        self._writer.flush()

    def close(self, *, finished: bool) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
