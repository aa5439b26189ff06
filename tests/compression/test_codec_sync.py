"""Any codec as the download."""

import random

import numpy as np
import pytest
import torch

import fedcams
from compression.codec import Layout
from compression.codec_sync import CodecSync
from compression.errors import ChecksumMismatchError, WireError
from compression.sign import ScaledSign
from compression.topk import TopK
from tests.zoo import HalfCodec

LAYOUT = Layout(((40, 50), (48,)))


class QSGD:
    """Unbiased, but its error is several times the vector."""

    def encode(self, vector, layout, *, seed, round):
        step = vector.norm() / 7 + 1e-30
        offsets = torch.rand(layout.size, generator=torch.Generator().manual_seed(seed))
        levels = (vector / step + offsets).floor().to(torch.int8)
        return step.numpy().tobytes() + levels.numpy().tobytes()

    def decode(self, payload, layout, *, seed):
        step = np.frombuffer(payload, np.float32, 1)
        return torch.from_numpy(step * np.frombuffer(payload, np.int8, offset=4))


def create_qsgd_scheme():
    return fedcams.Scheme(upload=HalfCodec(), sync=QSGD())


@pytest.mark.parametrize("codec", [QSGD(), ScaledSign(), TopK(0.1), HalfCodec()])
@pytest.mark.parametrize("cohort_size", [2, 10])
def test_clients_of_any_age_get_one_model_that_converges_within_two_payloads(codec, cohort_size):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    initial_weights, target = torch.randn(2, LAYOUT.size, generator=generator)
    sync = CodecSync(codec)
    publisher = sync.create_publisher(initial_weights, LAYOUT, 0)
    receiver = sync.create_receiver(initial_weights, LAYOUT)
    states, versions, byte_counts = [{}] * 10, [0] * 10, []
    for version in range(120):
        models = []
        for client in rng.sample(range(10), cohort_size):
            known_version = None if rng.random() < 0.01 else versions[client]
            update = publisher.build_update(client, known_version)
            model, states[client] = receiver.apply_update(update, states[client])
            versions[client] = version
            models.append(model)
            byte_counts += [len(update)] * (known_version is not None)
        assert all(model.equal(models[0]) for model in models)
        publisher.publish(target, version + 1)
        if version % 7 == 0:
            state = publisher.snapshot_state()()
            publisher = sync.create_publisher(initial_weights, LAYOUT, 0)
            publisher.restore(state, target, version + 1)
    assert (model - target).norm() < 0.15 * (initial_weights - target).norm()
    payload_bytes = len(codec.encode(target, LAYOUT, seed=0, round=1)) + 40
    assert np.mean(byte_counts) < (2 if cohort_size == 2 else 1) * payload_bytes


def test_a_truncated_download_or_another_base_is_rejected():
    sync, weights = CodecSync(ScaledSign()), torch.zeros(LAYOUT.size)
    publisher = sync.create_publisher(weights, LAYOUT, 0)
    publisher.publish(torch.ones(LAYOUT.size), 1)
    update = publisher.build_update(0, 0)
    for length in range(len(update)):
        with pytest.raises((WireError, ChecksumMismatchError)):
            sync.create_receiver(weights, LAYOUT).apply_update(update[:length], {})
    with pytest.raises(ChecksumMismatchError):
        sync.create_receiver(weights + 1, LAYOUT).apply_update(update, {})


def test_a_run_with_a_custom_download_trains_saves_bytes_and_resumes_exactly(simulate):
    common = ("strategy=fedavg", "local.epochs=3", "rounds=12")
    custom = (*common, f"compression._target_={__name__}.create_qsgd_scheme")
    plain, expected = simulate(*common), simulate(*custom)
    simulate(*custom, "rounds=5", name="resumed")
    assert simulate(*custom, name="resumed", resume=True).has_same_model(expected)
    assert expected.metrics[-1]["test_accuracy"] > 0.5
    actual_bytes, plain_bytes = (sum(r["bytes_down"] for r in x.metrics) for x in (expected, plain))
    assert actual_bytes < plain_bytes / 2
