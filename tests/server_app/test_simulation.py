import logging
import shlex

import pytest
import torch
import yaml

from client_app import worker
from conf.compose import compose
from conf.schema import SettingsError
from fedcams import run_simulation
from server_app import simulation
from server_app.run_directory import RunDirectory
from storage.tensor_file import read_tensors
from strategies.round.server import Diverged
from tests import zoo


def origin(run):
    return RunDirectory(run.directory).checkpoints.load_initial_weights()


@pytest.mark.parametrize("strategy", zoo.STRATEGIES)
def test_every_strategy_trains_well_with_its_defaults(strategy, tmp_path):
    def is_accurate(row):
        return row["test_accuracy"] >= 0.9

    overrides = ["engine=inprocess", f"strategy={strategy}", f"output={tmp_path}"]
    if strategy == "diloco":  # Its 500 steps a round would take minutes.
        overrides += ["local.steps=20", "local.warmup_steps=10", "rounds=15", "clients.total=2"]
    assert is_accurate(run_simulation(*overrides, callback=is_accurate).metrics[-1])


@pytest.mark.parametrize("model", ["cnn", "resnet18", "resnet18_gn", "convmixer"])
def test_every_built_in_model_trains(simulate, model):
    one_batch = ("partition._target_=tests.zoo.Sizes", "+partition.sizes=[8]", "local.lr=0.003")
    one_client = ("partition=iid", "clients.total=1", "clients.per_round=1", "strategy=fedavg")
    run = simulate(f"model={model}", *one_client, *one_batch, "rounds=2", "eval.every=2")
    assert run.metrics[1]["train_loss"] < run.metrics[0]["train_loss"] - 1e-5


def test_the_run_directory_holds_settings_metrics_and_a_model_that_loads(simulate):
    run = simulate(*zoo.model("Normed"), "eval.every=2")
    zoo.Normed().load_state_dict(run.model)
    assert yaml.safe_load((run.directory / "config.yaml").read_text())["clients"]["per_round"] == 3
    assert [line["round"] for line in run.metrics] == [1, 2, 3]
    assert ["test_accuracy" in line for line in run.metrics] == [False, True, True]
    for line in run.metrics:
        assert line["clients"] == len(line["drawn"]) == 3 and line["answered"] == line["drawn"]
        assert min(line["train_loss"], line["seconds"], line["bytes_up"], line["bytes_down"]) > 0


def test_no_run_overwrites_another(simulate):
    before = simulate(name="taken").metrics
    with pytest.raises(SettingsError, match="already holds a run"):
        simulate("seed=1", name="taken")
    assert simulate(name="taken", resume=True).metrics == before


def test_the_counted_bytes_are_those_of_the_frames(simulate):
    sizes = []

    def measure(handle):
        def measured(request):
            response = bytes(handle(request := bytes(request)))
            sizes.append((len(request), len(response)))
            return response

        return measured

    run = simulate("clients.per_round=1", "strategy=fedcams", wrap=measure)
    assert [line["bytes_up"] for line in run.metrics] == [up for _, up in sizes[1:]]
    parameters = 64 * 128 + 128 + 128 * 64 + 64 + 64 * 10 + 10
    for line in run.metrics:
        assert 0 < line["bytes_up"] - (4 + (parameters + 7) // 8) < 64
        assert 0 < line["bytes_down"] - 4 * parameters < 2000


@pytest.mark.parametrize("codec", zoo.CODECS)
@pytest.mark.parametrize("strategy", ["fedams", "fedcm", "scaffold"])
def test_serializing_the_messages_changes_no_result_and_no_byte_count(simulate, strategy, codec):
    def serialize(handle):
        def handle_bytes(request):
            response = handle(data := bytes(request))
            assert (len(request), len(response)) == (len(data), len(bytes(response)))
            return bytes(response)

        return handle_bytes

    overrides = (f"strategy={strategy}", f"compression={codec}", *zoo.model("Normed"))
    direct, serialized = simulate(*overrides), simulate(*overrides, wrap=serialize)
    assert direct.has_same_model(serialized)
    assert direct.untimed_metrics == serialized.untimed_metrics


@pytest.mark.parametrize("codec", zoo.CODECS)
def test_frozen_weights_and_unchanged_buffers_stay_exact(simulate, codec):
    run = simulate(*zoo.model("Normed"), f"compression={codec}", "local.weight_decay=0.1")
    start, end = origin(run), run.model
    for name in ("frozen.weight", "frozen.bias", "mask", "index", "causal"):
        assert end[name].dtype == start[name].dtype and end[name].equal(start[name]), name
    assert end["calls"].equal(torch.tensor(15))  # Three rounds of five batches.
    assert end["norm.num_batches_tracked"].equal(torch.tensor(15))
    assert end["first.weight"].equal(end["second.weight"])
    assert not end["first.weight"].equal(start["first.weight"])
    assert (end["norm.running_var"] > 0).all()
    if codec != "sign":  # One bit can't carry a zero.
        assert end["unused"].equal(start["unused"])


@pytest.mark.parametrize("codec", zoo.CODECS)
@pytest.mark.parametrize(("dtype", "extreme"), [("bfloat16", 1e30), ("float16", 6e4)])
def test_16_bit_weights_train_and_untouched_ones_stay_exact(simulate, dtype, extreme, codec):
    custom = (f"+model.dtype={dtype}", f"+model.extreme={extreme}", f"compression={codec}")
    run = simulate(*zoo.model("Half"), *custom, "strategy=fedavg", "rounds=8", "local.lr=0.2")
    assert run.model["head.weight"].dtype == getattr(torch, dtype)
    exact = 1 if codec == "sign" else 2
    assert run.model["untouched"][:exact].equal(origin(run)["untouched"][:exact])
    assert run.metrics[-1]["test_accuracy"] > 0.6


def test_tiny_clients_train_with_batchnorm_and_an_empty_one_is_named(simulate, caplog):
    sizes = ("partition=iid", "partition._target_=tests.zoo.Sizes", "+partition.sizes=[0,1,5,33]")
    cohort = ("clients.total=4", "clients.per_round=4", "local.batch_size=32")
    run = simulate(*zoo.model("Normed"), *sizes, *cohort, "faults.quorum=1")
    assert all(tensor.isfinite().all() for name, tensor in run.model.items() if name != "causal")
    assert run.metrics[0]["answered"] == ["1", "2", "3"]
    assert run.metrics[0]["dropped"] == {"0": "it has no examples"}
    assert caplog.text.count("leaves out client 0: it has no examples") == 1


def test_nodes_log_their_device(simulate, caplog):
    caplog.set_level(logging.INFO, "fedcams")
    simulate("device=auto")
    assert ("on cuda" if torch.cuda.is_available() else "on cpu") in caplog.text


@pytest.mark.parametrize("cause", ["local.lr=1e4", "strategy.server_lr=1e12"])
def test_divergence_stops_with_the_round_and_keeps_a_good_checkpoint(simulate, tmp_path, cause):
    with pytest.raises(Diverged, match=r"diverged in round \d+.*local\.lr or strategy\.server_lr"):
        simulate("strategy=fedavg", cause, "rounds=20", name="run")
    for path in (tmp_path / "run/checkpoints").glob("round-*"):
        assert read_tensors(path)[0]["model"].isfinite().all()


def test_the_seed_decides_the_model(simulate):
    first = simulate(*zoo.model("Normed"))
    assert simulate(*zoo.model("Normed")).has_same_model(first)
    assert not simulate(*zoo.model("Normed"), "seed=1").has_same_model(first)


def test_data_and_model_load_once_for_a_run(simulate, monkeypatch):
    built, real = [], worker.Workload
    monkeypatch.setattr(worker, "Workload", lambda *args: built.append(1) or real(*args))
    simulate("rounds=6")
    assert len(built) == 1


def test_saved_weights_travel_once_to_each_client(simulate):
    first = simulate("rounds=10")
    everyone = ("clients.per_round=6", "compression=twoway", "local.lr=0.001")
    run = simulate(f"model.weights={first.directory}", *everyone)
    whole = 6 * sum(tensor.nbytes for tensor in first.model.values())
    assert run.metrics[0]["bytes_down"] > whole > 10 * run.metrics[1]["bytes_down"]
    assert run.metrics[-1]["test_accuracy"] >= first.metrics[-1]["test_accuracy"] - 0.02


@pytest.mark.parametrize("codec", ["none", "twoway"])
def test_the_last_federated_evaluation_is_that_of_the_saved_model(simulate, codec):
    central = simulate(f"compression={codec}").metrics[-1]
    federated = simulate(f"compression={codec}", "eval.where=sites").metrics[-1]
    assert sum(site["examples"] for site in federated["sites"].values()) == 360
    assert federated["test_loss"] == pytest.approx(central["test_loss"], rel=1e-5)
    assert federated["test_accuracy"] == pytest.approx(central["test_accuracy"])


@pytest.mark.parametrize(
    ("overrides", "scorers"),
    [
        ("threads=1", 16),
        ("threads=1 workers=3", 3),
        ("threads=1 engine=inprocess", 1),
        ("threads=2 clients.per_round=5", 3),
        ("threads=4 clients.per_round=4", 1),
    ],
)
def test_evaluation_leaves_workers_of_several_threads_their_cores(monkeypatch, overrides, scorers):
    monkeypatch.setattr(simulation, "get_core_count", lambda: 16)
    assert (
        simulation._count_scorers(compose(["clients.per_round=10", *overrides.split()])) == scorers
    )


def test_clients_without_examples_never_displace_others(simulate, caplog):
    run = simulate("clients.total=10000", "clients.per_round=10", "rounds=20", "partition=iid")
    assert [row["clients"] for row in run.metrics] == [10] * 20
    assert "8563 of 10000 clients have no examples" in caplog.text


def test_a_model_that_exceeds_the_memory_is_named_with_its_size(simulate):
    width = 2**22
    count = 65 * 4 + 5 * width + (width + 1) * width + (width + 1) * 10
    with pytest.raises(RuntimeError, match=f"out of memory. The model has {count:,} parameters"):
        simulate(f"model.hidden=[4,{width},{width}]")


def test_advice_with_a_path_can_be_pasted_into_a_shell(simulate, tmp_path):
    simulate(name="my run <b>")
    with pytest.raises(SettingsError) as error:
        simulate(name="my run <b>")
    assert shlex.split(str(error.value).split("`")[1])[-1] == str(tmp_path / "my run <b>")


@pytest.mark.parametrize(("strategy", "codec"), [("scaffold", "topk"), ("feddyn", "sign")])
def test_clients_that_remember_stay_stable_under_a_biased_codec(simulate, strategy, codec):
    federation = ("clients.total=10", "clients.per_round=10", "local.batch_size=10", "rounds=40")
    run = simulate(f"strategy={strategy}", f"compression={codec}", *federation, "local.epochs=2")
    assert min(row["test_accuracy"] for row in run.metrics[-10:]) > 0.94


def test_feddyn_with_top_k_is_refused_before_anything_is_written(simulate, tmp_path):
    with pytest.raises(ValueError, match="strategy=feddyn diverges with compression=topk"):
        simulate("strategy=feddyn", "compression=topk")
    assert not list(tmp_path.iterdir())
