"""Compare fedcams's defaults on tables with scikit-learn's linear model on the pooled rows.

python benchmarks/tables.py adult=income telco=Churn

Each argument is DIRECTORY=LABEL. The directory has train.csv and test.csv. A deployment has three
sites on loopback, each with every third row of both files, and a server without data.
"""

import argparse
import resource
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fedcams

COMMAND = (sys.executable, "-m", "fedcams")
SITES = ("a", "b", "c")
MIN_PROBABILITY = 1e-15


def run_command(*arguments: str) -> None:
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"fedcams {arguments[0]} failed:\n{result.stderr}")


def simulate(table: Path, overrides: list[str], output: Path) -> None:
    run_command("run", *overrides, f"data.path={table}", f"output={output}")


def deploy(table: Path, overrides: list[str], output: Path) -> None:
    kits = output.parent / "kits"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    run_command("init", str(kits), "--server", f"127.0.0.1:{port}", "--sites", ",".join(SITES))
    with ExitStack() as exits:
        for index, site in enumerate(SITES):
            (directory := output.parent / site).mkdir()
            for name in ("train.csv", "test.csv"):
                rows = pl.read_csv(table / name, infer_schema=False)
                rows.gather_every(len(SITES), index).write_csv(directory / name)
            arguments = [*COMMAND, "node", str(kits / site), f"data.path={directory}"]
            node = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            exits.enter_context(node)
            exits.callback(node.kill)
        run_command("server", str(kits / "server"), *overrides, f"output={output}")


def predict_linear(
    train: pl.DataFrame, test: pl.DataFrame, label: str, *, is_regression: bool
) -> tuple[np.ndarray, list[str] | None]:
    """Numbers are standardised, with the mean for a missing one. Text is one-hot, unless unique."""
    rows = pl.concat([train, test]).drop(label)
    numeric_columns, text_columns = [], []
    for column in rows:
        if column.cast(pl.Float64, strict=False).null_count() == column.null_count():
            numeric_columns.append(column.name)
        elif column.n_unique() < len(rows):
            text_columns.append(column.name)
    rows = rows.with_columns(
        pl.col(numeric_columns).cast(pl.Float64), pl.col(text_columns).fill_null("")
    )
    model = make_pipeline(
        make_column_transformer(
            (make_pipeline(SimpleImputer(), StandardScaler()), numeric_columns),
            (OneHotEncoder(handle_unknown="ignore", sparse_output=False), text_columns),
        ),
        LinearRegression() if is_regression else LogisticRegression(max_iter=2000),
    )
    targets = train[label].cast(pl.Float64) if is_regression else train[label]
    model.fit(rows[: len(train)], targets.to_numpy())
    if is_regression:
        return model.predict(rows[len(train) :]), None
    return model.predict_proba(rows[len(train) :]), list(model.classes_)


def format_scores(values: np.ndarray, classes: list[str] | None, targets: pl.Series) -> str:
    if classes is None:
        return f"MSE {np.mean((values.ravel() - targets.cast(pl.Float64).to_numpy()) ** 2):.4g}"
    is_target = targets.to_numpy()[:, None] == np.array(classes)
    loss = -np.log(np.maximum((values * is_target).sum(axis=1), MIN_PROBABILITY)).mean()
    accuracy = is_target[np.arange(len(values)), values.argmax(axis=1)].mean()
    return f"{accuracy:.1%} / {loss:.4f}"


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_table(table: Path, label: str, overrides: list[str]) -> str:
    train, test = (
        pl.read_csv(table / name, infer_schema=False, null_values=["?", "NA", " "])
        for name in ("train.csv", "test.csv")
    )
    cells = []
    for run in (simulate, deploy):
        with tempfile.TemporaryDirectory() as directory:
            output, start = Path(directory, "run"), get_child_cpu_seconds()
            run(table, ["data=csv", f"data.label={label}", *overrides], output)
            cpu_seconds = get_child_cpu_seconds() - start
            model = fedcams.load_model(output)
            values = np.asarray(model.predict(table / "test.csv").values)
        classes = None if model.classes is None else list(model.classes)
        cells.append(f"{format_scores(values, classes, test[label])} ({cpu_seconds:.0f} s)")
    baseline = predict_linear(train, test, label, is_regression=classes is None)
    cells = [table.name, f"{len(train):,}", format_scores(*baseline, test[label]), *cells]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="DIRECTORY=LABEL")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for each run")
    args = parser.parse_args()
    print("Accuracy / log loss on test.csv, and the CPU time of all processes.\n")
    print("| Table | Training rows | Linear model | Simulated | Deployed |\n|---|--:|---|---|---|")
    for argument in args.tables:
        directory, _, label = argument.rpartition("=")
        print(measure_table(Path(directory).absolute(), label, args.set), flush=True)


if __name__ == "__main__":
    main()
