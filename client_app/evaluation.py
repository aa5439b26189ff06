"""A client's scores on its own examples, and the model that it keeps."""

import re
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import quote

import msgspec
import safetensors.torch
from torch import Tensor

from conf.schema import ClientSettings
from storage.tensor_file import replace_atomically
from strategies.round.client import RequestRejectedError
from strategies.round.server import Weights
from strategies.round.wire import (
    BASELINE_PREFIX,
    TARGET_COUNT_KEY,
    VALIDATION_COUNT_KEY,
    VALIDATION_LOSS_KEY,
)
from workloads.client_splits import ClientSplits
from workloads.data.class_names import explain_withheld_score
from workloads.source import Examples
from workloads.task import Score
from workloads.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    workload: Workload
    splits: ClientSplits
    batch_size: int | None
    is_simulated: bool

    def _score_examples(self, examples: Examples, indices: Tensor, detailed: bool = False) -> Score:
        task, module, device = self.workload.task, self.workload.model.module, self.workload.device
        return task.evaluate_model(
            module, examples, indices, device, batch_size=self.batch_size, detailed=detailed
        )

    def score_validation(self, client: int, weights: Weights) -> dict[str, float]:
        if not len(indices := self.splits.get_train_indices(client, validation=True)):
            return {}
        self.workload.model.set_weights(*weights)
        score = self._score_examples(self.workload.data.train, indices)
        if not score.metrics:
            return {}
        return {
            VALIDATION_LOSS_KEY: score.metrics["loss"],
            VALIDATION_COUNT_KEY: score.target_count,
        }

    @cached_property
    def _may_report_validation(self) -> bool:
        data, mask = self.workload.data, self.splits.is_validation
        count = int(mask.sum()) if data.person_ids is None else len(set(data.person_ids[mask]))
        data = replace(data, test_person_count=count)
        return self.is_simulated or not explain_withheld_score(self.workload.source, data)

    def require_test_examples(self, client: int) -> None:
        if not len(self.splits.get_test_indices(client)):
            raise RequestRejectedError("empty")
        reason = explain_withheld_score(self.workload.source, self.workload.data)
        if reason and not self.is_simulated:
            raise RequestRejectedError("failed", reason)

    def score_model(
        self, client: int, weights: Weights, baseline: Weights | None, *, is_final: bool
    ) -> tuple[Score, dict[str, float]]:
        """Return the test score, and all metrics of the reply."""
        data, indices = self.workload.data, self.splits.get_test_indices(client)
        assert data.test is not None
        # The built-in data sets are for counting bytes, and a server can compute their details.
        is_detailed = is_final and not data.public
        self.workload.model.set_weights(*weights)
        score = self._score_examples(data.test, indices, is_detailed)
        if not (metrics := dict(score.metrics)):
            return score, metrics
        if score.target_count != score.example_count:
            metrics[TARGET_COUNT_KEY] = score.target_count
        if self._may_report_validation:
            metrics |= self.score_validation(client, weights)
        if baseline is not None:
            self.workload.model.set_weights(*baseline)
            local = self._score_examples(data.test, indices, is_detailed)
            metrics |= local.statistics.compute_scores(BASELINE_PREFIX) if local.statistics else {}
            metrics |= {BASELINE_PREFIX + name: value for name, value in local.metrics.items()}
        return score, metrics

    def write_model(
        self, client: int, weights: Weights, settings: ClientSettings, directory: Path
    ) -> None:
        """Write a directory that `load_model` opens; in a simulation, one for each client."""
        from conf.stored import to_site_yaml  # It imports Hydra, which a worker rarely needs.

        if self.is_simulated:
            directory /= re.sub(r"^\.|^$", "%2E", quote(self.splits.names[client], safe=""))
        directory.mkdir(parents=True, exist_ok=True)
        self.workload.model.set_weights(*weights)
        state = self.workload.model.copy_state_dict(unwrap=True)
        for name, content in (
            ("config.yaml", to_site_yaml(settings).encode()),
            ("description.json", msgspec.json.encode(self.workload.description)),
            ("model.safetensors", safetensors.torch.save(state, {"format": "pt"})),
        ):
            replace_atomically(directory / name, partial(Path.write_bytes, data=content))
        self.workload.export_model(directory)
