"""A corpus's records as training and test examples: packed, truncated and held out."""

import logging
from array import array
from collections import defaultdict

import numpy as np
import torch

from workloads.data.agreement import is_held_out
from workloads.data.corpus.encoder import RowEncoder
from workloads.data.corpus.examples import TokenExamples
from workloads.data.corpus.records import Record, Text, locate_errors
from workloads.source import Data, DataError, Description
from workloads.task import IGNORE_INDEX

log = logging.getLogger("fedcams")


class SplitWriter:
    def __init__(
        self,
        encoder: RowEncoder,
        description: Description,
        device: torch.device,
        holdout: float,
        *,
        is_private: bool = False,
    ) -> None:
        """With `is_private`, no example spans two documents, and a document counts as a person."""
        self._encoder, self._holdout, self._is_private = encoder, holdout, is_private
        self._record_count, self._record_numbers = 0, array("q")
        id_count = max(encoder.tokenizer.vocabulary_size, description.outputs)
        # Each pair is indexed by `is_test`.
        self._examples = [TokenExamples(description, id_count, device) for _ in range(2)]
        self._owner_codes = [array("i"), array("i")]
        self._owners: dict[str, int] = {}
        self._unpacked_ids: dict[tuple[str, bool], list[int]] = defaultdict(list)
        self._row_count = self._truncated_count = self._dropped_count = 0
        self._first_truncated: str | None = None

    def add_record(self, record: Record, owner: str, *, is_test: bool) -> None:
        self._record_count += getattr(record.content, "starts_document", True)
        if isinstance(record.content, Text):
            self._pack_text(record.content, owner, is_test)
            return
        with locate_errors(record.path, record.line_number):
            row = self._encoder.encode_row(record.content)
        self._row_count += 1
        if row.is_truncated:
            self._truncated_count += 1
            self._first_truncated = self._first_truncated or record.location
        if any(target != IGNORE_INDEX for target in row.target_ids):
            self._add_example(row.input_ids, row.target_ids, owner, is_test)
        else:
            self._dropped_count += row.is_truncated

    def _pack_text(self, text: Text, owner: str, is_test: bool) -> None:
        """An owner's documents form one stream. Each token but its first is a target once."""
        ids, length = self._unpacked_ids[owner, is_test], self._encoder.max_length
        ids += self._encoder.tokenizer.encode(text.content, add_special_tokens=text.starts_document)
        if text.ends_document and text.content:
            ids += self._encoder.end_ids
        starts = range(0, len(ids) - length, length)
        for start in starts:
            block = ids[start : start + length + 1]
            self._add_example(block[:-1], block[1:], owner, is_test)
        del ids[: len(starts) * length]
        if self._is_private and text.ends_document:
            self._flush_stream(owner, is_test)

    def _flush_stream(self, owner: str, is_test: bool) -> None:
        if len(ids := self._unpacked_ids.pop((owner, is_test))) > 1:
            self._add_example(ids[:-1], ids[1:], owner, is_test)

    def _add_example(
        self, input_ids: list[int], target_ids: list[int], owner: str, is_test: bool
    ) -> None:
        is_test = is_test or is_held_out(sum(map(len, self._examples)), self._holdout)
        self._examples[is_test].append(input_ids, target_ids)
        self._owner_codes[is_test].append(self._owners.setdefault(owner, len(self._owners)))
        if self._is_private and not is_test:
            self._record_numbers.append(self._record_count)

    def finish(self) -> Data:
        for owner, is_test in list(self._unpacked_ids):
            self._flush_stream(owner, is_test)
        if self._truncated_count:
            log.warning(
                "%d of %d rows are truncated to data.max_length=%d tokens, first %s. %d of them "
                "keep no target, and are left out",
                *(self._truncated_count, self._row_count, self._encoder.max_length),
                *(self._first_truncated, self._dropped_count),
            )
        train, test = self._examples
        train.flush()
        test.flush()
        if not len(train) and not self._is_private:
            raise DataError("the data has no training example with a target in data.max_length")
        log.info("The text gives %d training and %d test examples", len(train), len(test))
        names = np.array(list(self._owners), object)
        groups, test_groups = (names[np.array(codes, np.intp)] for codes in self._owner_codes)
        has_test_owners = len(test) > 0 and set(test_groups) <= set(groups)
        return Data(
            train=train,
            test=test if len(test) else None,
            groups=groups,
            test_groups=test_groups if has_test_owners else None,
            person_ids=np.array(self._record_numbers) if self._is_private else None,
        )
