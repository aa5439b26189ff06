"""A run whose clients are sites with machines of their own."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from conf.schema import Settings, SettingsError
from conf.typed import resolve
from server_app.clients.sites import SiteDispatcher
from server_app.masking import get_min_cohort_size, log_masking
from server_app.private_run import check_private_deployment
from server_app.progress import Summary
from server_app.recorder import Observer, ServerEvaluation
from server_app.run import Run
from storage.status_file import ServerStatus, publish_status, read_status
from strategies.round.wire import Notice
from transport.base import Transport
from workloads.source import Description, Misfit, Survey

log = logging.getLogger("fedcams")

# No codec needs more than an index and a float for each value.
_MAX_BYTES_PER_VALUE = 12


def deploy(
    settings: Settings,
    connect: Callable[[], Transport],
    observers: Sequence[Observer] = (),
    *,
    resume: bool = False,
    base: Path | None = None,
    connection_info: Mapping[str, str | None] | None = None,
    state_directory: Path | None = None,
    on_finish: Callable[[Summary], object] = lambda _: None,
    stay: bool = False,
) -> Summary:
    """`connection_info` is kept in the run's deployment.json, for `fedcams resume` to reuse.

    `state_directory` gets a copy of status.json, also before the run has a directory. With
    `stay`, this never returns: after `on_finish` it sends the model to each site that connects.
    """
    with ExitStack() as exits:
        run = Run(settings, exits, resume=resume, is_simulated=False)
        run.require_continuable(None)
        if settings.threads is not None:
            torch.set_num_threads(settings.threads)
        has_data = not settings.requires_site_scores and run.source.has_local_data()
        if settings.eval.where == "server" and not has_data:
            raise SettingsError("eval.where=server, but the server has no data: set data.path")
        stored_names = run.stored.metadata.sites if run.stored else None
        check_private_deployment(settings, has_data=has_data)
        _check_before_waiting(settings, is_new_run=run.stored is None)
        server_surveys = (
            {"(server)": run.source.survey()} if has_data and run.stored is None else {}
        )
        sites = SiteDispatcher(connect(), settings, stored_names or ())
        sites.registry.set_unmasked_reason(run.masking_obstacle)
        # A new run with `auto` decides when the sites have introduced themselves.
        is_undecided = run.stored is None and settings.privacy.secure_aggregation == "auto"
        if run.masking_obstacle is None and not is_undecided:
            sites.require_masks(get_min_cohort_size(settings))
        status_directories = [state_directory] if state_directory else []
        status_directories += [Path(str(settings.output))] if run.stored else []
        get_status = _create_status_getter(run, sites, state_directory)
        exits.enter_context(publish_status(get_status, status_directories))
        if not run.summary.is_finished:
            sites.wait_for_sites()
        if run.masking_obstacle is None and is_undecided:
            run.masking_obstacle = sites.registry.find_key_obstacle(sites.names)
            sites.registry.set_unmasked_reason(run.masking_obstacle)
            if run.masking_obstacle is None:
                sites.require_masks(get_min_cohort_size(settings))
        workload = run.build_workload(
            run.get_stored_description() or _describe_data(run, sites, server_surveys)
        )
        if sites.registry.membership is not None:
            values = sum(tensor.numel() for tensor in workload.model.copy_state_dict().values())
            sites.registry.membership.limit_reply_bytes(_MAX_BYTES_PER_VALUE * values)
        server_evaluates = has_data and workload.data.test is not None
        directory = run.open_directory(
            data=None, sites=list(sites.names), base=base or Path.cwd(), has_data=server_evaluates
        )
        directory.write_json("deployment.json", connection_info or {})
        status_directories += [] if directory.path in status_directories else [directory.path]
        log_masking(settings, run.algorithm, run.masking_obstacle)
        if run.finish_if_complete():
            log.info("This run is finished. For more rounds raise `rounds`")
            sites.wait_for_reconnections()
        else:
            run.run_rounds(
                sites,
                observers,
                evaluation=ServerEvaluation() if server_evaluates else None,
                clients=None,
            )
        is_model_new = run.summary.has_trained and server_evaluates
        ready_names = run.summary.evaluated_row["answered"] if is_model_new else ()
        served_nodes = _finish_sites(run, sites, sites.list_member_clients(), ready_names)
        on_finish(run.summary)
        while stay:
            served_nodes |= _finish_sites(run, sites, sites.wait_for_new_nodes(served_nodes))
        return run.summary


def _finish_sites(
    run: Run, sites: SiteDispatcher, clients: Sequence[int], ready_names: Sequence[str] = ()
) -> set[int]:
    """Send the model and the final notice. Return the nodes that they were sent to."""
    nodes = sites.registry.nodes
    site_nodes = {name: nodes[name] for name in (sites.names[c] for c in clients) if name in nodes}
    delivery = run.create_delivery(clients, list(map(sites.names.index, ready_names)))
    sites.deliver_model(delivery)
    delivery.record_results(run.directory, sites.names, run.summary.round)
    # A node that reconnected meanwhile keeps waiting, so that it can still get the model.
    names = [name for name, node in site_nodes.items() if nodes.get(name) == node]
    sites.send_notices(dict.fromkeys(names, Notice("The run is finished.", final=True)))
    return set(site_nodes.values())


def _create_status_getter(
    run: Run, sites: SiteDispatcher, state_directory: Path | None
) -> Callable[[], ServerStatus]:
    start_time = time.time()
    previous = read_status(Path(str(run.settings.output))) if run.stored else None
    previous_sites = previous.sites if isinstance(previous, ServerStatus) else {}

    def get_status() -> ServerStatus:
        clock_offset, wait, output = time.time() - time.monotonic(), sites.quorum_wait, None
        activities = sites.list_activities(clock_offset)
        for name in activities.keys() & previous_sites.keys():
            site = activities[name]
            site.last_contact = site.last_contact or previous_sites[name].last_contact
        if run.settings.output is not None:
            output = Path(run.settings.output)
            # Relative, because a container and its host mount the directory at different paths.
            if state_directory and output.is_relative_to(state_directory):
                output = output.relative_to(state_directory)
        return ServerStatus(
            start_time=start_time,
            run_directory=str(output) if output else None,
            rounds=run.settings.rounds,
            sites=activities,
            waiting_for=wait[0] if wait else None,
            waiting_since=wait[1] + clock_offset if wait else None,
        )

    return get_status


def _check_before_waiting(settings: Settings, *, is_new_run: bool) -> None:
    """The model is built only when the sites have connected, which may take an hour."""
    resolve("model", settings.model["_target_"])
    paths = {"data.path": settings.data.get("path")}
    paths["model.weights"] = settings.model.get("weights") if is_new_run else None
    for key, path in paths.items():
        if path is not None and not Path(path).exists():
            raise SettingsError(f"{key}={path} does not exist")


def _describe_data(
    run: Run, sites: SiteDispatcher, server_surveys: dict[str, Survey]
) -> Description:
    received = sites.registry.surveys
    surveys = {site: received[site] for site in sites.names if site in received} | server_surveys
    try:
        return run.describe_data(surveys)
    except Misfit as misfit:
        sites.send_notices(
            {
                site: Notice(f"This site's data doesn't fit the federation's: {reason}"[:4000])
                for site, reason in misfit.reasons.items()
            }
        )
        raise
