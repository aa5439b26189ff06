"""Hugging Face's and Flower's libraries, imported with their telemetry disabled."""

import os
import re
from typing import Any

from workloads.extras import require_extra
from workloads.source import Description
from workloads.versions import get_model_pins


def _disable_telemetry() -> None:
    """The libraries read these as they are imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Otherwise transformers sends the name of a model without safetensors weights to a conversion
    # service, and loads the weights of an unreviewed pull request.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def import_transformers() -> Any:
    _disable_telemetry()
    with require_extra("hf", "A Hugging Face model"):
        import transformers
    # It would warn of the new head on every node. workloads.models.hf checks the load report.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def import_datasets() -> tuple[Any, Any]:
    """Return the modules `datasets` and `flwr_datasets`."""
    _disable_telemetry()
    with require_extra("hf", "data=hf"):
        import datasets
        import flwr_datasets
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Even local files would be counted online.
    return datasets, flwr_datasets


def resolve_commit(name: str, revision: str | None) -> str | None:
    """Return the commit that a Hub model's `revision` points to, or None for a directory."""
    if os.path.isdir(name):
        return None
    utilities = import_transformers().utils
    config_path = utilities.cached_file(name, "config.json", revision=revision)
    commit: str | None = utilities.extract_commit_hash(config_path, None)
    return commit


def get_pinned_revision(description: Description, name: str) -> str | None:
    """Return the commit of the Hub model `name` that the run began with, if it stored one."""
    pins = get_model_pins(description)
    # At a site the description comes from the server, which may not name a branch or a path.
    commit = str(pins.get("commit"))
    is_pinned = pins.get("pretrained") == name and re.fullmatch("[0-9a-f]{40}", commit)
    return commit if is_pinned else None
