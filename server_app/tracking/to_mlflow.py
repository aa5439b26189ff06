"""One MLflow run for each run directory, over all its resumes."""

import dataclasses
import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from conf.compose import flatten
from conf.schema import Settings, SettingsError
from conf.stored import is_changeable
from server_app.tracking.tracker import Point
from workloads.extras import require_extra

if TYPE_CHECKING:
    from mlflow.entities import Run

# MLflow reads these as it is imported. Its own retries would delay a finished run by minutes.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_MAX_BATCH_SIZE = 1000
_DIRECTORY_TAG = "output"


class MLflow:
    def __init__(self, *, uri: str | None, experiment: str, base: Path) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        with require_extra("mlflow", "tracking=mlflow"):
            from mlflow.utils.file_utils import path_to_local_sqlite_uri
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
        local = path_to_local_sqlite_uri(str(base / "mlflow.db"))
        self._uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or local
        self._experiment = experiment
        self._metric_names = {"round"}
        if self._uri == local and not os.access(base, os.W_OK):  # MLflow would retry for minutes.
            raise SettingsError(
                f"tracking=mlflow can't write {base / 'mlflow.db'}: set tracking.uri"
            )

    def open(self, directory: Path, settings: Settings) -> int:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client = MlflowClient(self._uri)
        id_file = directory / "mlflow-run-id"
        run = self._find_stored_run(id_file) or self._create_run(id_file)
        self._id, self._status = run.info.run_id, run.info.status
        # A parameter can't change, so what a resume may change is a tag. The address may contain
        # a password.
        values = flatten(dataclasses.asdict(settings) | {"output": directory.resolve()})
        texts = {key: str(value) for key, value in values.items() if key != "tracking.uri"}
        self._client.log_batch(
            self._id,
            params=[
                Param(_sanitize_name(k), text) for k, text in texts.items() if not is_changeable(k)
            ],
            tags=[RunTag(_sanitize_name(k), text) for k, text in texts.items() if is_changeable(k)],
        )
        return int(run.data.metrics.get("round", 0))

    def _find_stored_run(self, id_file: Path) -> "Run | None":
        """Return None also for a copied directory, whose rounds mustn't mix with the original's."""
        from mlflow.exceptions import MlflowException

        if not id_file.exists() or not (run_id := id_file.read_text()):
            return None
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        same_directory = run.data.tags.get(_DIRECTORY_TAG) == str(id_file.parent.resolve())
        return run if same_directory and run.info.lifecycle_stage == "active" else None

    def _create_run(self, id_file: Path) -> "Run":
        client, directory = self._client, id_file.parent.resolve()
        found = client.get_experiment_by_name(self._experiment)
        if found and found.lifecycle_stage != "active":
            raise ValueError(
                f"tracking.experiment={self._experiment} has been deleted. Choose another, or run: "
                f"mlflow experiments restore --experiment-id {found.experiment_id}"
            )
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        run = client.create_run(
            experiment, tags={_DIRECTORY_TAG: str(directory)}, run_name=directory.name
        )
        id_file.write_text(run.info.run_id)
        return run

    def write(self, points: Sequence[Point]) -> None:
        """A batch holds whole rounds, so the newest `round` says where to continue."""
        from mlflow.entities import Metric

        if self._status != "RUNNING":
            self._client.update_run(self._id, status="RUNNING")
            self._status = "RUNNING"
        self._metric_names.update(*(point.values for point in points))
        names = _assign_metric_names(self._metric_names)
        size = max(1, _MAX_BATCH_SIZE // max(len(point.values) + 1 for point in points))
        for start in range(0, len(points), size):
            metrics = [
                Metric(names[name], value, int(1000 * point.time), point.round)
                for point in points[start : start + size]
                for name, value in (point.values | {"round": point.round}).items()
            ]
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, *, finished: bool) -> None:
        if self._status != (status := "FINISHED" if finished else "KILLED"):
            self._client.set_terminated(self._id, status)


def _sanitize_name(text: str) -> str:
    """MLflow refuses other characters and irregular paths. A task may name a metric `recall@5`."""
    return re.sub(r"[^\w. /-]|(?<![^/])[./]|/$", "_", text)


def _assign_metric_names(names: Collection[str]) -> dict[str, str]:
    """Return MLflow's name for each. A digest distinguishes those that would be the same."""
    sanitized = {name: _sanitize_name(name) for name in names}
    counts = Counter(sanitized.values())
    return {
        name: text
        if text == name or counts[text] == 1
        else f"{text}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        for name, text in sanitized.items()
    }
