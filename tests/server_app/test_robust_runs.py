"""Whole runs with `aggregation=` and `attack=`."""

import json
from dataclasses import dataclass

import pytest
import torch
from msgspec.structs import replace

import fedcams
from conf.compose import compose
from conf.schema import SettingsError
from server_app.deployment import deploy
from server_app.progress import Summary, format_status
from strategies.round.wire import Section
from tests import zoo
from tests.conftest import SMALL
from tests.server_app.test_bad_replies import CorruptingTransport

FEDERATION = ("clients.total=5", "clients.per_round=5", "partition=iid", *zoo.model("Linear"))
ROBUST = "aggregation=nnm_trimmed_mean"
THREE_SITES = (*SMALL, "clients.total=3", *zoo.model("Linear"), "strategy=fedavg")


@dataclass(frozen=True, kw_only=True)
class CustomMedian(fedcams.Aggregator):
    column_count: int = 650

    def aggregate(self, updates, bad_count):
        return updates.median(0).values[: self.column_count]


def test_a_sweep_compares_the_rules_and_its_report_names_the_bad_client(tmp_path):
    sweep = fedcams.run_sweep(
        *(*SMALL[1:], *FEDERATION, "rounds=4", "strategy=fedavg", f"output={tmp_path}"),
        "attack=sign_flip,label_flip",
        aggregation=["mean", "nnm_trimmed_mean"],
    )
    report = fedcams.report.build_report(sweep.output_directory)
    runs = {group.name: group.runs[0] for group in report.groups}
    for attack in ("sign_flip", "label_flip"):
        plain, robust = (runs[f"{rule} attack={attack}"] for rule in ("aggregation=mean", ROBUST))
        assert robust.metrics["test_loss"].values[-1] < plain.metrics["test_loss"].values[-1]
        row = json.loads((robust.directory / "metrics.jsonl").read_text().splitlines()[0])
        (attacker,) = row["attackers"]
        summary = json.loads((robust.directory / "summary.json").read_text())
        assert summary["discounted_sites"] == {attacker: 4}
    assert repr(report).count(f"{attacker} in 4 of 4 rounds") == 2


@pytest.mark.parametrize("attack", ["alie", "sign_flip"])
def test_a_resumed_run_has_the_same_model_and_discounts(simulate, attack):
    overrides = (*FEDERATION, *zoo.model("Normed"), "strategy=fedcm", ROBUST, f"attack={attack}")
    overrides += ("compression=topk",)
    expected = simulate(*overrides)
    simulate(*overrides, "rounds=2", name="resumed")
    actual = simulate(*overrides, name="resumed", resume=True)
    assert actual.has_same_model(expected) and actual.untimed_metrics == expected.untimed_metrics
    assert len({(run.directory / "summary.json").read_text() for run in (actual, expected)}) == 1
    with pytest.raises(SettingsError, match=r"aggregation\.name from nnm_trimmed_mean to mean"):
        simulate(*overrides, "aggregation=mean", name="resumed", resume=True)


def test_a_custom_aggregator_replaces_the_mean(simulate, read_run, tmp_path):
    def run_custom(name, *overrides):
        overrides = (*SMALL, *FEDERATION, *overrides, f"output={tmp_path / name}")
        return fedcams.run_simulation(*overrides, aggregation=CustomMedian()).output_directory

    assert read_run(run_custom("a")).has_same_model(simulate(*FEDERATION, "aggregation=median"))
    with pytest.raises(ValueError, match=r"must return a tensor of shape \[650\], not \[1\]"):
        run_custom("b", "aggregation.column_count=1")


def test_a_deployment_discounts_a_site_that_claims_a_huge_size_and_update(tmp_path, read_run):
    def corrupt_reply(reply):
        delta = Section(torch.full((650,), 1e15).numpy().tobytes())
        return [replace(reply, examples=10**8, delta=delta)]

    settings = compose([*THREE_SITES, ROBUST, f"output={tmp_path / 'run'}"])
    deploy(settings, lambda: CorruptingTransport(tmp_path, corrupt_reply))
    rows = read_run(tmp_path / "run").metrics
    assert rows[1]["discounted"] == ["b"]
    assert rows[0]["test_loss"] > rows[1]["test_loss"] > rows[2]["test_loss"]


def test_a_round_with_two_updates_does_not_step(simulate):
    sizes = ("partition._target_=tests.zoo.Sizes", "+partition.sizes=[50,50,0]")
    with pytest.raises(RuntimeError, match="round 1 has 2 replies and needs 3"):
        simulate(*THREE_SITES, "partition=iid", *sizes, ROBUST)


def test_one_site_s_validation_loss_does_not_choose_the_model():
    summary = Summary(compose([ROBUST]), None)
    cost = {"bytes_up": 0, "bytes_down": 0, "seconds": 0, "validation_loss": 0}
    for round, (loss, false_loss) in enumerate([(2, 0), (1, 1e9), (1.5, -1e9)], 1):
        by_site = {"a": (loss, 10), "b": (loss, 10), "c": (false_loss, 10**8)}
        names = {"answered": [*by_site], "discounted": ["c"]}
        summary.add_row({"round": round, "validation_by_site": by_site} | names | cost)
    assert summary.best_row["round"] == 2
    assert format_status(summary).endswith("discounted: c in 3 of 3 rounds")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((ROBUST, "clients.per_round=2"), "at least 3 clients in a round"),
        ((ROBUST, "aggregation.bad_count=2"), "at least 5 clients in a round"),
        ((ROBUST, "aggregation.bad_count=0"), "aggregation.bad_count=0 must be at least 1"),
        ((ROBUST, "aggregation.fraction=0.5"), "aggregation.fraction=0.5 must be above 0"),
        ((ROBUST, "compression=twoway"), "hides within their noise"),
        ((ROBUST, "strategy=fedcams"), "hides within their noise"),
        (("aggregation=median", "compression=topk"), "discards each coordinate"),
        ((ROBUST, "strategy=scaffold"), "can't protect Scaffold"),
        ((ROBUST, "strategy=feddyn"), "can't protect FedDyn"),
        (("attack=alie", "attack.fraction=2"), "attack.fraction=2.0 must be from 0 to 1"),
        (("attack=alie", "privacy.secure_aggregation=true"), "replaces single updates"),
    ],
)
def test_unusable_settings_are_refused_before_the_run(simulate, tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        simulate(*overrides)
    assert not list(tmp_path.iterdir())


def test_a_deployment_refuses_an_attack():
    with pytest.raises(SettingsError, match="attack=label_flip is for simulations"):
        deploy(compose([*THREE_SITES, "attack=label_flip"]), pytest.fail)
