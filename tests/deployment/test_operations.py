"""A long run as its operator sees it, with real processes."""

import json
import signal
import ssl
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

import fedcams
from benchmarks.deployment.local import LocalDeployment, has_same_model
from fedcams.cli import main
from fedcams.deploy import certificates, federation
from fedcams.status.locate import read_path_status
from tests import zoo
from tests.server_app.test_site_scores import write_table

MODEL = zoo.model("Throttled")
SETTINGS = (*MODEL, "local.epochs=1", "local.batch_size=1000", "strategy=fedcams", "threads=1")


@pytest.fixture
def deployment(tmp_path):
    with LocalDeployment(tmp_path, "ab") as deployment:
        yield deployment


def create_shifted_clock(**offset):
    return SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(**offset))


def read_status_json(path, capsys):
    capsys.readouterr()
    exit_status = main(["status", str(path), "--json"])
    return exit_status, json.loads(capsys.readouterr().out)


def test_a_run_is_inspected_renewed_stopped_retuned_and_delivered(deployment, capsys):
    kits, server_kit = deployment.kits, deployment.kits / "server"
    command = ("server", server_kit, *SETTINGS, "faults.quorum=1")
    server = deployment.start_command(*command, "rounds=1000000")
    node_a = deployment.start_node("a", MODEL[1])
    server.wait_until(lambda: "missing (b)" in str(read_path_status(server_kit).reason))
    assert read_path_status(server_kit).state == "waiting"
    assert main(["status", str(server_kit), "--stall-seconds", "0.001"]) == 3

    federation.renew_certificate(kits)
    served = ssl.get_server_certificate(("127.0.0.1", deployment.port))
    assert served == (server_kit / "server.crt").read_text()
    node_b = deployment.start_node("b", MODEL[1], STEP_DELAY_SECONDS="0.3")
    server.wait_until(lambda: read_path_status(kits / "b").round >= 3)
    exit_status, status = read_status_json(server_kit, capsys)
    assert (exit_status, status["state"], status["rounds"]) == (0, "running", 1000000)
    assert status["sites"]["b"]["seconds"] >= 0.3 and status["remaining_seconds"] > 0.3 * 999_000
    assert read_status_json(kits / "b", capsys)[1]["sites"]["b"]["bytes_up"] > 0
    (run,) = (server_kit / "runs").iterdir()
    assert fedcams.load_model(run).module.calls >= 1

    server.send_signal(signal.SIGHUP)
    assert server.wait() == 128 + signal.SIGHUP
    round = json.loads((run / "summary.json").read_text())["round"]
    assert f"Stopped by SIGHUP.\nRound {round} is saved" in (run / "run.log").read_text()
    assert read_status_json(run, capsys)[0] == 3

    other = deployment.start_command(*command, "local.lr=0.01", "--listen", "127.0.0.2")
    other.wait_for_output(f"stopped at round {round} of 1000000 (this one changes local.lr from")
    other.kill()
    rounds = f"rounds={round + 2}"
    resumed = deployment.start_command("resume", run, "local.lr=0.01", rounds)
    for process in (resumed, node_a, node_b):
        process.assert_exit_success()
    changes = f"local.lr_changes=[[{round + 1},0.01]]"
    assert has_same_model(run, deployment.run_simulation("expected", *SETTINGS, rounds, changes))
    for site in deployment.sites:
        (model,) = (kits / site).glob("state/*/model.safetensors")
        assert model.read_bytes() == (run / "model.safetensors").read_bytes()
        assert read_path_status(kits / site).model_directory == str(model.parent)

    model.unlink()
    deployment.start_command(*command, rounds, "--stay", "faults.grace=0").wait_for_output(
        "Finished"
    )
    deployment.start_node("b", MODEL[1]).assert_exit_success()
    assert model.read_bytes() == (run / "model.safetensors").read_bytes()
    assert read_status_json(server_kit, capsys)[1]["state"] == "finished"


def test_a_check_prints_the_survey_and_neither_sends_it_nor_joins(deployment, capsys, monkeypatch):
    table, kit = deployment.directory / "a.csv", deployment.kits / "a"
    write_table(table)

    def run_check(*overrides):
        capsys.readouterr()
        exit_status = main(["node", str(kit), "--check", f"data.path={table}", *overrides])
        return exit_status, capsys.readouterr().out

    exit_status, output = run_check("data=csv")
    assert exit_status == 1 and "FAILED connection" in output and "ok     data" in output
    server = deployment.start_server("run", "data=csv", "data.label=label", "faults.quorum=1")
    server.wait_for_output("Listening")
    node = deployment.start_node("a", f"data.path={table}")
    server.wait_for_output("Site a has connected")
    exit_status, output = run_check()
    assert exit_status == 0 and "ok     clock" in output and "160 training and 40 test" in output
    sent = json.loads(node.output.partition("sends the survey ")[2].splitlines()[0])
    assert json.JSONDecoder().raw_decode(output.partition("this survey:\n")[2])[0] == sent
    assert node.is_running and server.output.count("Site a has") == 1

    table.write_text("x,y\n1,2\n")
    assert "FAILED data" in run_check()[1]
    assert "FAILED device" in run_check("device=cuda:7")[1]
    with monkeypatch.context() as patch:
        patch.setattr("transport.grpc.authentication.datetime", create_shifted_clock(minutes=1))
        assert "clock is over 5 s ahead" in run_check()[1]

    authority = certificates.Identity(
        *((deployment.kits / "authority" / name).read_bytes() for name in ("ca.crt", "ca.key"))
    )

    def install_certificate(days):
        with monkeypatch.context() as patch:
            patch.setattr(certificates, "datetime", create_shifted_clock(days=days))
            identity = certificates.create_server_identity(authority, ["127.0.0.1"])
        (kit.parent / "server/server.key").write_bytes(identity.key)
        (kit.parent / "server/server.crt").write_bytes(identity.certificate)

    install_certificate(days=5)
    assert "not yet valid by this machine's clock" in run_check()[1]
    install_certificate(days=-900)
    server.wait_for_output(f"Keeping the previous certificate: {kit.parent}/server/server.crt exp")
