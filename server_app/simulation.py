"""A run whose clients are partitions of data that the server has."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import torch
import xxhash

from conf.schema import DEFAULT_COHORT_SIZE, Clients, Settings, SettingsError
from conf.session import get_worker_settings
from server_app.clients.simulated import SimulatedClients
from server_app.clients.simulated_masks import MaskedSimulatedClients
from server_app.masking import (
    find_cohort_obstacle,
    get_min_cohort_size,
    log_masking,
    require_masks_if_set,
)
from server_app.progress import Record, Summary
from server_app.recorder import Observer, ServerEvaluation
from server_app.run import Run
from storage.client_state import CachedStateStore
from transport.base import BATCH_BYTES, GPU_WORKER_BATCH_BYTES, InProcessTransport, Transport
from workloads.client_splits import ClientSplits
from workloads.cores import get_core_count, get_threads_per_process
from workloads.device import choose_device, get_batch_bytes, get_cache_bytes, use_background_stream
from workloads.partitions import Partitions
from workloads.source import Description
from workloads.workload import Workload

_MAX_SCORED_SITE_COUNT = 1000
_JSON_CHUNK_SIZE = 1000


def simulate(
    settings: Settings,
    connect: Callable[[Settings, CachedStateStore], Transport],
    observers: Sequence[Observer] = (),
    *,
    resume: bool = False,
    base: Path | None = None,
    callback: Callable[[Record], object] | None = None,
    description: Description | None = None,
    shares_cores: bool = False,
) -> Summary:
    """`connect` starts the nodes, once the settings, data and model are known to be valid.

    Its second argument is the store for a transport that runs all clients in this process.
    `description` replaces a survey of the data. `shares_cores` says that other runs use them too.
    """
    with ExitStack() as exits:
        run = Run(settings, exits, resume=resume)
        source = run.source
        workload = run.build_workload(
            description
            or run.get_stored_description()
            or run.describe_data({"server": source.survey()})
        )
        is_natural, fraction = (
            settings.partition.get("name") == "natural",
            settings.validation.fraction,
        )
        splits = ClientSplits(
            workload,
            settings.clients.total,
            fraction,
            is_natural=is_natural,
            protects_people=settings.privacy.protects_examples,
        )
        assert splits.partitions is not None
        partitions = splits.partitions.drop_examples(splits.is_validation)
        run.settings = _resolve_defaults(run.settings, len(partitions))
        if run.context.is_masked:
            require_masks_if_set(run.settings, find_cohort_obstacle(run.settings))
        checksum = _compute_data_checksum(workload)
        run.require_continuable(checksum)
        if workload.data.test is None:
            raise SettingsError("the data has no test set: hold a part of it out")
        directory = run.open_directory(
            data=checksum, sites=None, base=base or Path.cwd(), has_data=True
        )
        if run.finish_if_complete():
            return run.summary
        settings = run.settings
        assert settings.threads is not None
        torch.set_num_threads(settings.threads)
        device = run.context.device
        initialize_thread = partial(use_background_stream, device)
        store = CachedStateStore(directory.clients, get_cache_bytes(device), initialize_thread)
        exits.callback(store.close)
        transport = connect(settings, store)
        create_dispatcher: Callable[..., SimulatedClients] = SimulatedClients
        if run.context.is_masked:
            log_masking(settings, run.algorithm, None)
            size = get_min_cohort_size(settings)
            create_dispatcher = partial(MaskedSimulatedClients, min_cohort_size=size)
        dispatcher = create_dispatcher(
            transport,
            partitions.names,
            partitions.sizes,
            run.build_session(get_worker_settings(settings), directory.clients),
            model_bytes=run.context.initial_weights.nbytes,
            batch_bytes=(batch_bytes := _choose_batch_bytes(transport, device)),
            on_gpu=device.type != "cpu",
        )
        return run.run_rounds(
            dispatcher,
            observers,
            evaluation=_plan_evaluation(
                settings, splits, 1 if shares_cores else _count_scorers(settings)
            ),
            clients=_describe_clients(workload, partitions),
            batch_bytes=batch_bytes,
            callback=callback,
            take_state_writes=store.take_pending_writes,
        )


def trains_in_process(settings: Settings) -> bool:
    """Return whether clients run in the server's process. With one GPU, workers only add copies."""
    if settings.engine == "inprocess":
        return True
    device = choose_device(settings.device)
    if device.type != "cuda" or settings.workers is not None:
        return False
    return device.index is not None or torch.cuda.device_count() == 1


def _choose_batch_bytes(transport: Transport, device: torch.device) -> int:
    if device.type == "cpu":
        return BATCH_BYTES
    is_local = isinstance(transport, InProcessTransport)
    return get_batch_bytes(device) if is_local else GPU_WORKER_BATCH_BYTES


def _resolve_defaults(settings: Settings, total: int) -> Settings:
    """Threads change rounding, so their number depends on the machine but not on the engine."""
    cohort = settings.clients.per_round or min(DEFAULT_COHORT_SIZE, total)
    return dataclasses.replace(
        settings,
        clients=Clients(total=total, per_round=cohort),
        threads=settings.threads or get_threads_per_process(cohort),
    )


def _plan_evaluation(
    settings: Settings, splits: ClientSplits, thread_count: int
) -> ServerEvaluation | None:
    if settings.requires_site_scores:
        return None
    has_site_scores = splits.has_own_test_examples and len(splits.names) <= _MAX_SCORED_SITE_COUNT
    names = splits.names if has_site_scores else ()
    site_indices = {name: splits.get_test_indices(c).numpy() for c, name in enumerate(names)}
    validation_indices = np.flatnonzero(splits.is_validation)
    return ServerEvaluation(
        thread_count=thread_count,
        validation_indices=validation_indices if len(validation_indices) else None,
        site_indices={name: indices for name, indices in site_indices.items() if len(indices)},
    )


def _count_scorers(settings: Settings) -> int:
    """A worker of several threads stalls if one of them loses its core, so it keeps them all."""
    assert settings.threads is not None and settings.clients.per_round is not None
    if settings.engine == "inprocess":
        return 1
    if settings.threads == 1:
        return settings.workers or get_core_count()
    return max(
        1, get_core_count() // settings.threads - (settings.workers or settings.clients.per_round)
    )


def _compute_data_checksum(workload: Workload) -> str:
    train = workload.data.train
    labels = b"" if train.labels is None else train.labels.astype("<i8").tobytes()
    return xxhash.xxh3_64_hexdigest(labels, seed=len(train))


def _describe_clients(workload: Workload, partitions: Partitions) -> msgspec.Raw:
    """Return the list in clients.json as JSON, which is a tenth of its size as objects."""
    labels, classes = workload.data.train.labels, workload.description.classes

    def count_labels(partition: np.ndarray) -> list[int] | None:
        if labels is None or classes is None or labels.ndim > 1:
            return None
        return list(np.bincount(labels[partition], minlength=len(classes)).tolist())

    parts = map(partitions.get_indices, range(len(partitions)))
    entries = (
        {"name": name, "examples": len(part), "labels": count_labels(part)}
        for name, part in zip(partitions.names, parts, strict=True)
    )
    chunks = iter(lambda: list(islice(entries, _JSON_CHUNK_SIZE)), [])
    return msgspec.Raw(f"[{','.join(json.dumps(chunk)[1:-1] for chunk in chunks)}]".encode())
