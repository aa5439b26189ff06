"""CSV output in which a spreadsheet finds no formula."""

import csv
import re
from collections.abc import Iterable
from typing import IO

_NUMBER_OR_SIGN = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]", re.ASCII)
# A spreadsheet in another locale splits at semicolons or tabs. It then ignores the quotes of a
# comma-separated field, so a cell can also start after one of those or after a line break.
_CELL_START = re.compile(r'(^|[;\t\r\n])(?=(?:"|[^\S\t\r\n])*[-=+@\uff0d\uff1d\uff0b\uff20])')


def escape_formulas(text: str) -> str:
    """Insert `'` wherever a formula could start in `text`. A signed number is unchanged."""
    return text if _NUMBER_OR_SIGN.fullmatch(text) else _CELL_START.sub(r"\1'", text)


def write_csv(file: IO[str], rows: Iterable[Iterable[object]], line_terminator: str) -> None:
    """Write `rows` to `file`, with `escape_formulas` applied to each string."""
    csv.writer(file, lineterminator=line_terminator).writerows(
        [escape_formulas(value) if isinstance(value, str) else value for value in row]
        for row in rows
    )
