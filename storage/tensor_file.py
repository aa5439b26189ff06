"""Files that survive a crash: safetensors with a version and a checksum, written atomically."""

import json
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

FORMAT = 3
"""Earlier ones differ in `ledger/` and in `twoway`'s `downlink/`, whose readers take them all."""


class DamagedFileError(ValueError):
    """A stored file is truncated or fails its checksum."""


class NewerFormatError(ValueError):
    """A stored file was written by a later release."""


def compute_checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Hash names, dtypes, shapes and values. It detects accidents, not forgery."""
    checksum = xxhash.xxh3_128(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        checksum.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        checksum.update(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _compute_file_checksum(tensors: Mapping[str, Tensor], text: str, version: int) -> str:
    """From format 3 on, it also covers the format's number."""
    return compute_checksum(tensors, f"{version} {text}" if version >= 3 else text)


@contextmanager
def name_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"can't write {path}: {error.strerror or error}") from error


@contextmanager
def stage_file(path: Path, write: Callable[[Path], object], *, mode: int = 0o666) -> Iterator[None]:
    """Write a temporary file on entry, and rename it to `path` if the block succeeds.

    Its permissions are `mode` less the umask, also if `write` sets others, as safetensors does.
    """
    temporary_path = path.with_name(path.name + ".partial")
    try:
        with name_write_errors(path):
            temporary_path.unlink(missing_ok=True)
            temporary_path.touch(mode)
            expected_mode = temporary_path.stat().st_mode
            write(temporary_path)
            if temporary_path.stat().st_mode != expected_mode:
                temporary_path.chmod(stat.S_IMODE(expected_mode))
            _sync_to_disk(temporary_path)
        yield
        with name_write_errors(path):
            os.replace(temporary_path, path)
            _sync_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """After a crash or a power cut, `path` is either unchanged or complete."""
    with stage_file(path, write):
        pass


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def stage_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: object = None, *, mode: int = 0o666
) -> AbstractContextManager[None]:
    """`stage_file` for tensors and their JSON `metadata`."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(metadata)
    checksum = _compute_file_checksum(plain, text, FORMAT)
    header = {"fedcams_format": str(FORMAT), "facts": text, "checksum": checksum}
    return stage_file(path, partial(save_safetensors, tensors=plain, header=header), mode=mode)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: object = None, *, mode: int = 0o666
) -> None:
    with stage_tensors(path, tensors, metadata, mode=mode):
        pass


def save_safetensors(path: Path, tensors: dict[str, Tensor], header: dict[str, str]) -> None:
    try:
        safetensors.torch.save_file(tensors, path, header)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the CPU tensors and the metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            version = header.get("fedcams_format", "")
            if version.isdecimal() and int(version) > FORMAT:
                raise NewerFormatError(
                    f"{path} has format {version}, and this release reads up to {FORMAT}: "
                    "upgrade fedcams"
                )
            # Copies, because a mapped file would stay on the disk after it is deleted.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from error
    text = header.get("facts", "")
    is_known = version.isdecimal() and int(version) >= 1
    if not is_known or header.get("checksum") != _compute_file_checksum(
        tensors, text, int(version)
    ):
        raise DamagedFileError(f"{path} is damaged: its checksum is wrong")
    return tensors, json.loads(text)
