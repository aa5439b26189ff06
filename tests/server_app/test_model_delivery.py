"""Each site ends a run with the server's model."""

import json

import pytest

import fedcams
from conf.compose import compose
from server_app.deployment import deploy
from tests.server_app.test_site_scores import TABLE, run_deployment  # noqa: F401
from tests.server_app.test_sites import SETTINGS, Network, run  # noqa: F401


def list_sites_with_model(run_directory):
    expected = (run_directory / "model.safetensors").read_bytes()
    paths = sorted(run_directory.parent.glob("?/*/model.safetensors"))
    return [path.parts[-3] for path in paths if path.read_bytes() == expected]


def read_byte_counts(run_directory):
    sites = json.loads((run_directory / "delivery.json").read_text())
    return [entry["bytes"] for entry in sites.values()]


def test_the_bytes_of_each_site_and_of_the_delivery_are_those_of_the_frames(tmp_path, read_run):
    class CountingNetwork(Network):
        byte_count = 0

        def send_requests(self, requests):
            calls = super().send_requests(requests)
            for call, (_, frame) in zip(calls, requests, strict=True):
                if type(frame.message).__name__ == "Delivery":
                    self.byte_count += len(bytes(frame)) + len(self._due[call][1])
            return calls

    network = CountingNetwork(tmp_path, lambda *_: 0, lambda *_: True)
    overrides = ("compression=twoway", "clients.per_round=1", "rounds=1", f"output={tmp_path}/run")
    deploy(compose([*SETTINGS, *overrides]), lambda: network)
    finished = read_run(tmp_path / "run")
    assert list_sites_with_model(finished.directory) == list("abc")
    model_bytes = sum(tensor.nbytes for tensor in finished.model.values())
    assert all(0 < count - model_bytes < 2000 for count in read_byte_counts(finished.directory))
    assert sum(read_byte_counts(finished.directory)) == network.byte_count
    (row,) = finished.metrics
    (statistics,) = row["site_statistics"].values()
    for key in ("bytes_up", "bytes_down", "train_loss"):
        assert statistics[key] == pytest.approx(row[key]) and row[key] < model_bytes


def test_sites_that_scored_the_best_model_store_it_without_a_download(run_deployment, tmp_path):  # noqa: F811
    finished = run_deployment(*TABLE, "rounds=8", "validation.fraction=0.3", "local.lr=1")
    assert finished.summary["round"] < 8
    assert list_sites_with_model(finished.directory) == list("abc")
    assert max(read_byte_counts(finished.directory)) < 200
    (directory,) = (path.parent for path in tmp_path.glob("a/*/model.safetensors"))
    actual, expected = (
        fedcams.load_model(path).predict(tmp_path / "a.csv")
        for path in (directory, finished.directory)
    )
    assert (actual.values == expected.values).all()


def test_the_same_command_sends_the_model_only_to_a_site_that_lacks_it(run_deployment, caplog):  # noqa: F811
    finished = run_deployment(*TABLE, "rounds=4", online=lambda site, now: site != "c" or now < 3)
    assert list_sites_with_model(finished.directory) == list("ab")
    assert "Site c lacks the model: it is offline" in caplog.text
    run_deployment(*TABLE, "rounds=4")
    assert list_sites_with_model(finished.directory) == list("abc")
    a, b, c = read_byte_counts(finished.directory)
    assert max(a, b) < 400 < c


def test_a_site_that_hangs_in_the_last_round_delays_the_end_by_the_grace_period(run, caplog):  # noqa: F811
    overrides = ("rounds=1", "faults.deadline=10", "faults.grace=20")
    finished = run(*overrides, delay=lambda site, _: 1e9 if site == "c" else 1)
    assert 30 < finished.seconds < 45 and "Site c lacks the model" in caplog.text
