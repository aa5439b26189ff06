"""No survey of a table identifies a person, and real categories still become features."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from client_app.site import LocalSite
from client_app.validation import ConfigRejectedError
from conf.compose import compose
from conf.session import get_site_settings
from conf.typed import create_builder
from workloads.data.table.source import Tables
from workloads.source import DataError

CPU = torch.device("cpu")


def create_visits(person_count, visit_count, *, shuffle=False, **attributes):
    """Each of `attributes` maps a person's number to a value. `x` decides the label."""
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(person_count), visit_count)
    people = rng.permutation(people) if shuffle else people
    x = rng.normal(size=len(people)).round(3)
    columns = {name: list(map(function, people.tolist())) for name, function in attributes.items()}
    return pl.DataFrame(columns | {"x": x, "label": np.where(x > 0, "yes", "no")})


def get_age(person):
    return 20 + person * 37 % 61


def spell_number(number):
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:03}")


@pytest.fixture
def create_source(tmp_path):
    def create(frame, **settings):
        frame.write_csv(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.csv")
        return Tables(path=str(path), **settings)

    return create


def get_features(source):
    preprocessing = source.describe({"a": source.survey()}).preprocessing
    return {*preprocessing["numbers"], *preprocessing["categories"]}


def load_data(source):
    return source.load(source.describe({"a": source.survey()}), CPU)


PERSONAL_COLUMNS = {
    "e-mail": {"c": lambda p: f"secret{p}@example.org"},
    "given name": {"c": lambda p: f"{['Secret, José', 'Ann Secret'][p % 2]}{p}"},
    "phone": {"c": lambda p: f"+44 20 7946 {p:04}"},
    "phone with dashes": {"c": lambda p: f"202-555-{p:04}"},
    "phone as a number": {"c": lambda p: 5550104242 + 7 * p},
    "UUID": {"c": lambda p: f"{p:08x}-89ab-4def-8123-0123456789ab"},
    "code and age": {"c": lambda p: f"secret{p}", "âge": get_age},
    "name and phone": {"c": lambda p: f"患者{p}", "d": lambda p: f"555-{p:04}"},
}


@pytest.mark.parametrize("kind", PERSONAL_COLUMNS)
@pytest.mark.parametrize(("person_count", "visit_count"), [(40, 15), (300, 2), (12, 8), (25, 300)])
def test_personal_columns_report_nothing(create_source, kind, person_count, visit_count):
    frame = create_visits(person_count, visit_count, **PERSONAL_COLUMNS[kind])
    source = create_source(frame)
    assert source.survey()["columns"]["c"] == {"kind": "identifier"}
    assert get_features(source) == {"x", "âge"} & set(frame.columns)


@pytest.mark.parametrize(
    "attributes",
    [
        {"c": lambda p: f"Q{spell_number(p % 7)} Z{spell_number(p)}"},
        {"c": lambda p: f"k{p}", "sexe": lambda p: "fm"[p % 2]},
        {"c": lambda p: f"k{p}", "taille": lambda p: 1.5 + p * 7 % 40 / 100},
    ],
)
def test_people_are_detected_in_shuffled_rows(create_source, attributes):
    source = create_source(create_visits(60, 10, shuffle=True, **attributes))
    assert source.survey()["columns"]["c"] == {"kind": "identifier"}


@pytest.mark.parametrize("visit_count", [8, 200])
@pytest.mark.parametrize("person_count", [1, 3])
def test_a_site_with_too_few_people_reports_no_value(create_source, person_count, visit_count):
    frame = create_visits(
        *(person_count, visit_count),
        nom=lambda p: f"carol {p}",
        tel=lambda p: 5550104242 + p,
        hiv=lambda p: 1,
        age=lambda p: 87 - p,
    )
    survey = create_source(frame).survey()
    assert all(column.keys() == {"kind"} for column in survey["columns"].values())
    assert survey["classes"] == []
    assert create_source(frame, label="x").survey()["label"] is None


@pytest.mark.parametrize(
    ("person_count", "get_name"),
    [(12, lambda p: f"Q{spell_number(p)} Z{spell_number(p)}"), (60, "k{}".format)],
)
def test_short_runs_of_rows_are_people_without_an_attribute(create_source, person_count, get_name):
    source = create_source(create_visits(person_count, 8, c=get_name))
    assert source.survey()["columns"]["c"] == {"kind": "identifier"}


def test_thresholds_count_people(create_source):
    frame = create_visits(
        *(40, 15),
        k=lambda p: f"k{p}",
        job=lambda p: "secret mayor" if p == 1 else "ab"[p % 2],
        dose=lambda p: 123456 if p in (2, 3) else None,
    )
    frame = frame.with_columns(
        label=pl.when(pl.col("k") == "k7").then(pl.lit("ask about secret")).otherwise("label")
    )
    source = create_source(frame)
    assert not any(text in json.dumps(source.survey()) for text in ("secret", "123456"))
    assert get_features(source) == {"job", "x"}
    data = load_data(source)
    assert len(data.train) + len(data.test) == 39 * 15


def test_numbered_classes_are_reported_like_grades(create_source):
    grades = create_source(pl.DataFrame({"x": 0.5, "label": [0, 1] * 9 + [2]}))
    assert grades.survey()["classes"] == ["0", "1", "2"]
    numbered = create_source(pl.DataFrame({"x": 0.5, "label": list(range(30)) * 6}))
    assert len(numbered.survey()["classes"]) == 30


def test_a_rare_class_is_trained_on_if_another_site_reports_it(create_source):
    common = create_source(pl.DataFrame({"x": 0.5, "label": ["a", "b", "c"] * 9}), holdout=0)
    rare = create_source(pl.DataFrame({"x": 0.5, "label": ["a", "b"] * 9 + ["c"]}), holdout=0)
    assert rare.survey()["classes"] == ["a", "b"]
    description = rare.describe({"a": common.survey(), "b": rare.survey()})
    assert rare.load(description, CPU).train.labels[-1] == 2


@pytest.mark.parametrize(
    ("count", "row_count", "shuffle", "attributes"),
    [
        (60, 10, True, {"c": lambda n: f"ward-{n}"}),
        (150, 20, False, {"c": lambda n: f"Clinic {n}"}),
        (150, 20, True, {"c": lambda n: f"Clinic {n}", "region": lambda n: f"r{n % 6}"}),
        (150, 8, True, {"c": lambda n: f"N{spell_number(n)} Hospital"}),
        (3, 30, False, {"c": ["New York", "San Jose", "Los Angeles"].__getitem__}),
        (16, 200, False, {"c": lambda n: f"grade{n}", "years": lambda n: n}),
        (16, 30, True, {"c": lambda n: f"grade{n}", "years": lambda n: n}),
        (60, 10, False, {"c": lambda n: 20 + n, "is_senior": lambda n: int(n > 44)}),
        (60, 10, True, {"c": lambda n: 20 + n, "born": lambda n: 2000 - n}),
        (60, 10, False, {"c": lambda n: 1_700_000_001 + 86_400 * n}),
    ],
)
def test_real_categories_and_numbers_are_features(
    create_source, count, row_count, shuffle, attributes
):
    source = create_source(create_visits(count, row_count, shuffle=shuffle, **attributes))
    assert get_features(source) == {"x", *attributes}
    assert load_data(source).test_person_count == pytest.approx(count * row_count / 5, abs=3)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_row_counter_is_no_attribute_of_a_category(create_source, shuffle):
    frame = create_visits(40, 30, shuffle=shuffle, c=lambda n: f"w{n}").with_row_index("id")
    assert get_features(create_source(frame)) == {"c", "x"}


def test_a_category_that_decides_the_label_keeps_all_values(create_source):
    frame = create_visits(60, 10, shuffle=True, ward=lambda n: f"w{n}", y=lambda n: "ab"[n % 2])
    source = create_source(frame.drop("label"), label="y")
    assert len(source.survey()["columns"]["ward"]["categories"]) == 60


def test_clinics_are_features_beside_their_patients_names(create_source):
    frame = create_visits(
        *(900, 3),
        mail=lambda p: f"p{p}@example.org",
        clinic=lambda p: f"c{p % 150}",
        beds=lambda p: p % 150 * 7 % 90,
    )
    assert len(create_source(frame).survey()["columns"]["clinic"]["categories"]) == 150


@settings(max_examples=15)
@given(
    person_count=st.integers(25, 200),
    visit_count=st.integers(2, 12),
    shuffle=st.booleans(),
    key_format=st.sampled_from(["P{:03}", "{}"]),
)
def test_a_persons_rows_stay_in_one_split(
    tmp_path_factory, person_count, visit_count, shuffle, key_format
):
    """The measurements are only nearly equal within a person."""
    frame = create_visits(person_count, visit_count, shuffle=shuffle, nr=key_format.format, p=int)
    people, rng = frame["p"].to_numpy(), np.random.default_rng(1)
    values = rng.normal(rng.normal(size=(person_count, 3))[people], 0.02).round(2)
    frame = frame.drop("p").hstack(pl.DataFrame(values))
    frame.write_csv(path := tmp_path_factory.mktemp("t") / "t.csv")
    data = load_data(Tables(path=str(path)))
    train_people, test_people = (set(people[part.inputs]) for part in (data.train, data.test))
    assert train_people.isdisjoint(test_people)
    assert data.test_person_count == len(test_people) == pytest.approx(person_count / 5, abs=2)


def test_group_column_names_people_or_disables_detection(create_source):
    wards = create_visits(60, 10, shuffle=True, c=lambda n: f"w{n}")
    assert get_features(create_source(wards, group_column="C")) == {"x"}
    assert load_data(create_source(wards, group_column="C")).test_person_count == 12
    with pytest.raises(DataError, match=r"data\.group_column=d matches no column"):
        create_source(wards, group_column="d").survey()
    clinics = create_visits(60, 10, c=lambda n: f"w{n}", beds=get_age)
    assert get_features(create_source(clinics)) == {"x", "beds"}
    for override in ({"group_column": False}, {"categorical": ("c",)}):
        assert get_features(create_source(clinics, **override)) == {"x", "beds", "c"}


def test_a_column_with_too_few_values_is_left_out_and_named(create_source, caplog):
    frame = create_visits(200, 1, viral_load=lambda p: 250_000 + p if p < 4 else None)
    with caplog.at_level("INFO", "fedcams"):
        assert get_features(create_source(frame)) == {"x"}
    assert "'viral_load' (fewer than data.min_count people have a value)" in caplog.text
    with pytest.raises(DataError, match="'x' has no scale"):
        get_features(create_source(frame.head(4), label="x", regression=True))


@pytest.fixture
def survey_at_node(tmp_path):
    frame = create_visits(40, 15, who=lambda p: f"secret{p}", age=get_age)
    frame.with_row_index("line").write_csv(path := tmp_path / "visits.csv")

    def survey(server_arguments, site_arguments=()):
        offered = get_site_settings(compose(["data=csv", *server_arguments]))
        site = LocalSite("a", tmp_path, [f"data.path={path}", *site_arguments])
        return create_builder(site.apply_overrides(offered))("data").survey()

    return survey


@pytest.mark.parametrize(
    "arguments",
    [
        "data.label=who",
        "data.categorical=[who]",
        "data.features=[who,x]",
        "data.group_column=line",
        "data.group_column=false",
        "data.group_column=line data.label=who",
        "data.categorical=[who] +data.server_columns=[]",
    ],
)
def test_no_server_setting_makes_a_site_report_its_people(survey_at_node, arguments):
    assert "secret" not in json.dumps(survey_at_node(arguments.split()))


def test_a_label_that_names_a_few_people_reports_no_class(create_source):
    frame = create_visits(12, 8, who=lambda p: f"secret{p}", age=get_age)
    assert create_source(frame, label="who").survey()["classes"] == []


def test_a_site_can_declare_a_category_itself(survey_at_node):
    arguments = ["data.categorical=[who]"]
    assert len(survey_at_node(arguments, arguments)["columns"]["who"]["categories"]) == 40


def test_a_label_that_names_a_value_does_not_make_a_record_the_header(survey_at_node):
    with pytest.raises(DataError, match=r"holds data|no column"):
        survey_at_node(["data.label=yes"])


def test_a_site_declines_a_label_that_it_ignores(survey_at_node):
    with pytest.raises(ConfigRejectedError, match=r"data\.label=Who names a column in this site's"):
        survey_at_node(["data.label=Who"], ["data.ignore=[who]"])


def test_an_ignored_name_must_match_a_column(survey_at_node):
    with pytest.raises(DataError, match="'e_mail', which matches no column"):
        survey_at_node([], ["data.ignore=[who,e_mail]"])
    lacking = survey_at_node(["data.ignore=[e_mail]"])
    server = Tables(ignore=("e_mail",))
    with pytest.raises(DataError, match="'e_mail', which matches no column"):
        server.describe({"a": lacking})
    assert server.describe({"a": lacking, "b": survey_at_node([])}).classes == ("no", "yes")


@pytest.mark.parametrize(
    ("person_count", "visit_count", "shuffle"),
    [(1, 8, False), (1, 300, False), (2, 100, False), (3, 30, True), (12, 200, True)],
)
def test_a_few_full_names_are_not_sent(create_source, person_count, visit_count, shuffle):
    def get_name(person):
        return f"Zu{spell_number(person)} Secret{spell_number(person)}"

    frame = create_visits(person_count, visit_count, shuffle=shuffle, wer=get_name)
    assert "secret" not in json.dumps(create_source(frame).survey_for_server())


@pytest.mark.parametrize("person_count", [1, 2, 4])
def test_a_few_undetected_people_send_no_attribute(create_source, person_count):
    frame = create_visits(person_count, 8, wer=lambda p: f"secret{spell_number(p)}", alter=get_age)
    survey = create_source(frame).survey_for_server()
    assert "secret" not in json.dumps(survey)
    assert "moments" not in survey["columns"]["alter"]
    declared = create_source(frame, group_column=False).survey_for_server()
    assert "moments" in declared["columns"]["alter"]
