"""The loss, the metrics, and the alignment of a model's outputs with the targets."""

import logging
import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from workloads.class_statistics import MAX_CLASS_COUNT, ClassStatistics
from workloads.device import is_out_of_memory
from workloads.language import compute_perplexity, compute_token_loss, predicts_tokens
from workloads.module import SingleExampleError, call_model
from workloads.source import Batch, Description, Examples, Tree
from workloads.tensors import (
    count_examples,
    describe_shapes,
    join_batches,
    list_tensors,
    map_tensors,
)
from workloads.versions import is_version_1

log = logging.getLogger("fedcams")

IGNORE_INDEX = -100
"""The class number of an unlabelled target, as in `cross_entropy`."""
FULLY_LABELLED_KINDS = ("image", "table", "text")
"""The built-in sources give one valid target for each example."""

# Larger batches fall out of a CPU's cache, and smaller ones leave a GPU idle.
_EVALUATION_BATCH_SIZES = {"cpu": 100, "cuda": 500, "mps": 250}
# Metrics such as the AUC need all outputs at once, and get them up to this many values.
_MAX_METRIC_VALUE_COUNT = 1 << 24
_OUTPUT_KEYS = ("logits", "out")  # Hugging Face's, and torchvision's for segmentation.
_LOGIT_LOSSES = (
    *(nn.BCEWithLogitsLoss, nn.functional.binary_cross_entropy_with_logits),
    *(nn.CrossEntropyLoss, nn.functional.cross_entropy),
    *(nn.MultiLabelSoftMarginLoss, nn.functional.multilabel_soft_margin_loss),
)

MetricFunction = Callable[[Tree, Tree], Any]
MapBatches = Callable[[Callable[[Batch], Batch], Iterator[Batch]], Iterator[Batch]]


@dataclass(frozen=True, kw_only=True)
class Score:
    example_count: int
    target_count: int
    """The labelled target values. It is the weight that makes a mean of scores exact."""
    metrics: dict[str, float]
    """Means over the labelled targets. Only `loss` can be non-finite: an undefined metric is
    absent. Empty if `target_count` is 0."""
    class_accuracy: list[float | None] | None
    statistics: ClassStatistics | None
    """For two classes, and for more in a detailed score."""


@dataclass
class _TaskState:
    """What a task finds out from its first batches."""

    class_axis: int | None = None
    evaluation_batch_size: int | None = None
    takes_tree: dict[str, bool] = field(default_factory=dict)
    """Whether the custom loss, and each metric by name, gets all of a model's outputs."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """How a model is called, and how its outputs are compared with the targets.

    `forward` and `loss` run inside CUDA graphs, so they must not read a tensor's values on the CPU.
    Override any of `forward`, `loss` and `metrics`, and set `task._target_=my_module.MyTask`. A
    subclass that is a frozen, keyword-only dataclass gets its fields from `+task.NAME=VALUE`.

    Args:
        description: The run's `Description`. With `classes` the default loss is cross-entropy,
            and otherwise the mean squared error.

    Raises:
        ValueError: From `loss`, if the shapes of the outputs and the targets don't match.

    Example:
        class PairTask(fedcams.Task):
            def forward(self, model, inputs):
                return model(inputs["left"]) - model(inputs["right"])
    """

    description: Description
    _state: _TaskState = field(default_factory=_TaskState, init=False, repr=False, compare=False)

    def forward(self, model: nn.Module, inputs: Tree) -> Tree:
        """Return the model's main output as float32. An override may return a tuple or dict."""
        outputs = call_model(model, inputs)
        if self._state.takes_tree.get("loss", self._has_custom_loss()):
            return map_tensors(lambda x: x.float() if x.is_floating_point() else x, outputs)
        return get_main_output(outputs).float()

    def loss(self, outputs: Tree, targets: Tree) -> Tensor:
        """Return the mean over a batch's labelled targets, or 0 if it has none."""
        if not isinstance(targets, Tensor):
            raise ValueError(
                f"the targets are {describe_shapes(targets)}, and the default loss takes one "
                "tensor: set task=custom task.loss=FUNCTION"
            )
        outputs = get_main_output(outputs)
        if predicts_tokens(self.description):
            return compute_token_loss(outputs, targets)
        if self.description.classes is None:
            if not can_reshape_targets(outputs, targets):
                raise ValueError(self._describe_mismatch(outputs, targets))
            return nn.functional.mse_loss(outputs, targets.reshape_as(outputs))
        logits, targets = self._align_classes(outputs, targets)
        if not self._has_ignored_targets:
            return nn.functional.cross_entropy(logits, targets)
        is_labelled = self._get_label_mask(targets)
        targets = targets.where(is_labelled, IGNORE_INDEX)
        total = nn.functional.cross_entropy(logits, targets, reduction="sum")
        return total / is_labelled.sum().clamp(min=1)

    def metrics(self, outputs: Tree, targets: Tree) -> dict[str, float]:
        """Return test metrics by name, from CPU tensors. Regression uses the label's units."""
        return {}

    def logits(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return `outputs` with the classes on axis 1, and two logits in place of a single one.

        Raises:
            ValueError: No axis can hold the classes, or two can.
        """
        outputs = self._add_class_axis(outputs, targets)
        axes = self._find_class_axes(outputs, targets)
        if not axes:
            raise ValueError(self._describe_mismatch(outputs, targets))
        if len(axes) > 1:
            raise ValueError(
                f"the model's outputs have shape {tuple(outputs.shape)}, so the classes could be "
                "on axis 1 or on the last axis: give the model the attribute class_axis = 1 or "
                "class_axis = -1"
            )
        logits = outputs if axes[0] == 1 else outputs.movedim(-1, 1)
        if logits.shape[1] == 1 and self._class_count == 2:
            return torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits

    @torch.no_grad()
    def resolve_class_axis(self, model: nn.Module, inputs: Tree, targets: Tree = None) -> None:
        """Fix the class axis from one batch, for all later ones. `model` is in evaluation mode.

        A sequence can be as long as there are classes, and then shapes alone don't determine it.
        """
        if self.description.classes is None or self._state.class_axis is not None:
            return
        if (axis := getattr(model, "class_axis", None)) in CLASS_AXES:
            self._state.class_axis = axis
            return
        outputs = _find_main_output(self.forward(model, inputs))
        if outputs is None or outputs.dim() <= 2:
            self._state.class_axis = 1
            return
        axes = self._find_class_axes(outputs, targets)
        if len(axes) == 1:
            self._state.class_axis = axes[0]
        elif axes and is_version_1(self.description, kind="tensors"):
            self._state.class_axis = 1
        elif axes:
            axis = probe_class_axis(lambda x: get_main_output(self.forward(model, x)), inputs)
            exact_axes = [a for a in axes if outputs.shape[a] == self.description.outputs]
            self._state.class_axis = axis or (exact_axes[0] if len(exact_axes) == 1 else None)

    @cached_property
    def _class_count(self) -> int:
        """The number of values that one target can have."""
        return 2 if is_multi_label(self.description) else self.description.outputs

    def _add_class_axis(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        """Outputs in the shape of two-class targets are one logit for each target."""
        has_target_shape = targets is not None and outputs.shape == targets.shape
        if outputs.dim() == 1 or (has_target_shape and self._class_count == 2):
            return outputs[:, None]
        return outputs

    def _find_class_axes(self, outputs: Tensor, targets: Tensor | None) -> list[int]:
        axes = find_class_axes(outputs, targets, self._class_count)
        if len(axes) > 1 and self._state.class_axis is not None:
            return [self._state.class_axis]
        return axes

    def _align_classes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits (N, classes, ...) and targets (N, ...)."""
        logits = self.logits(outputs, targets)
        return logits, targets.reshape(logits.shape[:1] + logits.shape[2:])

    @cached_property
    def _is_regression(self) -> bool:
        return self.description.classes is None and not predicts_tokens(self.description)

    @cached_property
    def _has_ignored_targets(self) -> bool:
        kind = self.description.preprocessing.get("kind")
        return not self._is_regression and kind not in FULLY_LABELLED_KINDS

    def compute_loss_weight(self, targets: Tree) -> Tensor | int:
        """Return the number of values that `loss` averages over, without a read from the device."""
        if self._has_ignored_targets:
            return self._get_label_mask(targets).sum()
        return targets.numel() if isinstance(targets, Tensor) else count_examples(targets)

    def _get_label_mask(self, targets: Tensor) -> Tensor:
        is_labelled = targets != IGNORE_INDEX
        if (ignore_index := get_ignore_index(self.description)) != IGNORE_INDEX:
            is_labelled &= targets != ignore_index
        return is_labelled

    def _describe_mismatch(self, outputs: Tensor, targets: Tensor | None) -> str:
        count = self.description.outputs
        unit = "value(s) for each example"
        if self.description.classes is not None and not is_multi_label(self.description):
            unit = "logits for each target, on axis 1 or on the last axis"
        target_shape = "" if targets is None else f" for targets of shape {tuple(targets.shape)}"
        return (
            f"the model gives outputs of shape {tuple(outputs.shape)}{target_shape}, and the data "
            f"needs {count} {unit}. Its constructor can take that number as `out_features`"
        )

    @torch.no_grad()
    def evaluate_model(
        self,
        model: nn.Module,
        examples: Examples,
        indices: Tensor,
        device: torch.device,
        map_batches: MapBatches = map,
        *,
        batch_size: int | None = None,
        detailed: bool = False,
    ) -> Score:
        """Evaluate `model` on the `examples` at `indices`. `map_batches` may be parallel.

        The batch size is halved until the batches fit in memory.
        """
        default_size = _EVALUATION_BATCH_SIZES.get(device.type, _EVALUATION_BATCH_SIZES["cuda"])
        batch_size = self._state.evaluation_batch_size or batch_size or default_size
        predict = partial(self._predict, model.eval())
        while True:
            try:
                batches = map_batches(predict, examples.iterate_batches(indices, batch_size))
                return self._compute_score(batches, len(indices), detailed)
            except (MemoryError, RuntimeError, SingleExampleError) as error:
                if isinstance(error, SingleExampleError) and batch_size > 2:
                    batch_size -= 1
                elif is_out_of_memory(error) and batch_size > 1:
                    batch_size = self._state.evaluation_batch_size = batch_size // 2
                else:
                    raise

    def _compute_score(
        self, predictions: Iterator[Batch], example_count: int, detailed: bool
    ) -> Score:
        description = self.description

        def to_label_units(values: Tensor) -> Tensor:
            return description.to_label_units(values.cpu())

        parts: dict[str, list[tuple[float, int]]] = defaultdict(list)
        class_counts, correct_counts = torch.zeros(2, self._class_count, dtype=torch.int64)
        target_count, statistics = 0, None
        has_statistics = 2 <= self._class_count <= (MAX_CLASS_COUNT if detailed else 2)
        padding = get_ignore_index(description) if self._has_ignored_targets else None
        max_value_count = 0 if predicts_tokens(description) else _MAX_METRIC_VALUE_COUNT
        for outputs, targets in join_batches(predictions, padding, max_value_count):
            if not (weight := int(self.compute_loss_weight(targets))):
                continue
            target_count += weight
            values = {"loss": float(self.loss(outputs, targets))}
            if self._is_regression:
                outputs, targets = (map_tensors(to_label_units, t) for t in (outputs, targets))
            main = _find_main_output(outputs) if isinstance(targets, Tensor) else None
            if main is not None and self._is_regression:
                if self._predicts_target_values() and can_reshape_targets(main, targets):
                    values["mae"] = float((main - targets.reshape_as(main)).abs().mean())
            elif main is not None and description.classes and self._has_class_logits(main, targets):
                expected, predicted = self._classify(main, targets)
                correct = expected[predicted == expected]
                if has_statistics and not is_multi_label(description):
                    part = self._count_statistics(main, targets)
                    statistics = part + statistics if statistics else part
                class_counts += expected.bincount(minlength=self._class_count)
                correct_counts += correct.bincount(minlength=self._class_count)
                values["accuracy"] = len(correct) / weight
            if type(self).metrics is not Task.metrics:  # A copy of all logits is expensive.
                values |= self.metrics(*(map_tensors(Tensor.cpu, t) for t in (outputs, targets)))
            for name, value in values.items():
                if name == "loss" or math.isfinite(value):
                    parts[name].append((float(value), weight))
        for name in parts.keys() - {"loss", "accuracy", "mae"}:
            if len(parts[name]) > 1:
                _warn_of_averaged_metric(name)
        metrics = {name: _compute_weighted_mean(pairs) for name, pairs in parts.items()}
        has_token_loss = predicts_tokens(description) and not self._has_custom_loss()
        if has_token_loss and math.isfinite(metrics.get("loss", math.nan)):
            metrics["perplexity"] = compute_perplexity(metrics["loss"])
        class_accuracy = None
        if class_counts.any() and not is_multi_label(description):
            counts = zip(correct_counts.tolist(), class_counts.tolist(), strict=True)
            class_accuracy = [correct / total if total else None for correct, total in counts]
        return Score(
            example_count=example_count,
            target_count=target_count,
            metrics=metrics,
            class_accuracy=class_accuracy,
            statistics=statistics,
        )

    def _has_custom_loss(self) -> bool:
        return False

    def _predicts_target_values(self) -> bool:
        """Whether the difference of an output and a float target is an error."""
        return True

    def _has_class_logits(self, outputs: Tensor, targets: Tensor) -> bool:
        """A custom loss may take outputs of any shape, and those have no accuracy."""
        outputs = self._add_class_axis(outputs, targets)
        return outputs.dim() > 1 and bool(self._find_class_axes(outputs, targets))

    def _classify(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the expected and the predicted class of each labelled target, on the CPU."""
        logits, targets = self._align_classes(outputs, targets)
        class_count = self._class_count
        if logits.shape[1] > class_count:
            _warn_of_extra_outputs(logits.shape[1], class_count)
        expected, predicted = targets.cpu(), logits[:, :class_count].argmax(dim=1).cpu()
        is_labelled = self._get_label_mask(expected)
        return expected[is_labelled], predicted[is_labelled]

    def _count_statistics(self, outputs: Tensor, targets: Tensor) -> ClassStatistics:
        logits, targets = self._align_classes(outputs.cpu(), targets.cpu())
        is_labelled = self._get_label_mask(targets)
        rows = logits[:, : self._class_count].movedim(1, -1)[is_labelled]
        return ClassStatistics.from_logits(rows, targets[is_labelled])

    @torch.no_grad()  # Each thread has its own setting.
    def _predict(self, model: nn.Module, batch: Batch) -> Batch:
        outputs = self.forward(model, batch[0])
        if self._has_custom_loss() and not isinstance(outputs, Tensor):
            if "loss" not in self._state.takes_tree:
                self.loss(outputs, batch[1])
            if not self._state.takes_tree["loss"]:
                outputs = get_main_output(outputs)
        return outputs, batch[1]


def is_multi_label(description: Description) -> bool:
    """Whether each example has a 0 or 1 for each of the classes."""
    return bool(description.preprocessing.get("multi_label"))


def get_ignore_index(description: Description) -> int:
    """Return the run's `data.ignore_index`. `IGNORE_INDEX` is ignored in any case."""
    ignore_index: int = description.preprocessing.get("ignore_index", IGNORE_INDEX)
    return ignore_index


@cache
def _warn_of_averaged_metric(name: str) -> None:
    log.warning(
        "test_%s is a mean over parts of the test set, whose outputs differ in shape or hold more "
        "than %d values",
        *(name, _MAX_METRIC_VALUE_COUNT),
    )


@cache
def _warn_of_extra_outputs(output_count: int, class_count: int) -> None:
    log.warning(
        "The model has %d outputs for %d classes. Accuracy and predictions take the first %d as "
        "the classes' logits",
        *(output_count, class_count, class_count),
    )


def _compute_weighted_mean(parts: list[tuple[float, int]]) -> float:
    total_weight = sum(weight for _, weight in parts)
    return sum(value * (weight / total_weight) for value, weight in parts)


@dataclass(frozen=True, kw_only=True)
class CustomTask(Task):
    """task=custom. The functions get the outputs in the model's layout, as float32."""

    custom_loss: MetricFunction | None
    custom_metrics: Mapping[str, MetricFunction] = field(hash=False)

    def loss(self, outputs: Tree, targets: Tree) -> Tensor:
        if self.custom_loss is None:
            return super().loss(outputs, targets)
        if isinstance(self.custom_loss, nn.Module):
            self.custom_loss.to(list_tensors(targets)[0].device)
        has_label = self._get_label_mask(targets).any() if self._has_ignored_targets else None
        if has_label is not None:
            # A mean over no target is NaN. Both selections keep that out of loss and gradient.
            outputs = map_tensors(lambda x: x.where(has_label, x.detach()), outputs)
        loss = self._call_function("loss", self.custom_loss, outputs, targets)
        if not isinstance(loss, Tensor) or loss.dim():
            raise ValueError("task.loss must return the batch's mean, as a tensor of shape ()")
        return loss if has_label is None else loss.where(has_label, 0)

    def _has_custom_loss(self) -> bool:
        return self.custom_loss is not None

    def _predicts_target_values(self) -> bool:
        return self.custom_loss not in _LOGIT_LOSSES and type(self.custom_loss) not in _LOGIT_LOSSES

    def _call_function(
        self, name: str, function: MetricFunction, outputs: Tree, targets: Tree
    ) -> Any:
        """Pass all outputs or, if the first such call fails, only the main one.

        The other order would be unsafe: `a, b = outputs` also unpacks a tensor of two examples.
        """
        takes_tree = self._state.takes_tree
        if isinstance(outputs, Tensor) or not takes_tree.get(name, True):
            outputs = get_main_output(outputs)
            return function(outputs, _match_outputs(outputs, targets))
        if name in takes_tree:
            return function(outputs, targets)
        try:
            value = function(outputs, targets)
        except Exception as tree_error:
            if (main := _find_main_output(outputs)) is None or is_out_of_memory(tree_error):
                raise
            try:
                value = function(main, _match_outputs(main, targets))
            except Exception as error:
                raise ValueError(
                    f"{name} fails on the outputs {describe_shapes(outputs)} ({tree_error!r}), "
                    f"and on the main output alone ({error!r})"
                ) from error
            takes_tree[name] = False
        else:
            takes_tree[name] = True
        return value

    def metrics(self, outputs: Tree, targets: Tree) -> dict[str, float]:
        values = {}
        for name, metric in self.custom_metrics.items():
            value = self._call_function(name, metric, outputs, targets)
            try:
                values[name] = float(value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"the metric {name} must return one number: {error}") from error
        return values


def own_task(description: Description, loss: Any = None, metrics: tuple[str, ...] = ()) -> Task:
    """`loss` and `metrics` name functions of (outputs, targets), or classes that make one."""

    def import_function(key: str, name: Any) -> MetricFunction:
        try:
            target = pkgutil.resolve_name(name) if isinstance(name, str) else name
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{key}={name} can't be imported: {error}") from error
        function: MetricFunction = target() if isinstance(target, type) else target
        if not callable(function):
            raise ValueError(f"{key}={name} is not a function")
        return function

    functions = {name.rpartition(".")[2]: import_function("metrics", name) for name in metrics}
    if "loss" in functions or len(functions) < len(metrics):
        raise ValueError(f"metrics={list(metrics)} need different names, and none may be `loss`")
    custom_loss = None if loss is None else import_function("loss", loss)
    return CustomTask(description=description, custom_loss=custom_loss, custom_metrics=functions)


def _match_outputs(outputs: Tensor, targets: Tree) -> Tree:
    """Targets (N,) against outputs (N, 1) would broadcast to (N, N) without an error."""
    if isinstance(targets, Tensor) and can_reshape_targets(outputs, targets):
        return targets.reshape_as(outputs).to(outputs.dtype)
    return targets


def _find_main_output(outputs: Tree) -> Tensor | None:
    if isinstance(outputs, Mapping):
        keys = [key for key in _OUTPUT_KEYS if key in outputs]
        outputs = outputs[(keys or list(outputs))[0]] if keys or len(outputs) == 1 else None
    elif isinstance(outputs, tuple | list) and outputs:
        outputs = outputs[0]
    return outputs if isinstance(outputs, Tensor) else None


def get_main_output(outputs: Tree) -> Tensor:
    """Return the output that the default loss, accuracy and predictions use."""
    if (main := _find_main_output(outputs)) is None:
        raise ValueError(
            f"the model returns {describe_shapes(outputs)}, which has no main output: return a "
            "tensor, a tuple that starts with one, or a dictionary with the key `logits` or `out`"
        )
    return main


CLASS_AXES = (1, -1)
"""Convolutions put the classes after the batch axis, and linear layers put them last."""


def drop_unit_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def can_reshape_targets(outputs: Tensor, targets: Tensor) -> bool:
    """Whether `targets.reshape_as(outputs)` pairs each target with its own output.

    It does if the shapes differ only in axes of size 1, or if one tensor is the other flattened.
    A transposed tensor has the same number of values in another order.
    """
    if outputs.numel() != targets.numel():
        return False
    shorter, longer = sorted((drop_unit_axes(t.shape) for t in (outputs, targets)), key=len)
    return _get_boundaries(shorter) <= _get_boundaries(longer)


def _get_boundaries(shape: Sequence[int]) -> set[int]:
    """Flattening adjacent axes removes cumulative products of the sizes, and adds none."""
    return set(accumulate(shape, mul))


def find_class_axes(outputs: Tensor, targets: Tensor | None, class_count: int) -> list[int]:
    """Return the `CLASS_AXES` that the shapes allow, for outputs with at least two axes."""

    def is_possible(axis: int) -> bool:
        shape = list(outputs.shape)
        size = shape.pop(axis)
        if size < class_count and (size, class_count) != (1, 2):
            return False
        if targets is None:
            return True
        if len(shape) == 1:
            return shape[0] == targets.numel()
        return drop_unit_axes(shape) == drop_unit_axes(targets.shape)

    is_one_axis = outputs.dim() == 2 or outputs.shape[1:].numel() == 1
    return list(filter(is_possible, CLASS_AXES[:1] if is_one_axis else CLASS_AXES))


def probe_class_axis(forward: Callable[[Tree], Tensor], inputs: Tree) -> int | None:
    """Return the one of `CLASS_AXES` that keeps its size when the inputs are cropped, or None.

    An output axis that shrinks with the input counts positions, so it holds no classes.
    """
    shape = forward(inputs).shape
    input_axes = {
        (axis, size)
        for tensor in list_tensors(inputs)
        for axis, size in enumerate(tensor.shape)
        if axis and size > 1
    }
    constant_axes = set(CLASS_AXES)
    for axis, size in sorted(input_axes):
        try:
            cropped_shape = forward(map_tensors(partial(_crop_half, axis, size), inputs)).shape
        except Exception:  # A model may reject a size in any way, as for a feature axis.
            continue
        if len(cropped_shape) == len(shape):
            constant_axes -= {index for index in CLASS_AXES if cropped_shape[index] != shape[index]}
    return constant_axes.pop() if len(constant_axes) == 1 else None


def _crop_half(axis: int, size: int, tensor: Tensor) -> Tensor:
    if tensor.dim() <= axis or tensor.shape[axis] != size:
        return tensor
    return tensor.narrow(axis, 0, size // 2).contiguous()
