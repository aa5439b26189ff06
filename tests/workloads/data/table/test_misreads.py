"""Headers, totals and notations that a reader could take for something else."""

import shlex

import pytest

from conf.compose import compose
from conf.typed import create_builder
from workloads.data.table import cells
from workloads.data.table.numbers import NumberParser
from workloads.source import DataError


@pytest.mark.parametrize("title", ["x^2", "x^", "PAR1", "PAR1 level"])
def test_a_header_is_not_taken_for_a_binary_format(read, title):
    table = read(f"{title},label\n1,a\n2,b\n")
    assert (list(table.titles.values()), len(table)) == ([title, "label"], 2)


@pytest.mark.parametrize(
    "last_row, row_count",
    [("Gesamt;190;390,0", 20), ("Somme;;390", 20), (";190;390", 20), ("ward 1;190;7", 21)],
)
def test_a_row_of_sums_is_no_record_whatever_its_name(read, last_row, row_count):
    rows = "".join(f"ward {row % 3};{row};{2 * row},5\n" for row in range(20))
    assert len(read(f"ward;x;label\n{rows}{last_row}\n")) == row_count


@pytest.mark.parametrize(
    "heights, expected",
    [
        (["5'11", "6'0", "6'"], [71, 72, 72]),
        (["5'11\"", "5' 3.5\"", "6\u20192\u201d"], [71, 63.5, 74]),
        (["5'09''", "6\u20321\u2033"], [69, 73]),
    ],
)
def test_feet_and_inches_are_inches(read, heights, expected):
    table = read("x,label\n" + "".join(f"{height},a\n" for height in heights))
    assert cells.detect_kind(table.get_column("x")) == "number"
    assert NumberParser(table).parse_column("x").values.tolist() == expected


@pytest.mark.parametrize("other", ["180", "6", "1'200"])
def test_a_plain_number_beside_feet_is_named(read, other):
    with pytest.raises(DataError, match=r"row 3, column 'x'.* is in a column of numbers with feet"):
        NumberParser(read(f"x,label\n5'11,a\n{other},b\n")).parse_column("x")


@pytest.mark.parametrize("is_version_1, expected", [(False, 846.9), (True, 846_900)])
def test_only_version_1_has_thousands_before_an_exponent(read, is_version_1, expected):
    table = read("x;y;label\n8.469e2;0,5;a\n", is_version_1=is_version_1)
    assert NumberParser(table).parse_column("x").values.tolist() == [expected]


def test_following_each_recommendation_declares_all_columns_of_codes(tmp_path):
    rows = "".join(f"{code},{code},{'ab'[code == '250']}\n" for code in ["250", "401", "5x7"] * 6)
    (path := tmp_path / "t.csv").write_text(f"Code (ICD),Old code,label\n{rows}")

    def create_survey(*overrides):
        return create_builder(compose(["data=csv", f"data.path={path}", *overrides]))(
            "data"
        ).survey()

    overrides = []
    for _ in range(2):
        with pytest.raises(DataError, match="'5x7' is not a number") as error:
            create_survey(*overrides)
        overrides = shlex.split(str(error.value).rpartition(", set ")[2])
    columns = create_survey(*overrides)["columns"]
    assert [column["categories"] for column in columns.values()] == [["250", "401", "5x7"]] * 2
