"""The evaluation before round 1."""

import json
import time

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from conf.compose import compose
from server_app.deployment import deploy
from server_app.run_directory import RunDirectory
from tests import zoo
from tests.server_app.test_sites import SETTINGS, Network
from workloads.data.digits import Digits


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


@pytest.mark.parametrize("where", ["server", "sites"])
def test_the_scores_are_the_initial_model_s_and_survive_a_resume(simulate, where):
    overrides = (*zoo.model("Linear"), "compression=twoway", f"eval.where={where}")
    start_time = time.time()
    simulate(*overrides, "rounds=1", name="run")
    run = simulate(*overrides, "rounds=2", name="run", resume=True)
    model, source = zoo.Linear(), Digits(**{"augment": False, "validation": 0})
    model.load_state_dict(RunDirectory(run.directory).checkpoints.load_initial_weights())
    test = source.load(source.describe({}), torch.device("cpu")).test
    ((images, labels),) = test.iterate_batches(torch.arange(len(test)), len(test))
    summary, logits = read_summary(run.directory), model(images).detach()
    assert summary["initial_test_loss"] == pytest.approx(float(cross_entropy(logits, labels)))
    accuracy = float((logits.argmax(1) == labels).double().mean())
    assert summary["initial_test_accuracy"] == pytest.approx(accuracy)
    first, second = (row["timestamp"] for row in run.metrics)
    assert start_time < first < second < time.time()


def test_sites_score_a_warm_start_and_download_its_weights_once(tmp_path, read_run):
    save_file({"head.weight": torch.zeros(10, 64), "head.bias": torch.zeros(10)}, tmp_path / "w")
    target = zoo.model("Linear")[1]
    network = Network(tmp_path, lambda *_: 0, lambda site, _: site != "c", lambda _: [target])
    overrides = [*SETTINGS, *zoo.model("Linear"), f"model.weights={tmp_path}/w", "rounds=1"]
    overrides += ["eval.where=sites", "faults.grace=0", f"output={tmp_path}/run"]
    network.list_members, network.get_site_name = lambda: list("abc"), "abc".__getitem__
    network.limit_reply_bytes, network.get_certificate = lambda _: None, lambda _: b""
    deploy(compose(overrides), lambda: network)
    summary, (row,) = read_summary(tmp_path / "run"), read_run(tmp_path / "run").metrics
    assert summary["initial_test_loss"] == pytest.approx(torch.tensor(10).log().item())
    assert summary["initial_missing_sites"] == ["c"]
    model_bytes = 4 * 650
    assert 2 * model_bytes < row["bytes_setup"] < 2 * (model_bytes + 3000)
    assert row["bytes_down"] < 2 * (2 * model_bytes + 2000)  # To train, and to evaluate.
