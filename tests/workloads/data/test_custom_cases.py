"""A user's Dataset and model give the right result, or are refused before round 1."""

import json

import pytest
import torch

import fedcams
from conf.compose import compose
from conf.typed import create_builder
from workloads.source import DataError, Misfit

CASES = "tests.workloads.custom_cases"
CPU = torch.device("cpu")


@pytest.fixture
def train(simulate):
    def run(dataset, model, *overrides, **options):
        return simulate(
            *("data=custom", f"data._target_={CASES}.{dataset}", "model=custom"),
            f"model._target_={model if '.' in model else f'{CASES}.{model}'}",
            *("partition=iid", "strategy=fedavg", "clients.total=3", "rounds=4"),
            *("local.batch_size=2", "local.lr=2", *overrides),
            **options,
        )

    return run


def create_source(dataset, *overrides):
    settings = compose(["data=custom", f"data._target_={CASES}.{dataset}", *overrides])
    return create_builder(settings)("data")


@pytest.mark.parametrize(
    "dataset, overrides",
    [("Tags", ["+data.length=5"]), ("Tags", ["+data.length=8"]), ("PaddedTags", [])],
)
def test_logits_train_to_the_same_weights_in_every_layout(train, dataset, overrides):
    runs = [
        train(dataset, "Tagger", f"+model.layout={layout}", "rounds=8", *overrides)
        for layout in ("first", "last", "flat")
    ]
    for run in runs:
        assert run.metrics[-1]["test_accuracy"] == 1
        torch.testing.assert_close(run.model, runs[0].model)
    for run in runs[:2]:
        predictions = fedcams.load_model(run.directory).predict(torch.tensor([[9, 3, 7, 1, 5]]))
        assert predictions.labels == [["4", "3", "2", "1", "0"]]


def test_square_logits_of_a_fixed_length_need_the_models_class_axis(train, tmp_path):
    with pytest.raises(ValueError, match="class_axis = 1 or class_axis = -1"):
        train("Tags", "FixedLengthTagger", name="refused")
    assert not (tmp_path / "refused").exists()
    run = train("Tags", "FixedLengthTagger", "+model.class_axis=-1", "rounds=8")
    assert run.metrics[-1]["test_accuracy"] == 1


def test_unlabelled_batches_drop_no_update(train):
    run = train("Tags", "Tagger", "+data.unlabelled=-100")
    assert [row["clients"] for row in run.metrics] == [3] * 4
    with pytest.raises(DataError, match=r"set data\.ignore_index=-1"):
        train("Tags", "Tagger", "+data.unlabelled=-1")
    assert train("Tags", "Tagger", "+data.unlabelled=-1", "data.ignore_index=-1").has_same_model(
        run
    )


@pytest.mark.parametrize("void", [255, 99, 250, 65535])
def test_a_void_label_requires_a_setting_and_then_ignored(train, void):
    with pytest.raises(DataError, match=rf"set data\.ignore_index={void}\b"):
        train("Masks", "Segmenter", f"+data.void={void}")
    actual = train("Masks", "Segmenter", f"+data.void={void}", f"data.ignore_index={void}")
    expected = train("Masks", "Segmenter", "+data.void=-100")
    assert len(actual.model["bias"]) == 3
    assert actual.has_same_model(expected)
    assert actual.metrics[-1]["test_accuracy"] == expected.metrics[-1]["test_accuracy"] > 0.9


def test_a_custom_loss_gets_the_datasets_void_label(train):
    overrides = ("+data.void=255", "data.ignore_index=255")
    actual = train(
        "Masks", "Segmenter", *overrides, "task=custom", f"task.loss={CASES}.compute_void_loss"
    )
    torch.testing.assert_close(actual.model, train("Masks", "Segmenter", *overrides).model)


@pytest.mark.parametrize(
    "values, classes, numbers",
    [("[255,0,0]", "[0,255]", "[1,0,0]"), ("[0,128,255]", "[0,128,255]", "[0,1,2]")],
)
def test_grey_levels_require_a_setting_and_then_numbered(train, values, classes, numbers):
    with pytest.raises(DataError, match=r"data\.classes=\[0,255\]"):
        train("Masks", "Segmenter", f"+data.values={values}")
    actual = train("Masks", "Segmenter", f"+data.values={values}", f"data.classes={classes}")
    assert actual.has_same_model(train("Masks", "Segmenter", f"+data.values={numbers}"))


def test_ignoring_the_only_foreground_is_refused(train):
    with pytest.raises(DataError, match="leaves only the class 0"):
        train("Masks", "Segmenter", "+data.values=[255,0,0]", "data.ignore_index=255")


def test_sites_must_ignore_the_same_number():
    plain, ignoring = create_source("Masks"), create_source("Masks", "data.ignore_index=2")
    with pytest.raises(Misfit, match=r"site c: .* with data\.ignore_index=2"):
        plain.describe({"a": plain.survey(), "b": plain.survey(), "c": ignoring.survey()})


@pytest.mark.parametrize("container", ["list", "tuple", "dict", "deep"])
def test_nested_inputs_train_like_a_tensor(train, container):
    expected = train("NestedSigns", "OptionalInputModel", "+data.container=tensor")
    actual = train("NestedSigns", "OptionalInputModel", f"+data.container={container}")
    assert actual.has_same_model(expected)
    batch = {"noise": [0.0, 0.0], "extra": {"value": [torch.tensor([-2.0, 2.0])]}}
    assert fedcams.load_model(actual.directory).predict(batch).labels == ["0", "1"]


def test_a_text_that_forward_takes_is_refused(train):
    with pytest.raises(DataError, match="forward takes 'extra'"):
        train("NestedSigns", "OptionalInputModel", "+data.container=text")


@pytest.mark.parametrize(
    "split, overrides",
    [
        ("test", []),
        ("test", ["+data.listed=true"]),
        ("test", ["+data.regression=true"]),
        ("train", []),
        ("train", ["+data.bad_value='inf'"]),
        ("train", ["+data.regression=true"]),
    ],
)
def test_a_non_finite_item_is_named_before_round_1(train, tmp_path, split, overrides):
    with pytest.raises(DataError, match=rf"{split}\w* item 7 holds NaN or infinity"):
        train("Signs", "Linear", f"+data.bad_split={split}", *overrides, name="refused")
    assert not (tmp_path / "refused").exists()


def test_a_non_finite_item_that_is_not_read_in_advance_is_named_in_training(train, caplog):
    train("Signs", "Linear", "+data.bad_split=train", "+data.listed=true")
    assert "Items [7] of the Dataset hold NaN" in caplog.text


def test_a_model_that_imputes_nan_trains(train):
    run = train("Signs", "Linear", "+data.bad_split=train", "+model.impute=true")
    assert run.metrics[-1]["test_accuracy"] > 0.85


@pytest.mark.parametrize(
    "model, key", [("shufflenet_v2_x0_5", "fc.bias"), ("squeezenet1_1", "classifier.1.bias")]
)
def test_a_torchvision_model_gets_the_number_of_classes(train, model, key):
    overrides = (f"torchvision.models.{model}", "local.lr=0.001")
    train("Pictures", *overrides, "rounds=1", name="run")
    run = train("Pictures", *overrides, "rounds=2", name="run", resume=True)
    assert len(run.model[key]) == 3
    assert fedcams.load_model(run.directory).predict(torch.zeros(1, 3, 32, 32)).values.shape == (
        1,
        3,
    )


def test_a_torchvision_run_without_the_pin_keeps_its_1000_outputs(train, monkeypatch):
    overrides = ("torchvision.models.squeezenet1_1", "local.lr=0.001")
    with monkeypatch.context() as patch:
        patch.setattr("workloads.workload._FACTORY_PACKAGES", ())
        train("Pictures", *overrides, "rounds=1", name="run")
    run = train("Pictures", *overrides, "rounds=2", name="run", resume=True)
    assert len(run.model["classifier.1.bias"]) == 1000
    assert fedcams.load_model(run.directory).predict(torch.zeros(1, 3, 32, 32)).values.shape == (
        1,
        3,
    )


def test_a_rare_class_keeps_its_number_and_loses_its_name():
    source = create_source("Visits", "+data.names=[no,Zed Rare,yes]", "+data.sizes=[9,1,9]")
    survey = source.survey()
    description = source.describe({"a": survey})
    assert "Zed" not in json.dumps(survey)
    assert description.classes == ("no", "(class 1)", "yes")
    data = source.load(description, CPU)
    assert sorted([*data.train.labels, *data.test.labels]) == [0] * 9 + [1] + [2] * 9


def test_a_rare_class_is_kept_only_if_another_site_reports_it():
    first = create_source("Visits", "+data.names=[no,Zed Rare,yes]", "+data.sizes=[9,1,2]")
    second = create_source("Visits", "+data.names=[no,yes]", "+data.sizes=[9,9]")
    description = first.describe({"a": first.survey(), "b": second.survey()})
    assert description.classes == ("no", "yes")
    data = first.load(description, CPU)
    assert sorted([*data.train.labels, *data.test.labels]) == [0] * 9 + [1] * 2


def test_person_ids_count_once_and_stay_in_one_split():
    source = create_source(
        "Visits", "+data.names=[no,yes,Zed Rare]", "+data.sizes=[60,60,10]", "+data.visit_count=10"
    )
    survey = source.survey()
    assert survey["classes"] == ["no", "yes", None]
    data = source.load(source.describe({"a": survey}), CPU)
    train_people, test_people = (
        set(next(examples.iterate_batches(torch.arange(len(examples)), 200))[0].flatten().tolist())
        for examples in (data.train, data.test)
    )
    assert test_people and train_people.isdisjoint(test_people)


def test_classes_of_one_name_stay_apart():
    source = create_source("Visits", "+data.names=[crane,crane]", "+data.sizes=[5,5]")
    data = source.load(source.describe({"a": source.survey()}), CPU)
    assert set(data.train.labels) == {0, 1}
