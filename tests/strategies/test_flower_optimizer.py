"""`fedcams.correct` and `frozen=`, against the papers' rules in NumPy."""

import inspect

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

import fedcams
from tests.strategies.test_flower import Grid, client, outside_a_run, run  # noqa: F401

CENTRES, STEP_COUNTS = (1.0, 3.0), (3, 2)
SCHEDULES = {"a": [0.0, 0.1, 0.2], "b": [0.3, 0.05, 0.01]}
INITIAL_ARRAYS = ArrayRecord({"a": torch.zeros(1), "b": torch.zeros(1)})


def create_app(schedules, create_optimizer=torch.optim.SGD, is_linear=False):
    def train(arrays, node):
        model = nn.ParameterDict({name: torch.zeros(1) for name in "ab"})
        model.load_state_dict(arrays.to_torch_state_dict())
        optimizer = create_optimizer([{"params": [model[name]]} for name in schedules])
        fedcams.correct(optimizer, model)
        for step in range(STEP_COUNTS[node]):
            for group, (name, rates) in zip(optimizer.param_groups, schedules.items(), strict=True):
                group["lr"] = rates[step]
                model[name].grad = model[name].detach() * (not is_linear) - CENTRES[node]
            optimizer.step()
        return ArrayRecord(model.state_dict())

    return client(train, [fedcams.mod])


def compute_expected(name, rates, round_count):
    x, momentum, variates = 0.0, 0.0, np.zeros(2)
    for _ in range(round_count):
        y, lr_sums = np.full(2, x), np.array([sum(rates[:count]) for count in STEP_COUNTS])
        for i in range(2):
            for lr in rates[: STEP_COUNTS[i]]:
                g = y[i] - CENTRES[i]
                is_fedcm = name == "FedCM"
                y[i] -= lr * (
                    0.2 * g + 0.8 * momentum if is_fedcm else g - variates[i] + variates.mean()
                )
        momentum = np.mean((x - y) / lr_sums)
        variates += -variates.mean() + (x - y) / lr_sums
        x = y.mean()
    return x


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("name", ["FedCM", "SCAFFOLD"])
def test_each_parameter_group_is_corrected_at_its_own_rate(name, order):
    app = create_app({key: SCHEDULES[key] for key in order})
    arrays = run(getattr(fedcams, name)(), app, INITIAL_ARRAYS, 3)
    for key, rates in SCHEDULES.items():
        assert arrays[key].numpy().item() == pytest.approx(compute_expected(name, rates, 3), 1e-5)


@pytest.mark.parametrize("name", ["FedCM", "SCAFFOLD"])
def test_group_rates_also_scale_a_compressed_guide(name):
    strategy = getattr(fedcams, name)(compression="twoway", coarseness=0.01)
    arrays = run(strategy, create_app(SCHEDULES), INITIAL_ARRAYS, 3)
    for key, rates in SCHEDULES.items():
        assert arrays[key].numpy().item() == pytest.approx(compute_expected(name, rates, 3), 0.02)


def test_a_group_with_rate_0_stays_unchanged():
    app = create_app({"a": [0, 0, 0], "b": SCHEDULES["b"]})
    a, b = run(fedcams.FedCM(), app, INITIAL_ARRAYS, 3).to_numpy_ndarrays()
    assert a == 0 and b == pytest.approx(compute_expected("FedCM", SCHEDULES["b"], 3), 1e-5)


def test_a_client_whose_rates_are_all_0_is_left_out():
    app = create_app({"a": [0, 0, 0.5], "b": [0, 0, 0.5]})
    assert run(fedcams.FedNova(), app, INITIAL_ARRAYS, 1)["a"].numpy() == pytest.approx(0.5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9},
        {"momentum": 0.9, "nesterov": True},
        {"momentum": 0.5, "dampening": 0.3},
    ],
)
def test_fednova_normalises_by_the_coefficients_of_torch_sgd(options):
    """With constant gradients, each client's update is its normaliser times its gradient."""
    schedules = {"a": [0.1, 0.3, 0.2], "b": [0.01, 0.03, 0.02]}
    normalisers = []
    for step_count in STEP_COUNTS:
        weight = nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.SGD([weight], **options)
        for optimizer.param_groups[0]["lr"] in schedules["a"][:step_count]:
            weight.grad = -torch.ones(())
            optimizer.step()
        normalisers.append(weight.item())
    app = create_app(schedules, lambda groups: torch.optim.SGD(groups, **options), is_linear=True)
    a, b = run(fedcams.FedNova(), app, INITIAL_ARRAYS, 1).to_numpy_ndarrays()
    expected = np.mean(normalisers) * np.mean(CENTRES)
    assert [a.item(), b.item()] == pytest.approx([expected, expected / 10], rel=1e-5)


def create_warm_optimizer(groups):
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    optimizer.state[groups[0]["params"][0]]["momentum_buffer"] = torch.ones(1)
    return optimizer


@pytest.mark.parametrize(
    ("create_optimizer", "message"),
    [
        (torch.optim.Adam, "Adam are not a weighted sum"),
        (create_warm_optimizer, "momentum to start at zero"),
        (torch.optim.SGD, "one schedule"),
    ],
)
def test_fednova_refuses_steps_that_it_cannot_normalise(create_optimizer, message, caplog):
    assert not run(fedcams.FedNova(), create_app(SCHEDULES, create_optimizer), INITIAL_ARRAYS, 1)
    assert message in caplog.text


@pytest.mark.parametrize("compression", ["none", "sign", "topk", "twoway"])
def test_frozen_arrays_stay_exact_and_the_mod_receives_them_once(compression):
    generator = torch.Generator().manual_seed(0)
    frozen = {
        "body.weight": torch.randn(300, 100, generator=generator, dtype=torch.float64),
        "body.bias": torch.randn(3, generator=generator).half(),
        "body.count": torch.tensor(7),
    }

    def train(arrays, node):
        state = arrays.to_torch_state_dict()
        assert all(state[name].equal(tensor) for name, tensor in frozen.items())
        return ArrayRecord({name: tensor + 1 for name, tensor in state.items()})

    grid = Grid(client(train, [fedcams.mod]))
    strategy = fedcams.FedAvg(compression=compression, frozen=["body.*"])
    result = strategy.start(grid, ArrayRecord({"head": torch.zeros(2), **frozen}), 3)
    state = result.arrays.to_torch_state_dict()
    assert all(state[name].equal(tensor) for name, tensor in frozen.items())
    assert list(state) == ["head", *frozen] and state["head"].sum() > 4
    if compression != "none":
        assert 2 < grid.bytes / frozen["body.weight"].nbytes < 2.1


@pytest.mark.parametrize(
    ("frozen", "message"), [(["c*"], "matches no"), ("*", "no array to train")]
)
def test_a_bad_frozen_argument_is_refused(frozen, message):
    with pytest.raises(ValueError, match=message):
        run(fedcams.FedAvg(frozen=frozen), create_app(SCHEDULES), INITIAL_ARRAYS, 1)


def test_a_strategy_s_docstring_has_its_rule_defaults_and_client_changes():
    docstring = inspect.getdoc(fedcams.FedCM)
    assert all(text in docstring for text in ("alpha*g", "alpha=0.2", "fedcams.correct", "frozen"))
