"""A simulation with `privacy.secure_aggregation=true`, against the same one without masks."""

from dataclasses import dataclass

import pytest
import torch

import fedcams
from conf.schema import SettingsError
from strategies.round.secure.summands import SingleClientError
from tests import zoo

MASKED = "privacy.secure_aggregation=true"


@dataclass(frozen=True, kw_only=True)
class LargestNorm(fedcams.Algorithm):
    first_round: int = 1

    def step(self, x, state, cohort, round):
        scale = cohort.squared_norms.max() if round >= self.first_round else 1
        return x + cohort.mean / scale, state


@dataclass(frozen=True, kw_only=True)
class MeanNorm(fedcams.Algorithm):
    uses_weighted_means = True

    def step(self, x, state, cohort, round):
        means = [cohort.weights @ v for v in (cohort.squared_norms, cohort.step_counts.float())]
        return x + cohort.mean * (sum(means) / cohort.total_weight / 10), state


def select_algorithm(name):
    return ("strategy=fedavg", f"strategy._target_={__name__}.{name}")


def assert_same_result(masked, plain):
    torch.testing.assert_close(masked.model, plain.model, atol=1e-5, rtol=0)
    for actual, expected in zip(masked.metrics, plain.metrics, strict=True):
        assert (actual["secure_aggregation"], expected["secure_aggregation"]) == (True, False)
        assert actual["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-5)


@pytest.mark.parametrize("strategy", sorted(set(zoo.STRATEGIES) - {"fedcams"}))
def test_every_strategy_gives_the_plain_model(simulate, strategy):
    overrides = [f"strategy={strategy}", "rounds=2", *zoo.model("Linear")]
    overrides += ["local.momentum=0.5"] * (strategy == "fednova")
    assert_same_result(simulate(*overrides, MASKED), simulate(*overrides))


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
def test_buffers_are_averaged_and_unchanged_ones_stay_exact(simulate, weighting):
    overrides = ("strategy=fedavg", f"weighting={weighting}", *zoo.model("Normed"))
    masked = simulate(*overrides, MASKED)
    assert_same_result(masked, simulate(*overrides))
    assert masked.model["index"].tolist() == [2**60 + 1, -7]


def test_an_uncompressed_upload_has_32_bits_for_each_parameter(simulate):
    run = simulate(MASKED)
    plain_bytes = 3 * sum(tensor.nbytes for tensor in run.model.values())
    assert all(plain_bytes < row["bytes_up"] < plain_bytes + 3 * 400 for row in run.metrics)


def test_a_sum_that_overflows_is_sent_again_and_never_reaches_the_model(simulate):
    overrides = ("strategy=fedavg", "local.lr=1e-5", "local.lr_changes=[[3,0.1]]")
    masked = simulate(*overrides, MASKED)
    assert_same_result(masked, simulate(*overrides))
    assert masked.metrics[2]["bytes_up"] == pytest.approx(2 * masked.metrics[1]["bytes_up"], 0.01)


@pytest.mark.parametrize("strategy", ["fedams", "fedcm", "scaffold"])
def test_twoway_trains_with_fewer_bytes(simulate, strategy):
    overrides = (f"strategy={strategy}", "local.batch_size=20", "local.lr=0.1")
    plain = simulate(*overrides, "rounds=12")
    overrides += ("compression=twoway", MASKED)
    whole = simulate(*overrides, "rounds=12")
    assert whole.metrics[-1]["test_loss"] == pytest.approx(plain.metrics[-1]["test_loss"], rel=0.15)
    assert whole.metrics[-1]["bytes_up"] < plain.metrics[-1]["bytes_up"] * 0.6


def test_a_run_with_sketches_resumes_exactly(simulate):
    overrides = ("compression=twoway", "compression.coarseness=10", MASKED)
    whole = simulate(*overrides, "rounds=8")
    assert 8 * whole.metrics[4]["bytes_up"] < 2 * 3 * sum(t.numel() for t in whole.model.values())
    simulate(*overrides, "rounds=4", name="resumed")
    assert simulate(*overrides, "rounds=8", name="resumed", resume=True).has_same_model(whole)


def test_an_algorithm_may_use_weighted_means_but_no_single_client_s_value(simulate):
    overrides = select_algorithm("MeanNorm")
    assert_same_result(simulate(*overrides, MASKED), simulate(*overrides))
    with pytest.raises(SettingsError, match=r"reads cohort\.squared_norms"):
        simulate(*select_algorithm("LargestNorm"), MASKED)
    with pytest.raises(SingleClientError, match=r"reads cohort\.squared_norms"):
        simulate(*select_algorithm("LargestNorm"), "+strategy.first_round=2", MASKED)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("strategy=fedcams", "compression=sign can't be summed"),
        ("compression=topk", "compression=topk can't be summed"),
        ("aggregation=median", "aggregation=median needs each"),
        ("clients.per_round=1", "a cohort of 1"),
        ("privacy.min_cohort_size=4", "a cohort of 3 is below"),
        ("privacy.min_cohort_size=1", "at least 2"),
    ],
)
def test_settings_that_can_t_be_masked_are_refused_before_the_run(
    simulate, tmp_path, override, message
):
    with pytest.raises(SettingsError, match=message):
        simulate(MASKED, override)
    assert not list(tmp_path.iterdir())


def test_a_client_with_too_many_examples_is_left_out(simulate):
    sizes = ("partition=iid", "partition._target_=tests.zoo.Sizes", "+partition.sizes=[9,90,9,9]")
    overrides = (*sizes, "clients.total=4", "clients.per_round=4", "faults.max_examples=50")
    masked = simulate(*overrides, MASKED)
    assert_same_result(masked, simulate(*overrides))
    assert masked.metrics[0]["dropped"] == {"1": "it has more examples than faults.max_examples"}


def test_divergence_is_reported_as_without_masks(simulate):
    with pytest.raises(RuntimeError, match="training diverged"):
        simulate(MASKED, "strategy=fedavg", "local.lr=1e9")
