"""Trees of tensors, and examples that stay on the device as tensors."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_structure

from workloads.source import Batch, Description, Tree

# Preparing many batches at once saves calls; this many values still fit in the CPU's cache.
_CHUNK_VALUE_COUNT = 1 << 21
_CROP_PADDING = 4

Prepare = Callable[[Tensor, torch.Generator | None], Tensor]


def _copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """CUDA stages the source at once. MPS may read it later, after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def get_class_labels(targets: Tensor) -> np.ndarray | None:
    """Return integer `targets` as an array, and None for regression targets."""
    return None if targets.is_floating_point() else targets.cpu().numpy()


@dataclass(frozen=True)
class TensorExamples:
    """Examples that are in memory as two tensors, for the `Data` that `Source.load` returns.

    Args:
        inputs: One example for each index of axis 0, on the run's device.
        targets: int64 class indices or float32 regression targets, on the same device.
        prepare: Optional `prepare(inputs, generator)`, which returns the model's inputs for some
            rows. `generator` is None in evaluation; in training it is the source for augmentation.
        prepared_size: The number of values in one example after `prepare`, if that is larger.

    Raises:
        ValueError: `inputs` and `targets` differ in length.

    Example:
        train = fedcams.TensorExamples(features.to(device), labels.to(device))
    """

    inputs: Tensor
    targets: Tensor
    prepare: Prepare | None = None
    prepared_size: int | None = None

    is_fork_safe = True

    def __post_init__(self) -> None:
        if len(self.inputs) != len(self.targets):
            raise ValueError(f"there are {len(self.inputs)} inputs and {len(self.targets)} targets")

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def labels(self) -> np.ndarray | None:
        return get_class_labels(self.targets)

    def iterate_batches(
        self, indices: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        if not indices.numel():
            return
        size = self.prepared_size or math.prod(self.inputs.shape[1:])
        chunk_size = max(1, _CHUNK_VALUE_COUNT // (batch_size * size)) * batch_size
        for part in _split_rows(_copy_to_device(indices, self.inputs.device), chunk_size):
            inputs, targets = self.inputs.index_select(0, part), self.targets.index_select(0, part)
            if self.prepare is not None:
                inputs = self.prepare(inputs, generator)
            yield from zip(*(_split_rows(t, batch_size) for t in (inputs, targets)), strict=True)


def _split_rows(tensor: Tensor, size: int) -> Sequence[Tensor]:
    return [tensor] if tensor.shape[0] <= size else tensor.split(size)


@dataclass(frozen=True)
class PixelTransform:
    """uint8 images (N, C, H, W) to standardised float32; `mean` and `std` are (C, 1, 1)."""

    mean: Tensor
    std: Tensor
    augment: bool

    def __call__(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        if self.augment and generator is not None:
            images = crop_and_flip(images, generator)
        return images.float().sub_(self.mean).div_(self.std)


def create_pixel_transform(
    description: Description, device: torch.device, augment: bool, max_pixel_value: int = 255
) -> PixelTransform:
    mean, std = (
        max_pixel_value * torch.tensor(description.preprocessing[key], device=device).view(-1, 1, 1)
        for key in ("mean", "std")
    )
    return PixelTransform(mean, std, augment)


def crop_and_flip(images: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random crop of each zero-padded image, flipped with probability 0.5."""
    count, _, height, width = images.shape
    device, shifts = images.device, 2 * _CROP_PADDING + 1
    draws = torch.randint(2 * shifts * shifts, (count, 1), generator=generator)
    choices = torch.stack([draws % 2, draws // 2 % shifts, draws // 2 // shifts])
    flip, top, left = _copy_to_device(choices, device)
    offsets = torch.arange(width, device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.where(flip.bool(), width - 1 - offsets, offsets)
    padded = torch.nn.functional.pad(images, (_CROP_PADDING,) * 4).permute(0, 2, 3, 1)
    image_indices = torch.arange(count, device=device)[:, None, None]
    crops = padded[image_indices, rows[:, :, None], columns[:, None, :]]
    return crops.permute(0, 3, 1, 2).contiguous()


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Return `tree` with `function` applied to each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # Its batch_sizes must stay on the CPU.
            data, *indices = map_tensors(function, (leaf.data, *leaf[2:]))
            return PackedSequence(data, leaf.batch_sizes, *indices)
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return tree_map(map_leaf, tree, is_leaf=_is_packed)


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedSequence)


def list_tensors(tree: Tree) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def count_examples(targets: Tree) -> int:
    return list_tensors(targets)[0].shape[0]


def get_structure(batch: Batch) -> Hashable:
    """Return all that determines a model's kernels in `batch`, other than its tensors' shapes."""
    if all(isinstance(tree, Tensor) for tree in batch):
        return None
    packed = filter(_is_packed, tree_leaves(batch, is_leaf=_is_packed))
    return str(tree_structure(batch)), *(tuple(leaf.batch_sizes.tolist()) for leaf in packed)


def describe_shapes(tree: Tree) -> str:
    """Return `tree` as text, with each tensor as its dtype and shape."""

    def describe_leaf(leaf: Any) -> str:
        if isinstance(leaf, Tensor):
            return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
        return type(leaf).__name__

    return str(tree_map(describe_leaf, tree, is_leaf=_is_packed)).replace("'", "")[:300]


def join_batches(
    batches: Iterable[Batch], padding: int | None, max_value_count: int
) -> Iterator[Batch]:
    """Join (outputs, targets) pairs into as few as `max_value_count` and their shapes allow.

    Sequences that their Dataset pads with the ignored target `padding` are padded further.
    """
    part: list[Batch] = []
    can_pad, max_output_count, part_layout = False, 0, None
    for outputs, targets in batches:
        if padding is not None and isinstance(outputs, Tensor) and not can_pad:
            can_pad = 1 < targets.dim() == outputs.dim() - 1 and padding in targets
        layout = _get_join_layout(outputs, targets)
        if part and (
            len(part) * max_output_count >= max_value_count
            or not (can_pad or (layout is not None and layout == part_layout))
        ):
            yield _join_part(part, padding or 0)
            part, max_output_count = [], 0
        part.append((outputs, targets))
        part_layout = layout
        max_output_count = max(max_output_count, sum(map(Tensor.numel, list_tensors(outputs))))
    yield _join_part(part, padding or 0)


def _get_join_layout(outputs: Tree, targets: Tree) -> object:
    """Return what batches must share to be concatenated, or None if this one can't be."""
    if isinstance(outputs, Tensor) and isinstance(targets, Tensor):
        return (outputs.shape[1:], targets.shape[1:]) if outputs.dim() else None
    leaves, structure = tree_flatten((outputs, targets))
    leaves = [leaf for leaf in leaves if leaf is not None]
    length = (count_examples(targets),)
    if all(isinstance(leaf, Tensor) and leaf.shape[:1] == length for leaf in leaves):
        return structure, [leaf.shape[1:] for leaf in leaves]
    return None


def _join_part(part: list[Batch], padding: int) -> Batch:
    if len(part) == 1:
        return part[0]
    outputs, targets = zip(*part, strict=True)
    return (
        tree_map(lambda *leaves: _pad_and_join(leaves, 0), *outputs),
        tree_map(lambda *leaves: _pad_and_join(leaves, padding), *targets),
    )


def _pad_and_join(tensors: Sequence[Any], padding: int) -> Tensor | None:
    if tensors[0] is None:
        return None
    shapes = {tensor.shape[1:] for tensor in tensors}
    if len(shapes) == 1:
        return torch.cat(list(tensors))
    lengths = [len(tensor) for tensor in tensors]
    joined: Tensor = tensors[0].new_full((sum(lengths), *map(max, *shapes)), padding)
    for rows, tensor in zip(joined.split(lengths), tensors, strict=True):
        rows[tuple(map(slice, tensor.shape))] = tensor
    return joined


def split_batches(inputs: Tree, batch_size: int) -> Iterator[Tree]:
    """Yield `inputs` in slices along axis 0. A dictionary may hold arrays and lists of numbers."""
    if isinstance(inputs, Mapping):
        inputs, omitted_keys = convert_to_tensors(inputs)
        if omitted_keys:
            raise ValueError(f"the inputs {omitted_keys} hold text or objects, and no numbers")
    lengths = {len(tensor) for tensor in list_tensors(inputs) if tensor.dim()}
    if len(lengths) != 1:
        raise ValueError(f"the inputs must have one length on axis 0, and have {sorted(lengths)}")
    for start in range(0, lengths.pop(), batch_size):
        yield map_tensors(partial(_slice_rows, slice(start, start + batch_size)), inputs)


def _slice_rows(rows: slice, tensor: Tensor) -> Tensor:
    return tensor[rows] if tensor.dim() else tensor


def is_finite(tensors: Iterable[Tensor]) -> bool:
    dense_floats = (t for t in tensors if t.is_floating_point() and t.layout == torch.strided)
    # A sum is quicker, and is finite only if all its terms are.
    return all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in dense_floats)


def find_non_finite_rows(tensors: Iterable[Tensor]) -> list[int]:
    """Return the indices along axis 0 at which any of `tensors` holds NaN or infinity."""
    rows: set[int] = set()
    for tensor in tensors:
        if not is_finite([tensor]):
            is_finite_row = tensor.isfinite().reshape(len(tensor), -1).all(dim=1)
            rows.update((~is_finite_row).nonzero().flatten().tolist())
    return sorted(rows)


def convert_to_tensors(entries: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return a collated dictionary with tensors as its only leaves, and the omitted keys.

    Numbers and numeric arrays become tensors. An entry that holds text or another object is
    omitted, and its key is reported with dots between the levels.
    """
    omitted_keys: list[str] = []

    def convert(key: str, value: Any) -> Any:
        """Return None for a value without a tensor form."""
        if isinstance(value, Tensor | PackedSequence):
            return value
        if isinstance(value, Mapping):
            return convert_mapping(f"{key}.", value) or None
        if _is_numeric(value):
            return torch.as_tensor(value if isinstance(value, int | float) else np.array(value))
        if not isinstance(value, list | tuple):
            return None
        if value and all(map(_is_numeric, tree_leaves(value))):
            with suppress(ValueError, TypeError, RuntimeError):  # Ragged items stay a list.
                return torch.tensor(np.array(value).tolist())
        items = [convert(key, item) for item in value]
        if any(item is None for item in items):
            return None
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

    def convert_mapping(prefix: str, mapping: Mapping[str, Any]) -> dict[str, Any]:
        converted = {}
        for key, value in mapping.items():
            if (tree := convert(f"{prefix}{key}", value)) is not None:
                converted[key] = tree
            elif value is not None:
                omitted_keys.append(f"{prefix}{key}")
        return converted

    return convert_mapping("", entries), omitted_keys


def _is_numeric(value: Any) -> bool:
    if hasattr(value, "__array__") and not isinstance(value, Tensor):
        return np.asarray(value).dtype.kind in "biufc"
    return isinstance(value, int | float)
