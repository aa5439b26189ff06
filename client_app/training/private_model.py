"""DP-SGD (Abadi et al., arXiv 1607.00133) on a local model."""

import logging
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from client_app.training.clipped_gradients import ClippedGradients, Method, Sums
from client_app.training.local_model import LocalModel, TrainingJob, TrainingResult
from conf.schema import Local
from storage.privacy_ledger import RunBudget
from strategies.privacy.randomness import draw_gaussian, draw_uniform, sample_poisson
from workloads.device import is_out_of_memory
from workloads.language import TOKENS_KIND
from workloads.module import FlatModel, seed_generators
from workloads.preflight import has_only_known_modules
from workloads.source import Examples
from workloads.task import Task

log = logging.getLogger("fedcams")

# The most examples, and per-example gradient values, in one pass through the model.
_CPU_PASS_LIMITS, _GPU_PASS_LIMITS = (64, 1 << 25), (1024, 1 << 28)
# On a CPU, a larger model is as fast with fewer examples in a pass, and then needs less memory.
_LARGE_MODEL_SIZE, _LARGE_MODEL_PASS_SIZE = 1 << 22, 16
_PROBE_EXAMPLE_COUNT = 4
_PROBE_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-4}
_HALF_PRECISION_PROBE_TOLERANCE = 0.03


class PrivacyUnits:
    """A client's people. Without `person_ids`, each example is one."""

    def __init__(self, indices: Tensor, person_ids: np.ndarray | None) -> None:
        self._indices, self._sizes = indices, torch.ones_like(indices)
        if person_ids is not None:
            _, codes, sizes = np.unique(
                person_ids[indices.numpy()], return_inverse=True, return_counts=True
            )
            self._indices, self._sizes = indices[codes.argsort()], torch.from_numpy(sizes)
        self._starts = self._sizes.cumsum(0) - self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def sample_examples(self, rate: float) -> Tensor:
        """Return the index of one random example of each person in a Poisson sample."""
        people = sample_poisson(len(self), rate)
        offsets = (draw_uniform(len(people)) * self._sizes[people]).long()
        return self._indices[self._starts[people] + offsets]


@dataclass(frozen=True, kw_only=True)
class PrivateJob(TrainingJob):
    units: PrivacyUnits
    budget: RunBudget
    charged_step_count: int
    """It is below `step_count` once the budget is spent."""

    @property
    def reported_example_count(self) -> int:
        return self.budget.unit_count

    @property
    def first_step(self) -> int:
        return self.budget.step_count - self.charged_step_count

    @property
    def example_count(self) -> int:
        return self.budget.unit_count  # It only divides a loss of 0.


class PrivateModel(LocalModel):
    """Only the noisy gradient reaches the optimiser. The loss is 0, and buffers don't change."""

    def __init__(self, model: FlatModel, task: Task, local: Local, clip_norm: float) -> None:
        super().__init__(model, task, local, channels_last=has_only_known_modules(model.module))
        self._clip_norm, self._gradients = clip_norm, ClippedGradients(model, task, clip_norm)
        self._method: Method | None = None
        self._size = sum(weight.numel() for weight in self.weights)
        max_count, max_values = _CPU_PASS_LIMITS if model.device.type == "cpu" else _GPU_PASS_LIMITS
        is_large = sum(p.numel() for p in model.module.parameters()) > _LARGE_MODEL_SIZE
        if is_large and model.device.type == "cpu":
            max_count = _LARGE_MODEL_PASS_SIZE
        self._max_pass_size = max(1, min(local.batch_size, max_count, max_values // self._size))

    def train_privately(self, job: PrivateJob) -> TrainingResult:
        self.load_job(job)
        with self.bind_module():
            if self._method is None:
                self._method = self._choose_method(job)
                self._gradients.is_mixed_precision = self._local.precision == "bfloat16"
            for step_index in range(job.charged_step_count):
                self.apply_warmup(job, step_index)
                self._run_private_step(self._method, job)
        result = job.allocate_result()
        self.write_result(job, result)
        return result

    def _run_private_step(self, method: Method, job: PrivateJob) -> None:
        """An empty sample is a step too, and the divisor doesn't depend on the sample."""
        # With known dropout masks or augmentation, one example would shift those of all others.
        seed_generators(secrets.randbits(63), self._model.device)
        generator = torch.Generator().manual_seed(secrets.randbits(63))
        rate = job.budget.sampling_rate
        indices = job.units.sample_examples(rate)
        noise = draw_gaussian(self._size, job.budget.noise_multiplier * self._clip_norm)
        total = noise.to(self._model.device)
        self._add_clipped_gradients(total, method, job.examples, indices, generator)
        self._apply_gradients(self._model.split_vector(total.div_(rate * job.budget.unit_count)))

    def _add_clipped_gradients(
        self,
        total: Tensor,
        method: Method,
        examples: Examples,
        indices: Tensor,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        if not len(indices):
            return total
        max_size = 1 if method == self._gradients.clip_single_example else self._max_pass_size
        pass_count, parts = -(-len(indices) // max_size), self._model.split_vector(total)
        for batch in examples.iterate_batches(indices, -(-len(indices) // pass_count), generator):
            with self._preserve_buffers():
                sums: Sums = method(batch)
            if sums:
                torch._foreach_add_([parts[index] for index in sums], list(sums.values()))
        return total

    @contextmanager
    def _preserve_buffers(self) -> Iterator[None]:
        """A buffer would carry one example's values to the others, and to the server."""
        saved = [
            (layer, name, buffer, buffer.clone())
            for layer in self._model.module.modules()
            for name, buffer in layer._buffers.items()
            if buffer is not None
        ]
        try:
            yield
        finally:
            for layer, name, buffer, values in saved:
                layer._buffers[name] = buffer.copy_(values)

    def _choose_method(self, job: TrainingJob) -> Method:
        """Return the first applicable method that agrees with single examples on a few of them."""
        module, gradients, examples = self._model.module, self._gradients, job.examples
        # A user's model may mix a batch's examples, or depend on the padding that others cause.
        has_custom_collation = hasattr(getattr(examples, "dataset", None), "collate_fn")
        is_padded = self._task.description.preprocessing.get("kind") in (TOKENS_KIND, "text")
        is_known = has_only_known_modules(module) and type(self._task).forward is Task.forward
        methods = [gradients.sum_by_layer] * is_known + [gradients.sum_with_vmap] * (not is_padded)
        indices = job.indices[:_PROBE_EXAMPLE_COUNT]
        if has_custom_collation or len(indices) < 2:
            return gradients.clip_single_example
        tolerance = max(
            _PROBE_TOLERANCES.get(parameter.dtype, _HALF_PRECISION_PROBE_TOLERANCE)
            for parameter in module.parameters()
        )

        def compute_sum(method: Method) -> Tensor:
            total = torch.zeros(self._size, device=self._model.device)
            return self._add_clipped_gradients(total, method, examples, indices)

        module.eval()
        try:
            expected = compute_sum(gradients.clip_single_example)
            for method in methods:
                try:
                    with warnings.catch_warnings(action="error", category=UserWarning):
                        module.train()
                        compute_sum(method)
                        module.eval()
                        if (compute_sum(method) - expected).norm() < tolerance * expected.norm():
                            return method
                except Exception as error:  # torch.func rejects unsupported code in many ways.
                    if is_out_of_memory(error):
                        raise
                    log.debug("%s can't take this model: %r", method.__name__, error)
        finally:
            module.train()
        log.info("This model's per-example gradients are computed one example at a time")
        return gradients.clip_single_example
