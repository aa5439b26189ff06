"""The privacy settings that data=csv and data=hf share, because both have named columns."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import polars as pl

from workloads.data.agreement import create_holdout_mask, format_list
from workloads.data.class_names import NamedClasses, hold_out_people
from workloads.data.people import assign_person_ids, detect_people
from workloads.data.personal_values import match_contacts
from workloads.data.table.reading import normalize_column_name
from workloads.source import DataError

log = logging.getLogger("fedcams")


@dataclass(frozen=True)
class RowPeople:
    """The people in a site's rows. None stands for a different person in each row."""

    column: str | None = None
    ids: np.ndarray | None = None
    """Each row's person, for `data.min_count`."""
    split_ids: np.ndarray | None = None
    """Each row's person, for the held-out split."""
    personal_columns: frozenset[str] = frozenset()

    def count(self, rows: np.ndarray) -> int:
        """Return the number of people in the rows with the indices `rows`."""
        return len(rows) if self.ids is None else int(np.count_nonzero(np.bincount(self.ids[rows])))

    def get_split_ids(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.split_ids is None else self.split_ids[rows]

    def hold_out(self, rows: np.ndarray, fraction: float) -> np.ndarray:
        """Return which of the rows with the indices `rows` are for testing."""
        if self.split_ids is None:
            return create_holdout_mask(len(rows), fraction)
        return hold_out_people(self.split_ids[rows], fraction)

    def log_summary(self) -> None:
        if self.ids is None:
            log.info("Each row counts as a person. If people have several, set data.group_column")
        else:
            log.info(
                "The column %r identifies %d people in %d rows. To correct that, set "
                "data.group_column to another column or to false",
                *(self.column, self.count(np.arange(len(self.ids))), len(self.ids)),
            )
        if self.personal_columns:
            log.info(
                "These columns may identify people, so none of their values is reported: %s",
                format_list(sorted(self.personal_columns), 50),
            )


@dataclass(frozen=True, kw_only=True)
class ColumnPrivacy(NamedClasses):
    label: str = "label"
    owner: str | None = None
    ignore: tuple[str, ...] = ()
    group_column: str | bool | None = None
    """None detects the column. False says that each row is a different person."""
    site_ignore: tuple[str, ...] = ()
    """Set by a node: the part of `ignore` that the site itself configured."""
    server_columns: tuple[str, ...] = ()
    """Set by a node: columns that only the server has declared. They are still examined."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_column is True:
            raise ValueError("group_column=true must be a column's name, false or null")

    @property
    def label_key(self) -> str:
        return normalize_column_name(self.label)

    @property
    def owner_key(self) -> str:
        return normalize_column_name(self.owner or "")

    def get_group_key(self) -> str | None:
        column = self.group_column
        return normalize_column_name(column) if isinstance(column, str) else None

    def find_people(
        self,
        frames: Sequence[pl.DataFrame],
        declared_columns: Iterable[str] = (),
        is_identifier: Callable[[str], bool] = lambda key: False,
    ) -> RowPeople:
        """Return the people in the concatenated `frames`, whose columns are named by their keys.

        `declared_columns` are those that the settings name as categories or features.
        """

        def assign_ids(key: str) -> np.ndarray:
            return assign_person_ids(pl.concat([frame[key].cast(pl.String) for frame in frames]))

        server_keys = set(map(normalize_column_name, self.server_columns))
        exempt_keys = {*map(normalize_column_name, declared_columns), self.owner_key} - server_keys
        detected = detect_people(
            frames,
            self.label_key,
            exempt_columns=exempt_keys,
            is_identifier=is_identifier,
        )
        if self.group_column is False:
            return RowPeople(personal_columns=detected.formatted_columns)
        personal_columns = detected.formatted_columns | detected.key_columns
        detected_ids = None if detected.column is None else assign_ids(detected.column)
        if (key := self.get_group_key()) is None:
            self._refuse_detected_people(detected.column)
            return RowPeople(detected.column, detected_ids, detected_ids, personal_columns)
        if any(key not in frame.columns for frame in frames):
            raise DataError(
                f"data.group_column={self.group_column} matches no column of "
                f"{format_list(next(f.columns for f in frames if key not in f.columns), 30)}"
            )
        ids = assign_ids(key)
        if key not in server_keys:
            return RowPeople(key, ids, ids, detected.formatted_columns | {key})
        # A server could name a row counter, and so make each threshold count rows.
        if detected_ids is not None and len(np.unique(detected_ids)) < len(np.unique(ids)):
            self._refuse_detected_people(detected.column)
            return RowPeople(detected.column, detected_ids, ids, personal_columns | {key})
        return RowPeople(key, ids, ids, personal_columns | {key})

    def _refuse_detected_people(self, column: str | None) -> None:
        """The unit of privacy must not depend on the data, as a detected column does."""
        if self.is_private and column is not None:
            raise DataError(
                f"the column {column!r} seems to identify people with several rows. For "
                f"privacy.epsilon to protect each person, set data.group_column={column} where the "
                "data is. To protect each row, set data.group_column=false"
            )

    def find_unmatched_ignore(self, column_keys: Collection[str]) -> list[str]:
        """Return the names in `data.ignore` that match no column here. Other sites may have them.

        Raises:
            DataError: Such a name is in this site's own `data.ignore`.
        """
        unmatched = [name for name in self.ignore if normalize_column_name(name) not in column_keys]
        if names := [name for name in unmatched if name in self.site_ignore]:
            raise DataError(
                f"data.ignore names {format_list(names)}, which matches no column of "
                f"{format_list(column_keys, 30)}"
            )
        return unmatched

    def require_matched_ignore(self, unmatched_by_site: Iterable[Collection[str]]) -> None:
        """Raise `DataError` if a name in `data.ignore` matches no column at any site."""
        unmatched = set(self.ignore).intersection(*unmatched_by_site)
        if names := [name for name in self.ignore if name in unmatched]:
            raise DataError(f"data.ignore names {format_list(names)}, which matches no column")

    def report_classes(
        self, names: Sequence[str], person_counts: np.ndarray, people: RowPeople
    ) -> list[str]:
        """Return those of the class `names` that the survey may hold."""
        if self.label_key in people.personal_columns:
            return []
        # A grade such as `4` names nobody, so a rare one is kept where the site is large enough.
        is_digit = np.array([len(name) == 1 and name.isdigit() for name in names], bool)
        is_digit &= person_counts.max(initial=0) >= self.min_count
        is_numbered = all(name.isdigit() and len(name) <= 3 for name in names)
        mask = is_digit | self.select_reportable(
            names, person_counts * ~is_digit, knows_people=is_numbered or people.ids is not None
        )
        return drop_contacts(list(compress(names, mask)))


def drop_contacts(values: list[str]) -> list[str]:
    """Return `values` without e-mail addresses and phone numbers, however many rows have one."""
    series = pl.Series(values, dtype=pl.String)
    return series.filter(~match_contacts(series)).to_list()
