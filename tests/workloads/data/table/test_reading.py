"""Files that a reader could misread silently."""

import csv
import io
import json
import re
import shlex

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.compose import compose
from conf.sweep import plan_sweep
from conf.typed import create_builder
from workloads.data.table.numbers import NumberParser
from workloads.data.table.options import ReadOptions
from workloads.data.table.reading import read_table
from workloads.data.table.source import Tables
from workloads.source import DataError, DescriptionMismatchError, Misfit, create_site_survey


@pytest.fixture
def parse(read):
    def parse_cells(values, separator="\t", other="7", **options):
        rows = "".join(f"{value}{separator}{other}{separator}a\n" for value in values)
        table = read(f"x{separator}y{separator}label\n{rows}", **options)
        return NumberParser(table).parse_column("x").values.tolist()

    return parse_cells


GRAMS = ["850", *(f"3.4{n}7" for n in range(10))]


@pytest.mark.parametrize(
    ("values", "separator", "other"),
    [
        (GRAMS, "\t", "7"),
        (GRAMS, ",", "7"),
        (GRAMS, "|", "0.5"),
        (GRAMS[1:], "\t", "7"),
        (["850"] * 300 + GRAMS[1:], ",", "7"),
        ([value.replace(".", ",") for value in GRAMS], ";", "0,5"),
    ],
)
def test_a_possible_thousands_separator_requires_a_setting(parse, values, separator, other):
    with pytest.raises(DataError, match=r"column 'x': '3.407' may have .* data\.decimal=comma"):
        parse(values, separator, other)
    is_comma = separator == ";"
    assert parse(values, separator, other, decimal="point" if is_comma else "comma")[-1] == 3497
    assert parse(values, separator, other, decimal="comma" if is_comma else "point")[-1] == 3.497


@pytest.mark.parametrize(
    ("values", "separator", "other", "expected"),
    [
        (["23.456", "19.001"], ",", "7", [23.456, 19.001]),
        (["1.125", "3"], ",", "0.5", [1.125, 3]),
        (["1.125", "0.125"], "\t", "7", [1.125, 0.125]),
        (["3.447", "850"], "\t", "0,5", [3447, 850]),
        (["3.447", "1.200.000"], "\t", "7", [3447, 1_200_000]),
        (["1.234e+03", "2.000e-01"], ";", "7", [1234, 0.2]),
        (["1"] * 300 + ["2.5"], ",", "7", [1] * 300 + [2.5]),
        (["1'234.5", "12 345", "'7", "1 23 456"], "\t", "7", [1234.5, 12345, 7, 123456]),
        (["45%", "0", "7.5 %"], ",", "7", [0.45, 0, 0.075]),
        (["$5", "6"], ",", "7", [5, 6]),
    ],
)
def test_an_unambiguous_number_needs_no_setting(parse, values, separator, other, expected):
    assert parse(values, separator, other) == pytest.approx(expected)


@pytest.mark.parametrize("cell", ["5'13", "5' 13", "5\u201913", "120 80", "12€50", "10²", "1. 5"])
def test_two_numbers_in_a_cell_are_not_joined(parse, cell):
    with pytest.raises(DataError, match=f"row 3, column 'x': .{re.escape(cell)}. is not a single"):
        parse(["1", cell, "2"])


@pytest.mark.parametrize(
    "values", [["45", "45%"], ["45%", "0.45"], ["$5", "€5"], ["45"] * 5000 + ["45%"]]
)
def test_mixed_units_in_a_column_are_named(parse, values):
    with pytest.raises(DataError, match=f"row {len(values) + 1}, column 'x'.* is in a column of"):
        parse(values)


def create_source(path, template):
    rows = "".join(f"{template.format(n + 1)},{'ab'[n % 2]}\n" for n in range(40))
    path.write_text("share,label\n" + rows)
    return Tables(path=str(path), group_column=False, features=("share",))


@pytest.mark.parametrize(("reference", "other"), [("{}%", "{}"), ("{}", "{}%"), ("${}", "£{}")])
def test_sites_and_files_must_have_one_unit(tmp_path, reference, other):
    a, b = create_source(tmp_path / "a.csv", reference), create_source(tmp_path / "b.csv", other)
    with pytest.raises(Misfit, match=r"^site b: its column 'share' holds"):
        a.describe({"a": a.survey(), "b": b.survey(), "c": a.survey()})
    with pytest.raises(DescriptionMismatchError, match="column 'share' holds"):
        b.load(a.describe({"a": a.survey()}), torch.device("cpu"))
    with pytest.raises(DataError, match=r"b\.csv: its column 'share' holds"):
        Tables(path=str(tmp_path)).survey()


def test_a_site_of_one_person_does_not_report_that_a_value_is_zero(tmp_path):
    surveys = []
    for value in (0, 1):
        (path := tmp_path / "t.csv").write_text(f"hiv,label\n{value},a\n")
        surveys.append(create_site_survey(Tables(path=str(path))))
    assert surveys[0] == surveys[1]


def test_the_server_is_told_of_an_ambiguous_cell_without_its_value(tmp_path, caplog):
    survey = create_site_survey(create_source(tmp_path / "private.csv", "5 {}"))
    assert "5 1" in caplog.text
    assert not re.search("5 1|private", json.dumps(survey))
    with pytest.raises(Misfit, match="site a: a cell of its column 'share' is not a single number"):
        Tables().describe({"a": survey})


BODY = "kind,x,y,label\n" + "Partial,2,3,a\n" * 4


@pytest.mark.parametrize(
    ("footer", "row_count"),
    [
        ("Total,2,3,b\n" * 15, 19),
        ("SUM,2,3,b\nsum,1,1,b\n", 6),
        ("Total,2,3,b\nPartial,1,1,a\nTotal,1,1,b\n", 7),
        ("Total,2,3,b\n" * 2 + "Total,12,18,6\n", 6),
        ("Partial,,,\n", 5),
        ("Total,8,12,4\n\nExported on Monday\n", 4),
    ],
)
def test_only_a_footer_is_dropped(read, footer, row_count):
    assert len(read(BODY + footer)) == row_count


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,t,label\n1,2,a\n7,1\n", "3"),
        ("label,x,y\na,1,2\nb,1\nb,1,\n\nb,2", "3, 6"),
        ('Title\nlabel;x;y\r\na;"1;\r\n2";3\r\nb;"1;2"\r\n', "4"),
        ("label,x,y\ra,1,2\rb,1\r", "3"),
        ("label,x,y,\na,1,2\nb,1,\n\nSource: a registry\n", None),
    ],
)
def test_short_rows_are_named(read, caplog, content, expected):
    read(content)
    assert re.findall("fewer cells .*: (.*)", caplog.text) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("separator", "texts"),
    [
        ("\t", ['"starts', "plain", 'ends"']),
        ("\t", ['"starts', "plain", 'has "two" quotes']),
        ("\t", ['"never closed', "plain"]),
        (",", [r'"ends with \""', '"next"']),
        (";", [r'"a \"b\" c"', "plain"]),
    ],
)
def test_a_quote_that_could_absorb_rows_requires_a_setting(read, separator, texts):
    content = "".join(f"{text}{separator}label\n" for text in ["text", 'a 5" disk', *texts])
    content = content.replace(f"{separator}label\n", f"{separator}a\n").replace("a\n", "label\n", 1)
    with pytest.raises(DataError, match=r"row 3 .*data\.quoting=false"):
        read(content)
    assert read(content, quoting=False).frame["text"].to_list() == ['a 5" disk', *texts]


def test_a_well_formed_cell_that_looks_like_rows_can_be_confirmed(read, caplog):
    content = 'text,label\n"starts,a\nends",b\n'
    assert len(read(content.replace(",", "\t"), quoting=True)) == 1
    assert not caplog.text
    assert len(read(content)) == 1
    assert "row 2 has a quoted cell" in caplog.text


def test_quotes_inside_a_cell_are_text(read):
    table = read('text,label\n5" aa,a\n"Jaws" is long,b\n "x, y" ,a\nsay "hi",b\n3",a\n')
    assert table.frame["text"].to_list() == ['5" aa', '"Jaws" is long', "x, y", 'say "hi"', '3"']


@settings(max_examples=150)
@given(
    texts=st.lists(st.text('ab",;\t\n\\ ', max_size=6).map("<{}>".format), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read_back(
    tmp_path_factory, texts, separator, line_end, quoting
):
    rows = [(text, text[::-1], "a") for text in texts]
    writer = csv.writer(
        file := io.StringIO(), delimiter=separator, lineterminator=line_end, quoting=quoting
    )
    writer.writerows([("x", "y", "label"), *rows])
    (path := tmp_path_factory.mktemp("csv") / "t.csv").write_bytes(file.getvalue().encode())
    assert read_table(path, ["label"], ["label"], ReadOptions(quoting=True)).frame.rows() == rows


@pytest.mark.parametrize(
    "title", ["Code (ICD)", "Größe [cm]", "a, b", "2019", "it's 5\"", "null", "a=b:{c}"]
)
def test_the_advice_for_any_column_name_can_be_pasted(tmp_path, title):
    with (path := tmp_path / "t.csv").open("w", newline="") as file:
        rows = [(("250", "401", "5x7")[n % 3], "ab"[n % 2]) for n in range(60)]
        csv.writer(file).writerows([(title, "label"), *rows])
    with pytest.raises(DataError) as error:
        Tables(path=str(path)).survey()
    overrides = ["data=csv", f"data.path={path}", *shlex.split(str(error.value).split(" set ")[1])]
    for config in (compose(overrides), plan_sweep(overrides).members[0].settings):
        (column,) = create_builder(config)("data").survey()["columns"].values()
        assert column["categories"] == ["250", "401", "5x7"]


def test_column_names_need_no_quotes():
    data = compose(
        [
            *("data=csv", "data.ignore=[Code (ICD), Größe]", "data.classes=[0,très bien]"),
            "data.group_column=Patient (Nr.)",
        ]
    ).data
    assert (data["ignore"], data["classes"]) == (["Code (ICD)", "Größe"], [0, "très bien"])
    assert data["group_column"] == "Patient (Nr.)"
    assert compose(["data=csv", "data.group_column=false"]).data["group_column"] is False
