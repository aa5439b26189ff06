import os
from contextlib import closing
from urllib.request import proxy_bypass_environment

import pytest

from benchmarks.deployment.relay import Relay
from fedcams.deploy.federation import renew_certificate
from scripts.flwr_environment import BYPASS_PROXY
from tests.processes import reserve_port


def test_nodes_use_a_proxy_in_either_spelling_except_for_loopback(deployment, short_training):
    renew_certificate(deployment.kits, ["server.invalid"])  # Only the proxy can reach this name.
    server = deployment.start_server("run", *short_training, "rounds=1", "faults.quorum=1")
    with closing(Relay(deployment.port, is_proxy=True)) as proxy:
        url, remote = f"http://{proxy.address}", ("--server", "server.invalid")
        closed_url = f"http://127.0.0.1:{reserve_port()}"
        deployment.start_node("a", *remote, https_proxy=url)
        deployment.start_node("b", *remote, HTTPS_PROXY=url)
        deployment.start_node("c", http_proxy=closed_url, https_proxy=closed_url)
        server.assert_exit_success()
    assert deployment.read_metrics("run")[0]["answered"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "variables", [{}, {"no_proxy": "lan.example"}, {"NO_PROXY": "lan.example"}, {"no_proxy": "*"}]
)
def test_the_virtual_environment_adds_only_loopback_to_no_proxy(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(variables))
    for _ in range(2):  # A subprocess inherits the value, and runs the line again.
        exec(BYPASS_PROXY)
    assert os.environ["no_proxy"].count("127.0.0.1") <= 1
    assert proxy_bypass_environment("127.0.0.1")
    assert proxy_bypass_environment("lan.example") == bool(variables)
