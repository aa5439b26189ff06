"""A trial of a model on its data, before its first training step."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn

from workloads.device import is_out_of_memory
from workloads.module import FlatModel, get_forward_signature
from workloads.source import Batch, Data, DataError, Examples, Tree
from workloads.task import FULLY_LABELLED_KINDS, Task
from workloads.tensors import TensorExamples, count_examples, describe_shapes, find_non_finite_rows

log = logging.getLogger("fedcams")

# Batch normalisation without running statistics needs two examples.
_TRIAL_BATCH_SIZE = 2
_MAX_NON_FINITE_ITEMS_TRIED = 16
# With a built-in source, their modules need no trial.
_KNOWN_PACKAGES = ("torch.nn.modules.", "workloads.", "transformers.", "peft.")


def has_only_known_modules(model: nn.Module) -> bool:
    return all(type(m).__module__.startswith(_KNOWN_PACKAGES) for m in model.modules())


@torch.no_grad()
def check_model_on_data(flat_model: FlatModel, task: Task, data: Data) -> None:
    """Resolve the task's class axis, and refuse what would train or score wrongly.

    The model's state is left as it was.

    Raises:
        DataError: `forward` takes an input that has no tensor form, or an item's NaN or infinity
            reaches the loss.
        ValueError: The model or the loss fails, or a buffer changes its shape.
    """
    model = flat_model.module
    kind = task.description.preprocessing.get("kind")
    if has_only_known_modules(model) and kind in FULLY_LABELLED_KINDS:
        return
    splits = {
        name: examples
        for name, examples in (("training", data.train), ("test", data.test))
        if examples is not None and len(examples)
    }
    if not splits:
        return
    first_split = next(iter(splits.values()))
    try:
        inputs, targets = _read_batch(first_split, _TRIAL_BATCH_SIZE)
    except DataError:  # Items of different shapes can still train with local.batch_size=1.
        inputs, targets = _read_batch(first_split, 1)
    if type(task).forward is Task.forward:
        _check_input_keys(model, inputs, getattr(first_split, "omitted_keys", ()))
    # Quantisation observers and `nn.Embedding(max_norm=...)` write in evaluation mode too.
    state = flat_model.copy_state_dict()
    with explain_failure(
        f"inputs {describe_shapes(inputs)} and targets {describe_shapes(targets)}"
    ):
        task.resolve_class_axis(model.eval(), inputs, targets)
        task.loss(task.forward(model, inputs), targets)
    for name, examples in splits.items():
        _check_non_finite_items(model, task, name, examples, count_examples(targets) > 1)
    flat_model.get_live_buffers()  # It checks their shapes.
    flat_model.load_state_dict(state)


@contextmanager
def explain_failure(arguments: str) -> Iterator[None]:
    """Turn an error of the model or the loss into one line, with the user's line of code."""
    try:
        yield
    except Exception as error:
        frames = [
            (frame.f_globals.get("__name__", ""), line)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        if is_out_of_memory(error) or (
            isinstance(error, ValueError) and frames[-1][0].startswith("workloads.")
        ):
            raise
        locations = [
            f" in {module}, line {line}"
            for module, line in frames
            if module.partition(".")[0] not in ("torch", "workloads", "contextlib")
        ]
        reason = " ".join(str(error).split())[:300]
        raise ValueError(
            f"the model fails on {arguments}: {type(error).__name__}{''.join(locations[-1:])}: "
            f"{reason}"
        ) from error


def _read_batch(examples: Examples, batch_size: int) -> Batch:
    return next(
        iter(examples.iterate_batches(torch.arange(min(batch_size, len(examples))), batch_size))
    )


def _check_input_keys(model: nn.Module, inputs: Tree, omitted_keys: tuple[str, ...]) -> None:
    if not isinstance(inputs, Mapping):
        return
    signature = get_forward_signature(model)
    for key in omitted_keys:
        if key in signature.parameter_names:
            raise DataError(
                f"the model's forward takes {key!r}, and that entry of an item holds text or "
                "another object: encode it as a tensor, or as a list or dictionary of tensors"
            )
    if keys := (*omitted_keys, *signature.find_unused_keys(inputs)):
        _warn_of_unused_keys(keys)


@cache
def _warn_of_unused_keys(keys: tuple[str, ...]) -> None:
    log.warning(
        "The model does not get these entries of an item, which hold no numbers or match no "
        "parameter of forward: %s",
        ", ".join(keys),
    )


def _check_non_finite_items(
    model: nn.Module, task: Task, split_name: str, examples: Examples, can_stack: bool
) -> None:
    """A model may impute NaN, and a loss may mask it, so only a non-finite loss is an error."""
    items: Mapping[int, int] = getattr(examples, "non_finite_items", {})
    if isinstance(examples, TensorExamples) and examples.prepare is None:
        items = {row: row for row in find_non_finite_rows([examples.inputs, examples.targets])}
    if not items:
        return
    tried = list(items)[:_MAX_NON_FINITE_ITEMS_TRIED]
    # With further items in the batch, a masking loss has targets to average.
    indices = torch.tensor([*tried, *range(min(_TRIAL_BATCH_SIZE, len(examples)))])
    for inputs, targets in examples.iterate_batches(indices, len(indices) if can_stack else 1):
        if not task.loss(task.forward(model, inputs), targets).isfinite():
            others = f", as {len(items) - 1:,} more do," * (len(items) > 1)
            raise DataError(
                f"{split_name} item {items[tried[0]]} holds NaN or infinity{others} and the loss "
                "is not finite: replace those values, or leave the item out"
            )
