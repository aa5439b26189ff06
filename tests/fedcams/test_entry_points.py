"""One federation through `fedcams run`, `flwr run`, `fedcams server` and a user's Flower app."""

import sys

from safetensors.torch import load_file

from benchmarks.deployment.local import LocalDeployment
from tests.fedcams import entry_point_federation
from tests.fedcams.entry_point_federation import MODEL, OVERRIDES
from tests.processes import copy_checkout, fork_command, start_program


def test_all_entry_points_give_one_model_through_a_failure_and_a_repair(tmp_path, read_run):
    directories = [tmp_path / name for name in ("command", "flwr", "server", "app")]
    command, flwr, server, app = directories
    for directory in directories:
        directory.mkdir()
    overrides, logs = [*OVERRIDES, "clients.total=3", "output=run"], []

    def wait_for_exit(process):
        with process:
            process.assert_exit_success()
            logs.append(process.output)

    wait_for_exit(fork_command(["run", *overrides], command, STATE_ROOT=str(command)))
    run_config = f"overrides='{' '.join(overrides)}'"
    arguments = ["flwr", "run", copy_checkout(tmp_path), "--stream", "--run-config", run_config]
    wait_for_exit(start_program(arguments, flwr, STATE_ROOT=flwr))
    with LocalDeployment(server, "abc") as deployment:
        for site in deployment.sites:
            deployment.start_node(site, *MODEL, STATE_ROOT=str(server))
        wait_for_exit(deployment.start_server("run", *OVERRIDES, "faults.grace=600"))
    arguments = [sys.executable, "-m", entry_point_federation.__name__, "model.safetensors"]
    wait_for_exit(start_program(arguments, app, STATE_ROOT=app))

    for log in logs:
        assert log.count("its update is not finite") == log.count("lost its stored state") == 1, log
    runs = [read_run(directory / "run") for directory in (command, flwr, server)]
    for run in runs:
        assert [row["clients"] for row in run.metrics] == [3, 2, 3, 3]
        assert run.has_same_model(runs[0])
    actual = load_file(app / "model.safetensors")
    assert all(actual[name].equal(expected) for name, expected in runs[0].model.items())
