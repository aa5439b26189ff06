"""The Datasets that the Python API gets, as the one Dataset that `data=custom` reads."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedcams.object_digest import compute_digest
from workloads.data.custom_items import get_class_names, seed_global_generators
from workloads.source import DataError

_SAMPLED_ITEM_COUNT = 16
_ITEM_ATTRIBUTES = ("targets", "person_ids", "groups")
_WRAPPER_ATTRIBUTES = ("dataset", "indices", "datasets", "cumulative_sizes")


def sample_items(dataset: Any, is_sweep: bool) -> list[Any]:
    """Return what identifies `dataset`. A run also compares its data with a stored checksum."""
    parts = [len(dataset), getattr(dataset, "groups", None), getattr(dataset, "classes", None)]
    if not is_sweep or type(dataset) is TensorDataset:
        return [*parts, dataset.tensors if is_sweep else None]
    digests = set()
    for _ in range(2):  # A Dataset with a random generator of its own gives other items each time.
        with seed_global_generators(0):
            rows = range(0, len(dataset), len(dataset) // _SAMPLED_ITEM_COUNT + 1)
            digests.add(compute_digest([dataset[row] for row in rows], is_sweep=True))
    return [*parts, digests if len(digests) == 1 else None]


def join_clients(clients: Any) -> Any:
    """Return one Dataset whose `groups` has each item's client."""
    if not isinstance(clients, list | tuple | Mapping):
        return prepare_dataset("clients", clients)
    named = dict(clients if isinstance(clients, Mapping) else enumerate(clients))
    if not (datasets := [prepare_dataset(f"clients[{k!r}]", d) for k, d in named.items()]):
        raise DataError("clients= is empty")
    joined = _concatenate_datasets(datasets)
    names = [name if isinstance(name, int) else str(name) for name in named]
    joined.groups = np.repeat(names, list(map(len, datasets)))
    return joined


def prepare_dataset(argument: str, dataset: Any) -> Any:
    if isinstance(dataset, tuple | torch.Tensor | np.ndarray | str) or not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    ):
        raise TypeError(
            f"{argument} is a {type(dataset).__name__}, not a Dataset with __len__ and "
            "__getitem__. For tensors, use TensorDataset(inputs, targets)"
        )
    if not len(dataset):
        raise DataError(f"{argument} is empty")
    return _expose_attributes(dataset)


def _expose_attributes(dataset: Any) -> Any:
    """PyTorch's `Subset` and `ConcatDataset` hide attributes such as `classes` and `collate_fn`."""
    result: Any
    if type(dataset) is ConcatDataset:
        result = _concatenate_datasets([_expose_attributes(part) for part in dataset.datasets])
    elif type(dataset) is Subset:
        source, rows = _expose_attributes(dataset.dataset), np.asarray(dataset.indices, np.int64)
        result = Subset(source, rows.tolist())
        if type(source) is TensorDataset:
            result = TensorDataset(*(tensor[rows] for tensor in source.tensors))
        _copy_shared_attributes([source], result)
        for name in _ITEM_ATTRIBUTES:
            if (column := _get_column(source, name)) is not None:
                setattr(result, name, [column[row] for row in rows])
    else:
        return dataset
    vars(result).update({k: v for k, v in vars(dataset).items() if k not in _WRAPPER_ATTRIBUTES})
    return result


def _concatenate_datasets(datasets: list[Any]) -> Any:
    joined: Any = ConcatDataset(datasets)
    layouts = {repr([(t.shape[1:], t.dtype) for t in getattr(d, "tensors", ())]) for d in datasets}
    if all(type(dataset) is TensorDataset for dataset in datasets) and len(layouts) == 1:
        joined = TensorDataset(*map(torch.cat, zip(*(d.tensors for d in datasets), strict=True)))
    _copy_shared_attributes(datasets, joined)
    for name in _ITEM_ATTRIBUTES:
        columns: list[Any] = [_get_column(dataset, name) for dataset in datasets]
        if all(column is not None for column in columns):
            setattr(joined, name, [item for column in columns for item in column])
    return joined


def _copy_shared_attributes(sources: list[Any], destination: Any) -> None:
    class_lists = {tuple(names) for names in map(get_class_names, sources) if names}
    if len(class_lists) > 1:
        raise DataError("the clients' Datasets have different `classes`, so their labels disagree")
    if class_lists and not any(getattr(source, "target_transform", None) for source in sources):
        destination.classes = list(*class_lists)
    if hasattr(sources[0], "collate_fn"):
        destination.collate_fn = sources[0].collate_fn


def _get_column(dataset: Any, name: str) -> Any:
    """Return the attribute `name` if it has a value for each item."""
    column: Any = getattr(dataset, name, None)
    if (
        isinstance(column, Sized)
        and not isinstance(column, Mapping)
        and len(column) == len(dataset)
    ):
        return np.asarray(column) if hasattr(column, "shape") else column
    if column is not None and name == "person_ids":  # The others may mean something else.
        raise DataError(f"{type(dataset).__name__}.{name} must have a value for each item")
    return None
