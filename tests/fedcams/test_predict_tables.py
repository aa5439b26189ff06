"""A prediction follows from its own row and from what the run has stored."""

import json

import numpy as np
import pytest

import fedcams
from fedcams.cli import main
from workloads.source import DataError

LINEAR = ("data=csv", "partition=iid", "strategy=fedavg", "model.hidden=[]", "rounds=5")
LINEAR += ("validation.fraction=0",)


@pytest.fixture
def train(simulate, tmp_path):
    def train_model(header, rows, *overrides, encoding="utf-8"):
        (path := tmp_path / "train.csv").write_text("\n".join([header, *rows]), encoding=encoding)
        return simulate(*LINEAR, "local.batch_size=5", f"data.path={path}", *overrides).directory

    return train_model


@pytest.fixture
def predict(tmp_path):
    def predict_content(run_directory, content, **options):
        (path := tmp_path / "new.csv").write_text(content, encoding="utf-8")
        return fedcams.load_model(run_directory).predict(path, **options)

    return predict_content


def generate_incomes(separator, rate="{},5"):
    for row in range(300):
        income = 1000 + row * 7919 % 9000
        cells = f"{income:,}".replace(",", "."), rate.format(row % 9)
        yield separator.join([*cells, "high" if income > 5500 else "low"])


def remove_reader_version(run_directory):
    description = json.loads((path := run_directory / "description.json").read_text())
    for key in ("reader_version", "units", "decimals"):
        del description["preprocessing"][key]
    path.write_text(json.dumps(description))


@pytest.mark.parametrize(
    "overrides, rate, is_version_1",
    [
        ([], "{},5", False),
        (["data.decimal=comma"], "{},5", False),
        (["data.decimal=comma"], "{}", False),
        (["data.decimal=comma"], "{},5", True),
    ],
)
def test_the_run_decides_the_decimal_mark(train, predict, overrides, rate, is_version_1):
    run = train("income\trate\tlabel", generate_incomes("\t", rate), *overrides)
    if is_version_1:
        remove_reader_version(run)
    row = "income\trate\n9.500\t3\n"
    expected = predict(run, "income\trate\n9500\t3\n")
    assert expected.labels == ["high"]
    for content in (row, row + "1.200\t3,5\n"):
        np.testing.assert_allclose(predict(run, content).values[0], expected.values[0], atol=1e-6)
    assert predict(run, row, decimal="comma").labels == ["high"]
    assert predict(run, row, decimal="point").labels == ["low"]
    with pytest.raises(DataError, match=r"row 2.*set --decimal point or --decimal comma"):
        predict(run, row + "1200\t3.5\n")


def test_decimal_commas_in_training_make_no_thousands_of_a_comma_separated_file(train, predict):
    rows = [f"{row % 9},5;{row % 7};{'ab'[row % 9 > 4]}" for row in range(200)]
    run = train("x;y;label", rows, "data.decimal=comma")
    actual, expected = predict(run, "x,y\n2.345,1\n"), predict(run, "x;y\n2,345;1\n")
    assert (actual.labels, actual.values.tolist()) == (["a"], expected.values.tolist())


def test_a_run_without_a_stored_mark_asks_unless_the_file_shows_it(train, predict):
    remove_reader_version(run := train("income\trate\tlabel", generate_incomes("\t")))
    assert predict(run, "income\trate\n9.500\t3,5\n").labels == ["high"]
    with pytest.raises(DataError, match="--decimal"):
        predict(run, "income\trate\n9.500\t3\n")


def test_a_file_of_one_column_has_the_runs_decimal_mark(train, predict):
    run = train("income;rate;label", generate_incomes(";"), "data.ignore=[rate]")
    assert predict(run, "income\n9.500\n1.200\n").labels == ["high", "low"]


@pytest.mark.parametrize("separator", ",;\t")
def test_other_rows_never_change_a_prediction(train, tmp_path, separator):
    rows = [f"{row % 50 / 7:.3f},{row % 7},{'ab'[row % 50 > 25]}" for row in range(100)]
    model, path = fedcams.load_model(train("x,y,label", rows)), tmp_path / "new.csv"
    path.write_text("x,y\n2.5,3\n")
    expected, accepted_count = model.predict(path).values[0], 0
    for text in ("2.500", '"2,500"'):
        for other in ("1", "0.5", '"0,5"', "1.200.000", '"1,200,000"', "850", "NA"):
            for other_row in ([other, "1"], ["1", other]):
                path.write_text("\n".join(map(separator.join, ["xy", [text, "3"], other_row])))
                try:
                    actual = model.predict(path).values[0]
                except DataError as error:
                    assert "--decimal" in str(error)
                    continue
                # In a file like the run's, with its decimal point, "2,500" is 2500.
                if (text, separator) != ('"2,500"', ","):
                    np.testing.assert_allclose(actual, expected, atol=1e-6)
                accepted_count += 1
    assert accepted_count >= 8


def test_the_command_prints_no_formula_and_keeps_numbers(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fedcams.cli.unwind_on_sigterm", lambda: None)
    run = train("kind,label", ["p,=5", "q,a;=2+2", "r,-1.5"] * 40, "local.lr=1")
    (path := tmp_path / "new.tsv").write_text('kind\tnote\np\t"x\nq\ty\nr\tz"\n')
    assert main(["predict", str(run), str(path)]) != 0
    assert "--quoting false" in capsys.readouterr().err
    assert main(["predict", str(run), str(path), "--all", "--quoting", "false"]) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert [line.split(",")[2] for line in lines] == ["'=5", "a;'=2+2", "-1.5"]
    assert "p(a;'=2+2)" in header
