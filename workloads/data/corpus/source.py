"""data=text: what a site reports about its corpus, and its training and test examples."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch

from workloads.data.agreement import Names, format_list, require_path, validate_surveys
from workloads.data.class_names import NamedClasses
from workloads.data.corpus.encoder import RowEncoder
from workloads.data.corpus.records import (
    FORMAT_NAMES,
    Format,
    Record,
    RecordReader,
    TaggedWords,
    list_files,
)
from workloads.data.corpus.splits import SplitWriter
from workloads.data.corpus.tokenizers import load_tokenizer
from workloads.data.table.source import TextEncoding
from workloads.data.table.split_files import select_test_files
from workloads.language import TOKENS_KIND
from workloads.source import (
    Data,
    DataError,
    Description,
    DescriptionMismatchError,
    Misfit,
    Source,
    Survey,
)
from workloads.versions import VERSION_ENTRY

log = logging.getLogger("fedcams")

_MAX_TAG_COUNT = 500


class _CorpusSurvey(msgspec.Struct, omit_defaults=True):
    format: Format
    classes: Names = []


@dataclass(frozen=True, kw_only=True)
class Corpus(NamedClasses, Source):
    path: str | None = None
    input: str | None = None
    label: str | None = None
    owner: str | None = None
    test_files: tuple[str, ...] | None = None
    encoding: TextEncoding = "utf-8"
    tokenizer: str | None = None
    chat_template: bool = True
    max_length: int = 512
    holdout: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length < 3:
            raise ValueError(f"max_length={self.max_length} must be at least 3")

    def has_local_data(self) -> bool:
        return self.path is not None

    def survey(self) -> Survey:
        """Validate every row. Only the format and the names of frequent tags are reported."""
        files, other_files = list_files(self._get_root())
        if other_files:
            log.info("These files are not read: %s", format_list(p.name for p in other_files))
        tag_counts: Counter[str] = Counter()
        unused_fields: set[str] = set()
        survey = None
        for record in self._iterate_records(files):
            survey = survey or _CorpusSurvey(record.content.format)
            unused_fields.update(record.unused_fields)
            if isinstance(record.content, TaggedWords):
                tag_counts.update(set(record.content.tags))
        if survey is None:
            raise DataError(f"{self.path} holds no text")
        if unused_fields:
            log.warning(
                "The rows are read as %s, without their fields %s. data.input and data.label "
                "choose other fields",
                *(FORMAT_NAMES[survey.format], format_list(sorted(unused_fields))),
            )
        if len(tag_counts) > _MAX_TAG_COUNT:
            raise DataError(
                f"{self.path} has {len(tag_counts):,} different tags, which may be words of the "
                f"text: data.label must name a field with at most {_MAX_TAG_COUNT}"
            )
        names, row_counts = _split_counts(tag_counts)
        is_reportable = self.select_reportable(names, row_counts, knows_people=False)
        survey.classes = [name for name, flag in zip(names, is_reportable, strict=True) if flag]
        result: Survey = msgspec.to_builtins(survey)
        return result

    def describe(self, surveys: Mapping[str, Survey]) -> Description:
        by_site = validate_surveys(surveys, _CorpusSurvey)
        format = Counter(survey.format for survey in by_site.values()).most_common(1)[0][0]
        if reasons := {
            site: f"it has {FORMAT_NAMES[survey.format]}, and other sites {FORMAT_NAMES[format]}"
            for site, survey in by_site.items()
            if survey.format != format
        }:
            raise Misfit(reasons)
        preprocessing = {"kind": TOKENS_KIND, "format": format, "max_length": self.max_length}
        preprocessing |= {"chat_template": self.chat_template, **VERSION_ENTRY}
        classes = None
        if format == "tags":
            classes = self.agree_on_reported_classes({n: s.classes for n, s in by_site.items()})
        return Description(
            input_shape=(self.max_length,),
            outputs=len(classes) if classes else load_tokenizer(self.tokenizer).vocabulary_size,
            classes=classes,
            preprocessing=preprocessing,
        )

    def load(self, description: Description, device: torch.device) -> Data:
        encoder = RowEncoder(self.tokenizer, description)
        root, format = self._get_root(), description.preprocessing["format"]
        if encoder.is_encoder_decoder and format == "text":
            raise DataError("an encoder-decoder model needs prompts with answers, not plain text")
        files, _ = list_files(root)
        test_files = select_test_files(files, self.test_files) if root.is_dir() else []
        holdout = 0 if test_files else self.holdout
        writer = SplitWriter(encoder, description, device, holdout, is_private=self.is_private)
        tag_counts: Counter[str] = Counter()
        for record in self._iterate_records(files):
            if record.content.format != format:
                raise DescriptionMismatchError(f"its data is not {FORMAT_NAMES[format]}")
            if isinstance(record.content, TaggedWords):
                tag_counts.update(set(record.content.tags))
            writer.add_record(record, self._get_owner(record), is_test=record.path in test_files)
        if tag_counts:
            self.map_class_indices(*_split_counts(tag_counts), description.classes)
        return writer.finish()

    def _get_root(self) -> Path:
        return Path(require_path(self.path, "corpus.jsonl"))

    def _get_owner(self, record: Record) -> str:
        """Without `partition.by`, each file or subdirectory of `data.path` is one client's."""
        parts = record.path.relative_to(self._get_root()).parts or (record.path.name,)
        return record.owner or (parts[0] if parts[1:] else parts[0].partition(".")[0])

    def _iterate_records(self, files: list[Path]) -> Iterator[Record]:
        reader = RecordReader(
            encoding=self.encoding,
            input_field=self.input,
            label_field=self.label,
            owner_field=self.owner,
        )
        first = None
        for path in files:
            for record in reader.iterate_records(path):
                first = first or record
                if record.content.format != first.content.format:
                    raise DataError(
                        f"{record.location}: this is {FORMAT_NAMES[record.content.format]}, and "
                        f"{first.location} has {FORMAT_NAMES[first.content.format]}"
                    )
                yield record


def _split_counts(counts: Counter[str]) -> tuple[list[str], np.ndarray]:
    names = sorted(counts)
    return names, np.array([counts[name] for name in names], np.int64)
