"""Sites whose tables hold names, phone numbers and a rare label send none of them."""

import json
import logging
import re

import numpy as np
import polars as pl
import pytest

import fedcams
from client_app.handler import RequestHandler
from tests.server_app.test_site_scores import TABLE, run_deployment  # noqa: F401

SETTINGS = ("data=csv", "rounds=6", "local.epochs=2", "strategy=fedavg", "faults.quorum=1")
# A name or a rare label, and a phone number with or without separators.
PLANTED = re.compile(rb"quux[a-c]|555\W?01\d\W?\d{4}", re.I)
# For each site: the numbers of people and of rows per person, and the personal columns' names.
LAYOUTS = {
    "English": (
        (40, 15, "patient_name", "phone"),
        (300, 2, "name", "phone"),
        (1, 8, "name", "tel"),
    ),
    "German": ((30, 40, "Kunde", "Ruf"), (12, 9, "Kunde", "Ruf"), (200, 1, "Kunde", "Ruf")),
    "unnamed": ((60, 6, "c1", "c2"), (3, 120, "c1", "c2"), (45, 25, "c2", "c1")),
}


def write_sites(directory, layout):
    """Write SITE.csv, and SITE-clean.csv without the personal columns and the rare label."""
    for index, (site, sizes) in enumerate(zip("abc", LAYOUTS[layout], strict=True)):
        person_count, visit_count, name_column, phone_column = sizes
        rng = np.random.default_rng(index)
        people = np.repeat(np.arange(person_count), visit_count)
        people = rng.permutation(people) if index == 2 else people
        x, clinics = rng.normal(size=len(people)).round(3), rng.integers(4, size=len(people))
        labels = np.where(x + clinics % 2 > 0.5, "yes", "no").astype(object)
        labels[people == person_count - 1] = f"ask about Quux{site}"
        phone_format = ("+1 555-01{}-{:04}", "55501{}{:04}", "(555) 01{} {:04}")[index]
        frame = pl.DataFrame(
            {
                name_column: [f"Quux{site} Nr{person}" for person in people],
                phone_column: [phone_format.format(index, 4242 + person) for person in people],
                "clinic": [f"clinic {clinic}" for clinic in clinics],
                "x": x,
                "label": labels.tolist(),
            }
        )
        frame.write_csv(directory / f"{site}.csv")
        common_rows = frame.filter(people != person_count - 1)
        common_rows.drop(name_column, phone_column).write_csv(directory / f"{site}-clean.csv")


def find_planted(paths):
    return [path for path in paths if path.is_file() and PLANTED.search(path.read_bytes())]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_message_of_a_site_holds_a_planted_value(run_deployment, tmp_path, monkeypatch, layout):  # noqa: F811
    messages, handle_request = [], RequestHandler.handle_request

    def record_response(self, request):
        messages.append(bytes(response := handle_request(self, request)))
        return response

    monkeypatch.setattr(RequestHandler, "handle_request", record_response)
    write_sites(tmp_path, layout)
    run = run_deployment(*SETTINGS[:4])
    assert len(messages) > 3 * 6 and not any(map(PLANTED.search, messages))
    (run.directory / "run.log").unlink()  # In one process, the sites share the server's logger.
    assert find_planted(tmp_path.glob("*/**/*")) == []
    assert run.metrics[-1]["test_accuracy"] > 0.9


def test_three_sites_keep_their_people_and_lose_no_accuracy(deployment):
    write_sites(deployment.directory, "German")
    assert len(find_planted(deployment.directory.glob("?.csv"))) == 3
    server = deployment.start_server("run", *SETTINGS)
    nodes = {site: deployment.start_node(site, f"data.path={site}.csv") for site in "abc"}
    for process in (server, *nodes.values()):
        process.assert_exit_success()
    assert (
        find_planted([*deployment.kits.rglob("*"), *(deployment.directory / "run").rglob("*")])
        == []
    )
    assert len(list(deployment.kits.glob("?/state/session-*"))) == 3
    assert not PLANTED.search(server.output.encode())
    for site, node in nodes.items():
        assert set(re.findall(r"quux([a-c])", node.output.lower())) <= {site}
        survey = json.loads(node.output.partition("sends the survey ")[2].splitlines()[0])
        assert survey["classes"] == ["no", "yes"]
        assert survey["columns"]["ruf"] == {"kind": "identifier"}
    # Site b holds out 2 of its 12 people.
    last_row = deployment.read_metrics("run")[-1]
    assert last_row["missing_sites"] == ["b"]
    assert "no score from b: its test data has fewer than data.min_count=5" in server.output

    clean_nodes = [deployment.start_node(site, f"data.path={site}-clean.csv") for site in "abc"]
    for process in (deployment.start_server("clean", *SETTINGS), *clean_nodes):
        process.assert_exit_success()
    clean_accuracy = deployment.read_metrics("clean")[-1]["test_accuracy"]
    assert last_row["test_accuracy"] >= clean_accuracy - 0.02 and clean_accuracy > 0.9


@pytest.mark.parametrize(("value_count", "row_count"), [(150, 20), (40, 15), (12, 30)])
def test_values_that_could_be_people_stay_at_the_sites_and_still_are_features(
    run_deployment,  # noqa: F811
    tmp_path,
    caplog,
    value_count,
    row_count,
):
    """Nothing tells these codes from wards, and the label depends on them alone."""
    caplog.set_level(logging.INFO, "fedcams")
    rng = np.random.default_rng(0)
    labels = rng.choice(["no", "yes"], value_count)
    for site in "abc":
        values = rng.permutation(np.repeat(np.arange(value_count), row_count))
        columns = {"c1": [f"quuxa{value}" for value in values], "label": labels[values]}
        frame = pl.DataFrame(columns | {"x": rng.normal(size=len(values)).round(3)})
        frame.write_csv(tmp_path / f"{site}.csv")
    run = run_deployment(*TABLE, "rounds=6", "local.epochs=2")
    assert "sends the survey" in caplog.text and not PLANTED.search(caplog.text.encode())
    assert find_planted(tmp_path.glob("*/**/*")) == []
    assert run.metrics[-1]["test_accuracy"] > 0.98
    frame.with_columns(pl.col("c1").str.to_uppercase()).write_csv(tmp_path / "new.csv")
    predicted = fedcams.load_model(run.directory).predict(tmp_path / "new.csv").labels
    assert np.mean(predicted == labels[values]) > 0.98


LATE_TABLES = {
    "has none of the run's values": lambda f: f.with_columns(pl.col("smoker").str.slice(0, 1)),
    "lacks the column 'smoker'": lambda f: f.drop("smoker"),
    "'x' holds text": lambda f: f.with_columns(x=pl.lit("secret")),
    "has classes that the run lacks": lambda f: f.with_columns(label=pl.lit("secret")),
}


@pytest.mark.parametrize("reason", LATE_TABLES)
def test_a_late_site_that_does_not_fit_is_rejected(run_deployment, tmp_path, caplog, reason):  # noqa: F811
    frame = pl.DataFrame({"smoker": ["never", "current"] * 50, "label": ["no", "yes"] * 50})
    frame = frame.with_columns(x=0.5)
    for site in "ab":
        frame.write_csv(tmp_path / f"{site}.csv")
    LATE_TABLES[reason](frame).write_csv(tmp_path / "c.csv")
    run = run_deployment(
        *TABLE, "rounds=8", "faults.grace=1", online=lambda site, now: site != "c" or now > 5
    )
    assert all("c" not in row["answered"] for row in run.metrics)
    assert reason in run.metrics[-1]["dropped"]["c"] and "secret" not in json.dumps(run.metrics)
    assert re.search(f"This site's data doesn't fit the run: .*{reason}", caplog.text)
