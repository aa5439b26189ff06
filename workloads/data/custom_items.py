"""The items of a user's `torch.utils.data.Dataset`: collation, label statistics and batches."""

import logging
import random
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from workloads.data.agreement import normalize_name
from workloads.device import move_input
from workloads.source import Batch, DataError, Tree
from workloads.tensors import (
    convert_to_tensors,
    describe_shapes,
    find_non_finite_rows,
    is_finite,
    list_tensors,
    map_tensors,
)

log = logging.getLogger("fedcams")

_TARGET_KEYS = ("label", "labels", "target", "targets", "y")
_MAX_CACHED_BYTES = 1 << 30
_generator_lock = threading.RLock()


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """A Dataset draws from the global generators, so they are seeded and afterwards restored."""
    with _generator_lock:
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])


class CollatedBatch(NamedTuple):
    inputs: Tree
    targets: Tree
    omitted_keys: tuple[str, ...]
    """The entries without a tensor form, such as names and paths."""

    def list_tensors(self) -> list[Tensor]:
        return list_tensors((self.inputs, self.targets))

    @property
    def has_class_targets(self) -> bool:
        """Otherwise they are floats, or a tree that only a custom loss can interpret."""
        return isinstance(self.targets, Tensor) and not self.targets.is_floating_point()


def collate(dataset: Any, items: Sequence[Any]) -> CollatedBatch:
    name = type(dataset).__name__
    try:
        batch = getattr(dataset, "collate_fn", default_collate)(list(items))
    except (TypeError, RuntimeError) as error:
        raise DataError(
            f"{name}'s items can't be stacked ({error}). Return tensors of one shape, or give the "
            "Dataset a collate_fn(items) method"
        ) from error
    return _convert_batch(dataset, batch, len(items))


def _convert_batch(dataset: Any, batch: Any, item_count: int) -> CollatedBatch:
    name = type(dataset).__name__
    if isinstance(batch, Mapping) and (key := next((k for k in _TARGET_KEYS if k in batch), None)):
        batch = {other: value for other, value in batch.items() if other != key}, batch[key]
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise DataError(
            f"{name}'s items collate to {describe_shapes(batch)}. An item is (input, ..., target) "
            "or a dictionary with the key `label`; without labels, give (input, input)"
        )
    *arguments, targets = batch
    inputs, omitted_keys = arguments[0] if len(arguments) == 1 else tuple(arguments), list[str]()
    if isinstance(inputs, list) and not hasattr(dataset, "collate_fn"):
        inputs = tuple(inputs)  # `default_collate` turns tuples into lists.
    if isinstance(inputs, Mapping):
        inputs, omitted_keys = convert_to_tensors(inputs)
    else:
        inputs = _convert_tree(name, "inputs", inputs)
    return CollatedBatch(inputs, _convert_targets(name, targets, item_count), tuple(omitted_keys))


def _convert_tree(name: str, role: str, tree: Tree) -> Tree:
    if isinstance(tree, Tensor):
        return tree
    converted, omitted_keys = convert_to_tensors({role: tree})
    if omitted_keys or role not in converted:
        raise DataError(
            f"{name}'s {role} collate to {describe_shapes(tree)}, which are not all numbers. An "
            "item is (input, ..., target); put text such as a file name in a dictionary item"
        )
    return converted[role]


def _convert_targets(name: str, targets: Tree, item_count: int) -> Tree:
    if isinstance(targets, list | tuple) and any(isinstance(t, Mapping) for t in targets):
        raise DataError(
            f"{name}'s targets are a list of dictionaries. Detection models, which take their "
            "targets as an argument, are not supported"
        )
    targets = _convert_tree(name, "targets", targets)
    if not isinstance(targets, Tensor) and any(
        tensor.shape[:1] != (item_count,) for tensor in list_tensors(targets)
    ):
        raise DataError(
            f"{name}'s targets for {item_count} item(s) are {describe_shapes(targets)}: each "
            "tensor must have the items on axis 0"
        )
    return map_tensors(lambda t: t.float() if t.is_floating_point() else t.long(), targets)


def read_first_item(dataset: Any) -> CollatedBatch:
    with seed_global_generators(0):
        return collate(dataset, [dataset[0]])


@dataclass(frozen=True)
class ItemScan:
    labels: np.ndarray | None
    """Each item's class number, if each has exactly one."""
    item_counts: Counter[int]
    """For each class number, the number of items that hold it."""
    non_finite_rows: list[int] | None
    """The items with NaN or infinity. None if the items were not all read."""
    vector_length: int | None = None
    """Set if each item's target is a vector of this many integers, as in multi-label data."""
    positives: Sequence[np.ndarray] = ()
    """Each item's indices of the value 1, if the vector has an entry for each of `classes`."""


def scan_items(dataset: Any) -> ItemScan:
    """Read every item, unless the Dataset lists its targets."""
    with seed_global_generators(0):
        if (listed_targets := _get_listed_targets(dataset)) is not None:
            is_in_memory = type(dataset) is TensorDataset
            rows = find_non_finite_rows(dataset.tensors) if is_in_memory else None
            if listed_targets.dtype.kind == "f":
                return ItemScan(None, Counter(), rows)
            return ItemScan(listed_targets.astype(np.int64), Counter(listed_targets.tolist()), rows)
        labels, item_counts, non_finite_rows = [], Counter[int](), []
        shapes, positives, name_count = set(), [], len(get_class_names(dataset) or ())
        for row in range(len(dataset)):
            item = collate(dataset, [dataset[row]])
            if not is_finite(item.list_tensors()):
                non_finite_rows.append(row)
            if not item.has_class_targets:
                continue
            shapes.add(item.targets.shape)
            if item.targets.shape == (1, name_count):
                positives.append(np.flatnonzero(item.targets.numpy(force=True) == 1))
            item_counts.update(values := np.unique(item.targets.numpy(force=True)).tolist())
            if item.targets.numel() == 1:
                labels += values
    if len(labels) == len(dataset):
        return ItemScan(np.array(labels), item_counts, non_finite_rows)
    if len(shapes) == 1 and len(shape := shapes.pop()) == 2 and shape[0] == 1:
        return ItemScan(None, item_counts, non_finite_rows, shape[1], positives)
    return ItemScan(None, item_counts, non_finite_rows)


def get_class_names(dataset: Any) -> list[str] | None:
    names: Any = getattr(dataset, "classes", None)
    if not hasattr(names, "__len__") or getattr(dataset, "target_transform", None):
        return None
    return [normalize_name(str(name)) for name in names] or None


def _get_listed_targets(dataset: Any) -> np.ndarray | None:
    """`targets` is only a convention, so it counts if `__getitem__` agrees on a sample."""
    targets = getattr(dataset, "targets", None)
    if type(dataset) is TensorDataset:
        targets = dataset.tensors[-1]
    try:
        values = np.asarray([] if targets is None else targets)
    except (TypeError, ValueError, RuntimeError):  # Such as sequences of different lengths.
        return None
    if values.shape != (len(dataset),) or values.dtype.kind not in "iuf":
        return None
    for row in range(0, len(dataset), len(dataset) // 16 + 1):
        target = collate(dataset, [dataset[row]]).targets
        if not isinstance(target, Tensor) or target.is_floating_point() != (
            values.dtype.kind == "f"
        ):
            return None
        if not target.is_floating_point() and target.flatten().tolist() != [values[row]]:
            return None
    return values


def cache_items(dataset: Any, rows: np.ndarray) -> dict[int, Any] | None:
    """Read test items once, if they fit in memory, so that random transforms can't move scores."""
    item_bytes = sum(
        tensor.numel() * tensor.itemsize for tensor in read_first_item(dataset).list_tensors()
    )
    if len(rows) * item_bytes > _MAX_CACHED_BYTES:
        return None
    with seed_global_generators(0):
        return {row: dataset[row] for row in rows.tolist()}


@dataclass(frozen=True, kw_only=True)
class DatasetExamples:
    dataset: Any
    cached_items: Mapping[int, Any] | None
    rows: np.ndarray
    """Each example's index in `dataset`."""
    labels: np.ndarray | None
    class_mapping: Tensor | None
    """The run's number for each of the Dataset's. None if they are equal."""
    device: torch.device
    omitted_keys: tuple[str, ...]
    non_finite_items: Mapping[int, int]
    """The index in `dataset` of each example that is known to hold NaN or infinity."""
    is_scanned: bool
    _reported_rows: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_fork_safe(self) -> bool:
        """Any other Dataset may depend on a file's offset, a connection or a thread."""
        return self._is_plain

    @property
    def _is_plain(self) -> bool:
        return type(self.dataset) is TensorDataset and not hasattr(self.dataset, "collate_fn")

    def iterate_batches(
        self, indices: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        seed = 0 if generator is None else int(torch.randint(1 << 31, (), generator=generator))
        for inputs, targets in self._read_batches(self.rows[indices.numpy()], batch_size, seed):
            targets = targets if self.labels is None else targets.reshape(-1)
            if (mapping := self.class_mapping) is not None:
                is_class = (targets >= 0) & (targets < len(mapping))
                targets = torch.where(is_class, mapping[targets.where(is_class, 0)], targets)
            yield (
                map_tensors(self._move_to_device, inputs),
                map_tensors(self._move_to_device, targets),
            )

    def _move_to_device(self, tensor: Tensor) -> Tensor:
        return move_input(tensor, self.device)

    def _read_batches(self, rows: np.ndarray, batch_size: int, seed: int) -> Iterator[Batch]:
        dataset, items = self.dataset, self.cached_items or self.dataset
        for start in range(0, len(rows), batch_size):
            batch_rows = rows[start : start + batch_size]
            if self._is_plain and self.is_scanned:  # One call a tensor, and no generator to seed.
                index = torch.from_numpy(batch_rows)
                tensors = [t.index_select(0, index.to(t.device)) for t in dataset.tensors]
                yield _convert_batch(dataset, tensors, len(batch_rows))[:2]
                continue
            with nullcontext() if self.cached_items else seed_global_generators(seed + start):
                batch = collate(dataset, [items[row] for row in batch_rows.tolist()])
                if not self.is_scanned and not self._reported_rows:
                    self._report_non_finite(batch, batch_rows.tolist())
            yield batch.inputs, batch.targets

    def _report_non_finite(self, batch: CollatedBatch, batch_rows: list[int]) -> None:
        if not is_finite(batch.list_tensors()):
            self._reported_rows.update(batch_rows)
            items = {row: collate(self.dataset, [self.dataset[row]]) for row in batch_rows}
            rows = [row for row, item in items.items() if not is_finite(item.list_tensors())]
            log.warning("Items %s of the Dataset hold NaN or infinity", rows or batch_rows)
