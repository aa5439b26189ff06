"""The files of a corpus, and their records. No file is read into memory whole."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, Literal

import msgspec

from workloads.data.agreement import format_list, normalize_name
from workloads.source import DataError

Format = Literal["text", "dialogue", "tags"]
FORMAT_NAMES: dict[Format, str] = {
    "text": "plain text",
    "dialogue": "prompts with answers",
    "tags": "tagged words",
}

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".txt", ".md")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".arrow")
_TAG_FIELDS = ("tags", "ner_tags", "labels")
_CHUNK_CHARACTER_COUNT = 1 << 16


class Message(msgspec.Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str


@dataclass(frozen=True)
class Text:
    format: ClassVar[Format] = "text"
    content: str
    starts_document: bool = True
    ends_document: bool = True


@dataclass(frozen=True)
class Dialogue:
    format: ClassVar[Format] = "dialogue"
    messages: list[Message]
    is_pair: bool = False
    """Whether it is a prompt and its completion, which need no role names."""


@dataclass(frozen=True)
class TaggedWords:
    format: ClassVar[Format] = "tags"
    words: list[str]
    tags: list[str]


Content = Text | Dialogue | TaggedWords


@dataclass(frozen=True)
class Record:
    content: Content
    path: Path
    line_number: int
    owner: str | None = None
    unused_fields: tuple[str, ...] = ()

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}"


def get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_json_lines(path: Path) -> bool:
    return get_suffix(path) in _JSON_SUFFIXES


def list_files(root: Path) -> tuple[list[Path], list[Path]]:
    """Return the corpus's files in a fixed order, and the other files under `root`."""
    if not root.exists():
        raise DataError(f"data.path={root} does not exist")
    if not root.is_dir():
        return [root], []
    paths = sorted(
        path
        for path in root.rglob("*")
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(root).parts)
    )
    suffixes = (*_JSON_SUFFIXES, *_TEXT_SUFFIXES)
    files = [p for p in paths if get_suffix(p) in suffixes and p.stem.lower() != "readme"]
    if not files:
        raise DataError(f"{root} has no file that ends in {', '.join(suffixes)}")
    return files, sorted(set(paths) - set(files))


@dataclass(frozen=True, kw_only=True)
class RecordReader:
    encoding: str = "utf-8"
    input_field: str | None = None
    label_field: str | None = None
    owner_field: str | None = None

    def iterate_records(self, path: Path) -> Iterator[Record]:
        """Yield the rows of a JSON Lines file, or a text file in parts."""
        if not is_json_lines(path):
            yield from self._iterate_chunks(path)
            return
        for line_number, line in self.iterate_lines(path):
            with locate_errors(path, line_number):
                row = decode_row(line)
                content, used_fields = self._parse_row(row)
                owner = None
                if self.owner_field is not None:
                    owner = normalize_name(str(get_field(row, self.owner_field, str | int)))
            unused_fields = tuple(row.keys() - {*used_fields, self.owner_field})
            yield Record(content, path, line_number, owner, unused_fields)

    def iterate_lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, after its number."""
        with self._open_file(path) as file:
            for line_number, line in enumerate(file, 1):
                self._require_decoded(line, path, line_number)
                if line.strip():
                    yield line_number, line

    def _iterate_chunks(self, path: Path) -> Iterator[Record]:
        line_number, size, is_first = 1, _CHUNK_CHARACTER_COUNT, True
        with self._open_file(path) as file:
            chunk = file.read(size) + file.readline(size)
            if chunk.startswith('{"'):
                raise DataError(f"{path} starts like JSON Lines: end its name in .jsonl")
            while chunk:
                self._require_decoded(chunk, path, line_number)
                next_chunk = file.read(size) + file.readline(size)
                text = Text(chunk, starts_document=is_first, ends_document=not next_chunk)
                yield Record(text, path, line_number)
                line_number, chunk, is_first = line_number + chunk.count("\n"), next_chunk, False

    @contextmanager
    def _open_file(self, path: Path) -> Iterator[IO[str]]:
        if get_suffix(path) in _TABLE_SUFFIXES:
            raise DataError(f"{path} is a table, and data=text reads text files and JSON Lines")
        open_text: Any = gzip.open if path.suffix.lower() == ".gz" else open
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        try:
            with open_text(path, "rt", encoding=encoding, errors="surrogateescape") as file:
                yield file
        except (OSError, EOFError, zlib.error, UnicodeError, LookupError) as error:
            raise DataError(f"{path} can't be read as {self.encoding} text: {error}") from error

    def _require_decoded(self, text: str, path: Path, line_number: int) -> None:
        """`surrogateescape` defers a decoding error to here, where its line is known."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            line_number += text.count("\n", 0, error.start)
            raise DataError(
                f"{path}, line {line_number}: this is not {self.encoding} text. Name the file's "
                "encoding, as in data.encoding=cp1252 or data.encoding=utf-16"
            ) from error

    def _parse_row(self, row: dict[str, Any]) -> tuple[Content, tuple[str, ...]]:
        """Return the row's content, and the fields that it came from."""
        input_field, label_field = self.input_field, self.label_field
        if input_field is None:
            input_field = find_field(row, ("messages", "prompt", "tokens", "text"))
        value = get_field(row, input_field, str | list[Any])
        if isinstance(value, str):
            if label_field is None and input_field != "prompt":
                return Text(value), (input_field,)
            label_field = label_field or "completion"
            completion = get_field(row, label_field, str)
            if not value.strip() or not completion.strip():
                raise ValueError(f"{label_field if value.strip() else input_field!r} is empty")
            messages = [Message("user", value), Message("assistant", completion)]
            return Dialogue(messages, is_pair=True), (input_field, label_field)
        if input_field == "messages" or (value and isinstance(value[0], dict)):
            messages = get_field(row, input_field, list[Message])
            if not any(m.role == "assistant" and m.content.strip() for m in messages[1:]):
                raise ValueError(f"{input_field!r} has no answer with the role 'assistant'")
            return Dialogue(messages), (input_field,)
        label_field = label_field or find_field(row, _TAG_FIELDS)
        words = get_field(row, input_field, list[str])
        tags = [normalize_name(str(tag)) for tag in get_field(row, label_field, list[str | int])]
        if label_field == input_field:  # A survey would report the frequent words as tags.
            raise ValueError(f"data.label={label_field} names the words, and not their tags")
        if len(words) != len(tags) or not words:
            raise ValueError(
                f"{input_field!r} has {len(words)} words, and {label_field!r} has {len(tags)} tags"
            )
        return TaggedWords(words, tags), (input_field, label_field)


@contextmanager
def locate_errors(path: Path, line_number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DataError(f"{path}, line {line_number}: {error}") from error


def decode_row(line: str) -> dict[str, Any]:
    """Return the fields that are not null, which is how an exported table marks absent ones."""
    try:
        row = msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"JSON Lines needs one whole object in each line ({error})") from error
    return {name: value for name, value in row.items() if value is not None}


def find_field(row: dict[str, Any], names: tuple[str, ...]) -> str:
    """Return the first of `names` that `row` has."""
    if (name := next((name for name in names if name in row), None)) is None:
        raise ValueError(
            f"the row has none of the fields {format_list(names)}. Its fields are "
            f"{format_list(row) or 'null'}: choose among them with data.input and data.label"
        )
    return name


def get_field(row: dict[str, Any], name: str, kind: Any) -> Any:
    if name not in row:
        raise ValueError(
            f"{name!r} is missing or null. The row has {format_list(row) or 'no field'}"
        )
    try:
        return msgspec.convert(row[name], kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name!r} is malformed: {error}") from error
