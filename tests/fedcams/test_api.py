"""`run_simulation` and `run_sweep`, with objects."""

import inspect
import json
import os
import random
import signal
import sys
import threading
from dataclasses import dataclass
from functools import partial

import hydra
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import fedcams
from fedcams.cli import main
from fedcams.objects import register_objects
from tests import zoo
from tests.conftest import SMALL
from tests.processes import start_program

QUICK = ("rounds=2", "local.epochs=1", "local.batch_size=100", "threads=1", "device=cpu")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_dataset(size, seed):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def create_data(seed=0):
    clients = [create_dataset(size, seed + size) for size in (10, 30)]
    return {"clients": clients, "test": create_dataset(20, seed)}


@dataclass(frozen=True, kw_only=True)
class Scaled(fedcams.Algorithm):
    factor: float = 1.0

    def step(self, x, state, cohort, round):
        return x + self.factor * cohort.mean, state


class Doubled(fedcams.Task):
    def loss(self, outputs, targets):
        return 2 * super().loss(outputs, targets)


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(list(d), range(len(d)))])
def test_a_round_of_objects_is_one_gradient_step_on_the_pooled_data(wrap):
    data, model = create_data(), nn.Linear(4, 2)
    initial_weight = model.weight.detach().clone()
    result = fedcams.run_simulation(
        *(*QUICK, "rounds=1", "local.lr=0.1", "strategy.factor=3"),
        model=model,
        clients=list(map(wrap, data["clients"])),
        test=data["test"],
        strategy=Scaled(),
        task=Doubled,
    )
    assert model.weight.equal(initial_weight) and model.weight.grad is None
    inputs, targets = map(torch.cat, zip(*(d.tensors for d in data["clients"]), strict=True))
    nn.functional.cross_entropy(model(inputs), targets).backward()
    expected = model.weight - 3 * 0.1 * 2 * model.weight.grad
    torch.testing.assert_close(result.model.module.weight, expected)
    inputs, targets = data["test"].tensors
    accuracy = np.mean(np.array(result.model.predict(inputs).labels, int) == targets.numpy())
    assert [row["test_accuracy"] for row in result.metrics] == [pytest.approx(accuracy)]


def test_overrides_alone_give_the_command_s_run(read_run, tmp_path):
    result = fedcams.run_simulation(*SMALL, "strategy=fedcm")
    assert main(["run", *SMALL, "strategy=fedcm", "output=command"]) == 0
    assert read_run(result.output_directory).has_same_model(read_run(tmp_path / "command"))
    assert result.metrics == read_run(result.output_directory).metrics


def test_a_second_call_uses_its_own_data_and_names_its_clients():
    first, second, third = (
        fedcams.run_simulation(*QUICK, clients={"b": b, "a": a}).metrics[-1]
        for a, b in (create_data(seed)["clients"] for seed in (0, 1, 0))
    )
    assert first["test_loss"] == third["test_loss"] != second["test_loss"]
    assert first["answered"] == ["a", "b"]


def test_one_dataset_is_partitioned_and_a_codec_sets_the_bytes():
    overrides = (*QUICK, "clients.total=4", "partition=iid")
    plain, halved = (
        fedcams.run_simulation(*overrides, clients=create_dataset(80, 0), **options).metrics[0]
        for options in ({}, {"compression": zoo.HalfCodec()})
    )
    assert plain["clients"] == 4
    assert halved["bytes_up"] == pytest.approx(plain["bytes_up"] / 2, rel=0.01)


def test_a_callback_gets_each_row_and_can_stop_a_run_that_then_resumes():
    rows, options = [], {"model": nn.Linear(4, 2), **create_data()}

    def record_row(row):
        assert threading.current_thread() is threading.main_thread()
        rows.append(row)
        torch.manual_seed(row["round"])
        return row["round"] == 2

    overrides = (*QUICK, "rounds=4", "strategy=fedcams")
    stopped = fedcams.run_simulation(*overrides, "output=run", callback=record_row, **options)
    assert stopped.metrics == rows and len(rows) == 2
    expected = fedcams.run_simulation(*overrides, **options)
    options["model"] = nn.Linear(4, 2)  # As in a new process, with other random weights.
    resumed = fedcams.run_simulation(*overrides, "output=run", resume=True, **options)
    assert resumed.model.module.weight.equal(expected.model.module.weight)


def test_a_stored_run_needs_its_model_object_again(capsys):
    result = fedcams.run_simulation(*QUICK, "output=run", model=nn.Linear(4, 2), **create_data())
    expected = fedcams.load_model("run").module.weight
    del result
    with pytest.raises(ValueError, match="model was a Python object"):
        fedcams.load_model("run")
    assert fedcams.load_model("run", model=nn.Linear(4, 2)).module.weight.equal(expected)
    assert main(["resume", "run", "rounds=3"]) == 1
    assert "was a Python object" in capsys.readouterr().err


def get_process_state():
    return (
        *(torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()),
        *(torch.get_num_threads(), threading.enumerate(), dict(os.environ)),
        *(signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), sys.excepthook),
        *(torch.backends.cudnn.deterministic, torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("lr", [0.1, 1e30])
def test_the_caller_s_state_is_the_same_after_a_run_or_a_failure(lr, tmp_path):
    options = {"model": nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 2))}
    options |= create_data()
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"), torch.no_grad():
        expected = get_process_state()
        try:
            fedcams.run_simulation(*QUICK, f"local.lr={lr}", "threads=2", **options)
        except RuntimeError as error:
            assert "diverged" in str(error)
        assert get_process_state() == expected
        assert hydra.compose(overrides=["+a=1"]) == {"a": 1}
    assert len(list(tmp_path.glob("runs/*/diverged"))) == (lr > 1)


SCRIPT = """
import os, signal, subprocess, sys, threading, psutil, torch, flwr.serverapp, fedcams
from tests.fedcams.test_api import QUICK, create_data, get_process_state

class Net(torch.nn.Linear):
    def forward(self, inputs):
        assert not self.training or (os.getpid() != PID) == USES_WORKER
        return super().forward(inputs)

class Step(fedcams.Algorithm):
    def step(self, x, state, cohort, round):
        return x + cohort.mean, state

PID, children, signals = os.getpid(), [], []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
options = {"model": Net(4, 2), "strategy": Step(), **create_data()}
start_child = lambda row: children.append(subprocess.Popen(["sleep", "300"]))
weights, expected = [], get_process_state()
for USES_WORKER, engine in ((True, "workers=1"), (True, "workers=1"), (False, "engine=inprocess")):
    result = fedcams.run_simulation(*QUICK, engine, callback=start_child, **options)
    weights.append(result.model.module.weight)
    for index, part in enumerate(get_process_state()):
        assert part == expected[index], (index, set(part) ^ set(expected[index]))
assert weights[0].equal(weights[1]) and weights[0].equal(weights[2])
descendants = psutil.Process().children(recursive=True)
assert {c.pid for c in descendants} == {c.pid for c in children}, descendants
assert all(child.poll() is None for child in children)
os.kill(PID, signal.SIGTERM)
assert signals
"""


def test_a_script_s_classes_reach_workers_twice_and_its_process_is_left_alone(tmp_path):
    with start_program([sys.executable, "-c", SCRIPT], tmp_path) as script:
        script.assert_exit_success()


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ((), {"clients": [DataLoader(create_dataset(4, 0))]}, r"clients\[0\] is a DataLoader"),
        ((), {"clients": [create_dataset(4, 0).tensors]}, "use TensorDataset"),
        ((), {"clients": [create_dataset(4, 0), create_dataset(0, 0)]}, r"clients\[1\] is empty"),
        ((), {"clients": []}, "clients= is empty"),
        ((), {"test": create_dataset(4, 0)}, "test= needs clients="),
        ((), {"strategy": object()}, "takes a fedcams.Algorithm"),
        ((), {"strategy": type("A", (Scaled,), {"factor": 2})}, "A.factor=2 has no effect"),
        ((), {"strategy": Scaled(factor=threading.Lock())}, "strategy= can't be deep-copied"),
        ((), {"task": nn.CrossEntropyLoss()}, "takes a subclass of fedcams.Task"),
        ((), {**create_data(), "test": DataLoader([1])}, "test is a DataLoader"),
        ((), {"resume": True}, "needs the run's directory"),
        ((["rounds=1"],), {}, "each override is a string"),
        (("strategy=fedcm",), {"strategy": Scaled()}, "strategy=fedcm conflicts"),
        (("strategy.factr=2",), {"strategy": Scaled()}, "Did you mean strategy.factor"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(overrides, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        fedcams.run_simulation(*overrides, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: ConcatDataset([Subset(d, [0, 1])])])
def test_clients_whose_class_lists_differ_are_refused(wrap):
    clients = create_data()["clients"]
    clients[0].classes, clients[1].classes = ["cat", "dog"], ["dog", "fox"]
    with pytest.raises(ValueError, match="different `classes`"):
        fedcams.run_simulation(clients=list(map(wrap, clients)))


class Pets(list):
    classes = ("cat", "dog")

    def collate_fn(self, items):
        return torch.zeros(len(items), 4), torch.tensor([target for _, target in items])


def test_subsets_keep_their_dataset_s_classes_and_collate_fn():
    dataset, model = Pets(create_dataset(60, 0)), nn.Linear(4, 2)
    clients = [Subset(dataset, range(start, 60, 2)) for start in (0, 1)]
    trained = fedcams.run_simulation(*QUICK, model=model, clients=clients, test=dataset).model
    assert trained.classes == ("cat", "dog") and trained.module.weight.equal(model.weight)


def test_tensor_datasets_give_the_model_of_their_items_without_reading_each(monkeypatch):
    data, rows = create_data(), []
    options = data | {"clients": list(map(list, data["clients"]))}
    expected = fedcams.run_simulation(*QUICK, "local.batch_size=7", **options).metrics[-1]

    def start_counting(row):
        monkeypatch.setattr(TensorDataset, "__getitem__", lambda _, row: rows.append(row))

    data["clients"][0] = Subset(data["clients"][0], range(10))
    result = fedcams.run_simulation(*QUICK, "local.batch_size=7", callback=start_counting, **data)
    assert result.metrics[-1]["test_loss"] == expected["test_loss"] and not rows


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "create_model",
    [
        lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
        lambda: nn.utils.weight_norm(nn.Linear(4, 2)),
        lambda: torch.jit.script(nn.Linear(4, 2)),
    ],
)
def test_modules_that_deepcopy_mishandles_train(create_model):
    rows = fedcams.run_simulation(*QUICK, model=create_model(), **create_data()).metrics
    assert rows[1]["train_loss"] < rows[0]["train_loss"]


def test_a_run_modifies_neither_an_algorithm_nor_a_module_that_a_factory_reuses():
    class Accumulating(fedcams.Algorithm):
        def __init__(self, total=0.0, **fields):
            super().__init__(**fields)
            self.total = total

        def step(self, x, state, cohort, round):
            self.total += self.server_lr
            return torch.full_like(x, self.total), state

    layer, strategy = nn.Linear(4, 2), Accumulating(10.0)
    initial_weight, options = layer.weight.detach().clone(), create_data()
    result = fedcams.run_simulation(
        *QUICK, "strategy.server_lr=3", model=lambda: layer, strategy=strategy, **options
    )
    assert result.model.module.bias.tolist() == [10 + 2 * 3] * 2
    assert strategy.total == 10 and layer.weight.equal(initial_weight)


def test_a_call_during_another_is_refused_and_a_numpy_true_stops_a_run():
    def call_again(row):
        with pytest.raises(RuntimeError, match="another simulation is running"):
            fedcams.run_simulation(*QUICK, **create_data())
        return np.float32(row["round"]) == 1

    assert len(fedcams.run_simulation(*QUICK, callback=call_again, **create_data()).metrics) == 1


def create_layer(**attributes):
    torch.manual_seed(0)
    layer = nn.LSTM(2, 2)
    vars(layer).update(attributes)
    return layer


def create_task(factor):
    class Weighted(fedcams.Task):
        def loss(self, outputs, targets):
            return factor * super().loss(outputs, targets)

    return Weighted


@pytest.mark.parametrize(
    ("group", "create_object"),
    [
        ("strategy", lambda n: Scaled(factor=np.float32(n))),
        ("strategy", lambda n: Scaled(factor=np.full(2, n))),
        ("strategy", lambda n: Scaled(factor={"a", str(n)})),
        ("model", lambda n: lambda: nn.Dropout(n)),
        ("model", lambda n: [lambda: nn.Dropout(0), lambda: nn.Dropout(1)][n]),
        ("model", lambda n: eval("lambda: [n for _ in 'a']", {"n": n})),
        ("model", lambda n: partial(nn.Dropout, n)),
        ("model", lambda n: create_layer().requires_grad_(bool(n))),
        ("model", lambda n: create_layer(activation=[torch.relu, torch.tanh][n])),
        ("model", lambda n: create_layer(mask=torch.tensor(n))),
        ("task", create_task),
        ("clients", lambda n: [Subset(list(create_dataset(9, 0)), range(n, n + 8))]),
    ],
)
def test_only_equal_objects_share_a_sweep_s_run(group, create_object):
    def get_target_names(value):
        choices, clients = ({}, value) if group == "clients" else ({group: value}, None)
        with register_objects((), choices, clients, None, None, is_sweep=True) as objects:
            return list(objects.targets)

    first, again, other = (get_target_names(create_object(n)) for n in (0, 0, 1))
    assert first == again != other


def test_a_sweep_mixes_objects_and_names_and_is_not_repeated(read_run):
    options = {"strategy": [Scaled(), Scaled(factor=2), "fedavg"], **create_data()}
    first, second = (fedcams.run_sweep(*QUICK, "seed=0,1", **options) for _ in range(2))
    assert first == second and len(first.runs) == 6 and not first.failures
    expected = read_run(first.runs["strategy=fedavg seed=1"])
    assert read_run(first.runs["strategy=Scaled seed=1"]).has_same_model(expected)
    assert not read_run(first.runs["strategy=Scaled_ seed=1"]).has_same_model(expected)
    other = fedcams.run_sweep(*QUICK, "seed=0,1", **(options | create_data(seed=1)))
    assert other.output_directory != first.output_directory


ALGORITHM = """
import fedcams
def get_factor():
    return {factor}
class Edited(fedcams.Algorithm):
    def step(self, x, state, cohort, round):{comment}
        return x + get_factor() * cohort.mean, state
"""


@pytest.mark.parametrize("module_name", ["__main__", "edited"])
def test_a_change_of_code_is_recorded_and_logged(module_name, tmp_path, monkeypatch, caplog):
    module = type(sys)(module_name)
    module.__file__ = str(tmp_path / "edited.py")
    monkeypatch.setitem(sys.modules, "edited", module)
    for round, (factor, comment) in enumerate([(1, ""), (1, "  # Same."), (0.25, "")], 1):
        (tmp_path / "edited.py").write_text(
            source := ALGORITHM.format(factor=factor, comment=comment)
        )
        exec(source, vars(module))
        overrides = (*SMALL, f"rounds={round}", "output=run")
        fedcams.run_simulation(*overrides, strategy=module.Edited(), resume=True)
        assert ("The code of strategy has changed" in caplog.text) == (round == 3)
    lines = map(json.loads, (tmp_path / "run/provenance.jsonl").read_text().splitlines())
    assert [(line["round"], "code_changed" in line) for line in lines] == [
        *((0, False), (1, False), (2, True))
    ]


@pytest.mark.parametrize("name", fedcams.__all__)
def test_each_public_name_has_a_docstring_and_is_visible_to_type_checkers(name):
    value, source = getattr(fedcams, name), inspect.getsource(fedcams)
    assert len(value.__doc__) > 70
    assert f"{name} as {name}" in source or f"from {value.__module__} import *" in source
