"""Quotes and row lengths in a CSV file's UTF-8 bytes. Polars reports neither reliably."""

import mmap
import re
from dataclasses import dataclass

import numpy as np

Content = bytes | mmap.mmap
_CHUNK_BYTES = 1 << 20
_QUOTED_CELL = rb'"(?:[^"]++|"")*+"'


class UnclosedQuoteError(ValueError):
    def __init__(self, record_index: int) -> None:
        """The header has the `record_index` 0."""
        super().__init__(record_index)
        self.record_index = record_index


@dataclass(frozen=True)
class RecordSizes:
    """One entry for each record below the header."""

    cell_counts: np.ndarray
    quoted_separator_counts: np.ndarray
    quoted_line_break_counts: np.ndarray


def normalize_quotes(content: Content, separator: str) -> Content:
    """Return `content` with the quoting of RFC 4180 below its first line.

    A quote inside a cell, as in `5" disk` or `"Jaws" is a film`, is an ordinary character.

    Raises:
        UnclosedQuoteError: A cell starts with a quote, and its end is ambiguous.
    """
    position = content.find(b"\n") + 1
    if content.find(b'"', position) < 0 or _has_regular_quotes(content, separator, position):
        return content
    delimiter = re.escape(separator.encode())
    boundary = rb"[^%b\r\n]" % delimiter
    regular_text = re.compile(
        rb'(?:[^"]*+(?<!%b)%b(?!%b))*+[^"]*+' % (boundary, _QUOTED_CELL, boundary)
    )
    padded_cell = re.compile(rb" *(%b) *(?!%b)" % (_QUOTED_CELL, boundary))
    unquoted_cell = re.compile(boundary + b"*")
    parts: list[bytes] = []
    copied_end = 0
    while (quote := _find_match_end(regular_text, content, position)) < len(content):
        previous = max(content.rfind(end.encode(), position, quote) for end in (separator, "\n"))
        start = max(position, previous + 1)
        if match := padded_cell.match(content, start):
            position, cell = match.end(), match[1]
        else:
            position = _find_match_end(unquoted_cell, content, start)
            text = content[start:position]
            if text.lstrip().startswith(b'"') and (text.count(b'"') % 2 or b'\\"' in text):
                prefix = b"".join([*parts, content[copied_end:start], b"."])
                raise UnclosedQuoteError(len(measure_records(prefix, separator).cell_counts))
            cell = b'"%b"' % text.replace(b'"', b'""')
        parts += [content[copied_end:start], cell]
        copied_end = position
    return b"".join([*parts, content[copied_end:]]) if parts else content


def _has_regular_quotes(content: Content, separator: str, start: int) -> bool:
    """Whether quotes open and close cells in turn. It is faster than matching each cell."""
    data = np.frombuffer(content, np.uint8)
    is_boundary = np.isin(np.arange(256), list(f'{separator}\r\n"'.encode()))
    is_open = 0
    for offset in range(start, len(data), _CHUNK_BYTES):
        quotes = np.flatnonzero(data[offset : offset + _CHUNK_BYTES] == ord('"')) + offset
        before, after = quotes[is_open::2] - 1, quotes[1 - is_open :: 2] + 1
        if not all(is_boundary[data.take(i, mode="clip")].all() for i in (before, after)):
            return False
        is_open = (is_open + len(quotes)) % 2
    return not is_open


def _find_match_end(pattern: re.Pattern[bytes], content: Content, position: int) -> int:
    match = pattern.match(content, position)
    return match.end() if match else position


def measure_records(content: Content, separator: str, *, quoting: bool = True) -> RecordSizes:
    """Count the cells in each record. With `quoting`, `content` must have normalized quotes."""
    markup = f"{separator}\n".encode() + b'"' * quoting
    other_bytes = bytes(set(range(256)).difference(markup))
    chunks = [
        content[start : start + _CHUNK_BYTES].translate(None, other_bytes)
        for start in range(0, len(content), _CHUNK_BYTES)
    ]
    marks = np.frombuffer(b"".join([*chunks, b"\n" * (content[-1:] != b"\n")]), np.uint8)
    is_quoted = np.logical_xor.accumulate(marks == ord('"'))
    is_separator, is_line_break = marks == ord(separator), marks == ord("\n")
    starts = np.flatnonzero(is_line_break & ~is_quoted)[:-1] + 1

    def count_by_record(mask: np.ndarray) -> np.ndarray:
        if not len(starts) or not mask.any():
            return np.zeros(len(starts), np.int32)
        counts: np.ndarray = np.add.reduceat(mask, starts, dtype=np.int32)
        return counts

    return RecordSizes(
        count_by_record(is_separator & ~is_quoted) + 1,
        count_by_record(is_separator & is_quoted),
        count_by_record(is_line_break & is_quoted),
    )
