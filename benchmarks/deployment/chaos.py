"""Five nodes and a server under random faults must end in the model of a run without any.

python -m benchmarks.deployment.chaos --faults 120 --seed 0 compression=twoway
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.deployment.breakpoints import MASKED_STEPS, PLAIN_STEPS, stop_node
from benchmarks.deployment.local import LocalDeployment, has_same_model
from benchmarks.deployment.relay import Relay
from tests.processes import Process

SETTINGS = ("local.epochs=1", "local.batch_size=50", "faults.quorum=1", "strategy.server_lr=0.02")
FAULTS = ("kill a node", "kill the server", "cut a link", "stall and cut", "stall", "freeze a node")
# Longer than the 20 s after which the server counts a silent node as offline.
LONG_SECONDS = 23.0
_ANY_STEP = "at a random time"


def run_with_faults(
    deployment: LocalDeployment,
    settings: Sequence[str],
    fault_count: int,
    seed: int,
    long_every: int = 0,
) -> Counter[str]:
    """Complete the run "chaos", and return the number of injected faults by kind and by step."""
    rng, fault_counts = random.Random(seed), Counter[str]()
    relays = {site: Relay(deployment.port) for site in deployment.sites}

    def start_node(site: str) -> Process:
        return deployment.start_node_with_breakpoints(site, "--server", relays[site].address)

    nodes = {site: start_node(site) for site in deployment.sites}
    server = deployment.start_server("chaos", *settings, "rounds=1000000")
    deployment.wait_for_round("chaos", 1)
    is_masked = deployment.read_metrics("chaos")[0]["secure_aggregation"]
    steps = [*(MASKED_STEPS if is_masked else PLAIN_STEPS), _ANY_STEP]
    # The step shifts after each pass over the kinds, so that all pairs occur.
    faults = [
        (FAULTS[index % len(FAULTS)], steps[sum(divmod(index, len(FAULTS))) % len(steps)])
        for index in range(fault_count)
    ]
    rng.shuffle(faults)
    for number, (kind, step) in enumerate(faults, 1):
        time.sleep(rng.uniform(0, 0.15))
        site, seconds = rng.choice(deployment.sites), rng.uniform(0.1, 1.0)
        if step != _ANY_STEP:
            stop_node(nodes[site], deployment.directory, step)
        has_duration = kind in FAULTS[3:]
        duration_count = sum(fault_counts[name] for name in FAULTS[3:])
        if has_duration and long_every and duration_count % long_every == 0:
            seconds = LONG_SECONDS
            fault_counts["of those, over 20 s"] += 1
        if kind == "kill a node":
            nodes[site].kill()
            nodes[site] = start_node(site)
        elif kind == "kill the server":
            server.kill()
            server = deployment.start_server("chaos", *settings, "rounds=1000000")
        elif kind == "freeze a node":
            nodes[site].send_signal(signal.SIGSTOP)
            time.sleep(seconds)
        else:
            if has_duration:
                relays[site].stall()
                nodes[site].send_signal(signal.SIGCONT)
                time.sleep(seconds)
            if kind != "stall":
                relays[site].disconnect()
            relays[site].resume()
        nodes[site].send_signal(signal.SIGCONT)
        fault_counts.update([kind, step])
        # Otherwise the next fault occurs during recovery.
        if rng.random() < 0.7 or number == fault_count:
            deployment.wait_for_round("chaos", len(deployment.read_metrics("chaos")) + 2)
    server.kill()
    rounds = len(deployment.read_metrics("chaos")) + 2
    server = deployment.start_server("chaos", *settings, f"rounds={rounds}")
    for process in (server, *nodes.values()):
        process.assert_exit_success()
    for relay in relays.values():
        relay.close()
    return fault_counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=["strategy=fedcams"])
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--long-every", type=int, default=20, help="stalls and freezes; 0 for none")
    args = parser.parse_args()
    settings = [*SETTINGS, *args.settings]
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalDeployment(Path(directory), "abcde") as deployment,
    ):
        fault_counts = run_with_faults(
            deployment, settings, args.faults, args.seed, args.long_every
        )
        rows = deployment.read_metrics("chaos")
        expected = deployment.simulate_run("chaos", *settings)
        is_equal = has_same_model(expected, deployment.directory / "chaos")
    in_order = [row["round"] for row in rows] == list(range(1, len(rows) + 1))
    print(dict(fault_counts))
    print(f"{len(rows)} rounds, in order: {in_order}; the same model: {is_equal}")
    raise SystemExit(not (is_equal and in_order))


if __name__ == "__main__":
    main()
