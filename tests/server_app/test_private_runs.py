"""Whole runs under `privacy.epsilon`: what leaves a site, what is charged, and what is refused."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedcams
from benchmarks.privacy import audit
from client_app.handler import RequestHandler
from client_app.site import LocalSite
from client_app.training.private_model import PrivateModel
from client_app.validation import ConfigRejectedError
from conf.compose import compose
from conf.session import get_site_settings
from conf.typed import create_builder
from fedcams.report import build_report
from fedcams.status.run import read_run_status
from fedcams.status.text import format_status_text
from server_app.clients import site_registry, sites
from server_app.deployment import deploy
from storage.privacy_ledger import read_ledger
from strategies.flower.strategy import RoundStrategy
from strategies.round import wire
from tests import zoo
from tests.server_app.test_sites import Network
from workloads.source import create_site_survey

# Every run has three steps at a sampling rate of 1, so all share the accountant's results.
PRIVATE = ("privacy.epsilon=3", "rounds=3", "local.batch_size=100000")
TWO_CLIENTS = (*PRIVATE, "clients.total=2", "clients.per_round=2", "model.hidden=[]")
TABLE = ("data=csv", "data.label=outcome", "model.hidden=[]")


class Kill(BaseException):
    pass


def write_table(path, row_count=40, *, rows_per_person=1):
    rng, lines = np.random.default_rng(0), ["patient_id,age,ward,outcome"]
    for row in range(row_count):
        person, is_ill = row // rows_per_person, rng.random() < 0.5
        lines.append(f"P{person},{rng.integers(20, 40) + 40 * is_ill},w{row % 3},{'ny'[is_ill]}")
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture
def federation(tmp_path, monkeypatch, read_run):
    """Three sites with a table each, whose nodes start anew for each call and keep their disks."""
    table, responses = write_table(tmp_path / "table.csv"), []

    def run(name, *overrides, site_overrides=(), resume=False):
        network = Network(
            tmp_path,
            lambda site, round: 0,
            lambda site, now: True,
            lambda site: [f"data.path={table}", *site_overrides],
        )
        handle_request = RequestHandler.handle_request

        def record_response(handler, request):
            responses.append((response := handle_request(handler, request)).message)
            return response

        with monkeypatch.context() as patch:
            patch.setattr(RequestHandler, "handle_request", record_response)
            for module in (sites, site_registry):
                patch.setattr(module, "time", SimpleNamespace(monotonic=lambda: network.now))
            arguments = [*PRIVATE, *TABLE, "data.classes=[n,y]", "threads=1", "device=cpu"]
            arguments += ["faults.patience=3", f"output={tmp_path / name}", *overrides]
            deploy(compose(arguments), lambda: network, resume=resume)
        return read_run(tmp_path / name)

    def get_step_counts(site):
        ledger = read_ledger(tmp_path / site / "privacy.json")
        return [budget.step_count for budget in ledger.runs.values()]

    return SimpleNamespace(run=run, responses=responses, get_step_counts=get_step_counts)


def get_epsilons(run):
    return [row["epsilon"] for row in run.metrics]


def test_a_run_shows_its_epsilon_and_its_seed_does_not_reproduce_the_noise(simulate):
    first, second = (simulate(*TWO_CLIENTS, "compression=twoway") for _ in range(2))
    assert not first.has_same_model(second)
    epsilons = get_epsilons(first)
    assert epsilons == sorted(set(epsilons)) and 2.97 < epsilons[-1] <= 3
    assert not any("train_loss" in row for row in first.metrics)
    assert json.loads((first.directory / "summary.json").read_text())["epsilon"] == epsilons[-1]
    shown = f"{epsilons[-1]:.3g}"
    assert f"Epsilon: {shown} spent" in format_status_text(read_run_status(first.directory, None))
    header, row = build_report(first.directory).summaries[0].format_csv().splitlines()
    assert float(row.split(",")[header.split(",").index("epsilon")]) == epsilons[-1]


def test_masks_add_up_private_updates(simulate, monkeypatch):
    monkeypatch.setattr("client_app.private_trainer.draw_noisy_count", lambda count, _: count)
    monkeypatch.setattr(
        audit.NOISE_FUNCTION, lambda count, deviation: torch.full((count,), deviation)
    )
    plain, masked = (
        simulate(
            *PRIVATE, "clients.total=3", "model.hidden=[]", f"privacy.secure_aggregation={mode}"
        )
        for mode in ("false", "true")
    )
    assert all(row["secure_aggregation"] and "train_loss" not in row for row in masked.metrics)
    assert get_epsilons(masked) == get_epsilons(plain)
    torch.testing.assert_close(masked.model, plain.model, atol=1e-4, rtol=0)


def test_without_the_noise_the_seed_reproduces_the_update(simulate, monkeypatch):
    monkeypatch.setattr("client_app.private_trainer.draw_noisy_count", lambda count, _: count)
    with audit.remove_noise():
        assert simulate(*TWO_CLIENTS).has_same_model(simulate(*TWO_CLIENTS))


def test_an_audit_stays_below_epsilon_and_exceeds_it_without_the_noise(tmp_path):
    assert audit.audit_run(tmp_path / "private", 600, *PRIVATE) < 3
    with audit.remove_noise():
        assert audit.audit_run(tmp_path / "noiseless", 600, *PRIVATE) > 3


def test_a_site_sends_no_statistic_loss_or_score(federation, tmp_path):
    run = federation.run("run", "local.optimizer=adamw")
    surveys = [r.survey.data for r in federation.responses if isinstance(r, wire.Introduction)]
    column = {"kind": "word", "hashed_count": 1}
    expected = {"columns": {"age": column, "ward": column}, "classes": [], "label": None}
    assert list(map(json.loads, surveys)) == [expected] * 3
    replies = [reply for r in federation.responses for reply in getattr(r, "replies", ())]
    updates = [reply for reply in replies if not isinstance(reply, wire.Refused)]
    ledgers = [read_ledger(tmp_path / site / "privacy.json") for site in "abc"]
    noisy_counts = [budget.unit_count for ledger in ledgers for budget in ledger.runs.values()]
    assert [(u.loss, u.examples) for u in updates] == [(0, count) for count in noisy_counts] * 3
    assert "loss" not in json.dumps(run.metrics)
    (directory,) = (path for path in (tmp_path / "a").iterdir() if path.is_dir())
    assert len(fedcams.load_model(directory).predict(tmp_path / "table.csv").rows) == 40


def test_a_site_refuses_to_score_a_model(federation, monkeypatch):
    def evaluate_round(strategy):
        row = complete_training(strategy)
        strategy.evaluate_model(row["round"], exact=True)
        assert set(strategy.coordinator.dropped.values()) == {
            "privacy.epsilon withholds its scores"
        }
        return row

    complete_training = RoundStrategy.complete_training
    monkeypatch.setattr(RoundStrategy, "complete_training", evaluate_round)
    federation.run("run")
    replies = [reply for r in federation.responses for reply in getattr(r, "replies", ())]
    assert not any(isinstance(reply, wire.Evaluated) for reply in replies)


def test_a_killed_site_has_paid_for_its_round_and_a_resume_pays_again(federation, monkeypatch):
    reference = get_epsilons(federation.run("reference"))

    def kill_site(model, job):
        raise Kill

    with monkeypatch.context() as patch, pytest.raises(Kill):
        patch.setattr(PrivateModel, "train_privately", kill_site)
        federation.run("run")
    assert [federation.get_step_counts(site) for site in "abc"] == [[3, 1], [3], [3]]
    resumed = federation.run("run", resume=True)
    assert get_epsilons(resumed) == [reference[1], reference[2], reference[2]]
    # Site a had no step left for round 3.
    last_updates = [r.replies[0] for r in federation.responses if getattr(r, "replies", ())]
    deltas = [u.delta.content.vector for u in last_updates if isinstance(u, wire.Trained)]
    assert [bool(delta.any()) for delta in deltas[-3:]] == [False, True, True]


def test_a_retried_round_is_charged_again(simulate):
    reference, failures = get_epsilons(simulate(*TWO_CLIENTS)), [wire.Undelivered("it was lost")]

    def lose_first_update(handle):
        def handle_request(request):
            response = handle(request)
            is_lost = failures and isinstance(response.message, wire.Replies)
            return failures.pop() if is_lost else response

        return handle_request

    actual = get_epsilons(simulate(*TWO_CLIENTS, wrap=lose_first_update))
    assert actual == [reference[1], reference[2], reference[2]]


def test_further_runs_count_against_a_limit_that_the_site_keeps_on_disk(federation):
    federation.run("first", site_overrides=["privacy.max_total_epsilon=7"])
    federation.run("second")
    with pytest.raises(
        RuntimeError, match=r"used epsilon 6 of this site's .*=7, and this run needs 3"
    ):
        federation.run("third")
    with pytest.raises(RuntimeError, match="requires differential privacy"):
        federation.run("fourth", "privacy.epsilon=null")
    assert federation.get_step_counts("a") == [3, 3]


def test_a_site_takes_the_lower_epsilon_and_delta_and_ignores_the_servers_limit(tmp_path):
    def apply_overrides(site_overrides, *server_overrides):
        settings = get_site_settings(compose(server_overrides))
        return LocalSite("a", tmp_path, site_overrides).apply_overrides(settings).privacy

    privacy = apply_overrides(["privacy.epsilon=2"], "privacy.epsilon=8", "privacy.delta=0.01")
    assert (privacy.epsilon, privacy.delta) == (2, 1e-5)
    assert apply_overrides(["privacy.epsilon=2"], "privacy.epsilon=1").epsilon == 1
    for site_overrides, server_overrides, message in [
        (["privacy.epsilon=2"], [], "requires differential privacy"),
        ([], ["privacy.epsilon=1", "privacy.unit=client"], "for simulations"),
        (
            ["privacy.max_total_epsilon=2"],
            ["privacy.epsilon=3", "privacy.max_total_epsilon=9"],
            "above this site's privacy.max_total_epsilon=2",
        ),
    ]:
        with pytest.raises(ConfigRejectedError, match=message):
            apply_overrides(site_overrides, *server_overrides)


def test_one_more_row_changes_neither_a_tables_survey_nor_the_other_rows_features(tmp_path):
    def read_site(path):
        settings = compose([*PRIVATE, *TABLE, "data.classes=[n,y]", "+data.is_private=false"])
        site = LocalSite("a", tmp_path, [f"data.path={path}"])
        source = create_builder(site.apply_overrides(get_site_settings(settings)))("data")
        survey = create_site_survey(source, is_private=True)
        train = source.load(source.describe({"a": survey}), torch.device("cpu")).train
        return survey, next(train.iterate_batches(torch.arange(len(train)), 100))[0]

    survey, features = read_site(path := write_table(tmp_path / "table.csv"))
    header, rows = path.read_text().split("\n", 1)
    (tmp_path / "more.csv").write_text(f"{header}\nP99,unknown,1e9,y\n{rows}")
    actual_survey, actual_features = read_site(tmp_path / "more.csv")
    assert actual_survey == survey
    assert len(features) == 40 and actual_features[1:].equal(features)


def test_the_unit_of_a_table_is_the_person_of_its_group_column(simulate, tmp_path, monkeypatch):
    monkeypatch.setattr("client_app.private_trainer.draw_noisy_count", lambda count, _: count)
    table = write_table(tmp_path / "table.csv", 200, rows_per_person=4)
    arguments = (*PRIVATE, *TABLE, f"data.path={table}", "clients.total=3")
    with pytest.raises(ValueError, match=r"set data.group_column=patient_id"):
        simulate(*arguments)
    run = simulate(*arguments, "data.group_column=patient_id")
    ledgers = map(read_ledger, run.directory.glob("privacy/*.json"))
    assert sum(budget.unit_count for ledger in ledgers for budget in ledger.runs.values()) == 40


def test_a_server_without_data_must_list_the_classes(federation):
    with pytest.raises(ValueError, match=r"set data.classes=\[...\]"):
        federation.run("run", "data.classes=null")
    assert not federation.responses


def load_private_data(*overrides):
    source = create_builder(compose([*PRIVATE, "data.holdout=0", *overrides]))("data")
    description = source.describe({"a": create_site_survey(source, is_private=True)})
    return source.load(description, torch.device("cpu"))


def test_a_regression_is_scaled_by_its_declared_range(tmp_path):
    (path := tmp_path / "table.csv").write_text("x,y\n1,10\n2,unknown\n3,35\n")
    arguments = ("data=csv", f"data.path={path}", "data.label=y")
    with pytest.raises(ValueError, match=r"set data.label_range=\[LOW,HIGH\]"):
        load_private_data(*arguments, "data.regression=true")
    data = load_private_data(*arguments, "data.label_range=[0,40]")
    assert data.train.targets.tolist() == [-1, 1.5]


def test_no_example_spans_two_documents_and_a_document_is_one_unit(tmp_path):
    (path := tmp_path / "texts.jsonl").write_text('{"text": "aaaaaaa"}\n{"text": "bb"}\n')
    data = load_private_data("data=text", "model=gpt", f"data.path={path}", "data.max_length=4")
    batches = (next(data.train.iterate_batches(torch.tensor([i]), 1)) for i in range(3))
    assert [chr(inputs[0, 0]) for inputs, _ in batches] == ["a", "a", "b"]
    assert data.person_ids.tolist() == [1, 1, 2]


class SurveyingSource(fedcams.Source):
    describe = load = None

    def survey(self):
        return {"mean": 1.0}


def test_a_custom_survey_is_refused_at_the_site():
    with pytest.raises(fedcams.DataError, match=r"doesn't cover SurveyingSource.survey"):
        create_site_survey(SurveyingSource(), is_private=True)


def test_the_mod_refuses_a_node_that_requires_privacy():
    context = SimpleNamespace(node_config={"overrides": "privacy.epsilon=3"})
    with pytest.raises(RuntimeError, match="can't give an app's own training loop"):
        fedcams.mod(None, context, call_next=None)


def test_whole_clients_are_sampled_in_secret_and_charged_for_each_round(simulate):
    arguments = ("privacy.epsilon=3", "privacy.unit=client", "clients.total=60", "model.hidden=[]")
    first, second = (simulate(*arguments, "clients.per_round=6") for _ in range(2))
    assert [row["drawn"] for row in first.metrics] != [row["drawn"] for row in second.metrics]
    assert get_epsilons(first) == sorted(set(get_epsilons(first)))
    assert 2.97 < get_epsilons(first)[-1] <= 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (zoo.model("Wide"), "BatchNorm1d 'layers.1.1' .* torch.nn.GroupNorm"),
        (["validation.fraction=0.1"], "set validation.fraction=0"),
        (["eval.where=sites"], "withholds the clients' scores"),
        (["privacy.max_total_epsilon=5"], "give it to `fedcams node`"),
        (["privacy.epsilon=0"], "must be from 0.1 to 100"),
        (["privacy.unit=client", "strategy=scaffold"], "can't run with strategy=scaffold"),
        (["privacy.unit=client", "aggregation=median"], "can't run with aggregation="),
    ],
)
def test_what_the_guarantee_cannot_cover_is_refused(simulate, tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        simulate(*PRIVATE, *overrides, name="run")
    assert not (tmp_path / "run").exists()


def test_a_resume_cannot_add_rounds(simulate):
    simulate(*TWO_CLIENTS, name="run")
    with pytest.raises(ValueError, match=r"calibrated to spend privacy.epsilon=3 in 3 rounds"):
        simulate(*TWO_CLIENTS, "rounds=4", name="run", resume=True)
