"""Finds, from the rows of metrics.jsonl, the sites that a robust rule keeps discounting."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from server_app.coverage import join_names

_MIN_ROUND_COUNT = 3


@dataclass
class DiscountCounts:
    _discounted: Counter[str] = field(default_factory=Counter)
    _answered: Counter[str] = field(default_factory=Counter)

    def add_row(self, row: Mapping[str, Any]) -> None:
        self._discounted.update(row["discounted"])
        self._answered.update(row["answered"])

    def find_sites(self) -> dict[str, int]:
        """Return the count of each site discounted in most of its rounds, the highest first."""
        return {
            site: count
            for site, count in self._discounted.most_common()
            if count >= _MIN_ROUND_COUNT and 2 * count > self._answered[site]
        }

    def describe_sites(self) -> str:
        counts = self.find_sites().items()
        return join_names(
            [f"{site} in {n:,} of {self._answered[site]:,} rounds" for site, n in counts]
        )
