"""Rejected nodes, servers and settings, and the reason that each reports."""

import os
import shutil
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from benchmarks.deployment.local import LocalDeployment
from fedcams.deploy import federation
from fedcams.deploy.kits import Address


@pytest.fixture(scope="module")
def idle_server(tmp_path_factory):
    """A server that waits for its sites, and the kits of another federation at the same address."""
    with LocalDeployment(tmp_path_factory.mktemp("rejections"), "abcd") as deployment:
        federation.create_kits(
            deployment.directory / "other", Address("127.0.0.1", deployment.port), ["a"]
        )
        server = deployment.start_server("run", "faults.quorum=1")
        server.wait_for_output("Listening")
        yield deployment, server


def wait_for_error(node, expected_status=os.EX_CONFIG):
    assert node.wait() == expected_status
    assert "Traceback" not in node.output
    return node.output.rpartition("error: ")[2]


def test_an_unknown_key_is_rejected(idle_server):
    deployment, server = idle_server
    unknown_kit = shutil.copytree(deployment.kits / "a", deployment.directory / "unknown")
    shutil.copy(deployment.directory / "other" / "a" / "site.key", unknown_kit)
    assert "its key is not registered in this federation" in wait_for_error(
        deployment.start_command("node", unknown_kit)
    )
    server.wait_for_output("Rejected a node: its key is not registered in this federation")


def test_a_revoked_site_is_rejected(idle_server):
    deployment, server = idle_server
    deployment.start_command("revoke", deployment.kits, "d").assert_exit_success()
    assert "site d has been revoked" in wait_for_error(deployment.start_node("d"))
    server.wait_for_output("Rejected a node: site d has been revoked")


def test_a_node_rejects_a_certificate_from_another_authority(idle_server):
    deployment, _ = idle_server
    node = deployment.start_command("node", deployment.directory / "other" / "a")
    assert "not signed by this kit's authority" in wait_for_error(node)


def test_a_node_rejects_a_certificate_for_another_name(deployment):
    deployment.start_server("run", "--listen", "127.0.0.2").wait_for_output("Listening")
    assert "its certificate is for another name" in wait_for_error(
        deployment.start_node("a", "--server", "127.0.0.2")
    )


def test_a_renewed_certificate_serves_old_kits_under_a_new_name(deployment):
    before = (deployment.kits / "server" / "server.key").read_bytes()
    deployment.start_command("renew", deployment.kits, "--alias", "127.0.0.2").assert_exit_success()
    assert (deployment.kits / "server" / "server.key").read_bytes() != before
    server = deployment.start_server("run", "--listen", "127.0.0.2")
    deployment.start_node("a", "--server", "127.0.0.2")
    server.wait_for_output("Site a has connected")


def test_a_plaintext_client_is_rejected(idle_server):
    deployment, server = idle_server
    channel = grpc.insecure_channel(f"127.0.0.1:{deployment.port}")
    with channel, pytest.raises(grpc.RpcError) as error:
        channel.unary_unary("/flwr.proto.Fleet/ActivateNode")(b"", timeout=60)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    server.wait_for_output("Rejected a plaintext client: this port needs TLS")


def test_a_node_rejects_a_plaintext_server(deployment):
    from concurrent.futures import ThreadPoolExecutor

    plain = grpc.server(ThreadPoolExecutor(1))
    plain.add_insecure_port(f"127.0.0.1:{deployment.port}")
    plain.start()
    try:
        assert "it doesn't use TLS" in wait_for_error(deployment.start_node("a"))
    finally:
        plain.stop(0)


def test_of_two_nodes_with_one_key_the_older_exits_with_the_reason(idle_server):
    deployment, server = idle_server
    older = deployment.start_node("b")
    server.wait_for_output("Site b has connected")
    assert "another node is running with the state" in wait_for_error(deployment.start_node("b"), 1)
    newer = deployment.start_node("b", "--state", deployment.directory / "elsewhere")
    assert "another node has connected with this site's key" in wait_for_error(older)
    assert newer.is_running


def test_a_second_server_on_the_port_is_rejected(idle_server):
    deployment, _ = idle_server
    assert "Address already in use" in wait_for_error(deployment.start_server("second"), 1)


def test_a_site_declines_code_that_it_has_not_named(deployment):
    (deployment.directory / "own_net.py").write_text(
        "import os, torch\n"
        "open(f'imported-{os.getpid()}', 'w').close()\n"
        "def net(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
    )
    target = "model._target_=own_net.net"
    server = deployment.start_server("run", "model=custom", target, "rounds=1", "faults.quorum=1")
    declining = deployment.start_node("a")
    assert target in wait_for_error(declining)
    assert not (deployment.directory / f"imported-{declining.pid}").exists()
    server.wait_for_output(f"Site a can't join: it declines the run: the server asks for {target}")
    for process in [server, *(deployment.start_node(site, target) for site in deployment.sites)]:
        process.assert_exit_success()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["data.path=nowhere"], "data.path=nowhere does not exist"),
        (["device=cuda:7"], "device=cuda:7, but PyTorch"),
        (["device=gpu"], "device=gpu must be auto"),
        (["rounds=3"], "rounds is not a site's setting"),
        (["model=cnnn"], "Did you mean cnn?"),
        (["model._target_=nowhere.Net"], "model._target_=nowhere.Net can't be imported"),
    ],
)
def test_a_sites_error_is_reported_before_it_connects(deployment, arguments, cause):
    assert cause in wait_for_error(deployment.start_node("a", *arguments))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["data=mnist", "data.path=nowhere"], "nowhere does not exist"),
        (["model.weights=nowhere"], "nowhere does not exist"),
        (["model=custom", "model._target_=nowhere.Net"], "can't be imported"),
        (["clients.total=2"], "the kit has 3 sites"),
    ],
)
def test_the_servers_error_is_reported_before_it_waits_for_sites(deployment, arguments, cause):
    assert cause in wait_for_error(deployment.start_server("run", *arguments))


def test_an_expired_certificate_stops_the_server_with_the_remedy(deployment):
    from fedcams.deploy.certificates import Identity, create_server_identity

    authority = Identity(
        *((deployment.kits / "authority" / n).read_bytes() for n in ("ca.crt", "ca.key"))
    )
    old = create_server_identity(authority, ["127.0.0.1"], days=-1)
    (deployment.kits / "server" / "server.crt").write_bytes(old.certificate)
    (deployment.kits / "server" / "server.key").write_bytes(old.key)
    yesterday = datetime.now(UTC) - timedelta(days=1)
    assert f"expired on {yesterday:%F}: run `fedcams renew`" in wait_for_error(
        deployment.start_server("run")
    )
