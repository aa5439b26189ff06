"""Old NVIDIA GPUs and Apple's MPS, whose behaviour is mocked."""

from unittest.mock import Mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from server_app import recorder
from workloads import device

MPS = torch.device("mps")


@pytest.fixture
def launch_kernel(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", launch := Mock())
    device._has_kernels.cache_clear()
    yield launch
    device._has_kernels.cache_clear()


def test_auto_skips_a_gpu_without_kernels_and_cuda_rejects_it(launch_kernel, caplog):
    launch_kernel.side_effect = RuntimeError(
        "CUDA error: no kernel image is available for execution on the device"
    )
    assert [device.choose_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    (message,) = caplog.messages
    assert "Tesla V100" in message and "sm_75, sm_80" in message
    with pytest.raises(ValueError, match=r"device=cuda:0, but .* has no kernels for that GPU"):
        device.choose_device("cuda:0")


def test_auto_does_not_fall_back_to_the_cpu_after_a_transient_error(launch_kernel):
    launch_kernel.side_effect = [RuntimeError("CUDA error: out of memory"), None]
    with pytest.raises(RuntimeError, match="out of memory"):
        device.choose_device("auto")
    assert device.choose_device("auto").type == "cuda"


class MockMpsCopies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[1] == MPS:
            if args[0].dtype == torch.float64:
                raise TypeError("the MPS framework doesn't support float64")
            return args[0]
        return function(*args, **kwargs or {})


def test_only_float64_inputs_for_mps_are_cast():
    doubles, integers = torch.zeros(2, dtype=torch.float64), torch.arange(2)
    with MockMpsCopies():
        assert device.move_input(doubles, MPS).dtype == torch.float32
        assert device.move_input(integers, MPS).dtype == torch.int64
    assert device.move_input(doubles, torch.device("cpu")).dtype == torch.float64


def test_evaluation_on_mps_ends_before_the_next_round(simulate, monkeypatch):
    monkeypatch.setattr(recorder, "is_thread_safe", lambda _: device.is_thread_safe(MPS))
    submit_round, completion_flags = recorder.Recorder.submit_round, []

    def submit_and_record(self, *args, **kwargs):
        submit_round(self, *args, **kwargs)
        completion_flags.append(self._pending.done())

    monkeypatch.setattr(recorder.Recorder, "submit_round", submit_and_record)
    simulate("rounds=3")
    assert completion_flags == [True] * 3
