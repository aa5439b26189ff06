"""A run of release 0.1.0 keeps that release's reading of a file that is now read otherwise."""

import json

import pytest

import fedcams
from fedcams.cli import main
from tests.conftest import SMALL

FILES = {
    "thousands": ("\t", lambda n: f"{500 + 37 * n:,}".replace(",", ".")),
    "heights": (",", lambda n: f"{5 + n % 2}'{n % 12}"),
    "percents": (",", lambda n: f"{n % 50}{'%' * (n % 2)}"),
    "total_rows": (",", lambda n: "Total" if n > 85 else "Partial"),
    "absorbed_rows": ("\t", lambda n: {10: '"a', 13: 'b"'}.get(n, "abc"[n % 3])),
    "stray_quotes": (",", lambda n: ('"a" b', 'a 5" disk', "c")[n % 3]),
}
TRAIN_AND_PREDICT = """
import json, sys
import fedcams
from fedcams.cli import main
for name, overrides in json.load(sys.stdin).items():
    for rounds in (1, 2):
        assert not main(["run", *overrides, f"rounds={rounds}", f"output={name}{rounds}"])
    values = fedcams.load_model(f"{name}1").predict(f"{name}_new.csv").values
    with open(f"{name}.json", "w") as file:
        json.dump(values.tolist(), file)
"""


@pytest.fixture(scope="module")
def release_runs(run_in_release, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    for name, (separator, create_cell) in FILES.items():
        rows = [(create_cell(n), str(n * 7 % 11), "ab"[n % 5 > 1]) for n in range(100)]
        for file, selected in ((name, rows), (f"{name}_new", rows[20:80:3])):
            lines = map(separator.join, [("x", "y", "label"), *selected])
            (directory / f"{file}.csv").write_text("\n".join(lines))
    common = (*SMALL, "data=csv", "partition=iid")
    commands = {name: [*common, f"data.path={name}.csv"] for name in FILES}
    run_in_release(TRAIN_AND_PREDICT, commands, directory)
    return directory


@pytest.mark.parametrize("name", FILES)
def test_a_run_predicts_and_resumes_as_in_its_release(release_runs, read_run, name):
    run = release_runs / f"{name}1"
    if name != "stray_quotes":  # The release dropped the quotes around `a`.
        actual = fedcams.load_model(run).predict(release_runs / f"{name}_new.csv").values
        expected = json.loads((release_runs / f"{name}.json").read_text())
        assert actual.tolist() == expected
    assert main(["resume", str(run), "rounds=2"]) == 0
    assert read_run(run).has_same_model(read_run(release_runs / f"{name}2"))
