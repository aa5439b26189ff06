import csv
import io

import numpy as np
import pytest
import yaml
from PIL import Image

import fedcams
from fedcams.cli import main
from workloads.data.digits import Digits

TRAINING_OVERRIDES = ("partition=iid", "strategy=fedavg", "local.batch_size=5", "rounds=10")


@pytest.fixture
def predict(capsys, monkeypatch):
    monkeypatch.setattr("fedcams.cli.unwind_on_sigterm", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        status = main(["predict", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert not (status and out)
        return err if status else list(csv.DictReader(io.StringIO(out)))

    return run


@pytest.fixture
def table(tmp_path):
    """The price is 1,000 for each unit of area, and 50,000 more in town."""
    rng = np.random.default_rng(0)
    rows = [
        f"{area:.1f},{location},{area * 1000 + 50_000 * (location == 'town'):.1f},{kind}\n"
        for area, location in zip(rng.uniform(50, 150, 400), ["town", "farm"] * 200, strict=True)
        for kind in ["=big" if area > 100 else "small"]
    ]
    (tmp_path / "train.csv").write_text("area,place,price,kind\n" + "".join(rows))
    return (
        "data=csv",
        f"data.path={tmp_path / 'train.csv'}",
        "data.features=[area,place]",
        *TRAINING_OVERRIDES,
    )


def test_a_new_table_in_another_form_gets_prices_in_label_units(simulate, table, predict, tmp_path):
    run = simulate(*table, "data.label=price", "model.hidden=[]")
    (tmp_path / "train.csv").unlink()
    (new := tmp_path / "new.csv").write_text("Offers\nnote;PLACE;Area\nx;Town;80,5\n\ny;farm;120\n")
    rows = predict(run.directory, new)
    assert [row["row"] for row in rows] == ["3", "5"]
    assert [float(row["prediction"]) for row in rows] == pytest.approx([130_500, 120_000], rel=0.01)
    values = fedcams.load_model(run.directory).predict(new).values
    assert values[:, 0] == pytest.approx([float(row["prediction"]) for row in rows])


def test_classes_come_with_probabilities_and_stay_text_in_a_spreadsheet(
    simulate, table, predict, tmp_path
):
    run = simulate(*table, "data.label=kind")
    (new := tmp_path / "new.csv").write_text("area,place\n140,town\n55,moon\n")
    big, small = predict(run.directory, new, "--all")
    assert (big["prediction"], small["prediction"]) == ("'=big", "small")
    assert big["probability"] == big["p(=big)"]
    assert float(big["p(=big)"]) + float(big["p(small)"]) == pytest.approx(1, abs=1e-3)

    (bad := tmp_path / "bad.csv").write_text("area,place\n140,town\nlarge,farm\n")
    assert "bad.csv, row 3, column 'area': 'large' is not a number" in predict(
        run.directory, new, bad
    )
    bad.write_text("area,town\n140,town\n")
    assert "no column 'place'" in predict(run.directory, bad)
    assert "does not exist" in predict(run.directory, tmp_path / "absent.csv")
    assert "is not a run directory" in predict(tmp_path, new)


def test_image_files_get_the_accuracy_that_the_run_measured(simulate, predict, tmp_path):
    run = simulate(*TRAINING_OVERRIDES)
    _, (images, labels) = Digits().read_splits()
    (directory := tmp_path / "images").mkdir()
    for number, image in enumerate(images):
        Image.fromarray((image[0] * (255 / 16)).round().astype(np.uint8)).save(
            directory / f"{number:03}.png"
        )
    (directory / "notes.txt").write_text("stray")
    correct_count = [int(row["prediction"]) for row in predict(run.directory, directory)] == labels
    assert correct_count.mean() == pytest.approx(run.metrics[-1]["test_accuracy"], abs=0.01)
    assert correct_count.mean() > 0.8
    assert "notes.txt is damaged or is not an image" in predict(
        run.directory, directory / "notes.txt"
    )


def test_a_run_directory_that_names_a_library_function_is_not_run_unless_trusted(
    simulate, predict, tmp_path
):
    run = simulate("rounds=1")
    config = yaml.safe_load((run.directory / "config.yaml").read_text())
    call = {"_target_": "os.mkdir", "path": str(tmp_path / "ran")}
    for model in (config["model"] | {"hidden": call}, call):
        (run.directory / "config.yaml").write_text(yaml.safe_dump(config | {"model": model}))
        assert "would call os.mkdir" in predict(run.directory, tmp_path)
    assert not (tmp_path / "ran").exists()
    assert "not a torch.nn.Module" in predict(run.directory, tmp_path, "--trust-code")


def test_a_category_that_training_never_saw_is_named(simulate, table, tmp_path, monkeypatch):
    model = fedcams.load_model(simulate(*table, "data.label=kind", "rounds=1").directory)
    (new := tmp_path / "new.csv").write_text("area,place\n55,Town\n55,moon\n55,NA\n")
    warnings = []
    monkeypatch.setattr(
        "workloads.data.table.prediction.log.warning", lambda text, *a: warnings.append(text % a)
    )
    _, unknown, missing = model.predict(new).values.tolist()
    assert unknown == pytest.approx(missing)
    assert warnings == [f"{new}: 'place' has values that count as missing: 'moon'"]


@pytest.fixture
def train_on(simulate, tmp_path):
    def train(content, *overrides, encoding="utf-8"):
        (path := tmp_path / "train.tsv").write_text(content, encoding)
        return simulate(
            "data=csv", f"data.path={path}", *TRAINING_OVERRIDES, *overrides
        ).directory, path

    return train


@pytest.mark.parametrize("overrides", [("data.decimal=comma",), ()])
def test_a_rows_decimal_mark_does_not_depend_on_other_rows(train_on, predict, overrides):
    incomes = [1000 + index * 7919 % 9000 for index in range(300)]
    rows = (f"{x / 1000:.3f}\t{x % 7},5\t{'high' if x > 5500 else 'low'}\n" for x in incomes)
    run, path = train_on("income\trate\tlabel\n" + "".join(rows), *overrides)
    results = []
    for other_rows, arguments in (("", ()), ("1.200\t3,5\n", ()), ("", ("--decimal", "comma"))):
        path.write_text(f"income\trate\n9.500\t3\n{other_rows}")
        results.append(predict(run, path, *arguments)[0])
    assert results[0]["prediction"] == "high" and results == results[:1] * 3
    path.write_text("income\trate\n9500\t3.0\n")
    assert predict(run, path) == results[:1]
    for other_row in ("1200.5\t3\n", "1200\t3.5\n"):
        path.write_text(f"income\trate\n9.500\t3\n{other_row}")
        assert "--decimal point or --decimal comma" in predict(run, path)
    assert predict(run, path, "--decimal", "point")[0]["prediction"] == "low"


def test_a_file_is_read_in_the_runs_encoding(train_on, predict):
    content = "drink\tlabel\n" + "thé\tno\ncafé\tyes\n" * 100
    run, path = train_on(content, "data.encoding=cp1252", encoding="cp1252")
    assert [row["prediction"] for row in predict(run, path)] == ["no", "yes"] * 100
    assert "--encoding cp1252" in predict(run, path, "--encoding", "utf-8")
    assert "--encoding utf-9 is unknown" in predict(run, path, "--encoding", "utf-9")
    path.write_text(content, "utf-8")
    assert "for 'café': set --encoding utf-8" in predict(run, path)
    assert predict(run, path, "--encoding", "utf-8")[1]["prediction"] == "yes"


def test_rows_that_differ_from_the_training_rows_are_named(train_on, predict, caplog):
    rows = (f"{('Partial', 'Total')[n % 2]}\t{n % 9}%\t{n % 7}\t{n % 2}\n" for n in range(200))
    run, path = train_on("kind\tshare\tx\tlabel\n" + "".join(rows))
    path.write_text("kind,share,x\n-,-,-\nPartial,4%,\nTotal,4%,1\n")
    assert [row["prediction"] for row in predict(run, path)][1:] == ["0", "1"]
    assert "'x' was never missing in training, and counts as its mean in 2 row" in caplog.text
    assert "is uninformative in 1 row(s): 2" in caplog.text
    path.write_text("kind,share,x\nPartial,4,1\n")
    assert "'share' holds plain numbers, and the run's holds numbers with %" in predict(run, path)
