"""The robust rules against their definitions in NumPy, and one round with a dishonest client."""

import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch

from compression.codec import Layout
from compression.scheme import Scheme
from strategies.fedavg import FedAvg
from strategies.fedcm import FedCM
from strategies.fednova import FedNova
from strategies.robust_rules import RULES, Median, NNMTrimmedMean
from strategies.round import update_matrix
from strategies.round.aggregation import BufferChanges, ClientUpdate
from strategies.round.attacks import ALittleIsEnough, SignFlip
from strategies.round.context import ProtocolContext
from strategies.round.robust_mean import RobustAggregation, RobustMean
from strategies.round.server import ServerProtocol

SIZE = 503
BUFFERS = [torch.tensor([1.0, 1e-3]), torch.tensor(2**60), torch.tensor([True, False])]


def trim_rows(rows, bad_count):
    return np.sort(rows, axis=0)[bad_count:-bad_count].mean(axis=0)


def clip_mix_and_trim(rows, bad_count):
    count, norms = len(rows), np.linalg.norm(rows, axis=1)
    threshold = np.sort(norms)[-1 - 2 * bad_count * (count - bad_count) // count]
    rows = rows * np.minimum(1, threshold / norms)[:, None]
    orders = [np.linalg.norm(rows - row, axis=1).argsort() for row in rows]
    return trim_rows([rows[order[:-bad_count]].mean(axis=0) for order in orders], bad_count)


DEFINITIONS = {
    "median": lambda rows, _: np.median(rows, axis=0),
    "trimmed_mean": trim_rows,
    "nnm_trimmed_mean": clip_mix_and_trim,
}


def create_rows(count, seed=0):
    return torch.randn(count, SIZE, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("count", "bad_count"), [(3, 1), (4, 1), (10, 2), (10, 4), (21, 10)])
@pytest.mark.parametrize("scale", [1, 1e30])
def test_a_rule_equals_its_definition(name, count, bad_count, scale):
    rows = create_rows(count, seed=count)
    rows[:bad_count] *= scale
    expected = DEFINITIONS[name](rows.double().numpy(), bad_count)
    np.testing.assert_allclose(RULES[name]().aggregate(rows, bad_count), expected, atol=1e-6)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_the_same_bits_from_a_file_as_from_memory(name, monkeypatch):
    monkeypatch.setattr(update_matrix, "BLOCK_VALUE_COUNT", 800)
    rows, results = create_rows(7), []
    for max_bytes in (0, 3 * rows[0].nbytes, rows.nbytes):
        monkeypatch.setattr(update_matrix, "MAX_MEMORY_BYTES", max_bytes)
        matrix = update_matrix.UpdateMatrix(tempfile.TemporaryFile)
        for row in rows:
            matrix.append_row(row)
        assert len(matrix) == 5 and torch.cat(list(matrix), dim=1).equal(rows)
        results.append(RULES[name]().aggregate_blocks(matrix, 2))
        matrix.close()
    assert results[0].equal(results[1]) and results[0].equal(results[2])
    np.testing.assert_allclose(results[0], DEFINITIONS[name](rows.numpy(), 2), atol=1e-6)


@pytest.mark.parametrize(
    ("cohort_size", "population", "expected"),
    # Of the cohorts of 10 from 100 with 20 bad, 89.0% have at most 3 bad, and 97.5% at most 4.
    [(3, 3, 1), (10, 10, 2), (5, 10, 2), (100, 100, 20), (10, 100, 4), (4, 100, 1)],
)
def test_the_bad_count_covers_an_unlucky_cohort(cohort_size, population, expected):
    assert Median().count_bad_updates(cohort_size, population) == expected


def create_server(algorithm):
    context = ProtocolContext(
        algorithm=algorithm,
        scheme=Scheme(),
        layout=Layout(((SIZE,),)),
        initial_weights=torch.zeros(SIZE),
        initial_buffers=BUFFERS,
        seed=0,
    )
    server = ServerProtocol(context)
    server.update_population(5)
    return server


def create_update(client, delta, buffers=BUFFERS):
    changes = BufferChanges.compute(buffers, BUFFERS, delta.device)
    return ClientUpdate(
        delta=delta, buffer_changes=changes, weight=1, lr_sum=0.5, loss=2.0, client=client
    )


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("algorithm", [FedAvg(), FedCM(), FedNova()], ids=repr)
@pytest.mark.parametrize("false_lr_sum", [1e-300, 1e300])
def test_nothing_that_one_client_claims_changes_the_round(name, algorithm, false_lr_sum):
    delta, variance = create_rows(1)[0], torch.tensor([2.0, 1e-3])
    honest = [create_update(c, delta, [variance, BUFFERS[1] + 3, BUFFERS[2]]) for c in range(5)]
    false_buffers = [torch.tensor([3e38, -1.0]), torch.tensor(-5), ~BUFFERS[2]]
    dishonest = create_update(2, -1e17 * delta, false_buffers)
    dishonest = replace(dishonest, weight=1e8, lr_sum=false_lr_sum, loss=-3e38)
    expected, actual = create_server(algorithm), create_server(algorithm)
    aggregation = RobustAggregation(RULES[name]())
    plain, robust = expected.create_mean(), RobustMean(aggregation, actual, tempfile.TemporaryFile)
    for update in honest:
        plain.add_update(update)
        robust.add_update(dishonest if update.client == 2 else update)
    expected.step_model(plain)
    actual.step_model(robust)
    torch.testing.assert_close(
        (actual.model, actual.optimizer), (expected.model, expected.optimizer)
    )
    assert all(map(torch.equal, actual.buffers, expected.buffers))
    assert (robust.compute_loss(), robust.compute_lr_sum()) == (2.0, 0.5)
    assert aggregation.discounted_clients == [2]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("count", [3, 4, 5])
def test_equally_noisy_clients_are_not_discounted(name, count):
    server, aggregation = create_server(FedAvg()), RobustAggregation(RULES[name]())
    mean = RobustMean(aggregation, server, tempfile.TemporaryFile)
    for client, row in enumerate(create_rows(count)):
        mean.add_update(create_update(client, row))
    server.step_model(mean)
    assert aggregation.discounted_clients == []


def test_identical_zero_updates_give_zero():
    assert NNMTrimmedMean().aggregate(torch.zeros(5, SIZE), 2).equal(torch.zeros(SIZE))


def test_the_attacks_forge_the_updates_that_they_define():
    rows, attackers = create_rows(5), {0, 3}
    honest = rows[[1, 2, 4]]
    forged_sums = {
        SignFlip(scale=5): -5 * (rows[0] + rows[3]),
        ALittleIsEnough(scale=1.5): 2 * (honest.mean(0) + 1.5 * honest.std(0)),
    }
    for attack, forged_sum in forged_sums.items():
        server = create_server(FedAvg())
        mean = attack.wrap_mean(server.create_mean(), attackers)
        for client, row in enumerate(rows):
            mean.add_update(create_update(client, row))
        server.step_model(mean)
        torch.testing.assert_close(server.model, (honest.sum(0) + forged_sum) / 5)
