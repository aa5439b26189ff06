"""Workbooks, tables without a header, infinite values and codes."""

import datetime
import json

import numpy as np
import polars as pl
import pytest
import torch
import xlsxwriter

import fedcams
from client_app.validation import ConfigRejectedError
from tests.workloads.data.table.test_privacy import (
    PERSONAL_COLUMNS,
    create_visits,
    survey_at_node,  # noqa: F401
)
from workloads.data.table.source import Tables
from workloads.source import DataError, Misfit

ROWS = [[3.447, "red", "no"], [850, "blue", "yes"], [1.125, "red", "no"], [12, "blue", "yes"]]
HEADER = ["Mass", "colour", "label"]
MEAN = (3.447 + 850 + 1.125 + 12) / 4


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            if name == "hidden":
                sheet.hide()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return path


def write_csv(path, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def create_source(path, **settings):
    return Tables(**{"path": str(path), "holdout": 0, "min_count": 1} | settings)


def describe(source):
    return source.describe({"a": source.survey()})


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [["Export"], [], *([None, *row] for row in [HEADER, *ROWS]), [], [None, "Total", "", 4]],
        [HEADER, *ROWS[:2], [], HEADER, *ROWS[2:]],
        [HEADER, *ROWS, ["N/A", "red", "no"], [None, "red", "no"]],
        [HEADER, *ROWS[:3], ["12", "blue", "yes"]],
    ],
    ids=["plain", "title and total", "repeated header", "missing values", "number as text"],
)
@pytest.mark.parametrize("decimal", [None, "comma"])
def test_a_workbooks_numbers_keep_their_values(tmp_path, rows, decimal):
    path = write_workbook(
        tmp_path / "t.xlsx", data=rows, empty=[], hidden=[HEADER] * 2, notes=[["a"], ["b"]]
    )
    description = describe(create_source(path, decimal=decimal))
    assert description.preprocessing["numbers"]["mass"]["mean"] == pytest.approx(MEAN)
    assert description.preprocessing["categories"] == {"colour": ["blue", "red"]}
    assert description.classes == ("no", "yes")


def test_an_invalid_cell_is_named_by_its_row_in_the_sheet(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", data=[[], HEADER, *ROWS, ["3O", "red", "no"]])
    with pytest.raises(DataError, match="row 7, column 'Mass': '3O'"):
        create_source(path).survey()


def test_several_sheets_require_a_name_in_training_and_prediction(tmp_path, simulate):
    path = write_workbook(
        tmp_path / "t.xlsx", notes=[["x", "label"], [1, "a"]], **{"2024": [HEADER, *ROWS * 9]}
    )
    for sheet_name in (None, "2023"):
        with pytest.raises(DataError, match=r"sheets 'notes', '2024'.*data\.sheet_name=NAME"):
            create_source(path, sheet_name=sheet_name).survey()
    model = fedcams.load_model(
        simulate("data=csv", f"data.path={path}", "data.sheet_name=2024", "rounds=1").directory
    )
    with pytest.raises(DataError, match="--sheet-name NAME"):
        model.predict(path)
    expected = model.predict(write_csv(tmp_path / "t.csv", [HEADER, *ROWS * 9]), decimal="point")
    np.testing.assert_array_equal(model.predict(path, sheet_name="2024").values, expected.values)


def test_a_directorys_workbooks_are_read_only_without_other_tables(tmp_path, caplog):
    for name in ("north", "south", "~$north"):
        write_workbook(tmp_path / f"{name}.xlsx", data=[HEADER, *ROWS])
    source = create_source(tmp_path)
    assert set(source.load(describe(source), torch.device("cpu")).groups) == {"north", "south"}
    write_csv(tmp_path / "all.csv", [["x", "label"], [1, "a"], [5, "b"]])
    assert describe(source).classes == ("a", "b")
    assert "not read: 'north.xlsx', 'south.xlsx'" in caplog.text


BIRTH_DATES = {"c": lambda p: datetime.date(1950, 1, 1) + datetime.timedelta(97 * p)}


@pytest.mark.parametrize("attributes", [*PERSONAL_COLUMNS.values(), BIRTH_DATES])
@pytest.mark.parametrize("has_header", [True, False])
def test_personal_columns_report_nothing_in_any_format(tmp_path, attributes, has_header):
    frame = create_visits(40, 6, **attributes)
    frame.write_csv(csv_path := tmp_path / "t.csv", include_header=has_header)
    rows = [frame.columns] * has_header + frame.rows()
    label, key = ("label", "c") if has_header else (str(frame.width), "1")
    actual, expected = (
        Tables(path=str(path), label=label, has_header=has_header).survey_for_server()
        for path in (write_workbook(tmp_path / "t.xlsx", data=rows), csv_path)
    )
    assert actual["columns"] == expected["columns"]
    assert actual["columns"][key] == {"kind": "identifier"}


def test_a_server_can_neither_remove_the_header_nor_choose_a_sheet(survey_at_node):  # noqa: F811
    for setting in ("data.has_header=false", "data.sheet_name=contacts"):
        with pytest.raises(ConfigRejectedError, match=setting):
            survey_at_node([setting])
    survey = survey_at_node(["data.label=5"], ["data.has_header=false", "data.features=[2]"])
    assert survey["column_count"] == 5


def test_a_sheets_first_record_is_not_reported_as_its_header(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", data=ROWS * 5)
    with pytest.raises(DataError, match="holds data"):
        create_source(path, label="no").survey()
    with pytest.raises(DataError, match=r"data\.has_header=false"):
        create_source(path).survey()


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t"])
@pytest.mark.parametrize("first_rows", [[], [[]], [["|a note"]]])
def test_without_a_header_every_row_is_data(tmp_path, separator, first_rows):
    path = write_csv(tmp_path / "t.data", [*first_rows, [1, 2, 3], [4, 7, 5]], separator)
    description = describe(create_source(path, has_header=False, label="3", regression=False))
    assert description.classes == ("3", "5")
    assert {k: s["mean"] for k, s in description.preprocessing["numbers"].items()} == {
        "1": 2.5,
        "2": 4.5,
    }


def test_unnamed_columns_must_not_shift(tmp_path, simulate):
    rows = [[n % 2, n % 5, n % 7, "constant" if n else ""] for n in range(60)]
    path = write_csv(tmp_path / "t.csv", rows)
    overrides = ("data.has_header=false", "data.label=1", "data.ignore=[4]", "rounds=1")
    model = fedcams.load_model(simulate("data=csv", f"data.path={path}", *overrides).directory)
    assert model.predict(write_csv(tmp_path / "new.csv", [["", 1, 2, ""]])).rows == [1]
    with pytest.raises(DataError, match=r"has 3 columns.*needs 4"):
        model.predict(write_csv(tmp_path / "new.csv", [[1, 2, 3]]))
    narrow = write_csv(tmp_path / "narrow.csv", [row[:3] for row in rows])
    a, c = (create_source(p, has_header=False, label="1") for p in (path, narrow))
    with pytest.raises(Misfit, match="site c: it has 3 unnamed columns, and other sites have 4"):
        a.describe({"a": a.survey(), "b": a.survey(), "c": c.survey()})
    with pytest.raises(DataError, match="it has 3 unnamed columns, and the run 4"):
        c.load(describe(a), torch.device("cpu"))


@pytest.mark.parametrize("cell", ["inf", "-Infinity", " INF ", "∞", "1e999"])
def test_infinity_is_a_missing_value_with_a_warning(tmp_path, caplog, cell):
    rows = [["x", "label"], [1.5, "a"], [cell, "b"], [2.5, "b"]]
    scaling = describe(create_source(write_csv(tmp_path / "t.csv", rows))).preprocessing["numbers"]
    assert scaling["x"] == {"mean": 2, "scale": 0.5, "gaps": True}
    assert "'x' is infinite, which counts as missing, in 1 row(s): 3" in caplog.text


def test_frequent_letter_codes_make_a_column_categorical(tmp_path):
    def describe_codes(count):
        rows = [["code", "label"], *[[250, "a"], [401, "b"]] * 150, *[["V57", "a"]] * count]
        return describe(create_source(write_csv(tmp_path / "t.csv", rows)))

    assert describe_codes(5).preprocessing["categories"] == {"code": ["250", "401", "v57"]}
    with pytest.raises(DataError, match="'V57' is not a number"):
        describe_codes(4)


@pytest.mark.parametrize("shuffle", [False, True])
def test_patient_codes_that_are_mostly_numbers_are_not_reported(tmp_path, shuffle):
    frame = create_visits(60, 8, shuffle=shuffle, c=lambda p: "K" * (p < 3) + str(7700 + 7 * p))
    frame.with_columns(pl.col("c").cast(pl.String)).write_csv(path := tmp_path / "t.csv")
    survey = Tables(path=str(path)).survey_for_server()["columns"]["c"]
    assert survey.keys() <= {"kind", "hashed_count"}, json.dumps(survey)
