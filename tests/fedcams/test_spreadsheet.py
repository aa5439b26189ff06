import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcams.spreadsheet import escape_formulas, write_csv


@pytest.mark.parametrize(
    "text, expected",
    [
        ("=5", "'=5"),
        ("@5", "'@5"),
        ("-1+1", "'-1+1"),
        (" =A1", "' =A1"),
        ("\uff1dA1", "'\uff1dA1"),
        ("a;=2+2", "a;'=2+2"),
        ("a\t+b\n@c", "a\t'+b\n'@c"),
    ],
)
def test_a_formula_is_escaped(text, expected):
    assert escape_formulas(text) == expected


@pytest.mark.parametrize("text", ["-1.5", "+5", "-1e-07", "-.5", "-", "+", "a-b", "a;b", "x=1", ""])
def test_numbers_and_plain_text_are_unchanged(text):
    assert escape_formulas(text) == text


@given(text=st.text('=@a;,"\t\r\n ', max_size=8), delimiter=st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_with_any_delimiter(text, delimiter):
    write_csv(output := io.StringIO(newline=""), [[text, 1, text]], "\r\n")
    output.seek(0)
    cells = [cell for row in csv.reader(output, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "@"))]
