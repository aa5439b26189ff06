"""Real processes, with TLS and authentication, end in the simulation's model."""

from importlib.metadata import version

import pytest

from benchmarks.deployment.local import LocalDeployment, has_same_model, read_metrics
from tests.processes import copy_checkout

needs_stock_grpc = pytest.mark.skipif(
    not version("flwr").startswith("1.39."), reason="later stock SuperNodes use HTTP"
)


@pytest.fixture(scope="module")
def resident_deployment(tmp_path_factory):
    with LocalDeployment(tmp_path_factory.mktemp("resident_deployment"), "abc") as deployment:
        for site in deployment.sites:
            deployment.start_node(site, "--stay")
        yield deployment


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=fedams",
        "compression=twoway privacy.secure_aggregation=false",
        "strategy=fedcams",
        "strategy=fedcm",
        "compression=twoway",
        "strategy=scaffold clients.per_round=2",
        "model.hidden=[900,900]",  # Over 3 MB, so it is sent in chunks.
    ],
)
def test_three_nodes_give_the_simulations_model_and_bytes(
    resident_deployment, short_training, settings
):
    name, arguments = settings.replace(" ", "_"), [*short_training, "rounds=4", *settings.split()]
    resident_deployment.start_server(name, *arguments).assert_exit_success()
    deployed, simulated = (
        resident_deployment.directory / name,
        resident_deployment.simulate_run(name, *arguments),
    )
    assert has_same_model(deployed, simulated)
    for actual, expected in zip(read_metrics(deployed), read_metrics(simulated), strict=True):
        assert actual["test_accuracy"] == expected["test_accuracy"]
        assert actual["secure_aggregation"] == ("fedcams" not in name and "false" not in name)
        assert actual["bytes_up"] == expected["bytes_up"]
        assert actual["bytes_down"] == pytest.approx(
            expected["bytes_down"], abs=20 + 3 * len('"privacy":{"secure_aggregation":true},')
        )  # The settings.


def test_sites_scores_add_up_to_the_servers(resident_deployment, short_training):
    arguments = [*short_training, "rounds=2", "compression=twoway"]
    resident_deployment.start_server(
        "at-sites", *arguments, "eval.where=sites"
    ).assert_exit_success()
    last = resident_deployment.read_metrics("at-sites")[-1]
    assert {name: site["examples"] for name, site in last["sites"].items()} == dict.fromkeys(
        "abc", 120
    )
    resident_deployment.start_server("at-server", *arguments).assert_exit_success()
    expected = resident_deployment.read_metrics("at-server")[-1]
    assert last["test_accuracy"] == pytest.approx(expected["test_accuracy"])


@needs_stock_grpc
def test_a_stock_supernode_and_resident_nodes_share_our_servers_run(deployment, short_training):
    arguments = [*short_training, "rounds=1", "compression=twoway", "faults.quorum=1"]
    server = deployment.start_server("mixed", *arguments)
    server.wait_for_output("Listening")
    deployment.start_stock_node("a")
    for process in (deployment.start_node("b"), deployment.start_node("c"), server):
        process.assert_exit_success()
    assert deployment.read_metrics("mixed")[0]["secure_aggregation"]
    assert has_same_model(
        deployment.directory / "mixed", deployment.simulate_run("mixed", *arguments)
    )


@needs_stock_grpc
def test_flwr_run_on_a_stock_superlink_with_both_kinds_of_node(deployment, short_training):
    arguments = [
        *short_training,
        "rounds=2",
        "strategy=fedcams",
        "faults.quorum=1",
        "faults.patience=200",
    ]
    deployment.start_stock_superlink()
    deployment.start_stock_node("a")
    deployment.start_node("b")
    resident = deployment.start_node("c")
    overrides = " ".join(
        [*arguments, "clients.total=3", "threads=1", f"output={deployment.directory / 'stock'}"]
    )
    deployment.run_flwr(
        "run",
        copy_checkout(deployment.directory),
        "stock",
        "--stream",
        "--run-config",
        f"overrides='{overrides}'",
    )
    assert (deployment.directory / "stock" / "model.safetensors").exists(), deployment.read_logs()
    assert has_same_model(
        deployment.directory / "stock", deployment.run_simulation("simulated", *arguments)
    )
    resident.assert_exit_success()
