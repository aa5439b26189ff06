"""The strategies through Flower's own `Strategy.start`, `ClientApp` and messages."""

import copy
import shutil
import uuid
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, Strategy
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from flwr.supercore.task_identity import TaskIdentity
from torch import nn

import fedcams

NAMES = (
    *("FedAMS", "FedAMSGrad", "FedCAMS", "FedCM", "FedAvg", "FedAvgM"),
    *("FedAdam", "FedYogi", "FedAdagrad", "FedProx", "SCAFFOLD", "FedDyn", "FedNova", "DiLoCo"),
)


@pytest.fixture(autouse=True)
def outside_a_run(monkeypatch, tmp_path):
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))


class Grid:
    """Two nodes, whose ClientApp is called directly."""

    def __init__(self, app):
        self.app, self.bytes = app, 0

    def get_node_ids(self):
        return [10, 11]

    def send_and_receive(self, messages, timeout):
        return [self.call(copy.deepcopy(message)) for message in messages]

    def call(self, message):
        message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
        self.count(message)
        try:
            reply = self.app(
                message, Context(1, message.metadata.dst_node_id, {}, RecordDict(), {})
            )
        except Exception as error:
            return Message(
                Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error)), reply_to=message
            )
        self.count(reply)
        return reply

    def count(self, message):
        self.bytes += sum(record.count_bytes() for record in message.content.values())


def client(work, mods=()):
    """`work(arrays, node)` gives the trained arrays."""
    app = ClientApp(mods=list(mods))

    def reply(message, **records):
        metrics = MetricRecord({"num-examples": 5})
        return Message(RecordDict({"metrics": metrics, **records}), reply_to=message)

    @app.train()
    def train(message, context):
        return reply(message, arrays=work(message.content["arrays"], context.node_id - 10))

    @app.evaluate()
    def evaluate(message, context):
        assert len(message.content["arrays"])
        return reply(message)

    return app


def run(strategy, app, start, rounds):
    return strategy.start(Grid(app), start, rounds).arrays


def add_deltas(*deltas):
    turns = [iter(deltas), iter(deltas)]
    return lambda arrays, node: ArrayRecord(
        [arrays.to_numpy_ndarrays()[0] + np.float32(next(turns[node]))]
    )


ZEROS = ArrayRecord([np.zeros(3, np.float32)])


@pytest.mark.parametrize("name", NAMES)
def test_each_is_a_flower_strategy_with_flowers_arguments(name):
    strategy = getattr(fedcams, name)(fraction_train=0.5, min_train_nodes=1, server_lr=0.3)
    assert isinstance(strategy, Strategy) and strategy.fraction_train == 0.5


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"no argument beta_1.*beta1"):
        fedcams.FedAMS(beta_1=0.9)
    with pytest.raises(ValueError, match="server_lr=-1 must be above 0"):
        fedcams.FedAMS(server_lr=-1)


def test_fedams_gives_the_worked_values_with_an_untouched_client():
    app = client(add_deltas([0.5, -0.01, 0], [0.02, -0.01, 0]))
    (x,) = run(fedcams.FedAMS(server_lr=1), app, ZEROS, 2).to_numpy_ndarrays()
    assert x.tolist() == pytest.approx([1.94, -0.091706, 0], abs=1e-5)


@pytest.mark.parametrize("aggregation", ["median", "trimmed_mean", "nnm_trimmed_mean"])
def test_a_robust_rule_discounts_a_bad_node(aggregation):
    def add_delta(arrays, node):
        return ArrayRecord([arrays.to_numpy_ndarrays()[0] + np.float32(-1e9 if node == 1 else 2)])

    grid = Grid(client(add_delta))
    grid.get_node_ids = lambda: [10, 11, 12]
    result = fedcams.FedAvg(aggregation=aggregation, fraction=0.3).start(grid, ZEROS, 2)
    assert result.arrays.to_numpy_ndarrays()[0].tolist() == [4, 4, 4]
    assert result.train_metrics_clientapp[2]["discounted"] == [11]


def test_error_feedback_works_through_the_mod():
    app = client(add_deltas([3, 2, 0], [3, 2, 0]), [fedcams.mod])
    (x,) = run(fedcams.FedAvg(compression="topk", ratio=0.3), app, ZEROS, 2).to_numpy_ndarrays()
    assert x.tolist() == [3, 4, 0]


def descend(
    arrays, node, *, correct=True, step=lambda optimizer, closure: (closure(), optimizer.step())
):
    c, steps = [(1, 2), (3, 1)][node]
    model = nn.ParameterDict({"y": nn.Parameter(torch.zeros(1))})
    model.load_state_dict(arrays.to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if correct:
        fedcams.correct(optimizer, model)

    def compute_gradient():
        optimizer.zero_grad()
        ((model["y"] - c) ** 2 / 2).backward()

    for _ in range(steps):
        step(optimizer, compute_gradient)
    return ArrayRecord(model.state_dict())


POINT = ArrayRecord({"y": torch.zeros(1)})


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (lambda: fedcams.FedCM(alpha=0.5), 0.3116625),
        # d is 0.17 (1 - x) and 0.1 (3 - x), so x is 0.235 after round 1.
        (lambda: fedcams.FedProx(mu=2), 0.438275),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step": lambda optimizer, closure: optimizer.step(closure)},
        {"step": lambda optimizer, closure: optimizer.step(closure=closure)},
    ],
)
def test_one_line_around_the_optimiser_gives_the_worked_values(strategy, expected, options):
    arrays = run(strategy(), client(partial(descend, **options), [fedcams.mod]), POINT, 2)
    assert arrays["y"].numpy().item() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("name", ["FedCAMS", "FedCM"])
def test_a_client_without_the_mod_is_told_to_add_it(name):
    with pytest.raises(RuntimeError, match=r"mods=\[fedcams.mod\]"):
        run(getattr(fedcams, name)(), client(descend), POINT, 1)


def test_a_client_without_the_line_is_told_to_add_it():
    app = client(lambda arrays, node: descend(arrays, node, correct=False), [fedcams.mod])
    with pytest.raises(RuntimeError, match=r"fedcams.correct\(optimizer, model\)"):
        run(fedcams.FedCM(), app, POINT, 1)


def test_the_mod_and_the_line_do_nothing_under_flowers_own_strategy():
    arrays = run(FlowerFedAvg(), client(descend, [fedcams.mod]), POINT, 1)
    assert arrays["y"].numpy().item() == pytest.approx((0.19 + 0.3) / 2)


@pytest.mark.parametrize("compression", ["none", "sign"])
@pytest.mark.parametrize("fault", ["raises", "nan", "shape"])
def test_one_bad_client_is_left_out(fault, compression):
    def work(arrays, node):
        if node == 0:
            return ArrayRecord([np.ones(3, np.float32)])
        if fault == "raises":
            raise KeyError("its own bug")
        return ArrayRecord([np.full(3 if fault == "nan" else 4, np.nan, np.float32)])

    arrays = run(fedcams.FedAvg(compression=compression), client(work, [fedcams.mod]), ZEROS, 1)
    assert arrays.to_numpy_ndarrays()[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("compression", ["none", "sign", "twoway"])
@pytest.mark.parametrize("named", [True, False])
def test_batchnorm_statistics_are_averaged_with_or_without_names(named, compression):
    def record(variance, count):
        norm = nn.BatchNorm1d(1)
        norm.running_var.fill_(variance)
        norm.num_batches_tracked.fill_(count)
        state = norm.state_dict()
        return ArrayRecord(state if named else [tensor.numpy() for tensor in state.values()])

    app = client(lambda arrays, node: record(0.01, 4 + 2 * node), [fedcams.mod])
    arrays = run(fedcams.FedAMS(server_lr=1, compression=compression), app, record(0.05, 0), 1)
    *_, variance, count = arrays.to_numpy_ndarrays()
    assert variance == np.float32(0.01) and (count, count.shape, count.dtype) == (5, (), np.int64)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_weight_that_no_client_changed_stays_exact(dtype):
    def work(arrays, node):
        return ArrayRecord([arrays.to_numpy_ndarrays()[0] + np.array([0, 0.5], dtype)])

    start = np.array([0.1, 0], dtype)
    (x,) = run(fedcams.FedAMS(), client(work), ArrayRecord([start]), 3).to_numpy_ndarrays()
    assert x.dtype == dtype and x[0] == start[0] and x[1] > 0


def test_two_way_compression_converges_and_survives_a_lost_disk(tmp_path):
    torch.manual_seed(0)
    start = torch.randn(200, 200)
    target, calls = start + torch.randn(200, 3) @ torch.randn(3, 200), []

    def work(arrays, node):
        calls.append(node)
        x = arrays.to_torch_state_dict()["w"]
        return ArrayRecord({"w": x + 0.1 * (target - x)})

    def delete_state(round, arrays):
        if round == 5:
            shutil.rmtree(tmp_path / "fedcams-mod")

    grid = Grid(client(work, [fedcams.mod]))
    strategy = fedcams.FedAvg(compression="twoway", coarseness=0.25)
    result = strategy.start(grid, ArrayRecord({"w": start}), 40, evaluate_fn=delete_state)
    assert len(calls) == 2 * 40  # The repair takes place within the round.
    assert (result.arrays.to_torch_state_dict()["w"] - target).norm() < 0.2 * (
        start - target
    ).norm()
    assert grid.bytes < 40 * 2 * 3 * start.nbytes / 10


def fail_once(node_to_fail):
    failures = [KeyError("a transient fault")]

    def train(arrays, node):
        if node == node_to_fail and failures:
            raise failures.pop()
        return ArrayRecord([np.full(3, 1 + 2 * node, np.float32)])

    return train


@pytest.mark.parametrize(("quorum", "expected"), [(0, 1), (0.5, 1), (1, 2)])
def test_a_round_below_its_quorum_is_retried(quorum, expected):
    arrays = run(fedcams.FedAvg(quorum=quorum), client(fail_once(1)), ZEROS, 1)
    assert arrays.to_numpy_ndarrays()[0].tolist() == [expected] * 3


def test_a_quorum_that_is_never_reached_names_the_cause():
    with pytest.raises(RuntimeError, match=r"0 replies and needs 1 .*ZeroDivision.* 3 attempts"):
        run(fedcams.FedAvg(quorum=0.5), client(lambda arrays, node: 1 / 0), ZEROS, 1)


def test_the_seed_draws_the_cohort():
    def list_cohorts(seed):
        nodes, strategy = [], fedcams.FedAvg(fraction_train=0.5, min_train_nodes=1, seed=seed)
        run(strategy, client(lambda arrays, node: nodes.append(node) or arrays), ZEROS, 20)
        return nodes

    assert list_cohorts(0) == list_cohorts(0) != list_cohorts(1)


def test_a_wrapper_works_unless_it_changes_the_arrays():
    def wrap(noise_multiplier):
        inner = fedcams.FedAMS(server_lr=1)
        return DifferentialPrivacyServerSideFixedClipping(inner, noise_multiplier, 100.0, 2)

    deltas = [0.5, -0.01, 0], [0.02, -0.01, 0]
    (x,) = run(wrap(0.0), client(add_deltas(*deltas)), ZEROS, 2).to_numpy_ndarrays()
    assert x.tolist() == pytest.approx([1.94, -0.091706, 0], abs=1e-5)
    with pytest.raises(ValueError, match="A wrapper that changes them"):
        run(wrap(1.0), client(add_deltas(*deltas)), ZEROS, 2)


def add_node_number(arrays, node):
    return ArrayRecord([arrays.to_numpy_ndarrays()[0] + np.float32(node + 1)])


def test_a_subclass_may_choose_the_nodes():
    class Last(fedcams.FedAvg):
        def configure_train(self, *arguments):
            (message,) = super().configure_train(*arguments)
            return [Message(message.content, 11, "train")]

    arrays = run(Last(fraction_train=0.5, min_train_nodes=1), client(add_node_number), ZEROS, 8)
    assert arrays.to_numpy_ndarrays()[0].tolist() == [8 * 2] * 3


def add_address(content, node):
    return Message(RecordDict({**content, "address": MetricRecord({"node": node})}), node, "train")


def require_address(message, context, call_next):
    assert message.content["address"]["node"] == context.node_id
    return call_next(message, context)


def test_each_node_gets_the_content_that_was_built_for_it():
    class Addressed(fedcams.FedAvg):
        def _construct_messages(self, record, node_ids, message_type):
            return [add_address(record, node) for node in node_ids]

    app = client(add_node_number, [require_address])
    arrays = run(Addressed(fraction_evaluate=0), app, ZEROS, 1)
    assert arrays.to_numpy_ndarrays()[0].tolist() == [1.5] * 3


def test_a_repair_that_lacks_a_subclass_s_records_is_repeated_in_the_next_round(tmp_path):
    class Addressed(fedcams.FedAvg):
        def configure_train(self, round, *arguments):
            if round == 2:
                shutil.rmtree(tmp_path / "fedcams-mod")
            messages = super().configure_train(round, *arguments)
            return [add_address(m.content, m.metadata.dst_node_id) for m in messages]

    app = client(add_node_number, [fedcams.mod, require_address])
    arrays = run(Addressed(compression="sign", fraction_evaluate=0), app, ZEROS, 4)
    assert arrays.to_numpy_ndarrays()[0].tolist() == [3 * 1.5] * 3


def test_replies_in_any_order_are_summed_one_at_a_time(monkeypatch):
    strategy, grid, clients = fedcams.FedAvg(), Grid(client(add_node_number)), []
    replies = grid.send_and_receive(strategy.configure_train(1, ZEROS, ConfigRecord(), grid), 1)
    handle_reply = strategy.coordinator.handle_reply

    def record_accepted(*arguments):
        handle_reply(*arguments)
        clients.append(list(strategy.coordinator.accepted))

    monkeypatch.setattr(strategy.coordinator, "handle_reply", record_accepted)
    arrays, _ = strategy.aggregate_train(1, replies[::-1] * 2)
    assert clients == [[0], [0, 1]] and arrays.to_numpy_ndarrays()[0].tolist() == [1.5] * 3
