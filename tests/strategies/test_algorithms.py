"""Expected values are literals, or follow the papers' rules in plain Python floats."""

import dataclasses
import math

import pytest
import torch
from torch import nn

import fedcams
from client_app.training.local_model import TrainingJob
from client_app.training.trainer import Trainer
from compression import scheme
from compression.codec import Layout
from conf.compose import compose
from conf.schema import Local
from conf.typed import create_builder
from storage.client_state import DiskStateStore
from strategies.algorithm import Cohort
from strategies.diloco import DiLoCo
from strategies.fedadagrad import FedAdagrad
from strategies.fedadam import FedAdam
from strategies.fedams import FedAMS
from strategies.fedamsgrad import FedAMSGrad
from strategies.fedavg import FedAvg
from strategies.fedavgm import FedAvgM
from strategies.fedcm import FedCM
from strategies.feddyn import FedDyn
from strategies.fednova import FedNova
from strategies.fedprox import FedProx
from strategies.fedyogi import FedYogi
from strategies.round.client import ClientProtocol
from strategies.round.context import ProtocolContext
from strategies.round.server import ServerProtocol
from strategies.scaffold import Scaffold
from tests.zoo import CODECS, STRATEGIES
from workloads.module import FlatModel
from workloads.source import Description
from workloads.task import Task
from workloads.tensors import TensorExamples

DELTAS = ([0.5, -0.01, 0], [0.02, -0.01, 0])
PAPER = {"server_lr": 1, "beta1": 0.9, "eps": 1e-3}


def run_server_steps(algorithm, deltas=DELTAS):
    x = torch.zeros(3)
    state = algorithm.init(x)
    for round, D in enumerate(deltas, 1):
        cohort = Cohort(
            mean=torch.tensor(D), side_sum=torch.zeros(()), total_weight=1, size=1, population=1
        )
        x, state = algorithm.step(x, state, cohort, round)
        yield x.tolist(), state


@pytest.mark.parametrize(
    ("algorithm", "first", "second"),
    [
        (FedAMS(**PAPER, beta2=0.99), [1, -0.031623, 0], [1.94, -0.091706, 0]),
        (FedAMSGrad(**PAPER, beta2=0.99), [0.980392, -0.5, 0], [1.901961, -1.288161, 0]),
        (FedAdam(**PAPER, beta2=0.99), [0.980392, -0.5, 0], [1.905779, -1.288161, 0]),
        (FedYogi(**PAPER, beta2=0.99), [0.980392, -0.5, 0], [1.902684, -1.287006, 0]),
        (FedAdagrad(**PAPER), [0.0998, -0.090909, 0], [0.193538, -0.216387, 0]),
        (FedAvg(server_lr=2), [1, -0.02, 0], [1.04, -0.04, 0]),
        (FedAvgM(server_lr=1, beta=0.5), [0.5, -0.01, 0], [0.77, -0.025, 0]),
    ],
)
def test_server_steps_give_the_worked_values(algorithm, first, second):
    actual = [x for x, _ in run_server_steps(algorithm)]
    assert actual == [pytest.approx(first, abs=2e-6), pytest.approx(second, abs=2e-6)]


def test_bias_correction_scales_the_step_as_adam_does():
    (_, _), (x, _) = run_server_steps(FedAMS(**PAPER, bias_correction=True))
    assert x[0] == pytest.approx(1 + 0.94 * math.sqrt(1 - 0.99**2) / (1 - 0.9**2), abs=2e-6)


@pytest.mark.parametrize("strategy", ["fedadam", "fedamsgrad"])
def test_the_fedcams_preset_steps_as_torch_adam_does(strategy):
    algorithm = create_builder(compose(["experiment=fedcams", f"strategy={strategy}"]))("strategy")
    weight = nn.Parameter(torch.zeros(3))
    amsgrad = strategy == "fedamsgrad"
    adam = torch.optim.Adam([weight], lr=1, betas=(0.9, 0.99), eps=0.0316, amsgrad=amsgrad)
    for D, (x, _) in zip(DELTAS, run_server_steps(algorithm), strict=True):
        weight.grad = -torch.tensor(D)
        adam.step()
        assert x == pytest.approx(weight.tolist(), abs=2e-6)


def test_fedams_reports_the_fraction_of_coordinates_on_the_floor():
    algorithm = FedAMS(**PAPER)
    assert algorithm.diagnostics(next(run_server_steps(algorithm))[1]) == {"floor_share": 2 / 3}


def test_diloco_steps_as_torch_sgd_with_nesterov_momentum():
    deltas = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    expected = torch.zeros(3)
    optimizer = torch.optim.SGD([expected], lr=0.7, momentum=0.9, nesterov=True)
    for delta, (actual, _) in zip(deltas, run_server_steps(DiLoCo(), deltas.tolist()), strict=True):
        expected.grad = -delta
        optimizer.step()
        assert actual == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_yaml_and_the_class_have_the_same_defaults(name):
    algorithm = create_builder(compose([f"strategy={name}"]))("strategy")
    assert dataclasses.asdict(algorithm) == dataclasses.asdict(type(algorithm)())


class ScalarModel(nn.Module):
    """Its mean squared error against c / sqrt(2) is (y - c)^2 / 2."""

    def __init__(self):
        super().__init__()
        self.y = nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        return (self.y / math.sqrt(2)).expand(len(inputs), 1)


CLIENTS = [(1.0, 2), (3.0, 1), (-2.0, 3)]  # Each client's c and K.
LR = 0.1


def build_reply(protocol, decoded, delta, lr_sum, buffers=()):
    pending = protocol.compress_update(
        decoded, delta=delta, buffers=buffers, example_count=1, lr_sum=lr_sum, loss=torch.zeros(())
    )
    return protocol.build_replies([pending])[0]


def run_rounds(
    algorithm, cohorts, directory, weights=(1, 1, 1), populations=None, lost_states=(), momentum=0.0
):
    """`populations` has the arguments of `update_population` for each round.

    `lost_states` has the (round, client) pairs at which a client starts without its state.
    """
    model = FlatModel(ScalarModel(), torch.device("cpu"))
    task = Task(description=Description(input_shape=(1,), outputs=1, classes=None))
    trainer = Trainer(model, task, Local(epochs=1, batch_size=1, lr=LR, momentum=momentum))
    context = ProtocolContext.from_model(model, algorithm, scheme.none(), 0, momentum)
    server, protocol = ServerProtocol(context), ClientProtocol(context, DiskStateStore(directory))
    for round, cohort in enumerate(cohorts, 1):
        server.update_population(*(populations[round - 1] if populations else [3]))
        mean = server.create_mean()
        for client in cohort:
            c, K = CLIENTS[client]
            repairs = ["lost-state"] if (round, client) in lost_states else []
            request = server.build_request(client, round, LR, repairs)
            decoded = protocol.decode_request(request)
            job = TrainingJob(
                model=decoded.model,
                buffers=[],
                correction=protocol.compute_correction(decoded),
                examples=TensorExamples(torch.zeros(K, 1), torch.full((K, 1), c / math.sqrt(2))),
                indices=torch.arange(K),
                epochs=1,
                batch_size=1,
                lr=LR,
                seed=0,
            )
            (result,) = trainer.train_clients([job])
            reply = build_reply(protocol, decoded, result.delta, LR * job.step_count)
            mean.add_update(server.decode_update(request, reply, weights[client]))
            server.acknowledge_states([(client, request.state_id if reply.stored else 0)])
        server.step_model(mean)
        yield server.close_round()


@pytest.mark.parametrize("algorithm", [Scaffold(), FedDyn(alpha=5)], ids=["scaffold", "feddyn"])
def test_the_optimum_follows_clients_that_join_and_are_removed(algorithm, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "CLIENTS", [(0.0, 5), (3.0, 5), (9.0, 5)])
    cohorts = [(0, 1)] + [(0, 1, 2)] * 80 + [(0, 1)] * 80
    populations = [[2]] + [[3]] * 80 + [[3, [2]]] * 80
    models = [
        float(s.model) for s in run_rounds(algorithm, cohorts, tmp_path, populations=populations)
    ]
    assert [models[80], models[-1]] == pytest.approx([4, 1.5], abs=1e-3)


@pytest.mark.parametrize("algorithm", [Scaffold(), FedDyn(alpha=5)], ids=["scaffold", "feddyn"])
def test_a_lost_state_does_not_move_the_optimum(algorithm, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "CLIENTS", [(0.0, 5), (3.0, 5), (9.0, 5)])
    *_, last = run_rounds(algorithm, [(0, 1, 2)] * 100, tmp_path, lost_states={(20, 2)})
    assert float(last.model) == pytest.approx(4, abs=1e-3)


def test_fedcm_gives_the_worked_values(tmp_path):
    first, second = run_rounds(FedCM(alpha=0.5), [(0, 1)] * 2, tmp_path)
    actual = [float(t) for s in (first, second) for t in (s.model, s.optimizer["M"])]
    assert actual == pytest.approx([0.12375, -0.99375, 0.3116625, -1.4233125], abs=2e-6)


COHORTS = [(0, 1), (1, 2), (0, 2), (0, 1)]


def compute_delta(x, client, extra):
    c, K = CLIENTS[client]
    y = x
    for _ in range(K):
        y -= LR * (y - c + extra(y))
    return y - x


def test_fedcm_with_alpha_1_is_fedavg_and_weights_count(tmp_path):
    x = 0.0
    for cohort in COHORTS:
        weights = [CLIENTS[i][1] for i in cohort]
        x += sum(CLIENTS[i][1] * compute_delta(x, i, lambda y: 0) for i in cohort) / sum(weights)
    for algorithm in (FedAvg(), FedCM(alpha=1)):
        *_, last = run_rounds(algorithm, COHORTS, tmp_path, weights=(2, 1, 3))
        assert float(last.model) == pytest.approx(x, abs=2e-6)


def test_fedprox_pulls_towards_the_global_model(tmp_path):
    x = 0.0
    for cohort in COHORTS:
        x += sum(compute_delta(x, i, lambda y, x=x: 2 * (y - x)) for i in cohort) / 2
    *_, last = run_rounds(FedProx(mu=2), COHORTS, tmp_path)
    assert float(last.model) == pytest.approx(x, abs=2e-6)


def test_scaffold_follows_the_paper_with_one_upload(tmp_path):
    x, c, variates = 0.0, 0.0, [0.0] * 3
    for cohort in COHORTS:
        d = {i: compute_delta(x, i, lambda y, shift=c - variates[i]: shift) for i in cohort}
        changes = {i: -c - d[i] / (CLIENTS[i][1] * LR) for i in cohort}
        variates = [value + changes.get(i, 0) for i, value in enumerate(variates)]
        x, c = x + sum(d.values()) / 2, c + sum(changes.values()) / 3
    *_, last = run_rounds(Scaffold(), COHORTS, tmp_path)
    assert [float(last.model), float(last.optimizer["c"])] == pytest.approx([x, c], abs=5e-6)


def test_feddyn_follows_the_paper(tmp_path):
    x, h = 0.0, [0.0] * 3
    for cohort in COHORTS:
        d = {i: compute_delta(x, i, lambda y, at=x - h[i]: 0.5 * (y - at)) for i in cohort}
        h = [value + d.get(i, 0) for i, value in enumerate(h)]
        x += sum(d.values()) / 2 + sum(h) / 3
    *_, last = run_rounds(FedDyn(alpha=0.5), COHORTS, tmp_path)
    assert float(last.model) == pytest.approx(x, abs=2e-6)


@pytest.mark.parametrize(
    ("momentum", "expected"),
    [
        # d = (0.19, 0.3), a = (2, 1), p = (1/4, 3/4): 1.25 * (0.19/8 + 0.3 * 3/4).
        (0.0, 0.3109375),
        # d = (0.24, 0.3), a = (2.5, 1): 1.375 * (0.24/10 + 0.3 * 3/4).
        (0.5, 0.342375),
    ],
)
def test_fednova_gives_the_worked_values(momentum, expected, tmp_path):
    (snapshot,) = run_rounds(FedNova(), [(0, 1)], tmp_path, weights=(1, 3), momentum=momentum)
    assert float(snapshot.model) == pytest.approx(expected, abs=2e-6)


def test_the_cohort_has_each_client_s_values(tmp_path):
    cohorts = []

    class Recording(FedAvg):
        def step(self, x, state, cohort, round):
            cohorts.append(cohort)
            return x, state

    list(run_rounds(Recording(), [(0, 1, 2)], tmp_path, weights=(4, 5, 6), momentum=0.5))
    (cohort,) = cohorts
    assert cohort.weights.tolist() == [4, 5, 6] and cohort.step_counts.tolist() == [2, 1, 3]
    assert cohort.lr_sums.tolist() == pytest.approx([0.2, 0.1, 0.3])
    assert cohort.squared_norms.tolist() == pytest.approx([0.24**2, 0.3**2, 0.772**2], rel=1e-5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedExP(fedcams.Algorithm):
    """Jhunjhunwala, Wang and Joshi, 2023, from the public interface alone."""

    eps: float = 1e-3

    def step(self, x, state, cohort, round):
        mean_squared_norm = cohort.weights @ cohort.squared_norms / cohort.total_weight
        rate = (mean_squared_norm / (2 * (cohort.mean.square().sum() + self.eps))).clamp(min=1)
        return x + rate * cohort.mean, state


@pytest.mark.parametrize(
    ("cohort", "expected"),
    [
        # d = (0.19, 0.3, -0.542), so the rate is sum(d^2) / (2 * 3 * (mean(d)^2 + eps)).
        ((0, 1, 2), 0.419864 / (6 * ((0.052 / 3) ** 2 + 0.001)) * -0.052 / 3),
        # The two updates agree, and the rate is at its minimum of 1.
        ((0, 1), 0.245),
    ],
)
def test_fedexp_outside_the_package_gives_the_worked_values(cohort, expected, tmp_path):
    (snapshot,) = run_rounds(FedExP(), [cohort], tmp_path)
    assert float(snapshot.model) == pytest.approx(expected, rel=1e-4)


def test_a_squared_norm_is_that_of_the_decoded_update(tmp_path):
    server, store = create_server("fedavg", "topk", tmp_path, 2, (), "compression.ratio=0.5")
    assert upload_update(server, store, 0, torch.tensor([3.0, 2.0])).squared_norm == 9


def create_server(strategy, codec, directory, size, buffers=(), *overrides):
    build = create_builder(compose([f"strategy={strategy}", f"compression={codec}", *overrides]))
    context = ProtocolContext(
        algorithm=build("strategy"),
        scheme=build("compression"),
        layout=Layout(((size,),)),
        initial_weights=torch.zeros(size),
        initial_buffers=buffers,
        seed=0,
    )
    server = ServerProtocol(context)
    server.update_population(3)
    return server, DiskStateStore(directory)


def upload_update(server, store, client, delta, buffers=(), is_acknowledged=True):
    """A new `ClientProtocol` each time, as after a restart."""
    protocol = ClientProtocol(server.context, store)
    request = server.build_request(client, server.version + 1, LR)
    reply = build_reply(protocol, protocol.decode_request(request), delta, LR, buffers)
    if is_acknowledged:
        server.acknowledge_states([(client, request.state_id if reply.stored else 0)])
    return server.decode_update(request, reply, 1)


def finish_round(server, *updates):
    mean = server.create_mean()
    for update in updates:
        mean.add_update(update)
    server.step_model(mean)
    return server.close_round()


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_buffers_are_averaged_and_never_stepped(strategy, codec, tmp_path):
    old = [torch.tensor([0.05]), torch.tensor([0.0]), torch.tensor(10), torch.tensor([True, False])]
    server, store = create_server(strategy, codec, tmp_path, 4, old, "strategy.server_lr=1")
    replies = [
        upload_update(
            server, store, client, torch.ones(4), [torch.tensor([0.01]), mean, count, old[3]]
        )
        for client, (mean, count) in enumerate(
            [(torch.tensor([1.0]), torch.tensor(12)), (torch.tensor([3.0]), torch.tensor(16))]
        )
    ]
    expected_buffers = [torch.tensor([0.01]), torch.tensor([2.0]), torch.tensor(14), old[3]]
    for actual, expected in zip(
        finish_round(server, *replies).buffers, expected_buffers, strict=True
    ):
        assert actual.dtype == expected.dtype and actual.equal(expected)


@pytest.mark.parametrize(("is_acknowledged", "second"), [(True, [0, 4]), (False, [3, 0])])
def test_the_residual_survives_a_restart_and_advances_only_when_used(
    is_acknowledged, second, tmp_path
):
    server, store = create_server("fedams", "topk", tmp_path, 2, (), "compression.ratio=0.5")
    first = upload_update(
        server, store, 0, torch.tensor([3.0, 2.0]), is_acknowledged=is_acknowledged
    )
    assert first.delta.tolist() == [3, 0]
    finish_round(server, *[first] * is_acknowledged)
    assert upload_update(server, store, 0, torch.tensor([3.0, 2.0])).delta.tolist() == second


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("strategy", "mean"), [("scaffold", "c"), ("feddyn", "h")])
def test_the_server_tracks_the_mean_of_clients_memories_under_any_codec(
    strategy, mean, codec, tmp_path
):
    server, store = create_server(strategy, codec, tmp_path, 500)
    generator = torch.Generator().manual_seed(0)
    for cohort in COHORTS:
        deltas = torch.randn(3, 500, generator=generator)
        last = finish_round(server, *[upload_update(server, store, i, deltas[i]) for i in cohort])
    memories = [store.load_state(i, server.state_index.get_state_id(i))["memory"] for i in range(3)]
    torch.testing.assert_close(last.optimizer[mean], sum(memories) / 3, atol=1e-3, rtol=1e-4)
