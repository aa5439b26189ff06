"""The instruction example's held-out perplexity: federated, compressed, pooled and site by site.

    python -m benchmarks.language.quality DIRECTORY [CASE ...]

Every case is scored on all three sites' test rows. A run that DIRECTORY holds is not repeated.
"""

import json
import runpy
import sys
from pathlib import Path

import fedcams

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/instructions/run.py"))
SITES = EXAMPLE["SITES"]
# Each case's training sites and overrides. The example has 30 steps of 4 rows at each site.
CASES = {
    "federated": (SITES, ["partition=natural"]),
    "twoway": (SITES, ["partition=natural", "compression=twoway"]),
    "pooled_same_steps": (SITES, ["clients.total=1", "local.batch_size=12"]),
    "pooled_all_steps": (SITES, ["clients.total=1", "local.steps=9"]),
    **{f"{site}_alone": ([site], ["clients.total=1"]) for site in SITES},
}


def run_case(root, name):
    training_sites, overrides = CASES[name]
    (data := root / f"{name}-data").mkdir(exist_ok=True)
    for site in training_sites:
        (data / f"{site}.jsonl").write_bytes((root / "sites" / site / "train.jsonl").read_bytes())
    test_files = (root / "sites" / site / "test.jsonl" for site in SITES)
    (data / "test.jsonl").write_bytes(b"".join(map(Path.read_bytes, test_files)))
    result = fedcams.run_simulation(
        *EXAMPLE["SETTINGS"],
        *(f"data.path={data}", f"output={root / name}", "engine=inprocess", "threads=1"),
        *overrides,
        resume=True,
    )
    totals = {key: sum(row[key] for row in result.metrics) for key in ("bytes_up", "bytes_down")}
    scores = {key: result.metrics[-1][key] for key in ("test_loss", "test_perplexity")}
    return {"case": name, **scores, **totals}


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    if not (root / "sites").exists():
        EXAMPLE["write_sites"](root / "sites")
    for name in sys.argv[2:] or CASES:
        print(json.dumps(run_case(root, name)), flush=True)
