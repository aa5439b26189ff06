"""Read summary.json, which describes the model in a run's model.safetensors."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1 + 1e-6)]


class CalibrationBin(msgspec.Struct, frozen=True):
    """The mean predicted probability and the observed frequency of `count` test examples."""

    count: Count
    predicted: Probability | None = None
    observed: Probability | None = None

    def __post_init__(self) -> None:
        if self.count and (self.predicted is None or self.observed is None):
            raise ValueError(f"a bin with count={self.count} needs `predicted` and `observed`")


class ModelSummary(msgspec.Struct, frozen=True):
    """The scores of the model of `round`. A score that wasn't finite is NaN.

    Attributes:
        scores: Each `test_NAME`, pooled over the sites.
        sites: For each site, its `examples`, each `test_NAME` and each `local_NAME`.
        confusion: Counts, with a row for each true class and a column for each predicted one.
    """

    round: Count
    last_round: Count | None = None
    stopped_early: bool = False
    scores: dict[str, float] = {}
    sites: dict[str, dict[str, float]] = {}
    missing_sites: list[str] = []
    missing_sites_by_metric: dict[str, list[str]] = {}
    confusion: list[list[Count]] | None = None
    calibration: list[CalibrationBin] | None = None

    def __post_init__(self) -> None:
        if self.last_round is not None and self.round > self.last_round:
            raise ValueError(f"round={self.round} is after last_round={self.last_round}")
        if any(len(row) != len(self.confusion or ()) for row in self.confusion or ()):
            raise ValueError("`confusion` is not a square matrix")
        for name, scores in self.sites.items():
            if not 0 <= scores.get("examples", 0) < 2**53:
                raise ValueError(f"site {name!r} has examples={scores['examples']}")


def read_summary(directory: Path, round_count: int) -> ModelSummary | None:
    """Return None if there is no summary, or a resume has since changed the `round_count`."""
    path = directory / "summary.json"
    if not path.exists():
        return None
    try:
        document = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        sites = msgspec.convert(document.get("sites") or {}, dict[str, dict[str, Any]])
        document["scores"] = _extract_numbers(document, ("test_",))
        document["sites"] = {
            name: _extract_numbers(site, ("test_", "local_", "examples"))
            for name, site in sites.items()
        }
        summary = msgspec.convert(document, ModelSummary)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{path} can't be read: {error}. Restore it, or remove it to report from metrics.jsonl."
        ) from error
    return summary if (summary.last_round or summary.round) == round_count else None


def _extract_numbers(document: dict[str, Any], prefixes: tuple[str, ...]) -> dict[str, float]:
    numbers = {}
    for key, value in document.items():
        if key.startswith(prefixes):
            if value is not None and type(value) not in (int, float):
                raise ValueError(f"{key!r} is a {type(value).__name__}, not a number")
            numbers[key] = float(value) if value is not None and math.isfinite(value) else math.nan
    return numbers
