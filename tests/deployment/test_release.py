"""Kits, a run and node state that release 0.1.0 wrote continue with the same commands."""

import shutil

from benchmarks.deployment.local import has_same_model, read_metrics

RUN_CONCURRENTLY = """
import json, sys
from concurrent.futures import ProcessPoolExecutor
import client_app.site, server_app.deployment, flwr.cli.build
import fedcams.deploy.connection, fedcams.deploy.server, fedcams.deploy.superlink
from fedcams.cli import main
init, *commands = json.load(sys.stdin)
assert main(init) == 0
with ProcessPoolExecutor(len(commands)) as pool:
    assert not any(pool.map(main, commands))
"""


def test_a_deployment_of_the_release_continues_bit_for_bit(
    deployment, run_in_release, short_training
):
    # Each site stores a control variate and an error-feedback residual.
    overrides = [*short_training, "strategy=scaffold", "compression=sign", "faults.quorum=1"]
    init = ["init", "kits", "--server", f"127.0.0.1:{deployment.port}", "--sites", "a,b,c"]
    server = ["server", "kits/server", "threads=1", "device=cpu", *overrides]
    nodes = [["node", f"kits/{site}", "threads=1", "device=cpu"] for site in "abc"]
    shutil.rmtree(deployment.kits)
    run_in_release(RUN_CONCURRENTLY, [init, [*server, "rounds=2"], *nodes], deployment.directory)
    (run,) = (deployment.kits / "server/runs").iterdir()
    release_rows = read_metrics(run)

    processes = [deployment.start_command(*command) for command in ([*server, "rounds=4"], *nodes)]
    for process in processes:
        process.assert_exit_success()
        assert "starts clean" not in process.output
    assert list(run.parent.iterdir()) == [run]
    assert len(release_rows) == 2 and read_metrics(run)[:2] == release_rows
    assert has_same_model(run, deployment.run_simulation("expected", *overrides, "rounds=4"))
