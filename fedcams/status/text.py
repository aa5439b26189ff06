"""A status as text for a terminal."""

import time
from collections.abc import Callable

from fedcams.status.model import SiteStatus, Status
from server_app.progress import format_bytes, format_duration, format_scores
from strategies.round.wire import sanitize_text

_HEADER = ("Site", "Activity", "Last contact", "Time", "Up", "Down", "Missed", "Loss", "Score")


def format_status_text(status: Status) -> str:
    lines = [status.directory, status.state + (f": {status.reason}" if status.reason else "")]
    if status.rounds is not None:
        parts = [f"round {status.round:,} of {status.rounds:,}"]
        if status.last_round_time is not None:
            parts[0] += f", {_format_age(status.last_round_time)} ago"
        if status.seconds_per_round is not None:
            parts.append(f"{format_duration(status.seconds_per_round)} a round")
        if status.remaining_seconds:
            parts.append(f"{format_duration(status.remaining_seconds)} remaining")
        lines.append(
            "; ".join([*parts, *([format_scores(status.scores)] if status.scores else [])])
        )
    epsilons = {
        "spent in this run": status.epsilon,
        "allotted to all runs": status.total_epsilon,
        "at most": status.max_total_epsilon,
    }
    if parts := [f"{value:.3g} {text}" for text, value in epsilons.items() if value is not None]:
        lines.append(f"Epsilon: {', '.join(parts)}")
    if status.model_directory:
        lines.append(f"The model is in {status.model_directory}")
    if status.sites:
        slowest_first = sorted(status.sites.items(), key=lambda item: -(item[1].seconds or 0))
        rows = [_HEADER, *(_format_site(name, site) for name, site in slowest_first)]
        columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        lines += ["", *("  ".join(row).rstrip() for row in zip(*padded, strict=True))]
    return "\n".join(lines)


def _format_age(timestamp: float) -> str:
    return format_duration(max(0, time.time() - timestamp))


def _format_site(name: str, site: SiteStatus) -> tuple[str, ...]:
    def format_optional(value: float | None, format_value: Callable[[float], str]) -> str:
        return "-" if value is None else format_value(value)

    activity = "has the model" if site.has_model else site.activity or "-"
    if site.busy_since is not None:
        activity += f" for {_format_age(site.busy_since)}"
    cells = (
        name,
        activity,
        format_optional(site.last_contact, lambda value: f"{_format_age(value)} ago"),
        format_optional(site.seconds, format_duration),
        format_optional(site.bytes_up, format_bytes),
        format_optional(site.bytes_down, format_bytes),
        format_optional(site.missed_rounds, str),
        format_optional(site.train_loss, "{:.4g}".format),
        format_scores(site.scores) if site.scores else "-",
    )
    return tuple(map(sanitize_text, cells))
