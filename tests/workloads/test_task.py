import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from tests.workloads.custom_cases import compute_masked_mean
from workloads import task as task_module
from workloads.source import Description
from workloads.task import Task, own_task
from workloads.tensors import TensorExamples

THREE_CLASSES = Description(input_shape=(3,), outputs=3, classes=("a", "b", "c"))


class IdentityModel(torch.nn.Linear):
    def forward(self, x):
        return x


def evaluate(task, inputs, targets):
    examples = TensorExamples(inputs, targets)
    return task.evaluate_model(
        IdentityModel(1, 1), examples, torch.arange(len(targets)), torch.device("cpu")
    )


@pytest.mark.parametrize("max_value_count", [1 << 24, 1])
def test_scores_are_the_same_in_one_part_and_in_many(monkeypatch, max_value_count):
    monkeypatch.setattr(task_module, "_MAX_METRIC_VALUE_COUNT", max_value_count)
    logits = torch.tensor([0.5, 0.25, 0.25]).log().expand(250, 3)
    result = evaluate(Task(description=THREE_CLASSES), logits, torch.tensor([0] * 200 + [1] * 50))
    assert result.metrics == pytest.approx({"loss": 1.2 * math.log(2), "accuracy": 0.8})
    assert result.class_accuracy == [1, 0, None]


def test_large_outputs_reach_a_metric_in_parts(monkeypatch):
    monkeypatch.setattr(task_module, "_MAX_METRIC_VALUE_COUNT", 600)
    task = own_task(THREE_CLASSES, metrics=("tests.workloads.custom_code.count_examples",))
    assert (
        evaluate(task, torch.zeros(800, 3), torch.zeros(800).long()).metrics["count_examples"]
        == 200
    )


def test_a_class_for_each_pixel_is_scored_without_the_ignored_ones():
    logits = torch.eye(3, 4)[None]
    targets = torch.tensor([[0, 2, -100, -100]])
    assert evaluate(Task(description=THREE_CLASSES), logits, targets).metrics["accuracy"] == 0.5


def test_the_error_of_a_regression_is_in_the_labels_units():
    scaled = {"target": {"mean": 100, "scale": 10}}
    task = Task(
        description=Description(input_shape=(1,), outputs=1, classes=None, preprocessing=scaled)
    )
    assert evaluate(task, torch.tensor([[1.0], [0.0]]), torch.tensor([-1.0, 0.0])).metrics == {
        "loss": 2,
        "mae": 10,
    }


def test_too_few_outputs_are_explained():
    with pytest.raises(ValueError, match=r"shape \(4, 2\) .* and the data needs 3 logits"):
        Task(description=THREE_CLASSES).loss(torch.zeros(4, 2), torch.zeros(4).long())


LAYOUTS = {
    "classes_first": lambda logits: logits.movedim(-1, 1),
    "classes_last": lambda logits: logits,
    "flat": lambda logits: logits.flatten(0, -2),
}


@given(
    layout=st.sampled_from(sorted(LAYOUTS)),
    shape=st.lists(st.integers(1, 4), min_size=2, max_size=3),
    has_channel_axis=st.booleans(),
    seed=st.integers(0, 99),
)
def test_every_layout_has_the_loss_and_accuracy_of_flat_cross_entropy(
    layout, shape, has_channel_axis, seed
):
    generator = torch.Generator().manual_seed(seed)
    model = torch.nn.Embedding.from_pretrained(torch.randn(9, 3, generator=generator))
    model.register_forward_hook(lambda module, inputs, logits: LAYOUTS[layout](logits))
    tokens = torch.randint(9, shape, generator=generator)
    targets = torch.randint(3, shape, generator=generator).masked_fill(tokens == 0, -100)
    targets.view(-1)[0] = 1
    flat_logits, flat_targets = model.weight[tokens.flatten()], targets.flatten()
    expected = {
        "loss": float(cross_entropy(flat_logits, flat_targets)),
        "accuracy": float((flat_logits.argmax(1) == flat_targets).sum() / (targets >= 0).sum()),
    }
    examples = TensorExamples(tokens, targets[:, None] if has_channel_axis else targets)
    task = Task(description=THREE_CLASSES)
    task.resolve_class_axis(model, examples.inputs, examples.targets)
    actual = task.evaluate_model(model, examples, torch.arange(len(tokens)), torch.device("cpu"))
    assert actual.metrics == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("loss", [None, "torch.nn.CrossEntropyLoss", compute_masked_mean])
def test_a_batch_without_labels_has_zero_loss_and_zero_gradient(loss):
    outputs = torch.randn(2, 3, 4, requires_grad=True)
    value = own_task(THREE_CLASSES, loss).loss(outputs, torch.full((2, 4), -100))
    value.backward()
    assert value == 0
    assert not outputs.grad.any()


@pytest.mark.parametrize("loss", [None, compute_masked_mean])
def test_the_loss_reads_no_tensor_value(loss):
    """A tensor on the meta device has no values, as if a CUDA graph were being captured."""
    description = replace(THREE_CLASSES, preprocessing={"ignore_index": 255})
    outputs = torch.empty(2, 3, 4, device="meta", requires_grad=True)
    targets = torch.empty(2, 4, dtype=torch.int64, device="meta")
    own_task(description, loss).loss(outputs, targets).backward()
    assert outputs.grad.shape == (2, 3, 4)


def test_parts_are_weighted_by_their_labelled_targets(monkeypatch):
    monkeypatch.setattr(task_module, "_MAX_METRIC_VALUE_COUNT", 1)
    logits = torch.randn(300, 3, 4, generator=torch.Generator().manual_seed(0))
    targets = torch.zeros(300, 4).long()
    targets[:100], targets[100:200, 1:] = -100, -100
    result = evaluate(Task(description=THREE_CLASSES), logits, targets)
    assert (result.example_count, result.target_count) == (300, 500)
    assert result.metrics["loss"] == pytest.approx(float(cross_entropy(logits, targets)))
    assert evaluate(Task(description=THREE_CLASSES), logits[:100], targets[:100]).metrics == {}


def compute_mean_logits(outputs, targets):
    return outputs.mean(0)


def test_a_metric_that_returns_a_vector_is_named():
    task = own_task(THREE_CLASSES, metrics=(f"{__name__}.compute_mean_logits",))
    with pytest.raises(ValueError, match="metric compute_mean_logits must return one number"):
        evaluate(task, torch.eye(3), torch.arange(3))


def test_an_undefined_metric_is_absent_or_averaged_over_the_other_parts(monkeypatch):
    monkeypatch.setattr(task_module, "_MAX_METRIC_VALUE_COUNT", 1)
    task = own_task(THREE_CLASSES, metrics=("tests.workloads.custom_cases.compute_recall",))
    logits, targets = torch.eye(3)[[0, 1] * 100], torch.tensor([0] * 100 + [1] * 100)
    assert evaluate(task, logits, targets).metrics["compute_recall"] == 0.5
    assert evaluate(task, logits[:100], targets[:100]).metrics.keys() == {"loss", "accuracy"}


def test_an_unknown_device_type_evaluates_in_batches_of_cudas_size():
    batch_sizes = []
    model = IdentityModel(1, 1)
    model.register_forward_hook(lambda module, inputs, outputs: batch_sizes.append(len(outputs)))
    examples = TensorExamples(torch.zeros(600, 3), torch.zeros(600).long())
    Task(description=THREE_CLASSES).evaluate_model(
        model, examples, torch.arange(600), torch.device("xpu")
    )
    assert batch_sizes == [500, 100]


def test_regression_targets_are_flattened_but_never_transposed():
    task = Task(description=Description(input_shape=(1,), outputs=6, classes=None))
    targets = torch.arange(24.0).view(4, 2, 3)
    assert task.loss(targets.flatten(1), targets) == task.loss(targets[:, None], targets) == 0
    with pytest.raises(ValueError, match=r"shape \(4, 3, 2\) for targets of shape \(4, 2, 3\)"):
        task.loss(targets.mT.contiguous(), targets)
    with pytest.raises(ValueError, match=r"shape \(6, 4\) for targets of shape \(4, 6\)"):
        task.loss(targets.flatten(1).T.contiguous(), targets.flatten(1))


def test_logits_have_no_absolute_error_against_float_labels():
    description = Description(input_shape=(1,), outputs=1, classes=None)
    task = own_task(description, "torch.nn.BCEWithLogitsLoss")
    actual = evaluate(task, torch.zeros(2, 1), torch.tensor([0.0, 1.0])).metrics
    assert actual == pytest.approx({"loss": math.log(2)})


@pytest.mark.parametrize("layout", ["classes_first", "classes_last"])
def test_a_metric_sees_padded_batches_of_different_lengths_at_once(layout):
    class PaddedBatches:
        def iterate_batches(self, indices, batch_size):
            for targets in (torch.tensor([[1, 1], [0, -100]]), torch.tensor([[0, 2, 2, 1]])):
                yield LAYOUTS[layout](torch.eye(3)[targets.clamp(min=1)]), targets

    task = own_task(THREE_CLASSES, metrics=("tests.workloads.custom_code.count_examples",))
    actual = task.evaluate_model(
        IdentityModel(1, 1), PaddedBatches(), torch.arange(3), torch.device("cpu")
    )
    assert (actual.metrics["count_examples"], actual.metrics["accuracy"]) == (3, 5 / 7)
