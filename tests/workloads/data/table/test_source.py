import json
import math

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workloads.data.agreement import create_holdout_mask
from workloads.data.table.source import Tables
from workloads.source import SERVER, DataError, Misfit

CLEAN = "Body Mass,colour,label\n1200.5,red,no\n-3,blue,yes\n,red,no\n0.25,,yes\n"
# The masses have a mean of 399.25. Features: mass, its missing-value indicator, blue, red.
SCALE = math.sqrt((801.25**2 + 402.25**2 + 399**2) / 3)
FEATURES = [
    [801.25 / SCALE, 0, 0, 1],
    [-402.25 / SCALE, 0, 1, 0],
    [0, 1, 0, 1],
    [-399 / SCALE, 0, 0, 0],
]


@pytest.fixture
def create_site(tmp_path):
    def write(content, name=None, **settings):
        path = tmp_path / (name or f"{len(list(tmp_path.iterdir()))}.csv")
        if isinstance(content, pl.DataFrame):
            content.write_csv(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Tables(**{"path": str(path), "holdout": 0, "min_count": 1} | settings)

    return write


def describe_sites(**sites):
    """As in a deployment: only JSON is sent, and the server has no path."""
    surveys = {name: json.loads(json.dumps(source.survey())) for name, source in sites.items()}
    return Tables(**vars(next(iter(sites.values()))) | {"path": None}).describe(surveys)


def read_all(examples):
    inputs, targets = next(examples.iterate_batches(torch.arange(len(examples)), len(examples)))
    return inputs.numpy(), targets.tolist()


def load_data(source, description=None):
    return source.load(description or describe_sites(a=source), torch.device("cpu"))


def to_german_notation(text):
    return text.replace(",", ";").replace(".", ",")


FILE_VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": to_german_notation(CLEAN),
    "German thousands": to_german_notation(CLEAN).replace("1200", "1.200"),
    "French thousands and euros": to_german_notation(CLEAN).replace("1200,5", "1\u202f200,5 €"),
    "quoted thousands": CLEAN.replace("1200.5", '"$1,200.50"'),
    "quoted decimal commas": CLEAN.replace("1200.5", '"1200,5"').replace("0.25", '"0,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "header case": CLEAN.replace("Body Mass,colour,label", "BODY_MASS, Colour ,Label"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": 'Label\n"Export, 2024",,\nsite 4\n\n' + CLEAN,
    "Excel's separator line": "sep=;\n" + to_german_notation(CLEAN),
    "everything": "\ufeffMessung 1;;\r\n;;\r\n"
    + to_german_notation(CLEAN).replace("label", "LABEL"),
    "total and remark": CLEAN + "Total,,4\n\nExported on Monday\n",
    "repeated header": CLEAN.replace("-3", "Body Mass,colour,label\n-3"),
    "spaces and quotes": CLEAN.replace(",red", ', "red"').replace(",yes", " , yes "),
    "saved index": "".join(f"{n or ''},{line}" for n, line in enumerate(CLEAN.splitlines(True))),
    "trailing separators": CLEAN.replace("no\n", "no,\n"),
    "missing-value markers": CLEAN.replace("\n,red", "\nNA,red").replace(",,", ",N/A,"),
    "other signs": CLEAN.replace("-3", "(3)").replace("0.25", "+.25").replace("\n,red", "\n-,RED"),
    "no last line end": CLEAN.strip(),
    "unlabelled row": CLEAN + "7,green,\n",
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_each_file_variant_gives_the_same_features(create_site, variant):
    source = create_site(FILE_VARIANTS[variant])
    inputs, targets = read_all(load_data(source).train)
    np.testing.assert_allclose(inputs, FEATURES, rtol=1e-6)
    assert targets == [0, 1, 0, 1]


def test_parquet_and_a_named_encoding_give_the_same(create_site, tmp_path):
    pl.read_csv(CLEAN.encode()).write_parquet(tmp_path / "t.parquet")
    parquet = Tables(path=str(tmp_path / "t.parquet"), holdout=0, min_count=1)
    for source in (parquet, create_site(CLEAN.encode("utf-16"), encoding="utf-16")):
        np.testing.assert_allclose(read_all(load_data(source).train)[0], FEATURES, rtol=1e-6)


@pytest.mark.parametrize(
    "content, message",
    [
        (
            "Title\n\n" + CLEAN.replace("-3", "3O"),
            r"t\.csv, row 5, column 'Body Mass': '3O' is not",
        ),
        ("x,label\n" + "1.5,a\n" * 300 + "\n#DIV/0!,b\n", "row 303, column 'x'"),
        (CLEAN.replace("-3", "1e40"), "row 3, column 'Body Mass'"),
        (CLEAN.replace("-3", "3,5"), "row 3 has 4 cells, and the header has 3"),
        (CLEAN.replace("blue", '"blue'), "row 3 opens a quote"),
        ("x;label\n1.200;a\n3;b\n", "'1.200' may have three decimals or a thousands separator"),
        ('x,label\n"1,200",a\n3,b\n', "'1,200' may have three decimals"),
        (
            "x;label\n1,5;a\n2,5;a\n3.5;b\n",
            "row 4, column 'x': '3.5' is not a number with a decimal comma",
        ),
        (CLEAN.replace("label", "kind"), "no column 'label'.*'Body Mass', 'colour', 'kind'"),
        (CLEAN.replace("colour", "body_mass"), "several columns named 'body_mass'"),
        (CLEAN.replace("red", "rött").encode("cp1252"), "not utf-8 text.*data.encoding=cp1252"),
        (b"PK\3\4...", "workbook"),
        (b"PAR1 and no more", "can't be read"),
        ("", "is empty"),
        ("x,label\n", "no rows"),
        ("x,label\n1,a\n2,a\n", "from 2 to 50,000 classes"),
        ("id,label\n1,a\n2,b\n", "0 features.*'id' \\(an identifier"),
    ],
)
def test_invalid_and_ambiguous_cells_are_named(create_site, content, message):
    with pytest.raises(DataError, match=message):
        load_data(create_site(content, "t.csv"))


@pytest.mark.parametrize("decimal, mean", [("point", 2.1), ("comma", 601.5)])
def test_the_decimal_setting_resolves_an_ambiguous_cell(create_site, decimal, mean):
    description = describe_sites(a=create_site("x;label\n1.200;a\n3;b\n", decimal=decimal))
    assert description.preprocessing["numbers"]["x"]["mean"] == pytest.approx(mean)


def test_an_inch_mark_is_not_a_quote(create_site):
    source = create_site('size,label\n5" disk,a\nbig,b\n3" disk,a\nbig,b\n')
    assert describe_sites(a=source).preprocessing["categories"] == {
        "size": ['3" disk', '5" disk', "big"]
    }


@settings(max_examples=25)
@given(
    values=st.lists(st.decimals(-1e7, 1e7, places=2), min_size=1, max_size=8),
    marks=st.sampled_from(["", ",.", ".,", " ,", "'.", "_,"]),
    separator=st.sampled_from(";\t|"),
)
def test_numbers_in_any_convention_keep_their_value(tmp_path_factory, values, marks, separator):
    translation = str.maketrans(",.", marks or "_.")
    rows = [f"{f'{v:,.2f}'.translate(translation).replace('_', '')}{separator}a\n" for v in values]
    (path := tmp_path_factory.mktemp("t") / "t.csv").write_text(
        f"x{separator}label\n" + "".join(rows)
    )
    moments = Tables(path=str(path), holdout=0, min_count=1).survey()["columns"]["x"]["moments"]
    assert moments["mean"] == pytest.approx(float(sum(values)) / len(values), abs=1e-6)


def test_sites_that_lack_a_class_or_reorder_columns_get_the_features_of_the_pooled_table(
    create_site,
):
    first = create_site("label,colour,body_mass\nno,red,1200.5\nno,RED,\n")
    second = create_site("Body Mass;label;colour\n-3;yes;blue\n0,25;yes;\n")
    description = describe_sites(a=first, b=second)
    assert description.classes == ("no", "yes")
    for source, rows, targets in ((first, [0, 2], [0, 0]), (second, [1, 3], [1, 1])):
        inputs, actual = read_all(load_data(source, description).train)
        np.testing.assert_allclose(inputs, np.array(FEATURES)[rows], rtol=1e-6)
        assert actual == targets


@pytest.mark.parametrize(
    "mismatched, reason",
    [
        (CLEAN.replace("colour", "color"), "lacks the column 'colour'"),
        ("body_mass,colour,label\nheavy,red,no\n", "column 'body_mass' holds text"),
        (
            CLEAN.replace("no\n", "nein\n").replace("yes", "ja"),
            "no other site has any of its classes",
        ),
        (CLEAN.replace("red", "rot").replace("blue", "blau"), "any value of its column 'colour'"),
        (CLEAN + "1,red,Yes\n", "'Yes' and 'yes' differ only in letter case"),
        (CLEAN.replace("no\n", "1.5\n").replace("yes", "2"), "looks like a regression target"),
    ],
)
def test_misfit_names_only_the_mismatched_site_and_its_reason(create_site, mismatched, reason):
    with pytest.raises(Misfit, match=reason) as misfit:
        describe_sites(a=create_site(CLEAN), b=create_site(CLEAN), c=create_site(mismatched))
    assert list(misfit.value.reasons) == ["c"]


@pytest.mark.parametrize(
    "survey",
    [{}, {"classes": ["a"]}, {"columns": {"x": {"kind": "number", "moments": {"count": -1}}}}],
)
def test_a_malformed_survey_raises_misfit_for_its_sender(create_site, survey):
    with pytest.raises(Misfit, match="site b: its survey is of another kind of data"):
        Tables().describe({"a": create_site(CLEAN).survey(), "b": survey})


@pytest.mark.parametrize(
    "late, message",
    [(CLEAN + "1,red,maybe\n", "the run lacks: 'maybe'"), ("label,colour\nno,red\n", "body_mass")],
)
def test_a_late_site_that_doesnt_fit_fails_to_load(create_site, late, message):
    with pytest.raises(DataError, match=message):
        load_data(create_site(late), describe_sites(a=create_site(CLEAN)))


def test_listed_classes_set_the_order_and_merge_or_keep_spellings(create_site):
    content = "x,label\n1,a\n2,A\n3,NA\n"
    for classes, targets in ((("NA", "a"), [1, 1, 0]), (("A", "a", "NA"), [1, 0, 2])):
        assert read_all(load_data(create_site(content, classes=classes)).train)[1] == targets


def test_scaling_uses_no_test_row_and_none_of_the_servers(create_site):
    test = create_holdout_mask(100, 0.2)
    assert test.sum() == 20
    rows = {"x": np.where(test, 1e9, np.arange(100) % 2), "c": np.where(test, "late", "early")}
    source = create_site(pl.DataFrame(rows | {"label": np.arange(100) % 2}), holdout=0.2)
    description = describe_sites(
        a=source, **{SERVER: create_site("x,c,label\n5000,other,0\n7000,other,1\n", classes=(0, 1))}
    )
    assert description.preprocessing["numbers"]["x"]["mean"] == (np.arange(100) % 2)[~test].mean()
    assert description.preprocessing["categories"] == {"c": ["early"]}


def test_identifiers_owners_and_rare_values_are_neither_features_nor_reported(create_site):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "PatientId": rng.integers(0, 9, 200),
            "visit_id": ["secret"] * 200,
            "line": np.arange(200),
            "case no": rng.permutation(200) + 7000,
            "who": [f"secret {n // 5}" for n in range(200)],
            "ward": ["secret-a", "secret-b"] * 100,
            "illness": ["flu"] * 196 + ["secret"] * 4,
            "rare": [123456.0] + [None] * 199,
            "paid": rng.integers(0, 50, 200),
            "label": ["a", "b"] * 100,
        }
    )
    source = create_site(frame, owner="Ward", min_count=5)
    assert "secret" not in json.dumps(source.survey())
    assert "123456" not in json.dumps(source.survey())
    preprocessing = describe_sites(a=source).preprocessing
    assert [*preprocessing["numbers"], *preprocessing["categories"]] == ["paid", "illness"]
    assert load_data(source).groups[:2].tolist() == ["secret-a", "secret-b"]
    selected = describe_sites(a=create_site(frame, features=("line",))).preprocessing
    assert [*selected["numbers"], *selected["categories"]] == ["line"]


def test_a_misspelt_column_to_ignore_is_refused(create_site):
    with pytest.raises(DataError, match="names 'color', and the table has 'colour'"):
        create_site(CLEAN, ignore=("color",)).survey()


@pytest.mark.parametrize(
    "labels, classes",
    [
        ([10, 2] * 5, ("2", "10")),
        ([1.0, 0.0] * 5, ("0", "1")),
        (list(range(30)) * 3, tuple(map(str, range(30)))),
        ([1.5, 2.0] * 5, None),
        (list(range(100, 4000, 70)) * 3, None),
    ],
)
def test_numeric_labels_are_classes_or_regression_targets(create_site, labels, classes):
    assert (
        describe_sites(a=create_site(pl.DataFrame({"x": 0.5, "label": labels}))).classes == classes
    )


def test_a_regression_target_is_standardised_and_can_be_restored(create_site):
    source = create_site("x,label\n1,100000\n2,300000\n", regression=True)
    description = describe_sites(a=source)
    assert read_all(load_data(source).train)[1] == [-1, 1]
    assert description.to_label_units(torch.tensor([-1.0, 0.5])).tolist() == [100_000, 250_000]


def test_a_directory_of_tables_has_one_client_per_file_and_a_test_file(create_site, tmp_path):
    (
        create_site(CLEAN, "north.csv"),
        create_site(to_german_notation(CLEAN), "south.CSV"),
        create_site(CLEAN, "test.csv"),
    )
    create_site("not a table", "README.md"), create_site("a lock", "~$north.csv")
    data = load_data(Tables(path=str(tmp_path), min_count=1))
    assert data.groups.tolist() == ["north"] * 4 + ["south"] * 4
    np.testing.assert_allclose(read_all(data.test)[0], FEATURES, rtol=1e-6)


@given(count=st.integers(0, 5000), fraction=st.floats(0, 0.99))
def test_the_holdout_mask_has_the_fraction_and_is_stable_under_appending(count, fraction):
    assert abs(create_holdout_mask(count, fraction).sum() - fraction * count) <= 6
    assert (
        create_holdout_mask(count + 100, fraction)[:count] == create_holdout_mask(count, fraction)
    ).all()


def test_a_server_may_hold_only_a_test_file(create_site, tmp_path):
    (tmp_path / "server").mkdir()
    create_site(CLEAN, "server/test.csv")
    server = Tables(path=str(tmp_path / "server"), min_count=1)
    data = load_data(server, describe_sites(a=create_site(CLEAN), **{SERVER: server}))
    np.testing.assert_allclose(read_all(data.test)[0], FEATURES, rtol=1e-6)


@pytest.mark.parametrize("site_settings", [{"ignore": ("colour",)}, {"features": ("body_mass",)}])
def test_a_site_doesnt_train_on_a_column_that_it_leaves_out(create_site, site_settings):
    with pytest.raises(DataError, match="this site leaves out: 'colour'"):
        load_data(create_site(CLEAN, **site_settings), describe_sites(a=create_site(CLEAN)))
