"""Runs for the study, each made only once."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conf.sweep import Member, plan_sweep
from fedcams.engine import Engine
from fedcams.report import Run, read_run
from fedcams.report.measures import compute_final_value
from server_app.simulation import simulate
from strategies.round.server import Diverged

LAST_ROUNDS = 20


@dataclass(frozen=True)
class Trials:
    directory: Path
    overrides: Sequence[str]

    def plan_runs(self, overrides: Sequence[str], ablation: str | None = None) -> list[Member]:
        fixed = ("engine=inprocess", "threads=1", f"output={self.directory}")
        return plan_sweep([*fixed, *overrides, *self.overrides], ablation=ablation).members

    def complete_run(self, member: Member) -> Run:
        """A run that diverged is returned unfinished."""
        marker = member.directory / "done"
        if not marker.exists():
            print(f"Running {member.directory}", file=sys.stderr, flush=True)
            try:
                simulate(member.settings, Engine([]).connect, resume=True)
            except Diverged as error:
                print(error, file=sys.stderr)
            marker.touch()
            # Over the whole study, what only a resume needs would fill 20 GB.
            for name in ("clients", "checkpoints"):
                shutil.rmtree(member.directory / name, ignore_errors=True)
        return read_run(member.directory)


def compute_accuracy(run: Run) -> float | None:
    """Return the percentage over the last rounds, or None if the run diverged."""
    value = compute_final_value(run, "test_accuracy", LAST_ROUNDS)
    return 100 * value if run.finished and value is not None else None
