"""The codecs at equal upload bytes: a codec that sends less in a round gets more rounds."""

import dataclasses
import math
import statistics
from collections.abc import Iterator

from trials import Trials

from conf.sweep import Member
from fedcams.engine import Engine
from fedcams.report import Run, read_run
from server_app.simulation import simulate

BUDGETS = (2.2e6, 4.4e6)
CODECS = {
    "Sign (FedCAMS)": "compression=sign",
    **{f"Top-k 1/{n}": f"compression=topk compression.ratio={1 / n}" for n in (64, 128, 256)},
}


def train_to_budget(member: Member, budget: float) -> Run:
    """Extend the run until its clients have uploaded more than `budget` bytes."""
    round_count = read_run(member.directory).rounds if member.directory.exists() else 10
    while True:
        settings = dataclasses.replace(member.settings, rounds=round_count)
        simulate(settings, Engine([]).connect, resume=True)
        run = read_run(member.directory)
        if (remaining := budget - run.bytes_up.sum()) < 0:
            return run
        round_count += 1 + math.floor(remaining / run.bytes_up[-1])


def iterate_rows(trials: Trials) -> Iterator[list[str]]:
    yield ["FedAMS with", *(f"{budget / 1e6} MB up" for budget in BUDGETS), "MB both ways"]
    yield ["---"] * (len(BUDGETS) + 2)
    for index, (name, codec) in enumerate(CODECS.items()):
        members = Trials(trials.directory / str(index), trials.overrides).plan_runs(
            ["experiment=fedcams_small", *codec.split(), "eval.every=1", "seed=0,1,2"]
        )
        runs, cells = [train_to_budget(member, BUDGETS[-1]) for member in members], [name]
        for budget in BUDGETS:
            counts = [int((run.bytes_up.cumsum() <= budget).sum()) for run in runs]
            pairs = list(zip(runs, counts, strict=True))
            scores = [100 * run.metrics["test_accuracy"].values[count - 1] for run, count in pairs]
            cells.append(
                f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f} "
                f"({statistics.mean(counts):.0f})"
            )
        total = statistics.mean(run.bytes_total[:count].sum() for run, count in pairs)
        yield [*cells, f"{total / 1e6:.0f}"]
