"""A sweep's runs side by side, each in a forked process that shares the loaded data.

That needs no messages, and leaves no core idle between rounds.
"""

import dataclasses
import logging
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import wait

from conf.schema import Settings
from conf.sweep import Member
from conf.typed import create_builder
from fedcams.cli import unwind_on_sigterm
from fedcams.engine import can_fork, connect_in_process, count_cpu_workers, get_cohort_size
from server_app.progress import ProgressLogger, format_status
from server_app.run import Run
from server_app.simulation import simulate
from transport.fork import ForkedProcess
from transport.ray_local import uses_ray_cluster
from workloads.cores import get_threads_per_process
from workloads.source import Description
from workloads.workload import has_fork_safe_data

log = logging.getLogger("fedcams")

_STATUS_LEVEL = logging.CRITICAL + 1


def load_new_run(settings: Settings) -> Description:
    """Build a run's model, data and partitions. Return its description."""
    with ExitStack() as exits:
        run = Run(dataclasses.replace(settings, output=None), exits, resume=False)
        description = run.describe_data({"server": run.source.survey()})
        run.build_workload(description).create_partitions(settings.clients.total)
    return description


def run_in_parallel(members: Mapping[str, Member], finish: Callable[[str, str], None]) -> None:
    """Run those new `members` that can fill the cores, and call `finish(heading, status)` for each.

    A run that fails here keeps its checkpoints, and is left to the caller like all others.
    """
    groups: dict[int, list[str]] = {}
    for heading, member in members.items():
        settings = member.settings
        # Trackers' clients and Ray have threads and connections, which a fork would break.
        is_local = "_target_" not in settings.tracking and not uses_ray_cluster()
        if is_local and can_fork(settings) and not (member.directory / "config.yaml").exists():
            thread_count = settings.threads or get_threads_per_process(get_cohort_size(settings))
            groups.setdefault(thread_count, []).append(heading)
    for thread_count, headings in groups.items():
        if (process_count := count_cpu_workers(thread_count)) > 1:
            # The remainder is quicker with all cores on one run.
            selected = headings[: len(headings) // process_count * process_count]
            _run_group([(h, members[h].settings) for h in selected], process_count, finish)


def _run_group(
    runs: Sequence[tuple[str, Settings]], process_count: int, finish: Callable[[str, str], None]
) -> None:
    running: dict[ForkedProcess, str] = {}
    statuses: dict[str, str] = {}

    def wait_for_exits(max_count: int) -> None:
        while len(running) > max_count:
            ready = wait([process.pipe for process in running])
            for process in [process for process in running if process.pipe in ready]:
                heading = running[process]
                if (line := process.read_log_line()) is None:
                    del running[process]
                    process.close()
                    if heading in statuses:
                        finish(heading, statuses[heading])
                elif line[0] == _STATUS_LEVEL:
                    statuses[heading] = line[1]
                else:
                    log.log(line[0], "%s: %s", heading, line[1])

    try:
        for heading, settings in runs:
            try:
                description, build = load_new_run(settings), create_builder(settings)
                # A source that doesn't equal its copy would load its data again.
                if not has_fork_safe_data() or build("data") != build("data"):
                    break
                wait_for_exits(process_count - 1)
                running[ForkedProcess(partial(_run_member, settings, description))] = heading
            except (ValueError, OSError, RuntimeError) as error:
                log.info("The remaining runs go one at a time: %s", error)
                break
        wait_for_exits(0)
    finally:
        try:
            for process in running:
                process.send_signal(signal.SIGTERM)
            wait_for_exits(0)
        finally:
            for process in running:
                process.close()


def _run_member(settings: Settings, description: Description) -> None:
    unwind_on_sigterm()
    try:
        summary = simulate(
            settings,
            connect_in_process,
            [ProgressLogger()],
            description=description,
            shares_cores=True,
        )
    except Exception as error:
        log.info("It will continue alone, after an error: %s", str(error).partition("\n")[0])
    else:
        log.log(_STATUS_LEVEL, "%s", format_status(summary))
