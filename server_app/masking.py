"""Whether a run has secure aggregation, and why not."""

import logging

import torch

from compression.scheme import Scheme
from conf.schema import DEFAULT_MIN_COHORT_SIZE, Settings, SettingsError
from strategies.algorithm import Algorithm
from strategies.round.secure.summands import SingleClientError, SummedCohort, has_side_sum

log = logging.getLogger("fedcams")


def find_masking_obstacle(
    settings: Settings, algorithm: Algorithm, scheme: Scheme, *, is_simulated: bool
) -> str | None:
    """Return why a new run with these settings is not masked, or None if it is."""
    mode, clients = settings.privacy.secure_aggregation, settings.clients
    if mode is False or (mode == "auto" and is_simulated):
        return "privacy.secure_aggregation=false"
    if "_target_" in settings.aggregation:
        return f"aggregation={settings.aggregation['name']} needs each site's update"
    if scheme.for_masked_uploads() is None:
        return (
            f"compression={settings.compression['name']} can't be summed under masks, as none and "
            "twoway can"
        )
    if not algorithm.uses_weighted_means and (error := _probe_algorithm(algorithm)):
        return str(error)
    if mode == "auto" and clients.total < DEFAULT_MIN_COHORT_SIZE:
        return f"there are fewer than {DEFAULT_MIN_COHORT_SIZE} sites"
    return find_cohort_obstacle(settings)


def find_cohort_obstacle(settings: Settings) -> str | None:
    size, min_size = settings.clients.max_cohort_size, get_min_cohort_size(settings)
    if size < min_size:
        return f"a cohort of {size} is below privacy.min_cohort_size={min_size}"
    return None


def _probe_algorithm(algorithm: Algorithm) -> SingleClientError | None:
    x = torch.linspace(1, 2, 8)
    cohort = SummedCohort(mean=x / 100, side_sum=x, total_weight=30.0, size=3, population=3)
    try:
        algorithm.step(x, algorithm.init(x), cohort, 1)
    except SingleClientError as error:
        return error
    except Exception:  # A user's algorithm may fit only its own model. A real round checks again.
        return None
    return None


def get_min_cohort_size(settings: Settings) -> int:
    """With `auto`, three sites continue if one is offline, as they do without masks."""
    if settings.privacy.min_cohort_size is not None:
        return settings.privacy.min_cohort_size
    is_required = settings.privacy.secure_aggregation is True
    has_enough_sites = settings.clients.max_cohort_size >= DEFAULT_MIN_COHORT_SIZE
    return DEFAULT_MIN_COHORT_SIZE if is_required and has_enough_sites else 2


def require_masks_if_set(settings: Settings, obstacle: str | None) -> None:
    if obstacle is not None and settings.privacy.secure_aggregation is True:
        raise SettingsError(f"privacy.secure_aggregation=true can't be met: {obstacle}")


def log_masking(settings: Settings, algorithm: Algorithm, obstacle: str | None) -> None:
    if obstacle is not None:
        log.warning("Each site's update is visible to the server: %s", obstacle)
        return
    log.info("Secure aggregation is on: the server learns only each cohort's sum")
    if has_side_sum(algorithm) and not (settings.local.steps and settings.weighting == "uniform"):
        log.warning(
            "strategy=%s needs two sums with different weights, which together isolate a site if "
            "all others are alike in size. weighting=uniform with local.steps prevents that",
            settings.strategy["name"],
        )
