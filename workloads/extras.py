"""The error for a missing optional dependency."""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from urllib.parse import unquote, urlsplit


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into an error with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{feature} needs {error.name}. {_format_advice(extra)}") from error


def _format_advice(extra: str) -> str:
    if "FEDCAMS_IMAGE" in os.environ:  # The Dockerfile sets it.
        return "Build the image with LOCK=requirements/extras.txt"
    command = shlex.join([sys.executable, "-m", "pip", "install", *_get_requirement(extra)])
    return f"Install it with: {command}"


def _get_requirement(extra: str) -> list[str]:
    """Use the project's path: on a package index, anyone could register its name."""
    for installed in distributions(name="fedcams"):
        direct_url = json.loads(installed.read_text("direct_url.json") or "{}")
        if "dir_info" in direct_url:
            editable = ["-e"] if direct_url["dir_info"].get("editable") else []
            return [*editable, f"{unquote(urlsplit(direct_url['url']).path)}[{extra}]"]
    return [f"/path/to/the/project[{extra}]"]
