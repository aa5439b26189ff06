"""Secure aggregation as operators meet it: the default, older kits, and sites that fail."""

import json
import shutil
import signal

import pytest

from benchmarks.deployment.breakpoints import stop_node
from benchmarks.deployment.local import LocalDeployment

MANY_ROUNDS = "rounds=1000000"


def remove_certificates(kits):
    """Leave the files that release 0.1.0 wrote."""
    for path in [*kits.glob("*/site.cert"), *kits.glob("*/peers.json")]:
        path.unlink()
    manifest = json.loads((path := kits / "server" / "kit.json").read_text())
    for member in manifest["members"]:
        del member["certificate"]
    path.write_text(json.dumps(manifest))


def test_older_kits_run_unmasked_until_they_are_certified(deployment, short_training, tmp_path):
    remove_certificates(deployment.kits)
    nodes = [deployment.start_node(site, "--stay") for site in deployment.sites]
    server = deployment.start_server("old", *short_training, "rounds=1")
    server.assert_exit_success()
    assert "update is visible to the server: site a" in server.output
    assert "fedcams certify" in server.output
    for node in nodes:
        assert "visible to the server: not every site has a certified key" in node.output

    deployment.start_command("certify", deployment.kits).assert_exit_success()
    for path in deployment.kits.glob("*/site.cert"):  # The sites' copies have not changed.
        path.unlink()
    (server := deployment.start_server("old", *short_training, "rounds=2")).assert_exit_success()
    assert [row["secure_aggregation"] for row in deployment.read_metrics("old")] == [False, False]
    assert "the run began without secure aggregation" in server.output
    deployment.start_server("new", *short_training, "rounds=1").assert_exit_success()
    (row,) = deployment.read_metrics("new")
    assert row["secure_aggregation"]
    assert not any("train_loss" in site for site in row["site_statistics"].values())
    clients = json.loads((tmp_path / "new" / "clients.json").read_text())["clients"]
    assert [client["examples"] for client in clients] == [None] * 3


def test_a_site_that_requires_masks_leaves_a_run_without_them(deployment, short_training):
    strict = deployment.start_node("a", "privacy.secure_aggregation=true")
    others = [deployment.start_node(site) for site in "bc"]
    arguments = ("strategy=fedcams", "faults.grace=0")
    server = deployment.start_server("run", *short_training, *arguments, MANY_ROUNDS)
    assert strict.wait() == 78
    deployment.wait_for_round("run", 1)
    for process in (strict, server, *others):
        assert "compression=sign can't be summed under masks" in process.output
    assert deployment.read_metrics("run")[0]["answered"] == ["b", "c"]


def test_the_server_s_kit_alone_can_t_add_a_site_to_a_masked_run(deployment, short_training):
    for site in deployment.sites:
        deployment.start_node(site)
    server = deployment.start_server("run", *short_training, MANY_ROUNDS, "clients.total=4")
    shutil.move(deployment.kits / "authority", deployment.directory)
    deployment.wait_for_round("run", 1)
    added = deployment.start_command("add", deployment.kits, "d")
    added.wait_for_output("fedcams certify")
    deployment.start_node("d")
    server.wait_for_output("Site d can't join: the run has secure aggregation, and its key is not")


def test_certify_refuses_a_key_that_was_changed_in_the_server_s_kit(deployment):
    remove_certificates(deployment.kits)
    manifest = json.loads((path := deployment.kits / "server" / "kit.json").read_text())
    manifest["members"][1]["key"] = manifest["members"][0]["key"]
    path.write_text(text := json.dumps(manifest))
    command = deployment.start_command("certify", deployment.kits)
    assert command.wait() != 0
    assert "another key for site b" in command.output
    assert path.read_text() == text
    assert not list(deployment.kits.glob("*/site.cert"))


@pytest.fixture(scope="module")
def running_deployment(tmp_path_factory):
    with LocalDeployment(tmp_path_factory.mktemp("masked"), "abcd") as deployment:
        for site in "abc":
            deployment.start_node(site)
        yield deployment


@pytest.mark.parametrize(
    ("step", "client_count"),
    [("after Work", 3), ("after MaskRequest", 3), ("before SeedRequest", 0)],
)
def test_a_round_finishes_without_a_site_or_is_lost_if_masks_were_revealed(
    running_deployment, short_training, step, client_count
):
    deployment, name = running_deployment, step.replace(" ", "-")
    node = deployment.start_node_with_breakpoints("d")
    arguments = (*short_training, MANY_ROUNDS, "faults.deadline=3")
    with node, deployment.start_server(name, *arguments) as server:
        node.wait_for_output("Round 2: masked")
        stop_node(node, deployment.directory, step)
        round = len(deployment.read_metrics(name))
        deployment.wait_for_round(name, round + 4)
        node.send_signal(signal.SIGCONT)
        server.wait_until(lambda: deployment.read_metrics(name)[-1]["clients"] == 4)
    rows = deployment.read_metrics(name)[round : round + 4]
    index, row = next((index, row) for index, row in enumerate(rows) if "dropped" in row)
    assert row["clients"] == client_count
    assert rows[index + 1]["answered"] == ["a", "b", "c"]
    if not client_count:
        assert row["dropped"]["a"] == "the round's sum can't be opened without d"
        assert row["test_loss"] == deployment.read_metrics(name)[row["round"] - 2]["test_loss"]
