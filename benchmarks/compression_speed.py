"""What `compression=twoway` costs in time, on one core: the figures of docs/compression.md.

    python benchmarks/compression_speed.py [round] [resnet] [linear]

Every message is serialized and parsed, as between machines.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest import mock

import torch
import torchvision
from compression_bytes import FEDAMS, REFERENCE

from client_app.handler import RequestHandler
from compression import dithered, history, lowrank
from compression.codec import Layout, compress_delta
from compression.payload import Bytes, serialize_payload
from compression.sync import CohortSummary
from compression.twoway import twoway
from conf.compose import compose
from server_app.simulation import simulate
from transport.base import InProcessTransport

ROUND_COUNT = 20
# None of these calls another.
CODING_FUNCTIONS = [
    *((lowrank.LowRankRotation, name) for name in ("compress", "decompress", "deserialize")),
    *((dithered.DitheredPublisher, name) for name in ("observe_cohort", "publish", "build_update")),
    *((module, "pack_sparse") for module in (lowrank, dithered, history)),
    (dithered.DitheredReceiver, "apply_update"),
]


def record_seconds(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.thread_time()
        result = function(*args, **kwargs)
        seconds.append(time.thread_time() - start)
        return result

    return call


def measure_round() -> None:
    """Count the CPU time of all threads, from the first request."""
    handler, seconds = RequestHandler(None), []
    request_times: list[float] = []

    def handle_request(request: Any) -> bytes:
        request_times.append(time.process_time())
        return bytes(handler.handle_request(bytes(request)))

    with tempfile.TemporaryDirectory() as directory, ExitStack() as patches:
        for owner, name in CODING_FUNCTIONS:
            timed = record_seconds(getattr(owner, name), seconds)
            patches.enter_context(mock.patch.object(owner, name, timed))
        overrides = f"{REFERENCE} {FEDAMS} compression=twoway rounds={ROUND_COUNT}".split()
        settings = compose([*overrides, f"output={directory}/run"])
        simulate(settings, lambda *_: InProcessTransport(handle_request))
        total = time.process_time() - request_times[0]
    print(f"round {total / ROUND_COUNT:.3f} s, of which coding {sum(seconds) / total:.1%}")


def measure_client(name: str, layout: Layout) -> None:
    """On a synthetic delta, half of whose energy has rank 4, for a client five rounds behind."""
    torch.manual_seed(0)
    scheme, initial_weights = twoway(), 0.02 * torch.randn(layout.size)
    delta = torch.randn(layout.size)
    for tensor, shape in zip(delta.split(layout.sizes), layout.shapes, strict=True):
        matrix = tensor.view(shape[0], -1)
        matrix.addmm_(torch.randn(len(matrix), 4), torch.randn(4, matrix.shape[1]), alpha=0.5)
    delta *= 1e-4
    publisher = scheme.sync.create_publisher(initial_weights, layout, 0)
    receiver = scheme.sync.create_receiver(initial_weights, layout)
    publisher.observe_cohort(CohortSummary(delta, 10, 1))
    publisher.publish(initial_weights + delta, 1)
    _, state = receiver.apply_update(publisher.build_update(0, None), {})
    seconds: dict[str, list[float]] = defaultdict(list)

    def run_timed(part: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return record_seconds(function, seconds[part])(*args, **kwargs)

    def publish_version(model: torch.Tensor, version: int) -> None:
        publisher.observe_cohort(CohortSummary(delta, 10, 1))
        publisher.publish(model, version)
        publisher.snapshot_state()()

    def encode_delta(seed: int) -> Bytes:
        arguments = scheme.upload, delta.clone(), torch.zeros_like(delta).bfloat16(), state, layout
        return serialize_payload(
            compress_delta(*arguments, error_feedback=True, seed=seed, round=1)[0]
        )

    for version in range(2, 7):
        run_timed("publish", publish_version, initial_weights + version * delta, version)
    for seed in range(3):
        upload = run_timed("encode up", encode_delta, seed)
        run_timed("decode up", scheme.upload.decode, upload, layout, seed=seed)
        update = run_timed("encode down", lambda: serialize_payload(publisher.build_update(0, 1)))
        run_timed("decode down", receiver.apply_update, update, state)
    medians = {part: median(values) for part, values in seconds.items()}
    print(
        f"{name}, {layout.size / 1e6:.2f} million:",
        ", ".join(f"{part} {value:.4f} s" for part, value in medians.items()),
        f"({1e9 * sum(medians.values()) / layout.size:.1f} ns a parameter in all)",
    )


def measure_resnet() -> None:
    model = torchvision.models.resnet18(num_classes=10)
    measure_client("ResNet-18", Layout(tuple(tuple(p.shape) for p in model.parameters())))


def measure_transformers() -> None:
    block = ((768, 768),) * 4 + ((3072, 768), (768, 3072)) + ((768,),) * 9 + ((3072,),)
    for count in (1, 4):
        measure_client(f"{count} transformer blocks", Layout(block * count))
    measure_client("BERT's shapes", Layout(((30522, 768), (512, 768), (768, 768), *block * 12)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    measures = {"round": measure_round, "resnet": measure_resnet, "linear": measure_transformers}
    for choice in sys.argv[1:] or measures:
        measures[choice]()
