"""Apply a run's model to images, tables or texts, and print the predictions as CSV.

  fedcams predict runs/my-run new.csv > predictions.csv

A run directory's config.yaml names the code that builds its model, and this command runs it.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fedcams.spreadsheet import write_csv

if TYPE_CHECKING:
    from fedcams.trained import TrainedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory")
    parser.add_argument("files", nargs="+", metavar="FILE", help="files, or directories of images")
    parser.add_argument("--all", action="store_true", help="print each class's probability")
    parser.add_argument(
        "--max-new-tokens", type=int, help="of a language model's answer (default: 128)"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument("--encoding", help="of a table or a text file (default: the run's)")
    parser.add_argument("--decimal", choices=("point", "comma"), help="a table's decimal mark")
    parser.add_argument(
        "--quoting", choices=("true", "false"), help="whether quotes enclose a table's cells"
    )
    parser.add_argument("--sheet-name", help="of a workbook that has several sheets")
    parser.add_argument(
        "--trust-code", action="store_true", help="call whatever function config.yaml names"
    )


def main(args: argparse.Namespace) -> int:
    from fedcams.trained import load_model

    model = load_model(args.run, device=args.device, trust_code=args.trust_code)
    if args.max_new_tokens is not None:
        model.max_new_tokens = args.max_new_tokens
    # Nothing is printed until every file has been read, so a failure leaves no partial output.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="") as buffer:
        write_csv(buffer, _generate_rows(model, args), "\n")
        buffer.seek(0)
        try:
            shutil.copyfileobj(buffer, sys.stdout)
            sys.stdout.flush()
        except BrokenPipeError:  # As with `| head`. Python would raise it again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _generate_rows(model: "TrainedModel", args: argparse.Namespace) -> Iterator[list[object]]:
    """Yield the header, then one row for each example."""
    from workloads.language import is_tokenized

    header: list[object] = ["file", "row", "prediction"]
    if model.classes is not None and not is_tokenized(model.description):
        header += ["probability", *(f"p({name})" for name in model.classes if args.all)]
    yield header
    quoting = None if args.quoting is None else args.quoting == "true"
    for batch in model.iterate_predictions(
        args.files,
        encoding=args.encoding,
        decimal=args.decimal,
        quoting=quoting,
        sheet_name=args.sheet_name,
    ):
        for index, values in enumerate(batch.values.tolist()):
            if batch.labels is None:
                outputs = [f"{value:.7g}" for value in values]
            elif not values:
                label = batch.labels[index]
                outputs = [label if isinstance(label, str) else " ".join(label)]
            else:
                probabilities = [max(values), *values] if args.all else [max(values)]
                outputs = [batch.labels[index], *(f"{value:.4f}" for value in probabilities)]
            yield [batch.files[index], batch.rows[index], *outputs]
