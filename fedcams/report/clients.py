"""Each client's labels, participation and accuracy in one run."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcams.report.groups import Group
from fedcams.report.runs import Run
from fedcams.report.tables import Value
from fedcams.report.text import get_natural_key


@dataclass(frozen=True)
class Clients:
    """Columns with one entry for each client."""

    classes: list[str]
    names: list[str]
    examples: list[int | None]
    labels: list[list[int] | None]
    drawn: list[int]
    answered: list[int]
    accuracy: list[float | None]
    is_estimated: bool  # whether accuracy comes from the labels, and not from the sites' own tests


def read_clients(run: Run) -> Clients:
    """Read the clients in clients.json, and any others that the run's rounds name."""
    path = run.directory / "clients.json"
    try:
        return _parse_clients(
            run, json.loads(path.read_bytes()) if path.exists() else {"clients": []}
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} can't be read ({error!r}). Restore it, or remove it to report without labels."
        ) from error


def iterate_client_rows(groups: Sequence[Group]) -> Iterator[Sequence[Value]]:
    """Yield a header, then a row for each client of each run."""
    yield ("setting", "seed", "client", "examples", "drawn", "answered", "accuracy", "labels")
    for group in groups:
        for run in group.runs:
            clients = read_clients(run)
            labels = [json.dumps(counts) if counts else None for counts in clients.labels]
            counts = clients.examples, clients.drawn, clients.answered
            for row in zip(clients.names, *counts, clients.accuracy, labels, strict=True):
                yield (group.name, run.settings.get("seed"), *row)


def _parse_clients(run: Run, document: dict[str, Any]) -> Clients:
    listed = {client["name"]: client for client in document["clients"]}
    sites = run.summary.sites if run.summary and run.summary.sites else run.sites
    unlisted_names = (run.drawn.keys() | run.answered.keys() | sites.keys()) - listed.keys()
    names = [*listed, *sorted(unlisted_names, key=get_natural_key)]
    labels = [listed.get(name, {}).get("labels") for name in names]
    class_count = max((len(counts) for counts in labels if counts), default=0)
    is_estimated = bool(class_count and document.get("class_accuracy") and not sites)
    if is_estimated:
        counts = np.array([counts or [0] * class_count for counts in labels])
        by_class = np.array(document["class_accuracy"], dtype=float)
        is_tested = ~np.isnan(by_class)
        with np.errstate(invalid="ignore"):
            accuracy = counts[:, is_tested] @ by_class[is_tested] / counts[:, is_tested].sum(axis=1)
    else:
        accuracy = np.array([sites.get(name, {}).get("test_accuracy") for name in names], float)
    return Clients(
        classes=[str(name) for name in document.get("classes") or range(class_count)],
        names=names,
        examples=[listed.get(name, {}).get("examples") for name in names],
        labels=labels,
        drawn=[run.drawn.get(name, 0) for name in names],
        answered=[run.answered.get(name, 0) for name in names],
        accuracy=np.where(np.isfinite(accuracy), accuracy, np.array(None)).tolist(),
        is_estimated=is_estimated,
    )
