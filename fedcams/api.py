"""Simulations from Python. `fedcams run` and `fedcams resume` call the same functions."""

import dataclasses
import json
import logging
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from conf.compose import compose
from conf.schema import Settings, SettingsError
from conf.sweep import Member, Sweep, format_not_started, plan_sweep
from fedcams.engine import Engine, get_placement_key
from fedcams.objects import (
    Aggregation,
    Clients,
    Compression,
    Model,
    Strategy,
    TaskLike,
    register_objects,
)
from fedcams.parallel_sweep import load_new_run, run_in_parallel
from fedcams.terminal import observe_run, show_log
from server_app.progress import Record, Summary, format_result, format_status
from server_app.run import Run
from server_app.simulation import simulate
from server_app.tracking.follower import build_tracker
from workloads.device import choose_device, release_freed_memory
from workloads.workload import clear_data_cache

if TYPE_CHECKING:
    from fedcams.trained import TrainedModel

log = logging.getLogger("fedcams")

_ENVIRONMENT_PREFIXES = (
    "RAY_",
    "FLWR_",
    "PYTHONPATH",
    "PYTHONBREAKPOINT",
    "CUDA_DEVICE_MAX_CONNECTIONS",
)
_run_lock = threading.Lock()


@dataclass(frozen=True)
class SimulationResult:
    """What `run_simulation` returns.

    Attributes:
        output_directory: The run directory, for `fedcams.report` and the commands.
        metrics: The rows of its metrics.jsonl, one for each round.
        model: The trained model, as `load_model` returns it. `model.module` is the `nn.Module`.
            None with `local.personalized_parameters`: load `output_directory / "sites" / NAME`.
    """

    output_directory: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    model: "TrainedModel" = field(repr=False)
    _targets: object = field(repr=False, default=None)


@dataclass(frozen=True)
class SweepResult:
    """What `run_sweep` returns. A run's name is the overrides that distinguish it, or its path.

    Attributes:
        output_directory: The sweep's directory, for `fedcams.report.build_report`.
        runs: The directory of each run that finished, by name.
        failures: The exception of each run that failed, by name.
    """

    output_directory: Path
    runs: dict[str, Path]
    failures: dict[str, Exception]


def run_simulation(
    *overrides: str,
    model: Model | None = None,
    clients: Clients | None = None,
    test: Any = None,
    strategy: Strategy | None = None,
    compression: Compression | None = None,
    aggregation: Aggregation | None = None,
    task: TaskLike | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    resume: bool = False,
    config_dir: str | os.PathLike[str] | None = None,
    verbose: bool = False,
) -> SimulationResult:
    """Simulate a federation, as `fedcams run` does, and write a run directory.

    The objects may be defined in a script or a notebook. All but the Datasets are copied, so the
    run doesn't modify them. A run on a CPU also copies them to worker processes, which may import
    modules afresh; "engine=inprocess" prevents that. The caller's random generators, signal
    handlers, threads and child processes are left as they were. Calls can't overlap in time.

    Args:
        *overrides: Settings as on the command line, such as "rounds=20" or "output=runs/a".
            `fedcams run --show` lists them.
        model: An `nn.Module` with the initial weights, which is not modified. Or a class or
            function that builds one from the seed; it may take `in_features` and `out_features`.
        clients: A list of Datasets, one for each client, or a dictionary of them by name. Or one
            Dataset, which `partition=` and `clients.total=` split. An item is (input, target).
        test: The test Dataset for `clients`. Without it, `data.holdout` (0.2) of their items.
        strategy: An `Algorithm`. "strategy.NAME=VALUE" overrides one of its fields.
        compression: A `Scheme`, or a `Codec` for the upload alone.
        aggregation: An `Aggregator`, in place of the weighted mean.
        task: A subclass of `Task`, for a custom forward pass, loss or metrics.
            "+task.NAME=VALUE" sets one of its fields.
        callback: Gets each round's row of metrics, in the calling thread, once that round is
            saved. If it returns True, the run ends there.
        resume: Continue the run in "output=DIRECTORY", if there is one. Pass the same objects.
        config_dir: A directory with further choices, as GROUP/NAME.yaml.
        verbose: Show the log and the progress, as the command does.

    Returns:
        A `SimulationResult`, with `output_directory`, `metrics` and `model`.

    Raises:
        ValueError: A setting or the data can't be used. Nothing has been written.
        TypeError: An object has the wrong type.
        RuntimeError: Training diverged, or a client failed. Earlier rounds are saved.

    Example:
        result = fedcams.run_simulation(
            "strategy=fedcm", "rounds=20", model=Net(), clients=[data_a, data_b], test=test_data
        )
        result.metrics[-1]["test_accuracy"], result.model.predict(inputs).labels
    """
    choices: dict[str, Any] = {"model": model, "strategy": strategy, "compression": compression}
    choices |= {"aggregation": aggregation, "task": task}
    with register_objects(overrides, choices, clients, test, config_dir) as objects:
        settings = compose(objects.overrides, objects.config_directory)
    if resume and settings.output is None:
        raise SettingsError("resume=True needs the run's directory: add 'output=DIRECTORY'")
    summary = simulate_settings(
        settings, objects.targets, callback=callback, resume=resume, verbose=verbose
    )
    with _preserve_process_state([settings]):
        from fedcams.trained import load_model  # The commands don't need its imports.

        trained_model = None
        if not settings.local.personalized_parameters:
            trained_model = load_model(summary.directory, device=settings.device, trust_code=True)
    lines = (summary.directory / "metrics.jsonl").read_text().splitlines()
    # While the result exists, `load_model` finds these by name.
    targets = [objects.targets.get(group["_target_"]) for group in (settings.model, settings.task)]
    return SimulationResult(
        summary.directory, [*map(json.loads, lines)], cast("TrainedModel", trained_model), targets
    )


def simulate_settings(
    settings: Settings,
    targets: Mapping[str, object] | None = None,
    *,
    callback: Callable[[Record], object] | None = None,
    resume: bool = False,
    verbose: bool = False,
) -> Summary:
    with (
        _preserve_process_state([settings]),
        show_log() if verbose else nullcontext(),
        closing(Engine([settings], targets)) as engine,
    ):
        with observe_run(settings, verbose=verbose) as observers:
            summary = simulate(
                settings, engine.connect, observers, resume=resume, callback=callback
            )
        if verbose:
            print(format_result(summary), flush=True)
        return summary


def run_sweep(
    *overrides: str,
    model: Model | Sequence[Model | str] | None = None,
    clients: Clients | None = None,
    test: Any = None,
    strategy: Strategy | Sequence[Strategy | str] | None = None,
    compression: Compression | Sequence[Compression | str] | None = None,
    aggregation: Aggregation | Sequence[Aggregation | str] | None = None,
    task: TaskLike | Sequence[TaskLike | str] | None = None,
    ablation: str | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    verbose: bool = False,
) -> SweepResult:
    """Run every combination of settings, as `fedcams run -m` does.

    The same call again skips finished runs and resumes the others. A run that fails is logged, and
    doesn't stop the rest. Objects with other attributes, weights or items give other runs. An edit
    of a class does not: it is logged, and needs another "output=DIRECTORY".

    Args:
        *overrides: Settings, where commas list the values to sweep, as in "seed=0,1,2".
        model, strategy, compression, aggregation, task: An object as for `run_simulation`, or a
            list to sweep, of objects and names of built-in choices.
        clients, test, config_dir, verbose: As for `run_simulation`.
        ablation: The name of one of the sweeps of the preset in "experiment=NAME".

    Returns:
        A `SweepResult`, with `output_directory`, `runs` and `failures`.

    Raises:
        ValueError: Some run's settings or data can't be used. No run has started.

    Example:
        sweep = fedcams.run_sweep("seed=0,1,2", strategy=[MyAlgorithm(), "fedcams"])
        report = fedcams.report.build_report([sweep.output_directory])
    """
    choices: dict[str, Any] = {"model": model, "strategy": strategy, "compression": compression}
    choices |= {"aggregation": aggregation, "task": task}
    with register_objects(overrides, choices, clients, test, config_dir, is_sweep=True) as objects:
        sweep = plan_sweep(objects.overrides, objects.config_directory, ablation)
    return simulate_sweep(sweep, objects.targets, verbose=verbose)


def simulate_sweep(
    sweep: Sweep, targets: Mapping[str, object] | None = None, *, verbose: bool = False
) -> SweepResult:
    all_settings = [member.settings for member in sweep.members]
    result = SweepResult(sweep.directory, {}, {})
    with (
        _preserve_process_state(all_settings),
        show_log() if verbose else nullcontext(),
        closing(Engine(all_settings, targets)) as engine,
    ):
        _validate_sweep(sweep)
        log.info("Runs in this sweep: %d, in %s", len(sweep.members), sweep.directory)
        # Runs that can share workers are consecutive.
        keys = list(dict.fromkeys(map(get_placement_key, all_settings)))
        members = sorted(sweep.members, key=lambda m: keys.index(get_placement_key(m.settings)))
        remaining = {f"[{n}/{len(members)}] {m.name}".rstrip(): m for n, m in enumerate(members, 1)}

        def finish_member(heading: str, status: str) -> None:
            member = remaining.pop(heading)
            result.runs[_get_member_name(member)] = member.directory
            if verbose:
                print(f"{heading}: {status}", flush=True)

        try:
            run_in_parallel(remaining, finish_member)
            for heading, member in list(remaining.items()):
                log.info("%s", heading)
                if status := _run_member(member, engine, result.failures, verbose=verbose):
                    finish_member(heading, status)
        except KeyboardInterrupt as stop:
            stop.__notes__ = ["The same command continues the sweep."]
            raise
    names = map(_get_member_name, members)  # Parallel runs finish in any order.
    return dataclasses.replace(result, runs={n: result.runs[n] for n in names if n in result.runs})


def _get_member_name(member: Member) -> str:
    return member.name or str(member.directory)


def _run_member(
    member: Member, engine: Engine, failures: dict[str, Exception], *, verbose: bool
) -> str | None:
    """Return the run's status, or add its error to `failures`."""
    try:
        with observe_run(member.settings, verbose=verbose) as observers:
            summary = simulate(member.settings, engine.connect, observers, resume=True)
    except Exception as error:
        # Any other type is a fault in code, perhaps the user's, and needs its traceback.
        is_expected = isinstance(error, ValueError | OSError | RuntimeError)
        log.error("error: %s", error, exc_info=not is_expected or "FEDCAMS_TRACEBACK" in os.environ)
        # Its frames hold the run's tensors.
        failures[_get_member_name(member)] = error.with_traceback(None)
        return None
    return format_status(summary) + ("" if summary.has_trained else " (finished earlier)")


def _validate_sweep(sweep: Sweep) -> None:
    """Build all that each run would. Each distinct workload is loaded once."""
    loaded_keys = set()
    for member in sweep.members:
        settings = dataclasses.replace(member.settings, output=None)
        components = (settings.data, settings.model, settings.task, settings.partition)
        key = repr((*components, settings.clients.total))
        try:
            build_tracker(settings)
            if (member.directory / "description.json").exists():
                continue  # It has started, and continues with its stored description.
            if key in loaded_keys:
                with ExitStack() as exits:
                    Run(settings, exits, resume=False)
            else:
                load_new_run(settings)
                loaded_keys.add(key)
        except Exception as error:
            error.add_note(format_not_started(member.name))
            raise


@contextmanager
def _preserve_process_state(all_settings: Sequence[Settings]) -> Iterator[None]:
    """Restore the process-wide state that a run or Ray changes."""

    def get_environment() -> dict[str, str]:
        return {k: v for k, v in os.environ.items() if k.startswith(_ENVIRONMENT_PREFIXES)}

    environment, thread_count, cudnn = (
        get_environment(),
        torch.get_num_threads(),
        torch.backends.cudnn,
    )
    flags = sys.excepthook, cudnn.deterministic, cudnn.benchmark
    kinds = {choose_device(settings.device).type for settings in all_settings} - {"cpu"}
    if not _run_lock.acquire(blocking=False):
        raise RuntimeError("another simulation is running in this process: use one process each")
    try:
        with ExitStack() as exits:
            exits.callback(random.setstate, random.getstate())
            exits.callback(np.random.set_state, np.random.get_state())
            exits.enter_context(torch.random.fork_rng([]))
            for kind in kinds:
                indices = range(torch.get_device_module(kind).device_count())
                exits.enter_context(torch.random.fork_rng(indices, device_type=kind))
            # The caller may be under `no_grad` or `inference_mode`.
            with torch.inference_mode(False), torch.enable_grad():
                yield
    finally:
        _run_lock.release()
        torch.set_num_threads(thread_count)
        sys.excepthook, cudnn.deterministic, cudnn.benchmark = flags
        for key in get_environment().keys() - environment.keys():
            del os.environ[key]
        os.environ.update(environment)
        clear_data_cache()
        release_freed_memory()
