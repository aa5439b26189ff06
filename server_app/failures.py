"""What a run does and says when it stops early."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from conf.schema import Settings
from conf.typed import OBJECT_PREFIX, create_builder
from server_app.progress import Summary
from strategies.round.server import Diverged
from workloads.device import is_out_of_memory
from workloads.source import Description
from workloads.workload import build_model


@contextmanager
def explain_early_stop(summary: Summary) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        path, round = summary.directory, summary.round
        advice = f" Continue with: fedcams resume {shlex.quote(str(path))}"
        if isinstance(error, Diverged):
            advice = ""
            with suppress(OSError):  # That round has no metrics, so a report reads this file.
                (path / "diverged").write_text(str(round + 1))
        elif OBJECT_PREFIX in repr(summary.settings):
            advice = " Continue with that `output` and resume=True."
        error.add_note(f"Round {round} is saved in {shlex.quote(str(path))}.{advice}")
        raise


@contextmanager
def explain_memory_errors(settings: Settings, description: Description) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        size = ""
        with suppress(Exception), torch.device("meta"):  # A custom model may need real tensors.
            count = sum(
                p.numel() for p in build_model(create_builder(settings), description).parameters()
            )
            size = (
                f" The model has {count:,} parameters, or {4 * count / 1e6:,.0f} MB in float32, "
                "and a run holds about ten copies of it beside a batch's activations."
            )
        raise RuntimeError(f"the run is out of memory.{size} The cause: {error}") from error


@contextmanager
def run_on_exit(action: Callable[[], None]) -> Iterator[None]:
    """Like `finally`, but a full disk in `action` doesn't hide why the run stopped."""
    try:
        yield
    except BaseException:
        with suppress(OSError):
            action()
        raise
    action()
