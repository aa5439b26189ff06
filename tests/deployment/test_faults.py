"""Sites and servers that stop, restart, join and leave, as real processes."""

import shutil
import signal

import psutil

from benchmarks.deployment import chaos
from benchmarks.deployment.local import LocalDeployment, has_same_model, read_metrics
from benchmarks.deployment.relay import Relay
from tests.processes import wait_until

MANY_ROUNDS = "rounds=1000000"


def wait_for_participation(deployment, site, skipped_round_count=0):
    """Wait for a future round that uses the update of `site`."""
    start = len(deployment.read_metrics("run")) + skipped_round_count

    def has_participated():
        return any(site in row["answered"] for row in deployment.read_metrics("run")[start:])

    wait_until(has_participated, deployment.read_logs)


def test_a_run_under_random_faults_ends_in_the_model_of_a_fault_free_one(tmp_path):
    settings = [*chaos.SETTINGS, "compression=twoway"]
    with LocalDeployment(tmp_path, "abcde") as deployment:
        fault_counts = chaos.run_with_faults(deployment, settings, fault_count=12, seed=0)
        rows = deployment.read_metrics("chaos")
        expected = deployment.simulate_run("chaos", *settings)
    assert fault_counts.keys() >= {*chaos.FAULTS, *chaos.MASKED_STEPS}
    assert [row["round"] for row in rows] == list(range(1, len(rows) + 1))
    assert has_same_model(expected, tmp_path / "chaos")


def test_the_same_command_continues_its_run_and_resume_extends_it(deployment, short_training):
    arguments = [*short_training, "compression=twoway"]
    command = ("server", deployment.kits / "server", "threads=1", *arguments)
    for site in deployment.sites:
        deployment.start_node(site, "--stay")
    first = deployment.start_command(*command, MANY_ROUNDS)
    first.wait_for_output("Round 1/")
    first.send_signal(signal.SIGTERM)
    assert first.wait() == 128 + signal.SIGTERM
    (run,) = (deployment.kits / "server" / "runs").iterdir()
    rounds = len(read_metrics(run)) + 2
    deployment.start_command(*command, f"rounds={rounds}").assert_exit_success()
    repeated = deployment.start_command(*command, f"rounds={rounds}")
    repeated.assert_exit_success()
    assert "This run is finished" in repeated.output
    deployment.start_command("resume", run, f"rounds={rounds + 2}").assert_exit_success()
    assert list(run.parent.iterdir()) == [run]
    assert has_same_model(
        run,
        deployment.run_simulation(
            "simulated", *arguments, f"rounds={rounds + 2}", "privacy.secure_aggregation=true"
        ),
    )


def test_too_few_sites_are_a_visible_wait_and_then_an_error(deployment):
    deployment.start_node("b").wait_for_output("Waiting for the server")
    server = deployment.start_server("run", "faults.patience=6")
    assert server.wait() == 1
    assert "Waiting: " in server.output
    assert "1 of 3 sites connected, 2 missing (a, c)" in server.output.partition("error: ")[2]
    assert not (deployment.directory / "run").exists()


def test_sites_join_late_freeze_lose_their_disk_and_are_revoked(deployment, short_training):
    nodes = {site: deployment.start_node(site) for site in "ab"}
    arguments = [*short_training, "strategy=fedcams", "strategy.server_lr=0.01", "clients.total=4"]
    server = deployment.start_server(
        "run", *arguments, MANY_ROUNDS, "faults.grace=0", "faults.deadline=3"
    )
    deployment.wait_for_round("run", 1)
    nodes["c"] = deployment.start_node("c")
    wait_for_participation(deployment, "c")

    nodes["c"].send_signal(signal.SIGSTOP)
    server.wait_for_output("leaves out client c: it missed the deadline")
    nodes["c"].send_signal(signal.SIGCONT)
    wait_for_participation(deployment, "c", skipped_round_count=2)

    nodes["b"].kill()
    shutil.rmtree(deployment.kits / "b" / "state")
    deployment.start_node("b").wait_for_output("it starts clean")
    server.wait_for_output("Client b has lost its stored state, and starts clean")
    wait_for_participation(deployment, "b")

    deployment.start_command("add", deployment.kits, "d").assert_exit_success()
    deployment.start_node("d")
    wait_for_participation(deployment, "d")

    deployment.start_command("revoke", deployment.kits, "a").assert_exit_success()
    assert nodes["a"].wait() == 78
    assert "site a has been revoked" in nodes["a"].output
    server.wait_for_output("Rejected a node: site a has been revoked")
    index = len(deployment.read_metrics("run")) + 3
    deployment.wait_for_round("run", index + 1)
    assert "a" not in deployment.read_metrics("run")[index]["drawn"]


def test_a_full_quorum_continues_without_a_revoked_site(deployment, short_training):
    for site in deployment.sites:
        deployment.start_node(site)
    deployment.start_server("run", *short_training, MANY_ROUNDS, "faults.quorum=1")
    deployment.wait_for_round("run", 1)
    deployment.start_command("revoke", deployment.kits, "c").assert_exit_success()
    wait_until(
        lambda: deployment.read_metrics("run")[-1]["answered"] == ["a", "b"], deployment.read_logs
    )


def test_the_socket_carries_little_more_than_is_reported(deployment, short_training):
    relay = Relay(deployment.port)
    nodes = [deployment.start_node(site, "--server", relay.address) for site in deployment.sites]
    server = deployment.start_server("run", *short_training, "rounds=10", "strategy=fedcams")
    server.wait_for_output("Listening")
    listening = psutil.Process(server.pid).net_connections()
    assert {c.laddr.port for c in listening if c.status == "LISTEN"} == {deployment.port}
    for process in (server, *nodes):
        process.assert_exit_success()
    relay.close()
    reported = sum(row["bytes_up"] + row["bytes_down"] for row in deployment.read_metrics("run"))
    assert reported < relay.byte_count < reported + 10 * 3 * 20_000
