import os
import stat

import pytest
import torch

from storage import tensor_file
from storage.tensor_file import DamagedFileError


def test_no_change_to_a_stored_file_goes_unnoticed(tmp_path):
    path = tmp_path / "state"
    tensors = {"a": torch.arange(3.0), "n": torch.tensor(7)}
    tensor_file.write_tensors(path, tensors, {"round": 12})
    content = path.read_bytes()
    bit_flips = (
        content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        for index in range(len(content))
    )
    for damaged in (b"", content[:-1], content + b"x", *bit_flips):
        path.write_bytes(damaged)
        with pytest.raises((DamagedFileError, tensor_file.NewerFormatError)):
            tensor_file.read_tensors(path)


@pytest.mark.parametrize(("umask", "expected"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_run_files_follow_the_umask_and_client_state_stays_private(simulate, umask, expected):
    previous = os.umask(umask)
    try:
        run = simulate("strategy=fedcams")
    finally:
        os.umask(previous)
    modes = {
        path.relative_to(run.directory).parts[:2]: stat.S_IMODE(path.stat().st_mode)
        for path in run.directory.rglob("*")
        if path.is_file()
    }
    assert modes[("model.safetensors",)] == expected
    assert modes == {parts: 0o600 if parts[0] == "clients" else expected for parts in modes}
