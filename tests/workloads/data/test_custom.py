import random

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import fedcams
from client_app.handler import RequestHandler
from conf.compose import compose
from conf.typed import create_builder
from server_app import simulation
from transport.base import InProcessTransport
from workloads.source import DataError, Misfit

MODULE = "tests.workloads.custom_code"
CPU = torch.device("cpu")
TRAINING_OVERRIDES = ("partition=iid", "strategy=fedavg", "local.batch_size=5", "rounds=8")


def select_data(name, *overrides):
    return "data=custom", f"data._target_={MODULE}.{name}", *overrides


def select_model(name):
    return "model=custom", f"model._target_={MODULE}.{name}"


def create_source(*overrides):
    return create_builder(compose(overrides))("data")


@pytest.mark.parametrize("name", ["ByKeyword", "ByDictionary"])
def test_regression_on_dictionaries_finds_the_true_weights(simulate, name):
    run = simulate(*select_data("Records"), *select_model(name), *TRAINING_OVERRIDES)
    assert run.model["linear.weight"][0].tolist() == pytest.approx([2, -1], abs=0.02)
    assert run.metrics[-1]["test_mae"] < 0.02
    predicted = fedcams.load_model(run.directory).predict({"a": [1.0, 0.0], "b": [1.0, 3.0]})
    assert predicted.values[:, 0] == pytest.approx([1, -3], abs=0.05)


def test_a_custom_loss_and_metrics_are_used(simulate):
    task = ("task=custom", "task.loss=torch.nn.L1Loss")
    task += (f"task.metrics=[{MODULE}.count_examples,{MODULE}.compute_max_error]",)
    last = simulate(
        *select_data("Records"), *select_model("ByKeyword"), *TRAINING_OVERRIDES, *task
    ).metrics[-1]
    assert last["test_loss"] == pytest.approx(last["test_mae"])
    assert last["test_mae"] < last["test_compute_max_error"] < 0.3
    assert last["test_count_examples"] == 100


@pytest.mark.parametrize("group", ["default", "custom"])
def test_a_task_subclass_works_with_either_choice_of_the_group(simulate, group):
    task = (f"task={group}", f"task._target_={MODULE}.AbsoluteErrorTask", "partition=iid")
    run = simulate(*select_data("Records"), *select_model("ByKeyword"), *task)
    assert run.metrics[-1]["test_loss"] == pytest.approx(run.metrics[-1]["test_mae"])
    assert fedcams.load_model(run.directory).predict({"a": [1.0], "b": [1.0]}).values.shape == (
        1,
        1,
    )


@pytest.mark.parametrize("task", [(), ("task=custom", "task.loss=torch.nn.BCEWithLogitsLoss")])
def test_a_lazy_model_with_one_logit_separates_two_classes(simulate, task):
    run = simulate(
        *select_data("Points"),
        *select_model("create_single_logit_model"),
        *TRAINING_OVERRIDES,
        *task,
    )
    assert run.metrics[-1]["test_accuracy"] > 0.9


def test_a_random_dataset_depends_on_the_jobs_seed_alone_and_restores_the_global_generators(
    simulate,
):
    overrides = select_data("Points", "+data.noise=0.1")
    source = create_source(*overrides)
    train = source.load(source.describe({"a": source.survey()}), CPU).train

    def read_batch(seed, global_seed):
        random.seed(global_seed), np.random.seed(global_seed), torch.manual_seed(global_seed)
        before = torch.get_rng_state()
        inputs, _ = next(
            train.iterate_batches(torch.arange(9), 9, torch.Generator().manual_seed(seed))
        )
        assert torch.get_rng_state().equal(before)
        return inputs

    assert read_batch(1, 5).equal(read_batch(1, 6))
    assert not read_batch(1, 5).equal(read_batch(2, 5))
    first, second = (simulate(*overrides, *select_model("create_dropout_model")) for _ in range(2))
    assert first.has_same_model(second)
    assert first.untimed_metrics == second.untimed_metrics


def test_a_site_that_lacks_a_class_remaps_its_class_indices():
    first, second = (
        create_source(*select_data("Named", f"+data.names={n}", "data.min_count=1"))
        for n in ("[ant,cat,dog]", "[cat,dog]")
    )
    description = first.describe({"a": first.survey(), "b": second.survey()})
    train = second.load(description, CPU).train
    assert description.classes == ("ant", "cat", "dog")
    assert (
        train.labels.tolist()
        == next(train.iterate_batches(torch.arange(2), 2))[1].tolist()
        == [1, 2]
    )


def test_a_site_with_other_inputs_raises_misfit():
    reference, mismatched = (
        create_source(*select_data("Points")),
        create_source(*select_data("Points", "+data.width=3")),
    )
    surveys = {"a": reference.survey(), "b": reference.survey()}
    with pytest.raises(Misfit, match=r"site c: it has inputs of shape \(3,\).*a has .*\(2,\)"):
        reference.describe(surveys | {"c": mismatched.survey()})
    with pytest.raises(DataError, match=r"shape \(3,\), and the run's \(2,\)"):
        mismatched.load(reference.describe(surveys), CPU)


def test_a_torchvision_dataset_works_and_is_not_opened_without_a_path(simulate, tmp_path):
    for number in range(20):
        (directory := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 255 * (number % 2)).save(directory / f"{number}.png")
    overrides = ("data=custom", "data._target_=torchvision.datasets.ImageFolder")
    assert not create_source(*overrides).has_local_data()
    overrides += (f"data.path={tmp_path / 'images'}",)
    with pytest.raises(DataError, match="can't be stacked"):
        create_source(*overrides).survey()
    run = simulate(
        *overrides, "+data.transform._target_=torchvision.transforms.ToTensor", *TRAINING_OVERRIDES
    )
    assert run.metrics[-1]["test_accuracy"] == 1


def test_a_run_starts_from_saved_weights(simulate, tmp_path):
    exact = {"linear.weight": torch.tensor([[2.0, -1.0]]), "linear.bias": torch.zeros(1)}
    safetensors.torch.save_file(exact, file := tmp_path / "start.safetensors")
    overrides = (
        *select_data("Records"),
        *select_model("ByKeyword"),
        "partition=iid",
        "strategy=fedavg",
    )
    assert simulate(*overrides, f"model.weights={file}").metrics[0]["test_loss"] < 1e-10


def test_a_custom_strategy_codec_and_source_plug_in_through_yaml(tmp_path, read_run, simulate):
    for group, name in (("strategy", "Stride"), ("compression", "half")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(f"name: mine\n_target_: {MODULE}.{name}\n")

    def run(name, *overrides):
        common = (*select_data("Parity"), "clients.total=2", "threads=1", "engine=inprocess")
        common += ("validation.fraction=0",)
        settings = compose([*common, f"output={tmp_path / name}", *overrides], tmp_path)
        simulation.simulate(
            settings, lambda *_: InProcessTransport(RequestHandler(None).handle_request)
        )
        return read_run(tmp_path / name)

    one = run("one", "strategy=mine", "rounds=1")
    two = run("two", "strategy=mine", "rounds=2", "compression=mine")
    torch.testing.assert_close(two.model, {name: value + 1 for name, value in one.model.items()})
    assert two.metrics[0]["bytes_up"] / one.metrics[0]["bytes_up"] == pytest.approx(0.5, abs=0.01)
