"""What `privacy.epsilon` requires of a run's settings, and adds to its session and its rows."""

import logging
import math

from conf.schema import Settings, SettingsError
from server_app.progress import Record
from strategies.algorithm import Algorithm
from workloads.source import Source, require_private_source

log = logging.getLogger("fedcams")

_ROUND_COUNT_DEVIATIONS = 3


def check_privacy_settings(settings: Settings, algorithm: Algorithm, source: Source) -> None:
    privacy = settings.privacy
    if privacy.max_total_epsilon is not None:
        raise SettingsError(
            "privacy.max_total_epsilon is each site's own limit: give it to `fedcams node`. "
            "privacy.epsilon limits one run"
        )
    if privacy.epsilon is None:
        if privacy.unit == "client":
            raise SettingsError("privacy.unit=client needs privacy.epsilon")
        return
    if settings.requires_site_scores:
        raise SettingsError(
            "privacy.epsilon withholds the clients' scores, which eval.where=sites, "
            "eval.local_baselines and local.personalized_parameters need"
        )
    require_private_source(source)
    if privacy.unit == "client":
        _check_client_privacy(settings, algorithm)


def _check_client_privacy(settings: Settings, algorithm: Algorithm) -> None:
    conflicts = {
        f"strategy={settings.strategy['name']}, which needs more of the updates than their sum": (
            algorithm.remembers or algorithm.side_weight(1, 1)
        ),
        "aggregation= or attack=, which replace the noisy mean": (
            "_target_" in settings.aggregation | settings.attack
        ),
        "privacy.secure_aggregation=true, because the server clips each update": (
            settings.privacy.secure_aggregation is True
        ),
    }
    for description, has_conflict in conflicts.items():
        if has_conflict:
            raise SettingsError(f"privacy.unit=client can't run with {description}")


def require_calibrated_rounds(stored: Settings, new: Settings) -> None:
    if new.privacy.epsilon is not None and new.rounds != stored.rounds:
        raise SettingsError(
            f"rounds={new.rounds}, but this run's noise is calibrated to spend privacy.epsilon="
            f"{new.privacy.epsilon:g} in {stored.rounds} rounds. To train further with a new "
            f"budget, start another run with model.weights={new.output}"
        )


def check_private_deployment(settings: Settings, *, has_data: bool) -> None:
    """`has_data` says that the server has test data. Call it before the wait for the sites."""
    if settings.privacy.unit == "client":
        raise SettingsError(
            "privacy.unit=client is for simulations, because it trusts the server with each update"
        )
    if settings.privacy.epsilon is None or has_data:
        return
    data = settings.data
    has_outputs = data.get("classes") or data.get("label_range") or settings.model.get("weights")
    if data.get("name") in ("csv", "folder", "hf") and not has_outputs:
        raise SettingsError(
            "under privacy.epsilon sites don't report their labels: set data.classes=[...] or, for "
            "a table's regression, data.label_range=[LOW,HIGH]"
        )
    log.warning(
        "Under privacy.epsilon sites send no scores. To see some, give the server test data with "
        "data.path"
    )


def count_max_client_rounds(settings: Settings) -> int | None:
    """Return a number of rounds that few clients are drawn more often than."""
    if not settings.privacy.protects_examples:
        return None
    rate = settings.clients.max_cohort_size / settings.clients.total
    mean = settings.rounds * rate
    margin = _ROUND_COUNT_DEVIATIONS * math.sqrt(mean * (1 - rate))
    return min(settings.rounds, math.ceil(mean + margin))


def to_private_row(row: Record, epsilon: float) -> Record:
    """Add `epsilon`, and remove the training losses, for which private clients send 0."""
    for statistics in row.get("site_statistics", {}).values():
        statistics.pop("train_loss", None)
    return {key: value for key, value in row.items() if key != "train_loss"} | {"epsilon": epsilon}
