"""Bytes at the socket beside those in metrics.jsonl, and those of a node that is idle.

python -m benchmarks.deployment.traffic
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.deployment import noise
from benchmarks.deployment.local import LocalDeployment
from benchmarks.deployment.relay import Relay

RUNS = [("cnn", "none", 20), ("cnn", "sign", 20), ("cnn", "twoway", 20), ("resnet18", "none", 2)]
IDLE_SECONDS = 30


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalDeployment(Path(directory), "ab") as deployment,
        closing(Relay(deployment.port)) as relay,
    ):
        arguments = ("--stay", "--server", relay.address, noise.SITE_OVERRIDE)
        deployment.start_node("a", *arguments)
        idle_server = deployment.start_server(
            "idle", "faults.quorum=1", *noise.build_overrides("cnn")
        )
        idle_server.wait_for_output("Site a has connected")
        before = relay.byte_count
        time.sleep(IDLE_SECONDS)
        print(f"an idle node: {(relay.byte_count - before) / IDLE_SECONDS:.0f} B/s")
        idle_server.kill()
        deployment.start_node("b", *arguments)
        for model, codec, rounds in RUNS:
            before, name = relay.byte_count, f"{model}-{codec}"
            settings = (*noise.build_overrides(model), f"compression={codec}", f"rounds={rounds}")
            deployment.start_server(name, *settings, "faults.quorum=1").assert_exit_success(600)
            rows = deployment.read_metrics(name)
            reported = sum(x["bytes_up"] + x["bytes_down"] + x.get("bytes_setup", 0) for x in rows)
            message_count = 2 * rounds
            extra = (relay.byte_count - before - reported) / message_count
            print(
                f"{name:14} reported {reported / message_count:12,.0f} B a client and round, "
                f"{extra:+,.0f}"
            )


if __name__ == "__main__":
    main()
