"""Codecs and whole rounds on a real GPU."""

import numpy as np
import pytest
import torch

from compression.codec import Layout
from compression.pcg64 import compute_words
from compression.sign import ScaledSign
from compression.sync import CohortSummary
from compression.topk import TopK
from compression.twoway import twoway
from tests import zoo
from tests.cuda.test_cuda_streams import DEVICE, requires_gpu

pytestmark = requires_gpu
LAYOUT = Layout(((300, 200), (301,), (64, 16, 3, 3)))


def test_the_gpu_computes_numpy_s_random_stream():
    actual = compute_words(np.random.PCG64(3), 5_000_000, DEVICE).cpu().numpy().view(np.uint64)
    assert np.array_equal(actual, np.random.PCG64(3).random_raw(5_000_000))


@pytest.mark.parametrize("codec", [ScaledSign(), TopK(0.1)])
def test_the_gpu_encodes_the_cpu_s_bytes_also_with_ties(codec):
    vector = torch.randn(LAYOUT.size, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    assert codec.encode(vector.to(DEVICE), LAYOUT) == codec.encode(vector, LAYOUT)


def test_a_cpu_client_and_a_gpu_client_rebuild_the_same_published_model():
    torch.manual_seed(0)
    sync, initial_weights = twoway().sync, torch.randn(LAYOUT.size)
    publisher = sync.create_publisher(initial_weights.to(DEVICE), LAYOUT, 0)
    receivers = [sync.create_receiver(initial_weights.to(d), LAYOUT) for d in ("cpu", DEVICE)]
    model, states = initial_weights, [{}, {}]
    for version, scale in enumerate([1e-4, 1e-2, 1, 1e-3], 1):
        model = model + scale * torch.randn(LAYOUT.size)
        publisher.observe_cohort(CohortSummary(scale * torch.randn(LAYOUT.size).to(DEVICE), 1, 1))
        publisher.publish(model.to(DEVICE), version)
        update = publisher.build_update(0, version - 1 or None).serialize()
        results = [r.apply_update(update, s) for r, s in zip(receivers, states, strict=True)]
        (expected, actual), states = zip(*results, strict=True)
        assert actual.is_cuda and actual.cpu().equal(expected)


@pytest.mark.parametrize("codec", zoo.CODECS)
@pytest.mark.parametrize("strategy", ["fedams", "fedcm", "scaffold"])
def test_a_gpu_run_is_near_the_cpu_s_and_the_same_on_every_path(simulate, strategy, codec):
    def serialize(handle):
        return lambda request: bytes(handle(bytes(request)))

    overrides = (f"strategy={strategy}", f"compression={codec}", *zoo.model("Wide"))
    on_gpu = (*overrides, "device=cuda")
    expected = simulate(*on_gpu)
    simulate(*on_gpu, "rounds=2", name="resumed")
    for actual in (
        simulate(*on_gpu, name="resumed", resume=True),
        simulate(*on_gpu, wrap=serialize),
        simulate(*on_gpu, "local.cuda_graphs=false"),
    ):
        assert actual.has_same_model(expected)
        assert actual.untimed_metrics == expected.untimed_metrics
    cpu_loss = simulate(*overrides).metrics[-1]["test_loss"]
    assert expected.metrics[-1]["test_loss"] == pytest.approx(cpu_loss, rel=0.05)
