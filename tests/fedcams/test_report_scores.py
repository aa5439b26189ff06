import base64
import csv
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from fedcams.report import build_report, read_run
from fedcams.report.clients import read_clients
from tests.fedcams.test_report import (
    MARKUP,
    find_svg_texts,
    page,  # noqa: F401
    parse_rows,
    run_command,
    write_run,
)
from tests.server_app import test_model_selection as simulation

PERSONALIZED = {"local.personalized_parameters": ["norms"]}


def write_scored_run(directory, summary, validation_losses=(), *, classes=None, settings=()):
    """Round N has a test accuracy of N/10. With `validation_losses`, 100 rounds were planned."""
    round_count = len(validation_losses) or 1
    defaults = {"rounds": 100 if validation_losses else 1, "local.personalized_parameters": []}
    accuracies = [number / 10 for number in range(1, round_count + 1)]
    write_run(directory, accuracies, settings=defaults | dict(settings))
    if validation_losses:
        path = directory / "metrics.jsonl"
        rows = zip(map(json.loads, path.read_text().splitlines()), validation_losses, strict=True)
        lines = (json.dumps(row | {"validation_loss": loss}) + "\n" for row, loss in rows)
        path.write_text("".join(lines))
    if summary is not None:
        defaults = {"round": round_count, "last_round": round_count}
        (directory / "summary.json").write_text(json.dumps(defaults | summary))
    if classes:
        (directory / "description.json").write_text(json.dumps({"classes": classes}))
    return directory


def create_sites(**columns):
    """Sites a, b and c have 10, 30 and 60 test examples. None leaves a score out."""
    columns = {"examples": (10, 30, 60)} | columns
    return {
        name: {key: values[index] for key, values in columns.items() if values[index] is not None}
        for index, name in enumerate("abc")
    }


def create_bins(**bins):
    keys = ("count", "predicted", "observed")
    return [dict(zip(keys, bins.get(f"bin{i}", (0, None, None)), strict=True)) for i in range(10)]


def get_table(report, name):
    [table] = (table for table in report.summaries + report.details if table.name == name)
    return table


def get_texts(table):
    return [
        dict(zip(table.columns, (cell.text for cell in row), strict=True)) for row in table.rows
    ]


@pytest.mark.parametrize("last", [1, 20])
def test_seeds_that_stopped_early_are_finished_and_score_their_kept_models(tmp_path, last):
    for seed, (losses, accuracy) in enumerate([([3, 1, 2], 0.25), ([4, 3, 1, 2, 2], 0.35)]):
        summary = {"round": losses.index(1) + 1, "stopped_early": True, "test_accuracy": accuracy}
        summary |= {"test_auroc": 0.9, "test_balanced_accuracy": 0.5}
        write_scored_run(tmp_path / str(seed), summary, losses, settings={"seed": seed})
    report = build_report(tmp_path, last=last)
    assert report.headline == "2 runs of 1 setting"
    [row] = get_texts(report.summaries[0])
    assert (row["Seeds"], row["Rounds"], row["Kept round"]) == ("2", "3 to 5", "2 to 3")
    assert row["Test accuracy"] == "30.00% ± 7.07"
    assert row["Test loss"] == "0.7500 ± 0.0707"  # Only metrics.jsonl has it.
    assert row["Test AUROC"] == "0.9000 ± 0.0000"
    assert row["Test balanced accuracy"] == "50.00% ± 0.00"
    assert "FedAMS & 3 to 5 & 0.9000" in report.format_latex("test_auroc")
    assert report.summaries[1].title == "Cost of reaching 20% accuracy"
    markers = report.plot("test_accuracy", "upload").axes[0].lines[1]
    assert markers.get_xydata() == pytest.approx(np.array([[4e6, 0.2], [6e6, 0.3]]))


@pytest.mark.parametrize("summary", [None, {"round": 1, "last_round": 1, "stopped_early": True}])
def test_a_run_in_progress_scores_its_best_round_so_far(tmp_path, summary):
    write_scored_run(tmp_path / "run", summary and summary | {"test_accuracy": 1}, [3, 1, 2])
    [row] = get_texts(build_report(tmp_path).summaries[0])
    assert (row["Rounds"], row["Kept round"], row["Test accuracy"]) == ("3 of 100", "2", "20.00%")


def test_best_ranks_the_kept_models(tmp_path):
    for rate, losses in ((1, [1, 2, 3, 4]), (2, [2, 1, 3])):
        write_scored_run(tmp_path / str(rate), None, losses, settings={"local.lr": rate})
    assert build_report(tmp_path, best=True).groups[0].name == "local.lr=2"


def test_best_keeps_a_personalized_setting_beside_a_federated_one(tmp_path):
    for name, settings in (("federated", {}), ("personalized", PERSONALIZED)):
        write_scored_run(tmp_path / name, None, [2, 1], settings=settings)
    assert len(build_report(tmp_path, best=True).groups) == 2


def test_without_validation_last_still_averages_rounds(tmp_path):
    summary = {"round": 3, "test_accuracy": 0.9, "test_auroc": 0.6}
    (write_run(tmp_path / "run") / "summary.json").write_text(json.dumps(summary))
    [row] = get_texts(build_report(tmp_path, last=2).summaries[0])
    assert (row["Test accuracy"], row["Test AUROC"]) == ("80.00%", "0.6000")
    assert "Kept round" not in row


def test_a_kept_model_s_score_says_how_many_sites_it_lacks(tmp_path):
    sites = {"0": {"examples": 4, "test_accuracy": 0.5}}
    summary = {"round": 1, "test_accuracy": 0.5, "sites": sites, "missing_sites": ["1"]}
    run = write_scored_run(tmp_path / "run", summary, [1, 2])
    assert get_texts(build_report(run).summaries[0])[0]["Test accuracy"] == "50.00% (1 of 2 sites)"
    assert read_clients(read_run(run)).accuracy == [0.5, None]


def test_sites_compare_local_federated_and_personalized_models(tmp_path):
    local = {"local_accuracy": (0.5, 0.7, 0.9), "local_loss": (3, 3, 3)}
    federated = create_sites(test_accuracy=(0.8, 0.7, 0.6), test_loss=(1, 2, 4), **local)
    write_scored_run(tmp_path / "a", {"sites": federated})
    personalized = create_sites(test_accuracy=(0.6, 0.9, 1.0), **local)
    write_scored_run(tmp_path / "b", {"sites": personalized}, settings=PERSONALIZED)
    # The personalised model lacks this seed, so no column has it.
    unpaired = create_sites(test_accuracy=(0, 0, 0), local_accuracy=(0, 0, 0))
    write_scored_run(tmp_path / "c", {"sites": unpaired}, settings={"seed": 1})
    report = build_report(tmp_path)
    table = report.summaries[-1]
    assert list(table.columns)[2:] == ["Local only", "Federated", "Personalised [norms]"]
    assert [[cell.text for cell in row] for row in table.rows[2:]] == [
        ["c", "60", "90.00%", "60.00%", "100.00%"],
        ["All sites", "100", "80.00%", "65.00%", "93.00%"],
    ]
    assert table.conclusion == (
        "Federating gives better accuracy than training alone at 1 of 3 sites (equal at 1). "
        "Personalising [norms] gives better accuracy than training alone at 3 of 3 sites, "
        "and than the federated model at 2 of 3 sites."
    )
    assert table.conclusion in repr(report)
    assert float(parse_rows(table)[-1]["federated"]) == pytest.approx(0.65)
    assert "better loss than training alone at 2 of 3" in get_table(report, "sites_loss").conclusion


def test_simulated_sites_with_shifted_features_gain_from_personalized_norms(tmp_path):
    settings = (*simulation.COMMON, "rounds=15", "eval.every=15", "eval.local_baselines=true")
    options = {"model": simulation.create_normed_model, "shift": 3.0, "noise": 0.1, "width": 30}
    federated, personalized = (
        simulation.run(
            *settings,
            f"local.personalized_parameters=[{name}]",
            f"output={tmp_path}/run-{name}",
            **options,
        )[1]["test_accuracy"]
        for name in ("", "norms")
    )
    total = parse_rows(get_table(build_report(tmp_path), "sites_accuracy"))[-1]
    assert float(total["federated"]) == pytest.approx(federated)
    assert float(total["personalised_[norms]"]) == pytest.approx(personalized)
    assert personalized > max(federated, float(total["local_only"]))


def test_sites_of_other_settings_are_not_combined(tmp_path):
    summary = {"sites": create_sites(test_mae=(1, 2, 3), local_mae=(2, None, 5))}
    write_scored_run(tmp_path / "a", summary)
    write_scored_run(tmp_path / "b", summary, settings=PERSONALIZED | {"local.lr": 1})
    report = build_report(tmp_path)
    first, second = get_table(report, "sites_mae"), get_table(report, "sites_mae_2")
    assert first.title == "Test MAE by site: local.lr=0.1" and "Federated" not in second.columns
    total = [cell.text for cell in first.rows[-1]]
    assert total == ["2 of 3 sites", "70", f"{320 / 70:.4f}", f"{190 / 70:.4f}"]


def test_the_total_covers_sites_that_are_too_many_to_list(tmp_path):
    sites = {str(n): {"examples": n, "test_loss": n, "local_loss": 50} for n in range(1, 101)}
    write_scored_run(tmp_path / "run", {"sites": sites})
    table = get_table(build_report(tmp_path), "sites_loss")
    assert [row[0].text for row in table.rows] == [*map(str, range(71, 101)), "All sites"]
    assert table.rows[-1][-1].values == (pytest.approx(67),)
    assert "at 49 of 100 sites" in table.conclusion


def test_confusion_and_calibration_pool_the_seeds(tmp_path):
    seeds = [
        ([[3, 1], [0, 6]], create_bins(bin0=(10, 0.02, 0.1))),
        ([[4, 0], [2, 4]], create_bins(bin0=(30, 0.06, 0.3), bin9=(60, 0.95, 1))),
    ]
    for seed, (confusion, bins) in enumerate(seeds):
        summary = {"confusion": confusion, "calibration": bins}
        write_scored_run(tmp_path / str(seed), summary, classes=["n", "y"], settings={"seed": seed})
    report = build_report(tmp_path)
    assert re.search(r"^0: n +7 +1\n1: y +2 +10$", repr(report), re.MULTILINE)
    [plot] = report.plot_confusion().axes
    counts = {text.get_position(): text.get_text() for text in plot.texts}
    assert counts == {(0, 0): "7", (1, 0): "1", (0, 1): "2", (1, 1): "10"}
    figure = report.plot_calibration()
    assert figure.axes[0].lines[1].get_xydata() == pytest.approx(
        np.array([[0.05, 0.25], [0.95, 1]])
    )
    assert figure.legends[0].texts[0].get_text() == "FedAMS (error 11.0%)"
    with pytest.raises(ValueError, match="label='x' must be one of 'FedAMS'"):
        report.plot_confusion("x")


@pytest.mark.parametrize("method", ["plot_confusion", "plot_calibration"])
def test_a_run_without_a_summary_has_no_classification_figures(tmp_path, method):
    with pytest.raises(ValueError, match="no run has a"):
        getattr(build_report(write_run(tmp_path / "run")), method)()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"round": 1', "Expecting"),
        ("[]", "got `array`"),
        ("{}", "missing required field `round`"),
        ({"round": 2}, "round=2 is after last_round=1"),
        ({"test_auroc": "high"}, "'test_auroc' is a str"),
        ({"sites": {"a": 1}}, "got `int`"),
        ({"sites": {"a": {"examples": -1}}}, "examples=-1"),
        ({"confusion": [[1, 2], [3]]}, "not a square"),
        ({"confusion": [[1]]}, "has 1. Restore"),
        ({"calibration": [{"count": 1}]}, "needs `predicted`"),
    ],
)
def test_a_damaged_summary_is_named(tmp_path, content, cause):
    is_text = isinstance(content, str)
    run = write_scored_run(tmp_path / "run", {} if is_text else content, classes=["n", "y"])
    if is_text:
        (run / "summary.json").write_text(content)
    with pytest.raises(ValueError, match=rf"summary.json.*{cause}"):
        run_command(run)
    assert not (run / "report.html").exists()


def test_class_and_site_names_stay_text(tmp_path, capsys, page):  # noqa: F811
    names = ["<b>$\\nope$", "=1+1\x1b[2J"]
    scores = {"examples": 1, "test_accuracy": 1, "local_accuracy": 0}
    summary = {"sites": {MARKUP: scores, names[1]: scores | {"examples": 2}}}
    summary |= {"confusion": [[1, 0], [1, 1]], "calibration": create_bins(bin9=(3, 0.9, 1))}
    run = write_scored_run(tmp_path / "run", summary, classes=names)
    run_command(run)
    printed = capsys.readouterr().out
    assert MARKUP in printed and names[0] in printed and "\x1b" not in printed

    page.goto((run / "report.html").as_uri())
    page.locator("#sites_accuracy").get_by_role("button", name="Examples").dblclick()
    first_cells = page.locator("#sites_accuracy td:first-child")
    expect(first_cells).to_have_text(["=1+1\\x1b[2J", MARKUP, "All sites"])
    svg = base64.b64decode(page.locator("#confusion img").get_attribute("src").split(",")[1])
    assert names[0] in find_svg_texts(svg)
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")

    build_report(run).export(tmp_path / "out", "svg")
    assert (tmp_path / "out/confusion.svg").read_bytes() == svg
    for name in ("sites", "sites_accuracy", "confusion"):
        assert ",'=1+1" in (tmp_path / f"out/{name}.csv").read_text()
    [row] = csv.DictReader((tmp_path / "out/calibration.csv").read_text().splitlines())
    assert (row["count"], float(row["observed"])) == ("3", 1)
