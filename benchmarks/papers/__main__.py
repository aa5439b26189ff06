"""The study behind docs/papers.md:  python benchmarks/papers DIRECTORY

It prints the presets' tuned settings, and then the page's tables, which it measures with the
presets as they stand. The same command continues after a stop.
"""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from equal_bytes import iterate_rows
from trials import Trials, compute_accuracy
from tuning import tune_case

from fedcams.report import Group, group_runs
from fedcams.report.measures import find_target_round

TUNED = {
    "fedcams_small": [
        *(f"strategy={name}" for name in ("fedams", "fedamsgrad", "fedadam", "fedyogi", "fedavg")),
        "strategy=fedams compression=sign",
        *(f"strategy=fedams compression=topk compression.ratio={1 / n}" for n in (64, 128, 256)),
    ],
    "fedcm_small": [
        f"strategy={name} clients.total={clients}"
        for clients in (100, 500)
        for name in ("fedcm", "fedavg", "fedadam", "scaffold", "feddyn")
    ],
}
ABLATIONS = {
    "fedcams_small": ("strategies", "compression", "cohort", "epochs"),
    "fedcm_small": ("strategies", "alpha"),
}
TARGET = 0.85


def print_tuned(trials: Trials) -> None:
    for preset, cases in TUNED.items():
        print(f"\n{preset}, when:")
        for case in cases:
            score, overrides = max(tune_case(trials, preset, case.split()))
            print(f"  {case}: {' '.join(overrides)} # {score:.2f}%", flush=True)


def print_tables(trials: Trials) -> None:
    for preset, names in ABLATIONS.items():
        for name in names:
            # In one directory, runs that differ only in their length would be the same run.
            ablation_trials = Trials(trials.directory / preset / name, trials.overrides)
            members = ablation_trials.plan_runs([f"experiment={preset}", "seed=0,1,2"], name)
            groups = group_runs([ablation_trials.complete_run(member) for member in members])
            print(f"\n{preset} --ablation {name}\n")
            print_row(("Setting", "Accuracy, %", f"Rounds to {TARGET:.0%}", "MB up", "MB in all"))
            print_row(["---"] * 5)
            for group in groups:
                print_row(format_cells(group))


def print_equal_bytes(trials: Trials) -> None:
    for row in iterate_rows(trials):
        print_row(row)


def format_cells(group: Group) -> Sequence[str]:
    scores = [score for run in group.runs if (score := compute_accuracy(run)) is not None]
    if diverged := len(group.runs) - len(scores):
        return group.name, f"{diverged} of {len(group.runs)} diverged", "", "", ""
    reached = [round for run in group.runs if (round := find_target_round(run, TARGET))]
    return (
        group.name,
        f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}",
        f"{statistics.mean(reached):.0f}" if len(reached) == len(scores) else "not all seeds",
        f"{statistics.mean(run.bytes_up.sum() for run in group.runs) / 1e6:.1f}",
        f"{statistics.mean(run.bytes_total.sum() for run in group.runs) / 1e6:.0f}",
    )


def print_row(texts: Iterable[str]) -> None:
    print(f"| {' | '.join(texts)} |", flush=True)


def main() -> None:
    parts = {"tuning": print_tuned, "tables": print_tables, "bytes": print_equal_bytes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as device=cuda")
    parser.add_argument("--only", choices=parts)
    args = parser.parse_intermixed_args()
    for part in [args.only] if args.only else parts:
        parts[part](Trials(args.directory.resolve() / part, args.overrides))


if __name__ == "__main__":
    main()
