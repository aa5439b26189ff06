import argparse
import base64
import csv
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from fedcams.commands import report as command
from fedcams.report import build_report, find_runs, group_runs, read_run, read_runs
from fedcams.report.clients import read_clients
from fedcams.report.figures import downsample_curve, render_svg
from fedcams.report.measures import Curve, choose_default_target, compute_mean_curve
from fedcams.report.terminal import print_tables

MARKUP = '</script><img src=x onerror="alert(1)">[/b]$\\nope$'


def write_run(directory, accuracy=(0.5, 0.7, 0.9), *, settings=(), each_round=(), clients=None):
    """Each round, two clients send 1 MB each and receive 5 MB each, in 2 s."""
    config = {"rounds": 3, "seed": 0, "output": str(directory), "engine": "flower"}
    defaults = {"strategy.name": "fedams", "compression.name": "none", "local.lr": 0.1}
    for key, value in (defaults | dict(settings)).items():
        group, _, name = key.rpartition(".")
        (config.setdefault(group, {}) if group else config)[name] = value
    directory.mkdir(parents=True)
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    with (directory / "metrics.jsonl").open("w") as file:
        for number, score in enumerate(accuracy, 1):
            row = {"round": number, "clients": 2, "drawn": ["0", "1"], "answered": ["0", "1"]}
            row |= {"bytes_up": 2e6, "bytes_down": 1e7, "seconds": 2, "train_loss": 1 / number}
            if score is not None:
                row |= {"test_accuracy": score, "test_loss": 1 - score}
            print(json.dumps(row | dict(each_round)), file=file)
    if clients:
        (directory / "clients.json").write_text(json.dumps(clients))
    return directory


def write_runs(directory, settings):
    return [write_run(directory / str(index), settings=each) for index, each in enumerate(settings)]


def append_bytes(directory, text):
    with (directory / "metrics.jsonl").open("ab") as file:
        file.write(text)


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.main(parser.parse_args(map(str, arguments)))


def build_small_report(directory, target=None, last=1):
    return build_report(directory, link=(20, 8), target=target, last=last)


def parse_rows(table):
    return list(csv.DictReader(table.format_csv().splitlines()))


def find_svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_runs_are_found_at_any_depth_but_not_inside_runs_or_hidden_directories(tmp_path):
    runs = [write_run(tmp_path / "a"), write_run(tmp_path / "b/c/d")]
    (runs[1] / "metrics.jsonl").unlink()
    write_run(tmp_path / "a/clients/0")
    write_run(tmp_path / ".hydra")
    (tmp_path / "config.yaml").write_text("someone: else's")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert find_runs(tmp_path) == runs
    assert [run.rounds for run in read_runs([tmp_path, tmp_path / "b/../a"])] == [3, 0]


def test_a_last_line_truncated_at_any_byte_is_left_out(tmp_path):
    path = write_run(tmp_path / "run") / "metrics.jsonl"
    content = path.read_bytes().replace(b'"1"', '"Zürich"'.encode())
    for end in range(content.index(b'{"round": 3'), len(content) - 1):
        path.write_bytes(content[:end])
        assert read_run(path.parent).answered == {"0": 2, "Zürich": 2}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{oops\n", "isn't JSON"),
        (b'{"round": 3}\n', "holds round 3, not round 4"),
        (b'{"round": 4}\n', "has no 'bytes_up'"),
        (b"[]\n", "indices"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, line, cause):
    append_bytes(write_run(tmp_path / "run"), line)
    with pytest.raises(ValueError, match=rf"Line 4 of .*metrics.jsonl.*{cause}"):
        read_runs([tmp_path])


FEDCM = {"strategy.name": "fedcm", "strategy.alpha": 0.1, "strategy._target_": "FedCM"}
FEDCAMS = {"strategy.name": "fedcams", "compression.name": "sign"}


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ([{}], ["strategy=fedams"]),
        ([{"seed": 0}, {"seed": 1, "engine": "inprocess"}], ["strategy=fedams"]),
        ([{"strategy.eps": 1e-3}, FEDCM], ["strategy=fedams", "strategy=fedcm"]),
        ([{}, FEDCAMS], ["strategy=fedams", "strategy=fedcams"]),
        (
            [{"compression.name": "twoway"}, FEDCM],
            ["strategy=fedams compression=twoway", "strategy=fedcm compression=none"],
        ),
        (
            [{}, FEDCM, FEDCM | {"strategy.alpha": 1.0}],
            [
                "strategy=fedams",
                "strategy=fedcm strategy.alpha=0.1",
                "strategy=fedcm strategy.alpha=1",
            ],
        ),
        (
            [{}, FEDCM | {"local.lr": 0.5}],
            ["strategy=fedams local.lr=0.1", "strategy=fedcm local.lr=0.5"],
        ),
        (
            [{"local.lr": lr} for lr in (10, 5, 1e-5)],
            ["local.lr=1e-05", "local.lr=5", "local.lr=10"],
        ),
        (
            [{"model.hidden": [8, 4]}, {"model.hidden": None}],
            ["model.hidden=[8,4]", "model.hidden=null"],
        ),
        ([{}, {"engine": "inprocess"}], ["engine=flower", "engine=inprocess"]),
        ([{}, {}], ["output=0", "output=1"]),
    ],
)
def test_runs_are_named_by_what_a_user_typed(tmp_path, settings, names):
    groups = group_runs(read_runs(write_runs(tmp_path, settings)))
    assert [group.name for group in groups] == (names)


def test_any_runs_get_distinct_names_and_no_group_repeats_a_seed(tmp_path):
    rng = np.random.default_rng(0)
    options = {
        "strategy.name": ["fedams", "fedcams"],
        "compression.name": ["none", "sign"],
        "strategy.eps": [1, 2],
        "seed": [0, 1],
        "workers": [1, 2],
    }
    settings = [
        {key: values[rng.integers(2)] for key, values in options.items() if rng.random() < 0.8}
        for _ in range(40)
    ]
    runs = read_runs(write_runs(tmp_path, settings))
    for _ in range(200):
        chosen = [runs[index] for index in rng.permutation(40)[: rng.integers(1, 9)]]
        groups = group_runs(chosen)
        assert len({group.name for group in groups}) == len(groups)
        assert sum(len({run.settings["seed"] for run in g.runs}) for g in groups) == len(chosen)


def test_a_curve_is_the_mean_of_the_seeds_that_reached_each_round(tmp_path):
    write_run(tmp_path / "a", [0.2, None, 0.8])
    write_run(tmp_path / "b", [0.4], settings={"seed": 1}, each_round={"seconds": 10})
    curve = compute_mean_curve(read_runs([tmp_path]), "test_accuracy")
    assert curve.rounds.tolist() == [1, 3]
    assert curve.bytes.tolist() == [12e6, 36e6]
    assert curve.seconds.tolist() == [6, 10]
    assert curve.mean == pytest.approx([0.3, 0.8])
    assert curve.deviation == pytest.approx([math.sqrt(0.02), 0])


@pytest.mark.parametrize("length", [20, 21, 22, 57, 4000])
def test_downsampling_keeps_both_ends_and_stays_on_a_straight_line(length):
    x = np.arange(1.0, length + 1)
    curve = downsample_curve(Curve(x, x, x, x, 3 * x, 0 * x, 0 * x + 1), 20)
    assert (len(curve.rounds), curve.rounds[0], curve.rounds[-1]) == (20, 1, length)
    assert np.all(np.diff(curve.rounds) > 0)
    assert curve.mean == pytest.approx(3 * curve.rounds)


def test_tables_give_the_worked_scores_and_costs(tmp_path):
    write_run(tmp_path / "a", [0.5, 0.7, 0.9])
    write_run(tmp_path / "b", [0.7, 0.6, 0.8], settings={"seed": 1})
    results, target = (
        parse_rows(table)[0] for table in build_small_report(tmp_path, 0.7, last=2).summaries
    )
    assert float(results["test_accuracy"]) == pytest.approx(0.75)
    assert float(results["test_accuracy_std"]) == pytest.approx(math.sqrt(0.005))
    # A round is 40 Mbit down at 20 Mbit/s, then 8 Mbit up at 8 Mbit/s: 3 s.
    costs = ("rounds", "bytes_up", "bytes_down", "bytes_total", "seconds", "link_seconds")
    assert [float(results[key]) for key in costs] == pytest.approx([3, 6e6, 3e7, 36e6, 6, 9])
    assert [float(target[key]) for key in costs] == pytest.approx([1.5, 3e6, 15e6, 18e6, 3, 4.5])


def test_set_up_bytes_count_in_the_total_but_in_neither_direction(tmp_path):
    write_run(tmp_path / "run", [0.5], each_round={"bytes_setup": 7})
    [row] = parse_rows(build_small_report(tmp_path).summaries[0])
    parts = ("total", "up", "down", "setup")
    assert [float(row[f"bytes_{part}"]) for part in parts] == [12_000_007, 2e6, 1e7, 7]


def test_a_seed_that_diverged_is_shown_and_withholds_the_cost_of_the_target(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", [0.1], settings={"seed": 1}, each_round={"train_loss": None})
    report = build_small_report(tmp_path, 0.7)
    results, target = ([cell.text for cell in table.rows[0]] for table in report.summaries)
    assert report.headline == "2 runs of 1 setting, 1 diverged"
    assert results[:3] == ["1 of 2, 1 diverged", "3", "90.00%"]
    assert target[:2] == ["1 of 2", "\N{EN DASH}"]


def test_the_default_target_is_reached_by_all_but_the_failures(tmp_path):
    for seed, (rate, peak) in enumerate([(1, 0.1), (2, 0.57), (3, 0.6), (3, 0.9)]):
        write_run(tmp_path / str(seed), [peak], settings={"local.lr": rate, "seed": seed})
    assert choose_default_target(group_runs(read_runs([tmp_path]))) == 0.57


LABELLED = {
    "classes": ["cat", "dog", MARKUP],
    "class_accuracy": [1.0, 0.6, None],
    "clients": [
        {"name": "0", "examples": 9, "labels": [1, 3, 5]},
        {"name": "1", "examples": 2, "labels": [0, 0, 2]},
        {"name": "2", "examples": 1, "labels": [1, 0, 0]},
    ],
}


def test_a_simulated_clients_accuracy_is_weighted_by_its_tested_labels(tmp_path):
    run = write_run(tmp_path / "run", clients=LABELLED, each_round={"answered": ["0"]})
    clients = read_clients(read_run(run))
    assert clients.accuracy == [pytest.approx(0.7), None, 1]
    assert (clients.drawn, clients.answered, clients.is_estimated) == ([3, 3, 0], [3, 0, 0], True)


def test_a_sites_accuracy_is_its_own(tmp_path):
    sites = {"hospital-a": {"examples": 5, "test_accuracy": 0.25}}
    clients = read_clients(read_run(write_run(tmp_path / "run", each_round={"sites": sites})))
    assert clients.names == ["0", "1", "hospital-a"]
    assert (clients.accuracy, clients.is_estimated) == ([None, None, 0.25], False)


def test_many_settings_are_split_into_panels_with_one_colour_for_each_value(tmp_path):
    write_runs(tmp_path, [{"strategy.name": s, "local.lr": r} for s in "abcd" for r in (1, 2, 3)])
    panels = build_small_report(tmp_path).panels
    assert [panel.title for panel in panels] == ["local.lr=1", "local.lr=2", "local.lr=3"]
    assert len({(line.label, line.colour) for panel in panels for line in panel.lines}) == 4


def test_a_long_sweep_of_one_setting_colours_the_best(tmp_path):
    for rate in range(20):
        write_run(tmp_path / str(rate), [rate / 20], settings={"local.lr": rate})
    [panel] = build_small_report(tmp_path).panels
    best = [f"local.lr={rate}" for rate in range(19, 11, -1)]
    assert [line.label for line in panel.lines] == best + ["12 others"] * 12


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("accuracy", "each_round", "shown"),
    [
        ([], {}, "1 unfinished"),
        ([None], {"train_loss": math.inf}, "1 diverged"),
        ([None] * 3, {"test_mae": 2.5}, "2.5000"),
        ([None], {"bytes_up": 0, "bytes_down": 0, "seconds": 0, "answered": []}, "0 B"),
    ],
)
def test_unusual_runs_get_a_report(tmp_path, capsys, accuracy, each_round, shown):
    run = write_run(tmp_path / "run", accuracy, each_round=each_round)
    assert run_command(run) == 0
    assert shown in capsys.readouterr().out
    assert shown in (run / "report.html").read_text(encoding="utf-8")


def test_a_loss_that_diverges_does_not_set_the_scale(tmp_path):
    write_run(tmp_path / "a", [0.5, -1e9, 0.6])
    write_run(tmp_path / "b", settings=FEDCM)
    texts = find_svg_texts(render_svg(build_small_report(tmp_path).panels, "test_loss", ["bytes"]))
    assert 0.5 <= max(float(word) for word in texts if word[-1].isdigit()) < 2


def test_a_narrow_terminal_breaks_neither_names_nor_figures(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("FORCE_COLOR", "1")
    write_runs(tmp_path, [{}, FEDCM | {"local.lr": 0.5}])
    print_tables("", build_small_report(tmp_path).summaries)
    lines = capsys.readouterr().out.splitlines()
    figures = lines[lines.index("strategy=fedcm local.lr=0.5") + 1]
    assert " ".join(figures.split()) == "1 3 90.00% 0.1000 36 MB 6 s 9 s"


def test_exports_keep_users_text_as_text(tmp_path, capsys):
    for index, path in enumerate([MARKUP, "=1+1\x1b[2J"]):
        more = {"test_a/b": 1, "drawn": ["=cmd()"]}
        write_run(tmp_path / str(index), [None], settings={"data.path": path}, each_round=more)
    run_command(tmp_path, "--export", tmp_path / "out", "--format", "svg")
    printed = capsys.readouterr().out
    assert MARKUP in printed and "\x1b" not in printed
    texts = find_svg_texts((tmp_path / "out/test_a%2Fb_by_bytes.svg").read_text())
    assert f"data.path={MARKUP}" in " ".join(texts)
    assert ",'=1+1\\x1b[2J" in (tmp_path / "out/settings.csv").read_text()
    assert ",'=cmd()," in (tmp_path / "out/clients.csv").read_text()


def test_the_command_exports_pdf_without_importing_torch(tmp_path):
    run = write_run(tmp_path / "run", [None])
    arguments = ["-X", "importtime", "-m", "fedcams", "report", run, "--export", tmp_path]
    done = subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-1000:]
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "matplotlib" in imported and "torch" not in imported
    assert (tmp_path / "train_loss_by_rounds.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing doesn't exist"),
        ("run/config.yaml", "is a file"),
        ("empty", "no run in empty"),
        ("run --target 85", "as 0.85 or as 85%"),
        ("run --target 85%", "measured none"),
        ("run --link 0", "not a speed"),
        ("run --link 10/", "not a speed"),
        ("run --last 0", "1 or more"),
        ("run --format svg", "Add --export"),
        ("run --select strategy", "not a condition"),
        ("run --select local.lrr=1", "Did you mean local.lr"),
        ("run --select local.lr=1", "no run matches"),
        ("run --select local.lr='1", "can't be parsed"),
        ("run --label strategy=fedcm FedCM", "no run matches"),
        ("run --tuned local.lrr", "Did you mean local.lr"),
        ("run -o run/metrics.jsonl", "must name an .html file"),
        ("run", "clients.json can't be read"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(tmp_path, monkeypatch, arguments, message):
    write_run(tmp_path / "run", [None] * 3, clients={"clients": 3})
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        run_command(*arguments.split())
    assert not list(tmp_path.rglob("*.html"))


def list_labels(report):
    return [group.label for group in report.groups]


def test_a_row_says_which_algorithm_ran(tmp_path):
    write_runs(
        tmp_path,
        [
            FEDCAMS,
            FEDCAMS | {"compression.name": "none"},
            FEDCM | {"compression.name": "topk"},
            {"compression.name": "topk"},
            {"compression.name": "twoway"},
        ],
    )
    report = build_report(tmp_path)
    assert {group.row_name: group.label for group in report.groups} == {
        "strategy=fedams compression=topk (FedCAMS)": "FedCAMS (top-k)",
        "strategy=fedams compression=twoway": "FedAMS (two-way)",
        "strategy=fedcams compression=none (FedAMS)": "FedAMS",
        "strategy=fedcams compression=sign": "FedCAMS (sign)",
        "strategy=fedcm compression=topk": "FedCM (top-k)",
    }
    assert "strategy=fedcams compression=none (FedAMS)" in repr(report)


def test_a_key_that_an_earlier_release_lacked_does_not_split_a_group(tmp_path):
    old = {"strategy.name": "fedadam"}
    write_runs(tmp_path, [old, old | {"seed": 1, "strategy.eps_after_correction": False}])
    assert build_report(tmp_path).headline == "2 runs of 1 setting"


@pytest.fixture
def grid(tmp_path):
    """FedAMS is best at 0.01. FedCM is best at 0.1, because a seed diverges at 1."""
    scores = {"fedams": [0.8, 0.7, 0.6], "fedcm": [0.5, 0.9, 0.95]}
    for name, accuracies in scores.items():
        for rate, accuracy in zip((0.01, 0.1, 1), accuracies, strict=True):
            settings = (FEDCM if name == "fedcm" else {}) | {
                "local.lr": rate,
                "model.hidden": [8, 4],
            }
            write_run(tmp_path / f"{name}{rate}", [0.1, 0.2, accuracy], settings=settings)
    write_run(
        tmp_path / "nan", [0.1], settings=settings | {"seed": 1}, each_round={"train_loss": None}
    )
    return tmp_path


@pytest.mark.parametrize(
    ("select", "run_count"),
    [
        ("strategy=fedcm", 4),
        ("strategy=fedcm,fedams local.lr=1e-2", 2),
        ("local.lr!=1,0.1", 2),
        ("strategy.alpha!=0.1", 3),
        ("model.hidden=[8,4],[2] seed=1", 1),
        (["strategy=fedams", "local.lr=1.0"], 5),
    ],
)
def test_selectors_keep_the_matching_runs(grid, select, run_count):
    assert sum(len(group.runs) for group in build_report(grid, select=select).groups) == run_count


def test_a_tuning_grid_is_reduced_to_each_strategy_s_best(grid):
    write_run(grid / "other", [0.3], settings={"compression.name": "twoway"})
    report = build_report(grid, best=True, select="compression=none")
    assert {group.label: group.differences["local.lr"] for group in report.groups} == {
        "FedAMS": "0.01",
        "FedCM": "0.1",
    }
    assert len(build_report(grid, best="local.lr").groups) == 3


def test_objects_of_one_class_form_one_tuning_grid(tmp_path):
    for eps in (1, 2):
        strategy = {"name": "FedExP", "_target_": f"object:FedExP-{eps}", "eps": eps}
        write_run(tmp_path / str(eps), [eps / 4], settings={"strategy": strategy})
    assert list_labels(build_report(tmp_path)) == ["eps=1", "eps=2"]
    (best,) = build_report(tmp_path, best=True).groups
    assert (best.name, best.label) == ("strategy.eps=2", "FedExP")


def test_labels_rename_and_order_the_settings(grid, capsys):
    labels = {"strategy=fedcm local.lr=0.1": "Ours", "strategy=fedams": "Baseline"}
    assert list_labels(build_report(grid, select="local.lr!=1", labels=labels)) == [
        "Ours",
        "Baseline, local.lr=0.01",
        "Baseline, local.lr=0.1",
        "FedCM, local.lr=0.01",
    ]
    with pytest.raises(ValueError, match="2 settings have the label 'FedAMS'"):
        build_report(grid, best=True, labels={"strategy=fedcm": "FedAMS"})
    run_command(grid, "--best", "--label", "strategy=fedcm", "Ours")
    assert re.search(r"^Ours +1 +3 +90.00%", capsys.readouterr().out, re.MULTILINE)


def test_the_latex_table_has_the_scores_and_escapes_labels(tmp_path):
    write_run(tmp_path / "a", [0.5, 0.7, 0.9])
    write_run(tmp_path / "b", [0.7, 0.6, 0.8], settings={"seed": 1})
    report = build_report(tmp_path, labels={"strategy=fedams": r"[a]_1 & 5% \input{β}--"})
    assert report.format_latex("test_accuracy").splitlines() == [
        r"\begin{tabular}{lrrr}",
        r"\toprule",
        r"Method & Test accuracy & Upload & Download \\",
        r"\midrule",
        r"{[}a{]}\_1 \& 5\% \textbackslash{}input\{$\beta$\}-{}- & "
        r"85.00\% $\pm$ 7.07 & 6 MB & 30 MB \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_the_latex_table_shows_an_unfinished_setting(tmp_path):
    write_run(tmp_path / "a", [0.5])
    assert "FedAMS & 1 of 3 & 50.00" in build_report(tmp_path).format_latex()


def test_the_upload_axis_counts_only_uploads(grid):
    report = build_report(grid, best=True)
    figure = report.plot(axis=["upload", "bytes"])
    upload, total = (plot.lines[1].get_xydata().T.tolist() for plot in figure.axes)
    assert upload == [[2e6, 4e6, 6e6], [0.1, 0.2, 0.9]] and total[0] == [12e6, 24e6, 36e6]
    assert [text.get_text() for text in figure.legends[0].texts] == ["FedAMS", "FedCM"]
    assert report.compute_curves()["FedCM"].bytes_up.tolist() == upload[0]
    figure.savefig(grid / "figure.pdf")
    assert b"/Type3" not in (grid / "figure.pdf").read_bytes()


@pytest.mark.parametrize("arguments", [{"metric": "top5"}, {"axis": "bits"}, {"width": 1}])
def test_a_bad_argument_of_plot_is_named(grid, arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))}="):
        build_report(grid).plot(**arguments)


def test_diagnostics_reach_read_runs_and_the_exported_curves(tmp_path):
    extra = {"step_size": 2, "timestamp": 1e9, "secure_aggregation": False}
    write_run(tmp_path / "a", [None] * 2, each_round=extra)
    write_run(tmp_path / "b", [None], settings={"seed": 1}, each_round={"step_size": 4})
    assert list(read_runs(str(tmp_path))[0].metrics) == ["train_loss", "step_size"]
    build_report(tmp_path).export(tmp_path / "out", "svg")
    assert "Step size" in find_svg_texts((tmp_path / "out/step_size_by_upload.svg").read_text())
    curves = csv.DictReader((tmp_path / "out/curves.csv").read_text().splitlines())
    keys = ("round", "seeds", "bytes_up", "mean", "std")
    values = [float(row[key]) for row in curves if row["metric"] == "step_size" for key in keys]
    assert values == pytest.approx([1, 2, 2e6, 3, math.sqrt(2), 2, 1, 4e6, 2, 0])


@pytest.mark.parametrize(
    ("second_settings", "hashes", "is_marked"),
    [
        ({"seed": 1}, ["aa", "a"], [False]),
        ({"seed": 1}, ["a", ""], [False]),
        ({"seed": 1}, ["a", "b"], [True]),
        ({"local.lr": 1}, ["a", "b"], [True, True]),
        ({"strategy.eps": 1}, ["a", "b"], [True, True]),
        (FEDCM, ["a", "b"], [False, False]),
        (FEDCM, ["a", "bc"], [False, True]),
    ],
)
def test_runs_that_mix_versions_of_code_are_marked(tmp_path, second_settings, hashes, is_marked):
    for directory, starts in zip(write_runs(tmp_path, [{}, second_settings]), hashes, strict=True):
        lines = [{"round": 0, "sources": {"strategy": h, "model": "m"}} for h in starts]
        (directory / "provenance.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    report = build_report(tmp_path)
    for names in (list_labels(report), [group.row_name for group in report.groups]):
        assert ["[code changed]" in name for name in names] == is_marked
    assert ("strategy=b" in repr(report)) == any(is_marked)


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser.new_context(offline=True).new_page()
        browser.close()


def test_the_page_works_offline_without_console_errors(tmp_path, page):
    many_clients = [{"name": str(n), "examples": n, "labels": [n, 1, 0]} for n in range(10_000)]
    secret = {"tracking.name": "mlflow", "tracking.uri": "user:hunter2"}
    for index in range(9):
        write_run(
            tmp_path / str(index),
            [0.5, 0.6, 0.7 + index / 100],
            settings={"data.path": [MARKUP, "x", "y"][index // 3], "local.lr": index % 3} | secret,
            each_round={"dropped": {"1": MARKUP}},
            clients=LABELLED | ({"clients": many_clients} if index == 1 else {}),
        )
    run_command(tmp_path)
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: requests.append(request.url))
    address = (tmp_path / "report.html").as_uri()
    page.goto(address)

    clients = page.locator("#clients tbody tr")
    expect(clients.first.locator("td")).to_have_text(["0", "", "9", "3", "3", "70.0%", "\u2013"])
    expect(clients.nth(1)).to_contain_text(MARKUP)
    expect(page.locator("#classes")).to_contain_text(MARKUP)
    expect(page.get_by_text("weighted by that client's labels")).to_be_visible()
    page.select_option("#run", index=1)
    page.get_by_role("button", name="Examples").dblclick()
    page.get_by_role("button", name="Next").click()
    expect(clients.first.locator("td").first).to_have_text("9979")

    expect(page.locator("#results tbody tr").first).to_contain_text(f"data.path={MARKUP}")
    page.locator("#results").get_by_role("button", name="Test accuracy").dblclick()
    expect(page.locator("#results tbody tr").first).to_contain_text("78.00%")
    with page.expect_download() as saved:
        page.get_by_text("Save as CSV").first.click()
    assert saved.value.path().read_text().startswith("setting,seeds,")

    page.locator(".figure").first.get_by_role("button", name="bytes").click()
    figure = page.get_by_alt_text("Test accuracy against bytes")
    expect(figure).to_be_visible()
    expect(page.get_by_alt_text("Test accuracy against rounds")).to_be_hidden()
    assert "local.lr=2" in find_svg_texts(
        base64.b64decode(figure.get_attribute("src").split(",")[1])
    )
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")

    assert "hunter2" not in page.content()
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [address]
